"""The response as numbers, for each kind of outcome, with its trials and weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from sparselmm.arrays import Floats
from sparselmm.design.data.columns import is_dates, is_labels
from sparselmm.design.data.sources import Columns
from sparselmm.design.formulas.expressions import Expression, column
from sparselmm.design.terms.table import Table
from sparselmm.errors import InputError
from sparselmm.wording import few, show

Outcome = Literal["measurements", "successes", "counts"]


@dataclass(frozen=True)
class Response:
    values: Floats
    trials: Floats | None = None
    notes: tuple[str, ...] = ()


def absent_rows(
    read: Columns, response: Expression, weights: str | None, trials: str | None
) -> Mapping[str, pd.Series]:
    """The rows that carry no information, by cause."""
    absent = {"zero weight": read[weights].isin([0])} if weights else {}
    if trials:  # successes out of no trials stay, to be refused
        absent["no trials"] = read[trials].isin([0]) & read.get(response.label, read[trials]).isin([0]).to_numpy()
    return absent


def read_response(variable: Expression, outcome: Outcome, trials: str | None, table: Table) -> Response:
    if outcome == "measurements":
        return Response(table.numbers(variable, "response").copy())
    if outcome == "successes" and trials is None:
        response = _binary(variable, table)
    else:
        totals = None if trials is None else read_trials(trials, table)
        response = Response(_counts(variable, "response", table), totals)
    if trials and response.trials is not None and len(rows := np.flatnonzero(response.values > response.trials)):
        raise InputError(
            f"The successes {variable.label!r} exceed the trials {trials!r} at {table.rows.describe(rows)}. "
            "trials= names the total of successes and failures."
        )
    return response


def require_variation(response: Response, outcome: Outcome, offset: Floats | None, name: str) -> None:
    """One count over several exposures is several rates, unless it lies at the end of its range."""
    shares = response.values if response.trials is None else response.values / response.trials
    at_limit = shares[0] == 0 or (shares[0] == 1 and outcome == "successes")
    if np.ptp(shares) == 0 and (at_limit or offset is None or np.ptp(offset) == 0):
        raise InputError(f"The response {name!r} is constant, so it has no variation to fit.")


def read_trials(name: str, table: Table) -> Floats:
    return _counts(column(name), "number of trials", table)


def read_weights(name: str, table: Table) -> Floats:
    if is_dates(table.series(column(name))):
        raise InputError(f"The weight {name!r} holds dates. Weights are precisions: name a column of numbers.")
    weights = table.numbers(column(name), "weight").copy()
    if len(rows := np.flatnonzero(weights < 0)):
        raise InputError(
            f"The weight {name!r} is negative at {table.rows.describe(rows)}. "
            "Weights are precisions: make them positive, or zero to leave a row out."
        )
    return weights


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
    held, name = table.series(variable), variable.label
    if variable.makes_labels or is_labels(held) or name in table.learnt.levels:
        factor = table.coded(variable)
        if len(factor.levels) > 2:
            raise InputError(
                f"The binary response {name!r} has {len(factor.levels)} labels: {few(factor.levels)}. "
                f"Set any that mean 'missing' to NaN, or name the event, as in I({name} == {show(factor.levels[-1])})."
            )
        values, labels = factor.codes.astype(float), (factor.levels[0], factor.levels[-1])
    else:
        values, labels = table.numbers(variable, "response").copy(), (False, True) if held.dtype == bool else (0, 1)
        if len(rows := np.flatnonzero((values != 0) & (values != 1))):
            raise InputError(
                f"The binary response {name!r} is neither 0 nor 1 at {table.rows.describe(rows)}. For counts of "
                f"successes name their total with trials=; for other codes name the event, as in I({name} == 2)."
            )
    return Response(values, notes=(f"The event is {name} = {show(labels[1])}, as against {show(labels[0])}.",))
