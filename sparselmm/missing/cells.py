"""The whole grid of a fit's subjects and visits, and the model's columns at the cells that lack a response."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sparselmm.arrays import Floats, Ints
from sparselmm.design.columns import find_missing, unwrap
from sparselmm.design.encoding import Design, ModelSpecification, Reader, Wanted, encode_new_rows
from sparselmm.design.factors import representatives
from sparselmm.design.grid import to_grid
from sparselmm.design.sources import Columns, UsedRows
from sparselmm.errors import InputError
from sparselmm.linalg.resources import require_memory

_CELL_BYTES, _COLUMN_BYTES = 1000, 40.0  # that imputing needs for a cell of the grid, and for each column of X there


@dataclass(frozen=True)
class Missed:
    observed: xr.DataArray  # the response on the grid, as the model sees it
    rows: Design  # the cells at which that is NaN, in its C order


def missed_cells(design: Design, context: Mapping[str, Any] | None) -> Missed:
    """The observed responses on the grid, and the design of the cells that have none."""
    specification = design.specification
    places = _places(design)
    columns = design.input_columns
    responses = np.r_[_responses(design, columns, context), np.nan]  # a place of -1 takes the NaN
    observed = places.copy(data=responses[places.values])
    dimensions = {str(dim): places.get_index(dim) for dim in places.dims}
    cells = UsedRows(dimensions, np.flatnonzero(observed.isnull()), {})
    frame = pd.DataFrame(index=range(len(cells.used)))
    for name in _needed(specification):
        frame[name] = _at_cells(columns[name], name, places.values.ravel(), cells)
    if specification.weights:
        weightless = np.flatnonzero(frame[specification.weights] == 0)
        if len(weightless):
            raise InputError(
                f"The weight {specification.weights!r} is zero at the missed {cells.describe(weightless)}, so the "
                "response has no law there. Give each missed visit the weight that it would have had."
            )
    try:
        rows = encode_new_rows(specification, frame, Wanted.everything(specification, response=False), context)
    except InputError as error:
        raise InputError(f"The model does not reach every missed visit. {error}") from error
    unknown = np.flatnonzero(~rows.estimable)
    if len(unknown):
        raise InputError(
            f"The fit has no estimate of the mean at the missed {cells.describe(unknown)}, as when a whole arm lacks "
            "a visit. Simplify the fixed terms, or leave that visit out of the data."
        )
    return Missed(observed.rename(design.response_name), replace(rows, rows=cells))


def row_numbers(labels: Columns, subject: str, visit: str, cell_bytes: float) -> xr.DataArray:
    """Each cell's row in a long table, or -1. Times that are all different would make a vast grid, which is refused."""
    people, visits = labels[subject], labels[visit]
    require_memory(
        cell_bytes * people.nunique() * visits.nunique(),
        f"A grid of {people.nunique():,} values of {subject!r} by {visits.nunique():,} of {visit!r}",
        "Name a column of scheduled visits with visit=.",
    )
    dim = f"{subject} and {visit}"  # the name of neither
    coordinates = {subject: (dim, unwrap(people).array), visit: (dim, unwrap(visits).array)}
    numbers = xr.DataArray(np.arange(len(people)), coordinates, dim)
    return to_grid(numbers, subject, visit).fillna(-1).astype(int)


def _places(design: Design) -> xr.DataArray:
    """Each cell's row in the input, or -1."""
    rows = design.rows
    if rows.is_grid:
        return replace(rows, used=np.arange(rows.n_input)).label(np.arange(float(rows.n_input)), "").astype(int)
    if rows.subject is None or rows.visit is None:
        raise InputError('impute() completes a grid. Name its columns in fit(), as in subject="id", visit="week".')
    return row_numbers(
        dict(rows.coordinates), rows.subject, rows.visit, _CELL_BYTES + _COLUMN_BYTES * design.x.shape[1]
    )


def _responses(design: Design, columns: Columns, context: Mapping[str, Any] | None) -> Floats:
    """Over the input's rows. One that the fit left out for want of a covariate was observed all the same."""
    variable = design.specification.formula.response
    values = np.full(design.rows.n_input, np.nan)
    values[design.rows.used] = design.response
    own = {name: columns[name] for name in variable.names if name in columns}
    present = ~np.any([find_missing(column, name) for name, column in own.items()], axis=0)
    rows = np.flatnonzero(present & np.isnan(values))
    if len(rows):
        table = Reader(design.specification, pd.DataFrame(own).take(rows), [variable], context).table([variable])
        values[rows] = table.numbers(variable, "response")
    return values


def _needed(specification: ModelSpecification) -> list[str]:
    """The columns that the model reads, other than for its response."""
    names = [*(name for variable in specification.variables[1:] for name in variable.names), specification.weights]
    return [name for name in specification.column_types if name in names]


def _at_cells(values: pd.Series, name: str, places: Ints, cells: UsedRows) -> Any:
    """A cell's own value; else its subject's or its visit's, if the column never changes within those."""
    along = dict(zip(cells.dimensions, np.unravel_index(np.arange(len(places)), cells.shape), strict=True))
    if name in along and (places < 0).any():
        return cells.dimensions[name].take(along[name][cells.used]).array

    # Throughout, an index of -1 takes the item that np.r_ appends.
    lacks_value = np.r_[find_missing(values, name), True][places]
    source = np.where(lacks_value, -1, places)  # for each cell, the row of the input that holds its value, or -1
    known = np.flatnonzero(source >= 0)
    value_codes = pd.factorize(values)[0]
    wanted = source[cells.used]
    for dim, codes in along.items():
        one_known = representatives(codes[known], len(cells.dimensions[dim]))
        by_level = np.r_[source[known], -1][one_known]  # for each subject or visit, a row that has a value, or -1
        repeats = len(known) > np.count_nonzero(by_level >= 0)  # one value for each level shows no constancy
        if repeats and np.array_equal(value_codes[source[known]], value_codes[by_level[codes[known]]]):
            wanted = np.where(wanted < 0, by_level[codes[cells.used]], wanted)
    unknown = np.flatnonzero(wanted < 0)
    if len(unknown):
        raise InputError(
            f"{name!r} is unknown at the missed {cells.describe(unknown)}: neither the subject nor the visit "
            "settles it. Give those visits a row with its value and a missing response, and fit again; or take it out "
            "of the model."
        )
    return values.array.take(wanted)
