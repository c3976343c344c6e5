"""Fetches the rows of the few subjects that a user names."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from dask.dataframe.dispatch import concat

from sparselmm.arrays import Ints
from sparselmm.design.columns import Factor
from sparselmm.design.encoding import Design, subject_rows
from sparselmm.design.factors import align
from sparselmm.design.formula import Grouping
from sparselmm.design.frame import Table
from sparselmm.design.sources import column_names, read_columns
from sparselmm.design.summary import Variables
from sparselmm.distributed.sample import collect
from sparselmm.distributed.subjects import Subjects
from sparselmm.distributed.tasks import reduced
from sparselmm.errors import InputError


def rows_of_subject(
    encode: Callable[[pd.DataFrame], Design], name: str | None, subjects: Subjects, label: Any
) -> pd.DataFrame:
    """The used rows of the subject with this label. `name` is that of the subjects' column."""
    if name is None:
        raise InputError("This fit has no subjects. Name their column with subject= in fit().")

    def own(frame: pd.DataFrame) -> pd.DataFrame | None:
        design = encode(frame)
        try:
            return frame.take(design.rows.used[subject_rows(design, label)])
        except InputError:
            return None

    found = reduced(own, subjects.frames, concat)
    if found is None:
        raise InputError(f"No fitted row has {name}={label!r}.")
    return found


def rows_named_in(variables: Variables, subjects: Subjects, new: Any, spare: pd.DataFrame) -> pd.DataFrame:
    """All the fitted rows with which the new ones covary; or, since a fit needs some, the `spare` ones."""
    wanted: dict[Grouping, Factor] = {}
    for grouping in variables.groups:
        if factor := _levels_in(new, grouping, variables):
            wanted[grouping] = factor

    def named(table: Table) -> Ints:
        pairs = (align([table.factor(grouping), own]) for grouping, own in wanted.items())
        return np.flatnonzero(np.any([np.isin(fitted, asked) for fitted, asked in pairs], axis=0))

    found = collect(variables, subjects, named) if wanted else None
    return spare if found is None else found


def _levels_in(new: Any, grouping: Grouping, variables: Variables) -> Factor | None:
    """The grouping's factor over the distinct new rows, or None if they do not name any of its levels."""
    names = variables.columns_of(grouping)
    if not set(names) <= set(column_names(new)):
        return None
    if isinstance(new, xr.Dataset):  # where the labels may lie on different dimensions, or on none
        arrays = xr.broadcast(*(new[name] for name in names))
        new = {name: array.values.ravel() for name, array in zip(names, arrays, strict=True)}
    columns, _ = read_columns(new, names)
    table = variables.table(pd.DataFrame(columns).drop_duplicates(), grouping)
    return table.factor(grouping) if len(table) else None
