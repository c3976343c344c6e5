"""Dense blocks of one size. Small ones make one sparse block-diagonal matrix, and are factorised together."""

import numpy as np
from scipy.linalg import lapack

from sparselmm.arrays import Floats
from sparselmm.linalg.resources import threads_for
from sparselmm.linalg.solvers import Analysis, NotPositiveDefinite

LARGE_BLOCK = 128  # rows. From here on LAPACK is called for each block, and its inverse takes a third of the operations


class BlockCholesky:
    """The analysed pattern of `count` blocks of `size` rows."""

    def __init__(self, count: int, size: int, solver: str) -> None:
        self.factorisations: tuple[str, ...] = ("LAPACK",)
        if size >= LARGE_BLOCK:
            return
        columns, rows = np.triu_indices(size)
        self._lower = rows * size + columns  # a block's lower triangle, column by column, among its flattened entries
        indices = (np.arange(count, dtype=np.int32)[:, None] * size + rows.astype(np.int32)).ravel()
        column_counts = np.tile(np.arange(size, 0, -1), count)
        indptr = np.r_[0, np.cumsum(column_counts)].astype(np.int32)
        self._analysis = Analysis(indices, indptr, solver)
        self.factorisations = self._analysis.factorisations

    def invert(self, blocks: Floats) -> tuple[Floats, Floats]:
        """The log-determinant and the inverse of each of (count, size, size) blocks."""
        count, size, _ = blocks.shape
        if size >= LARGE_BLOCK:
            choleskys = [dense_cholesky(block) for block in blocks]
            return np.array(list(map(dense_logdet, choleskys))), np.array(list(map(dense_inverse, choleskys)))
        factor = self._analysis.factorise(blocks.reshape(count, -1).take(self._lower, axis=1).ravel())
        # The blocks do not interact, so one solve against stacked identities inverts them all.
        inverses = factor.solve(np.tile(np.eye(size), count).T)
        logdets = np.log(factor.pivots).reshape(count, size).sum(axis=1)
        return logdets, np.ascontiguousarray(inverses).reshape(blocks.shape)


def dense_cholesky(matrix: Floats) -> Floats:
    """The upper triangular factor, from the matrix's lower triangle."""
    with threads_for(len(matrix) ** 3):
        cholesky, failed = lapack.dpotrf(matrix.T)
    if failed or not np.isfinite(cholesky.diagonal()).all():
        raise NotPositiveDefinite
    return cholesky


def dense_logdet(cholesky: Floats) -> float:
    return float(2 * np.log(cholesky.diagonal()).sum())


def dense_inverse(cholesky: Floats) -> Floats:
    with threads_for(len(cholesky) ** 3):
        half = lapack.dpotri(cholesky)[0].T  # one triangle, and zeros
    np.einsum("ii->i", half)[:] /= 2
    return np.ascontiguousarray(half + half.T)
