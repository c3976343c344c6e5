"""A saved model's covariance, bound again from the few facts that binding took from the rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from sparselmm.covariance.binding import Binder
from sparselmm.covariance.composition import Ground, bind_residual, residual_rows
from sparselmm.covariance.context import Context, Gaps
from sparselmm.covariance.model import CovarianceModel
from sparselmm.covariance.parameters import Parameters
from sparselmm.covariance.points import Site
from sparselmm.covariance.random import RandomCovariance, bind_random
from sparselmm.covariance.residual import Residual
from sparselmm.design import Design, Recipe
from sparselmm.design.model.outline import Outline
from sparselmm.estimation.generalised_model import generalised_model
from sparselmm.estimation.groups import stated_terms
from sparselmm.estimation.layout import ground
from sparselmm.likelihood.generalised.families import Family
from sparselmm.storage.statement import Plain


def bind_gaussian(saved: Plain, outline: Outline, residual: Residual, design: Design | None) -> CovarianceModel:
    """The rows, where there are any, only set the scales on which a profile or a refit will step."""
    binder, total = Binder(), sum(saved["variances"]["groups"]) + saved["variances"]["residual"]
    effects, share = _effects(binder, saved, outline, total), total / (len(outline.groups) + 1)
    if design is None:
        grounds, weights, dispersion = _stand_ins(outline.recipe)
    else:
        grounds, weights, dispersion = [ground([axis]) for axis in design.axes], design.weights, design.dispersion
        share *= 1 if weights is None else float(weights.mean())
    measured = tuple(map(_measured, saved["measured"]))
    contexts = [Context(one.site, one.levels).knowing(facts) for one, facts in zip(grounds, measured, strict=True)]
    bound = bind_residual(binder, residual, grounds, contexts, weights, dispersion, share)
    centring = bound.centring and replace(bound.centring, means=np.array(saved["dispersion_centre"]))
    parameters, blocks = Parameters(tuple(binder.slots), centring), saved["blocks"]
    model = CovarianceModel(parameters, effects, bound.kernel, bound.owners, bound.bandwidth, measured=measured)
    if blocks["absorbed_group"] is None:
        return replace(model, proportional=blocks["proportional"], linear=blocks["linear"])
    sites = residual_rows(residual, grounds, weights, dispersion[1] if dispersion else None)[0]
    return replace(model, bandwidth=None, absorbed=(blocks["absorbed_group"], len(sites)))


def bind_generalised(saved: Plain, outline: Outline, family: Family) -> CovarianceModel:
    binder = Binder()
    effects = _effects(binder, saved, outline, 1.0)
    return generalised_model(binder.slots, effects, family)


def _effects(binder: Binder, saved: Plain, outline: Outline, total: float) -> tuple[RandomCovariance, ...]:
    return tuple(
        bind_random(binder, list(stated_terms(group)), np.array(own["triangle"]), total / len(outline.groups), total)
        for group, own in zip(outline.groups, saved["groups"], strict=True)
    )


def _stand_ins(recipe: Recipe) -> tuple[list[Ground], Any, Any]:
    """Two made-up rows with the fit's levels and strata: the placements' grounds, the weights and the dispersion."""
    grounds, first, times = [], np.zeros(2, np.intp), np.array([[1.0], [2.0]])
    for request, levels in zip(recipe.axis_requests, recipe.axis_levels, strict=True):
        visits, strata = (() if own is None else tuple(own) for own in (levels.visits, levels.by))
        site = Site(times.repeat(len(request.coordinates), axis=1), first if visits else None)
        grounds.append(Ground(site, tuple(map(str, visits)), first if strata else None, strata))
    names = recipe.dispersion_columns
    return grounds, np.ones(2) if recipe.weights else None, (names, times.repeat(len(names), axis=1)) if names else None


def _measured(plain: Plain) -> dict[str, Any]:
    facts = {"block_size": plain["largest_block"]} if "largest_block" in plain else {}
    if "level_variances" in plain:
        facts["variances"] = np.array(plain["level_variances"])
    if gaps := plain.get("gaps"):
        sizes = {"shortest": gaps["shortest"], "short": gaps["short"], "typical": gaps["median"], "span": gaps["span"]}
        facts["gaps"] = Gaps(**sizes, whole=gaps["whole"], step=gaps["step"], longest=gaps["longest_lag"])
    return facts
