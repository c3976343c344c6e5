"""Dense blocks of one size, assembled into one sparse block-diagonal matrix and factorised together."""

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.linalg.resources import threads_for
from sparselmm.linalg.solvers import Analysis


class BlockCholesky:
    """The analysed pattern of `count` blocks of `size` rows."""

    def __init__(self, count: int, size: int, solver: str) -> None:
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
        with threads_for(3.0 * size**3):
            factor = self._analysis.factorise(blocks.reshape(count, -1).take(self._lower, axis=1).ravel())
            # The blocks do not interact, so one solve against stacked identities inverts them all.
            inverses = factor.solve(np.tile(np.eye(size), count).T)
        logdets = np.log(factor.pivots).reshape(count, size).sum(axis=1)
        return logdets, np.ascontiguousarray(inverses).reshape(blocks.shape)
