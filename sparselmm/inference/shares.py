"""The variance of a typical row, divided among the fixed effects, each group and the residual."""

from typing import NamedTuple

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.binding import variances
from sparselmm.inference.gaussian import GaussianSolution
from sparselmm.inference.generalised import GeneralisedSolution

# A binary response is the sign of η plus an error: logistic, normal or Gumbel.
_LATENT_VARIANCES = {"logit": np.pi**2 / 3, "probit": 1.0, "cloglog": np.pi**2 / 6}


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


def variance_shares(solution: GaussianSolution | GeneralisedSolution) -> Shares:
    """The sample variance of Xβ, each group's mean of zᵀGz, and the mean of R's diagonal: all that needs the rows."""
    rows, model = solution.observations, solution.model
    groups = [
        np.vdot(grouping.columns, effects.matrix @ grouping.columns) / len(rows)
        for grouping, effects in zip(rows.groupings, model.effects, strict=True)
    ]
    if isinstance(solution, GaussianSolution):
        residual = variances(model.residual, rows.sites, np.arange(len(rows))).mean()
    elif solution.family.outcome == "successes":
        residual = _LATENT_VARIANCES[solution.family.link.name]
    else:  # the log-scale variance of a lognormal with the mean count, and the family's variance there
        mean = rows.y.mean(keepdims=True)
        residual = np.log1p(solution.family.variance(np.ones(1), mean) / mean**2)[0]
    return Shares(float(np.var(rows.x @ solution.coefficients, ddof=1)), np.array(groups), float(residual))
