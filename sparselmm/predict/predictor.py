"""Predictions and forecasts, with the uncertainty of β, and in their intervals that of θ."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.kernels import KnownScale, Leaf
from sparselmm.covariance.model import CovarianceModel
from sparselmm.covariance.points import Batch, Coordinates
from sparselmm.engine.integrals.modes import working_weights
from sparselmm.engine.observations import Observations
from sparselmm.engine.routes import Route
from sparselmm.errors import InputError
from sparselmm.families.response import GeneralisedFamily
from sparselmm.linalg.resources import require_memory
from sparselmm.linalg.solvers import NotPositiveDefinite
from sparselmm.predict.kriging import Kriging
from sparselmm.predict.uncertainty import Uncertainty

_BYTES_PER_ENTRY = 40.0  # of a joint covariance, in the copies that forming it makes
# A prediction depends on a parameter if it moves by more than these shares of its standard error and of its own size.
_MEAN_MOVES, _MEAN_ROUNDING = 1e-10, 1e-14
_NEGATIVE = 1e-8  # a signal's variance that is below zero by more than this share of the noise is not rounding
_LEAST_WEIGHT = 1e-100  # keeps the variance of a working response finite


class Prediction(NamedTuple):
    mean: Floats  # (targets,)
    variance: Floats  # (targets,): of the prediction error
    covariance: Floats | None = None  # (targets, targets), if it was asked for
    margin: Floats = np.empty(0)  # (targets,): half the width of the interval
    derivatives: Floats = np.empty((0, 0))  # (targets, p): of the mean, along the coefficients


@dataclass(frozen=True)
class Predictor:
    """All that a prediction takes from a fit."""

    model: CovarianceModel  # at the estimates
    identified: NDArray[np.bool_]  # (k,)
    coefficients: Floats  # (p,): on the model's basis
    covariance: Floats  # (p, p): Φ, the covariance of those
    route: Route
    uncertainty: Uncertainty
    confidence: float

    def __call__(
        self, rows: Observations, observed: NDArray[np.bool_], errors: bool, noise: bool = True, joint: bool = False
    ) -> Prediction:
        """Predict Xβ + Zb, and with `errors` ε too, at the rows that are not observed. Their y must be zero.

        Without `noise`, ε loses what two responses at one and the same point would not share.
        """
        count = int((~observed).sum())
        if not count:
            return Prediction(np.empty(0), np.empty(0), np.empty((0, 0)) if joint else None)
        if joint:
            what = f"The covariance of {count:,} forecasts"
            require_memory(_BYTES_PER_ENTRY * count**2, what, "Ask for fewer rows at a time.")
        kriging = Kriging(rows, observed, self.model, errors, self.route)

        def predict(constrained: Floats, covariance: Floats) -> tuple[Floats, Floats]:
            moved = replace(self, covariance=covariance)
            there = moved._at(kriging, self.model.at(constrained), rows, observed, noise, joint=False)
            return there.mean, there.variance

        found = self._at_estimates(kriging, rows, observed, noise, joint)
        return found._replace(margin=self.uncertainty.margin(predict, found.variance, self.confidence))

    def _at_estimates(
        self, kriging: Kriging, rows: Observations, observed: NDArray[np.bool_], noise: bool, joint: bool
    ) -> Prediction:
        """The prediction at θ̂, with NaN for whatever moves with a parameter that is not identified."""
        found = self._at(kriging, self.model, rows, observed, noise, joint)
        if self.identified.all():
            return found
        estimates = self.model.constrained
        assert estimates is not None
        _, above = self.model.parameters.neighbours(estimates)
        shifted = np.where(self.identified, estimates, above)
        other = self._at(kriging, self.model.at(shifted), rows, observed, noise, joint)

        tolerance = _MEAN_MOVES * np.sqrt(np.maximum(found.variance, other.variance))
        mean_moves = np.abs(found.mean - other.mean) > tolerance + _MEAN_ROUNDING * np.abs(found.mean)
        # A variance may move by the same share of itself as a mean may of its standard error.
        variance_moves = np.abs(found.variance - other.variance) > (1 / _MEAN_MOVES) * tolerance**2
        mean = np.where(mean_moves, np.nan, found.mean)
        variance = np.where(mean_moves | variance_moves, np.nan, found.variance)
        covariance = found.covariance
        if covariance is not None and other.covariance is not None:
            moves = np.abs(covariance - other.covariance) > (1 / _MEAN_MOVES) * np.outer(tolerance, tolerance)
            covariance = np.where(moves | mean_moves | mean_moves[:, None], np.nan, covariance)
        return found._replace(mean=mean, variance=variance, covariance=covariance)

    def _at(
        self,
        kriging: Kriging,
        model: CovarianceModel,
        rows: Observations,
        observed: NDArray[np.bool_],
        noise: bool,
        joint: bool,
    ) -> Prediction:
        """Universal kriging under `model`: the error at a known β, and what β̂ adds to it."""
        conditional = kriging.at(model)
        try:
            errors, variances = conditional.errors(rows.data), conditional.variances()
        except (NotPositiveDefinite, np.linalg.LinAlgError):
            raise InputError(
                "The fitted covariance is singular, or not known, on the rows of the history. Leave out rows that "
                "repeat a time, or that lie at lags which the fit never saw."
            ) from None
        x = errors[:, :-1]  # (targets, p): what the observed rows do not predict of X
        mean = x @ self.coefficients - errors[:, -1]  # y is zero at a target, so its error is minus its prediction
        weighted = x @ self.covariance
        variance = variances + np.einsum("np,np->n", weighted, x)

        left_out = np.zeros(len(errors)) if noise else _noise_variances(model, rows, np.flatnonzero(~observed))
        variance = variance - left_out
        if not noise and np.any(variance < -_NEGATIVE * np.abs(left_out)):
            raise InputError("With a negative correlation, R is no signal plus noise. Leave out noise=False.")
        covariance = conditional.covariance() - np.diag(left_out) + weighted @ x.T if joint else None
        return Prediction(mean, variance.clip(0), covariance, derivatives=x)


def _noise_variances(model: CovarianceModel, rows: Observations, targets: Ints) -> Floats:
    """For each target, the variance of ε less the covariance of two responses at that same point."""
    twice = targets[:, None].repeat(2, axis=1)
    pairs = model.residual.covariance(Batch(rows.coordinate_sets, twice))  # (targets, 2, 2)
    return pairs[:, 0, 0] - pairs[:, 0, 1]


def linearised(
    rows: Observations, model: CovarianceModel, family: GeneralisedFamily, eta: Floats
) -> tuple[Observations, CovarianceModel]:
    """The Gaussian model that has the same modes and curvature: working responses, with variances one over the weights.

    `eta` is the linear predictor without the offset. It is over the first rows, which are the observed ones.
    """
    observed = slice(len(eta))
    offset = 0 if rows.offset is None else rows.offset[observed]
    derivatives = family.on(rows.for_family).take(observed).derivatives(rows.y[observed], eta + offset)
    score = derivatives[0]
    weights = working_weights(derivatives, family.log_concave).clip(_LEAST_WEIGHT)

    y = np.zeros(len(rows))
    y[observed] = eta + score / weights
    deviations = np.ones(len(rows))
    deviations[observed] = weights**-0.5
    working_rows = replace(rows, y=y, coordinate_sets=(Coordinates(deviations[:, None]),))
    return working_rows, replace(model, residual=Leaf(KnownScale(), 0, ()))
