"""The response as numbers, checked against its family's range; and its trials, weights and censoring."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sparselmm.arrays import Floats
from sparselmm.design.columns import find_missing, is_category, is_dates, is_labels
from sparselmm.design.expressions import Expression, column
from sparselmm.design.factors import find_schedule
from sparselmm.design.frame import Table
from sparselmm.design.sources import Columns
from sparselmm.errors import InputError
from sparselmm.messages import few, show
from sparselmm.outcomes import Outcome

MOST_CATEGORIES = 100  # of an ordinal response

_WHOLE = 1e-9  # how far arithmetic may have moved a count from a whole number
_CATEGORIES_SHOWN = 12
# For a continuous response: the limits of its range, which it must not reach; that range in words; and the cure.
_RANGES = {
    "positive": (
        (0, np.inf),
        "above zero",
        "If zeros are real, fit whether it is zero with family='binomial', and the positive rows apart. "
        "If they lie below a limit of detection, fit its logarithm with censored=.",
    ),
    "proportions": (
        (0, 1),
        "strictly between 0 and 1",
        "Divide a percentage by 100. For successes out of a total, use family='beta_binomial' with trials=. "
        "If 0 or 1 really occur, fit whether they do with family='binomial', and the other rows apart.",
    ),
}


@dataclass(frozen=True)
class Response:
    """The response as numbers, (rows,), with the numbers of trials of a binomial one and notes for the summary."""

    values: Floats
    trials: Floats | None = None
    notes: tuple[str, ...] = ()


def absent_rows(
    read: Columns, response: Expression, weights: str | None, trials: str | None
) -> Mapping[str, pd.Series]:
    """The rows that carry no information, by cause."""
    absent = {"zero weight": read[weights].isin([0])} if weights else {}
    if trials:  # successes out of no trials stay, to be refused
        successes = read.get(response.label, read[trials])
        absent["no trials"] = read[trials].isin([0]) & successes.isin([0]).to_numpy()
    return absent


def read_response(variable: Expression, outcome: Outcome, trials: str | None, table: Table) -> Response:
    if outcome == "measurements":
        return Response(table.numbers(variable, "response").copy())
    if outcome in _RANGES:
        return Response(_within_range(variable, outcome, table))
    if outcome == "categories":
        return _ordinal(variable, table)
    if outcome == "successes" and trials is None:
        return _binary(variable, table)
    if trials is None:
        return Response(_counts(variable, "response", table))
    totals = read_trials(trials, table)
    successes = _counts(variable, "response", table)
    if len(rows := np.flatnonzero(successes > totals)):
        raise InputError(
            f"The successes {variable.label!r} exceed the trials {trials!r} at {table.rows.describe(rows)}. "
            "trials= names the total of successes and failures."
        )
    return Response(successes, totals)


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


def read_censoring(name: str, response: Expression, table: Table) -> Floats:
    """−1 where the truth is at most the recorded value, 1 where it is at least that, and otherwise 0."""
    codes = "Code it as -1 where the truth is at most the recorded value, 1 where it is at least that, and else 0."
    held = table.series(column(name))
    if is_labels(held) or held.dtype == bool:
        raise InputError(f"The censoring {name!r} holds {few(held.unique())}, which do not say on which side. {codes}")
    sides = table.numbers(column(name), "censoring").copy()
    if len(rows := np.flatnonzero(~np.isin(sides, (-1, 0, 1)))):
        raise InputError(f"The censoring {name!r} is not -1, 0 or 1 at {table.rows.describe(rows)}. {codes}")
    # To leave out the rows beyond a limit would be the very bias that censoring is there to prevent.
    flagged = table.given[name].isin([-1, 1]).to_numpy()
    for source in response.names:
        if source in table.given and (count := np.sum(flagged & np.asarray(find_missing(table.given[source], source)))):
            raise InputError(
                f"{source!r} is missing in {count:,} rows that {name!r} marks as censored. Record the limit there, or "
                f"set {name!r} to 0 where the response is simply missing."
            )
    return sides


def _within_range(variable: Expression, outcome: str, table: Table) -> Floats:
    values = table.numbers(variable, "response").copy()
    (lower, upper), words, cure = _RANGES[outcome]
    if len(rows := np.flatnonzero((values <= lower) | (values >= upper))):
        raise InputError(
            f"The response {variable.label!r} must be {words} in this family, and is not at "
            f"{table.rows.describe(rows)}. {cure}"
        )
    return values


def _ordinal(variable: Expression, table: Table) -> Response:
    """Each row's position, from 1, among the categories that occur in the fit."""
    name = variable.label
    notes: tuple[str, ...] = ()
    if name not in table.learnt.levels:
        held = table.series(variable)
        attended = table.factor((variable,)).levels
        if len(attended) > MOST_CATEGORIES:
            raise InputError(
                f"The ordinal response {name!r} has {len(attended):,} categories; the limit is {MOST_CATEGORIES}. "
                "Merge some, or fit it as a measurement."
            )
        scale = find_schedule(held, attended)
        if scale is None:
            raise InputError(
                f"The ordinal response {name!r} has the labels {few(attended, _CATEGORIES_SHOWN)}, in no evident "
                "order. Make it numbers, or an ordered category: pd.Categorical(..., categories=[...], ordered=True)."
            )
        occurs = scale.isin(attended)
        table.learnt.levels[name] = scale[occurs]
        notes = (f"The categories of {name} are {' < '.join(map(show, scale[occurs]))}.",)
        if is_category(held) and not occurs.all():
            notes += (f"Dropped from {name}, since no row has it: {few(scale[~occurs], _CATEGORIES_SHOWN)}.",)
    return Response(table.coded(variable).codes + 1.0, notes=notes)


def _counts(variable: Expression, role: str, table: Table) -> Floats:
    values = table.numbers(variable, role)
    counts = np.rint(values)
    for fault, wrong in (("negative", values < 0), ("fractional", np.abs(values - counts) > _WHOLE)):
        if len(rows := np.flatnonzero(wrong)):
            raise InputError(
                f"The {role} {variable.label!r} is {fault} at {table.rows.describe(rows)}, and must be a count. "
                "For a rate, give the count with offset(log(exposure)); for a proportion, the successes with trials=."
            )
    return counts


def _binary(variable: Expression, table: Table) -> Response:
    """The response as 0 and 1. Of two labels the second is the event."""
    held = table.series(variable)
    name = variable.label
    if variable.makes_labels or is_labels(held) or name in table.learnt.levels:
        factor = table.coded(variable)
        if len(factor.levels) > 2:
            raise InputError(
                f"The binary response {name!r} has {len(factor.levels)} labels: {few(factor.levels)}. "
                f"Set any that mean 'missing' to NaN, or name the event, as in I({name} == {show(factor.levels[-1])}). "
                "For categories in order, use family='ordinal'."
            )
        values = factor.codes.astype(float)
        failure, event = factor.levels[0], factor.levels[-1]
    else:
        values = table.numbers(variable, "response").copy()
        failure, event = (False, True) if held.dtype == bool else (0, 1)
        if len(rows := np.flatnonzero((values != 0) & (values != 1))):
            raise InputError(
                f"The binary response {name!r} is neither 0 nor 1 at {table.rows.describe(rows)}. For counts of "
                f"successes name their total with trials=; for other codes name the event, as in I({name} == 2)."
            )
    return Response(values, notes=(f"The event is {name} = {show(event)}, as against {show(failure)}.",))
