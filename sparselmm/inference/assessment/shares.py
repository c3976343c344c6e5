"""The variance of a typical row, divided among the fixed effects, each group and the residual."""

from typing import Any, NamedTuple

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.binding import variances
from sparselmm.inference.solutions.gaussian import GaussianSolution
from sparselmm.inference.solutions.generalised import GeneralisedSolution
from sparselmm.likelihood.part import Part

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
    model, beta, source = solution.model, solution.coefficients, solution.point.likelihood.source
    gaussian = isinstance(solution, GaussianSolution)
    (origin,) = source.head().map(lambda part: part.observations.x[0] @ beta)  # so that the squares do not cancel

    def sums(part: Part) -> tuple[Any, ...]:
        rows = part.observations
        fixed, columns = rows.x @ beta - origin, [grouping.columns for grouping in rows.groupings]
        groups = [np.vdot(own, effects.matrix @ own) for own, effects in zip(columns, model.effects, strict=True)]
        last = variances(model.residual, rows.sites, np.arange(len(rows))) if gaussian else rows.y
        return fixed.sum(), fixed @ fixed, np.array(groups), last.sum()

    first, second, groups, mean = (total / source.rows for total in source.sum(sums))
    if isinstance(solution, GaussianSolution):
        residual = mean
    elif solution.family.outcome == "successes":
        residual = _LATENT_VARIANCES[solution.family.link.name]
    else:  # the log-scale variance of a lognormal with the mean count, and the family's variance there
        residual = np.log1p(solution.family.variance(np.ones(1), np.array([mean])) / mean**2)[0]
    return Shares(float((second - first**2) * source.rows / (source.rows - 1)), groups, float(residual))
