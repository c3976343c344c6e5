"""The search for the highest of a likelihood's maxima.

A correlation can have one for each sign, a short range competes with a random effect, and a covariate can have one
slope between subjects and another within them. So every start is tried, each such parameter is moved across its whole
range, and each rival β is followed. On large data that is done on a sample, and only the contenders meet all rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats
from sparselmm.covariance.kinds import NEAR
from sparselmm.covariance.parameters import Parameters
from sparselmm.engine.rivals import Rivals
from sparselmm.optimise.newton import Maximum, Point, attempt, hessian, maximise

_Point = TypeVar("_Point", bound=Point)
# Differences of log-likelihood.
_CONTENDS = 10.0  # a sample cannot rank maxima that are closer than this, nor can a line through one of them
_DISTINCT = 0.01  # rough climbs up one ridge end closer together than this
_HIGHER = 1e-3  # by which a maximum must exceed another to take its place
_LEVEL = 1e-9  # points of a line that differ by less are on a plateau
_THIN = 12  # rows for each parameter
_MANY = 5  # parameters; the maxima of fewer are found from their own starts
_VAGUE, _PLATEAU = 0.3, 1.0  # standard errors of a free parameter
_OUTGROWN = 10  # times its start, beyond which a variance leaves the other parameters to explain other residuals
_FAR_OUT = 7.0  # times its start: a variance that leaves β to the handful of rows that share a level
_BATCH, _MOST_SCATTERED = 8, 40  # random starts
_FREQUENCIES = np.linspace(0, np.pi, 33)[1:-1]  # in radians for each step, about as far apart as a cycle's peak is wide
_MOST_CYCLES = 3
_UNSEEN = 0.04  # the share of starts that may lead to maxima not yet seen: one batch, if all lead to one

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


class Likelihood(Objective[_Point], Protocol[_Point]):
    """One that knows which of its parameters are fixed effects."""

    @property
    def simple_errors(self) -> bool:
        """Whether the rows, given the random effects, are independent and have at most one parameter."""

    def rivals(self, point: _Point) -> Rivals:
        """The signs, at this maximum, of another."""

    def at_fixed_beta(self, beta: Floats) -> Objective[Any]:
        """As a function of the covariance parameters alone."""

    def with_beta(self, unconstrained: Floats, beta: Floats) -> Floats:
        """Its own free form, for a point of `at_fixed_beta`."""


def search(
    likelihood: Likelihood[_Point], sample: Likelihood[_Point] | None, given: Floats | None, tick: Callable[[], object]
) -> Maximum[_Point] | None:
    """The highest maximum found, or None where the likelihood has no value at any start."""
    whole = _Search(likelihood, tick)
    pilot = None if sample is None else _Search(sample, tick)
    best = whole.from_starts(pilot, given)
    if best is None or not _may_have_many(best, likelihood):
        return best
    if pilot is None:
        rivals = whole.scattered(best.point)
    else:
        rivals = whole.climber.climb(pilot.scattered_beyond(best), roughly=True)
    higher = whole.higher(rivals, best)
    return best if higher is None else whole.past_rivals(higher)


def lower_peaks(likelihood: Likelihood[_Point], top: _Point, within: float) -> list[_Point]:
    """The other maxima that can be found at most `within` below the highest, which is `top`."""
    whole = _Search(likelihood, lambda: None)
    peaks = [top]
    for rough in whole.explore([top.unconstrained, *likelihood.parameters.starts()], every_start=True):
        if rough.converged and top.value - within < rough.point.value < peaks[-1].value - _DISTINCT:
            peaks.append(whole.climber.ascend(rough.point, roughly=False).point)
    return [peak for peak in peaks if peak.value < top.value - _DISTINCT]


@dataclass(frozen=True)
class Climber(Generic[_Point]):
    objective: Objective[_Point]
    tick: Callable[[], object]
    correction_guess: Floats | None = None  # by a rough curvature
    rough_tolerance: float = 1e-4  # of a climb that only has to rank its maximum

    def __call__(self, unconstrained: Floats) -> _Point:
        self.tick()
        return self.objective(unconstrained)

    @property
    def parameters(self) -> Parameters:
        return self.objective.parameters

    def values(self, line: Sequence[Floats]) -> Floats:
        """The objective at each point, and −∞ where it has no value."""
        return np.array([point.value if (point := attempt(self, unconstrained)) else -np.inf for unconstrained in line])

    def climb(self, starts: Sequence[Floats], roughly: bool) -> list[Maximum[_Point]]:
        """The maxima above these starts, ranked."""
        return ranked([self.ascend(point, roughly) for start in starts if (point := self._at_or_near(start))])

    def finish(self, contenders: list[Maximum[_Point]], within: float) -> Maximum[_Point] | None:
        """The highest point above the distinct contenders that are `within` this of the first."""
        kept: list[_Point] = []
        for point in (found.point for found in contenders):
            if point.value >= contenders[0].point.value - within and not any(self._same(point, one) for one in kept):
                kept.append(point)
        return next(iter(self.climb([point.unconstrained for point in kept], roughly=False)), None)

    def to_scale(self, start: Floats) -> Floats:
        """With its variances inflated together until they suit the residuals.

        From far too small a start, whichever variance grows fastest takes all, and leaves the rest on a plateau.
        """
        point = attempt(self, start)
        while point and (larger := attempt(self, self.parameters.inflated(point.unconstrained, _INFLATION))):
            if not larger.value > point.value + _SAME_HEIGHT:
                break
            point = larger
        return start if point is None else point.unconstrained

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
        correction_guess = (
            np.zeros((len(point.unconstrained),) * 2)
            if objective.approximate_hessian and self.correction_guess is None
            else self.correction_guess
        )
        if roughly:
            return maximise(self, point, self.rough_tolerance, objective.noise, correction_guess=correction_guess)
        small = objective.rows <= FEW_ROWS
        tolerance = _TOLERANCE if small else _TOLERANCE_PER_ROW * objective.rows
        return self._settled(
            maximise(self, point, tolerance, objective.noise, confirm=small, correction_guess=correction_guess)
        )

    def _settled(self, found: Maximum[_Point]) -> Maximum[_Point]:
        """Moved exactly onto a boundary that the maximum has all but reached."""
        snapped = self.parameters.snapped(found.point.unconstrained)
        if not found.converged or (snapped == found.point.unconstrained).all():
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
            if inside is None or (start := attempt(inside, found.point.unconstrained)) is None:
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
        one, other = (
            self.parameters.constrained(point.unconstrained)[0][self.parameters.searched] for point in (first, second)
        )
        return abs(first.value - second.value) < _SAME_HEIGHT and np.allclose(one, other, rtol=_SAME_PLACE, atol=0)


@dataclass(frozen=True)
class _Search(Generic[_Point]):
    """On all the rows, or on a sample of them."""

    likelihood: Likelihood[_Point]
    tick: Callable[[], object]

    @property
    def climber(self) -> Climber[_Point]:
        return Climber(self.likelihood, self.tick)

    @property
    def parameters(self) -> Parameters:
        return self.likelihood.parameters

    def from_starts(self, pilot: "_Search[_Point] | None", given: Floats | None) -> Maximum[_Point] | None:
        """The highest maximum to which the parameters' own starts lead, or the rivals of those."""
        parameters = self.parameters
        starts = parameters.starts() if given is None else [given, *parameters.starts()]
        if not parameters.searched.any() and (given is not None or pilot is None):
            first = next(iter(self.climber.climb(starts[:1], roughly=False)), None)
        else:
            first = None if pilot is None else self._near_those_of(pilot, starts)
        if first is not None and first.converged and _correlations_are_determined(first, parameters, _VAGUE):
            return self.past_rivals(first)  # a sample may lack the very subjects whose covariates disagree
        explored = self.explore(starts, every_start=pilot is None)
        return self.climber.finish(ranked([*filter(None, [first]), *explored]), _DISTINCT)

    def past_rivals(self, best: Maximum[_Point]) -> Maximum[_Point]:
        """This maximum, or the last of those that are each a higher rival of the one before."""
        starts = self._rival_starts(best.point, every_start=False)
        while higher := self.higher(self.climber.climb(starts, roughly=True), best):
            best = higher
            starts = [*self._rival_starts(best.point, every_start=False), *self._peaks_of_lines(best.point)]
        return best

    def higher(self, rough: list[Maximum[_Point]], best: Maximum[_Point]) -> Maximum[_Point] | None:
        """The highest of some rough maxima, if it beats `best`. A climb that found no maximum is no rival."""
        least = best.point.value + _HIGHER
        found = self.climber.finish([one for one in rough if one.converged and one.point.value > least], within=0)
        return found if found and found.converged and found.point.value > least else None

    def scattered(self, best: _Point) -> list[Maximum[_Point]]:
        """Rough maxima above lopsided and mixed starts, and above random ones until those stop leading to new maxima.

        After n starts have led to w maxima, those not yet seen are expected to draw w(w + 1) / n(n − 1) of all starts
        (Boender and Rinnooy Kan, 1987).
        """
        random, first = np.random.default_rng(0), self.parameters.starts()[0]
        far_out = self.parameters.dwarfing_starts(_FAR_OUT) if self.likelihood.simple_errors else []
        mixed = self.parameters.mixed_starts(best.unconstrained, most=2 * _BATCH)
        found = self.climber.climb([*self.parameters.lopsided_starts(), *far_out, *mixed], roughly=True)
        for tried in range(_BATCH, _MOST_SCATTERED + 1, _BATCH):
            # Shifts change correlations and their signs. Factors take variances far up, or down to their boundary.
            shifts, logs = random.standard_normal((2, _BATCH // 2, len(first)))
            found += self.climber.climb([*(first + 0.7 * shifts), *(first * np.exp(logs.clip(-3, 1.5)))], roughly=True)
            heights = np.sort([one.point.value for one in found if one.converged])
            distinct = 1 + np.sum(np.diff(heights) > _DISTINCT)
            if distinct * (distinct + 1) < _UNSEEN * tried * (tried - 1):
                break
        return ranked(found)

    def scattered_beyond(self, best: Maximum[_Point]) -> list[Floats]:
        """On a sample: the top of `scattered`, if that is higher than its own maximum near `best`."""
        own = self.climber.climb([best.point.unconstrained], roughly=True)
        higher = self.higher(self.scattered(own[0].point), own[0]) if own else None
        return [] if higher is None else [higher.point.unconstrained]

    def _near_those_of(self, pilot: "_Search[_Point]", starts: list[Floats]) -> Maximum[_Point] | None:
        """The highest maximum that lies near one of a sample's."""
        contenders = [found for found in pilot.explore(starts, every_start=True) if found.converged]
        contenders[1:] = [one for one in contenders[1:] if _correlations_are_determined(one, self.parameters, _PLATEAU)]
        climber = self.climber
        if contenders and self.likelihood.approximate_hessian:
            correction_guess = hessian(pilot.climber, contenders[0].point) - contenders[0].point.curvature
            climber = replace(climber, correction_guess=correction_guess * self.likelihood.rows / pilot.likelihood.rows)
        return climber.finish(contenders, _CONTENDS)

    def explore(self, starts: list[Floats], every_start: bool) -> list[Maximum[_Point]]:
        """Rough maxima, ranked: above the starts, and then around each new leader."""
        found = self.climber.climb([*starts, *_strongest_cycles(self.climber)], roughly=True)
        explored = -np.inf
        while found and (leader := found[0].point).value > explored + _HIGHER:
            # Where the likelihood has no bound, each climb would end a little higher than the last.
            explored = leader.value if found[0].converged else np.inf
            more = [*self._rival_starts(leader, every_start), *self._peaks_of_lines(leader)]
            found = ranked(found + self.climber.climb(more, roughly=True))
        return found

    def _rival_starts(self, best: _Point, every_start: bool) -> list[Floats]:
        """Above all, for each rival β the covariance that suits it, found from the likeliest start or from every one.

        So no structure need say which of its parameters can hold a subject's level.
        """
        parameters, rivals = self.parameters, self.likelihood.rivals(best)
        starts = parameters.lopsided_starts() if rivals.uneven else []
        if (
            parameters.searched.any()
            and parameters.growth(parameters.constrained(best.unconstrained)[0]).max() > _OUTGROWN
        ):
            starts += [*parameters.restarts(best.unconstrained), *self._tops_of_lines(parameters.starts()[0])]
        for beta in rivals.betas:
            held = Climber(self.likelihood.at_fixed_beta(beta), self.tick, rough_tolerance=_DISTINCT)
            own = [*held.parameters.starts()[: None if every_start else 1], *_strongest_cycles(held)]
            found = held.climb([held.to_scale(start) for start in own], roughly=True)
            starts += [self.likelihood.with_beta(one.point.unconstrained, beta) for one in found[:1]]
        return starts

    def _peaks_of_lines(self, best: _Point) -> Iterator[Floats]:
        """Along each parameter that can have several maxima, the peaks other than that of `best`.

        Where `best` is on a plateau, no slope shows what the others could gain off it, so its edges count too.
        """
        for line in self.parameters.scans(best.unconstrained):
            values = self.climber.values(line)
            peaks = _is_peak(values) & (values > best.value - _CONTENDS)
            home = np.argmin([np.abs(unconstrained - best.unconstrained).max() for unconstrained in line])
            yield from (line[i] for i in np.flatnonzero(peaks) if abs(i - home) > 1 or values[i] > best.value + _HIGHER)
            level = np.abs(values - best.value) < _LEVEL
            if level.sum() > 1:
                yield from (line[i] for i in np.flatnonzero(~level & (np.convolve(level, [1, 1, 1], "same") > 0)))

    def _tops_of_lines(self, unconstrained: Floats) -> list[Floats]:
        """Along each parameter that can have several maxima, the highest point of the line through `unconstrained`."""
        return [line[np.argmax(self.climber.values(line))] for line in self.parameters.scans(unconstrained)]


def _strongest_cycles(climber: Climber[Any]) -> list[Floats]:
    """A structure that can hold a cycle has a maximum near each frequency that stands out in the residuals."""
    line = climber.parameters.cycles(_FREQUENCIES)
    values = climber.values(line)
    peaks = np.flatnonzero(_is_peak(values))
    return [line[i] for i in peaks[np.argsort(-values[peaks])[:_MOST_CYCLES]]]


def _is_peak(values: Floats) -> NDArray[np.bool_]:
    padded = np.r_[-np.inf, values, -np.inf]
    return values > np.maximum(padded[:-2], padded[2:]) + _LEVEL


def _may_have_many(found: Maximum[_Point], likelihood: Likelihood[_Point]) -> bool:
    """With few rows for each parameter, or many parameters that the data hardly determine, even variances compete."""
    parameters = likelihood.parameters
    if len(parameters.slots) > 1 and likelihood.rows < _THIN * parameters.size:
        return True
    if likelihood.simple_errors or parameters.size < _MANY:
        return False
    here, at_start = (
        parameters.constrained(unconstrained)[1]
        for unconstrained in (found.point.unconstrained, parameters.starts()[0])
    )
    on_boundary = np.linalg.svd(np.linalg.solve(at_start, here), compute_uv=False)[-1] < NEAR
    return bool(on_boundary or _errors(found).max() > _VAGUE)


def _correlations_are_determined(found: Maximum[_Point], parameters: Parameters, error: float) -> bool:
    """Whether the data pin down each parameter that can have several maxima. If not, a sample may have misled."""
    return not parameters.searched.any() or bool(_errors(found)[parameters.searched].max() < error)


def _errors(found: Maximum[_Point]) -> Floats:
    """The standard errors of the free parameters; along a flat direction, 10⁴."""
    values, axes = np.linalg.eigh(found.curvature)
    return np.sqrt(axes**2 @ (1 / np.maximum(values, 1e-8)))


def ranked(found: list[Maximum[_Point]]) -> list[Maximum[_Point]]:
    """The highest first; of equals, the earliest that converged."""
    top = max((one.point.value for one in found), default=0)
    return sorted(found, key=lambda one: (max(top - one.point.value, _EQUAL), not one.converged))


def refine(objective: Objective[_Point], near: Maximum[_Point], tick: Callable[[], object]) -> Maximum[_Point]:
    """The maximum next to that of a slightly different likelihood, whose point is already one of this."""
    return Climber(objective, tick, near.curvature - near.point.curvature).ascend(near.point, roughly=False)
