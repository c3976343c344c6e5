"""Special functions without cancellation near the limits of the families, and the chain rule."""

from math import comb
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy import special

from sparselmm.arrays import Floats

_STIRLING = np.array([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188])  # of z, z³, …
# Below these arguments the direct formulas cancel, and the series are used.
_STIRLING_SERIES_BELOW = 1 / 15
_LOG_SERIES_BELOW = 1e-3
_RISING_SERIES_BELOW = 0.02
_RISING_TERMS = 9


def stirling_remainder(z: Floats) -> tuple[Floats, Floats]:
    """log Γ(x) − (x − ½) log x + x − ½ log 2π at x = 1 / z, and its derivative along z."""
    small = z < _STIRLING_SERIES_BELOW
    x = 1 / np.maximum(z, _STIRLING_SERIES_BELOW)
    value = special.gammaln(x) - (x - 0.5) * np.log(x) + x - np.log(2 * np.pi) / 2
    derivative = x**2 * (np.log(x) - special.digamma(x)) - x / 2
    series = z * polyval(z**2, _STIRLING)
    series_derivative = polyval(z**2, _STIRLING * np.arange(1, 10, 2))
    return np.where(small, series, value), np.where(small, series_derivative, derivative)


def log_remainder(ratio: Floats) -> Floats:
    """(x − log(1 + x)) / x² at x = ratio − 1."""
    x = ratio - 1
    small = np.abs(x) < _LOG_SERIES_BELOW
    series = 1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5 - x / 6)))
    return np.where(small, series, (x - np.log(ratio)) / np.where(small, 1, x) ** 2)


def rising_sums(count: Floats, z: Floats, order: int) -> list[Floats]:
    """Over i = 0, …, count − 1: Σ log(1 + iz), and then Tₖ = Σ i / (1 + iz)ᵏ for k = 1, …, `order`.

    The first is log Γ(count + 1/z) − log Γ(1/z) + count log z, which cancels as z nears zero. There it is a series.
    """
    count, z = np.broadcast_arrays(np.atleast_1d(count), z)
    sums = np.zeros((order + 1, *z.shape))
    several = count > 1  # the others' sums are zero
    small = count * z < _RISING_SERIES_BELOW
    for rows, method in ((several & small, _rising_series), (several & ~small, _rising_by_gamma)):
        if rows.any():
            sums[:, rows] = method(count[rows], z[rows], order)
    return list(sums)


def _rising_by_gamma(count: Floats, z: Floats, order: int) -> list[Floats]:
    x = 1 / z
    first, end = x + 1, x + count  # the term of i = 0 is zero
    sums = [special.gammaln(end) - special.gammaln(first) + (count - 1) * np.log(z)]
    earlier = count - 1
    for k in range(1, order + 1):
        tail = (
            special.digamma(end) - special.digamma(first) if k == 1 else special.zeta(k, first) - special.zeta(k, end)
        )
        powers = x**k * tail  # Σ 1 / (1 + iz)ᵏ
        sums.append((earlier - powers) * x)
        earlier = powers
    return sums


def _rising_series(count: Floats, z: Floats, order: int) -> list[Floats]:
    terms = np.array([polyval(count, coefficients) * (-z) ** j for j, coefficients in enumerate(_POWER_SUMS)])
    powers = np.arange(_RISING_TERMS)  # the jth term is Σ i (−iz)ʲ
    return [z * (1 / (powers + 1) @ terms), *(special.comb(powers + k, k) @ terms for k in range(order))]


def _power_sum(power: int) -> Floats:
    """Faulhaber's polynomial in n for the sum of i to this power, over i = 0, …, n − 1."""
    bernoulli = special.bernoulli(power)
    return np.array([0, *(comb(power + 1, j) * bernoulli[j] for j in range(power, -1, -1))]) / (power + 1)


_POWER_SUMS = [_power_sum(power) for power in range(1, _RISING_TERMS + 1)]


def chain(outer: tuple[Any, Any, Any], inner: tuple[Any, Any, Any]) -> tuple[Floats, Floats, Floats]:
    """The first three derivatives of g(f(η)), from g's and f's, by Faà di Bruno's formula."""
    g1, g2, g3 = outer
    f1, f2, f3 = inner
    squared = f1 * f1
    return g1 * f1, g2 * squared + g1 * f2, (g3 * squared + 3 * g2 * f2) * f1 + g1 * f3


def chain_of_change(change: tuple[Any, Any, Any], inner: tuple[Any, Any, Any]) -> tuple[Floats, Floats, Floats]:
    """The changes of g(f(η)) and of its first two derivatives, from the changes of g and of its first two."""
    g0, g1, g2 = change
    f1, f2, _ = inner
    return g0, g1 * f1, g2 * f1 * f1 + g1 * f2
