"""The highest point of a dense likelihood, by BFGS from many starts."""

from typing import NamedTuple

import numpy as np

STEP = 1e-30  # a complex step, which differentiates without cancellation
_HIGH, _LOW = 3.5, -3.0  # scores that give variance ratios of about 10⁴ and 10⁻³
_LONGEST = 1.5  # a longer step could leap over a peak
_ROUGH, _FINE = 1e-3, 1e-6  # gains at which a climb ends


class Comparison(NamedTuple):
    """What a dense likelihood finds at sparselmm's estimates."""

    loglik: float
    rounding: float
    shift: float  # of the coefficients from the dense ones, in standard errors
    free: np.ndarray


class Maximum(NamedTuple):
    loglik: float  # the highest that is not degenerate
    exists: bool  # false under separation, or where a climb found the likelihood unbounded
    free: list[float]


def stepped(free: np.ndarray) -> np.ndarray:
    """A batch with a complex step in each parameter."""
    return free + 1j * STEP * np.eye(len(free))


def attempt(likelihood, free: np.ndarray) -> tuple[float, np.ndarray]:
    try:
        value, gradient = likelihood(free)
    except np.linalg.LinAlgError:
        return -np.inf, free
    return (value, gradient) if np.isfinite(value + gradient.sum()) else (-np.inf, free)


def climb(likelihood, free: np.ndarray, tolerance: float = _FINE) -> tuple[float, np.ndarray]:
    value, gradient = attempt(likelihood, free)
    inverse = np.eye(len(free)) * 5 / likelihood.rows  # of minus the Hessian
    idle = 0
    for _ in range(150 + 5 * len(free) if np.isfinite(value) else 0):
        step = inverse @ gradient
        step /= max(1, np.abs(step).max() / _LONGEST)
        for _ in range(12):
            reached, slope = attempt(likelihood, free + step)
            if reached >= value + 1e-4 * step @ gradient:
                break
            step /= 3
        else:
            break
        while slope @ step > 0.9 * gradient @ step and 0 < 3 * np.abs(step).max() <= _LONGEST:
            further, its_slope = attempt(likelihood, free + 3 * step)
            if further <= reached:
                break
            step, reached, slope = 3 * step, further, its_slope
        change = gradient - slope
        if (bend := step @ change) > 0:
            projection = np.eye(len(free)) - np.outer(step, change) / bend
            inverse = projection @ inverse @ projection.T + np.outer(step, step) / bend
        idle = idle + 1 if reached - value < tolerance else 0
        free, value, gradient = free + step, reached, slope
        if idle == 3:
            break
    return value, free


def _starting_scores(parameters, scattered: int, random: np.random.Generator):
    """Ordinary values; tiny ratios; huge ones; each huge alone; and scattered values."""
    leading = np.isin(np.arange(parameters.size), parameters.leading)
    yield np.zeros(parameters.size)
    yield _LOW * leading
    yield _HIGH * leading
    for place in random.permutation(parameters.leading)[:6] if leading.sum() > 1 else []:
        yield np.where(np.arange(parameters.size) == place, _HIGH, -1.5 * leading)
    yield from random.normal(size=(scattered, parameters.size)) * np.where(leading, 2.0, 1.3)


def maximum(likelihood, truth: np.ndarray | None, effort: int) -> Maximum:
    """`effort` counts the scattered starts, and also those made from the best point by moving one parameter far."""
    parameters, random = likelihood.parameters, np.random.default_rng(0)
    regular, degenerate = [(-np.inf, np.zeros(parameters.size))], [-np.inf]

    def visit(start, tolerance):
        value, free = climb(likelihood, start, tolerance)
        if np.isfinite(value) and likelihood.degenerate(free):
            degenerate.append(value)
        else:
            regular.append((value, free))
            regular.sort(key=lambda found: -found[0])

    for scores in _starting_scores(parameters, effort, random):
        visit(parameters.start(scores), _ROUGH)
    if truth is not None:
        visit(truth, _ROUGH)
    for _ in range(effort):
        moved = np.arange(parameters.size) == random.choice(parameters.leading or parameters.size)
        visit(np.where(moved, parameters.start(2 * random.normal(size=parameters.size)), regular[0][1]), _ROUGH)
    for _, free in [found for found in regular[:3] if found[0] > regular[0][0] - 1]:
        visit(free, _FINE)
    value, free = regular[0]
    return Maximum(float(value), bool(max(degenerate) <= value and not likelihood.separated(free)), free.tolist())
