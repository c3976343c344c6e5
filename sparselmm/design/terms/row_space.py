"""Which combinations of the fixed columns a fit can estimate."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats
from sparselmm.design.terms.fixed import ALIASED, ROUNDING, FixedDesign


@dataclass(frozen=True)
class RowSpace:
    """The span of X's rows. Neither a column's units nor a row's length changes what lies in it."""

    columns: tuple[str, ...]  # the aliased too
    kept: tuple[int, ...]
    null_space: Floats  # (columns, aliased)
    scales: Floats  # a typical size of each column
    slack: Floats  # how far from zero a row of that size may be along each null vector

    @classmethod
    def of(cls, matrix: Floats, fixed: FixedDesign) -> "RowSpace":
        """`matrix` has all columns."""
        columns, null_space = fixed.all_columns, fixed.null_space
        aliased = np.array([name in fixed.aliased for name in columns], dtype=bool)
        kept = tuple(np.flatnonzero(~aliased).tolist())
        if not fixed.aliased:
            return cls(columns, kept, null_space, np.ones(len(columns)), np.empty(0))
        scales = np.sqrt(np.einsum("ij,ij->j", matrix, matrix) / len(matrix))
        scales[scales == 0] = 1
        allowed = ALIASED * matrix[:, aliased].std(axis=0) + ROUNDING * (scales @ np.abs(null_space))
        # A column that was only nearly aliased must not cost a fitted row its estimate.
        seen = _departures(matrix, null_space, scales).max(axis=0)
        return cls(columns, kept, null_space, scales, np.maximum(allowed, 2 * seen))

    def contains(self, rows: Floats) -> NDArray[np.bool_]:
        if not len(self.slack):
            return np.ones(rows.shape[:-1], dtype=bool)
        return np.asarray((_departures(rows, self.null_space, self.scales) <= self.slack).all(axis=-1))


def _departures(rows: Floats, null_space: Floats, scales: Floats) -> Floats:
    sizes = (np.abs(rows) / scales).max(axis=-1, keepdims=True)
    return np.abs(rows @ null_space) / np.where(sizes > 0, sizes, 1)
