"""One way from a table to a model's arrays: for fitting, for new rows, for a loaded fit, and for each partition."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from formulaic import ModelSpec
from numpy.typing import NDArray

from sparselmm.arrays import Floats, Ints
from sparselmm.design.axes import Axis, AxisLevels, AxisRequest, AxisSpec, encode_axis, parse_axis, spread_labels
from sparselmm.design.columns import Factor, unwrap
from sparselmm.design.expressions import Borrowed, Expression, column
from sparselmm.design.factors import to_factor
from sparselmm.design.formula import Grouping, ModelFormula, Terms, parse_dispersion, parse_formula
from sparselmm.design.frame import ColumnType, Learnt, Table, conform, select_rows
from sparselmm.design.rank import RowSpace
from sparselmm.design.sources import OBS, Columns, Original, UsedRows, column_names, read_columns
from sparselmm.design.terms import (
    Outcome,
    Response,
    absent_rows,
    encode_terms,
    read_response,
    read_trials,
    read_weights,
    sum_offsets,
)
from sparselmm.design.vetting import require_known
from sparselmm.errors import InputError
from sparselmm.linalg.resources import require_memory
from sparselmm.messages import FEW, few, listing, no_such_column, show

_BYTES_PER_ENTRY = 40.0  # of X, in the copies that encoding new rows and predicting at them make


@dataclass(frozen=True, eq=False)
class ModelSpecification:
    """A model's text, and what its rows settled. It holds no row, and no label that serves only as a group's."""

    formula_text: str
    dispersion_text: str | None
    axis_requests: tuple[AxisRequest, ...]
    outcome: Outcome
    weights: str | None
    trials: str | None
    subject: str | None
    visit: str | None
    kinds: Mapping[str, ColumnType]  # of every column that the model uses
    learnt: Learnt
    axis_levels: tuple[AxisLevels, ...]
    row_space: RowSpace
    random_columns: tuple[tuple[str, ...], ...]  # of each random term
    dispersion_columns: tuple[str, ...]  # the kept ones
    borrowed: Borrowed
    not_row_wise: tuple[str, ...]  # the variables that other rows cannot be given
    fixed_spec: ModelSpec | None  # formulaic's record of the coding, for type III tests; never in the JSON
    trusted: bool = True  # the text came from the caller, not from a file

    @property
    def formula(self) -> ModelFormula:
        return parse_formula(self.formula_text)

    @property
    def dispersion(self) -> Terms | None:
        return None if self.dispersion_text is None else parse_dispersion(self.dispersion_text)

    @property
    def axes(self) -> tuple[AxisSpec, ...]:
        return tuple(map(parse_axis, self.axis_requests))

    @property
    def variables(self) -> list[Expression]:
        """Those of the formula, with the response first; then the residual's and the dispersion's."""
        residual = (variable for axis in self.axes for variable in axis.variables)
        return [*self.formula.variables, *residual, *(self.dispersion.variables if self.dispersion else ())]

    @property
    def groupings(self) -> list[Grouping]:
        """In the order in which a fit meets them: the random terms', then the residual's."""
        residual = (grouping for axis in self.axes for grouping in (axis.group, axis.by) if grouping)
        return [*(spec.group for spec in self.formula.random), *residual]

    @property
    def terms_by_group(self) -> list[list[int]]:
        """For each grouping factor, the places of its terms among the formula's random ones."""
        groups = [frozenset(spec.group) for spec in self.formula.random]
        return [[at for at, own in enumerate(groups) if own == group] for group in dict.fromkeys(groups)]


class Group(NamedTuple):
    """The random terms on one grouping factor, side by side."""

    factor: Factor  # with the rows' own labels
    columns: tuple[str, ...]
    z: Floats  # (rows, columns)


