"""Newton's method in a trust region. It knows nothing of models, only that their numbers are of order one."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
from scipy.linalg import lapack

from sparselmm.arrays import Floats

MOST_ITERATIONS = 300
_NEGLIGIBLE = 1e-6  # a change of log-likelihood that moves no estimate by more than a thousandth of its error
_CORRECTIONS = 4  # steps back to a ridge
_LARGEST_RADIUS = 3.0  # a longer step along a logarithm could land on a plateau, and stay


class Point(Protocol):
    unconstrained: Floats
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
    stalled: bool = False  # rounding ended the climb before the tolerance was met


def attempt(objective: Callable[[Floats], _Point], unconstrained: Floats) -> _Point | None:
    """The objective at a point, or None where it has no value."""
    try:
        return objective(unconstrained)
    except (ArithmeticError, np.linalg.LinAlgError):
        return None


def maximise(
    objective: Callable[[Floats], _Point],
    point: _Point,
    tolerance: float = 1e-12,
    noise: float = 1e-11,
    confirm: bool = False,
    correction_guess: Floats | None = None,
) -> Maximum[_Point]:
    """Climb from `point` until no step of length one promises more than `tolerance`.

    Changes of value below `noise` may be rounding error. With `confirm`, the maximum must hold under the Hessian too.
    `correction_guess` says that the points' curvature is rough, and is a first guess at what it lacks.
    """
    correction: Floats = np.zeros((len(point.unconstrained),) * 2) if correction_guess is None else correction_guess
    if not len(point.unconstrained) or not _is_smooth(point):
        return Maximum(point, not len(point.unconstrained), 0, correction)
    radius = 1.0
    negligible = max(_NEGLIGIBLE, tolerance / 10)
    # Under an inexact curvature one more step is taken for safety, except on large data, where rounding would hide it.
    enough = tolerance if tolerance < noise and not confirm else 1e-3 * tolerance
    last_predicted = 0.0  # by the last step's model
    stuck_at = -np.inf  # the value at which the Hessian last came to the rescue
    measured = False  # whether the correction rests on a Hessian
    creeping = False  # as along a narrow ridge that bends
    values: list[float] = []  # since the Hessian was last taken
    for iteration in range(1, MOST_ITERATIONS + 1):
        exact = getattr(point, "exact_curvature", None) if _near_top(point, last_predicted) else None
        if exact is not None:
            correction, confirm = exact - point.curvature, False
        model = _Quadratic(point.gradient, point.curvature + correction)
        predicted_increase = model.predicted_increase
        values.append(point.value)

        stuck = radius < 1e-7 or (len(values) > 6 and values[-1] - values[-7] < negligible + noise)
        if stuck and point.value - stuck_at < 10 * negligible + noise:
            # Rounding hides every step from the value, as far out on a ridge. The gradient is the better judge.
            predicted_increase = min(
                _Quadratic(point.gradient, _concave(one)).predicted_increase
                for one in (model.curvature, point.curvature)
            )
            return Maximum(point, predicted_increase < 100 * negligible, iteration, model.curvature, stalled=True)
        slow, confirming = len(values) > 15 + len(point.unconstrained), confirm and predicted_increase < _NEGLIGIBLE
        if stuck or slow or confirming:
            correction, measured = hessian(objective, point) - point.curvature, True
            confirm = confirm and not confirming
            stuck_at = point.value if stuck else stuck_at
            creeping = creeping or stuck or slow
            radius, last_predicted, values = max(radius, 0.1), 0.0, []
            continue
        if predicted_increase < (tolerance if exact is not None else enough):
            return Maximum(point, True, iteration, model.curvature)

        # At the rate of the last two promises, this step may leave nothing to gain. It then needs no gradient.
        # Under the Hessian itself that rate is squared.
        left = predicted_increase * min(predicted_increase / (last_predicted or predicted_increase), 1) ** (
            1 if exact is None else 2
        )
        last = not confirm and predicted_increase < 0.01 and left < tolerance and model.reach < 0.99 * min(radius, 1)
        trial, step, whole = _backtrack(objective, point, model, radius, noise, creeping)
        if trial is not None and ((last and whole) or predicted_increase < tolerance):
            return Maximum(trial, True, iteration, model.curvature)
        if trial is None or not _is_smooth(trial):
            if predicted_increase < min(100 * noise, 1000 * _NEGLIGIBLE) and not confirm:
                return Maximum(point, True, iteration, model.curvature)
            radius = 0.3 * model.length(step)
            correction = correction if measured else np.zeros_like(correction)
            continue

        gain = model.gain(step)
        radius = _next_radius(radius, model.length(step), (trial.value - point.value + noise) / (gain + noise), whole)
        if exact is None:
            near = gain < 1 or correction_guess is not None
            correction = _secant(correction, point, trial) if near else np.zeros_like(correction)
        point, last_predicted = trial, predicted_increase
    return Maximum(point, False, MOST_ITERATIONS, point.curvature)


def _near_top(point: Point, last_predicted: float) -> bool:
    """Whether the last step was short or the next will be, so that the Hessian beats the average information."""
    return last_predicted > 0 and (
        last_predicted < 10 or _Quadratic(point.gradient, point.curvature).predicted_increase < 0.01
    )


def _next_radius(radius: float, length: float, ratio: float, whole: bool) -> float:
    """After a step of this length that gained `ratio` of what was promised."""
    if ratio < 0.25:
        return length / 2
    if not whole:
        return length
    return min(max(radius, 2 * length), _LARGEST_RADIUS) if ratio > 0.6 else radius


def _backtrack(
    objective: Callable[[Floats], _Point], point: _Point, model: "_Quadratic", radius: float, noise: float, bend: bool
) -> tuple[_Point | None, Floats, bool]:
    """A higher point along the model's best step, if any; the step last tried; and whether that was the whole."""
    best = model.best_step(radius)
    for share in (1.0, 0.3, 0.1):
        trial = attempt(objective, point.unconstrained + (step := share * best))
        if bend and trial is not None:
            trial = _back_to_ridge(objective, trial, model.length(step), point.value + 0.7 * model.gain(step))
        if trial is not None and trial.value - point.value > 0.05 * model.gain(step) - noise:
            return trial, step, share == 1
    return None, step, False


