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
from sparselmm.errors import InputError
from sparselmm.inference.assessment.rays import Ray, rays
from sparselmm.inference.solutions.solution import Solution
from sparselmm.likelihood.maximise import attempt, maximise
from sparselmm.likelihood.search import lower_peaks

_MOST_STEPS = 60
_STIFFNESS = 20.0  # of the penalty, over the curvature that the profile is likely to have


def profile_limits(solution: Solution[Any], errors: Floats, confidence: float) -> Floats:
    """The lower and the upper limits, as (2, parameters). The standard errors only suggest the first steps."""
    if not solution.maximum.converged:
        raise InputError("A profile falls from the maximum, and this fit has not reached one. Fit a simpler model.")
    limits, quantile = np.full((2, len(errors)), np.nan), float(special.ndtri((1 + confidence) / 2))
    known = ~np.isnan(solution.model.parameters.shown(solution.natural))
    top = solution.point
    with np.errstate(all="ignore"):
        # Each peak that reaches the cut has values of its own around it, and the interval spans them all.
        peaks = [top, *lower_peaks(top.likelihood, top, within=quantile**2 / 2)]
        quantiles = [np.sqrt(quantile**2 - 2 * (top.value - peak.value)) for peak in peaks]
        for place in map(int, np.flatnonzero(known)):
            ends = [
                _limit(ray, own)
                for peak, own in zip(peaks, quantiles, strict=True)
                for ray in rays(peak, place, errors[place])
            ]
            limits[:, place] = np.min(ends[::2]), np.max(ends[1::2])
    return limits


class _Station(NamedTuple):
    """A point of the profile."""

    free: Floats
    distance: float
    drop: float  # of the log-likelihood
    slope: float  # of the drop


@dataclass(frozen=True)
class _Lagrangian:
    """ℓ + multiplier · gap − ½ weight · gap², for the gap by which the distance exceeds `aim`."""

    ray: Ray
    aim: float
    multiplier: float

    @property
    def weight(self) -> float:
        return _STIFFNESS * (self.aim**-2 + self.multiplier**2)

    def __call__(self, free: Floats) -> "_Held":
        return _Held(self, free)

    def station(self, near: Floats) -> _Station:
        likelihood = self.ray.top.likelihood
        starts = [point for free in self.ray.starts(near, self.aim) if (point := attempt(self, free))]
        missed = np.zeros((len(near),) * 2) if likelihood.rough else None
        found = maximise(self, max(starts, key=lambda point: point.value), 1e-9, likelihood.noise, missed=missed).point
        return _Station(found.free, found.distance, max(self.ray.top.value - found.plain.value, 0), found.pull)


class _Held:
    def __init__(self, lagrangian: _Lagrangian, free: Floats) -> None:
        self.free, self.ray, self.weight = free, lagrangian.ray, lagrangian.weight
        self.plain = self.ray.top.likelihood(free)
        self.distance = self.ray.distance(self.ray.shown(self.plain.natural))
        gap = self.distance - lagrangian.aim
        self.pull = lagrangian.multiplier - self.weight * gap
        self.value = self.plain.value + gap * (lagrangian.multiplier + self.pull) / 2

    @cached_property
    def _slopes(self) -> Floats:
        """Along the natural form, which for other families than the Gaussian goes on to β."""
        return np.pad(self.ray.slopes(self.plain.natural), (0, len(self.free) - len(self.plain.natural)))

    @cached_property
    def gradient(self) -> Floats:
        return self.plain.gradient + self.pull * self._slopes @ self.plain.jacobian

    @cached_property
    def curvature(self) -> Floats:
        normal = self._slopes @ self.plain.jacobian
        bend = self.plain.likelihood.parameters.curvature(self.free, self.pull * self._slopes)
        return self.plain.curvature + self.weight * np.outer(normal, normal) - bend


def _limit(ray: Ray, quantile: float) -> float:
    """Where √(2 · drop), which is nearly straight, reaches the quantile; NaN if that cannot be found."""
    if ray.length <= 1e-12 * ray.unit:
        return ray.limit
    inside, beyond = _Station(ray.top.free, 0.0, 0.0, 0.0), np.inf
    last, aim, near, multiplier = 0.0, min(quantile * ray.unit, ray.length), inside, 0.0
    for _ in range(_MOST_STEPS):
        found = _Lagrangian(ray, aim, multiplier).station(near.free)
        root = np.sqrt(2 * found.drop)
        newton = found.distance + (quantile - root) * root / found.slope if found.slope * root > 0 else np.inf
        if abs(root - quantile) < 1e-3 and newton <= ray.length:
            return ray.value(newton)
        # The penalty only ever nears a limit. A thousand more such steps would still not drop enough.
        levelled = inside.distance > found.distance / 2 and 2000 * abs(found.drop - inside.drop) < quantile**2 - root**2
        if root > quantile:
            beyond = min(found.distance, beyond)
        elif aim == last == ray.length and levelled:
            return ray.limit
        else:
            inside = found
        if beyond - inside.distance < 1e-7 * inside.distance:  # the profile leaps
            return ray.value(beyond)
        last, aim = aim, min(newton, 4 * aim, ray.length)
        aim = aim if inside.distance < aim < beyond or beyond == np.inf else (inside.distance + beyond) / 2
        # From far outside, a climb may end on another ridge than the estimate's.
        near = found if root < 1.5 * quantile else inside
        multiplier = max(near.slope, 0)
    return np.nan
