"""Which columns are a model's subject, visit and outcome. They label its results, and change no estimate."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from sparselmm.arrays import Ints
from sparselmm.codes import lies_within, meet, scattered
from sparselmm.design.axes import AxisSpec
from sparselmm.design.columns import Factor, is_labels
from sparselmm.design.expressions import Expression, column
from sparselmm.design.factors import changes_within, find_schedule, to_factor
from sparselmm.design.formula import Grouping, ModelFormula, grouping_name
from sparselmm.design.frame import Table, select_rows
from sparselmm.design.sources import UsedRows
from sparselmm.errors import InputError

_SUBJECTS_INSPECTED = 200  # about so many, for whether their rows are of several outcomes


def choose_subject(
    model: ModelFormula,
    axes: Sequence[AxisSpec],
    level_axes: Sequence[AxisSpec],
    visit: str | None,
    table: Table,
    count_levels: Callable[[Grouping], int],
) -> Factor | None:
    """The residual's group, else the group with most levels. On a plain grid, the dimension along which that lies."""
    of_terms = [*(spec.group for spec in model.random), *(axis.units for axis in level_axes)]
    groupings = [axis.group for axis in axes if axis.group] or list(filter(None, of_terms))
    groupings = groupings or [axis.units for axis in axes if axis.units]
    if len(set(groupings)) > 1:
        groupings.sort(key=lambda grouping: -count_levels(grouping))
    groups = [table.factor(grouping) for grouping in groupings]
    rows = table.rows
    if len(rows.dimensions) != 2:
        return groups[0] if groups else None
    timed = [axis for axis in (*axes, *level_axes) if axis.request.reads != "names"]
    times = {visit, *(name for axis in timed for variable in axis.coordinates for name in variable.names)}
    candidates = [
        table.factor((column(dim),)) if dim in table.columns else _dimension_factor(rows, dim)
        for dim in sorted(rows.dimensions, key=lambda dim: dim in times)
        if dim != visit
    ]
    for group in groups:
        for dimension in candidates:
            if not changes_within(group.codes, dimension).any():
                return dimension
    return candidates[0]


def choose_visit(subject: Factor | None, outcome: str | None, axes: Sequence[AxisSpec], table: Table) -> str | None:
    """A plain grid's other dimension, else the column of the residual's coordinate: a time if there is a choice."""
    dimensions = table.rows.dimensions
    if len(dimensions) == 2 and subject is not None and subject.name in dimensions:
        return next((dim for dim in dimensions if dim not in (subject.name, outcome)), None)
    candidates = []
    for axis in sorted(axes, key=lambda axis: axis.request.reads not in ("lags", "distances")):
        names = {name for variable in axis.coordinates for name in variable.names if name in table.columns}
        if len(names) == 1 and axis.request.reads != "names" and outcome not in names:
            candidates.append(names.pop())
    if len(set(candidates)) > 1:
        candidates.sort(key=lambda name: not _has_order(table, name))
    return next(iter(candidates), None)


def choose_outcome(
    visit: str | None,
    in_terms: Sequence[Expression],
    axes: Sequence[AxisSpec],
    groupings: Sequence[Grouping],
    table: Table,
) -> str | None:
    """The one factor that divides a subject's rows into series that run side by side in time, if there is one.

    Either it tells apart rows that mostly share their times, or the covariance lies on its labels and they alternate.
    """
    subject = table.subject
    if subject is None:
        return None
    on_labels = _columns_of([one for axis in axes if axis.request.reads == "labels" for one in axis.coordinates], table)
    coded = [one for one in in_terms if one.label in table.learnt.levels]
    factors = [*_columns_of([*coded, *(one for axis in axes for one in axis.by)], table), *on_labels]
    # A dimension that only groups the rows has exchangeable levels, with no means or variances of their own.
    grouped = _columns_of([one for grouping in groupings for one in grouping], table)
    dimensions = [dim for dim in table.rows.dimensions if len(table.rows.dimensions) > 2 and dim not in grouped]
    candidates = [name for name in dict.fromkeys([*factors, *dimensions]) if name not in (visit, subject.name)]

    def is_outcome(name: str) -> bool:
        others = without_outcome(subject.name, name, groupings)
        people = table.factor(others) if others else subject
        is_inspected = scattered(np.arange(len(people.levels))) < _SUBJECTS_INSPECTED / len(people.levels)
        rows = np.flatnonzero(is_inspected[people.codes])
        units, outcomes = people.codes[rows], _codes(table, name, rows)
        if lies_within(units, outcomes) or not _mostly_shared(meet(units, outcomes)):  # a series has several rows
            return False
        for time in [visit] if visit else [*_columns_of(in_terms, table), *dimensions]:
            if time == name or not (time in table.columns or time in table.rows.dimensions):
                continue
            times = _codes(table, time, rows)
            if lies_within(units, times) or not (visit or _has_order(table, time)):
                continue
            if _share_times(units, times, outcomes) or (name in on_labels and _alternate(units, times, outcomes)):
                return True
        return False

    found = list(filter(is_outcome, candidates))
    return found[0] if len(found) == 1 else None


