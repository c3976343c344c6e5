"""Climbs from given starts to the maxima above them, also where those lie on a boundary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, Protocol, TypeVar

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.parameters import Parameters
from sparselmm.likelihood.maximise import Maximum, Point, attempt, maximise

_Point = TypeVar("_Point", bound=Point)
_Found = TypeVar("_Found", bound=Point, covariant=True)

FEW_ROWS = 5000  # up to here the average information may be far from the Hessian
_TOLERANCE, _TOLERANCE_PER_ROW = 1e-13, 1e-14  # of the log-likelihood, on few rows and on more
_EQUAL = 1e-7  # maxima that are this close rank by the order of their starts
_SAME_HEIGHT, _SAME_PLACE = 1e-3, 0.05  # within these two rough maxima are one; the second is relative
_INFLATION = 10.0  # of a start's variances, at each step
_NUDGE = 1e-3  # the share of the way to the likeliest start by which one without a value is moved
_MARGINS = (1e-5, 1e-6, 1e-7, 1e-8, 1e-9)  # by which a singular R may be kept positive definite
_MOST_LOST = 1e-3  # of the log-likelihood, to such a margin


class Objective(Protocol[_Found]):
    """A log-likelihood as a function of its free parameters."""

    rough: ClassVar[bool]  # its points' curvature stays off the Hessian however many rows there are

    @property
    def parameters(self) -> Parameters: ...

    @property
    def rows(self) -> int: ...

    @property
    def noise(self) -> float:
        """The rounding error of its value."""

    def __call__(self, free: Floats) -> _Found: ...

    def inside(self, margin: float) -> "Objective[_Found] | None":
        """The same, kept this far inside any boundary on which it has a value that cannot be computed."""


@dataclass(frozen=True)
class Climber(Generic[_Point]):
    objective: Objective[_Point]
    tick: Callable[[], object]
    missed: Floats | None = None  # by a rough curvature
    rough_tolerance: float = 1e-4  # of a climb that only has to rank its maximum

    def __call__(self, free: Floats) -> _Point:
        self.tick()
        return self.objective(free)

    @property
    def parameters(self) -> Parameters:
        return self.objective.parameters

    def values(self, line: Sequence[Floats]) -> Floats:
        """The objective at each point, and −∞ where it has no value."""
        return np.array([point.value if (point := attempt(self, free)) else -np.inf for free in line])

    def climb(self, starts: Sequence[Floats], roughly: bool) -> list[Maximum[_Point]]:
        """The maxima above these starts, ranked."""
        return ranked([self.ascend(point, roughly) for start in starts if (point := self._at_or_near(start))])

    def finish(self, contenders: list[Maximum[_Point]], within: float) -> Maximum[_Point] | None:
        """The highest point above the distinct contenders that are `within` this of the first."""
        kept: list[_Point] = []
        for point in (found.point for found in contenders):
            if point.value >= contenders[0].point.value - within and not any(self._same(point, one) for one in kept):
                kept.append(point)
        return next(iter(self.climb([point.free for point in kept], roughly=False)), None)

    def to_scale(self, start: Floats) -> Floats:
        """With its variances inflated together until they suit the residuals.

        From far too small a start, whichever variance grows fastest takes all, and leaves the rest on a plateau.
        """
        point = attempt(self, start)
        while point and (larger := attempt(self, self.parameters.inflated(point.free, _INFLATION))):
            if not larger.value > point.value + _SAME_HEIGHT:
                break
            point = larger
        return start if point is None else point.free

    def ascend(self, point: _Point, roughly: bool) -> Maximum[_Point]:
        found = self._maximise(point, roughly)
        if found.converged and (roughly or not found.stalled):
            return found
        return self._from_inside(found, roughly) or found

    def _at_or_near(self, start: Floats) -> _Point | None:
        """A start that an earlier climb found may lie on a boundary that can only be approached."""
        return attempt(self, start) or attempt(self, start + _NUDGE * (self.parameters.starts()[0] - start))

    def _maximise(self, point: _Point, roughly: bool) -> Maximum[_Point]:
        objective = self.objective
        missed = np.zeros((len(point.free),) * 2) if objective.rough and self.missed is None else self.missed
        if roughly:
            return maximise(self, point, self.rough_tolerance, objective.noise, missed=missed)
        small = objective.rows <= FEW_ROWS
        tolerance = _TOLERANCE if small else _TOLERANCE_PER_ROW * objective.rows
        return self._settled(maximise(self, point, tolerance, objective.noise, confirm=small, missed=missed))

    def _settled(self, found: Maximum[_Point]) -> Maximum[_Point]:
        """Moved exactly onto a boundary that the maximum has all but reached."""
        snapped = self.parameters.snapped(found.point.free)
        if not found.converged or (snapped == found.point.free).all():
            return found
        point = attempt(self, snapped)
        no_lower = point is not None and point.value > found.point.value - 10 * self.objective.noise
        return replace(found, point=point) if point and no_lower else found

    def _from_inside(self, stalled: Maximum[_Point], roughly: bool) -> Maximum[_Point] | None:
        """A maximum at which R is singular and V is not. W⁻¹ is needed, so it can only be approached.

        What each smaller margin gains says what is left. Where the likelihood has no bound, the gains do not shrink.
        """
        found, gain, lost = stalled, np.inf, np.inf
        for margin in _MARGINS:
            inside = self.objective.inside(margin)
            if inside is None or (start := attempt(inside, found.point.free)) is None:
                break
            nearer = replace(self, objective=inside)._maximise(start, roughly)
            if not nearer.converged:
                break
            if found is not stalled:
                earlier, gain = gain, abs(nearer.point.value - found.point.value)
                if gain > earlier / 2:
                    break
                lost = gain / 9  # each margin is a tenth of the one before
            found = nearer
            if lost < _MOST_LOST / 10:
                break
        no_such_boundary = stalled.converged and lost < self.objective.noise
        return None if lost > _MOST_LOST or no_such_boundary else found

    def _same(self, first: _Point, second: _Point) -> bool:
        """Whether two maxima are one. Their free forms may differ, as a square root's sign does."""
        one, other = (self.parameters.natural(point.free)[0][self.parameters.searched] for point in (first, second))
        return abs(first.value - second.value) < _SAME_HEIGHT and np.allclose(one, other, rtol=_SAME_PLACE, atol=0)


def ranked(found: list[Maximum[_Point]]) -> list[Maximum[_Point]]:
    """The highest first; of equals, the earliest that converged."""
    top = max((one.point.value for one in found), default=0)
    return sorted(found, key=lambda one: (max(top - one.point.value, _EQUAL), not one.converged))


def refine(objective: Objective[_Point], near: Maximum[_Point], tick: Callable[[], object]) -> Maximum[_Point]:
    """The maximum next to that of a slightly different likelihood, whose point is already one of this."""
    return Climber(objective, tick, near.curvature - near.point.curvature).ascend(near.point, roughly=False)
