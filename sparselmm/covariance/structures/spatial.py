"""Structures whose correlation falls with the distance between two rows, in one or more dimensions."""

from abc import abstractmethod
from functools import lru_cache

import numpy as np
from scipy import special

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.kinds import Interval, Length, Variance
from sparselmm.covariance.points import Points
from sparselmm.covariance.structure import CovarianceStructure, register
from sparselmm.errors import InputError

_UNDERFLOW = 1e3  # beyond this argument, Matérn's correlation is zero in floating point
# Its table. The function has no singularity within π/2 of the real log u, so each degree gains a factor of 25.
_LEAST_TABLED = 1e-7
_PIECE = 0.25  # of log u
_DEGREE = 9
_ORDER_STEP = 1e-5  # of ν, for a central difference: K has no simple derivative along its order
_TERMS_AT_ZERO = np.array([0, -np.inf, 0])

# The cutoffs from which a search starts, and those that it scans.
_CUTOFFS_PER_LOG = 4  # starts to each factor of e
_LEAST_CUTOFFS, _MOST_CUTOFFS = 2, 12
_SCANNED_CUTOFFS = 60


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
        count = int(np.clip(_CUTOFFS_PER_LOG * np.log(longest / shortest), _LEAST_CUTOFFS, _MOST_CUTOFFS))
        return list(np.geomspace(shortest, longest, count))

    def scan(self) -> list[Floats]:
        ends = np.log(np.array([self.gaps.short, 3 * self.gaps.span]) / self.unit)
        return self.all_at(*np.linspace(ends[0], ends[1], _SCANNED_CUTOFFS))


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
        return self._functions(x, 1)[0]

    def _stretch(self, x: Floats, correlation: Floats) -> Floats:
        return self._functions(x, 2)[1]

    def derivatives(self, points: Points) -> dict[str, Floats]:
        correlation, stretch, along_nu = self._functions(points.distance * (1 / self.range), 3)
        return {
            "variance": correlation,
            "range": self.variance / self.range * stretch,
            "smoothness": self.variance * (along_nu - stretch / (2 * self.smoothness)),  # since u moves with ν
        }

    def _functions(self, x: Floats, count: int) -> Floats:
        """So many of f(x), −x f′(x), and f's derivative along ν at a fixed u."""
        nu = float(self.smoothness)
        size = x.shape[-1]
        upper, places = _triangle(size)
        u = np.minimum(np.sqrt(2 * nu) * x.reshape(-1, size**2).take(upper, axis=1), _UNDERFLOW)
        terms = _tabled_terms(np.maximum(u, _LEAST_TABLED), nu, count)
        untabled = np.flatnonzero(u < _LEAST_TABLED)
        terms.reshape(count, -1)[:, untabled] = _terms_near_zero(u.take(untabled), nu, count)
        values = np.empty((count, len(u), 1 + len(upper)))  # the diagonal comes first
        values[0, :, 0] = 1
        values[1:, :, 0] = 0
        np.exp(terms[:2] - u, out=values[:2, :, 1:])
        values[2:, :, 1:] = terms[2:] * values[0, :, 1:]
        return values.take(places, axis=2).reshape(count, *x.shape)


@lru_cache(64)
def _triangle(size: int) -> tuple[Ints, Ints]:
    """The places of a matrix's upper triangle, and each entry's number in it, which is 0 on the diagonal."""
    rows, columns = np.triu_indices(size, 1)
    numbers = np.zeros((size, size), np.int32)
    numbers[rows, columns] = numbers[columns, rows] = 1 + np.arange(len(rows))
    return (rows * size + columns).astype(np.int32), numbers.ravel()


def _bessel_term(u: Floats, nu: float, term: int) -> Floats:
    """Term 0 is u + log f, term 1 is u + log(−x f′), and term 2 is the derivative of log f along ν."""
    if term == 2:
        step = _ORDER_STEP * nu
        return (_bessel_term(u, nu + step, 0) - _bessel_term(u, nu - step, 0)) / (2 * step)
    constant = (1 - nu) * np.log(2) - special.gammaln(nu)
    return constant + (nu + term) * np.log(u) + np.log(special.kve(nu - term, u))


def _terms_near_zero(u: Floats, nu: float, count: int) -> Floats:
    """So many terms below the table's range, where as a rule u is zero."""
    if not u.any():
        return _TERMS_AT_ZERO[:count, None]
    with np.errstate(all="ignore"):
        exact = np.array([_bessel_term(u, nu, term) for term in range(count)])
    # K overflows only where u is so small that the limits at zero are exact.
    return np.where(np.isfinite(exact).all(axis=0), exact, _TERMS_AT_ZERO[:count, None])


def _tabled_terms(u: Floats, nu: float, count: int) -> Floats:
    """So many terms from a polynomial on each piece of log u, which is exact to rounding and many times as fast."""
    position = np.log(u / _LEAST_TABLED) / _PIECE
    piece = position.astype(np.intp)
    within = 2 * (position - piece) - 1
    highest, *others = _bessel_table(nu, count)
    total = highest.take(piece, axis=1, mode="clip")
    for coefficients in others:  # Horner's rule
        total *= within
        total += coefficients.take(piece, axis=1, mode="clip")
    return total


@lru_cache(16)
def _bessel_table(nu: float, count: int) -> Floats:
    """Their coefficients, as (powers, count, pieces) from the highest power down, for a variable from −1 to 1."""
    nodes = np.polynomial.chebyshev.chebpts1(_DEGREE + 1)
    starts = np.arange(np.log(_LEAST_TABLED), np.log(_UNDERFLOW), _PIECE)
    values = _bessel_term(np.exp(starts + _PIECE * (nodes[:, None] + 1) / 2), nu, count - 1)
    last = np.linalg.solve(np.vander(nodes), values)[:, None]
    return last if count == 1 else np.hstack([_bessel_table(nu, count - 1), last])
