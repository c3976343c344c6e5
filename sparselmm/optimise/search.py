"""The search for the highest of a likelihood's maxima.

A correlation can have one for each sign, a short range competes with a random effect, and a covariate can have one
slope between subjects and another within them. So every start is tried, each such parameter is moved across its whole
range, and each rival β is followed. On large data that is done on a sample, and only the contenders meet all rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats
from sparselmm.covariance.kinds import NEAR
from sparselmm.covariance.parameters import Parameters
from sparselmm.engine.rivals import Rivals
from sparselmm.optimise.climber import Climber, Objective, ranked
from sparselmm.optimise.early_stop import KnownMaxima
from sparselmm.optimise.newton import Maximum, Point, hessian

_Point = TypeVar("_Point", bound=Point)

# The comparison of maxima, by differences of log-likelihood.
_CONTENDS = 10.0  # a sample cannot rank maxima that are closer than this, nor can a line through one of them
_RULED_OUT = 25.0  # what a sample finds so much worse than a maximum of all the rows is no match for it on those
_ABSURD = 1000.0  # for each row. A start so far below has variances too small by orders, and its climb would crawl
_DISTINCT = 0.01  # coarse climbs up one ridge end closer together than this
_HIGHER = 1e-3  # by which a maximum must exceed another to take its place
_LEVEL = 1e-9  # points of a line that differ by less are on a plateau

# The signs that there may be more maxima.
FEW_ROWS_PER_PARAMETER = 12
_MANY_PARAMETERS = 5  # the maxima of fewer are found from their own starts
_VAGUE_ERROR = 0.3  # the standard error of an unconstrained parameter that the data hardly determine
_PLATEAU_ERROR = 1.0  # that of one on a plateau
_FLAT_CURVATURE = 1e-8  # gives a flat direction a standard error of 10⁴
_OUTGROWN = 10  # times its start, beyond which a variance leaves the other parameters to explain other residuals

# Further starts.
_FAR_OUT = 7.0  # times its start: a variance that leaves β to the handful of rows that share a level
_DWARFINGS = (2.0, _FAR_OUT)  # ratios of about 100 and 10⁴ between two variances
_BATCH = 8  # random starts at a time
_MOST_RANDOM_STARTS = 40
_MOST_MIXED_STARTS = 16
_SHIFT_DEVIATION = 0.7  # the standard deviation of a random start's shift from the likeliest one
_LOG_FACTOR_RANGE = (-3, 1.5)  # of the logarithm of a random start's ratio to the likeliest one
_UNSEEN = 0.04  # the share of starts that may lead to maxima not yet seen: one batch, if all lead to one
_FREQUENCIES = np.linspace(0, np.pi, 33)[1:-1]  # in radians for each step, about as far apart as a cycle's peak is wide
_MOST_CYCLES = 3
_SAME_RIVAL = 0.2  # two rival βs are much the same if they differ by this share of the way from the fitted one


class Likelihood(Objective[_Point], Protocol[_Point]):
    """An objective that knows which of its parameters are fixed effects."""

    @property
    def simple_errors(self) -> bool:
        """Whether the rows, given the random effects, are independent and have at most one parameter."""

    @property
    def has_given_matrix(self) -> bool:
        """Whether the user's matrix, pedigree or map is part of V. Its spectrum may be spread in any way."""

    def rivals(self, point: _Point) -> Rivals:
        """The signs, at this maximum, of another."""

    def at_fixed_beta(self, beta: Floats) -> Objective[Any]:
        """The log-likelihood as a function of the covariance parameters alone."""

    def with_beta(self, unconstrained: Floats, beta: Floats) -> Floats:
        """Its own unconstrained parameters, for a point of `at_fixed_beta`."""


def search(
    likelihood: Likelihood[_Point], sample: Likelihood[_Point] | None, given: Floats | None, tick: Callable[[], object]
) -> Maximum[_Point] | None:
    """The highest maximum found, or None where the likelihood has no value at any start.

    `sample` is a cheaper likelihood on which to search first: that of some subjects, or an approximation on all the
    rows. `given` is a start to try before the parameters' own. `tick` is called at each evaluation.
    """
    whole = _Search(likelihood, tick)
    starts = likelihood.parameters.starts() if given is None else [given, *likelihood.parameters.starts()]
    on_sample = None if sample is None else _Sample(sample, tick, starts)
    best = whole.from_starts(on_sample, starts, given is not None)
    if best is not None and likelihood.parameters.scanned_variances.any():
        best = whole.past_scanned_variances(best)
    if best is not None and likelihood.has_given_matrix and _is_vague(best, likelihood.parameters):
        best = whole.past_other_shares(best)
    if best is None or not _may_have_many(best, likelihood):
        return best
    if on_sample is None:
        rivals = whole.scattered(best.point)
    else:
        rivals = whole.climber.climb(on_sample.scattered_beyond(best), coarsely=True)
    higher = whole.higher(rivals, best)
    return best if higher is None else whole.past_rivals(higher)


