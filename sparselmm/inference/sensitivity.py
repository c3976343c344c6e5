"""How well the covariance parameters are known, and how Φ = (XᵀV⁻¹X)⁻¹ moves with them."""

from dataclasses import dataclass

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.likelihood.gaussian import GaussianPoint
from sparselmm.likelihood.maximise import probes


@dataclass(frozen=True)
class Sensitivity:
    directions: Floats  # (natural parameters, directions): a square root of their covariance
    slopes: Floats  # (directions, p, p): the derivative of Φ along each


def observed_sensitivity(point: GaussianPoint, curvature: Floats) -> Sensitivity:
    """From central differences of the exact gradient.

    The differences are taken in the free form. There a parameter on its boundary has no effect to first order,
    so it counts as known, and the information of the rest is that of a maximum.
    """
    steps, size = probes(curvature), len(point.coefficients)
    changes, slopes = np.empty_like(steps), np.empty((len(steps), size, size))
    for place, step in enumerate(steps.T):
        (gradient_up, up), (gradient_down, down) = (_at(point, sign * step) for sign in (1, -1))
        changes[:, place], slopes[place] = (gradient_down - gradient_up) / 2, (up - down) / 2
    mixture = inverse_root(steps.T @ changes)
    return Sensitivity(point.jacobian @ steps @ mixture, np.tensordot(mixture.T, slopes, 1))


def _at(point: GaussianPoint, step: Floats) -> tuple[Floats, Floats]:
    moved = point.likelihood(point.free + step)
    return moved.gradient, moved.coefficient_covariance


def inverse_root(information: Floats) -> Floats:
    """A square root of the inverse of the information along `probes`. A flat direction gets a vast variance."""
    values, axes = np.linalg.eigh((information + information.T) / 2)
    return axes / np.sqrt(np.maximum(np.abs(values), 1e-14))
