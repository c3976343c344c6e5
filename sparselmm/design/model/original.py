"""Columns that are named only after the fit, and so are read from the caller's data when they are asked for."""

import numpy as np
import pandas as pd

from sparselmm.design.data.columns import find_missing, standardise, unwrap
from sparselmm.design.data.sources import column_names, read_columns
from sparselmm.design.model.build import Design
from sparselmm.design.terms.kinds import conform
from sparselmm.errors import InputError


def known_columns(design: Design) -> list[str]:
    data = design.original.data
    return list(dict.fromkeys([*design.table, *design.rows.coordinates, *([] if data is None else column_names(data))]))


def column_at_fitted_rows(design: Design, name: str) -> pd.Series:
    """One of `known_columns`. Unless the model reads it, its values are unchecked and may be missing."""
    if name in design.table:
        return design.table[name]
    values = design.rows.coordinates[name] if name in design.rows.coordinates else _read_again(design, name)
    return unwrap(values).take(design.rows.used).reset_index(drop=True)


def _read_again(design: Design, name: str) -> pd.Series:
    """The model's own columns are read with it, since they show whether the rows are still the fit's."""
    response = [column for column in design.recipe.formula.response.names if column in design.table]
    columns, _ = read_columns(design.original.data, [name, *design.table], response)
    if changed := [column for column in design.table if not _is_unchanged(design, column, columns[column])]:
        raise InputError(
            f"The data's {changed[0]!r} has changed since the fit, so {name!r} cannot be matched to the fitted rows. "
            "Fit again, to a copy of the data if they are to be changed in place."
        )
    return columns[name]


def _is_unchanged(design: Design, name: str, values: pd.Series) -> bool:
    if len(values) != design.rows.n_input:
        return False
    values = unwrap(values).take(design.rows.used).reset_index(drop=True)
    if find_missing(values, name).any():
        return False
    values = conform(standardise(values, name), name, design.recipe.kinds[name])
    return np.array_equal(values, design.table[name])
