"""Intervals for what is predicted through V, which allow for the estimation of the covariance parameters θ.

A prediction m and its error variance v are differentiated along a square root of Cov(θ̂). Then Σ m′² is the variance
that θ̂ adds to the prediction (Kackar and Harville, 1984), and Σ v′² = Var(v) gives Satterthwaite's degrees of freedom.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.model import CovarianceModel
from sparselmm.covariance.parameters import Parameters
from sparselmm.engine.chunks import Chunk
from sparselmm.engine.gaussian import GaussianPoint
from sparselmm.engine.operators.dense import Stacks
from sparselmm.families.response import GeneralisedFamily
from sparselmm.inference.dense_traces import dense_operations, needs_dense_traces
from sparselmm.inference.extended import curve_sensitivity, extended_covariance
from sparselmm.inference.information import (
    STEP,
    Sensitivity,
    coefficient_covariance,
    differenced_sensitivity,
    identified_root,
    sensitivity_of,
)
from sparselmm.inference.wald import t_quantile
from sparselmm.linalg.solvers import NotPositiveDefinite
from sparselmm.model.fitted import Derived, FittedModel

# Predictions and their error variances, at these covariance parameters and this covariance of the fixed effects.
Predict = Callable[[Floats, Floats], tuple[Floats, Floats]]

# Where V and G are known to this relative error, df is over 200 and no 95% interval would widen by much over 1%.
_NEGLIGIBLE = 0.1
_ROOM = 100  # steps from a boundary, which leaves room for a step in any direction
_LONGEST_STEP, _FURTHEST_INSIDE = 0.05, 0.25  # standard errors, over which a derivative hardly changes
_FLAT = 1e6  # standard errors beyond this many ranges all mean the same, and would cost the others their digits
_LINEAR = 10  # times the move that changes V by its own size; within it a ridge is as good as straight
_RESIDUAL_DF = 4  # R has no levels to count. With fewer df than this, a part of it is taken to be near zero
_MOST_LOST = 0.5  # the share of the degrees of freedom up to which a first-order correction of v's bias is trusted
_DENSE_ENTRIES = 10**6  # up to which a banded W is quickly laid out in dense blocks, for the expected information
_DENSE_OPERATIONS = 2e10  # the same for correlated levels
_ROUND_TRIP = 1e-3  # the share of a step by which a valid θ may change on its way through the unconstrained form
_ROUNDING = 1e-12  # relative to a parameter's size, or to a largest singular value


@dataclass(frozen=True)
class Uncertainty:
    """What the estimation of θ does to predictions. With no directions, it does nothing."""

    constrained: Floats  # (k,): θ̂, or a point just inside the boundary on which it lies
    covariance: Floats  # (p, p): Φ, the covariance of the coefficients
    sensitivity: Sensitivity
    least_df: Floats  # (directions,): the fewest df of the variances that each direction moves
    of_residual: NDArray[np.bool_]  # (directions,): whether a direction leaves every G still
    bias: Floats  # (directions,): the step from ML's estimates towards REML's, along each direction
    step: float = STEP  # of the differences along the directions

    @classmethod
    def none(cls, constrained: Floats, covariance: Floats) -> Self:
        sensitivity = Sensitivity(np.empty((len(constrained), 0)), np.empty((0, *covariance.shape)))
        return cls(constrained, covariance, sensitivity, np.empty(0), np.empty(0, bool), np.empty(0))

    @classmethod
    def of(
        cls,
        model: CovarianceModel,
        covariance: Floats,
        sensitivity: Sensitivity,
        units: Ints,
        restricted: bool,
        growth: float,
    ) -> Self:
        """For a model at its estimates, with the result of `count_units` and the estimates' `variance_growth`."""
        assert model.constrained is not None
        of_g = np.arange(len(units)) < max((effects.span.stop for effects in model.effects), default=0)
        least_df = np.where(of_g, np.maximum(units - 1, 1), _RESIDUAL_DF)
        estimated = np.flatnonzero(sensitivity.directions.any(axis=1))
        estimated = estimated[np.argsort(units[estimated], kind="stable")]
        root = sensitivity.directions[estimated]  # a square root of the covariance of the estimated parameters

        # Cut the root short where it passes the parameters' reach, of which the information gives a second measure.
        # A variance near zero may still move by the mean square against which it is measured. On a ridge into a
        # corner, as arma's at φ = −1, a correlation changes V in its last decimals.
        reach = _reach(model.parameters, model.constrained)[estimated]
        measured = np.sqrt(units[estimated] / 2) * _errors_given_the_rest(root)
        is_variance = _are_variances(model.parameters)[estimated]
        reach = np.where(is_variance, np.maximum(reach, measured), np.minimum(reach, _LINEAR * measured))
        relative, mixture = _within_one(root / reach[:, None])

        # A triangular root gives each direction to one parameter: those of the grouping with the fewest levels first.
        rotation = np.linalg.qr(relative.T).Q
        directions = np.zeros((len(units), len(estimated)))
        directions[estimated] = reach[:, None] * relative @ rotation
        derivatives = np.tensordot((mixture @ rotation).T, sensitivity.derivatives, 1)  # of Φ, as (directions, p, p)

        # REML adds ½ log|Φ| to the log-likelihood, whose information along these directions is the identity.
        if restricted:
            bias = np.zeros(len(derivatives))
        else:
            bias = np.einsum("dpp->d", np.linalg.solve(covariance, derivatives)) / 2

        # Where a variance has run away, v is a small difference of vast numbers, so rounding grows with that variance.
        # The best step of a one-sided difference grows as the square root of rounding.
        step = min(STEP * growth**0.5, _LONGEST_STEP)
        constrained = inside(model.parameters, model.constrained, directions, step)
        sensitivity = Sensitivity(directions, derivatives)
        return cls(constrained, covariance, sensitivity, least_df[estimated], ~of_g[estimated], bias, step)

    def margin(self, predict: Predict, variance: Floats, confidence: float) -> Floats:
        """Half the width of the intervals of predictions whose error variance at θ̂ is `variance`."""
        normal = t_quantile(np.inf, confidence)
        if not len(self.bias):
            return normal * np.sqrt(variance)
        added, spread, shortfall, least_df = self._sums(predict)
        with np.errstate(divide="ignore", invalid="ignore"):
            df = np.where(spread > 0, np.maximum(2 * variance**2 / spread, least_df), np.inf)
            # A mean square is short by the share of its degrees of freedom that fitting has used up.
            lost = np.where(spread > 0, shortfall / np.sqrt(spread * df / 2), 0).clip(-_MOST_LOST, _MOST_LOST)
            # Only a difference of mean squares, which may be zero, has fewer df than `least_df`. The share of Var(v)
            # that those leave over is due to that boundary, where Student's long tails would be absurd.
            boundary = np.where(spread > 0, 1 - 2 * variance**2 / (df * spread), 0).clip(0)
        unbiased = (variance + shortfall / (1 - lost)).clip(0)
        # That share raises v instead, to the u for which u(u − v) is half of it. So u > 0 even where v = 0.
        rise = (np.sqrt(unbiased**2 + 2 * boundary * spread) - unbiased) / 2
        student = t_quantile(np.maximum(df * (1 - lost), least_df), confidence)
        long_tailed = unbiased + (1 - boundary) * added / (1 - lost)
        return np.sqrt(student**2 * long_tailed + normal**2 * (rise + boundary * added))

    def _sums(self, predict: Predict) -> tuple[Floats, Floats, Floats, Floats]:
        """Four arrays in the predictions' shape, from differences along the directions.

        They are Σ m′², which θ̂ adds to the error variance; Σ v′² = Var(v); how far v is short on average; and the
        harmonic mean of `least_df` over the directions, weighted by v′².
        """
        mean, variance = predict(self.constrained, self.covariance)
        added, spread, shortfall, spread_per_df = np.zeros((4, *mean.shape))
        for place, direction in enumerate(self.sensitivity.directions.T):
            covariance = self.covariance + self.step * self.sensitivity.derivatives[place]
            moved_mean, moved_variance = predict(self.constrained + self.step * direction, covariance)
            mean_derivative = (moved_mean - mean) / self.step
            variance_derivative = (moved_variance - variance) / self.step
            added += mean_derivative**2
            spread += variance_derivative**2
            spread_per_df += variance_derivative**2 / self.least_df[place]
            shortfall += variance_derivative * self.bias[place]
            if self.of_residual[place]:  # Prasad and Rao's (1990) term. For G, the boundary's upward bias offsets it
                shortfall += mean_derivative**2
        least_df = np.divide(spread, spread_per_df, out=np.ones(mean.shape), where=spread_per_df > 0)
        return added, spread, shortfall, least_df


