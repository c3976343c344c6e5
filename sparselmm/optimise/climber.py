"""Climbs to the local maxima of one objective, and ranks them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import ClassVar, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats
from sparselmm.covariance.parameters import Parameters
from sparselmm.optimise.early_stop import EarlyStop, KnownMaxima
from sparselmm.optimise.newton import Maximum, Point, attempt, maximise, predicted_increase

_Point = TypeVar("_Point", bound=Point)
_Found = TypeVar("_Found", bound=Point, covariant=True)

# One climb. Tolerances are in units of log-likelihood.
FEW_ROWS = 5000  # up to here the average information may be far from the Hessian
_TOLERANCE = 1e-13  # on few rows
_TOLERANCE_PER_ROW = 1e-14  # on more
_COARSE_TOLERANCE = 1e-4  # of a coarse climb, which only has to rank its maximum
_INFLATION = 10.0  # of a start's variances, at each step
_NUDGE = 1e-3  # the share of the way to the likeliest start by which a start without a value is moved
_SNAP_LOSS = 10  # times the noise: what a maximum may lose by its move onto a boundary
_MARGINS = (1e-5, 1e-6, 1e-7, 1e-8, 1e-9)  # by which a singular R may be kept positive definite
_MOST_LOST = 1e-3  # the log-likelihood that such a margin may cost
_LITTLE_LOST = _MOST_LOST / 10  # a cost so low that no smaller margin is tried

# The comparison of maxima, by differences of log-likelihood.
_HOPELESS = 500.0  # a smaller variance fits worse still, and what it saves in log|V| cannot make up for so much
_EQUAL = 1e-7  # maxima that are this close rank by the order of their starts
_SAME_HEIGHT = 1e-3  # two coarse maxima are one if they are this close,
_SAME_PLACE = 0.05  # and if their parameters differ by less than this share,
_NOTHING = 1e-4  # or than this share of their start, as on the way to a limit of zero


class Objective(Protocol[_Found]):
    """A log-likelihood as a function of its unconstrained parameters."""

    approximate_hessian: ClassVar[bool]  # its points' curvature stays off the Hessian however many rows there are

    @property
    def parameters(self) -> Parameters: ...

    @property
    def rows(self) -> int: ...

    @property
    def noise(self) -> float:
        """The rounding error of its value."""

    def __call__(self, unconstrained: Floats) -> _Found: ...

    def inside(self, margin: float) -> "Objective[_Found] | None":
        """The same, kept this far inside any boundary on which it has a value that cannot be computed."""


def refine(objective: Objective[_Point], near: Maximum[_Point], tick: Callable[[], object]) -> Maximum[_Point]:
    """The maximum next to that of a slightly different likelihood. `near.point` is already a point of `objective`."""
    climber = Climber(objective, tick, hessian_correction=near.curvature - near.point.curvature)
    return climber.ascend(near.point, coarsely=False)


@dataclass(frozen=True)
class Climber(Generic[_Point]):
    """Climbs to local maxima of one objective: coarsely, to rank them, or to full precision."""

    objective: Objective[_Point]
    tick: Callable[[], object]
    hessian_correction: Floats | None = None  # minus the Hessian less the points' curvature, as each climb starts
    coarse_tolerance: float = _COARSE_TOLERANCE
    known: KnownMaxima[_Point] | None = None  # with them, a climb may be cut short
    to_beat: float = -np.inf  # a value that has been reached elsewhere, from which a crawl is no match

    def __call__(self, unconstrained: Floats) -> _Point:
        self.tick()
        return self.objective(unconstrained)

    @property
    def parameters(self) -> Parameters:
        return self.objective.parameters

    def values(self, line: Sequence[Floats]) -> Floats:
        """The objective at each point, and −∞ where it has no value."""
        points = (attempt(self, unconstrained) for unconstrained in line)
        return np.array([-np.inf if point is None else point.value for point in points])

    def values_downwards(self, line: Sequence[Floats]) -> Floats:
        """`values` along a rising variance. They are taken from the top, and only until the fit is hopeless."""
        values = np.full(len(line), -np.inf)
        for place in reversed(range(len(line))):
            (values[place],) = self.values([line[place]])
            if -np.inf < values[place] < values.max() - _HOPELESS:
                break
        return values

    def climb(self, starts: Sequence[Floats], coarsely: bool) -> list[Maximum[_Point]]:
        """The maxima above these starts, ranked."""
        by_start = self.known.by_start if self.known is not None and coarsely else {}
        for start in starts:
            if start.tobytes() not in by_start and (point := self._at_or_near(start)) is not None:
                by_start[start.tobytes()] = self.ascend(point, coarsely)
        return ranked([by_start[start.tobytes()] for start in starts if start.tobytes() in by_start])

    def highest(self, starts: Sequence[Floats]) -> Maximum[_Point] | None:
        """The highest maximum above these starts, to full precision."""
        found: list[Maximum[_Point]] = []
        for start in starts:
            to_beat = max((self._sure_value(one.point) for one in found if one.converged), default=-np.inf)
            found += replace(self, to_beat=to_beat).climb([start], coarsely=False)
        return ranked(found, self._sure_value)[0] if found else None

    def _sure_value(self, point: _Point) -> float:
        """Less what rounding may add where a variance has run away, so that the furthest climb does not win by it."""
        growth = self.parameters.growth(self.parameters.constrained(point.unconstrained)[0]).max(initial=0)
        return point.value - np.finfo(float).eps * self.objective.rows * growth

    def finish(self, contenders: list[Maximum[_Point]], within: float) -> Maximum[_Point] | None:
        """The highest maximum above the distinct contenders that are `within` this of the first."""
        return self.highest([one.point.unconstrained for one in self.distinct(contenders, within)])

    def distinct(self, contenders: list[Maximum[_Point]], within: float) -> list[Maximum[_Point]]:
        """Those that are `within` this of the first, each once."""
        kept: list[Maximum[_Point]] = []
        for one in contenders:
            contends = one.point.value >= contenders[0].point.value - within
            if contends and not any(self.is_same(one.point, other.point) for other in kept):
                kept.append(one)
        return kept

    def to_scale(self, start: Floats) -> Floats:
        """The start with its variances inflated together until they suit the residuals.

        From far too small a start, whichever variance grows fastest takes all, and leaves the rest on a plateau.
        """
        point = attempt(self, start)
        if point is None:
            return start
        while True:
            larger = attempt(self, self.parameters.inflated(point.unconstrained, _INFLATION))
            if larger is None or not larger.value > point.value + _SAME_HEIGHT:
                return point.unconstrained
            point = larger

    def ascend(self, point: _Point, coarsely: bool) -> Maximum[_Point]:
        """The maximum above one point. A climb that fails or stalls is tried again from inside the boundary."""
        found = self._maximise(point, coarsely)
        if found.converged and (coarsely or not found.stalled):
            return found
        return self._from_inside(found, coarsely) or found

    def _at_or_near(self, start: Floats) -> _Point | None:
        """A start that an earlier climb found may lie on a boundary that can only be approached."""
        return attempt(self, start) or attempt(self, start + _NUDGE * (self.parameters.starts()[0] - start))

    def _maximise(self, point: _Point, coarsely: bool) -> Maximum[_Point]:
        objective = self.objective
        correction = self.hessian_correction
        if correction is None and objective.approximate_hessian:
            size = len(point.unconstrained)
            correction = np.zeros((size, size))
        stop = None if self.known is None else EarlyStop(self.known, self.to_beat, self.coarse_tolerance, coarsely)
        if coarsely:
            found = maximise(self, point, self.coarse_tolerance, objective.noise, False, correction, stop)
        else:
            few_rows = objective.rows <= FEW_ROWS
            tolerance = _TOLERANCE if few_rows else _TOLERANCE_PER_ROW * objective.rows
            found = self._snapped(maximise(self, point, tolerance, objective.noise, few_rows, correction, stop))
        if stop is not None and found.converged:
            stop.known.add(found, stop.path)
        return found

    def profile(self, unconstrained: Floats, held: NDArray[np.bool_]) -> tuple[float, float]:
        """The value at a point, and what it should rise to as all but the `held` parameters adapt."""
        point = attempt(self, unconstrained)
        return (-np.inf, -np.inf) if point is None else (point.value, point.value + predicted_increase(point, ~held))

    def _snapped(self, found: Maximum[_Point]) -> Maximum[_Point]:
        """The maximum, moved exactly onto a boundary that it has all but reached."""
        snapped = self.parameters.snapped(found.point.unconstrained)
        if not found.converged or (snapped == found.point.unconstrained).all():
            return found
        point = attempt(self, snapped)
        if point is None:  # so near a boundary that can only be approached, the derivatives are mostly rounding
            return replace(found, stalled=True)
        if point.value > found.point.value - _SNAP_LOSS * self.objective.noise:
            return replace(found, point=point)
        return found

    def _from_inside(self, stalled: Maximum[_Point], coarsely: bool) -> Maximum[_Point] | None:
        """A maximum at which R is singular and V is not. W⁻¹ is needed, so it can only be approached.

        What each smaller margin gains says what is left. Where the likelihood has no bound, the gains do not shrink.
        """
        found = stalled
        gain = np.inf  # from the last margin to this one
        lost = np.inf  # what all smaller margins together would still gain
        for margin in _MARGINS:
            inside = self.objective.inside(margin)
            start = None if inside is None else attempt(inside, found.point.unconstrained)
            if inside is None or start is None:
                break
            nearer = replace(self, objective=inside, known=None)._maximise(start, coarsely)
            if not nearer.converged:
                break
            if found is not stalled:
                earlier_gain = gain
                gain = abs(nearer.point.value - found.point.value)
                if gain > earlier_gain / 2:
                    break
                lost = gain / 9  # a geometric series, since each margin is a tenth of the one before
            found = nearer
            if lost < _LITTLE_LOST:
                break
        no_such_boundary = stalled.converged and lost < self.objective.noise
        return None if lost > _MOST_LOST or no_such_boundary else found

    def is_same(self, first: _Point, second: _Point) -> bool:
        """Whether two maxima are one. Their unconstrained parameters may differ, as a square root's sign does."""
        parameters = self.parameters
        one = parameters.constrained(first.unconstrained)[0][parameters.searched]
        other = parameters.constrained(second.unconstrained)[0][parameters.searched]
        nothing = _NOTHING * np.abs(parameters.typical[parameters.searched])
        is_near = np.abs(one - other) <= _SAME_PLACE * np.abs(other) + nothing
        return abs(first.value - second.value) < _SAME_HEIGHT and bool(is_near.all())


def ranked(
    found: list[Maximum[_Point]], height: Callable[[_Point], float] = attrgetter("value")
) -> list[Maximum[_Point]]:
    """The highest first; of equals, the earliest that converged."""
    if len(found) < 2:
        return found
    top = max(height(one.point) for one in found)
    return sorted(found, key=lambda one: (max(top - height(one.point), _EQUAL), not one.converged))
