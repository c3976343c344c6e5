"""Spatial power as a user would write it: the formula alone, with no faster overrides."""

from sparselmm import CovarianceStructure, register
from sparselmm.covariance import Interval, Variance


@register("user_power")
class UserPower(CovarianceStructure):
    """cov(s, t) = variance * rho ** |s - t|"""

    variance = Variance()
    rho = Interval(0, 1)

    def covariance(self, points):
        return self.variance * self.rho**points.distance
