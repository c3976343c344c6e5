"""Which columns or dimensions are the subject and the visit, by which results are labelled."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from sparselmm.arrays import Ints
from sparselmm.design.data.levels import changes_within
from sparselmm.design.data.rows import Rows
from sparselmm.design.data.sources import Columns
from sparselmm.design.formulas.expressions import column
from sparselmm.design.formulas.formula import ModelFormula
from sparselmm.design.parts import Factor
from sparselmm.design.terms.axes import AxisSpec
from sparselmm.design.terms.table import Table


def choose_subject(model: ModelFormula, axes: Sequence[AxisSpec], visit: str | None, table: Table) -> Factor | None:
    """The residual's group, else the group with most levels. On a plain grid, the dimension along which that lies."""
    groupings = [axis.group for axis in axes if axis.group] or [spec.group for spec in model.random]
    groups = sorted(map(table.factor, groupings), key=lambda group: -len(group.levels))
    rows = table.rows
    if len(rows.dimensions) != 2:
        return groups[0] if groups else None
    times = {visit, *(name for axis in axes for variable in axis.coordinates for name in variable.names)}
    candidates = [
        table.factor((column(dim),)) if dim in table.columns else _dimension_factor(rows, dim)
        for dim in sorted(rows.dimensions, key=lambda dim: dim in times)
        if dim != visit
    ]
    holders = (factor for group in groups for factor in candidates if not changes_within(group.codes, factor).any())
    return next(holders, candidates[0])


def choose_visit(subject: Factor | None, axes: Sequence[AxisSpec], table: Table) -> str | None:
    """A plain grid's other dimension, else the column of the residual's coordinate: a time if there is a choice."""
    dimensions = table.rows.dimensions
    if len(dimensions) == 2 and subject is not None and subject.name in dimensions:
        return next(dim for dim in dimensions if dim != subject.name)
    for axis in sorted(axes, key=lambda axis: axis.request.reads not in ("lags", "distances")):
        names = {name for variable in axis.coordinates for name in variable.names if name in table.columns}
        if len(names) == 1:
            return names.pop()
    return None


def label_rows(table: Table, read: Columns, subject: Factor | None, visit: str | None) -> Rows:
    """The table's rows with their subjects and visits, which are known at rows left out too."""
    rows = table.rows

    def labels(name: str) -> pd.Series:
        if name in table.columns and not rows.left_out:
            return table.columns[name]
        if name in read:
            return read[name].copy()
        if rows.is_grid and name in rows.dimensions:
            return pd.Series(rows.dimensions[name].to_flat_index()[_along(rows, name, np.arange(rows.n_input))])
        assert subject is not None  # only it can be calculated from columns
        return spread_labels(subject, rows)

    name = None if subject is None else subject.name
    visit = None if visit == name else visit
    return replace(rows, subject=name, visit=visit, coordinates={key: labels(key) for key in (name, visit) if key})


def spread_labels(factor: Factor, rows: Rows) -> pd.Series:
    """A factor of the used rows as labels over all the input's."""
    codes = np.full(rows.n_input, -1)
    codes[rows.used] = factor.codes
    return pd.Series(pd.Categorical.from_codes(codes, factor.levels))


def _along(rows: Rows, dim: str, cells: Ints) -> Ints:
    return np.unravel_index(cells, rows.shape)[list(rows.dimensions).index(dim)]


def _dimension_factor(rows: Rows, dim: str) -> Factor:
    codes, attended = pd.factorize(_along(rows, dim, rows.used), sort=True)
    return Factor(dim, codes, pd.Index(np.asarray(rows.dimensions[dim][attended])))
