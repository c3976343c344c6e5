"""Rubin's rules, for results from imputed data."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from sparselmm.errors import InputError
from sparselmm.inference.options import Options
from sparselmm.inference.rows.imputation import rubin
from sparselmm.inference.tables import t_table
from sparselmm.results.draws import DRAW
from sparselmm.results.fit import Fit


def pool(results: xr.Dataset | Iterable[xr.Dataset | Fit], *, confidence: float = 0.95) -> xr.Dataset:
    """Combine the analyses of several imputations by Rubin's rules, with Barnard and Rubin's degrees of freedom.

    Args:
        results: A Dataset over `draw` with `estimate`, `std_error` and `df`, which is infinite if it is left out. Or
            a list with one such table for each draw, or one fit, whose `fixed_effects()` are then taken.
        confidence: The level of the intervals.

    Returns:
        The usual table over the other dimensions, with the fraction of `missing_information` and the estimate's
        `monte_carlo_error`. Whatever is NaN in any draw is NaN.
    """
    Options.of_fit(True, True, confidence=confidence)
    table = _checked(results) if isinstance(results, xr.Dataset) else _stacked(results)
    if table.estimate.sizes.get(DRAW, 0) < 2:
        raise InputError(f"pool() needs the estimates of two or more imputations, along the dimension {DRAW!r}.")
    columns = xr.broadcast(table.estimate, table.std_error, table.get("df", xr.DataArray(np.inf)))
    columns = tuple(column.transpose(DRAW, ...) for column in columns)
    pooled = rubin(*(np.asarray(column, float) for column in columns))
    found = t_table(pooled.estimate, pooled.std_error, pooled.df, confidence)._asdict() | pooled._asdict()
    coords = {name: values for name, values in columns[0].coords.items() if DRAW not in values.dims}
    attributes = {"confidence": confidence, "n_imputations": table.sizes[DRAW]}
    return xr.Dataset({name: (columns[0].dims[1:], values) for name, values in found.items()}, coords, attributes)


def _checked(table: Any) -> xr.Dataset:
    if not isinstance(table, xr.Dataset) or not {"estimate", "std_error"} <= set(table.data_vars):
        raise InputError(
            "pool() takes fits, or Datasets with `estimate` and `std_error`, such as those of fixed_effects(). "
            "Analyse each completed data set first."
        )
    return table[[name for name in ("estimate", "std_error", "df") if name in table]]


def _stacked(results: Any) -> xr.Dataset:
    listed = results if isinstance(results, Iterable) else [results]
    tables = [_checked(one.fixed_effects() if isinstance(one, Fit) else one) for one in listed]
    if not tables or any(DRAW in table.dims for table in tables):
        raise InputError(f"A list needs one result for each imputation, and none of them along {DRAW!r}.")
    tables = [table.drop_vars(DRAW, errors="ignore") for table in tables]
    try:
        return xr.concat(tables, DRAW, data_vars="all", coords="minimal", compat="override", join="exact")
    except ValueError as error:
        raise InputError(f"The results differ in their labels. Give each draw the same analysis. {error}") from error
