"""A family's moments and distribution function, from its density alone. Each function takes the `Family` first.

Counts are summed. Other responses are taken to the whole line, by a logarithm or a logit, and integrated there by the
trapezoid rule on a grid that widens exponentially, so that it reaches even a power law's tail. `eta` is (rows,).
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import special

from sparselmm.arrays import Floats
from sparselmm.errors import InputError
from sparselmm.outcomes import DISCRETE

_DRAWS = 33  # for each row, which show where its density lies
_STEP = 1 / 16  # of the trapezoid rule
_REACH = 18  # of its variable: e¹⁸ interquartile ranges
_TAIL_REACH = 3.2  # the same for a tail, whose grid widens twice exponentially
_BLOCK = 32  # counts at a time
_ONE_BY_ONE = 2048  # counts; beyond them, one stands for a run of about a thousandth of its size
_CELLS = 2**16  # values × rows at a time
_MOST_MISSED = 0.01  # of the total probability
_LEFT_OVER = 1e-14  # a block with no more probability than this, beyond a row's draws, ends its sum


def total_probability(family: Any, eta: Floats) -> Floats:
    return sum((masses.sum(axis=0) for _, masses in _masses(family, eta)), np.zeros(len(eta)))


def mean_and_variance(family: Any, eta: Floats) -> tuple[Floats, Floats]:
    """For successes, those of their share of the trials."""
    origin = family.link.mean(eta)  # near the mean, so that the squares do not cancel
    total, first, second = np.zeros((3, len(eta)))
    for values, masses in _masses(family, eta):
        distances = np.where(masses > 0, values / family.trials - origin, 0)
        total += masses.sum(axis=0)
        first += (masses * distances).sum(axis=0)
        second += (masses * distances * distances).sum(axis=0)
    if np.any(np.abs(total - 1)[np.isfinite(eta)] > _MOST_MISSED):
        raise InputError(
            f"The density of {type(family).__name__} has a total probability other than 1 around its draws, so its "
            "likelihood and its mean would be wrong. sparselmm.check_family names the fault."
        )
    return origin + first, second - first**2


def distribution(family: Any, y: Floats, eta: Floats) -> Floats:
    """P(Y ≤ y | η)."""
    if family.outcome in DISCRETE:
        total = np.zeros(len(y))
        for values, masses, run in _counted(family, eta):
            total += (masses * ((y - values + (run + 1) / 2) / run).clip(0, 1)).sum(axis=0)
        return total
    centre, spread = _centre_and_spread(family, eta)
    start = _to_line(family, y)
    outward = np.where(start > centre, 1, -1)
    tail = np.zeros(len(y))
    for z in _blocks(np.arange(-_TAIL_REACH, _TAIL_REACH, _STEP / 2), len(y)):
        distances = spread * np.exp(2 * np.sinh(z))
        _, densities = _density_on_line(family, start + outward * distances, eta)
        tail += (densities * distances * np.cosh(z)).sum(axis=0) * _STEP
    return np.where(outward > 0, 1 - tail, tail)


def _masses(family: Any, eta: Floats) -> Iterator[tuple[Floats, Floats]]:
    """Values that cover the response's range, and the probability at each: both (values, rows), a block at a time."""
    if family.outcome in DISCRETE:
        yield from ((values, masses) for values, masses, _ in _counted(family, eta))
        return
    centre, spread = _centre_and_spread(family, eta)
    for z in _blocks(np.arange(-_REACH, _REACH + _STEP / 2, _STEP), len(eta)):
        values, densities = _density_on_line(family, centre + spread * np.sinh(z), eta)
        yield values, densities * spread * np.cosh(z) * _STEP


def _blocks(grid: Floats, rows: int) -> list[Floats]:
    """The grid in pieces, each as a column."""
    return np.array_split(grid[:, None], min(len(grid), len(grid) * rows // _CELLS + 1))


def _densities(family: Any, values: Floats, eta: Floats) -> Floats:
    """At (values, rows). A family takes one response for each row, so its rows are repeated."""
    rows = np.tile(np.arange(len(eta)), len(values))
    return np.exp(family.take(rows).log_density(values.ravel(), eta[rows])).reshape(values.shape)


def _counted(family: Any, eta: Floats) -> Iterator[tuple[Floats, Floats, int]]:
    """Counts and their probabilities, with the length of the run of which each count is the middle."""
    bounded = family.outcome == "successes"
    highest = family.trials if bounded else np.inf
    drawn = _draws(family, eta).max()
    start = 0
    while True:
        run = 1 if bounded else 2 * (start // _ONE_BY_ONE) + 1
        values = start + run // 2 + run * np.arange(_BLOCK)[:, None] + np.zeros(len(eta))
        masses = run * _densities(family, np.minimum(values, highest), eta)
        masses[values > highest] = 0
        yield values, masses, run
        if not (start <= drawn or masses.sum(axis=0).max() > _LEFT_OVER):
            return
        start += run * _BLOCK


def _draws(family: Any, eta: Floats) -> Floats:
    rows = np.tile(np.arange(len(eta)), _DRAWS)
    return np.reshape(family.take(rows).draw(np.random.default_rng(0), eta[rows]), (_DRAWS, len(eta))).astype(float)


def _centre_and_spread(family: Any, eta: Floats) -> tuple[Floats, Floats]:
    lower, centre, upper = np.quantile(_to_line(family, _draws(family, eta)), [0.25, 0.5, 0.75], axis=0)
    return centre, upper - lower


def _to_line(family: Any, y: Floats) -> Floats:
    if family.outcome == "measurements":
        return y
    y = np.maximum(y, np.finfo(float).tiny)
    return np.log(y) if family.outcome == "positive" else special.logit(np.minimum(y, np.nextafter(1, 0)))


def _density_on_line(family: Any, points: Floats, eta: Floats) -> tuple[Floats, Floats]:
    """The responses at these points of the line, and the points' density. Where floats run out it is zero."""
    with np.errstate(all="ignore"):
        y, stretch = points, np.ones(points.shape)
        if family.outcome == "positive":
            y = stretch = np.exp(points)
        elif family.outcome == "proportions":
            y = special.expit(points)
            stretch = y * (1 - y)
        density = _densities(family, y, eta) * stretch
    return y, np.where(np.isfinite(density), density, 0)
