"""Sums and exact quantiles of a column of numbers that is spread over partitions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats, Ints
from sparselmm.distributed.tasks import Pieces, each, guarded, persisted, total

_SIGN = np.uint64(2**63)  # a float's sign bit


@dataclass(frozen=True)
class Column:
    """A column of floats, as an array for each partition."""

    pieces: Pieces

    @classmethod
    def of(cls, function: Callable[[Any], Floats], pieces: Pieces) -> "Column":
        return cls(persisted(each(guarded(function), pieces)))

    @cached_property
    def count(self) -> int:
        return self.sum(len)

    def sum(self, function: Callable[[Floats], Any]) -> Any:
        return total(function, self.pieces)

    def between(self, low: float, high: float) -> "Column":
        return Column(each(guarded(lambda x: x[(x >= low) & (x <= high)]), self.pieces))

    def quantiles(self, shares: Floats) -> list[float]:
        """The quantiles as NumPy defines them: linear between neighbouring order statistics."""
        places = shares * (self.count - 1)
        ranks = np.r_[np.floor(places), np.ceil(places)].astype(np.int64)
        below, above = np.split(self._order_statistics(ranks), 2)
        return list(map(float, below + (above - below) * (places % 1)))

    def _order_statistics(self, ranks: Ints) -> Floats:
        """The values with these ranks, from 0, by radix selection.

        Each of eight passes settles one byte of each value, from the highest: it counts the values below 256 guesses,
        and keeps the greatest guess with no more below it than the rank.
        """
        ordered = persisted(each(lambda x: np.sort(_to_bits(x)), self.pieces))
        found = np.zeros(len(ranks), np.uint64)
        for shift in range(56, -1, -8):
            guesses = found[:, None] + (np.arange(256, dtype=np.uint64) << np.uint64(shift))  # (ranks, 256)
            smaller = total(partial(np.searchsorted, v=guesses), ordered)
            best = (smaller <= ranks[:, None]).sum(axis=1) - 1
            found = guesses[np.arange(len(ranks)), best]
        return _from_bits(found)


def _to_bits(values: Floats) -> NDArray[np.uint64]:
    """Whole numbers in the same order as the values."""
    bits = np.ascontiguousarray(values).view(np.uint64)
    return np.where(bits & _SIGN, ~bits, bits | _SIGN)


def _from_bits(bits: NDArray[np.uint64]) -> Floats:
    return np.where(bits & _SIGN, bits ^ _SIGN, ~bits).view(np.float64)
