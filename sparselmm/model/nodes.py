"""The choice of how many quadrature nodes to use: enough that more would not move the estimates."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sparselmm.engine.generalised import GeneralisedPoint
from sparselmm.engine.quadrature import MOST_NODES
from sparselmm.model.fitted import QuadratureError
from sparselmm.optimise.newton import Maximum
from sparselmm.optimise.search import refine

FIRST_NODES = 7
# For one, two and three effects. Each rule has at least twice the points of the one before, but for the last.
_SIZES = [
    (FIRST_NODES, 15, 31, 63, 127, 255, MOST_NODES[0]),
    (FIRST_NODES, 11, 17, 27, 43, 69, MOST_NODES[1]),
    (FIRST_NODES, 9, 13, 19, 27, MOST_NODES[2]),
]

# A rule is large enough if the next one moves the fit by less than these.
_ESTIMATES_TOLERANCE = 2e-4  # in standard errors
_LOGLIK_TOLERANCE = 2e-5
_LOGLIK_TOLERANCE_PER_ROW = 1e-9  # added to that

_LEAST_CURVATURE = 1e-2  # a flatter direction counts as having this curvature


def add_nodes(
    found: Maximum[GeneralisedPoint], tick: Callable[[], object]
) -> tuple[Maximum[GeneralisedPoint], QuadratureError | None]:
    """Take larger rules until one more changes nothing that matters, or there is none."""
    likelihood = found.point.likelihood
    sizes = _SIZES[len(likelihood.model.effects[0].standardiser) - 1]

    def with_rule(place: int) -> GeneralisedPoint:
        tick()
        return likelihood.with_nodes(sizes[place])(found.point.unconstrained)

    place = 0
    while place < len(sizes) - 1 and found.converged:
        point = found.point
        change = None
        # Values alone find a rule that looks large enough, so that few rules need a search of their own.
        while place < len(sizes) - 1:
            larger = with_rule(place + 1)
            change = _change(point, larger, found)
            if change.enough:
                break
            point = larger
            place += 1
        if point is found.point:
            return found, change
        found = refine(point.likelihood, replace(found, point=point), tick)
    if not found.converged:
        return found, None
    return found, _change(with_rule(place - 1), found.point, found)


def _change(point: GeneralisedPoint, larger: GeneralisedPoint, found: Maximum[GeneralisedPoint]) -> QuadratureError:
    """How two rules differ at one point. A change g in the gradient moves the maximum √(gᵀH⁻¹g) standard errors."""
    values, axes = np.linalg.eigh(found.curvature)
    shift = (larger.gradient - point.gradient) @ axes / np.sqrt(np.abs(values).clip(_LEAST_CURVATURE))
    estimates = float(np.linalg.norm(shift))
    loglik = abs(larger.value - point.value)
    loglik_tolerance = _LOGLIK_TOLERANCE + _LOGLIK_TOLERANCE_PER_ROW * point.likelihood.rows
    return QuadratureError(estimates, loglik, estimates < _ESTIMATES_TOLERANCE and loglik < loglik_tolerance)
