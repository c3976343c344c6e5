"""Finds the expressions whose value at one row depends on the other rows, such as `I(age - age.mean())`."""

from dataclasses import replace

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues

from sparselmm.arrays import Ints
from sparselmm.design.formulas.expressions import Expression
from sparselmm.design.formulas.vetting import unknown_part
from sparselmm.design.terms.table import Table
from sparselmm.errors import InputError

_SAMPLE = 50
_ROUNDING = 1e-10  # of a column's range


def is_row_wise(variable: Expression, table: Table) -> bool:
    """Whether the variable, given its transforms' states, has the same values on parts of the table as on all of it."""
    if variable.code is None:
        return True
    scalars = {name: value for name, value in table.context.items() if np.isscalar(value)}
    own_functions = any(name in table.context for name in variable.functions)
    if not own_functions and unknown_part(variable, table.columns, scalars) is None:
        return True
    inputs = {name: table.columns[name] for name in variable.names if name in table.columns}
    whole = _values(variable, table)
    for rows in _trials([*inputs.values(), whole[0]]):
        columns = {name: values.take(rows).reset_index(drop=True) for name, values in inputs.items()}
        part = Table(columns, replace(table.rows, used=table.rows.used[rows]), table.context, table.learnt)
        try:
            again = _values(variable, part)
        except InputError:
            return False
        if len(again) != len(whole) or not all(_agree(*pair, rows) for pair in zip(again, whole, strict=True)):
            return False
    return True


def _trials(columns: list[pd.Series]) -> list[Ints]:
    """A scattered sample, and each extreme row alone, since a cap or a threshold shows only there.

    A lone row is taken twice, so that a spread is defined and a running sum shows.
    """
    n_rows = len(columns[0])
    sample = np.random.default_rng(0).choice(n_rows, min(_SAMPLE, (n_rows + 1) // 2), replace=False)
    ranks = [values.to_numpy() if values.dtype.kind in "fiub" else pd.factorize(values)[0] for values in columns]
    extremes = dict.fromkeys(int(row) for rank in ranks for row in (rank.argmin(), rank.argmax()))
    return [sample, *(np.array([row, row]) for row in extremes)]


def _values(variable: Expression, table: Table) -> list[pd.Series]:
    values = table.evaluate(variable)
    values = values.__wrapped__ if isinstance(values, FactorValues) else values
    return [pd.Series(part) for part in values.values()] if isinstance(values, dict) else [values]


def _agree(part: pd.Series, whole: pd.Series, rows: Ints) -> bool:
    if part.dtype.kind == whole.dtype.kind == "f":
        numbers = whole.to_numpy()
        return bool(np.allclose(part.to_numpy(), numbers[rows], rtol=1e-14, atol=_ROUNDING * np.ptp(numbers)))
    return bool(part.tolist() == whole.take(rows).tolist())
