"""Fitted values and residuals."""

from collections.abc import Callable, Mapping

import numpy as np
import xarray as xr

from sparselmm.arrays import Floats
from sparselmm.covariance.binding import variances
from sparselmm.engine.chunks import Chunk
from sparselmm.errors import InputError
from sparselmm.families.family import GaussianFamily, GeneralisedFamily
from sparselmm.linalg.solvers import NotPositiveDefinite
from sparselmm.messages import require_choice
from sparselmm.model.fitted import FittedModel, beta_of, design_of, rows_in_memory, rows_of
from sparselmm.predict.random_effects import random_part


def fitted_values(fit: FittedModel) -> xr.DataArray:
    """Xβ + Zb with any offset, through the inverse link, laid out as the data are."""

    def of_rows(fit: FittedModel) -> xr.DataArray:
        design = design_of(fit)
        observed = design.response / (1 if design.trials is None else design.trials)
        return design.rows.label(observed - residual_values(fit, "response"), "fitted")

    return rows_of(fit).per_row(fit, of_rows)


def labelled_residuals(fit: FittedModel, kind: str) -> xr.DataArray:
    """Residuals of one of the kinds in `RESIDUALS`, laid out as the data are."""
    require_choice("kind", kind, RESIDUALS)
    return rows_of(fit).per_row(fit, lambda fit: design_of(fit).rows.label(residual_values(fit, kind), "residuals"))


def residual_values(fit: FittedModel, kind: str) -> Floats:
    """Over the used rows of a fit that has them in memory."""
    return RESIDUALS[kind](fit)


def _about(fit: FittedModel, random: Floats | float) -> Floats:
    """The response less its mean, given this value of Zb. A count of successes is taken as a share of its trials."""
    rows = rows_in_memory(fit).observations
    family = fit.model.family
    if isinstance(family, GaussianFamily):  # on the model's basis, where a far origin costs no digits
        return rows.combine(np.r_[-fit.estimates.coefficients, 1]) - random
    assert rows.trials is not None
    return rows.y / rows.trials - _mean(fit, random)


def _mean(fit: FittedModel, random: Floats | float) -> Floats:
    design = design_of(fit)
    eta = design.x @ beta_of(fit) + (0 if design.offset is None else design.offset)
    return fit.model.family.link.mean(eta + random)


def _marginal(fit: FittedModel) -> Floats:
    return _about(fit, 0.0)


def _response(fit: FittedModel) -> Floats:
    return _about(fit, random_part(fit))


def _pearson(fit: FittedModel) -> Floats:
    rows = rows_in_memory(fit).observations
    family = fit.model.family
    residuals = _response(fit)
    if isinstance(family, GeneralisedFamily):
        assert rows.trials is not None
        deviations = np.sqrt(family.variance(rows.trials, _mean(fit, random_part(fit))))
        return np.divide(residuals, deviations, out=np.zeros(len(rows)), where=residuals != 0)
    deviations = np.sqrt(variances(fit.model.covariance.residual, rows.coordinate_sets, np.arange(len(rows))))
    return np.divide(residuals, deviations, out=np.full(len(rows), np.nan), where=deviations > 0)


def _normalized(fit: FittedModel) -> Floats:
    """The response residuals times the inverse of R's Cholesky factor. With no R, they are Pearson's."""
    if fit.model.residual is None:
        return _pearson(fit)
    model = fit.model.covariance
    residuals = _response(fit)

    def whitened(chunk: Chunk) -> Floats:
        return chunk.w_pattern.at(model.residual, model.block_parameters).whiten(residuals[chunk.rows, None])

    try:
        return rows_in_memory(fit).chunks.per_row(whitened)[:, 0]
    except NotPositiveDefinite:
        raise InputError("The fitted R is singular, so it cannot normalize. Use kind='pearson'.") from None


# Each takes a fit whose rows are in memory, and gives a value for each used row.
RESIDUALS: Mapping[str, Callable[[FittedModel], Floats]] = {
    "response": _response,
    "marginal": _marginal,
    "pearson": _pearson,
    "normalized": _normalized,
}