def uncertainty_of(fit: FittedModel) -> Uncertainty:
    """What the estimation of a fit's covariance parameters does to its predictions, which take any curves as fixed."""

    def derive() -> Uncertainty:
        found = _uncertainty(fit)
        if not fit.model.curves:
            return found
        directions = found.sensitivity.directions
        sensitivity = Sensitivity(directions, curve_sensitivity(fit).along(directions))
        return replace(found, covariance=extended_covariance(fit), sensitivity=sensitivity)

    return fit.estimates.once(Derived.UNCERTAINTY, derive)


def _uncertainty(fit: FittedModel) -> Uncertainty:
    model = fit.model.covariance
    estimates = fit.estimates
    metadata = fit.model.metadata
    units = count_units(model, fit.model.units, metadata.n_obs)
    root = _approximate_root(fit, units)
    covariance = coefficient_covariance(fit)
    if is_negligible(model.parameters, estimates.constrained, root):
        return Uncertainty.none(estimates.constrained, covariance)
    sensitivity = _sensitivity(fit, root)
    return Uncertainty.of(model, covariance, sensitivity, units, fit.model.restricted, estimates.variance_growth)


def _approximate_root(fit: FittedModel, units: Ints) -> Floats:
    """A square root of Cov(θ̂) at no cost: from the average information that the search left, or from a saved file."""
    identified = fit.estimates.identified
    size = len(units)
    if fit.maximum is None:
        return np.where(identified[:, None], _saved_sensitivity(fit).directions, 0)
    if isinstance(fit.model.family, GeneralisedFamily):  # the family's own parameters count as known
        identified = identified & (np.arange(size) < fit.model.covariance.effects[-1].span.stop)
    point = fit.maximum.point
    return average_root(point.average_information[:size, :size], point.constrained_gradient[:size], units, identified)