def _back_to_ridge(objective: Callable[[Floats], _Point], trial: _Point, length: float, enough: float) -> _Point:
    """A straight step of this length leaves a ridge that bends. A few shorter ones lead back to it, further on."""
    for _ in range(_CORRECTIONS):
        if trial.value >= enough or not _is_smooth(trial):
            break
        step = _Quadratic(trial.gradient, _concave(trial.curvature)).best_step(0.3 * length)
        if (corrected := attempt(objective, trial.unconstrained + step)) is None or not corrected.value > trial.value:
            break
        trial = corrected
    return trial


def _concave(curvature: Floats) -> Floats:
    """With each eigenvalue's size. Just off a ridge that bends, the likelihood curves upward, and leads nowhere."""
    scales = np.outer(*[_scales(curvature)] * 2)
    values, axes = np.linalg.eigh(curvature / scales)
    return (axes * np.abs(values)) @ axes.T * scales


def _is_smooth(point: Point) -> bool:
    return bool(np.isfinite(point.curvature.sum() + point.gradient.sum()))


def _secant(correction: Floats, point: Point, trial: Point) -> Floats:
    """A symmetric rank-one update, so that the corrected curvature explains the last change of gradient."""
    step = trial.unconstrained - point.unconstrained
    correction_guess = point.gradient - trial.gradient - ((point.curvature + trial.curvature) / 2 + correction) @ step
    scales = _scales(point.curvature)
    if abs(correction_guess @ step) <= 0.02 * np.linalg.norm(correction_guess / scales) * np.linalg.norm(step * scales):
        return correction
    return correction + np.outer(correction_guess, correction_guess) / (correction_guess @ step)


def _scales(curvature: Floats) -> Floats:
    """The metric of steps: plain, but for numbers far stiffer than the rest, such as a minute residual variance."""
    stiffness = np.abs(curvature.diagonal())
    return np.sqrt(np.maximum(stiffness / (100 * max(min(stiffness.tolist(), default=0), 1e4)), 1))


class _Quadratic:
    def __init__(self, gradient: Floats, curvature: Floats) -> None:
        self._gradient, self.curvature, self._scales = gradient, curvature, _scales(curvature)
        values, self._axes, _ = lapack.dsyevd(curvature / self._scales / self._scales[:, None])
        # Along a flat direction both the slope and the curvature are rounding error, and there must be no step.
        floor = max(1e-14 * np.abs(values).max(), 1e-13)
        self._values = np.where(np.abs(values) < floor, floor, values)
        self._slopes = (gradient / self._scales) @ self._axes
        self._unit = self._solve(1.0)
        self.reach = float(np.sqrt(self._unit @ self._unit))
        self.predicted_increase = float(
            self._unit @ (self._slopes - self._values * self._unit / 2)
        )  # within a radius of one

    def length(self, step: Floats) -> float:
        return math.hypot(*(step * self._scales))

    def gain(self, step: Floats) -> float:
        return float(step @ (self._gradient - self.curvature @ step / 2))

    def best_step(self, radius: float) -> Floats:
        """The step of at most this length that gains most."""
        inside = radius == 1 or self.reach < min(radius, 0.99)
        return self._axes @ (self._unit if inside else self._solve(radius)) / self._scales

    def _solve(self, radius: float) -> Floats:
        """Moré and Sorensen's iteration, along the curvature's axes."""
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
        return step


def probes(curvature: Floats) -> Floats:
    """Small steps, as columns, over which to difference a gradient: a thousandth of a standard error at most."""
    scales = _scales(curvature)
    values, axes = np.linalg.eigh(curvature / np.outer(scales, scales))
    return axes / scales[:, None] * 1e-3 / np.sqrt(np.maximum(np.abs(values), 100))


def hessian(objective: Callable[[Floats], Point], point: Point) -> Floats:
    """Minus the Hessian: the point's `exact_curvature` if it has one, else by forward differences of the gradient."""
    if (exact := getattr(point, "exact_curvature", None)) is not None:
        return exact
    steps = probes(point.curvature) / 10
    changes = point.curvature @ steps
    for place, step in enumerate(steps.T):
        moved = attempt(objective, point.unconstrained + step)
        if moved is not None and np.isfinite(moved.gradient.sum()):
            changes[:, place] = point.gradient - moved.gradient
    inner, back = steps.T @ changes, np.linalg.inv(steps)
    return back.T @ (inner + inner.T) @ back / 2


def inverse_root(information: Floats, lowest: float = -np.inf) -> Floats:
    """A square root of the inverse of an information. A flat direction gets a vast variance, whatever its sign.

    With an eigenvalue below `lowest` the inverse is no covariance, and the result is NaN.
    """
    values, axes = np.linalg.eigh((information + information.T) / 2)
    if len(values) and values[0] < lowest:
        return np.full_like(axes, np.nan)
    return axes / np.sqrt(np.maximum(np.abs(values), 1e-14))