@dataclass(frozen=True)
class Design:
    """A model's arrays over the used rows of one table, in the input's order. None is a view of the caller's data.

    What was not asked for, or the model lacks, is None or empty.
    """

    specification: ModelSpecification
    rows: UsedRows
    x: Floats  # (rows, p), without the aliased columns
    estimable: NDArray[np.bool_]  # whether the fit has an estimate of each row's mean
    offset: Floats | None
    response: Floats  # zero where it was not asked for
    has_response: bool
    trials: Floats | None  # NaN where they are missing and the response was not asked for
    weights: Floats | None
    dispersion: Floats | None  # over the fit's kept columns
    groups: Mapping[int, Group]  # by their place among the fit's
    axes: tuple[Axis, ...]
    columns: Columns  # those that were read, checked
    # Only a fit's own rows have the rest.
    subject: Factor | None = None
    input_columns: Columns = field(default_factory=dict)  # over all the input's rows, for imputation
    original: Original = field(default_factory=Original)

    def __len__(self) -> int:
        return len(self.x)

    @property
    def response_name(self) -> str:
        return self.specification.formula.response.label

    @property
    def target(self) -> Floats:
        """What least squares fits: the response less its offset."""
        return self.response - self.offset if self.has_response and self.offset is not None else self.response

    @cached_property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.columns, index=range(len(self)), copy=False)

    @property
    def all_groups(self) -> list[Factor]:
        """Those of the random terms and of the residual; failing those, the subject."""
        factors = [*(group.factor for group in self.groups.values()), *(axis.group for axis in self.axes)]
        return list({one.name: one for one in factors if one}.values()) or ([self.subject] if self.subject else [])


class Wanted(NamedTuple):
    """What to encode besides the fixed terms and the offsets."""

    groups: Collection[int] = ()  # by their place among the fit's
    residual: bool = False  # its columns, the dispersion and the weights
    response: bool = False

    @classmethod
    def everything(cls, specification: ModelSpecification, response: bool = True) -> "Wanted":
        return cls(range(len(specification.terms_by_group)), residual=True, response=response)


def encode_table(specification: ModelSpecification, table: Table, wanted: Wanted) -> Design:
    """The table's arrays, with the recipe's levels, centres, knots and columns."""
    formula, kept = specification.formula, list(specification.row_space.kept)
    x = _matrix(formula.fixed, specification.row_space.columns, table)
    response = Response(np.zeros(len(table)))
    if wanted.response:
        response = read_response(formula.response, specification.outcome, specification.trials, table)
    weights, dispersion, axes = None, None, []
    if wanted.residual:
        weights = read_weights(specification.weights, table) if specification.weights else None
        if specification.dispersion is not None and specification.dispersion_columns:
            dispersion = _matrix(specification.dispersion, specification.dispersion_columns, table)
        axes = [
            encode_axis(spec, table, levels)
            for spec, levels in zip(specification.axes, specification.axis_levels, strict=True)
        ]
    return Design(
        specification=specification,
        rows=table.rows,
        x=x if len(kept) == x.shape[1] else x[:, kept],
        estimable=specification.row_space.contains(x),
        offset=sum_offsets(formula.offsets, table),
        response=response.values,
        has_response=wanted.response,
        trials=response.trials,
        weights=weights,
        dispersion=dispersion,
        groups={index: _group(specification, index, table) for index in wanted.groups},
        axes=tuple(axes),
        columns=table.columns,
        subject=table.subject,
    )


def _group(specification: ModelSpecification, index: int, table: Table) -> Group:
    specs, terms = specification.formula.random, specification.terms_by_group[index]
    matrices = [_matrix(specs[at].terms, specification.random_columns[at], table) for at in terms]
    columns = tuple(name for at in terms for name in specification.random_columns[at])
    return Group(table.factor(specs[terms[0]].group), columns, np.hstack(matrices) if matrices[1:] else matrices[0])


def encode_new_rows(
    specification: ModelSpecification, data: Any, wanted: Wanted, context: Mapping[str, Any] | None = None
) -> Design:
    """Rows that lack a value which is needed for what is wanted are left out.

    `context` supplies the caller's names that a pickled recipe has lost.
    """
    reader, table = _read(specification, data, wanted, [], context)
    count, width = len(table), len(specification.row_space.columns)
    what = f"{count:,} new rows, with {width:,} columns of fixed effects,"
    require_memory(_BYTES_PER_ENTRY * count * width, what, "Ask for fewer rows at a time.")
    design = encode_table(specification, table, wanted)
    if specification.trials and specification.trials in reader.columns:
        return replace(design, trials=_trials(specification.trials, reader, table.rows))
    return design


def encode_fitted_rows(
    specification: ModelSpecification, data: Any, context: Mapping[str, Any] | None = None
) -> Design:
    """A fit's rows once more, or some of them. It reads every column that the fit did, to leave out the same rows."""
    wanted = Wanted.everything(specification)
    _, table = _read(specification, data, wanted, [column(name) for name in specification.kinds], context)
    design = encode_table(specification, table, wanted)
    subject = None
    if (name := table.rows.subject) is not None:
        groups = {group.name: group for group in design.all_groups}
        subject = groups.get(name) or to_factor(table.rows.coordinates[name].take(table.rows.used), name)
    return replace(design, subject=subject, input_columns=table.input_columns(), original=Original(data))


