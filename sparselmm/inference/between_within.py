"""Degrees of freedom by counting: a column of X belongs to the outermost level in whose units it is constant."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats, Ints
from sparselmm.errors import InputError
from sparselmm.partitions import lies_within


@dataclass(frozen=True)
class Strata:
    """How X's columns lie in the groups. Those of rows that share no level add up."""

    rows: int
    units: Ints  # of each group
    within: NDArray[np.bool_]  # (groups, groups): whether the first lies within the second
    spreads: Floats  # (groups, p): how far a column moves within a unit
    low: Floats
    high: Floats

    @classmethod
    def of(cls, x: Floats, groupings: Sequence[Ints]) -> Self:
        units, spreads = np.array([codes.max() + 1 for codes in groupings], int), np.empty((len(groupings), x.shape[1]))
        for codes, count, spread in zip(groupings, units, spreads, strict=True):
            member = np.empty(count, np.intp)
            member[codes] = np.arange(len(codes))
            spread[:] = np.abs(x - x[member[codes]]).max(axis=0)
        within = np.array([[lies_within(inner, outer) for outer in groupings] for inner in groupings], bool)
        return cls(len(x), units, within, spreads, x.min(axis=0), x.max(axis=0))

    def __add__(self, other: Self) -> "Strata":
        counts = self.rows + other.rows, self.units + other.units, self.within & other.within
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Strata(*counts, np.maximum(self.spreads, other.spreads), low, high)

    @property
    def df(self) -> Floats:
        """For each column: its level's units, less those of the level around it, less the columns at its level.

        The intercept is counted at the outermost level and tested at the innermost, as in nlme and mmrm.
        """
        nested = np.argsort(self.units, kind="stable")
        if not all(self.within[inner, outer] for outer, inner in pairwise(nested)):
            raise InputError("df='between_within' needs nested groups, and these are crossed. Use df='satterthwaite'.")
        level, tolerance = np.full(len(self.low), len(nested)), 1e-10 * (self.high - self.low)
        for depth, group in reversed(list(enumerate(nested))):
            level[self.spreads[group] <= tolerance] = depth
        df = np.diff([0, *self.units[nested], self.rows]) - np.bincount(level, minlength=len(nested) + 1)
        return np.where(df > 0, df, np.nan)[np.where(tolerance == 0, len(nested), level)]


def smallest_df(contrasts: Floats, df: Floats, sizes: Floats) -> Floats:
    """The least among the columns that a contrast involves. `sizes` are the columns' standard errors."""
    shares = np.abs(contrasts) * sizes
    return np.where(shares > 1e-10 * shares.max(axis=1, keepdims=True, initial=0), df, np.inf).min(
        axis=1, initial=np.inf
    )
