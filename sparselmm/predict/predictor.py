"""Predictions and forecasts, with the uncertainty of β, and in their intervals that of θ."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats
from sparselmm.covariance.kernels import KnownScale, Leaf
from sparselmm.covariance.model import CovarianceModel
from sparselmm.covariance.points import Batch, Coordinates
from sparselmm.engine.observations import Observations
from sparselmm.engine.routes import Route
from sparselmm.errors import InputError
from sparselmm.families.family import GeneralisedFamily
from sparselmm.families.links import Link
from sparselmm.linalg.resources import require_memory
from sparselmm.linalg.solvers import NotPositiveDefinite
from sparselmm.predict.kriging import Kriging
from sparselmm.predict.uncertainty import Uncertainty


class Prediction(NamedTuple):
    mean: Floats
    variance: Floats
    covariance: Floats | None = None
    margin: Floats = np.empty(0)  # half the width of the interval


@dataclass(frozen=True)
class Predictor:
    """All that a prediction takes from a fit."""

    model: CovarianceModel  # at the estimates
    identified: NDArray[np.bool_]
    coefficients: Floats  # working ones
    covariance: Floats
    route: Route
    uncertainty: Uncertainty
    confidence: float

    def __call__(
        self, rows: Observations, observed: NDArray[np.bool_], errors: bool, noise: bool = True, joint: bool = False
    ) -> Prediction:
        """For the rows that are not observed, whose y must be zero: Xβ + Zb, and with `errors` ε too.

        Without `noise`, ε loses what two responses at one and the same point would not share.
        """
        count = int((~observed).sum())
        if not count:
            return Prediction(np.empty(0), np.empty(0), np.empty((0, 0)) if joint else None)
        if joint:
            require_memory(40.0 * count**2, f"The covariance of {count:,} forecasts", "Ask for fewer rows at a time.")
        kriging = Kriging(rows, observed, self.model, errors, self.route)

        def predict(constrained: Floats, covariance: Floats) -> tuple[Floats, Floats]:
            moved = replace(self, covariance=covariance)
            return moved._at(kriging, self.model.at(constrained), rows, observed, noise, joint=False)[:2]

        found = self._known(kriging, rows, observed, noise, joint)
        return found._replace(margin=self.uncertainty.margin(predict, found.variance, self.confidence))

    def _known(
        self, kriging: Kriging, rows: Observations, observed: NDArray[np.bool_], noise: bool, joint: bool
    ) -> Prediction:
        """At the estimates, with NaN for whatever moves with a parameter that no data informed."""
        found = self._at(kriging, self.model, rows, observed, noise, joint)
        if self.identified.all():
            return found
        assert self.model.constrained is not None
        shifted = np.where(
            self.identified, self.model.constrained, self.model.parameters.neighbours(self.model.constrained)[1]
        )
        other = self._at(kriging, self.model.at(shifted), rows, observed, noise, joint)
        size = 1e-10 * np.sqrt(np.maximum(found.variance, other.variance))
        unknown = np.abs(found.mean - other.mean) > size + 1e-14 * np.abs(found.mean)
        variance = np.where(
            unknown | (np.abs(found.variance - other.variance) > 1e10 * size**2), np.nan, found.variance
        )
        covariance = found.covariance
        if covariance is not None and other.covariance is not None:
            moved = np.abs(covariance - other.covariance) > 1e10 * np.outer(size, size)
            covariance = np.where(moved | unknown | unknown[:, None], np.nan, covariance)
        return Prediction(np.where(unknown, np.nan, found.mean), variance, covariance)

    def _at(
        self,
        kriging: Kriging,
        model: CovarianceModel,
        rows: Observations,
        observed: NDArray[np.bool_],
        noise: bool,
        joint: bool,
    ) -> Prediction:
        conditional = kriging.at(model)
        try:
            errors, variances = conditional.errors(rows.data), conditional.variances()
        except (NotPositiveDefinite, np.linalg.LinAlgError):
            raise InputError(
                "The fitted covariance is singular, or not known, on the rows of the history. Leave out rows that "
                "repeat a time, or that lie at lags which the fit never saw."
            ) from None
        x, shared = errors[:, :-1], np.zeros(len(errors))
        if not noise:
            twice = np.flatnonzero(~observed)[:, None].repeat(2, axis=1)
            pairs = model.residual.covariance(Batch(rows.coordinate_sets, twice))
            shared = pairs[:, 0, 1] - pairs[:, 0, 0]
        mean, weighted = x @ self.coefficients - errors[:, -1], x @ self.covariance
        variance = variances + np.einsum("np,np->n", weighted, x)
        if np.any(variance + shared < -1e-8 * np.abs(shared)) and not noise:
            raise InputError("With a negative correlation, R is no signal plus noise. Leave out noise=False.")
        covariance = conditional.covariance() + np.diag(shared) + weighted @ x.T if joint else None
        return Prediction(mean, (variance + shared).clip(0), covariance)


def linearised(
    rows: Observations, model: CovarianceModel, family: GeneralisedFamily, eta: Floats
) -> tuple[Observations, CovarianceModel]:
    """The Gaussian model that has the same modes and curvature. `eta`, without the offset, is over the first rows."""
    assert rows.trials is not None
    known, y, deviations = slice(len(eta)), np.zeros(len(rows)), np.ones(len(rows))
    offset = 0 if rows.offset is None else rows.offset[known]
    first, second, _ = family.slopes(rows.y[known], rows.trials[known], eta + offset)
    weights = (-second).clip(1e-100)
    y[known], deviations[known] = eta + first / weights, weights**-0.5
    return replace(rows, y=y, coordinate_sets=(Coordinates(deviations[:, None]),)), replace(
        model, residual=Leaf(KnownScale(), 0, ())
    )


def population_mean(link: Link, eta: Floats, variance: Floats) -> Floats:
    """The mean of the inverse link over a normal linear predictor, by the trapezoid rule."""
    deviations = np.sqrt(variance)
    largest = float(np.nanmax(deviations, initial=1))
    step, mean = 0.25 / largest, np.zeros(len(eta))
    for point in np.arange(-8.5, 8.5 + largest, step):
        mean += link.mean(eta + deviations * point) * (step * np.exp(-(point**2) / 2) / np.sqrt(2 * np.pi))
    return mean
