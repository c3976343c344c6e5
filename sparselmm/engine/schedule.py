"""Rows that lie at a few places, as under a trial's schedule. Each block of W is then part of one (m, m) matrix."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from sparselmm.arrays import Floats, Ints
from sparselmm.codes import lies_within, renumber, row_keys
from sparselmm.covariance.kernels import Kernel
from sparselmm.covariance.points import Batch, Places

_LEAST_ATTENDANCE = 1 / 8  # the share of the places at which a block has rows, on average. Below it padding costs much


@dataclass(frozen=True, eq=False)
class Schedule:
    """A place is a combination of all that W's entries depend on, such as a visit within an arm."""

    places: Ints  # of each row
    blocks: Ints  # of each row, numbered from zero
    attended: NDArray[np.bool_]  # (patterns, m): the distinct sets of places that blocks have
    pattern: Ints  # of each block
    # Each place with itself, and each two that some block has together. A structure may have no value for the rest.
    pairs: Batch

    @classmethod
    def of(cls, rows: Places, most: int) -> Self | None:
        """None unless the rows lie at no more than `most` places, and at different ones within a block."""
        if rows.blocks is None:
            return None
        _, blocks = renumber(rows.blocks)
        if not all(one.group is None or lies_within(blocks, one.group) for one in rows.coordinate_sets):
            return None
        places: Ints = np.zeros(len(rows), np.intp)
        for column in _columns(rows):
            distinct, codes = np.unique(column, return_inverse=True)
            _, places = renumber(places * len(distinct) + codes)
            if places.max() >= most:
                return None
        has_row = np.zeros((blocks.max() + 1, places.max() + 1), bool)
        has_row[blocks, places] = True
        if has_row.sum() < len(rows) or has_row.mean() < _LEAST_ATTENDANCE:
            return None

        _, first, pattern = np.unique(row_keys(has_row), return_index=True, return_inverse=True)
        attended = has_row[first]
        _, one_of_each = np.unique(places, return_index=True)
        sets = [replace(one.take(one_of_each), group=None) for one in rows.coordinate_sets]
        pairs = np.argwhere(np.triu(attended.T @ attended))
        return cls(places, blocks, attended, pattern, Batch(sets, pairs))

    @property
    def size(self) -> int:
        """m."""
        return self.attended.shape[1]

    @property
    def one_row(self) -> Ints:
        """Of each block."""
        rows = np.empty(len(self.pattern), np.intp)
        rows[self.blocks] = np.arange(len(self.blocks))
        return rows

    def padded(self, columns: Floats) -> Floats:
        """(n, c) columns as (blocks, m, c), with zeros where a block has no row."""
        padded = np.zeros((len(self.pattern), self.size, columns.shape[1]))
        padded[self.blocks, self.places] = columns
        return padded

    def by_pattern(self, matrices: Floats) -> Floats:
        """The sum of the blocks' (m, m) matrices for each pattern."""
        members = sparse.csr_array((np.ones(len(self.pattern)), (self.pattern, np.arange(len(self.pattern)))))
        return (members @ matrices.reshape(len(matrices), -1)).reshape(-1, self.size, self.size)

    def covariance(self, kernel: Kernel) -> Floats:
        """The (m, m) matrix, with zeros for places that no block has together."""
        matrix = np.zeros((self.size, self.size))
        entries, cells = self._entries
        matrix[cells] = kernel.covariance(self.pairs).take(entries)
        return matrix

    def derivatives(self, kernel: Kernel, parameters: int) -> Floats:
        """Its derivatives, as (parameters, m, m)."""
        table = np.zeros((parameters, self.size, self.size))
        entries, cells = self._entries
        for index, values in kernel.derivatives(self.pairs):
            table[index if isinstance(index, int) else index.take(entries), *cells] += values.take(entries)
        return table

    @cached_property
    def _entries(self) -> tuple[Ints, tuple[Ints, Ints]]:
        """Places in the flattened 2 × 2 matrices of the `pairs`, and the cells of the (m, m) matrix that they fill."""
        first, second = self.pairs.rows.T
        (apart,) = np.nonzero(first != second)
        places = np.arange(4 * len(first)).reshape(-1, 2, 2)
        # A place with itself gives its variance, which is not the covariance of two rows at it.
        upper = np.where(first == second, places[:, 0, 0], places[:, 0, 1])
        entries = np.r_[upper, places[apart, 1, 0]]
        return entries, (np.r_[first, second[apart]], np.r_[second, first[apart]])


def _columns(rows: Places) -> Iterator[Floats | Ints]:
    for coordinates in rows.coordinate_sets:
        yield from coordinates.values.T
        if coordinates.level is not None:
            yield coordinates.level
        yield from coordinates.covariates.values()
