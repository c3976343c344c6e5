"""Fetches the rows of the few subjects that a user names."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from dask.dataframe.dispatch import concat

from sparselmm.arrays import Ints
from sparselmm.design import Factor, align
from sparselmm.design.data.sources import column_names, read_columns
from sparselmm.design.formulas.formula import Grouping
from sparselmm.design.model.groups import subject_rows
from sparselmm.design.terms.table import Table
from sparselmm.distributed.pilot import collect
from sparselmm.distributed.reading import Reading
from sparselmm.distributed.source import Encoder
from sparselmm.distributed.subjects import Subjects
from sparselmm.distributed.tasks import reduced
from sparselmm.errors import InputError


def rows_of_subject(encoder: Encoder, subjects: Subjects, label: Any) -> pd.DataFrame:
    if (name := encoder.outline.recipe.subject) is None:
        raise InputError("This fit has no subjects. Name their column with subject= in fit().")

    def own(frame: pd.DataFrame) -> pd.DataFrame | None:
        design = encoder.design(frame)
        try:
            return frame.take(design.rows.used[subject_rows(design, label)])
        except InputError:
            return None

    if (found := reduced(own, subjects.frames, concat)) is None:
        raise InputError(f"No fitted row has {name}={label!r}.")
    return found


def rows_named_in(reading: Reading, subjects: Subjects, new: Any, spare: pd.DataFrame) -> pd.DataFrame:
    """All the fitted rows with which the new ones covary; or, since a fit needs some, the `spare` ones."""
    wanted = {grouping: own for grouping in reading.groups if (own := _levels_in(new, grouping, reading))}

    def named(table: Table) -> Ints:
        pairs = (align([table.factor(grouping), own]) for grouping, own in wanted.items())
        return np.flatnonzero(np.any([np.isin(fitted, asked) for fitted, asked in pairs], axis=0))

    found = collect(reading, subjects, named) if wanted else None
    return spare if found is None else found


def _levels_in(new: Any, grouping: Grouping, reading: Reading) -> Factor | None:
    names = reading.columns_of(grouping)
    if not set(names) <= set(column_names(new)):
        return None
    if isinstance(new, xr.Dataset):  # where the labels may lie on different dimensions, or on none
        new = dict(zip(names, (own.values.ravel() for own in xr.broadcast(*(new[one] for one in names))), strict=True))
    table = reading.table(pd.DataFrame(read_columns(new, names)[0]).drop_duplicates(), grouping)
    return table.factor(grouping) if len(table) else None
