"""The cell counts and covariates' means of all the partitions, for least-squares means."""

import numpy as np
import pandas as pd
from dask.dataframe.dispatch import concat

from sparselmm.design.means.margins import FEW_VALUES, Margins, margin_columns, margin_levels
from sparselmm.distributed.source import Encoder
from sparselmm.distributed.tasks import Pieces, each, reduced, total

_HOLDER = "__sparselmm_holder__"


def global_margins(encoder: Encoder, frames: Pieces) -> Margins:
    recipe, count = encoder.outline.recipe, len(frames)

    def witnesses(table: pd.DataFrame) -> pd.DataFrame:
        """Two subjects for each value of each column; of a covariate, only enough values to show that it has many."""
        factors, covariates = margin_columns(recipe.formula, table)
        rows, holders = [np.zeros(1, np.intp)], pd.factorize(table[_HOLDER])[0]
        for name in (*factors, *covariates):
            codes = pd.factorize(table[name])[0]
            some = np.flatnonzero((codes <= FEW_VALUES) | (name in factors))
            pairs = pd.DataFrame({"value": codes[some], "holder": holders[some]}, some).drop_duplicates()
            rows.append(pairs.groupby("value").head(2).index.to_numpy())
        return table.take(np.unique(np.concatenate(rows)))

    def of_frame(frame: pd.DataFrame, number: int) -> pd.DataFrame | None:
        design = encoder.design(frame)
        if not len(design.response):
            return None
        holders = np.arange(len(design.response)) if design.subject is None else design.subject.codes
        names = [name for some in margin_columns(recipe.formula, design.table) for name in some]
        return witnesses(design.table[names].assign(**{_HOLDER: holders.astype(np.int64) * count + number}))

    def margins(frame: pd.DataFrame) -> Margins | None:
        table = encoder.design(frame).table
        return Margins.of(recipe, table, levels) if len(table) else None

    few = reduced(lambda table: table, each(of_frame, frames, range(count)), lambda some: witnesses(concat(some)))
    levels = margin_levels(recipe, few, few[_HOLDER].to_numpy())
    return total(margins, frames)
