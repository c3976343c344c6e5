"""The layout of dense blocks in stacks, each of which is assembled and factorised as one array.

Blocks with the same coordinates, as under a trial's schedule, are built and factorised once. A stack has a fixed cost,
which on small unbalanced data would be nearly all the cost. So a few short blocks join a stack of longer ones, padded
with rows that have a variance of one, no covariance and no data.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from sparselmm.arrays import Floats, Ints
from sparselmm.codes import row_keys, run_edges
from sparselmm.covariance.kernels import Derivative, Kernel
from sparselmm.covariance.points import Batch, Coordinates
from sparselmm.linalg.blocks import BlockCholesky

_MOST_ENTRIES = 2**18  # in the blocks of one stack, which bounds the arrays that are made for it
_MOST_PADDING = 2500  # entries, which cost about as much as one more stack
_MOSTLY_DISTINCT = 0.8  # where more than this share of a stack's blocks are distinct, each is treated as its own


def by_block_size(blocks: Ints) -> Ints:
    """A new order for rows that are sorted by block, in which the blocks go from the shortest to the longest."""
    sizes = np.diff(run_edges(blocks))
    return np.argsort(np.repeat(sizes, sizes), kind="stable")


def stacked(coordinate_sets: Sequence[Coordinates], blocks: Ints, solver: str) -> list["Stack"]:
    """The stacks of rows that are in the order of `by_block_size`."""
    stacks: list[Stack] = []
    first_row = first_pair = 0
    for sizes in _divided(np.diff(run_edges(blocks))):
        stacks.append(Stack(coordinate_sets, sizes, first_row, first_pair, solver))
        first_row, first_pair = stacks[-1].rows.stop, stacks[-1].pairs.stop
    return stacks


def _divided(sizes: Ints) -> Iterator[Ints]:
    """Rising sizes of blocks, in a run for each stack."""
    edges = run_edges(sizes).tolist()
    first = 0
    for start, stop in pairwise(edges):
        longer = int(sizes[stop]) if stop < len(sizes) else 0
        padding = np.sum(longer**2 - sizes[first:stop] ** 2)
        if longer and padding <= _MOST_PADDING:
            continue
        step = max(_MOST_ENTRIES // int(sizes[start]) ** 2, 1)
        yield from np.split(sizes[first:stop], range(step, stop - first, step))
        first = stop


class Stack:
    """Consecutive blocks, as arrays of (blocks, size, …). Its matrices are those of the distinct blocks.

    `rows` is its part of all the rows, and `pairs` its part of all the pairs of rows that share a block.
    """

    def __init__(
        self, coordinate_sets: Sequence[Coordinates], sizes: Ints, first_row: int, first_pair: int, solver: str
    ) -> None:
        self._sizes = sizes
        self.size = size = int(sizes[-1])
        self.rows = slice(first_row, first_row + int(sizes.sum()))
        self.pairs = slice(first_pair, first_pair + int(sizes @ sizes))
        self._is_padded = bool(sizes[0] < size)

        rows = self._row_numbers()
        signature = np.concatenate([sizes[:, None].astype(float), *_signatures(coordinate_sets, rows)], axis=1)
        keys = row_keys(signature)
        _, first, pattern, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        self.pattern: Ints | slice = pattern  # each block's place among the distinct ones
        self._members: sparse.csr_array | None = None  # sums over the blocks of each pattern
        if len(first) > _MOSTLY_DISTINCT * len(sizes):
            self.pattern = slice(None)
            first = np.arange(len(sizes))
            counts = np.ones_like(sizes)
        else:
            self._members = sparse.csr_array((np.ones(len(sizes)), (pattern, np.arange(len(sizes)))))
        self.counts = counts.astype(float)  # of each distinct block
        self._distinct = Batch(coordinate_sets, rows[first])
        self.is_present = np.arange(size) < sizes[first, None]  # of the distinct blocks' rows
        self.cholesky = BlockCholesky(len(first), size, solver)

    def _row_numbers(self) -> Ints:
        """(blocks, size). A block's last row stands in for its padding, so a structure meets no new place or lag."""
        starts = self.rows.start + np.cumsum(self._sizes) - self._sizes
        return starts[:, None] + np.minimum(np.arange(self.size), self._sizes[:, None] - 1)

    @cached_property
    def _present_rows(self) -> Ints:
        return np.flatnonzero(np.arange(self.size) < self._sizes[:, None])

    @cached_property
    def _present_pairs(self) -> Ints:
        return np.flatnonzero(self._is_pair[self.pattern])

    @cached_property
    def _is_pair(self) -> NDArray[np.bool_]:
        return self.is_present[:, :, None] & self.is_present[:, None, :]

    def listed_pairs(self) -> tuple[Ints, Ints]:
        """The first and the second row of each of its pairs."""
        rows = self._row_numbers().astype(np.int32)
        first, second = np.broadcast_arrays(rows[:, :, None], rows[:, None, :])
        return self.to_pairs(first), self.to_pairs(second)

    def covariance(self, kernel: Kernel) -> Floats:
        blocks = kernel.covariance(self._distinct)
        return np.where(self._is_pair, blocks, np.eye(self.size)) if self._is_padded else blocks

    def derivatives(self, kernel: Kernel) -> Iterator[Derivative]:
        for parameter, values in kernel.derivatives(self._distinct):
            yield Derivative(parameter, np.where(self._is_pair, values, 0) if self._is_padded else values)

    def of(self, columns: Floats) -> Floats:
        """Its rows of an array over all the rows, as (blocks, size, …)."""
        own = columns[self.rows]
        if self._is_padded:
            own = _padded(own, self._present_rows, len(self._sizes) * self.size)
        return own.reshape(len(self._sizes), self.size, *columns.shape[1:])

    def to_rows(self, values: Floats) -> Floats:
        """The inverse of `of`."""
        joined = values.reshape(len(values) * self.size, *values.shape[2:])
        return joined.take(self._present_rows, axis=0) if self._is_padded else joined

    def on_pairs(self, entries: Floats) -> Floats:
        """Its part of an array over all the pairs, as (blocks, size, size)."""
        own = entries[self.pairs]
        if self._is_padded:
            own = _padded(own, self._present_pairs, len(self._sizes) * self.size**2)
        return own.reshape(-1, self.size, self.size)

    def to_pairs(self, matrices: NDArray[Any]) -> NDArray[Any]:
        """The inverse of `on_pairs`."""
        return matrices.take(self._present_pairs) if self._is_padded else matrices.ravel()

    def by_pattern(self, matrices: Floats) -> Floats:
        """The sum of the blocks' matrices for each distinct block."""
        if self._members is None:
            return matrices
        return (self._members @ matrices.reshape(len(matrices), -1)).reshape(-1, self.size, self.size)


def _padded(values: Floats, places: Ints, length: int) -> Floats:
    padded = np.zeros((length, *values.shape[1:]))
    padded[places] = values
    return padded


def _signatures(coordinate_sets: Sequence[Coordinates], rows: Ints) -> Iterator[Floats | Ints]:
    """All that a block's covariance can depend on."""
    for coordinates in coordinate_sets:
        here = coordinates.take(rows)
        yield here.values.reshape(len(rows), rows.shape[1] * here.values.shape[2])
        if here.level is not None:
            yield here.level
        yield from here.covariates.values()
        if here.group is not None:
            # Only which rows share a group matters, so each group is named by its first row.
            yield (here.group[:, :, None] == here.group[:, None, :]).argmax(axis=2)
