"""Profile-likelihood intervals for the covariance parameters, as they are reported.

A reported number may depend on several unconstrained ones, so it is held by an augmented Lagrangian and not by
elimination. Wherever such a maximum lands, it is exactly a point of the profile, and its multiplier is the derivative
there. So one maximisation serves for each of Newton's steps towards the end of the interval.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from sparselmm.arrays import Floats
from sparselmm.covariance.held import PartlyHeld
from sparselmm.covariance.kinds import Positive
from sparselmm.covariance.parameters import Parameters, Slot
from sparselmm.errors import InputError
from sparselmm.model.fitted import FittedModel, maximum_of
from sparselmm.optimise.newton import attempt, maximise
from sparselmm.optimise.search import lower_peaks

_MOST_STEPS = 60
_STIFFNESS = 20.0  # of the penalty, over the curvature that the profile is likely to have
_TOLERANCE = 1e-9  # of each maximisation
_ON_LIMIT = 1e-12  # in standard errors: an estimate this near to a limit of its range lies on it
_AS_INFINITE = 1e8  # in standard errors: a distance that stands for an infinite one
_AS_INFINITE_LOG = 50  # the same for a logarithm, beyond the estimate's own
_LEAST_POSITIVE = 1e-300  # keeps a logarithm finite
_NEAR_QUANTILE = 1e-3  # a signed root this near to the quantile needs only one more of Newton's steps
_LEVELLING_STEPS = 1000  # a profile is level if so many steps like the last would not drop to the cut
_LEAP = 1e-7  # the relative width of a bracket within which the profile is taken to be discontinuous
_MOST_GROWTH = 4  # of the distance, in one step
_FAR_OUTSIDE = 1.5  # times the quantile; from further out, a climb may end on another ridge than the estimate's


def profile_limits(fit: FittedModel, errors: Floats, confidence: float) -> Floats:
    """The lower and the upper limits, as (2, parameters). The standard errors only suggest the first steps."""
    if not fit.estimates.converged:
        raise InputError("A profile falls from the maximum, and this fit has not reached one. Fit a simpler model.")
    quantile = float(special.ndtri((1 + confidence) / 2))
    known = ~np.isnan(fit.model.covariance.parameters.reported(fit.estimates.known))
    known[len(fit.model.reported_labels) :] = False
    top = maximum_of(fit).point
    limits = np.full((2, len(errors)), np.nan)
    with np.errstate(all="ignore"):
        # Each peak that reaches the cut has values of its own around it, and the interval spans them all.
        peaks = [top, *lower_peaks(top.likelihood, top, within=quantile**2 / 2)]
        peak_quantiles = [np.sqrt(quantile**2 - 2 * (top.value - peak.value)) for peak in peaks]
        for place in map(int, np.flatnonzero(known)):
            lower, upper = [], []
            for peak, peak_quantile in zip(peaks, peak_quantiles, strict=True):
                below, above = profile_sides(peak, place, errors[place])
                lower.append(_limit(below, peak_quantile))
                upper.append(_limit(above, peak_quantile))
            limits[:, place] = np.min(lower), np.max(upper)
    return limits


@dataclass(frozen=True)
class ProfileSide:
    """One parameter's profile on one side of its estimate.

    Distances are plain differences, so a limit that can be an estimate is at a finite one. Subclasses use other scales.
    """

    top: Any  # the likelihood's point at the estimates
    slot: Slot
    place: int  # among the parameters
    side: int  # −1 below the estimate, and 1 above it
    error: float  # the estimate's standard error

    @property
    def parameters(self) -> Parameters:
        return self.top.model.parameters

    @cached_property
    def estimate(self) -> float:
        return self.reported(self.top.constrained)

    @cached_property
    def limit(self) -> float:
        lower, upper = self.parameters.limits
        return upper[self.place] if self.side > 0 else lower[self.place]

    @property
    def unit(self) -> float:
        """A distance of about one standard error."""
        if 0 < self.error < np.inf:
            return self.error
        return abs(self.estimate) or 1.0

    @property
    def length(self) -> float:
        """The distance to the limit; or where that is infinite, one that is as good."""
        return min(self.distance(self.limit), _AS_INFINITE * self.unit)

    def reported(self, constrained: Floats) -> float:
        return self.parameters.reported(constrained)[self.place]

    def distance(self, value: float) -> float:
        return self.side * (value - self.estimate)

    def value(self, distance: float) -> float:
        return self.estimate + self.side * distance

    def derivatives(self, constrained: Floats) -> Floats:
        """The derivatives of the distance along the constrained parameters."""
        return self.side * self.parameters.reported_jacobian(constrained)[self.place]

    def starts(self, unconstrained: Floats, distance: float) -> list[Floats]:
        """`unconstrained`, and the same with this parameter put at the distance, since no climb crosses a plateau."""
        slot = self.slot
        if len(slot.kind.shape) > 1:  # a matrix has no plateau
            return [unconstrained]
        constrained = self.parameters.constrained(unconstrained[: self.parameters.size])[0]
        values = self.parameters.values(constrained)
        values[slot.key] = np.array(values[slot.key], float)
        element = slot.kind.free[self.place - slot.span.start]
        values[slot.key].flat[element] = self.value(distance)
        placed = unconstrained.copy()
        placed[slot.span] = self.parameters.start_from(values)[slot.span]
        return [unconstrained, placed]


class _Logarithmic(ProfileSide):
    """For a range, or a correlation per unit of time, which is uncertain by orders of magnitude and never zero."""

    @property
    def unit(self) -> float:
        return min(super().unit / self.estimate, 1.0)

    @property
    def length(self) -> float:
        if 0 < self.limit < np.inf:
            return self.distance(self.limit)
        return _AS_INFINITE_LOG + abs(np.log(self.estimate))

    def reported(self, constrained: Floats) -> float:
        return max(super().reported(constrained), _LEAST_POSITIVE)

    def distance(self, value: float) -> float:
        return self.side * (np.log(value) - np.log(self.estimate))

    def value(self, distance: float) -> float:
        return np.exp(np.log(self.estimate) + self.side * distance)

    def derivatives(self, constrained: Floats) -> Floats:
        return super().derivatives(constrained) / self.reported(constrained)


class _Reciprocal(ProfileSide):
    """For a number reported as one over its constrained form, which may be infinite: a negative binomial's shape."""

    @property
    def unit(self) -> float:
        return min(self.top.average_information[self.place, self.place] ** -0.5, 1 + 1 / self.estimate)

    def distance(self, value: float) -> float:
        return self.side * (1 / self.estimate - 1 / value)

    def value(self, distance: float) -> float:
        return 1 / (1 / self.estimate - self.side * distance)

    def derivatives(self, constrained: Floats) -> Floats:
        return -self.side * np.eye(len(constrained))[self.place]


