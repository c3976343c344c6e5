"""New responses from a fit, and the parametric bootstrap that refits them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from sparselmm.arrays import Floats
from sparselmm.errors import ConvergenceError, InputError, SparseLMMError
from sparselmm.estimation.plan import Plan
from sparselmm.estimation.settings import Settings
from sparselmm.inference.rows.simulation import responses
from sparselmm.inference.solutions.generalised import GeneralisedSolution
from sparselmm.results.core import FitCore
from sparselmm.results.draws import DRAW, Seed, generator, require_draws, with_bar
from sparselmm.results.labels import as_xarray

_Fit = TypeVar("_Fit", bound=FitCore)


def new_responses(fit: FitCore, n: int, seed: Seed) -> Iterator[Floats]:
    solution, offset = fit._solution, fit._design.offset
    family = solution.family if isinstance(solution, GeneralisedSolution) else None
    fixed = solution.observations.x @ solution.coefficients + (0 if offset is None else offset)
    return responses(solution.observations, solution.model, family, fixed, fit.solver, n, generator(seed))


def bootstrap(fit: _Fit, statistic: Callable[[_Fit], Any], n: int, seed: Seed, progress: bool) -> Any:
    if not callable(statistic):
        raise InputError(f"The statistic comes first, as a function such as lambda fit: fit.coef, not {statistic!r}.")
    require_draws(n, 1)
    # The fit's own value shows a mistake in the statistic at once, and gives the shape if every refit fails.
    found, status = {-1: _one_draw(statistic(fit))}, ["ok"] * n
    for draw, response in enumerate(with_bar(new_responses(fit, n, seed), n, "Bootstrap", progress)):
        try:
            value = statistic(_refit(fit, response))
        except SparseLMMError as error:
            status[draw] = str(error)
        else:
            found[draw] = _one_draw(value)
    pieces: list[Any] = [value.expand_dims({DRAW: [draw]}) for draw, value in found.items()]
    result = xr.concat(pieces, DRAW, coords="minimal", compat="override", join="outer").reindex({DRAW: np.arange(n)})
    return result.assign_coords(status=(DRAW, status)).assign_attrs(n_failed=n + 1 - len(found))


def _refit(fit: _Fit, response: Floats) -> _Fit:
    """The same design with another response, from the fit's estimates."""
    design, solution = fit._design.with_response(response), fit._solution
    settings = Settings(fit.solver, fit._values, lambda: None)
    if isinstance(solution, GeneralisedSolution):
        family, nodes = solution.family, None if solution.stillness else fit.nodes
    else:
        family, nodes = None, None
    plan = Plan(fit.formula, (fit._residual,), family, solution.restricted, nodes, {})
    with np.errstate(all="ignore"):  # a step too far is an ordinary event
        solution = plan.solve(design, fit._residual, settings, like=solution)
    outline = replace(fit._outline, triangle=design.fixed.triangle)
    result = replace(fit, _outline=outline, _design=design, _solution=solution)
    if not result.converged:
        raise ConvergenceError("The refit did not converge.", result)
    return result


def _one_draw(value: Any) -> xr.DataArray | xr.Dataset:
    result = as_xarray(value, "The statistic")
    if DRAW in result.dims:
        raise InputError(f"The statistic already lies along {DRAW!r}. Reduce or rename that dimension.")
    return result
