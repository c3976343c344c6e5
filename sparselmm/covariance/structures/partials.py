"""Partial autocorrelations: any numbers from −1 to 1 describe a stationary series, and every such series has them.

That parametrisation is Barndorff-Nielsen and Schou's (1973), and the maps are the Durbin-Levinson recursion. Those
from the partials are smooth, take complex numbers and work along the last axis, so `complex_step` differentiates them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparselmm.arrays import Floats

_STEP, _INVERSE_STEP = 1e-40, 1e40  # so small a step that its square is lost in rounding


def complex_step(function: Callable[[Any], Any], at: Floats) -> Floats:
    """The derivative along each element of `at`, as rows. Nothing is subtracted, so it is exact to rounding.

    The method is Squire and Trapp's (1998).
    """
    return function(at + 1j * _STEP * np.eye(len(at))).imag * _INVERSE_STEP


def _extended(coefficients: Any, partial: Any) -> Any:
    """Levinson's step, from one order of autoregression to the next."""
    return np.concatenate([coefficients - partial * coefficients[..., ::-1], partial], axis=-1)


def to_coefficients(partials: Any) -> Any:
    """The coefficients of the autoregression with these partial autocorrelations."""
    coefficients = partials[..., :0]
    for order in range(partials.shape[-1]):
        coefficients = _extended(coefficients, partials[..., order, None])
    return coefficients


def from_coefficients(coefficients: Floats) -> Floats:
    """The inverse of `to_coefficients`. Unless the series is stationary, some are not between −1 and 1."""
    partials = np.array(coefficients, float)
    with np.errstate(all="ignore"):
        for order in range(len(partials) - 1, 0, -1):
            earlier, last = partials[:order], partials[order]
            partials[:order] = (earlier + last * earlier[::-1]) / (1 - last**2)
    return partials


def to_correlations(partials: Any) -> Any:
    """The autocorrelations at lags 1, 2 and so on, for these partial autocorrelations."""
    correlations = np.empty_like(partials)
    coefficients = partials[..., :0]
    unexplained = 1.0  # the share of the variance that the autoregression so far leaves
    for order in range(partials.shape[-1]):
        partial = partials[..., order]
        explained = np.sum(coefficients[..., ::-1] * correlations[..., :order], axis=-1)
        correlations[..., order] = explained + partial * unexplained
        coefficients = _extended(coefficients, partial[..., None])
        unexplained = unexplained * (1 - partial**2)
    return correlations


def from_correlations(correlations: Floats) -> Floats:
    """The inverse of `to_correlations`, or the nearest that is valid lag by lag. A NaN has a partial of zero."""
    partials = np.zeros(len(correlations))
    for order, correlation in enumerate(correlations):
        explained = to_correlations(partials[: order + 1])[-1]
        unexplained = np.prod(1 - partials**2)
        if unexplained > 0 and np.isfinite(correlation):
            partials[order] = np.clip((correlation - explained) / unexplained, -1, 1)
    return partials
