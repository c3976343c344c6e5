"""Partial autocorrelations: any numbers from −1 to 1 describe a stationary series, and every such series has them.

The maps here are smooth, take complex numbers and work along the last axis, so that `slopes` can differentiate them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparselmm.arrays import Floats


def slopes(function: Callable[[Any], Any], at: Floats) -> Floats:
    """The derivative along each element of `at`, by a complex step: nothing is subtracted, so it is exact."""
    return function(at + 1e-40j * np.eye(len(at))).imag * 1e40


def _extended(coefficients: Any, partial: Any) -> Any:
    """Levinson's step, from one order of autoregression to the next."""
    return np.concatenate([coefficients - partial * coefficients[..., ::-1], partial], axis=-1)


def to_coefficients(partials: Any) -> Any:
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
    correlations, coefficients, unexplained = np.empty_like(partials), partials[..., :0], 1.0
    for order in range(partials.shape[-1]):
        partial = partials[..., order]
        explained = np.sum(coefficients[..., ::-1] * correlations[..., :order], axis=-1)
        correlations[..., order] = explained + partial * unexplained
        coefficients, unexplained = _extended(coefficients, partial[..., None]), unexplained * (1 - partial**2)
    return correlations


def from_correlations(correlations: Floats) -> Floats:
    """The inverse of `to_correlations`, or the nearest that is valid lag by lag. A NaN has a partial of zero."""
    partials = np.zeros(len(correlations))
    for order, correlation in enumerate(correlations):
        explained, unexplained = to_correlations(partials[: order + 1])[-1], np.prod(1 - partials**2)
        if unexplained > 0 and np.isfinite(correlation):
            partials[order] = np.clip((correlation - explained) / unexplained, -1, 1)
    return partials