def profile_sides(top: Any, place: int, error: float) -> list[ProfileSide]:
    """The sides below and above the estimate of the parameter at this place, on the scale that suits it."""
    slot = next(slot for slot in top.model.parameters.slots if slot.span.start <= place < slot.span.stop)
    kind = slot.kind.whole if isinstance(slot.kind, PartlyHeld) else slot.kind
    scale = ProfileSide
    if isinstance(kind, Positive) and kind.lower == 0:
        scale = _Logarithmic
    elif kind.is_variance and not kind.shape and np.isinf(kind.reported(0.0)):
        scale = _Reciprocal
    return [scale(top, slot, place, side, error) for side in (-1, 1)]


def _limit(profile_side: ProfileSide, quantile: float) -> float:
    """Where the signed root √(2 · drop), which is nearly straight, reaches the quantile; NaN if that cannot be found.

    Newton's steps are kept within a bracket: from the last point `inside` the interval to the least distance `beyond`.
    """
    length = profile_side.length
    if length <= _ON_LIMIT * profile_side.unit:
        return profile_side.limit
    inside = _ProfilePoint(profile_side.top.unconstrained, 0.0, 0.0, 0.0)
    beyond = np.inf
    near = inside  # where the next climb starts
    aim = min(quantile * profile_side.unit, length)
    last_aim = 0.0
    multiplier = 0.0
    for _ in range(_MOST_STEPS):
        found = _Lagrangian(profile_side, aim, multiplier).profile_point(near.unconstrained)
        signed_root = np.sqrt(2 * found.drop)
        newton = np.inf
        if found.derivative * signed_root > 0:
            newton = found.distance + (quantile - signed_root) * signed_root / found.derivative
        if abs(signed_root - quantile) < _NEAR_QUANTILE and newton <= length:
            return profile_side.value(newton)

        # The penalty only ever nears a limit of the range, so the interval ends there once the profile is level.
        further_fall = 2 * _LEVELLING_STEPS * abs(found.drop - inside.drop)
        is_level = inside.distance > found.distance / 2 and further_fall < quantile**2 - signed_root**2
        if signed_root > quantile:
            beyond = min(found.distance, beyond)
        elif aim == last_aim == length and is_level:
            return profile_side.limit
        else:
            inside = found
        if beyond - inside.distance < _LEAP * inside.distance:
            return profile_side.value(beyond)

        last_aim = aim
        aim = min(newton, _MOST_GROWTH * aim, length)
        if beyond != np.inf and not inside.distance < aim < beyond:
            aim = (inside.distance + beyond) / 2
        near = found if signed_root < _FAR_OUTSIDE * quantile else inside
        multiplier = max(near.derivative, 0)
    return np.nan


