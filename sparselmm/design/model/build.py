"""From a formula and a user's data to a `Design`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from sparselmm.arrays import Floats
from sparselmm.design.data.columns import Origin, unwrap
from sparselmm.design.data.rows import Rows
from sparselmm.design.data.sources import Columns, Original, column_names, read_columns
from sparselmm.design.formulas.borrowed import borrow
from sparselmm.design.formulas.expressions import column
from sparselmm.design.formulas.formula import Grouping, Terms, parse_dispersion, parse_formula, parse_grouping
from sparselmm.design.model.recipe import Recipe
from sparselmm.design.parts import Axis, AxisRequest, Factor, RandomTerm
from sparselmm.design.terms.axes import build_axis, parse_axis
from sparselmm.design.terms.encoding import encode_terms, single_level_notes, sum_offsets
from sparselmm.design.terms.fixed import FixedDesign, fixed_design, varying_columns
from sparselmm.design.terms.kinds import kinds_of
from sparselmm.design.terms.random_terms import random_term
from sparselmm.design.terms.response import Outcome, absent_rows, read_response, read_weights, require_variation
from sparselmm.design.terms.roles import choose_subject, choose_visit, label_rows
from sparselmm.design.terms.row_space import RowSpace
from sparselmm.design.terms.row_wise import is_row_wise
from sparselmm.design.terms.table import Learnt, Table, columns_used, input_columns, select_rows
from sparselmm.errors import InputError
from sparselmm.wording import no_such_column


@dataclass(frozen=True)
class Design:
    """A model's checked arrays, over the used rows in the input's order. None is a view of the caller's data."""

    response_name: str
    response: Floats
    trials: Floats | None
    offset: Floats | None
    fixed: FixedDesign
    random: tuple[RandomTerm, ...]
    axes: tuple[Axis, ...]
    weights: Floats | None
    dispersion: tuple[tuple[str, ...], Floats] | None  # without a constant; None where nothing else is left
    subject: Factor | None
    rows: Rows
    notes: tuple[str, ...]  # for the summary, besides each axis's own
    table: pd.DataFrame  # the checked columns that the model uses
    input_columns: Columns  # the same over all the input's rows, for imputation
    recipe: Recipe
    original: Original

    def with_response(self, values: Floats) -> "Design":
        """For other values of the response over the used rows, as numbers. `table` keeps the old ones."""
        if self.recipe.outcome != "measurements":
            return replace(self, response=values)
        target = values if self.offset is None else values - self.offset
        return replace(self, response=values, fixed=self.fixed.with_response(target, self.response_name))


