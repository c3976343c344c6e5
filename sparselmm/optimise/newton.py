"""Newton's method in a trust region. It knows nothing of models, only that their parameters are of order one.

Each iteration maximises a quadratic model of the objective within a radius (Moré and Sorensen, 1983). The model's
curvature is the point's own approximation, such as the average information, plus a Hessian correction. Secant updates
learn that correction, and the Hessian itself replaces it where progress is slow.

Throughout, a curvature is minus a matrix of second derivatives, so at a maximum it is positive definite.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from sparselmm.arrays import Floats

# When a climb ends. Changes of value are in units of log-likelihood.
_MOST_ITERATIONS = 300
_NEGLIGIBLE = 1e-6  # a change that moves no estimate by more than a thousandth of its standard error
_NEGLIGIBLE_DIVISOR = 10  # under a loose tolerance, a change this many times smaller is negligible too
_SAFETY_FACTOR = 1e-3  # tightens the tolerance under an approximate Hessian, so that one more step is taken
_SMALL_INCREASE = 0.01  # a step that is predicted to gain less than this starts near the top
_MODERATE_INCREASE = 10  # a step that was predicted to gain less than this ends near the top
_HIDDEN_BY_NOISE = 100  # times the noise: a predicted increase that the value may fail to show
_MOST_HIDDEN = 1000 * _NEGLIGIBLE  # the most that is put down to noise, however large that is

# When a climb is stuck or slow, and takes the Hessian.
_STUCK_RADIUS = 1e-7  # a trust region this small allows no progress
_STUCK_ITERATIONS = 6  # over which the value must rise by more than is negligible
_SLOW_ITERATIONS = 15  # and one more for each parameter, since the Hessian costs a gradient for each
_LEAST_RECOVERY = 10  # times what is negligible: the rise between two stuck points that is worth another Hessian
_STALLED_INCREASE = 100  # times what is negligible: a stalled climb that predicts less than this has converged

# The trust region.
_LARGEST_RADIUS = 3.0  # a longer step along a logarithm could land on a plateau, and stay
_RESTART_RADIUS = 0.1  # the least with which a new Hessian is tried
_SHRINKAGE = 0.3  # the radius after a failure, as a share of the shortest step that was tried
_STEP_SHARES = (1.0, 0.3, 0.1)  # of the model's best step, tried in turn
_ACCEPTED_RATIO = 0.05  # of the actual increase to the predicted one, above which a step is taken
_POOR_RATIO = 0.25  # below it the radius shrinks
_GOOD_RATIO = 0.6  # above it the radius may grow
_INTERIOR = 0.99  # a step that is shorter than this share of the radius was not limited by it

# The way back to a ridge that bends.
_RIDGE_STEPS = 4
_RIDGE_RADIUS = 0.3  # of each, as a share of the step that left the ridge
_ON_RIDGE_RATIO = 0.7  # of the actual increase to the predicted one, at which the ridge counts as regained

# The secant update.
_SECANT_INCREASE = 1  # a step that is predicted to gain more starts too far away to tell of the Hessian at the top
_SECANT_COSINE = 0.02  # at or below it the update's denominator is too small to divide by

# The quadratic model.
_STIFF_RATIO = 100  # a parameter is rescaled where its curvature exceeds the least one by this factor
_STIFF_FLOOR = 1e4  # the least curvature counts as at least this
_RELATIVE_FLAT = 1e-14  # an eigenvalue below this share of the largest is rounding error
_ABSOLUTE_FLAT = 1e-13  # and so is one below this
_SADDLE_NUDGE = 1e-8  # the least derivative along an axis that curves upward, relative to eigenvalue × radius
_MOST_SHIFTS = 30  # iterations on the shift of the eigenvalues that brings a step within the radius
_RADIUS_SLACK = 1.001  # times the radius: a step that is short enough

# Differences of the gradient, and the inverse of an information.
_PROBE_LENGTH = 1e-3  # in standard errors
_LEAST_PROBED_CURVATURE = 100  # so that a standard error counts as 0.1 at most
_FORWARD_SHORTENING = 10  # of a probe, since a forward difference has an error of first order in its step
_LEAST_INFORMATION = 1e-14  # keeps the variance of a flat direction finite


class Point(Protocol):
    """An objective at k parameters.

    It may also have `exact_curvature`, which is minus the Hessian or None, and with that `is_worth_exact_steps`.
    """

    unconstrained: Floats  # (k,)
    value: float

    @property
    def gradient(self) -> Floats: ...

    @property
    def curvature(self) -> Floats:
        """An approximation to minus the Hessian, as (k, k)."""


_Point = TypeVar("_Point", bound=Point)


@dataclass(frozen=True)
class Maximum(Generic[_Point]):
    """Where a climb ended."""

    point: _Point
    converged: bool
    iterations: int
    curvature: Floats  # at or just before the point
    stalled: bool = False  # rounding ended the climb before the tolerance was met


def maximise(
    objective: Callable[[Floats], _Point],
    point: _Point,
    tolerance: float,
    noise: float,
    confirm: bool = False,
    hessian_correction: Floats | None = None,
    early_stop: Callable[[_Point], Maximum[_Point] | None] | None = None,
) -> Maximum[_Point]:
    """Climb from `point` until no step of length one is predicted to gain more than `tolerance`.

    Changes of value below `noise` may be rounding error. With `confirm`, the maximum must hold under the Hessian too.
    `hessian_correction` is the first Hessian correction, as (k, k). To give one is to say that the points' curvature is
    off the Hessian everywhere, so that the correction is worth learning from long steps as well.
    `early_stop` sees each point, and may end the climb by naming its maximum.
    """
    size = len(point.unconstrained)
    climb = _Climb(objective, point, tolerance, noise, confirm, hessian_correction)
    if size == 0 or not _has_finite_derivatives(point):
        return Maximum(point, converged=size == 0, iterations=0, curvature=climb.correction)
    while climb.iterations < _MOST_ITERATIONS:
        if (found := (early_stop and early_stop(climb.point)) or climb.iterate()) is not None:
            return found
    return Maximum(climb.point, converged=False, iterations=climb.iterations, curvature=climb.point.curvature)


def attempt(objective: Callable[[Floats], _Point], unconstrained: Floats) -> _Point | None:
    """The objective at a point, or None where it has no value."""
    try:
        return objective(unconstrained)
    except (ArithmeticError, np.linalg.LinAlgError):
        return None


def predicted_increase(point: Point, among: NDArray[np.bool_]) -> float:
    """What a step of at most length one in these parameters alone should gain. It is infinite where that is unknown."""
    if not among.any():
        return 0.0
    if not _has_finite_derivatives(point):
        return np.inf
    return _Quadratic(point.gradient[among], point.curvature[np.ix_(among, among)]).predicted_increase


class _Step(NamedTuple):
    """The last step that was tried in one iteration."""

    change: Floats  # of the unconstrained parameters
    whole: bool  # whether it is the model's best step, and not a share of that


class _Climb(Generic[_Point]):
    """The state of `maximise` between iterations."""

    def __init__(
        self,
        objective: Callable[[Floats], _Point],
        point: _Point,
        tolerance: float,
        noise: float,
        confirm: bool,
        correction: Floats | None,
    ) -> None:
        self.objective = objective
        self.noise = noise
        self.tolerance = tolerance
        # Under an approximate Hessian one more step is taken for safety, unless rounding would hide it.
        hidden = tolerance < noise and not confirm
        self.approximate_tolerance = tolerance if hidden else _SAFETY_FACTOR * tolerance
        self.negligible = max(_NEGLIGIBLE, tolerance / _NEGLIGIBLE_DIVISOR)
        self.learns_from_long_steps = correction is not None

        size = len(point.unconstrained)
        self.point = point
        self.iterations = 0
        self.radius = 1.0
        self.correction: Floats = np.zeros((size, size)) if correction is None else correction
        self.correction_from_hessian = False  # and not from secant updates alone
        self.needs_confirmation = confirm
        self.follows_ridge = False  # once it has been stuck or slow, as along a narrow ridge that bends
        self.last_predicted = 0.0  # the increase that the last step's model predicted; zero at a fresh start
        self.recent_values: list[float] = []  # one for each iteration since the Hessian was last taken
        self.last_stuck_value = -np.inf

    def iterate(self) -> Maximum[_Point] | None:
        """One iteration, which takes either the Hessian or a step. It gives the maximum if the climb ends here."""
        self.iterations += 1
        exact = self._adopt_exact_curvature()
        model = _Quadratic(self.point.gradient, self.point.curvature + self.correction)
        self.recent_values.append(self.point.value)

        stuck = self._is_stuck()
        if stuck and not self._has_recovered():
            return self._stalled(model)
        slow = len(self.recent_values) > _SLOW_ITERATIONS + len(self.point.unconstrained)
        confirming = self.needs_confirmation and model.predicted_increase < _NEGLIGIBLE
        if stuck:
            self.last_stuck_value = self.point.value
        if stuck or slow:
            self.follows_ridge = True
        if confirming:
            self.needs_confirmation = False
        if stuck or slow or confirming:
            self._restart_from_hessian()
            return None

        if model.predicted_increase < (self.tolerance if exact else self.approximate_tolerance):
            return self._converged(self.point, model)
        return self._step(model, exact)

    def _adopt_exact_curvature(self) -> bool:
        """Near the top, take the correction from the Hessian's closed form if there is one. Says whether it did."""
        is_worthwhile = getattr(self.point, "is_worth_exact_steps", False) and self._is_near_top()
        exact = getattr(self.point, "exact_curvature", None) if is_worthwhile else None
        if exact is None:
            return False
        self.correction = exact - self.point.curvature
        self.needs_confirmation = False
        return True

    def _is_near_top(self) -> bool:
        """Whether the last step was short or the next will be, so that the Hessian beats the average information."""
        return self.last_predicted > 0 and (
            self.last_predicted < _MODERATE_INCREASE
            or _Quadratic(self.point.gradient, self.point.curvature).predicted_increase < _SMALL_INCREASE
        )

    def _is_stuck(self) -> bool:
        if self.radius < _STUCK_RADIUS:
            return True
        if len(self.recent_values) <= _STUCK_ITERATIONS:
            return False
        rise = self.recent_values[-1] - self.recent_values[-1 - _STUCK_ITERATIONS]
        return rise < self.negligible + self.noise

    def _has_recovered(self) -> bool:
        """Whether the value has risen since the climb was last stuck, if it ever was."""
        return not self.point.value - self.last_stuck_value < _LEAST_RECOVERY * self.negligible + self.noise

    def _stalled(self, model: "_Quadratic") -> Maximum[_Point]:
        """Rounding hides every step from the value, as far out on a ridge. The gradient is then the better judge."""
        predicted_increase = min(
            _Quadratic(self.point.gradient, _concave(curvature)).predicted_increase
            for curvature in (model.curvature, self.point.curvature)
        )
        converged = bool(predicted_increase < _STALLED_INCREASE * self.negligible)
        return Maximum(self.point, converged, self.iterations, model.curvature, stalled=True)

    def _converged(self, point: _Point, model: "_Quadratic") -> Maximum[_Point]:
        return Maximum(point, converged=True, iterations=self.iterations, curvature=model.curvature)

    def _restart_from_hessian(self) -> None:
        self.correction = hessian(self.objective, self.point) - self.point.curvature
        self.correction_from_hessian = True
        self.radius = max(self.radius, _RESTART_RADIUS)
        self.last_predicted = 0.0
        self.recent_values = []

    def _step(self, model: "_Quadratic", exact: bool) -> Maximum[_Point] | None:
        """Move to a higher point, or else shrink the trust region. It gives the maximum if the climb ends here."""
        trial, step = self._backtrack(model)
        if trial is not None:
            # The last point's gradient is never computed, which saves a pass over the data.
            is_last = step.whole and self._leaves_nothing_to_gain(model, exact)
            if is_last or model.predicted_increase < self.tolerance:
                return self._converged(trial, model)
            if _has_finite_derivatives(trial):
                self._accept(trial, step, model, exact)
                return None
        hidden = model.predicted_increase < min(_HIDDEN_BY_NOISE * self.noise, _MOST_HIDDEN)
        if hidden and not self.needs_confirmation:
            return self._converged(self.point, model)
        self._reject(step, model)
        return None

    def _backtrack(self, model: "_Quadratic") -> tuple[_Point | None, _Step]:
        """A higher point along the model's best step, if any, and the step that was last tried."""
        best = model.best_step(self.radius)
        for share in _STEP_SHARES:
            change = share * best
            trial = attempt(self.objective, self.point.unconstrained + change)
            if trial is None:
                continue
            predicted = model.increase(change)
            if self.follows_ridge:
                target = self.point.value + _ON_RIDGE_RATIO * predicted
                trial = _back_to_ridge(self.objective, trial, model.length(change), target)
            if trial.value - self.point.value > _ACCEPTED_RATIO * predicted - self.noise:
                return trial, _Step(change, whole=share == 1)
        return None, _Step(change, whole=False)

    def _leaves_nothing_to_gain(self, model: "_Quadratic", exact: bool) -> bool:
        """Whether the model's best step meets the tolerance, at the rate at which the predicted increases fall."""
        predicted = model.predicted_increase
        rate = min(predicted / (self.last_predicted or predicted), 1)
        order = 2 if exact else 1  # under the Hessian itself convergence is quadratic
        remaining = predicted * rate**order
        is_newton_step = model.unit_step_length < _INTERIOR * min(self.radius, 1)
        is_small = predicted < _SMALL_INCREASE and remaining < self.tolerance
        return is_small and is_newton_step and not self.needs_confirmation

    def _accept(self, trial: _Point, step: _Step, model: "_Quadratic", exact: bool) -> None:
        predicted = model.increase(step.change)
        ratio = (trial.value - self.point.value + self.noise) / (predicted + self.noise)
        self.radius = _next_radius(self.radius, model.length(step.change), ratio, step.whole)
        if not exact:
            if predicted < _SECANT_INCREASE or self.learns_from_long_steps:
                self.correction = _secant_update(self.correction, self.point, trial)
            else:
                self.correction = np.zeros_like(self.correction)
        self.point = trial
        self.last_predicted = model.predicted_increase

    def _reject(self, step: _Step, model: "_Quadratic") -> None:
        self.radius = _SHRINKAGE * model.length(step.change)
        if not self.correction_from_hessian:
            self.correction = np.zeros_like(self.correction)