class _ProfilePoint(NamedTuple):
    """A point of the profile."""

    unconstrained: Floats
    distance: float  # from the estimate
    drop: float  # of the log-likelihood
    derivative: float  # of the drop, along the distance


@dataclass(frozen=True)
class _Lagrangian:
    """ℓ + multiplier · gap − ½ weight · gap², for the gap by which the distance exceeds `aim`."""

    profile_side: ProfileSide
    aim: float
    multiplier: float

    @property
    def weight(self) -> float:
        return _STIFFNESS * (self.aim**-2 + self.multiplier**2)

    def __call__(self, unconstrained: Floats) -> "_LagrangianPoint":
        return _LagrangianPoint(self, unconstrained)

    def profile_point(self, near: Floats) -> _ProfilePoint:
        """Climb to the Lagrangian's maximum, from these unconstrained parameters or from a better start."""
        top = self.profile_side.top
        attempts = [attempt(self, start) for start in self.profile_side.starts(near, self.aim)]
        best = max((point for point in attempts if point), key=lambda point: point.value)
        hessian_correction = np.zeros((len(near),) * 2) if top.likelihood.approximate_hessian else None
        found = maximise(self, best, _TOLERANCE, top.likelihood.noise, hessian_correction=hessian_correction).point
        drop = max(top.value - found.plain.value, 0)
        return _ProfilePoint(found.unconstrained, found.distance, drop, found.multiplier)


class _LagrangianPoint:
    """The Lagrangian at one value of the parameters, as the optimiser takes it."""

    def __init__(self, lagrangian: _Lagrangian, unconstrained: Floats) -> None:
        self.unconstrained = unconstrained
        self.profile_side = lagrangian.profile_side
        self.weight = lagrangian.weight
        self.plain = self.profile_side.top.likelihood(unconstrained)  # the likelihood's own point
        self.distance = self.profile_side.distance(self.profile_side.reported(self.plain.constrained))
        gap = self.distance - lagrangian.aim
        self.multiplier = lagrangian.multiplier - self.weight * gap  # the updated one
        self.value = self.plain.value + gap * (lagrangian.multiplier + self.multiplier) / 2

    @cached_property
    def _derivatives(self) -> Floats:
        """Of the distance along the constrained form, which for other families than the Gaussian goes on to β."""
        derivatives = self.profile_side.derivatives(self.plain.constrained)
        return np.pad(derivatives, (0, len(self.unconstrained) - len(self.plain.constrained)))

    @cached_property
    def gradient(self) -> Floats:
        return self.plain.gradient + self.multiplier * self._derivatives @ self.plain.jacobian

    @cached_property
    def curvature(self) -> Floats:
        normal = self._derivatives @ self.plain.jacobian
        bend = self.plain.likelihood.parameters.curvature(self.unconstrained, self.multiplier * self._derivatives)
        return self.plain.curvature + self.weight * np.outer(normal, normal) - bend
