"""What is left of two functions after their leading terms, without the cancellation of taking those away."""

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy import special

from sparselmm.arrays import Floats

_STIRLING = np.array([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188])  # of z, z³, …
# Below these arguments the direct formulas cancel, and the series are used.
_STIRLING_SERIES_BELOW = 1 / 15
_LOG_SERIES_BELOW = 1e-3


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
