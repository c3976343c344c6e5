"""The response as numbers, for each kind of outcome."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.design.columns import is_labels
from sparselmm.design.expressions import Expression
from sparselmm.design.table import Table
from sparselmm.design.wording import few, show
from sparselmm.errors import InputError

Outcome = Literal["measurements", "successes", "counts"]


@dataclass(frozen=True)
class Response:
    values: Floats
    trials: Floats | None = None
    notes: tuple[str, ...] = ()


def read_response(variable: Expression, outcome: Outcome, trials: Expression | None, table: Table) -> Response:
    if outcome == "measurements":
        return Response(table.numbers(variable, "response").copy())
    if outcome == "successes" and trials is None:
        response = _binary(variable, table)
    else:
        totals = None if trials is None else _counts(trials, "number of trials", table)
        response = Response(_counts(variable, "response", table), totals)
    if trials and response.trials is not None and len(rows := np.flatnonzero(response.values > response.trials)):
        raise InputError(
            f"The successes {variable.label!r} exceed the trials {trials.label!r} at {table.rows.describe(rows)}. "
            "trials= names the total of successes and failures."
        )
    if np.ptp(response.values if response.trials is None else response.values / response.trials) == 0:
        raise InputError(f"The response {variable.label!r} is constant, so it has no variation to fit.")
    return response


def _counts(variable: Expression, role: str, table: Table) -> Floats:
    values = table.numbers(variable, role)
    counts = np.rint(values)
    for fault, wrong in (("negative", values < 0), ("fractional", np.abs(values - counts) > 1e-9)):
        if len(rows := np.flatnonzero(wrong)):
            raise InputError(
                f"The {role} {variable.label!r} is {fault} at {table.rows.describe(rows)}, and must be a count. "
                "For a rate, give the count with offset(log(exposure)); for a proportion, the successes with trials=."
            )
    return counts


def _binary(variable: Expression, table: Table) -> Response:
    column, name = table.series(variable), variable.label
    if variable.makes_labels or is_labels(column):
        factor = table.factor((variable,))
        if len(factor.levels) > 2:
            raise InputError(
                f"The binary response {name!r} has {len(factor.levels)} labels: {few(factor.levels)}. "
                f"Set any that mean 'missing' to NaN, or name the event, as in I({name} == {show(factor.levels[-1])})."
            )
        values, labels = factor.codes.astype(float), (factor.levels[0], factor.levels[-1])
    else:
        values, labels = table.numbers(variable, "response").copy(), (False, True) if column.dtype == bool else (0, 1)
        if len(rows := np.flatnonzero((values != 0) & (values != 1))):
            raise InputError(
                f"The binary response {name!r} is neither 0 nor 1 at {table.rows.describe(rows)}. For counts of "
                f"successes name their total with trials=; for other codes name the event, as in I({name} == 2)."
            )
    return Response(values, notes=(f"The event is {name} = {show(labels[1])}, as against {show(labels[0])}.",))
