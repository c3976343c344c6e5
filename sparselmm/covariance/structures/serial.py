"""Structures along one axis of time, whose correlation depends on the gap between two rows."""

from sparselmm.arrays import Floats
from sparselmm.covariance.decay import Decay
from sparselmm.covariance.kinds import Variance
from sparselmm.covariance.points import Points
from sparselmm.covariance.registry import register
from sparselmm.covariance.structure import CovarianceStructure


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
