"""Newton's method in a trust region. It knows nothing of models, only that their numbers are of order one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
from scipy.linalg import lapack

from sparselmm.arrays import Floats

MOST_ITERATIONS = 300
_LARGEST_RADIUS = 3.0  # a longer step along a logarithm could land on a plateau, and stay


class Point(Protocol):
    free: Floats
    value: float

    @property
    def gradient(self) -> Floats: ...

    @property
    def curvature(self) -> Floats:
        """An approximation to minus the Hessian."""


_Point = TypeVar("_Point", bound=Point)


@dataclass(frozen=True)
class Maximum(Generic[_Point]):
    point: _Point
    converged: bool
    iterations: int
    curvature: Floats  # at or just before the point


def attempt(objective: Callable[[Floats], _Point], free: Floats) -> _Point | None:
    """The objective at a point, or None where it has no value."""
    try:
        return objective(free)
    except (ArithmeticError, np.linalg.LinAlgError):
        return None


def maximise(
    objective: Callable[[Floats], _Point],
    point: _Point,
    tolerance: float = 1e-12,
    noise: float = 1e-11,
    confirm: bool = False,
    missed: Floats | None = None,
) -> Maximum[_Point]:
    """Climb from `point` until no step of length one promises more than `tolerance`.

    Changes of value below `noise` may be rounding error. With `confirm`, the maximum must hold under the Hessian too.
    `missed` says that the points' curvature is rough, and is a first guess at what it lacks.
    """
    radius, previous, exact = 1.0, 0.0, False
    correction: Floats = np.zeros((len(point.free),) * 2) if missed is None else missed
    if not len(point.free) or not _is_smooth(point):
        return Maximum(point, not len(point.free), 0, correction)
    for iteration in range(1, MOST_ITERATIONS + 1):
        model = _Quadratic(point.gradient, point.curvature + correction)
        _, promise = unit = model.best_step(1.0)
        stalled = radius < 1e-7
        near, slow = promise < 1e-6, iteration % (15 + len(point.free)) == 0
        if not exact and (stalled or slow or (confirm and near)):
            correction, exact, confirm = hessian(objective, point) - point.curvature, True, confirm and not near
            radius, previous = max(radius, 0.1), 0.0
            continue
        if stalled or promise < 1e-3 * tolerance:
            # Where rounding hides every step from the value, the gradient is the better judge.
            return Maximum(point, promise < 1e-4, iteration, model.curvature)
        step, gain = model.best_step(radius) if radius != 1 else unit
        # Near the top, a step that will leave nothing to gain needs no further gradient.
        last = (
            not confirm
            and radius >= model.length(step) * 1.01
            and promise * min(promise / (previous or promise), 1) < tolerance
        )
        for shrink in (1.0, 0.3, 0.1):
            trial = attempt(objective, point.free + shrink * step)
            expected = model.gain(shrink * step)
            if trial is not None and trial.value - point.value > 0.05 * expected - noise:
                if (last and shrink == 1 and promise < 1e-4) or promise < tolerance:
                    return Maximum(trial, True, iteration, model.curvature)
                if _is_smooth(trial):
                    break
        else:
            if promise < 100 * noise:
                return Maximum(point, True, iteration, model.curvature)
            radius = 0.03 * model.length(step)
            correction = correction if exact else np.zeros_like(correction)
            continue
        ratio = (trial.value - point.value + noise) / (expected + noise)
        length = model.length(shrink * step)
        if shrink < 1 or ratio < 0.25:
            radius = length if ratio > 0.25 else length / 2
        elif ratio > 0.6:
            radius = min(max(radius, 2 * length), _LARGEST_RADIUS)
        correction = _secant(correction, point, trial) if gain < 1 or missed is not None else np.zeros_like(correction)
        point, previous, exact = trial, promise, exact and stalled
    return Maximum(point, False, MOST_ITERATIONS, point.curvature)


def _is_smooth(point: Point) -> bool:
    return bool(np.isfinite(point.curvature.sum() + point.gradient.sum()))


def _secant(correction: Floats, point: Point, trial: Point) -> Floats:
    """A symmetric rank-one update, so that the corrected curvature explains the last change of gradient."""
    step = trial.free - point.free
    missed = point.gradient - trial.gradient - ((point.curvature + trial.curvature) / 2 + correction) @ step
    scales = _scales(point.curvature)
    if abs(missed @ step) <= 0.02 * np.linalg.norm(missed / scales) * np.linalg.norm(step * scales):
        return correction
    return correction + np.outer(missed, missed) / (missed @ step)


def _scales(curvature: Floats) -> Floats:
    """The metric of steps: plain, but for numbers far stiffer than the rest, such as a minute residual variance."""
    stiffness = np.abs(curvature.diagonal())
    return np.sqrt(np.maximum(stiffness / (100 * max(stiffness.min(), 1e4)), 1))


class _Quadratic:
    def __init__(self, gradient: Floats, curvature: Floats) -> None:
        self._gradient, self.curvature, self._scales = gradient, curvature, _scales(curvature)
        values, self._axes, _ = lapack.dsyevd(curvature / self._scales / self._scales[:, None])
        # Along a flat direction both the slope and the curvature are rounding error, and there must be no step.
        floor = max(1e-14 * np.abs(values).max(), 1e-13)
        self._values = np.where(np.abs(values) < floor, floor, values)
        self._slopes = (gradient / self._scales) @ self._axes

    def length(self, step: Floats) -> float:
        return float(np.linalg.norm(step * self._scales))

    def gain(self, step: Floats) -> float:
        return float(step @ (self._gradient - self.curvature @ step / 2))

    def best_step(self, radius: float) -> tuple[Floats, float]:
        """The step of at most this length that gains most, and its gain (Moré and Sorensen's iteration)."""
        values, slopes = self._values, self._slopes
        if values[0] < 0:  # at a saddle the slope may be exactly zero, and either way leads up
            slopes = np.r_[np.copysign(max(abs(slopes[0]), -1e-8 * radius * values[0]), slopes[0]), slopes[1:]]
        shift = max(0, (np.abs(slopes) / radius - values).max())
        for _ in range(30):
            step = slopes / (values + shift)
            length = np.sqrt(step @ step)
            if length <= 1.001 * radius:
                break
            shift += (length / radius - 1) * length**2 / (step @ (step / (values + shift)))
        return self._axes @ step / self._scales, float(step @ (slopes - values * step / 2))


def probes(curvature: Floats) -> Floats:
    """Small steps, as columns, over which to difference a gradient: a thousandth of a standard error at most."""
    scales = _scales(curvature)
    values, axes = np.linalg.eigh(curvature / np.outer(scales, scales))
    return axes / scales[:, None] * 1e-3 / np.sqrt(np.maximum(np.abs(values), 100))


def hessian(objective: Callable[[Floats], Point], point: Point) -> Floats:
    """Minus the Hessian, by forward differences of the gradient."""
    steps = probes(point.curvature) / 10
    changes = point.curvature @ steps
    for place, step in enumerate(steps.T):
        moved = attempt(objective, point.free + step)
        if moved is not None and np.isfinite(moved.gradient.sum()):
            changes[:, place] = point.gradient - moved.gradient
    inner, back = steps.T @ changes, np.linalg.inv(steps)
    return back.T @ (inner + inner.T) @ back / 2