def _sensitivity(fit: FittedModel, root: Floats) -> Sensitivity:
    """From the expected information where it can be had: the observed takes a variance of zero as known."""
    if fit.maximum is None:
        return Sensitivity(root, _saved_sensitivity(fit).derivatives)
    point = fit.maximum.point
    if isinstance(point, GaussianPoint) and _is_quickly_dense(point):
        with suppress(NotPositiveDefinite):  # its differences step to both sides of a singular R
            return sensitivity_of(fit, "expected")
    constrained = inside(fit.model.covariance.parameters, fit.estimates.constrained, root)
    return differenced_sensitivity(constrained, root, point.coefficient_covariance_at)


def _saved_sensitivity(fit: FittedModel) -> Sensitivity:
    """A file holds the expected information, unless the fit was large."""
    has_expected = (Derived.SENSITIVITY, "expected") in fit.estimates.derived
    return sensitivity_of(fit, "expected" if has_expected else "observed")


def _is_quickly_dense(point: GaussianPoint) -> bool:
    """Whether the dense blocks that the expected information takes are small enough."""
    chunks = point.likelihood.chunks
    if needs_dense_traces(point):
        return dense_operations(point) <= _DENSE_OPERATIONS

    def entries(chunk: Chunk) -> tuple[float]:
        blocks = chunk.observations.blocks
        if blocks is None or isinstance(chunk.w_pattern, Stacks):  # they are dense already
            return (0,)
        return (np.square(np.unique_counts(blocks).counts).sum(),)

    return not chunks.route.is_sparse or chunks.sum(entries)[0] <= _DENSE_ENTRIES


def count_units(model: CovarianceModel, levels: Sequence[int], rows: int) -> Ints:
    """For each parameter, the levels of its grouping, or for R the rows."""
    units = np.full(model.parameters.size, rows)
    for effects, count in zip(model.effects, levels, strict=True):
        units[effects.span] = count
    return units