def _next_radius(radius: float, length: float, ratio: float, whole: bool) -> float:
    """The radius after a step of this length that gained `ratio` of what was predicted."""
    if ratio < _POOR_RATIO:
        return length / 2
    if not whole:
        return length
    if ratio > _GOOD_RATIO:
        return min(max(radius, 2 * length), _LARGEST_RADIUS)
    return radius


def _back_to_ridge(objective: Callable[[Floats], _Point], trial: _Point, length: float, target: float) -> _Point:
    """A straight step of this length leaves a ridge that bends. A few shorter ones lead back to it, further on."""
    for _ in range(_RIDGE_STEPS):
        if trial.value >= target or not _has_finite_derivatives(trial):
            break
        step = _Quadratic(trial.gradient, _concave(trial.curvature)).best_step(_RIDGE_RADIUS * length)
        corrected = attempt(objective, trial.unconstrained + step)
        if corrected is None or not corrected.value > trial.value:
            break
        trial = corrected
    return trial


def _concave(curvature: Floats) -> Floats:
    """The curvature with the absolute value of each eigenvalue.

    Just off a ridge that bends, the likelihood curves upward in a direction that leads nowhere.
    """
    scales = _scales(curvature)
    scaling = np.outer(scales, scales)
    eigenvalues, axes = np.linalg.eigh(curvature / scaling)
    return (axes * np.abs(eigenvalues)) @ axes.T * scaling


