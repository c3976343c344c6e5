"""Structures over visits in order, with a free correlation for each lag or for each step."""

from typing import Any

import numpy as np

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.kinds import Correlation, Variance
from sparselmm.covariance.lags import LagCorrelations
from sparselmm.covariance.points import Points
from sparselmm.covariance.registry import register
from sparselmm.covariance.structure import CovarianceStructure, Entries


@register("toeplitz")
class Toeplitz(CovarianceStructure):
    """cov(i, j) = variance * rho[lag]"""

    variance = Variance()
    rho = LagCorrelations()

    def _steps(self, points: Points) -> Ints:
        """Each lag in steps of the fitted ones; -1 for a lag that is not among them, of which nothing is known."""
        steps, rest = np.divmod(points.lag, getattr(self.rho, "step", 1))
        return np.where((rest == 0) & (steps <= np.size(self.rho)), steps, -1)

    def covariance(self, points: Points) -> Floats:
        return self.variance * np.r_[1, self.rho, np.nan][self._steps(points)]

    def derivatives(self, points: Points) -> dict[str, Any]:
        steps = self._steps(points)
        return {"variance": np.r_[1, self.rho, np.nan][steps], "rho": Entries(steps - 1, self.variance)}


@register("antedependence")
class Antedependence(CovarianceStructure):
    """cov(i, j) = variance * the product of rho over the steps from i's visit to j's"""

    variance = Variance()
    rho = Correlation(per="step")
    bandwidth = 1

    def _products(self) -> Floats:
        """From each visit to each later one. No product is ever divided, so a rho may be zero."""
        rho: Floats = np.r_[1.0, self.rho]
        return np.cumprod(np.where(np.tri(len(rho), dtype=bool), 1.0, rho), axis=1, dtype=float)

    def _ends(self, points: Points) -> tuple[Ints, Ints]:
        _ = points.lag  # reading the lags asks for the visits in order
        rows, columns = points.level[:, :, None], points.level[:, None, :]
        return np.minimum(rows, columns), np.maximum(rows, columns)

    def covariance(self, points: Points) -> Floats:
        return self.variance * self._products()[self._ends(points)]

    def derivatives(self, points: Points) -> dict[str, Any]:
        (first, last), products, along = self._ends(points), self._products(), []
        for count in range(np.max(last - first)):
            step = np.where(first + count < last, first + count, -1)
            along.append(Entries(step, self.variance * products[first, step] * products[step + 1, last]))
        return {"variance": products[first, last], "rho": along}
