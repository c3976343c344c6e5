"""A family's mean response: given the random effects, and averaged over them."""

from collections.abc import Callable

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.families.family import Family
from sparselmm.families.links import Identity
from sparselmm.families.ordinal import Ordinal
from sparselmm.families.response import GeneralisedFamily, RowData
from sparselmm.families.zeros import WithZeros

_SAME_MEAN = 1e-6  # relative: a mean this near to the inverse link is that, but for the error of its integral
_MEANS_COMPARED = 8  # rows
_NORMAL_REACH = 8.5  # standard deviations, beyond which the normal distribution has no mass in double precision
_TRAPEZOID_STEP = 0.25  # at most, both in standard deviations and in the family's units


def mean_is_inverse_link(family: Family, eta: Floats) -> bool:
    """Whether it is on a few rows across the range of `eta`. A user's family need not say, and its mean is costly."""
    if isinstance(family, WithZeros | Ordinal):
        return False
    known = np.flatnonzero(np.isfinite(eta))
    if not len(known):
        return True
    rows = known[np.argsort(eta[known])[np.linspace(0, len(known) - 1, _MEANS_COMPARED).astype(int)]]
    inverse = family.link.mean(eta[rows])
    allowed = _SAME_MEAN * (np.abs(inverse) + family.unit)
    return not np.any(np.abs(family.take(rows).mean(eta[rows]) - inverse) > allowed)


def _mean_function(family: Family, eta: Floats) -> Callable[[Floats], Floats]:
    return family.link.mean if mean_is_inverse_link(family, eta) else family.mean


def mean_of(family: Family, eta: Floats) -> Floats:
    """The mean response of each row."""
    return _mean_function(family, eta)(eta)


def population_mean(family: Family, eta: Floats, variance: Floats) -> Floats:
    """The mean response over a normal linear predictor, by the trapezoid rule."""
    if isinstance(family.link, Identity) and mean_is_inverse_link(family, eta):
        return eta
    return normal_average(_mean_function(family, eta), eta, variance, family.unit)


def normal_average(function: Callable[[Floats], Floats], eta: Floats, variance: Floats, unit: float = 1.0) -> Floats:
    deviations = np.sqrt(variance)
    largest = float(np.nanmax(deviations / unit, initial=1))
    step = _TRAPEZOID_STEP / largest
    # Under a log link, the integrand's peak lies as many standard deviations up as the deviation is large.
    points = np.arange(-_NORMAL_REACH, _NORMAL_REACH + largest, step)
    weights = step * np.exp(-(points**2) / 2) / np.sqrt(2 * np.pi)
    terms = (function(eta + deviations * point) * weight for point, weight in zip(points, weights, strict=True))
    return sum(terms, np.zeros(len(eta)))


def mean_range(family: GeneralisedFamily) -> tuple[float, float]:
    """The limits of a mean response."""
    if isinstance(family.stated, Ordinal):
        return 1, len(family.stated.categories)
    if family.outcome == "measurements":
        return -np.inf, np.inf
    return 0, 1 if family.outcome in ("successes", "proportions") else np.inf


def parts_in_mean(family: GeneralisedFamily) -> list[str]:
    """The parts on which the mean response depends."""
    if family.zeros == "hurdle" or not mean_is_inverse_link(family.without_zeros(RowData(1)), np.zeros(1)):
        return list(family.parts)
    return [] if family.zeros is None else [family.zeros]
