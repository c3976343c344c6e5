"""A fit's grid, completed many times over."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from sparselmm.covariance.faults import require_dense_blocks
from sparselmm.design.data.levels import locate
from sparselmm.design.data.sources import OBS
from sparselmm.design.model.missed import missed_cells
from sparselmm.errors import InputError
from sparselmm.estimation.layout import lay_out, own_rows
from sparselmm.inference.rows.imputation import imputations
from sparselmm.results.core import FitCore
from sparselmm.results.draws import DRAW, Seed, generator, on_rows, require_draws, with_bar
from sparselmm.wording import few


def impute(
    fit: FitCore, n: int, seed: Seed, delta: Any, progress: bool, context: Mapping[str, Any] | None
) -> xr.DataArray:
    solution, random = fit._gaussian("impute"), generator(seed)
    missed = missed_cells(fit._design, context)
    observed, rows = missed.observed, missed.rows
    imputed = observed.isnull()
    shift = _shift(delta, imputed)
    require_draws(n, shift.size)
    if len(rows.x):
        together = lay_out([own_rows(fit._design), rows], fit._residual, solution.model, solution.basis.transform)
        if solution.model.bandwidth is None and together.blocks is not None:
            require_dense_blocks(together.blocks, "Imputation", "Fit with visit= naming the scheduled visits.")
        offset = 0 if rows.offset is None else rows.offset
        with np.errstate(all="ignore"):  # parameters at which V has no factor are drawn again
            draws = with_bar(imputations(solution, together, fit.solver, n, random), n, "Imputing", progress)
            values = on_rows((draw + offset for draw in draws), n, rows.rows, "").values
    else:
        values = np.zeros((n, *observed.shape))
    completed = observed.expand_dims({DRAW: np.arange(n)}).copy(data=np.where(imputed, values, observed))
    return (completed + shift).rename(observed.name).assign_coords(imputed=imputed)


def _shift(delta: Any, imputed: xr.DataArray) -> xr.DataArray:
    """`delta` at the imputed cells and zero at the others, over the grid and its own dimensions."""
    if isinstance(delta, list | tuple | range | np.ndarray) and np.ndim(delta) == 1:
        delta = xr.DataArray(np.array(delta), {"delta": np.array(delta)}, "delta")
    elif not isinstance(delta, xr.DataArray) and np.ndim(delta):
        raise InputError("delta takes a number, a list of numbers to try, or a DataArray with named dimensions.")
    delta = xr.DataArray(delta)
    if delta.dtype.kind not in "fiub":
        raise InputError(f"delta must hold numbers, not {few(delta.values.ravel())}.")
    if stray := {OBS, DRAW} & set(delta.dims):
        raise InputError(f"delta lies along {few(stray)}. It may lie on {few(imputed.dims)} and dimensions of its own.")
    shift = xr.where(imputed, spread_over(delta, imputed, "delta"), 0.0)
    if not np.isfinite(shift).all():
        raise InputError("delta is NaN or infinite at some imputed cells. Use .fillna(0) for no shift.")
    return shift


def spread_over(values: xr.DataArray, grid: xr.DataArray, name: str) -> xr.DataArray:
    """With the grid's labels in the grid's order. xarray's own alignment would drop what the values lack."""
    for dim in set(values.dims) & set(grid.dims):
        if dim in values.indexes and not values.indexes[dim].equals(grid.get_index(dim)):
            places = locate(grid.get_index(dim), values.indexes[dim])
            if (places < 0).any():
                raise InputError(f"{name} has no value for {dim} {few(grid.get_index(dim)[places < 0])}. Give it one.")
            values = values.isel({dim: places})
        elif values.sizes[dim] != grid.sizes[dim]:
            raise InputError(f"{name} has {values.sizes[dim]} values along {dim!r}, which has {grid.sizes[dim]}.")
    return values.reset_coords(drop=True).drop_vars(list(grid.dims), errors="ignore")
