"""Structures whose correlation falls with the distance between two rows, in one or more dimensions."""

from abc import abstractmethod
from functools import lru_cache

import numpy as np
from scipy import special

from sparselmm.arrays import Floats
from sparselmm.covariance.kinds import Interval, Length, Variance
from sparselmm.covariance.points import Points
from sparselmm.covariance.structure import CovarianceStructure, register
from sparselmm.errors import InputError

_UNDERFLOW = 1e4  # beyond this argument, Matérn's correlation is zero in floating point
# Its table. The function has no singularity within π/2 of the real log u, so each degree gains a factor of 25.
_LEAST_TABLED = 1e-8
_PIECE = 0.25  # of log u
_DEGREE = 9


class Isotropic(CovarianceStructure):
    """cov(s, t) = variance * f(x), with x = |s - t| / range"""

    variance = Variance()
    range = Length()

    @abstractmethod
    def _correlation(self, x: Floats) -> Floats:
        """f(x)"""

    @abstractmethod
    def _stretch(self, x: Floats, correlation: Floats) -> Floats:
        """−x f′(x), given f(x): the derivative along the logarithm of the range."""

    def covariance(self, points: Points) -> Floats:
        return self.variance * self._correlation(points.distance * (1 / self.range))

    def derivatives(self, points: Points) -> dict[str, Floats]:
        x = points.distance * (1 / self.range)
        correlation = self._correlation(x)
        return {"variance": correlation, "range": self.variance / self.range * self._stretch(x, correlation)}


@register("exponential")
class Exponential(Isotropic):
    """cov(s, t) = variance * exp(-|s - t| / range)"""

    bandwidth = 1

    def _correlation(self, x: Floats) -> Floats:
        return np.exp(-x)

    def _stretch(self, x: Floats, correlation: Floats) -> Floats:
        return x * correlation


@register("gaussian")
class Gaussian(Isotropic):
    """cov(s, t) = variance * exp(-(|s - t| / range) ** 2)"""

    def _correlation(self, x: Floats) -> Floats:
        return np.exp(-(x**2))

    def _stretch(self, x: Floats, correlation: Floats) -> Floats:
        return 2 * x**2 * correlation


@register("rational_quadratic")
class RationalQuadratic(Isotropic):
    """cov(s, t) = variance / (1 + (|s - t| / range) ** 2)"""

    def _correlation(self, x: Floats) -> Floats:
        return 1 / (1 + x**2)

    def _stretch(self, x: Floats, correlation: Floats) -> Floats:
        return 2 * (x * correlation) ** 2


class Cutoff(Length):
    """A distance beyond which rows are uncorrelated. The likelihood can peak between any two distances in the data."""

    def _lengths(self) -> list[float]:
        shortest, longest = 1.5 * self.gaps.typical, 2 * self.gaps.span
        count = int(np.clip(4 * np.log(longest / shortest), 2, 12))  # four to each factor of e, within limits
        return list(np.geomspace(shortest, longest, count))

    def scan(self) -> list[Floats]:
        ends = np.log(np.array([self.gaps.short, 3 * self.gaps.span]) / self.unit)
        return self.all_at(*np.linspace(ends[0], ends[1], 60))


@register("spherical")
class Spherical(Isotropic):
    """cov(s, t) = variance * (1 - 1.5 x + 0.5 x ** 3), with x = min(|s - t| / range, 1)"""

    range = Cutoff()

    def covariance(self, points: Points) -> Floats:
        dimensions = points.coordinates.shape[-1]
        if dimensions > 3:
            raise InputError(
                f"spherical is a covariance in up to 3 dimensions, not {dimensions}. "
                "Use exponential, gaussian, matern or rational_quadratic, which hold in any number."
            )
        return super().covariance(points)

    def _correlation(self, x: Floats) -> Floats:
        x = np.minimum(x, 1)
        return (1 - x) ** 2 * (1 + x / 2)

    def _stretch(self, x: Floats, correlation: Floats) -> Floats:
        x = np.minimum(x, 1)
        return 1.5 * x * (1 - x**2)


@register("matern")
class Matern(Isotropic):
    """cov(s, t) = variance * 2 ** (1 - ν) / Γ(ν) * u ** ν * K_ν(u), with u = √(2ν) |s - t| / range, ν = smoothness"""

    smoothness = Interval(0.05, 20, 1.0)

    def _correlation(self, x: Floats) -> Floats:
        return self._bessel(x, shift=0, at_zero=1)

    def _stretch(self, x: Floats, correlation: Floats) -> Floats:
        return self._bessel(x, shift=1, at_zero=0)

    def _bessel(self, x: Floats, shift: int, at_zero: float) -> Floats:
        """2 ** (1 - ν) / Γ(ν) * u ** (ν + shift) * K_(ν - shift)(u)"""
        nu = float(self.smoothness)
        rows, columns = np.triu_indices(x.shape[-1], 1)
        u = np.minimum(np.sqrt(2 * nu) * x[..., rows, columns], _UNDERFLOW)
        values = np.exp(_tabled_log_bessel(np.maximum(u, _LEAST_TABLED), nu, shift) - u)
        tiny = u < _LEAST_TABLED
        if tiny.any():
            with np.errstate(all="ignore"):
                exact = np.exp(_scaled_log_bessel(u[tiny], nu, shift) - u[tiny])
            # K overflows only where u is so small that the limit at zero is exact.
            values[tiny] = np.where(np.isfinite(exact), exact, at_zero)
        matrices = np.full(x.shape, float(at_zero))
        matrices[..., rows, columns] = matrices[..., columns, rows] = values
        return matrices


def _scaled_log_bessel(u: Floats, nu: float, shift: int) -> Floats:
    """The logarithm of `Matern._bessel`, plus u."""
    constant = (1 - nu) * np.log(2) - special.gammaln(nu)
    return constant + (nu + shift) * np.log(u) + np.log(special.kve(nu - shift, u))


def _tabled_log_bessel(u: Floats, nu: float, shift: int) -> Floats:
    """The same from a polynomial on each piece of log u, which is exact to rounding and many times as fast."""
    position = np.log(u / _LEAST_TABLED) / _PIECE
    piece = position.astype(np.intp)
    within = 2 * (position - piece) - 1
    total = np.zeros(u.shape)
    for coefficients in _bessel_table(nu, shift):  # Horner's rule
        total *= within
        total += coefficients.take(piece, mode="clip")
    return total


@lru_cache(8)
def _bessel_table(nu: float, shift: int) -> Floats:
    """Its coefficients, as (powers, pieces) from the highest power down, for a variable that runs from −1 to 1."""
    nodes = np.polynomial.chebyshev.chebpts1(_DEGREE + 1)
    starts = np.arange(np.log(_LEAST_TABLED), np.log(_UNDERFLOW), _PIECE)
    values = _scaled_log_bessel(np.exp(starts + _PIECE * (nodes[:, None] + 1) / 2), nu, shift)
    return np.linalg.solve(np.vander(nodes), values)
