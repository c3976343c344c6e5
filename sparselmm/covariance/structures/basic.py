"""The everyday structures: independent, diagonal, compound symmetric, unstructured and first-order autoregressive."""

from typing import Any

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.kinds import CovarianceMatrix, Decay, Interval, Variance
from sparselmm.covariance.points import Context, Points
from sparselmm.covariance.structure import CovarianceStructure, Entries, register


@register("independent")
class Independent(CovarianceStructure):
    """cov(i, j) = variance if i = j, else 0"""

    variance = Variance()
    bandwidth = 0

    def covariance(self, points: Points) -> Floats:
        return self.variance * points.identity

    def derivatives(self, points: Points) -> dict[str, Floats]:
        return {"variance": points.identity}


@register("diagonal")
class Diagonal(CovarianceStructure):
    """cov(i, j) = variance[visit of i] if i = j, else 0"""

    variance = Variance(per="level")
    bandwidth = 0

    def covariance(self, points: Points) -> Floats:
        return self.variance[points.level][:, :, None] * points.identity

    def derivatives(self, points: Points) -> dict[str, Entries]:
        return {"variance": Entries(points.level[:, :, None], points.identity)}


class CommonCorrelation(Interval):
    """A correlation that all rows of a block share: from −1 / (k − 1) to 1, for the largest block's k."""

    def __init__(self) -> None:
        super().__init__(-1, 1, 0.3)

    def _adapt(self, context: Context, structure: Any, variance: float | None) -> None:
        super()._adapt(context, structure, variance)
        self.lower = -1 / max(context.block_size - 1, 1)

    def scan(self) -> list[Floats]:
        return super().scan()[4:-4:2]  # every other point, without those closest to the limits


@register("compound_symmetry")
class CompoundSymmetry(CovarianceStructure):
    """cov(i, j) = variance if i = j, else variance * rho"""

    variance = Variance()
    rho = CommonCorrelation()

    def covariance(self, points: Points) -> Floats:
        return self.variance * np.where(points.identity, 1, self.rho)

    def derivatives(self, points: Points) -> dict[str, Floats]:
        return {"variance": np.where(points.identity, 1, self.rho), "rho": self.variance * (1 - points.identity)}


@register("unstructured")
class Unstructured(CovarianceStructure):
    """cov(i, j) = matrix[visit of i, visit of j]"""

    matrix = CovarianceMatrix()
    basis_free = True

    def covariance(self, points: Points) -> Floats:
        return self.matrix[points.level[:, :, None], points.level[:, None, :]]

    def derivatives(self, points: Points) -> dict[str, Entries]:
        return {"matrix": Entries(CovarianceMatrix.element(points.level[:, :, None], points.level[:, None, :]), 1.0)}


@register("spatial_power")
class SpatialPower(CovarianceStructure):
    """cov(s, t) = variance * rho ** |s - t|"""

    variance = Variance()
    rho = Decay()
    bandwidth = 1

    def _gap(self, points: Points) -> Floats:
        return points.distance

    def covariance(self, points: Points) -> Floats:
        return self.variance * self.rho ** self._gap(points)

    def derivatives(self, points: Points) -> dict[str, Floats]:
        correlation = self.rho ** self._gap(points)
        return {"variance": correlation, "rho": self.variance * correlation * self.rho.log_slope(self._gap(points))}


@register("ar1")
class AR1(SpatialPower):
    """cov(i, j) = variance * rho ** lag"""

    def _gap(self, points: Points) -> Floats:
        return points.lag.astype(float)
