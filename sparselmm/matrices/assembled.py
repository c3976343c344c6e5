"""Sparse matrices that are multiplied or factorised just once, each after a check that the result will fit."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from sparselmm.arrays import Floats, Ints
from sparselmm.linalg.resources import memory_limit, require_memory
from sparselmm.linalg.solvers import Analysis, NotPositiveDefinite

BYTES_PER_ENTRY = 80  # a value and its indices, in the several copies that assembling and factorising make
_ROUNDING = 1e-14  # an eigenvalue below this share of the entries' size is no better than zero
_SAMPLED_ROWS = 32  # from which the entries of a large product are estimated
_INVERSE_ITERATIONS = 3  # in the search for a tiny eigenvalue


def sparse_product(left: sparse.csr_array, right: sparse.csr_array, name: str, cure: str) -> sparse.csr_array:
    """left · right, unless that has too many entries."""
    bounds = np.minimum(_pattern(left) @ np.diff(right.indptr), right.shape[1])
    entries = bounds.sum()
    if BYTES_PER_ENTRY * entries > memory_limit():
        # The bounds count an entry once for each product in it. Rows drawn in proportion to them show how often.
        quantiles = (np.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS
        rows = np.searchsorted(np.cumsum(bounds), quantiles * entries)
        entries *= np.mean([(_pattern(left[[row]]) @ right).nnz / bounds[row] for row in rows])
    require_memory(BYTES_PER_ENTRY * entries, f"{name}, with about {entries:,.0f} entries,", cure)
    return left @ right


def _pattern(matrix: sparse.csr_array) -> sparse.csr_array:
    return sparse.csr_array((np.ones(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape)


def rescaled(matrix: sparse.csr_array, scales: Floats) -> sparse.csr_array:
    """The matrix with its rows and its columns divided by the scales."""
    inverse = sparse.diags_array(1 / scales)
    return sparse.csr_array(inverse @ matrix @ inverse)


@dataclass(frozen=True)
class DefiniteFactor:
    logdet: float
    solve: Callable[[Floats], Floats]


def factorise_definite(matrix: sparse.csr_array, scales: Floats, solver: str, name: str, cure: str) -> DefiniteFactor:
    """Factorise a symmetric matrix whose entry (i, j) is known to within the rounding of scales[i] · scales[j].

    Raises NotPositiveDefinite also where that rounding could be all that keeps it from being singular.
    """
    if not np.all(matrix.diagonal() > 0):
        raise NotPositiveDefinite
    matrix = rescaled(matrix, scales)
    order, lower = _arranged(matrix, solver, name, cure)
    factor = Analysis(lower.indices, lower.indptr, solver).factorise(lower.data)

    # Pivots can hide a tiny eigenvalue; inverse iteration does not.
    floor = _ROUNDING * max(abs(matrix).sum(axis=0).max(), 1)
    probe: Floats = np.random.default_rng(0).standard_normal((len(scales), 1))
    for _ in range(_INVERSE_ITERATIONS):
        probe = factor.solve(probe / np.linalg.norm(probe))
        if not np.abs(probe).max() * floor < 1 or np.linalg.norm(probe) * floor > 1:
            raise NotPositiveDefinite

    def solve(rhs: Floats) -> Floats:
        columns = rhs.reshape(len(rhs), -1)
        ordered_scales = scales[order, None]
        solution = np.empty(columns.shape)
        if columns.size:
            solution[order] = factor.solve(columns[order] / ordered_scales) / ordered_scales
        return solution.reshape(rhs.shape)

    return DefiniteFactor(factor.logdet + 2 * float(np.log(scales).sum()), solve)


def _arranged(matrix: sparse.csr_array, solver: str, name: str, cure: str) -> tuple[Ints, sparse.csc_matrix]:
    """An order of elimination with little fill, and the lower triangle in that order."""
    components = connected_components(matrix, directed=False)[1]
    sizes = np.bincount(components)
    entries = int(sizes @ (sizes + 1)) // 2  # of the factor, at most
    order: Ints = np.argsort(components, kind="stable")
    lower = _lower(matrix, order)
    if entries > 2 * lower.nnz:  # otherwise no order could save much
        order = order[Analysis(lower.indices, lower.indptr, solver).minimum_degree_order()]
        lower = _lower(matrix, order)
        if BYTES_PER_ENTRY * entries > memory_limit():
            from sparselmm.linalg.takahashi import column_counts  # loads Numba, which takes a second

            by_row = lower.tocsr()
            hopeless = max(2.0**31, memory_limit() / BYTES_PER_ENTRY)
            entries = column_counts(by_row.indptr, by_row.indices, hopeless, np.inf).sum()
    require_memory(BYTES_PER_ENTRY * float(entries), f"The factor of {name}, with {entries:,} or more entries,", cure)
    return order, lower


def _lower(matrix: sparse.csr_array, order: Ints) -> sparse.csc_matrix:
    lower = sparse.csc_matrix(sparse.tril(matrix[order][:, order]))
    lower.sort_indices()
    return lower
