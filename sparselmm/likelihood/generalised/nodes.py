"""How many quadrature nodes make the estimates stand still."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sparselmm.likelihood.generalised.objective import GeneralisedPoint
from sparselmm.likelihood.generalised.quadrature import MOST_NODES
from sparselmm.likelihood.maximise import Maximum
from sparselmm.likelihood.search import refine

FIRST_NODES = 7


@dataclass(frozen=True)
class Stillness:
    """How far the next larger rule would move things."""

    estimates: float  # in standard errors
    loglik: float
    enough: bool


def add_nodes(
    found: Maximum[GeneralisedPoint], tick: Callable[[], object]
) -> tuple[Maximum[GeneralisedPoint], Stillness]:
    """Take larger rules until one more changes nothing that matters, or there is none."""
    likelihood = found.point.likelihood
    dimensions = len(likelihood.model.effects[0].standardiser)
    most, growth = MOST_NODES[dimensions - 1], (2.0, 1.6, 1.4)[dimensions - 1]
    while True:
        point = found.point
        # Values alone find a rule that looks large enough, so that few rules need a search of their own.
        while True:
            tick()
            larger = likelihood.with_nodes(min(int(growth * point.likelihood.nodes) | 1, most))(point.free)
            change = _change(point, larger, found)
            if change.enough or larger.likelihood.nodes == most:
                break
            point = larger
        chosen = point if change.enough else larger
        if chosen is found.point:
            return found, change
        found = refine(chosen.likelihood, replace(found, point=chosen), tick)
        if not (found.converged and change.enough):
            return found, change


def _change(point: GeneralisedPoint, larger: GeneralisedPoint, found: Maximum[GeneralisedPoint]) -> Stillness:
    values, axes = np.linalg.eigh(found.curvature)
    estimates = float(np.linalg.norm((larger.gradient - point.gradient) @ axes / np.sqrt(np.abs(values).clip(1e-2))))
    loglik = abs(larger.value - point.value)
    return Stillness(estimates, loglik, estimates < 2e-4 and loglik < 2e-5 + 1e-9 * point.likelihood.rows)
