"""The variance of a typical row, divided among the fixed effects, each group and the residual."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from sparselmm.arrays import Floats
from sparselmm.covariance.binding import variances
from sparselmm.engine.chunks import Chunk
from sparselmm.errors import InputError
from sparselmm.families.family import GeneralisedFamily
from sparselmm.labels import labelled
from sparselmm.model.fitted import FittedModel, beta_of, covariance_used, rows_of


class Shares(NamedTuple):
    fixed: float
    groups: Floats
    residual: float

    @property
    def intraclass(self) -> Floats:
        return self.groups / (self.groups.sum() + self.residual)

    @property
    def r_squared(self) -> tuple[float, float]:
        """Marginal and conditional."""
        explained = self.fixed + self.groups.sum()
        return self.fixed / (explained + self.residual), explained / (explained + self.residual)


def icc(fit: FittedModel) -> xr.DataArray:
    if not (groups := fit.model.metadata.groups):
        raise InputError("icc() needs a random term such as (1 | id). R's correlations are in residual_structure.")
    found = labelled(shares_of(fit).intraclass, "icc", {"group": [group.name for group in groups]})
    return found.assign_attrs(covariance_used(fit))


def r_squared(fit: FittedModel) -> xr.Dataset:
    marginal, conditional = shares_of(fit).r_squared
    return xr.Dataset({"marginal": marginal, "conditional": conditional}, attrs=covariance_used(fit))


def shares_of(fit: FittedModel) -> Shares:
    return fit.estimates.once("shares", lambda: _variance_shares(fit))


def _variance_shares(fit: FittedModel) -> Shares:
    """The sample variance of Xβ, each group's mean of zᵀGz, and the mean of R's diagonal: all that needs the rows."""
    model, beta, chunks = fit.model.covariance, beta_of(fit), rows_of(fit).chunks
    family = fit.model.family if isinstance(fit.model.family, GeneralisedFamily) else None
    (origin,) = chunks.head().map(lambda chunk: chunk.observations.x[0] @ beta)  # so that the squares do not cancel

    def sums(chunk: Chunk) -> tuple[Any, ...]:
        rows = chunk.observations
        fixed, columns = rows.x @ beta - origin, [grouping.columns for grouping in rows.groupings]
        groups = [np.vdot(own, effects.matrix @ own) for own, effects in zip(columns, model.effects, strict=True)]
        last = variances(model.residual, rows.coordinate_sets, np.arange(len(rows))) if family is None else rows.y
        return fixed.sum(), fixed @ fixed, np.array(groups), last.sum()

    first, second, groups, mean = (total / chunks.rows for total in chunks.sum(sums))
    residual = mean if family is None else family.latent_variance(mean)
    return Shares(float((second - first**2) * chunks.rows / (chunks.rows - 1)), groups, float(residual))