def average_root(information: Floats, gradient: Floats, units: Ints, identified: NDArray[np.bool_]) -> Floats:
    """A square root of Cov(θ̂) from the average information, which is too small where a variance is zero.

    As the levels' means agree ever more closely it vanishes, while 2 gradient² / levels nears the expected information.
    """
    scaled = gradient * np.sqrt(2 / units)
    return identified_root(information + np.outer(scaled, scaled), identified)


def is_negligible(parameters: Parameters, constrained: Floats, root: Floats) -> bool:
    """Whether θ, whose covariance has this square root, is known so well that no interval need allow for it.

    If a step of 1/ε either way leaves a covariance valid, a step of 1 changes it, and so any v, by a share below ε.
    """
    steps = root * np.sqrt(root.shape[1]) / _NEGLIGIBLE
    near = np.linalg.norm(root, axis=1) <= _NEGLIGIBLE * _reach(parameters, constrained)
    return bool(near.all()) and _in_range(parameters, constrained, steps)


def inside(parameters: Parameters, constrained: Floats, root: Floats, step: float = STEP) -> Floats:
    """θ, or if it lies on a boundary a point next to it, from which a `step` along any column of `root` is valid."""
    room = min(_ROOM * step, _FURTHEST_INSIDE)
    if _in_range(parameters, constrained, room * root):
        return constrained
    errors = np.linalg.norm(root, axis=1)
    # Variances rise, and covariances stay. The others move towards a value that is well inside their range.
    lower, _ = parameters.limits
    rises = np.where(lower == 0, errors, 0)
    gaps = (parameters.typical - constrained).clip(-errors, errors)
    return constrained + room * np.where(_are_variances(parameters), rises, gaps)


def _in_range(parameters: Parameters, constrained: Floats, steps: Floats) -> bool:
    """Whether each column of `steps` is valid both ways. Only a valid θ survives the unconstrained form unchanged."""
    lengths = np.linalg.norm(steps, axis=1)
    tolerance = np.where(lengths > 0, _ROUND_TRIP * lengths + _ROUNDING * np.abs(constrained), np.inf)
    for step in steps.T:
        for end in (constrained - step, constrained + step):
            returned = parameters.constrained(parameters.unconstrained(end))[0]
            if not np.all(np.abs(returned - end) <= tolerance):
                return False
    return True


def _reach(parameters: Parameters, constrained: Floats) -> Floats:
    """How far each parameter can move before V is quite another.

    A variance can move by its size, and any other parameter by one unit of its unconstrained form.
    """
    unconstrained = parameters.unconstrained(constrained)
    reach = np.empty(len(constrained))
    for slot in parameters.slots:
        if not slot.kind.size:
            continue
        if slot.kind.is_variance and slot.kind.power == 2:
            sizes = slot.kind.value(constrained[slot.span])
            if np.ndim(sizes) == 2:
                sizes = np.sqrt(np.outer(sizes.diagonal(), sizes.diagonal()))
            reach[slot.span] = slot.kind.elements(sizes)
        else:
            ends = np.array([slot.kind.constrained(unconstrained[slot.span] + step)[0] for step in (-1, 1)])
            reach[slot.span] = np.abs(ends - constrained[slot.span]).max(axis=0)
    return reach


def _are_variances(parameters: Parameters) -> NDArray[np.bool_]:
    return parameters.powers == 2


def _within_one(root: Floats) -> tuple[Floats, Floats]:
    """A square root along its principal axes, each cut short where an entry passes one; and the matrix that does so.

    Where the likelihood is nearly flat, a standard error is far longer than the range, or than a derivative holds for.
    The flatter an axis, the nearer its length comes to a half: the largest standard deviation within a range of one.
    """
    root = root / np.maximum(np.linalg.norm(root, axis=1, keepdims=True) / _FLAT, 1)
    axes = np.linalg.svd(root, full_matrices=False).Vh.T
    lengths = np.abs(root @ axes).max(axis=0, initial=1)
    mixture = axes / lengths * np.maximum(1 / lengths, 0.5)
    return root @ mixture, mixture


def _errors_given_the_rest(root: Floats) -> Floats:
    """Each parameter's standard error were the others known: one over the square root of the information's diagonal.

    For a variance over k units it is √(2/k) of a mean square.
    """
    errors = np.linalg.norm(root, axis=1)
    return errors / np.linalg.norm(np.linalg.pinv(root / errors[:, None], _ROUNDING), axis=0)