def _has_finite_derivatives(point: Point) -> bool:
    return bool(np.isfinite(point.curvature.sum() + point.gradient.sum()))


def _secant_update(correction: Floats, point: Point, trial: Point) -> Floats:
    """The symmetric rank-one (SR1) update, after which the corrected curvature explains the change of gradient."""
    step = trial.unconstrained - point.unconstrained
    curvature = (point.curvature + trial.curvature) / 2 + correction
    unexplained = point.gradient - trial.gradient - curvature @ step
    along_step = unexplained @ step
    scales = _scales(point.curvature)
    if abs(along_step) <= _SECANT_COSINE * np.linalg.norm(unexplained / scales) * np.linalg.norm(step * scales):
        return correction
    return correction + np.outer(unexplained, unexplained) / along_step


def _scales(curvature: Floats) -> Floats:
    """The metric of steps: one, but for parameters far stiffer than the rest, such as a minute residual variance."""
    stiffness = np.abs(curvature.diagonal())
    softest = max(min(stiffness.tolist(), default=0), _STIFF_FLOOR)
    return np.sqrt(np.maximum(stiffness / (_STIFF_RATIO * softest), 1))


class _Quadratic:
    """The model gᵀs − ½ sᵀAs of the increase over a step s, for a gradient g and a curvature A.

    Its `predicted_increase` is that of the best step within a radius of one, whose length is `unit_step_length`.
    """

    def __init__(self, gradient: Floats, curvature: Floats) -> None:
        self.curvature = curvature
        self._gradient = gradient
        self._scales = _scales(curvature)
        eigenvalues, self._axes, _ = lapack.dsyevd(curvature / self._scales / self._scales[:, None])
        # Along a flat direction both the gradient and the curvature are rounding error, and there must be no step.
        floor = max(_RELATIVE_FLAT * np.abs(eigenvalues).max(), _ABSOLUTE_FLAT)
        self._eigenvalues = np.where(np.abs(eigenvalues) < floor, floor, eigenvalues)
        self._axis_gradient = (gradient / self._scales) @ self._axes
        self._unit_step = step = self._step_along_axes(1.0)
        self.unit_step_length = float(np.sqrt(step @ step))
        self.predicted_increase = float(step @ (self._axis_gradient - self._eigenvalues * step / 2))

    def length(self, step: Floats) -> float:
        return math.hypot(*(step * self._scales))

    def increase(self, step: Floats) -> float:
        return float(step @ (self._gradient - self.curvature @ step / 2))

    def best_step(self, radius: float) -> Floats:
        """The step of at most this length that gains most."""
        same_as_unit = radius == 1 or self.unit_step_length < min(radius, _INTERIOR)
        step = self._unit_step if same_as_unit else self._step_along_axes(radius)
        return self._axes @ step / self._scales

    def _step_along_axes(self, radius: float) -> Floats:
        """(A + λI)⁻¹g along A's axes, with the least shift λ that keeps it in the radius (Moré and Sorensen, 1983)."""
        eigenvalues, gradient = self._eigenvalues, self._axis_gradient
        if eigenvalues[0] < 0:  # at a saddle the gradient may be exactly zero, and either way leads up
            size = max(abs(gradient[0]), -_SADDLE_NUDGE * radius * eigenvalues[0])
            gradient = np.r_[np.copysign(size, gradient[0]), gradient[1:]]
        shift = max(0, (np.abs(gradient) / radius - eigenvalues).max())
        for _ in range(_MOST_SHIFTS):
            step = gradient / (eigenvalues + shift)
            length = np.sqrt(step @ step)
            if length <= _RADIUS_SLACK * radius:
                break
            shift += (length / radius - 1) * length**2 / (step @ (step / (eigenvalues + shift)))
        return step


