"""The residual covariance as it was stated, with the estimates filled in."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import pairwise
from typing import Any

import numpy as np

from sparselmm.covariance.kinds import Kind
from sparselmm.covariance.residual import Combination, Placement, Residual
from sparselmm.covariance.structure import CovarianceStructure, declared
from sparselmm.design import Recipe
from sparselmm.results.labels import labelled, square


def fitted_structure(
    residual: Residual, recipe: Recipe, owners: Sequence[Mapping[Any, str]], values: Mapping[tuple[str, str], Any]
) -> Any:
    """A structure; with `by`, a dict of them by stratum; for a sum or a product, one whose `parts` are those."""
    places = zip(recipe.axes, recipe.axis_levels, owners, strict=True)

    def filled(node: Residual) -> Any:
        if isinstance(node, Combination):
            return type(node)(tuple(map(filled, node.parts)))
        assert isinstance(node, Placement)
        spec, axis, strata = next(places)
        dim = ":".join(variable.label for variable in spec.coordinates)
        found = {label: _filled(node.structure, dim, axis.visits, owner, values) for label, owner in strata.items()}
        return found[None] if axis.by is None else found

    return filled(residual)


def _filled(
    stated: CovarianceStructure, dim: str, visits: Any, owner: str, values: Mapping[tuple[str, str], Any]
) -> Any:
    given = {name: value for name, value in vars(stated).items() if name != "by"}
    estimated = {name: value for (whose, name), value in values.items() if whose == owner and name != "dispersion"}
    everything = deepcopy(given | estimated)  # so that writing to the result leaves the fit as it is
    if given.get("heterogeneous") and "variance" in given:
        everything["variance"] = deepcopy(given["variance"])
    per_visit = {"variance", *(name for name, kind in declared(type(stated), Kind).items() if kind.needs_levels)}
    for name, value in everything.items():
        if np.ndim(value) and visits is not None and name in per_visit:
            everything[name] = _over_visits(np.asarray(value), name, dim, visits)
        elif isinstance(value, np.floating):
            everything[name] = float(value)
    return type(stated)().replace(**everything)


def _over_visits(value: Any, name: str, dim: str, levels: Any) -> Any:
    if value.ndim == 2:
        return square(value, name, dim, levels)
    if len(value) == len(levels):
        return labelled(value, name, {dim: levels})
    return labelled(value, name, {"step": [f"{first}, {second}" for first, second in pairwise(levels)]})