def _read(
    specification: ModelSpecification,
    data: Any,
    wanted: Wanted,
    others: list[Expression],
    context: Mapping[str, Any] | None,
) -> tuple["Reader", Table]:
    formula = specification.formula
    weights = specification.weights if wanted.residual else None
    trials = specification.trials if wanted.response else None
    variables = [*([formula.response] if wanted.response else []), *formula.fixed.variables, *formula.offsets]
    for spec in (formula.random[at] for index in wanted.groups for at in specification.terms_by_group[index]):
        variables += [*spec.terms.variables, *spec.group]
    if wanted.residual:
        variables += [variable for axis in specification.axes for variable in axis.variables]
        variables += (
            specification.dispersion.variables if specification.dispersion and specification.dispersion_columns else ()
        )
    variables += [*(column(name) for name in (weights, trials) if name), *others]
    reader = Reader(specification, data, variables, context)
    table = reader.table(variables, absent_rows(reader.columns, formula.response, weights, trials))
    table.rows = reader.labelled(table.rows)
    return reader, table


class Reader:
    """The columns that `needed` reads; and those of the subject, the visit and the trials, where the data have them."""

    def __init__(
        self,
        specification: ModelSpecification,
        data: Any,
        needed: Sequence[Expression],
        context: Mapping[str, Any] | None,
    ) -> None:
        # A file must not choose among the caller's functions: it has only those that were passed when it was loaded.
        self.specification, self.borrowed = (
            specification,
            specification.borrowed.completed(context if specification.trusted else None),
        )
        available, names = column_names(data), self._names(needed)
        for name in names:
            if name not in available:
                raise no_such_column(name, available)
        optional = [specification.subject, specification.visit, specification.trials, *self._names(self._subject())]
        names += [name for name in dict.fromkeys(optional) if name and name in available and name not in names]
        frame = [name for name in self._names([specification.formula.response]) if name in available]
        if isinstance(data, xr.Dataset):
            if specification.formula.response not in needed:  # observed responses are never repeated along a dimension
                frame = [name for name in (*frame, *names) if data[name].ndim] or [*map(str, data.dims)]
            if not data.dims:
                data, frame = data.expand_dims(OBS), [OBS]
        elif not isinstance(data, pd.DataFrame):
            names = names or available[:1]  # to count the rows by
        read, self.dimensions = read_columns(data, names, frame)
        self.columns = {name: unwrap(values) for name, values in read.items()}

    def table(self, variables: Sequence[Expression], absent: Mapping[str, pd.Series] = {}) -> Table:
        """The rows at which the variables have values."""
        for variable in variables:
            self._require_usable(variable)
        read = {name: self.columns[name] for name in self._names(variables)}
        checked, rows = select_rows(read, self.dimensions, absent)
        if len(rows.used):
            checked = {name: conform(values, name, self.specification.kinds[name]) for name, values in checked.items()}
        table = Table(checked, rows, self.borrowed.values, self.specification.learnt, read)
        for grouping in self.specification.groupings:  # `a:b` and `b:a` are labelled as whichever the fit met first
            if len(grouping) > 1 and set(grouping) <= set(variables):
                table.factor(grouping)
        return table

    def labelled(self, rows: UsedRows) -> UsedRows:
        """The rows with the subjects and visits that the data have."""
        subject, visit = self.specification.subject, self.specification.visit
        labels = {name: self.columns[name].copy() for name in (subject, visit) if name and name in self.columns}
        declared = [
            name
            for name in labels
            if name in self.specification.kinds and self.specification.kinds[name].declares_labels
        ]
        labels |= {name: labels[name].astype("category") for name in declared}
        grouping = self._subject()
        if subject and subject not in labels and grouping and set(self._names(grouping)) <= set(self.columns):
            with suppress(InputError):  # labels that cannot be calculated are no reason to refuse the rest
                table = self.table(grouping)
                labels = {subject: spread_labels(table.factor(grouping), table.rows)} | labels
        subject, visit = (name if name in labels else None for name in (subject, visit))
        return replace(rows, subject=subject, visit=visit, coordinates=labels)

    def _subject(self) -> Grouping:
        named = (
            one
            for one in self.specification.groupings
            if ":".join(part.label for part in one) == self.specification.subject
        )
        return next(named, ())

    def _names(self, variables: Iterable[Expression]) -> list[str]:
        """A name is a column only if it was one in the fit, whatever these data hold."""
        return list(dict.fromkeys(name for one in variables for name in one.names if name in self.specification.kinds))

    def _require_usable(self, variable: Expression) -> None:
        if variable.label in self.specification.not_row_wise:
            raise InputError(
                f"The value of {variable.label} at one row depends on the other rows, so new rows cannot be given the "
                "fit's own. Refit with center() or scale(), which remember the fit's values, or a precomputed column."
            )
        self.borrowed.require(variable, self.specification.kinds)
        if not self.specification.trusted:
            require_known(variable, self.specification.kinds, self.borrowed.values)


