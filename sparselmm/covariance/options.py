"""The factors by which options multiply a structure. They are structures themselves."""

from typing import Any

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.context import Context
from sparselmm.covariance.kinds import NEAR, Interval, Real, Variance
from sparselmm.covariance.points import Points
from sparselmm.covariance.structure import CovarianceStructure, Entries


def _outer(scales: Floats) -> Floats:
    return scales[:, :, None] * scales[:, None, :]


class KnownScale(CovarianceStructure):
    """cov(i, j) = sᵢ sⱼ, for the coordinate s: weights, and the membership of a stratum."""

    def covariance(self, points: Points) -> Floats:
        return _outer(points.coordinates[..., 0])


class _Coefficients(Real):
    """One coefficient for each coordinate, which the context's levels name."""

    def __init__(self) -> None:
        super().__init__(per="level")

    def _adapt(self, context: Context, structure: Any, variance: float | None) -> None:
        super()._adapt(context, structure, variance)
        self._scale = 0.5 / context.site.coordinates.std(axis=0)


class Dispersion(CovarianceStructure):
    """cov(i, j) = sᵢ sⱼ, with log s linear in the coordinates."""

    dispersion = _Coefficients()

    def covariance(self, points: Points) -> Floats:
        return _outer(np.exp(points.coordinates @ self.dispersion))

    def derivatives(self, points: Points) -> dict[str, Floats]:
        columns = np.moveaxis(points.coordinates, -1, 0)
        return {"dispersion": (columns[..., :, None] + columns[..., None, :]) * self.covariance(points)}


class Nugget(CovarianceStructure):
    """cov(i, j) = 1 − nugget between different rows, and 1 on the diagonal."""

    nugget = Interval(0, 1, 0.2, 0.7)

    def covariance(self, points: Points) -> Floats:
        return 1 - self.nugget * (1 - points.identity)

    def derivatives(self, points: Points) -> dict[str, Floats]:
        return {"nugget": points.identity - 1}


class _Deviations(Variance):
    """Variances whose natural form is their square root, along which sᵢ sⱼ has a finite slope even at zero."""

    def __init__(self) -> None:
        super().__init__(per="level")

    def _adapt(self, context: Context, structure: Any, variance: float | None) -> None:
        super()._adapt(context, structure, variance)
        self._scale = np.sqrt(self._scale)

    def rescale(self, factor: float) -> None:
        super().rescale(np.sqrt(factor))

    def value(self, natural: Floats) -> Floats:
        return super().value(natural) ** 2

    def free(self, value: Any) -> Floats:
        return super().free(np.sqrt(value))

    def snapped(self, free: Floats) -> Floats:
        return np.where(free**2 < NEAR, 0, free)


class LevelScale(CovarianceStructure):
    """cov(i, j) = sᵢ sⱼ, with one standard deviation s for each level."""

    variance = _Deviations()

    def covariance(self, points: Points) -> Floats:
        return _outer(np.sqrt(self.variance)[points.level])

    def derivatives(self, points: Points) -> dict[str, Any]:
        level, scales = points.level, np.sqrt(self.variance)[points.level]
        rows, columns = np.s_[:, :, None], np.s_[:, None, :]
        return {"variance": [Entries(level[rows], scales[columns]), Entries(level[columns], scales[rows])]}
