"""From a formula and a user's data to a `Design`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec

from sparselmm.arrays import Floats
from sparselmm.design.axes import AxisSpec, build_axis, parse_axis
from sparselmm.design.columns import unwrap
from sparselmm.design.encoding import encode_terms, single_level_notes
from sparselmm.design.expressions import Expression, column
from sparselmm.design.fixed import FixedDesign, fixed_design, varying_columns
from sparselmm.design.formula import Grouping, ModelFormula, Terms, parse_dispersion, parse_formula, parse_grouping
from sparselmm.design.parts import Axis, AxisRequest, Factor, RandomTerm
from sparselmm.design.random_terms import random_term
from sparselmm.design.response import Outcome, read_response
from sparselmm.design.roles import choose_subject, choose_visit, label_rows
from sparselmm.design.rows import Rows
from sparselmm.design.sources import Original, column_names, read_columns
from sparselmm.design.table import Table, columns_used, select_rows
from sparselmm.design.wording import no_such_column
from sparselmm.errors import InputError


@dataclass(frozen=True)
class Recipe:
    """What it takes to encode other rows as these were."""

    formula: ModelFormula
    axes: tuple[AxisSpec, ...]
    dispersion: Terms | None
    # Formulaic's specs know each variable by its label, and look its values up in their context.
    fixed_spec: ModelSpec
    random_specs: tuple[ModelSpec, ...]
    dispersion_spec: ModelSpec | None
    transform_state: Mapping[str, Any]  # centres and knots
    origins: Mapping[str, pd.Timestamp]  # of the variables that count days from a date


@dataclass(frozen=True)
class Design:
    """A model's checked arrays, over the used rows in the input's order. None is a view of the caller's data."""

    formula: str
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
    recipe: Recipe
    original: Original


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
) -> Design:
    """Check and encode all that a model takes from the data. `context` holds the caller's functions and constants."""
    _require_text(formula, dispersion=dispersion, weights=weights, trials=trials, subject=subject, visit=visit)
    context = {} if context is None else context
    available = column_names(data)
    model = parse_formula(formula)
    axis_specs = tuple(map(parse_axis, axes))
    dispersion_terms = None if dispersion is None else parse_dispersion(dispersion)
    weights = None if weights is None else _column_name(weights, available)
    trials = None if trials is None else _column_name(trials, available)
    visit = None if visit is None else _column_name(visit, available)
    named_subject = () if subject is None else grouping_of(subject, available)

    variables = [*model.variables, *(variable for spec in axis_specs for variable in spec.variables), *named_subject]
    variables += dispersion_terms.variables if dispersion_terms else ()
    variables += [column(name) for name in (weights, trials) if name]
    variables += () if cluster is None else grouping_of(cluster, available)
    used = columns_used(variables, available, context)
    names = used if visit is None or visit in used else [*used, visit]
    read, dimensions = read_columns(data, names, columns_used([model.response], available, context))
    read = {name: unwrap(values) for name, values in read.items()}
    absent = {"zero weight": read[weights].isin([0])} if weights else {}
    if trials:  # successes out of no trials stay, to be refused
        absent["no trials"] = read[trials].isin([0]) & read.get(model.response.label, read[trials]).isin([0]).to_numpy()
    table = Table(*select_rows({name: read[name] for name in used}, dimensions, absent), context)

    response = read_response(model.response, outcome, column(trials) if trials else None, table)
    offset = np.sum([table.numbers(term, "offset") for term in model.offsets], axis=0) if model.offsets else None
    matrix, fixed_spec = encode_terms(model.fixed, table)
    target = response.values if offset is None else response.values - offset
    target_name = model.response.label if outcome == "measurements" else None
    fixed = fixed_design(matrix, tuple(fixed_spec.column_names), target, target_name)
    random = [random_term(spec, table) for spec in model.random]
    dispersion_columns, dispersion_spec = _dispersion(dispersion_terms, table)
    notes = response.notes + table.origin_notes(table.origins) + single_level_notes(fixed_spec)
    built_axes = tuple(build_axis(spec, table) for spec in axis_specs)
    subjects = table.factor(named_subject) if named_subject else choose_subject(model, axis_specs, visit, table)
    return Design(
        formula=formula,
        response_name=model.response.label,
        response=response.values,
        trials=response.trials,
        offset=offset,
        fixed=fixed,
        random=tuple(term for term, _ in random),
        axes=built_axes,
        weights=None if weights is None else _weights(column(weights), table),
        dispersion=dispersion_columns,
        subject=subjects,
        rows=label_rows(table, read, subjects, visit or choose_visit(subjects, axis_specs, table)),
        notes=tuple(note for note in notes if not any(note in axis.notes for axis in built_axes)),
        table=pd.DataFrame(table.columns, copy=False),
        original=Original(data),
        recipe=Recipe(
            model,
            axis_specs,
            dispersion_terms,
            fixed_spec,
            tuple(spec for _, spec in random),
            dispersion_spec,
            table.transform_state,
            table.origins,
        ),
    )


def _require_text(formula: Any, **options: Any) -> None:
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


def _weights(variable: Expression, table: Table) -> Floats:
    weights = table.numbers(variable, "weight").copy()
    if len(rows := np.flatnonzero(weights < 0)):
        raise InputError(
            f"The weight {variable.label!r} is negative at {table.rows.describe(rows)}. "
            "Weights are precisions: make them positive, or zero to leave a row out."
        )
    return weights


def _dispersion(terms: Terms | None, table: Table) -> tuple[tuple[tuple[str, ...], Floats] | None, ModelSpec | None]:
    if terms is None:
        return None, None
    matrix, spec = encode_terms(terms, table)
    kept = varying_columns(matrix)
    return ((tuple(spec.column_names[j] for j in kept), matrix[:, kept]) if kept else None), spec
