"""Encodes other rows exactly as a fit's own were."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from sparselmm.arrays import Floats
from sparselmm.design.axes import AxisLevels, AxisSpec, encode_axis
from sparselmm.design.columns import unwrap
from sparselmm.design.encoding import encode_terms, sum_offsets
from sparselmm.design.expressions import Expression, column
from sparselmm.design.formula import Grouping, Terms
from sparselmm.design.kinds import conform
from sparselmm.design.parts import Axis, Factor
from sparselmm.design.recipe import Recipe
from sparselmm.design.response import absent_rows, read_response, read_trials, read_weights
from sparselmm.design.roles import spread_labels
from sparselmm.design.rows import Rows
from sparselmm.design.sources import Columns, Dimensions, column_names, read_columns
from sparselmm.design.table import Table, select_rows
from sparselmm.design.vetting import require_known
from sparselmm.design.wording import few, no_such_column
from sparselmm.errors import InputError


@dataclass(frozen=True)
class NewRows:
    """Arrays over the used rows, in the input's order. What was not asked for, or the model lacks, is None or empty."""

    rows: Rows
    x: Floats  # over the fit's estimable columns
    estimable: NDArray[np.bool_]
    offset: Floats | None
    response: Floats | None
    trials: Floats | None  # NaN where they are missing and the response was not asked for
    weights: Floats | None
    dispersion: Floats | None  # over the fit's kept columns
    groups: Mapping[int, tuple[Factor, Floats]]  # the rows' own labels, and Z
    axes: tuple[Axis, ...]


def encode_rows(
    recipe: Recipe,
    data: Any,
    *,
    random: Collection[int] = (),
    axes: bool = False,
    response: bool = False,
    context: Mapping[str, Any] | None = None,
) -> NewRows:
    """The fixed terms and offsets, and what else is asked for. Rows that lack a value needed for that are left out.

    `random` lists groups by their place in `groups_of(design.random)`. `axes` asks for the residual's columns, the
    dispersion and the weights. `context` supplies the caller's names that a pickled or saved recipe has lost.
    """
    model, reader = recipe.formula, _Reader(recipe, context)
    partitions = list(dict.fromkeys(frozenset(spec.group) for spec in model.random))
    terms = {at: [j for j, spec in enumerate(model.random) if set(spec.group) == partitions[at]] for at in random}
    specs = [model.random[j] for members in terms.values() for j in members]
    axis_specs = recipe.axes if axes else ()
    dispersion = recipe.dispersion if axes and recipe.dispersion_columns else None
    weights, trials = recipe.weights if axes else None, recipe.trials if response else None

    variables = [*([model.response] if response else []), *model.fixed.variables, *model.offsets]
    variables += [variable for spec in specs for variable in (*spec.terms.variables, *spec.group)]
    variables += [variable for spec in axis_specs for variable in spec.variables]
    variables += [*(dispersion.variables if dispersion else ()), *(column(name) for name in (weights, trials) if name)]
    reader.read(data, variables, extras=True)
    table = reader.table(variables, absent_rows(reader.columns, model.response, weights, trials))
    table.rows = reader.labelled(table.rows)
    x_all = _matrix(model.fixed, recipe.row_space.columns, table)
    groups = {at: _group(recipe, members, table) for at, members in terms.items()}
    kept = list(recipe.row_space.kept)
    return NewRows(
        rows=table.rows,
        x=x_all if len(kept) == x_all.shape[1] else x_all[:, kept],
        estimable=estimable_rows(recipe, x_all),
        offset=_vector(lambda: sum_offsets(model.offsets, table), table) if model.offsets else None,
        response=(
            _vector(lambda: read_response(model.response, recipe.outcome, trials, table).values, table)
            if response
            else None
        ),
        trials=reader.trials(table.rows),
        weights=_vector(lambda: read_weights(weights, table), table) if weights else None,
        dispersion=_matrix(dispersion, recipe.dispersion_columns, table) if dispersion else None,
        groups=groups,
        axes=tuple(_axis(recipe, *pair, table) for pair in zip(axis_specs, recipe.axis_levels, strict=False)),
    )


def fixed_matrix(recipe: Recipe, data: Any, context: Mapping[str, Any] | None = None) -> Floats:
    """X with its aliased columns too, from the columns of the fixed terms alone. A row that lacks a value is NaN."""
    terms, reader = recipe.formula.fixed, _Reader(recipe, context)
    reader.read(data, terms.variables, extras=False)
    table = reader.table(terms.variables)
    matrix = np.full((table.rows.n_input, len(recipe.row_space.columns)), np.nan)
    matrix[table.rows.used] = _matrix(terms, recipe.row_space.columns, table)
    return matrix


def estimable_rows(recipe: Recipe, x_all: Floats) -> NDArray[np.bool_]:
    """Whether each row over all the fixed columns, the aliased too, is a combination of the fitted rows."""
    return recipe.row_space.contains(np.asarray(x_all, dtype=np.float64))