def fixed_matrix(specification: ModelSpecification, data: Any, context: Mapping[str, Any] | None = None) -> Floats:
    """X with its aliased columns too, from the columns of the fixed terms alone. A row that lacks a value is NaN."""
    terms = specification.formula.fixed
    return _over_input(terms, specification.row_space.columns, Reader(specification, data, terms.variables, context))


def random_matrices(
    specification: ModelSpecification, data: Any, rows: UsedRows, context: Mapping[str, Any] | None = None
) -> list[Floats]:
    """Each group's Z at the used `rows` of the data, without its labels; NaN where a column is absent."""
    model, available = specification.formula, column_names(data)
    groups: dict[frozenset[Expression], Floats] = {}
    for spec, columns in zip(model.random, specification.random_columns, strict=True):
        z = np.full((rows.n_input, len(columns)), np.nan if spec.terms.variables else 1.0)
        names = {name for variable in spec.terms.variables for name in variable.names if name in specification.kinds}
        if names and names <= set(available):
            reader = Reader(
                specification, data, [*model.fixed.variables, *model.offsets, *spec.terms.variables], context
            )
            if list(reader.dimensions) == list(rows.dimensions):
                z = _over_input(spec.terms, columns, reader)
        groups[frozenset(spec.group)] = np.hstack([groups.get(frozenset(spec.group), z[:, :0]), z])
    return [z[rows.used] for z in groups.values()]


def _over_input(terms: Terms, columns: tuple[str, ...], reader: Reader) -> Floats:
    table = reader.table(terms.variables)
    matrix = np.full((table.rows.n_input, len(columns)), np.nan)
    matrix[table.rows.used] = _matrix(terms, columns, table)
    return matrix


def _matrix(terms: Terms, columns: tuple[str, ...], table: Table) -> Floats:
    if not len(table):
        return np.empty((0, len(columns)))
    matrix, spec = encode_terms(terms, table)
    if tuple(spec.column_names) == columns:
        return matrix
    if lost := [name for name in columns if name not in spec.column_names]:
        raise InputError(f"These rows do not give the fit's columns {few(lost)}. Use the functions that the fit used.")
    return matrix[:, [spec.column_names.index(name) for name in columns]]


def _trials(name: str, reader: Reader, rows: UsedRows) -> Floats:
    """At the used rows, which need not all have them."""
    unused = np.ones(rows.n_input, dtype=bool)
    unused[rows.used] = False
    table, trials = reader.table([column(name)], {"unused": pd.Series(unused)}), np.full(rows.n_input, np.nan)
    trials[table.rows.used] = read_trials(name, table)
    return trials[rows.used]


def find_group(groups: Sequence[str], name: str | None) -> int:
    """A group's place, by its name with the factors in any order. With one group, None will do."""
    if not groups:
        raise InputError("This model has no random effects. Add a term such as (1 | id) to its formula.")
    for index, group in enumerate(groups):
        if _factors(group) == _factors(name) or (name is None and len(groups) == 1):
            return index
    known = ", ".join(map(repr, groups))
    raise InputError(f"Name one of this model's groups, {known}" + ("." if name is None else f", not {name!r}."))


def _factors(name: str | None) -> list[str]:
    return sorted(factor.strip(" `") for factor in str(name).split(":"))


def subject_rows(design: Design, label: Any) -> Ints:
    """The used rows of one subject, whose label may also be given as text."""
    subject = design.subject
    if subject is None:
        raise InputError("This fit has no subjects. Name their column with subject= in fit().")
    if not isinstance(label, Hashable):
        raise InputError(f"Give one subject's label, not a {type(label).__name__}.")
    for levels, wanted in ((subject.levels, label), (subject.levels.astype(str), str(label))):
        if (code := levels.get_indexer([wanted])[0]) >= 0:
            return np.flatnonzero(subject.codes == code)
    some = listing(map(show, subject.levels[:FEW]), len(subject.levels))
    raise InputError(f"No fitted row has {subject.name}={label!r}. The fitted subjects are {some}.")
