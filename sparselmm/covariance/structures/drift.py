"""Processes that start from zero at each subject's origin of time, and spread from there."""

import numpy as np
from scipy.special import gammainc

from sparselmm.arrays import Floats
from sparselmm.covariance.kinds import Length, Variance
from sparselmm.covariance.points import Points
from sparselmm.covariance.structure import CovarianceStructure, register
from sparselmm.errors import InputError


def _earlier(points: Points) -> Floats:
    """min(s, t)"""
    if points.coordinates.shape[-1] != 1:
        raise InputError("brownian and integrated_ou lie on one column of times. For places, use exponential.")
    return np.minimum(points.coordinates, points.coordinates.mT)


@register("brownian")
class Brownian(CovarianceStructure):
    """cov(s, t) = variance * min(s, t)"""

    variance = Variance()
    stationary = False
    bandwidth = 1

    def covariance(self, points: Points) -> Floats:
        return self.variance * _earlier(points)

    def derivatives(self, points: Points) -> dict[str, Floats]:
        return {"variance": _earlier(points)}


@register("integrated_ou")
class IntegratedOU(CovarianceStructure):
    """cov(s, t) = variance * r² * (2 min(s, t) / r + exp(-s / r) + exp(-t / r) - 1 - exp(-|s - t| / r)), r = range

    The integral of a slope whose own covariance is variance * exp(-|s - t| / range). As written, the formula is all
    rounding error at a long range; in incomplete gamma functions, no term cancels another.
    """

    variance = Variance()
    range = Length()
    stationary = False

    def _terms(self, points: Points) -> tuple[Floats, Floats, Floats, Floats]:
        """min(s, t) / r and |s − t| / r, and then 1 − exp(−x) of each."""
        shared, apart = _earlier(points) / self.range, points.distance / self.range
        return shared, apart, -np.expm1(-shared), -np.expm1(-apart)

    def _shape(self, points: Points) -> Floats:
        """The covariance at a variance of 1."""
        shared, _, risen, lost = self._terms(points)
        return self.range**2 * (2 * (shared * risen - gammainc(2, shared)) + risen * lost)

    def covariance(self, points: Points) -> Floats:
        return self.variance * self._shape(points)

    def derivatives(self, points: Points) -> dict[str, Floats]:
        shared, apart, risen, lost = self._terms(points)
        along_range = gammainc(2, shared) * (2 * shared + lost) - 4 * gammainc(3, shared) + gammainc(2, apart) * risen
        return {"variance": self._shape(points), "range": self.variance * self.range * along_range}
