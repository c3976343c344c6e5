"""The factor-analytic structure: a few common factors, and a specific variance for each level."""

from typing import Any

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.amplitudes import Loadings
from sparselmm.covariance.held import PartlyHeld
from sparselmm.covariance.kinds import Variance
from sparselmm.covariance.points import Context, Points
from sparselmm.covariance.structure import CovarianceStructure, Entries, Setting, register
from sparselmm.errors import InputError


class SpecificVariances(Variance):
    """A variance for each level, all of which are held at zero where the structure's `specific` is False."""

    def __init__(self) -> None:
        super().__init__(per="level")

    def adapted(self, context: Context, structure: Any, variance: float | None) -> Any:
        adapted = super().adapted(context, structure, variance)
        return adapted if structure.specific else PartlyHeld(adapted, dict.fromkeys(range(adapted.size), 0.0))


@register("factor_analytic")
class FactorAnalytic(CovarianceStructure):
    """cov(i, j) = loadings[visit of i] · loadings[visit of j], plus variance[visit of i] if the visits are the same"""

    rank = Setting(1)
    specific = Setting(True)
    loadings = Loadings("rank")
    variance = SpecificVariances()

    def __init__(self, /, **values: Any) -> None:
        super().__init__(**values)
        if not isinstance(self.rank, int | np.integer) or isinstance(self.rank, bool) or self.rank < 1:
            raise InputError(f"factor_analytic's rank must be a whole number from 1 up, not {self.rank!r}.")
        if not isinstance(self.specific, bool | np.bool_):
            raise InputError(f"factor_analytic's specific must be True or False, not {self.specific!r}.")
        if not self.specific and "variance" in values:
            raise InputError("With specific=False, factor_analytic has no variance to hold. Leave out one of the two.")

    def covariance(self, points: Points) -> Floats:
        loadings, level = np.asarray(self.loadings), points.level
        same_visit = level[:, :, None] == level[:, None, :]
        return loadings[level] @ loadings[level].mT + np.asarray(self.variance)[level][:, :, None] * same_visit

    def derivatives(self, points: Points) -> dict[str, Any]:
        rows, columns = points.level[:, :, None], points.level[:, None, :]
        along_loadings = [
            Entries(own * self.rank + factor, self.loadings[other, factor])
            for factor in range(self.rank)
            for own, other in ((rows, columns), (columns, rows))
        ]
        return {"loadings": along_loadings, "variance": Entries(rows, 1.0 * (rows == columns))}
