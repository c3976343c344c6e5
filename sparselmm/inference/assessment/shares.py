"""The variance of a typical row, divided among the fixed effects, each group and the residual."""

from typing import Any, NamedTuple

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.binding import variances
from sparselmm.inference.solutions.solution import Solution
from sparselmm.likelihood.part import Part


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


def variance_shares(solution: Solution[Any]) -> Shares:
    """The sample variance of Xβ, each group's mean of zᵀGz, and the mean of R's diagonal: all that needs the rows."""
    model, beta, source = solution.model, solution.coefficients, solution.point.likelihood.source
    family = solution.family
    (origin,) = source.head().map(lambda part: part.observations.x[0] @ beta)  # so that the squares do not cancel

    def sums(part: Part) -> tuple[Any, ...]:
        rows = part.observations
        fixed, columns = rows.x @ beta - origin, [grouping.columns for grouping in rows.groupings]
        groups = [np.vdot(own, effects.matrix @ own) for own, effects in zip(columns, model.effects, strict=True)]
        last = variances(model.residual, rows.sites, np.arange(len(rows))) if family is None else rows.y
        return fixed.sum(), fixed @ fixed, np.array(groups), last.sum()

    first, second, groups, mean = (total / source.rows for total in source.sum(sums))
    residual = mean if family is None else family.latent_variance(mean)
    return Shares(float((second - first**2) * source.rows / (source.rows - 1)), groups, float(residual))