def build_design(
    formula: str,
    data: Any,
    *,
    axes: Sequence[AxisRequest] = (),
    dispersion: str | None = None,
    weights: str | None = None,
    outcome: Outcome = "measurements",
    trials: str | None = None,
    subject: str | None = None,
    visit: str | None = None,
    cluster: str | None = None,
    context: Mapping[str, Any] | None = None,
    transform_states: Mapping[str, Any] | None = None,
    origins: Mapping[str, Origin] | None = None,
) -> Design:
    """Check and encode all that a model takes from the data. `context` holds the caller's functions and constants.

    `transform_states` and `origins`, keyed as in `Learnt`, stand in for those that these rows would give.
    """
    require_text(formula, dispersion=dispersion, weights=weights, trials=trials, subject=subject, visit=visit)
    context = {} if context is None else context
    available = column_names(data)
    model = parse_formula(formula)
    axis_specs = tuple(map(parse_axis, axes))
    dispersion_terms = None if dispersion is None else parse_dispersion(dispersion)
    weights = None if weights is None else _column_name(weights, available)
    trials = None if trials is None else _column_name(trials, available)
    visit = None if visit is None else _column_name(visit, available)
    named_subject = () if subject is None else grouping_of(subject, available)
    named_cluster = () if cluster is None else grouping_of(cluster, available)

    variables = [*model.variables, *(variable for spec in axis_specs for variable in spec.variables), *named_subject]
    variables += dispersion_terms.variables if dispersion_terms else ()
    variables += [column(name) for name in (weights, trials) if name]
    variables += named_cluster
    used = columns_used(variables, available, context)
    names = used if visit is None or visit in used else [*used, visit]
    read, dimensions = read_columns(data, names, columns_used([model.response], available, context))
    read = {name: unwrap(values) for name, values in read.items()}
    absent = absent_rows(read, model.response, weights, trials)
    checked, rows = select_rows({name: read[name] for name in used}, dimensions, absent)
    _require_rows(rows)
    borrowed = borrow(variables, used, context, rows.n_input)
    table = Table(checked, rows, borrowed.values, Learnt(dict(transform_states or {}), dict(origins or {})))

    response = read_response(model.response, outcome, trials, table)
    offset = sum_offsets(model.offsets, table)
    if outcome != "measurements":
        require_variation(response, outcome, offset, model.response.label)
    matrix, fixed_spec = encode_terms(model.fixed, table)
    target = response.values if offset is None else response.values - offset
    target_name = model.response.label if outcome == "measurements" else None
    may_saturate = outcome != "measurements" and not model.random
    fixed = fixed_design(matrix, tuple(fixed_spec.column_names), target, target_name, may_saturate)
    random = tuple(random_term(spec, table) for spec in model.random)
    dispersion_columns = _dispersion(dispersion_terms, table)
    notes = response.notes + table.origin_notes(table.learnt.origins) + single_level_notes(fixed_spec)
    built = [build_axis(spec, table) for spec in axis_specs]
    built_axes = tuple(axis for axis, _ in built)
    subjects = table.factor(named_subject) if named_subject else choose_subject(model, axis_specs, visit, table)
    rows = label_rows(table, read, subjects, visit or choose_visit(subjects, axis_specs, table))
    groupings = [
        *(spec.group for spec in model.random),
        *(spec.group for spec in axis_specs),
        named_subject,
        named_cluster,
    ]
    recipe = Recipe(
        formula_text=formula,
        dispersion_text=dispersion,
        axis_requests=tuple(axes),
        outcome=outcome,
        weights=weights,
        trials=trials,
        subject=rows.subject,
        visit=rows.visit,
        kinds=kinds_of(table.columns, variables, groupings),
        learnt=table.learnt,
        axis_levels=tuple(levels for _, levels in built),
        row_space=RowSpace.of(matrix, fixed),
        random_columns=tuple(term.columns for term in random),
        dispersion_columns=dispersion_columns[0] if dispersion_columns else (),
        borrowed=borrowed,
        fixed_spec=fixed_spec,
        not_row_wise=tuple(one.label for one in dict.fromkeys(variables) if not is_row_wise(one, table)),
    )
    return Design(
        response_name=model.response.label,
        response=response.values,
        trials=response.trials,
        offset=offset,
        fixed=fixed,
        random=random,
        axes=built_axes,
        weights=None if weights is None else read_weights(weights, table),
        dispersion=dispersion_columns,
        subject=subjects,
        rows=rows,
        notes=tuple(note for note in notes if not any(note in axis.notes for axis in built_axes)),
        table=pd.DataFrame(table.columns, copy=False),
        input_columns=input_columns(read, table),
        original=Original(data),
        recipe=recipe,
    )


def _require_rows(rows: Rows) -> None:
    if not len(rows.used):
        reasons = ", ".join(f"{count:,} for {cause}" for cause, count in rows.left_out.items())
        raise InputError(
            f"No rows remain. Left out: {reasons}. Fill in those columns or take them out of the model."
            if rows.left_out
            else "The data have no rows."
        )


def require_text(formula: Any, **options: Any) -> None:
    if not isinstance(formula, str):
        raise InputError(f'The formula comes first, as text like "y ~ time + (1 | id)", not {type(formula).__name__}.')
    for name, value in options.items():
        if not isinstance(value, str | None):
            raise InputError(f"{name}= must be text that names columns of the data, not {type(value).__name__}.")


def _column_name(text: str, available: Collection[str]) -> str:
    name = text if text in available else text.strip().strip("`")
    if name not in available:
        raise no_such_column(name, available)
    return name


def grouping_of(text: str, available: Collection[str]) -> Grouping:
    return (column(text),) if text in available else parse_grouping(text)


def _dispersion(terms: Terms | None, table: Table) -> tuple[tuple[str, ...], Floats] | None:
    if terms is None:
        return None
    matrix, spec = encode_terms(terms, table)
    kept = varying_columns(matrix)
    return (tuple(spec.column_names[j] for j in kept), matrix[:, kept]) if kept else None
