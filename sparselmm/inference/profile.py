"""Profile-likelihood intervals for the covariance parameters, as they are shown.

A shown number may depend on several of the optimiser's, so it is held by an augmented Lagrangian and not by
elimination. Wherever such a maximum lands, it is exactly a point of the profile, and its multiplier is the slope
there. So one maximisation serves for each of Newton's steps towards the end of the interval.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from sparselmm.arrays import Floats
from sparselmm.covariance.kinds import Positive
from sparselmm.covariance.parameters import Parameters, Slot
from sparselmm.errors import InputError
from sparselmm.model.fitted import FittedModel, maximum_of
from sparselmm.optimise.newton import attempt, maximise
from sparselmm.optimise.search import lower_peaks

_MOST_STEPS = 60
_STIFFNESS = 20.0  # of the penalty, over the curvature that the profile is likely to have


def profile_limits(fit: FittedModel, errors: Floats, confidence: float) -> Floats:
    """The lower and the upper limits, as (2, parameters). The standard errors only suggest the first steps."""
    if not fit.estimates.converged:
        raise InputError("A profile falls from the maximum, and this fit has not reached one. Fit a simpler model.")
    limits, quantile = np.full((2, len(errors)), np.nan), float(special.ndtri((1 + confidence) / 2))
    known = ~np.isnan(fit.model.covariance.parameters.reported(fit.estimates.known))
    top = maximum_of(fit).point
    with np.errstate(all="ignore"):
        # Each peak that reaches the cut has values of its own around it, and the interval spans them all.
        peaks = [top, *lower_peaks(top.likelihood, top, within=quantile**2 / 2)]
        quantiles = [np.sqrt(quantile**2 - 2 * (top.value - peak.value)) for peak in peaks]
        for place in map(int, np.flatnonzero(known)):
            ends = [
                _limit(profile_side, own)
                for peak, own in zip(peaks, quantiles, strict=True)
                for profile_side in profile_sides(peak, place, errors[place])
            ]
            limits[:, place] = np.min(ends[::2]), np.max(ends[1::2])
    return limits


class _Station(NamedTuple):
    """A point of the profile."""

    unconstrained: Floats
    distance: float
    drop: float  # of the log-likelihood
    slope: float  # of the drop


@dataclass(frozen=True)
class ProfileSide:
    """Distances are plain differences, so a limit that can be an estimate is at a finite one."""

    top: Any  # the likelihood's point at the estimates
    slot: Slot
    place: int
    side: int
    error: float

    @property
    def parameters(self) -> Parameters:
        return self.top.model.parameters

    @cached_property
    def estimate(self) -> float:
        return self.reported(self.top.constrained)

    @cached_property
    def limit(self) -> float:
        return self.parameters.limits[int(self.side > 0)][self.place]

    @property
    def unit(self) -> float:
        """A distance of about one standard error."""
        return self.error if 0 < self.error < np.inf else abs(self.estimate) or 1.0

    @property
    def length(self) -> float:
        """The distance to the limit; or where that is infinite, one that is as good."""
        return min(self.distance(self.limit), 1e8 * self.unit)

    def reported(self, constrained: Floats) -> float:
        return self.parameters.reported(constrained)[self.place]

    def distance(self, value: float) -> float:
        return self.side * (value - self.estimate)

    def value(self, distance: float) -> float:
        return self.estimate + self.side * distance

    def slopes(self, constrained: Floats) -> Floats:
        """Of the distance, along the natural form."""
        return self.side * self.parameters.reported_jacobian(constrained)[self.place]

    def starts(self, unconstrained: Floats, distance: float) -> list[Floats]:
        """`unconstrained`, and the same with this parameter put at the distance: no climb crosses a plateau on the way."""
        slot, size = self.slot, self.parameters.size
        if len(slot.kind.shape) > 1:  # a matrix has no plateau
            return [unconstrained]
        values = self.parameters.values(self.parameters.constrained(unconstrained[:size])[0])
        values[slot.key] = np.array(values[slot.key], float)
        values[slot.key].flat[slot.kind.held + self.place - slot.span.start] = self.value(distance)
        placed = unconstrained.copy()
        placed[slot.span] = self.parameters.start_from(values)[slot.span]
        return [unconstrained, placed]


@dataclass(frozen=True)
class _Lagrangian:
    """ℓ + multiplier · gap − ½ weight · gap², for the gap by which the distance exceeds `aim`."""

    profile_side: ProfileSide
    aim: float
    multiplier: float

    @property
    def weight(self) -> float:
        return _STIFFNESS * (self.aim**-2 + self.multiplier**2)

    def __call__(self, unconstrained: Floats) -> "_Held":
        return _Held(self, unconstrained)

    def station(self, near: Floats) -> _Station:
        likelihood = self.profile_side.top.likelihood
        starts = [
            point
            for unconstrained in self.profile_side.starts(near, self.aim)
            if (point := attempt(self, unconstrained))
        ]
        correction_guess = np.zeros((len(near),) * 2) if likelihood.approximate_hessian else None
        found = maximise(
            self, max(starts, key=lambda point: point.value), 1e-9, likelihood.noise, correction_guess=correction_guess
        ).point
        return _Station(
            found.unconstrained, found.distance, max(self.profile_side.top.value - found.plain.value, 0), found.pull
        )


class _Held:
    def __init__(self, lagrangian: _Lagrangian, unconstrained: Floats) -> None:
        self.unconstrained, self.profile_side, self.weight = unconstrained, lagrangian.profile_side, lagrangian.weight
        self.plain = self.profile_side.top.likelihood(unconstrained)
        self.distance = self.profile_side.distance(self.profile_side.reported(self.plain.constrained))
        gap = self.distance - lagrangian.aim
        self.pull = lagrangian.multiplier - self.weight * gap
        self.value = self.plain.value + gap * (lagrangian.multiplier + self.pull) / 2

    @cached_property
    def _slopes(self) -> Floats:
        """Along the natural form, which for other families than the Gaussian goes on to β."""
        return np.pad(
            self.profile_side.slopes(self.plain.constrained), (0, len(self.unconstrained) - len(self.plain.constrained))
        )

    @cached_property
    def gradient(self) -> Floats:
        return self.plain.gradient + self.pull * self._slopes @ self.plain.jacobian

    @cached_property
    def curvature(self) -> Floats:
        normal = self._slopes @ self.plain.jacobian
        bend = self.plain.likelihood.parameters.curvature(self.unconstrained, self.pull * self._slopes)
        return self.plain.curvature + self.weight * np.outer(normal, normal) - bend


def _limit(profile_side: ProfileSide, quantile: float) -> float:
    """Where √(2 · drop), which is nearly straight, reaches the quantile; NaN if that cannot be found."""
    if profile_side.length <= 1e-12 * profile_side.unit:
        return profile_side.limit
    inside, beyond = _Station(profile_side.top.unconstrained, 0.0, 0.0, 0.0), np.inf
    last, aim, near, multiplier = 0.0, min(quantile * profile_side.unit, profile_side.length), inside, 0.0
    for _ in range(_MOST_STEPS):
        found = _Lagrangian(profile_side, aim, multiplier).station(near.unconstrained)
        root = np.sqrt(2 * found.drop)
        newton = found.distance + (quantile - root) * root / found.slope if found.slope * root > 0 else np.inf
        if abs(root - quantile) < 1e-3 and newton <= profile_side.length:
            return profile_side.value(newton)
        # The penalty only ever nears a limit. A thousand more such steps would still not drop enough.
        levelled = inside.distance > found.distance / 2 and 2000 * abs(found.drop - inside.drop) < quantile**2 - root**2
        if root > quantile:
            beyond = min(found.distance, beyond)
        elif aim == last == profile_side.length and levelled:
            return profile_side.limit
        else:
            inside = found
        if beyond - inside.distance < 1e-7 * inside.distance:  # the profile leaps
            return profile_side.value(beyond)
        last, aim = aim, min(newton, 4 * aim, profile_side.length)
        aim = aim if inside.distance < aim < beyond or beyond == np.inf else (inside.distance + beyond) / 2
        # From far outside, a climb may end on another ridge than the estimate's.
        near = found if root < 1.5 * quantile else inside
        multiplier = max(near.slope, 0)
    return np.nan


class _Logarithmic(ProfileSide):
    """For a range, or a correlation per unit of time, which is uncertain by orders of magnitude and never zero."""

    @property
    def unit(self) -> float:
        return min(super().unit / self.estimate, 1.0)

    @property
    def length(self) -> float:
        return self.distance(self.limit) if 0 < self.limit < np.inf else 50 + abs(np.log(self.estimate))

    def reported(self, constrained: Floats) -> float:
        return max(super().reported(constrained), 1e-300)

    def distance(self, value: float) -> float:
        return self.side * (np.log(value) - np.log(self.estimate))

    def value(self, distance: float) -> float:
        return np.exp(np.log(self.estimate) + self.side * distance)

    def slopes(self, constrained: Floats) -> Floats:
        return super().slopes(constrained) / self.reported(constrained)


class _Reciprocal(ProfileSide):
    """For a number shown as one over its natural form, whose estimate may be infinite: a negative binomial's shape."""

    @property
    def unit(self) -> float:
        return min(self.top.average_information[self.place, self.place] ** -0.5, 1 + 1 / self.estimate)

    def distance(self, value: float) -> float:
        return self.side * (1 / self.estimate - 1 / value)

    def value(self, distance: float) -> float:
        return 1 / (1 / self.estimate - self.side * distance)

    def slopes(self, constrained: Floats) -> Floats:
        return -self.side * np.eye(len(constrained))[self.place]


def profile_sides(top: Any, place: int, error: float) -> list[ProfileSide]:
    """Below and above the estimate of the parameter at this place."""
    slot = next(slot for slot in top.model.parameters.slots if slot.span.start <= place < slot.span.stop)
    kind, scale = slot.kind, ProfileSide
    if isinstance(kind, Positive) and kind.lower == 0:
        scale = _Logarithmic
    elif kind.is_variance and not kind.shape and np.isinf(kind.reported(0.0)):
        scale = _Reciprocal
    return [scale(top, slot, place, side, error) for side in (-1, 1)]