def grouping_named(name: str | None, groupings: Sequence[Grouping]) -> Grouping:
    """The one that has this name, such as "site:id". It is empty if none has."""
    return next((grouping for grouping in groupings if grouping_name(grouping) == name), ())


def without_outcome(subject: str | None, outcome: str | None, groupings: Sequence[Grouping]) -> Grouping:
    """The grouping `id`, if the subjects are `id:outcome` and the model has both. Otherwise it is empty."""
    own = grouping_named(subject, groupings)
    rest = {one for one in own if outcome not in one.names}
    return next((grouping for grouping in groupings if set(grouping) == rest and len(rest) < len(own)), ())


def _columns_of(variables: Sequence[Expression], table: Table) -> list[str]:
    return list(dict.fromkeys(name for one in variables for name in one.names if name in table.columns))


def _has_order(table: Table, name: str) -> bool:
    """Whether a column or a dimension could be a time: it holds numbers, dates, or labels that show an order."""
    values = table.columns[name] if name in table.columns else pd.Series(table.rows.dimensions[name].to_flat_index())
    if not is_labels(values):
        return values.dtype.kind != "b"
    return find_schedule(values, to_factor(values, name).levels) is not None


def _codes(table: Table, name: str, rows: Ints) -> Ints:
    """Codes that rise with a column's or a dimension's values, at some of the used rows."""
    if name in table.columns and name in table.learnt.levels and is_labels(table.columns[name]):
        return table.factor((column(name),)).codes[rows]  # which the terms have made already
    if name in table.columns:
        return pd.factorize(table.columns[name].take(rows), sort=True)[0]
    return _along(table.rows, name, table.rows.used[rows])


def _mostly_shared(codes: Ints) -> bool:
    """Whether most rows have the same code as some other."""
    counts = np.unique(codes, return_counts=True)[1]
    return bool(counts[counts > 1].sum() > len(codes) / 2)


def _share_times(units: Ints, times: Ints, outcomes: Ints) -> bool:
    """Whether a subject mostly has several rows at a time, and never two of one outcome."""
    occasions = meet(units, times)
    return _mostly_shared(occasions) and len(np.unique(meet(occasions, outcomes))) == len(units)


def _alternate(units: Ints, times: Ints, outcomes: Ints) -> bool:
    """Whether some subject returns to an outcome after a row of another."""
    series = meet(units, outcomes)[np.lexsort((outcomes, times, units))]
    return int(np.count_nonzero(np.diff(series))) >= len(np.unique(series))


def label_rows(
    table: Table, subject: Factor | None, visit: str | None, outcome: str | None, groupings: Sequence[Grouping]
) -> UsedRows:
    """The table's rows with their subjects, visits and outcomes, which are known at rows left out too.

    A subject that is no column or dimension is one of the `groupings`.
    """
    rows = table.rows

    def labels(name: str) -> pd.Series:
        if name in table.columns and not rows.left_out:
            return table.columns[name]
        if name in table.given:
            return table.given[name].copy()
        if rows.is_grid and name in rows.dimensions:
            return pd.Series(rows.dimensions[name].to_flat_index()[_along(rows, name, np.arange(rows.n_input))])
        assert subject is not None  # only it can be calculated from columns
        if rows.left_out:
            grouping = grouping_named(name, groupings)
            with suppress(InputError):  # a faulty label at a row that is left out is no reason to refuse the fit
                return _calculated_labels(grouping, table)
        return spread_labels(subject, rows)

    name = None if subject is None else subject.name
    visit = None if visit == name else visit
    if outcome is not None and outcome in (name, visit):
        raise InputError(f"{outcome!r} cannot be the outcome, and also the subject or the visit. Name another column.")
    coordinates = {key: labels(key) for key in (name, *columns_in(name, groupings), visit, outcome) if key}
    return replace(rows, subject=name, visit=visit, outcome=outcome, coordinates=coordinates)


def columns_in(subject: str | None, groupings: Sequence[Grouping]) -> list[str]:
    """The columns that make a subject such as `site:id`. They label results beside it."""
    own = grouping_named(subject, groupings)
    return [one.label for one in own if one.code is None and one.label != subject]


def _calculated_labels(grouping: Grouping, table: Table) -> pd.Series:
    """Labels such as those of `site:id`, at every row of the input that has their columns."""
    given = {name: table.given[name] for variable in grouping for name in variable.names if name in table.given}
    checked, rows = select_rows(given, table.rows.dimensions, {})
    return spread_labels(Table(checked, rows, table.context, table.learnt).factor(grouping), rows)


def spread_labels(factor: Factor, rows: UsedRows) -> pd.Series:
    """A factor of the used rows as labels over all the input's."""
    codes = np.full(rows.n_input, -1)
    codes[rows.used] = factor.codes
    return pd.Series(pd.Categorical.from_codes(codes, factor.levels))


def _along(rows: UsedRows, dim: str, cells: Ints) -> Ints:
    """The index along `dim` of each of these cells of a grid."""
    return np.unravel_index(cells, rows.shape)[list(rows.dimensions).index(dim)]


def _dimension_factor(rows: UsedRows, dim: str) -> Factor:
    codes, attended = pd.factorize(_along(rows, dim, rows.used), sort=True)
    return Factor(dim, codes, pd.Index(np.asarray(rows.dimensions[dim][attended])))
