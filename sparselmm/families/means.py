"""A family's mean response averaged over the random effects, its range, and what it depends on."""

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.families.family import Family
from sparselmm.families.links import Identity
from sparselmm.families.response import GeneralisedFamily

_NORMAL_REACH = 8.5  # standard deviations, beyond which the normal distribution has no mass in double precision
_TRAPEZOID_STEP = 0.25  # at most, both in standard deviations and in the family's units


def population_mean(family: Family, eta: Floats, variance: Floats) -> Floats:
    """The mean response over a normal linear predictor, by the trapezoid rule."""
    if not variance.any() or (isinstance(family.link, Identity) and family.mean_is_inverse_link):
        return family.mean(eta)
    deviations = np.sqrt(variance)
    largest = float(np.nanmax(deviations / family.unit, initial=1))
    step = _TRAPEZOID_STEP / largest
    # Under a log link, the integrand's peak lies as many standard deviations up as the deviation is large.
    points = np.arange(-_NORMAL_REACH, _NORMAL_REACH + largest, step)
    weights = step * np.exp(-(points**2) / 2) / np.sqrt(2 * np.pi)
    terms = (family.mean(eta + deviations * point) * weight for point, weight in zip(points, weights, strict=True))
    return sum(terms, np.zeros(len(eta)))


def mean_range(family: GeneralisedFamily) -> tuple[float, float]:
    """The limits of a mean response."""
    if family.categories:
        return 1, len(family.categories)
    if family.outcome == "measurements":
        return -np.inf, np.inf
    return 0, 1 if family.outcome in ("successes", "proportions") else np.inf


def parts_in_mean(family: GeneralisedFamily) -> list[str]:
    """The parts on which the mean response depends."""
    if family.zeros == "hurdle" or not family.count_follows_link:
        return list(family.parts)
    return [] if family.zeros is None else [family.zeros]
