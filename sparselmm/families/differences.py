"""A family's derivatives by finite differences of its log density. Each function takes the `Family` first."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.errors import InputError
from sparselmm.families.links import Derivatives

# Steps along η, as shares of the family's unit.
_FIRST_STEP = 1e-5  # of a two-point difference
_STENCIL_STEP = 2.0**-5  # of the seven-point stencil, before it is shortened
_SHORTENING = 4
_MOST_SHORTENINGS = 6
_AGREEMENT = 1e-6  # relative: of the second derivatives from five points and from seven

# The weights on f(η + kh) ∓ f(η − kh), for k = 1, 2, 3.
_FIRST = np.array([45, -9, 1]) / 60
_SECOND = np.array([270, -27, 2]) / 180
_SECOND_FROM_FIVE = np.array([16, -1, 0]) / 12
_THIRD = np.array([-13, 8, -1]) / 8


def along_eta(family: Any, y: Floats, eta: Floats) -> Derivatives:
    """The first three derivatives."""
    return _with_suitable_step(family, y, eta)[0]


def first_derivatives(family: Any, y: Floats, eta: Floats) -> tuple[Floats, dict[str, Floats]]:
    """Along η, and along each estimated parameter."""
    below, above = eta - _FIRST_STEP * family.unit, eta + _FIRST_STEP * family.unit
    first = (family.log_density(y, above) - family.log_density(y, below)) / (above - below)
    return first, dict(_differenced(family, lambda moved: moved.log_density(y, eta)))


def along_parameters(family: Any, y: Floats, eta: Floats) -> dict[str, Derivatives]:
    """Along each estimated parameter, the derivatives of the log density and of its first two along η."""
    if not family.estimated:
        return {}
    _, step = _with_suitable_step(family, y, eta)  # one step for both sides, so that its error cancels

    def expansion(moved: Any) -> Floats:
        (first, second, _), _ = _stencil(moved, y, eta, step)
        return np.array([moved.log_density(y, eta), first, second])

    return {name: tuple(derivatives) for name, derivatives in _differenced(family, expansion)}


def _differenced(family: Any, function: Callable[[Any], Floats]) -> Iterator[tuple[str, Any]]:
    """A function of the family, along each estimated parameter's constrained form."""
    for name, kind in family.estimated.items():
        # A family's parameter is reported as it is or as its reciprocal, so `reported` is its own inverse.
        below, above = kind.neighbours(kind.reported(np.asarray(getattr(family, name))))
        lower, upper = (function(family.replace(**{name: kind.reported(end)})) for end in (below, above))
        yield name, (upper - lower) / (above - below)


def _with_suitable_step(family: Any, y: Floats, eta: Floats) -> tuple[Derivatives, float]:
    """Rounding asks for a long step. It is shortened only while the density is too narrow for it."""
    step = _STENCIL_STEP * 2.0 ** np.floor(np.log2(family.unit))  # a power of two, so that η + step is exact
    derivatives, disagreement = _stencil(family, y, eta, step)
    for _ in range(_MOST_SHORTENINGS):
        if disagreement <= _AGREEMENT:
            break
        shorter, remaining = _stencil(family, y, eta, step / _SHORTENING)
        if remaining >= disagreement < np.sqrt(_AGREEMENT):  # rounding has taken over
            break
        derivatives, disagreement = shorter, remaining
        step /= _SHORTENING
    return derivatives, step


def _stencil(family: Any, y: Floats, eta: Floats, step: float) -> tuple[Derivatives, float]:
    """Three derivatives from seven points, and the share by which five points would change the second."""
    centre = family.log_density(y, eta)
    if np.shape(centre) != eta.shape:
        raise InputError(f"{type(family).__name__}.log_density must give a value for each element of eta, not a sum.")
    above = np.array([family.log_density(y, eta + k * step) - centre for k in (1, 2, 3)])
    below = np.array([family.log_density(y, eta - k * step) - centre for k in (1, 2, 3)])
    odd, even = above - below, above + below
    second = np.tensordot(_SECOND, even, 1)
    change = np.abs(second - np.tensordot(_SECOND_FROM_FIVE, even, 1)).sum()
    derivatives = np.tensordot(_FIRST, odd, 1) / step, second / step**2, np.tensordot(_THIRD, odd, 1) / step**3
    return derivatives, float(change / (np.abs(second).sum() + np.finfo(float).tiny))
