"""A sparse symmetric matrix on a fixed pattern: its factor, and its inverse on that same pattern."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.csgraph import connected_components

from sparselmm.arrays import Floats, Ints
from sparselmm.linalg.blocks import LARGE_BLOCK, dense_cholesky, dense_inverse, dense_logdet
from sparselmm.linalg.bordered import Bordered
from sparselmm.linalg.solvers import Analysis, Factorisation, NotPositiveDefinite, SparsePattern, lower_triangle

# Stacked identities have a column for each row of the largest component. They are used within either bound.
_SMALL_COMPONENT = 32  # rows
_SMALL_IDENTITIES = 2**19  # entries
_TINY_IDENTITIES = 2**16  # entries, where they are more than this many times the matrix's own:
_SPARSE_IDENTITIES = 16
_FILLED = 1 / 3  # the share of its entries with which a large matrix is best taken as dense


def analyse(rows: Ints, columns: Ints, size: int, solver: str, leading: tuple[int, int] = (0, 1)) -> SparsePattern:
    """Analyse the entries (rows, columns) of a positive definite matrix, and choose the method that suits them.

    They must hold each entry of the lower triangle once, and may hold mirror images too. `leading` is (count, size)
    where the matrix starts with `count` separate dense blocks: block i lies on the indices i + count * range(size),
    which all have the same neighbours.
    """
    lower = lower_triangle(rows, columns, size)
    count, block = leading
    if count * block == size:
        return Separate(rows, columns, lower, np.arange(size) // count, solver)
    if size >= LARGE_BLOCK and lower.nnz >= _FILLED * size**2 / 2:
        return Filled(rows, columns, size)
    ranks = ranks_in_components(lower)
    is_dense = size * (ranks.max() + 1) <= _SPARSE_IDENTITIES * lower.nnz
    is_small = size * (ranks.max() + 1) < (_SMALL_IDENTITIES if is_dense else _TINY_IDENTITIES)
    if ranks.max() < _SMALL_COMPONENT or is_small:
        return Separate(rows, columns, lower, ranks, solver)
    if Bordered.suits(lower, leading):
        return Bordered(rows, columns, lower, leading, solver)
    from sparselmm.linalg.takahashi import Takahashi  # loads Numba, which takes a second

    return Takahashi(rows, columns, size, solver)


def factorise(matrix: Any, solver: str) -> Factorisation:
    """The factor of one symmetric sparse matrix. Its inverse is on the entries of `matrix.tocoo()`."""
    entries = matrix.tocoo()
    if not (entries.diagonal() > 0).all():
        raise NotPositiveDefinite
    return analyse(entries.row, entries.col, entries.shape[0], solver).factorise(entries.data)


def ranks_in_components(lower: sparse.csc_matrix) -> Ints:
    """Each row's place, from zero, among the rows of its connected component."""
    graph = sparse.csr_matrix((np.ones(lower.nnz), lower.indices, lower.indptr), shape=lower.shape)
    components = connected_components(graph, directed=False)[1]
    sizes = np.bincount(components)
    ranks = np.empty(len(components), np.intp)
    starts = np.cumsum(sizes) - sizes
    ranks[np.argsort(components, kind="stable")] = np.arange(len(ranks)) - np.repeat(starts, sizes)
    return ranks


class Separate:
    """A matrix of small components that do not interact: one solve against stacked identities inverts them all."""

    def __init__(self, rows: Ints, columns: Ints, lower: sparse.csc_matrix, ranks: Ints, solver: str) -> None:
        self._analysis = Analysis(lower.indices, lower.indptr, solver)
        self.factorisations = self._analysis.factorisations
        self._places = lower.data
        self._ranks = ranks
        self._entries = ranks[columns] * len(ranks) + rows  # in the flattened solution for the stacked identities

    def factorise(self, values: Floats) -> Factorisation:
        factor = self._analysis.factorise(values[self._places])

        def inverse() -> Floats:
            is_one_component = self._ranks.max() + 1 == len(self._ranks)
            if is_one_component and len(self._ranks) >= LARGE_BLOCK:  # LAPACK is then the faster
                return dense_inverse(factor.lower().toarray().T).take(self._entries)
            identities = (np.arange(self._ranks.max() + 1)[:, None] == self._ranks).astype(float)
            return factor.solve(identities.T).T.take(self._entries)

        return Factorisation(factor.logdet, factor.solve, inverse, factor.lower)


class Filled:
    """A matrix with few zeros, as where every subject meets every item. LAPACK factorises it whole."""

    factorisations: tuple[str, ...] = ("LAPACK",)

    def __init__(self, rows: Ints, columns: Ints, size: int) -> None:
        self._size = size
        self._entries = rows.astype(np.intp) * size + columns

    def factorise(self, values: Floats) -> Factorisation:
        matrix = np.zeros(self._size**2)
        matrix[self._entries] = values
        cholesky = dense_cholesky(matrix.reshape(self._size, -1))
        return Factorisation(
            dense_logdet(cholesky),
            lambda columns: lapack.dpotrs(cholesky, columns)[0],
            lambda: dense_inverse(cholesky).take(self._entries),
            lambda: sparse.csc_matrix(cholesky.T),
        )
