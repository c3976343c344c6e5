"""Turns terms into the columns of a matrix, with formulaic's coding and labels."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from formulaic.materializers.types import FactorValues

from sparselmm.arrays import Floats
from sparselmm.design.data.columns import is_category, is_labels
from sparselmm.design.data.misread import refuse_quantities
from sparselmm.design.formulas.expressions import Expression
from sparselmm.design.formulas.formula import Terms
from sparselmm.design.terms.table import Table
from sparselmm.errors import InputError
from sparselmm.linalg import require_memory
from sparselmm.wording import few


def encode_terms(terms: Terms, table: Table) -> tuple[Floats, ModelSpec]:
    """A new matrix, and formulaic's record of its columns, in which each variable goes by its label."""
    values = {variable.label: _prepare(variable, table) for variable in terms.variables}
    if all(type(value) is np.ndarray for value in values.values()):
        matrix, spec = _multiply(terms, values, len(table)), _numeric_spec(terms)
    else:
        _refuse_oversized(terms, values, len(table))
        matrix, spec = _materialise(terms, values, len(table))
    if repeated := [name for name, count in Counter(spec.column_names).items() if count > 1]:
        raise InputError(f"Two columns of the model would both be called {few(repeated)}. Rename one in the data.")
    return matrix, spec


def sum_offsets(offsets: Sequence[Expression], table: Table) -> Floats | None:
    return np.sum([table.numbers(term, "offset") for term in offsets], axis=0) if offsets else None


def single_level_notes(spec: ModelSpec) -> tuple[str, ...]:
    """Beside an intercept such a factor has no column, so it would vanish from the results unremarked."""
    levels = {label: state.get("categories", ()) for label, (_, state) in spec.encoder_state.items()}
    return tuple(
        f"{label} has one level in the used rows, {few(only)}" for label, only in levels.items() if len(only) == 1
    )


def _prepare(variable: Expression, table: Table) -> Any:
    """Floats, several columns of them, or a category of just the levels that occur."""
    values = table.evaluate(variable)
    coded = isinstance(values, FactorValues)
    if coded and isinstance(values, dict):
        return values
    known = variable.label in table.learnt.levels
    if not (coded or known or is_labels(values)):
        return table.numbers(variable, "predictor")
    if not (coded or known):
        # The columns are checked, not the result: twice the text "1.5" is "1.51.5".
        for name in variable.names:
            if name in table.columns and is_labels(table.columns[name]) and not is_category(table.columns[name]):
                refuse_quantities(table.columns[name].unique().tolist(), name)
    factor = table.coded(variable)
    category = pd.Series(pd.Categorical.from_codes(factor.codes, factor.levels))
    return FactorValues(category, metadata=values.__formulaic_metadata__) if coded else category


def _multiply(terms: Terms, values: dict[str, Floats], n_rows: int) -> Floats:
    """Numeric terms are plain products, and need none of formulaic's time or its copies."""
    matrix = np.ones((n_rows, len(terms.formula)), order="F")
    for product, term in zip(matrix.T, terms.formula, strict=True):
        for factor in term.factors:
            product *= values[factor.expr] if factor.expr in values else float(factor.expr)
    return matrix


@lru_cache(maxsize=256)
def _numeric_spec(terms: Terms) -> ModelSpec:
    return _materialise(terms, {variable.label: np.ones(1) for variable in terms.variables}, 1)[1]


def _materialise(terms: Terms, values: dict[str, Any], n_rows: int) -> tuple[Floats, ModelSpec]:
    spec = ModelSpec(terms.formula, materializer="pandas", output="numpy", na_action="ignore")
    try:
        matrix = spec.get_model_matrix(pd.DataFrame(index=pd.RangeIndex(n_rows)), context=values)
        return np.asarray(matrix.__wrapped__, dtype=np.float64), matrix.model_spec
    except Exception as error:  # contrasts that do not suit their factor fail in many ways
        raise InputError(f"Cannot encode the terms {terms.formula}: {error}") from error


def _refuse_oversized(terms: Terms, values: dict[str, Any], n_rows: int) -> None:
    widths = {label: len(value.cat.categories) for label, value in values.items() if isinstance(value, pd.Series)}
    for term in terms.formula:
        width = math.prod(widths.get(factor.expr, 1) for factor in term.factors)
        require_memory(
            24.0 * width * (n_rows + 3 * width),  # with its copies, and the squares that find aliased columns
            f"The term {term}, with {width:,} dense columns,",
            f"Make it the group of a random term, as in (1 | {term}), or merge its levels.",
        )