def needs_no_search(climbed: Maximum[_Point], parameters: Parameters) -> bool:
    """Whether a climb from the maximum of nearly the same rows can be trusted.

    It cannot where a correlation is vague: that may have changed its sign, and no climb crosses the plateau at zero.
    """
    return _correlations_are_determined(replace(climbed, curvature=climbed.point.curvature), parameters, _VAGUE_ERROR)


def lower_peaks(likelihood: Likelihood[_Point], top: _Point, within: float) -> list[_Point]:
    """The other maxima that can be found at most `within` below the highest, which is `top`."""
    whole = _Search(likelihood, lambda: None, stops_early=False)  # or a lower peak could be taken for a higher one
    peaks = [top]
    for coarse in whole.explore([top.unconstrained, *likelihood.parameters.starts()], every_start=True):
        if coarse.converged and top.value - within < coarse.point.value < peaks[-1].value - _DISTINCT:
            peaks.append(whole.climber.ascend(coarse.point, coarsely=False).point)
    return [peak for peak in peaks if peak.value < top.value - _DISTINCT]


class _Followed(NamedTuple):
    """A rival β that was held while the covariance climbed from every start."""

    beta: Floats
    radius: float  # within which another β has much the same maxima
    maxima: list[Floats]


@dataclass(frozen=True)
class _Search(Generic[_Point]):
    """The choice of starts for one likelihood: that of all the rows, or that of a sample of them."""

    likelihood: Likelihood[_Point]
    tick: Callable[[], object]
    stops_early: bool = field(default=True, kw_only=True)
    followed: list[_Followed] = field(default_factory=list, init=False)

    @cached_property
    def climber(self) -> Climber[_Point]:
        return Climber(self.likelihood, self.tick, known=KnownMaxima(self.parameters) if self.stops_early else None)

    @property
    def parameters(self) -> Parameters:
        return self.likelihood.parameters

    def from_starts(
        self, sample: "_Sample[_Point] | None", starts: list[Floats], is_given: bool
    ) -> Maximum[_Point] | None:
        """The highest maximum to which these starts lead, or the rivals of those. The first may be the user's."""
        parameters = self.parameters
        if not parameters.searched.any() and (is_given or sample is None):
            first = self.climber.highest(starts[:1])
        elif sample is not None:
            first = self._near_those_of(sample)
        else:
            first = None
        if first is None or not first.converged:
            explored = self.explore(starts, every_start=sample is None)
            return self.climber.finish(ranked(explored if first is None else [first, *explored]), _DISTINCT)
        is_part = sample is not None and sample.likelihood.rows < self.likelihood.rows
        if sample is not None and is_part and not _correlations_are_determined(first, parameters, _VAGUE_ERROR):
            first = self._past_plateau(first, sample)
        return self.past_rivals(first)  # a sample may lack the very subjects whose covariates disagree

    def _past_plateau(self, best: Maximum[_Point], sample: "_Sample[_Point]") -> Maximum[_Point]:
        """A maximum that leaves a correlation vague, or a higher one that the sample could not tell from it.

        Whatever the sample rules out need not meet all the rows.
        """
        starts = [*(one.point.unconstrained for one in sample.on_plateaus), *_strongest_cycles(self.climber)]
        while True:
            starts += self._within_doubt(best.point, sample)
            higher = self.higher(self.climber.climb(starts, coarsely=True), best)
            if higher is None:
                return best
            best, starts = higher, []

    def _within_doubt(self, best: _Point, sample: "_Sample[_Point]") -> Iterator[Floats]:
        """Where the sample allows: the peaks of each scan's profile, and the starts that no scan covers."""
        (least,) = sample.climber.values([best.unconstrained]) - _RULED_OUT

        def is_allowed(held: NDArray[np.bool_], unconstrained: Floats) -> bool:
            return sample.climber.profile(unconstrained, held)[1] > least

        for held in self.parameters.searched_slots:
            lines = self.parameters.scans(best.unconstrained, held)
            for line in lines:
                heights = np.full((len(line), 2), -np.inf)
                nearest = _nearest(line, best)
                # Any region that the sample allows further out has one of the sample's own maxima.
                for side in (range(nearest, len(line)), reversed(range(nearest))):
                    for place in side:
                        if not is_allowed(held, line[place]):
                            break
                        heights[place] = self.climber.profile(line[place], held)
                places = {place for values in heights.T for place in _other_peaks(line, values, best)}
                yield from (line[place] for place in sorted(places))
            if held.sum() > 1 or not lines:
                yield from filter(partial(is_allowed, held), self.parameters.restarts(best.unconstrained, held))

    def past_rivals(self, best: Maximum[_Point]) -> Maximum[_Point]:
        """This maximum, or the last of those that are each a higher rival of the one before."""
        starts = self._rival_starts(best.point, every_start=False)
        while higher := self.higher(self.climber.climb(starts, coarsely=True), best):
            best = higher
            starts = [*self._rival_starts(best.point, every_start=False), *self._peaks_of_lines(best.point)]
        return best

    def past_scanned_variances(self, best: Maximum[_Point]) -> Maximum[_Point]:
        """This maximum, or the last of those that each lie above a peak along one such variance from the one before."""
        while True:
            peaks = list(self._peaks_of_lines(best.point, self.parameters.scanned_variances))
            higher = self.higher(self.climber.climb(peaks, coarsely=True), best)
            if higher is None:
                return best
            best = higher

    def past_other_shares(self, best: Maximum[_Point]) -> Maximum[_Point]:
        """This maximum, or a higher one at which the variances have quite other shares.

        Each cluster of a matrix's eigenvalues is a stratum, and may have a maximum at the ratio that suits it.
        """
        starts = [start for factor in _DWARFINGS for start in self.parameters.dwarfing_starts(factor)]
        return self.higher(self.climber.climb(starts, coarsely=True), best) or best

    def higher(self, coarse: list[Maximum[_Point]], best: Maximum[_Point]) -> Maximum[_Point] | None:
        """The highest of some coarse maxima, if it beats `best`. A climb that found no maximum is no rival."""
        least = best.point.value + _HIGHER
        found = self.climber.finish([one for one in coarse if one.converged and one.point.value > least], within=0)
        return found if found and found.converged and found.point.value > least else None

    def scattered(self, best: _Point) -> list[Maximum[_Point]]:
        """Coarse maxima above lopsided and mixed starts, and above random ones until those stop leading to new maxima.

        After n starts have led to w maxima, those not yet seen are expected to draw w(w + 1) / n(n − 1) of all starts
        (Boender and Rinnooy Kan, 1987).
        """
        random = np.random.default_rng(0)
        likeliest = self.parameters.starts()[0]
        far_out = self.parameters.dwarfing_starts(_FAR_OUT) if self.likelihood.simple_errors else []
        mixed = self.parameters.mixed_starts(best.unconstrained, most=_MOST_MIXED_STARTS)
        lopsided = [*self.parameters.lopsided_starts(), *self.parameters.disregarding_starts()]
        found = self.climber.climb([*lopsided, *far_out, *mixed], coarsely=True)
        least = best.value - _ABSURD * self.likelihood.rows
        for tried in range(_BATCH, _MOST_RANDOM_STARTS + 1, _BATCH):
            # Shifts change correlations and their signs. Factors take variances far up, or down to their boundary.
            shifts, log_factors = random.standard_normal((2, _BATCH // 2, len(likeliest)))
            shifted = likeliest + _SHIFT_DEVIATION * shifts
            multiplied = likeliest * np.exp(log_factors.clip(*_LOG_FACTOR_RANGE))
            is_absurd = self.climber.values(multiplied) < least
            scaled = [
                self.climber.to_scale(one) if absurd else one for one, absurd in zip(multiplied, is_absurd, strict=True)
            ]
            found += self.climber.climb([*shifted, *scaled], coarsely=True)
            heights = np.sort([one.point.value for one in found if one.converged])
            distinct = 1 + np.sum(np.diff(heights) > _DISTINCT)
            if distinct * (distinct + 1) < _UNSEEN * tried * (tried - 1):
                break
        return ranked(found)

    def _near_those_of(self, sample: "_Sample[_Point]") -> Maximum[_Point] | None:
        """The highest maximum that lies near one of a sample's."""
        contenders = sample.climber.distinct(sample.maxima, _CONTENDS)
        if sample.likelihood.rows < self.likelihood.rows:
            contenders = [one for one in contenders if not any(one is other for other in sample.on_plateaus)]
        climber = self.climber
        if contenders and self.likelihood.approximate_hessian:
            top = contenders[0].point
            correction = hessian(sample.climber, top) - top.curvature
            climber = replace(climber, hessian_correction=correction * self.likelihood.rows / sample.likelihood.rows)
        return climber.finish(contenders, _CONTENDS)

    def explore(self, starts: list[Floats], every_start: bool) -> list[Maximum[_Point]]:
        """Coarse maxima, ranked: above the starts, and then around each new leader."""
        found = self.climber.climb([*starts, *_strongest_cycles(self.climber)], coarsely=True)
        explored = -np.inf  # the value of the last leader
        while found and found[0].point.value > explored + _HIGHER:
            leader = found[0].point
            # Where the likelihood has no bound, each climb would end a little higher than the last.
            explored = leader.value if found[0].converged else np.inf
            more = [*self._rival_starts(leader, every_start), *self._peaks_of_lines(leader)]
            found = ranked(found + self.climber.climb(more, coarsely=True))
        return ranked(found + self.climber.climb(list(self._revivals(found)), coarsely=True))

    def _revivals(self, found: list[Maximum[_Point]]) -> Iterator[Floats]:
        """Where a process that has lost its variance, at the highest such maximum, could win by another correlation.

        The likelihood is level along that correlation, so only what the variance should then gain can show it.
        """
        contenders = [one for one in self.climber.distinct(found, _CONTENDS) if one.converged]
        for held in self.parameters.searched_slots:
            vague = (one.point for one in contenders if _standard_errors(one)[held].min() > _PLATEAU_ERROR)
            lines = ((point, line) for point in vague for line in self.parameters.scans(point.unconstrained, held))
            for point, line in lines:
                at_ends = self.climber.values([line[0], line[-1]])
                if np.abs(at_ends - point.value).max() < _DISTINCT:
                    heights = np.array([self.climber.profile(unconstrained, held)[1] for unconstrained in line])
                    if heights.max() > point.value + _HIGHER:
                        yield line[np.argmax(heights)]
                    break

    def _rival_starts(self, best: _Point, every_start: bool) -> list[Floats]:
        """The starts that the signs of another maximum call for: above all, one for each rival β.

        That is the covariance that suits the β, found from the likeliest start or from every one. So no structure need
        say which of its parameters can hold a subject's level.
        """
        parameters = self.parameters
        rivals = self.likelihood.rivals(best)
        starts = parameters.lopsided_starts() if rivals.uneven else []
        if parameters.searched.any():
            constrained, _ = parameters.constrained(best.unconstrained)
            if parameters.growth(constrained).max() > _OUTGROWN:
                starts += [*parameters.restarts(best.unconstrained), *self._tops_of_lines(parameters.starts()[0])]
        for beta in rivals.betas:
            found = self._at_held_beta(beta, rivals, every_start)
            starts += [self.likelihood.with_beta(unconstrained, beta) for unconstrained in found[:1]]
        return starts

    def _at_held_beta(self, beta: Floats, rivals: Rivals, every_start: bool) -> list[Floats]:
        """The covariances that suit one of the rival βs, ranked. Several strata often propose much the same."""
        at_beta = self.likelihood.at_fixed_beta(beta)
        known = KnownMaxima[Any](at_beta.parameters)
        held = Climber(at_beta, self.tick, coarse_tolerance=_DISTINCT, known=known, to_beat=rivals.unrestricted_loglik)
        similar = next((one for one in self.followed if np.linalg.norm(beta - one.beta) < one.radius), None)
        if similar is None:
            own = held.parameters.starts() if every_start else held.parameters.starts()[:1]
            starts = [held.to_scale(start) for start in [*own, *_strongest_cycles(held)]]
        else:
            starts = similar.maxima
        found = [one.point.unconstrained for one in held.distinct(held.climb(starts, coarsely=True), np.inf)]
        if every_start and found and similar is None:
            self.followed.append(_Followed(beta, _SAME_RIVAL * float(np.linalg.norm(beta - rivals.fitted)), found))
        return found

    def _peaks_of_lines(self, best: _Point, variances: NDArray[np.bool_] | None = None) -> Iterator[Floats]:
        """Along each parameter that can have several maxima, the peaks other than that of `best`.

        With `variances`, it goes along those alone.
        """
        for line in self.parameters.scans(best.unconstrained, variances):
            values = self.climber.values(line) if variances is None else self.climber.values_downwards(line)
            yield from (line[place] for place in _other_peaks(line, values, best))

    def _tops_of_lines(self, unconstrained: Floats) -> list[Floats]:
        """Along each parameter that can have several maxima, the highest point of the line through `unconstrained`."""
        return [line[np.argmax(self.climber.values(line))] for line in self.parameters.scans(unconstrained)]


@dataclass(frozen=True)
class _Sample(_Search[_Point]):
    """The search of a cheaper likelihood, whose maxima are starts for that of all the rows."""

    starts: list[Floats]

    @cached_property
    def maxima(self) -> list[Maximum[_Point]]:
        """Those above the starts, ranked."""
        return [found for found in self.explore(self.starts, every_start=True) if found.converged]

    @cached_property
    def on_plateaus(self) -> list[Maximum[_Point]]:
        """The lower ones that are worth a climb on all the rows only if those leave a correlation vague too."""
        return [
            one
            for one in self.climber.distinct(self.maxima, _CONTENDS)[1:]
            if not _correlations_are_determined(one, self.parameters, _PLATEAU_ERROR)
        ]

    def scattered_beyond(self, best: Maximum[_Point]) -> list[Floats]:
        """The top of `scattered`, if that is higher than its own maximum near `best`, and has not been followed."""
        own = self.climber.climb([best.point.unconstrained], coarsely=True)
        higher = self.higher(self.scattered(own[0].point), own[0]) if own else None
        if higher is None or (self.maxima and self.climber.is_same(higher.point, self.maxima[0].point)):
            return []
        return [higher.point.unconstrained]


def _other_peaks(line: Sequence[Floats], values: Floats, best: Point) -> list[int]:
    """The places of the peaks along a line through `best`, other than its own.

    Where `best` is on a plateau, no gradient shows what the others could gain off it, so its edges count too.
    """
    peaks = np.flatnonzero(_is_peak(values) & (values > best.value - _CONTENDS))
    nearest = _nearest(line, best)
    places = [place for place in peaks.tolist() if abs(place - nearest) > 1 or values[place] > best.value + _HIGHER]
    on_plateau = np.abs(values - best.value) < _LEVEL
    if on_plateau.sum() > 1:
        on_or_beside = np.convolve(on_plateau, [1, 1, 1], "same") > 0
        places += np.flatnonzero(on_or_beside & ~on_plateau).tolist()
    return places


def _nearest(line: Sequence[Floats], point: Point) -> int:
    return int(np.argmin([np.abs(unconstrained - point.unconstrained).max() for unconstrained in line]))


def _strongest_cycles(climber: Climber[Any]) -> list[Floats]:
    """A structure that can hold a cycle has a maximum near each frequency that stands out in the residuals."""
    line = climber.parameters.cycles(_FREQUENCIES)
    values = climber.values(line)
    peaks = np.flatnonzero(_is_peak(values))
    highest_first = peaks[np.argsort(-values[peaks])]
    return [line[place] for place in highest_first[:_MOST_CYCLES]]


def _is_peak(values: Floats) -> NDArray[np.bool_]:
    padded = np.r_[-np.inf, values, -np.inf]
    return values > np.maximum(padded[:-2], padded[2:]) + _LEVEL


def _may_have_many(found: Maximum[_Point], likelihood: Likelihood[_Point]) -> bool:
    """With few rows for each parameter, or many parameters that the data hardly determine, even variances compete."""
    parameters = likelihood.parameters
    if len(parameters.slots) > 1 and likelihood.rows < FEW_ROWS_PER_PARAMETER * parameters.size:
        return True
    if likelihood.simple_errors or parameters.size < _MANY_PARAMETERS:
        return False
    return _is_vague(found, parameters)


def _is_vague(found: Maximum[_Point], parameters: Parameters) -> bool:
    """Whether some parameter is on its boundary, or hardly determined."""
    if not parameters.size:
        return False
    # On a boundary the map to the constrained parameters has no derivative in some direction.
    _, jacobian = parameters.constrained(found.point.unconstrained)
    _, jacobian_at_start = parameters.constrained(parameters.starts()[0])
    singular_values = np.linalg.svd(np.linalg.solve(jacobian_at_start, jacobian), compute_uv=False)
    on_boundary = singular_values[-1] < NEAR
    return bool(on_boundary or _standard_errors(found).max() > _VAGUE_ERROR)


def _correlations_are_determined(found: Maximum[_Point], parameters: Parameters, error: float) -> bool:
    """Whether the data pin down each parameter that can have several maxima. If not, a sample may have misled."""
    return not parameters.searched.any() or bool(_standard_errors(found)[parameters.searched].max() < error)


def _standard_errors(found: Maximum[_Point]) -> Floats:
    """The standard errors of the unconstrained parameters."""
    eigenvalues, axes = np.linalg.eigh(found.curvature)
    return np.sqrt(axes**2 @ (1 / np.maximum(eigenvalues, _FLAT_CURVATURE)))
