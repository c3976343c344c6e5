"""The rough facts about the data from which parameters take their starts and scales."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.points import Site
from sparselmm.partitions import sorted_order


@dataclass(frozen=True)
class Gaps:
    """Distances from rows to their neighbours in a block, and across a block."""

    shortest: float = 1.0
    short: float = 1.0
    typical: float = 1.0
    span: float = 1.0
    whole: bool = True
    step: int = 1  # the greatest common divisor of whole gaps
    longest: int = 0  # lag in a block


@dataclass(frozen=True)
class Context:
    """One structure's view of the data. Each fact is measured only if a parameter asks for it."""

    site: Site
    levels: tuple[str, ...] = ()
    residuals: Floats | None = None  # of least squares, where the rows are observations
    level_variances: Floats | None = None  # relative ones, where the rows are random effects
    basis: Floats | None = None  # takes effects as they are fitted to effects as the user wrote them

    @property
    def measured(self) -> dict[str, Any]:
        """Of the facts that set a parameter's size, range or scale, those that were asked for."""
        return {name: vars(self)[name] for name in ("block_size", "gaps", "variances") if name in vars(self)}

    def knowing(self, measured: Mapping[str, Any]) -> Self:
        """With facts that were measured earlier, on rows that the site need not hold."""
        vars(self).update(measured)
        return self

    @cached_property
    def _group(self) -> Ints:
        return np.zeros(len(self.site.coordinates), np.intp) if self.site.group is None else self.site.group

    @cached_property
    def block_size(self) -> int:
        """The most rows in a block."""
        return int(np.bincount(self._group).max())

    @cached_property
    def gaps(self) -> Gaps:
        coordinates, dimensions = self.site.coordinates, self.site.coordinates.shape[1]
        if not dimensions:
            return Gaps()
        order = sorted_order([self._group, *coordinates.T])
        group, coordinates = self._group[order], coordinates[order]
        starts = np.flatnonzero(np.r_[True, group[1:] != group[:-1]])
        spans = np.maximum.reduceat(coordinates, starts) - np.minimum.reduceat(coordinates, starts)
        span = float(np.linalg.norm(spans, axis=1).max())
        if span == 0:
            return Gaps()
        if dimensions == 1:
            gaps = np.diff(coordinates[:, 0])[group[1:] == group[:-1]]
        else:
            from scipy.spatial import KDTree

            apart = np.unique(np.column_stack([coordinates, 2 * span * group]), axis=0)
            gaps = KDTree(apart).query(apart, [2], distance_upper_bound=1.5 * span)[0]
        gaps = gaps[(gaps > 0) & np.isfinite(gaps)]
        shortest, short, typical = np.quantile(gaps, [0, 0.05, 0.5])
        whole = dimensions == 1 and shortest > 0.5 and bool(np.all(np.abs(gaps - np.rint(gaps)) < 1e-9))
        step = int(np.gcd.reduce(np.rint(gaps).astype(np.int64))) if whole and span < 2**62 else 1
        return Gaps(float(shortest), float(short), float(typical), span, whole, step, round(span))

    @cached_property
    def variances(self) -> Floats:
        """Each level's variance, relative to the others."""
        if self.residuals is None or self.site.level is None:
            return np.ones(len(self.levels)) if self.level_variances is None else self.level_variances
        squares = self.residuals**2 / np.mean(self.residuals**2)
        # One row's worth of the pooled variance keeps a level with few rows, or none, away from zero.
        sums, counts = (np.bincount(self.site.level, weights, len(self.levels)) for weights in (squares, None))
        return (sums + squares.mean() / max(counts.max(), 1)) / np.maximum(counts, 1)

    @cached_property
    def correlations(self) -> Floats:
        """A positive definite guess at the correlations between levels."""
        size = len(self.levels)
        if self.residuals is None or self.site.level is None:
            return np.eye(size)
        places = (self._group, self.site.level)
        scaled = self.residuals / np.sqrt(np.mean(self.residuals**2) * self.variances[self.site.level])
        values, seen = (
            sparse.csr_array((column, places), shape=(self._group.max() + 1, size))
            for column in (scaled, np.ones(len(scaled)))
        )
        guess = (values.T @ values).toarray() / ((seen.T @ seen).toarray() + 1)
        np.fill_diagonal(guess, 1)
        spectrum, axes = np.linalg.eigh(guess)
        return (axes * np.maximum(spectrum, 0.05)) @ axes.T