def probes(curvature: Floats) -> Floats:
    """Small steps over which to difference a gradient, as (k, k) columns: one along each of the curvature's axes."""
    scales = _scales(curvature)
    eigenvalues, axes = np.linalg.eigh(curvature / np.outer(scales, scales))
    return axes / scales[:, None] * _PROBE_LENGTH / np.sqrt(np.maximum(np.abs(eigenvalues), _LEAST_PROBED_CURVATURE))


def hessian(objective: Callable[[Floats], Point], point: Point) -> Floats:
    """Minus the Hessian: the point's `exact_curvature` if it has one, else by forward differences of the gradient."""
    if (exact := getattr(point, "exact_curvature", None)) is not None:
        return exact
    steps = probes(point.curvature) / _FORWARD_SHORTENING
    changes = point.curvature @ steps  # kept for a step at whose end there is no gradient
    for place, step in enumerate(steps.T):
        moved = attempt(objective, point.unconstrained + step)
        if moved is not None and np.isfinite(moved.gradient.sum()):
            changes[:, place] = point.gradient - moved.gradient
    along_steps = steps.T @ changes
    inverse_steps = np.linalg.inv(steps)
    return inverse_steps.T @ (along_steps + along_steps.T) @ inverse_steps / 2


def inverse_square_root(information: Floats, lowest: float = -np.inf) -> Floats:
    """A square root S of an information's inverse, which is SSᵀ. A flat direction gets a vast variance.

    That holds whatever its eigenvalue's sign. But with one below `lowest` the inverse is no covariance, and S is NaN.
    """
    eigenvalues, axes = np.linalg.eigh((information + information.T) / 2)
    if len(eigenvalues) and eigenvalues[0] < lowest:
        return np.full_like(axes, np.nan)
    return axes / np.sqrt(np.maximum(np.abs(eigenvalues), _LEAST_INFORMATION))