class _Reader:
    """Reads a recipe's columns from other data, and makes tables of them."""

    columns: Columns
    dimensions: Dimensions

    def __init__(self, recipe: Recipe, context: Mapping[str, Any] | None) -> None:
        self.recipe, self.borrowed = recipe, recipe.borrowed.completed(context)

    def read(self, data: Any, variables: Sequence[Expression], extras: bool) -> None:
        """The variables' columns; with `extras` also those of the subject, visit and trials that the data have."""
        recipe, available = self.recipe, column_names(data)
        names = self._names(variables)
        for name in names:
            if name not in available:
                raise no_such_column(name, available)
        frame = []
        if extras:
            optional = [recipe.subject, recipe.visit, recipe.trials, *self._names(self._subject())]
            names += [name for name in dict.fromkeys(optional) if name and name in available and name not in names]
            frame = [name for name in self._names([recipe.formula.response]) if name in available]
        if isinstance(data, xr.Dataset):
            frame = [name for name in (*frame, *names) if data[name].ndim] or available
        elif not isinstance(data, pd.DataFrame):
            names = names or available[:1]  # to count the rows by
        read, self.dimensions = read_columns(data, names, frame)
        self.columns = {name: unwrap(values) for name, values in read.items()}

    def table(self, variables: Sequence[Expression], absent: Mapping[str, pd.Series] = {}) -> Table:
        """The rows at which the variables have values."""
        for variable in variables:
            self._require_usable(variable)
        checked, rows = select_rows(
            {name: self.columns[name] for name in self._names(variables)}, self.dimensions, absent
        )
        if len(rows.used):
            checked = {name: conform(values, name, self.recipe.kinds[name]) for name, values in checked.items()}
        return Table(checked, rows, self.borrowed.values, self.recipe.learnt)

    def labelled(self, rows: Rows) -> Rows:
        """The rows with the subjects and visits that the data have."""
        subject, visit = self.recipe.subject, self.recipe.visit
        labels = {name: self.columns[name].copy() for name in (subject, visit) if name and name in self.columns}
        grouping = self._subject()
        if subject and subject not in labels and grouping and set(self._names(grouping)) <= set(self.columns):
            with suppress(InputError):  # labels that cannot be calculated are no reason to refuse the rest
                table = self.table(grouping)
                labels = {subject: spread_labels(_factor(self.recipe, grouping, table), table.rows)} | labels
        subject, visit = (name if name in labels else None for name in (subject, visit))
        return replace(rows, subject=subject, visit=visit, coordinates=labels)

    def trials(self, rows: Rows) -> Floats | None:
        name = self.recipe.trials
        if name is None or name not in self.columns:
            return None
        unused = np.ones(rows.n_input, dtype=bool)
        unused[rows.used] = False
        table, trials = self.table([column(name)], {"unused": pd.Series(unused)}), np.full(rows.n_input, np.nan)
        trials[table.rows.used] = _vector(lambda: read_trials(name, table), table)
        return trials[rows.used]

    def _subject(self) -> Grouping:
        named = (one for one in self.recipe.groupings if ":".join(part.label for part in one) == self.recipe.subject)
        return next(named, ())

    def _names(self, variables: Iterable[Expression]) -> list[str]:
        return list(dict.fromkeys(name for one in variables for name in one.names if name in self.recipe.kinds))

    def _require_usable(self, variable: Expression) -> None:
        if variable.label in self.recipe.not_row_wise:
            raise InputError(
                f"The value of {variable.label} at one row depends on the other rows, so new rows cannot be given the "
                "fit's own. Refit with center() or scale(), which remember the fit's values, or a precomputed column."
            )
        self.borrowed.require(variable, self.recipe.kinds)
        if not self.recipe.trusted:
            require_known(variable, self.recipe.kinds, self.borrowed.values)


# Transforms need not work on no rows, so each of these answers for an empty table without evaluating anything.


def _vector(read: Callable[[], Any], table: Table) -> Floats:
    return read() if len(table) else np.empty(0)


def _matrix(terms: Terms, columns: tuple[str, ...], table: Table) -> Floats:
    if not len(table):
        return np.empty((0, len(columns)))
    matrix, spec = encode_terms(terms, table)
    if tuple(spec.column_names) == columns:
        return matrix
    if lost := [name for name in columns if name not in spec.column_names]:
        raise InputError(f"These rows do not give the fit's columns {few(lost)}. Use the functions that the fit used.")
    return matrix[:, [spec.column_names.index(name) for name in columns]]


def _factor(recipe: Recipe, grouping: Grouping, table: Table) -> Factor:
    """Named and labelled as in the fit, which may have met `a:b` as `b:a` first."""
    grouping = next(one for one in recipe.groupings if set(one) == set(grouping))
    return table.factor(grouping) if len(table) else _no_rows(grouping, pd.Index([]))


def _group(recipe: Recipe, members: list[int], table: Table) -> tuple[Factor, Floats]:
    specs = recipe.formula.random
    z = np.hstack([_matrix(specs[j].terms, recipe.random_columns[j], table) for j in members])
    return _factor(recipe, specs[members[0]].group, table), z


def _axis(recipe: Recipe, spec: AxisSpec, fitted: AxisLevels, table: Table) -> Axis:
    group, _ = (_factor(recipe, grouping, table) if grouping else None for grouping in (spec.group, spec.by))
    if len(table):
        return encode_axis(spec, table, fitted)
    width = len(spec.coordinates) if spec.request.reads != "nothing" or spec.request.needs_levels else 0
    visits = None if fitted.visits is None else _no_rows(spec.coordinates, fitted.visits)
    return Axis(np.empty((0, width)), visits, group, None if fitted.by is None else _no_rows(spec.by, fitted.by), ())


def _no_rows(grouping: Grouping, levels: pd.Index) -> Factor:
    return Factor(":".join(variable.label for variable in grouping), np.empty(0, dtype=np.intp), levels)
