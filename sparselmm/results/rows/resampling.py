"""New responses from a fit, and the parametric bootstrap that refits them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from sparselmm.arrays import Floats
from sparselmm.errors import ConvergenceError, InputError, SparseLMMError
from sparselmm.estimation.gaussian import solve_gaussian
from sparselmm.estimation.generalised import solve_generalised
from sparselmm.estimation.settings import Settings
from sparselmm.inference.rows.simulation import responses
from sparselmm.inference.solutions.generalised import GeneralisedSolution
from sparselmm.results.core import FitCore
from sparselmm.results.draws import DRAW, Seed, generator, require_draws, with_bar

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
    found, status = {-1: _as_xarray(statistic(fit))}, ["ok"] * n
    for draw, response in enumerate(with_bar(new_responses(fit, n, seed), n, "Bootstrap", progress)):
        try:
            value = statistic(_refit(fit, response))
        except SparseLMMError as error:
            status[draw] = str(error)
        else:
            found[draw] = _as_xarray(value)
    pieces: list[Any] = [value.expand_dims({DRAW: [draw]}) for draw, value in found.items()]
    result = xr.concat(pieces, DRAW, coords="minimal", compat="override", join="outer").reindex({DRAW: np.arange(n)})
    return result.assign_coords(status=(DRAW, status)).assign_attrs(n_failed=n + 1 - len(found))


def _refit(fit: _Fit, response: Floats) -> _Fit:
    """The same design with another response, from the fit's estimates."""
    design, solution = fit._design.with_response(response), fit._solution
    settings = Settings(fit.solver, fit._values, lambda: None)
    with np.errstate(all="ignore"):  # a step too far is an ordinary event
        if isinstance(solution, GeneralisedSolution):
            solution = solve_generalised(design, solution.family, None if solution.stillness else fit.nodes, settings)
        else:
            assert fit._residual is not None
            solution = solve_gaussian(design, fit._residual, solution.restricted, settings, like=solution)
    outline = replace(fit._outline, triangle=design.fixed.triangle)
    result = replace(fit, _outline=outline, _design=design, _solution=solution)
    if not result.converged:
        raise ConvergenceError("The refit did not converge.", result)
    return result


def _as_xarray(value: Any) -> xr.DataArray | xr.Dataset:
    if isinstance(value, Mapping):
        value = value if isinstance(value, xr.Dataset) else xr.Dataset({k: _as_xarray(v) for k, v in value.items()})
    elif not isinstance(value, xr.DataArray):
        try:
            value = xr.DataArray(value)
        except (TypeError, ValueError):
            value = xr.DataArray(None)
    if isinstance(value, xr.DataArray) and value.dtype.kind not in "fiub":
        raise InputError("The statistic must return numbers: one, an array, an xarray object or a dict of those.")
    if DRAW in value.dims:
        raise InputError(f"The statistic already lies along {DRAW!r}. Reduce or rename that dimension.")
    return value
