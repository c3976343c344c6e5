"""The search for the highest of a likelihood's maxima.

A correlation can have one for each sign, a short range competes with a random effect, and a covariate can have one
slope between subjects and another within them. So every start is tried, each such parameter is moved across its whole
range, and each rival β is followed. On large data that is done on a sample, and only the contenders meet all rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats
from sparselmm.covariance.kinds import NEAR
from sparselmm.covariance.parameters import Parameters
from sparselmm.likelihood.climber import Climber, Objective, ranked
from sparselmm.likelihood.maximise import Maximum, Point, hessian
from sparselmm.likelihood.rivals import Rivals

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


class Likelihood(Objective[_Point], Protocol[_Point]):
    """One that knows which of its parameters are fixed effects."""

    @property
    def simple_errors(self) -> bool:
        """Whether the rows, given the random effects, are independent and have at most one parameter."""

    def rivals(self, point: _Point) -> Rivals:
        """The signs, at this maximum, of another."""

    def at_fixed_beta(self, beta: Floats) -> Objective[Any]:
        """As a function of the covariance parameters alone."""

    def with_beta(self, free: Floats, beta: Floats) -> Floats:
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
    for rough in whole.explore([top.free, *likelihood.parameters.starts()], every_start=True):
        if rough.converged and top.value - within < rough.point.value < peaks[-1].value - _DISTINCT:
            peaks.append(whole.climber.ascend(rough.point, roughly=False).point)
    return [peak for peak in peaks if peak.value < top.value - _DISTINCT]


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
        mixed = self.parameters.mixed_starts(best.free, most=2 * _BATCH)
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
        own = self.climber.climb([best.point.free], roughly=True)
        higher = self.higher(self.scattered(own[0].point), own[0]) if own else None
        return [] if higher is None else [higher.point.free]

    def _near_those_of(self, pilot: "_Search[_Point]", starts: list[Floats]) -> Maximum[_Point] | None:
        """The highest maximum that lies near one of a sample's."""
        contenders = [found for found in pilot.explore(starts, every_start=True) if found.converged]
        contenders[1:] = [one for one in contenders[1:] if _correlations_are_determined(one, self.parameters, _PLATEAU)]
        climber = self.climber
        if contenders and self.likelihood.rough:
            missed = hessian(pilot.climber, contenders[0].point) - contenders[0].point.curvature
            climber = replace(climber, missed=missed * self.likelihood.rows / pilot.likelihood.rows)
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
        if parameters.searched.any() and parameters.growth(parameters.natural(best.free)[0]).max() > _OUTGROWN:
            starts += [*parameters.restarts(best.free), *self._tops_of_lines(parameters.starts()[0])]
        for beta in rivals.betas:
            held = Climber(self.likelihood.at_fixed_beta(beta), self.tick, rough_tolerance=_DISTINCT)
            own = [*held.parameters.starts()[: None if every_start else 1], *_strongest_cycles(held)]
            found = held.climb([held.to_scale(start) for start in own], roughly=True)
            starts += [self.likelihood.with_beta(one.point.free, beta) for one in found[:1]]
        return starts

    def _peaks_of_lines(self, best: _Point) -> Iterator[Floats]:
        """Along each parameter that can have several maxima, the peaks other than that of `best`.

        Where `best` is on a plateau, no slope shows what the others could gain off it, so its edges count too.
        """
        for line in self.parameters.scans(best.free):
            values = self.climber.values(line)
            peaks = _is_peak(values) & (values > best.value - _CONTENDS)
            home = np.argmin([np.abs(free - best.free).max() for free in line])
            yield from (line[i] for i in np.flatnonzero(peaks) if abs(i - home) > 1 or values[i] > best.value + _HIGHER)
            level = np.abs(values - best.value) < _LEVEL
            if level.sum() > 1:
                yield from (line[i] for i in np.flatnonzero(~level & (np.convolve(level, [1, 1, 1], "same") > 0)))

    def _tops_of_lines(self, free: Floats) -> list[Floats]:
        """Along each parameter that can have several maxima, the highest point of the line through `free`."""
        return [line[np.argmax(self.climber.values(line))] for line in self.parameters.scans(free)]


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
    here, at_start = (parameters.natural(free)[1] for free in (found.point.free, parameters.starts()[0]))
    on_boundary = np.linalg.svd(np.linalg.solve(at_start, here), compute_uv=False)[-1] < NEAR
    return bool(on_boundary or _errors(found).max() > _VAGUE)


def _correlations_are_determined(found: Maximum[_Point], parameters: Parameters, error: float) -> bool:
    """Whether the data pin down each parameter that can have several maxima. If not, a sample may have misled."""
    return not parameters.searched.any() or bool(_errors(found)[parameters.searched].max() < error)


def _errors(found: Maximum[_Point]) -> Floats:
    """The standard errors of the free parameters; along a flat direction, 10⁴."""
    values, axes = np.linalg.eigh(found.curvature)
    return np.sqrt(axes**2 @ (1 / np.maximum(values, 1e-8)))
