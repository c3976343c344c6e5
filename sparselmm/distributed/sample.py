"""Some whole subjects, brought to the client. The factors' levels are learnt from them, and searches start there."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
from dask.dataframe.dispatch import concat

from sparselmm.arrays import Ints
from sparselmm.codes import meet
from sparselmm.design.columns import is_category, is_dates, is_labels
from sparselmm.design.expressions import Expression, column
from sparselmm.design.factors import representatives
from sparselmm.design.formula import Grouping, grouping_name
from sparselmm.design.frame import Table, compared_names, is_arithmetic, is_row_wise
from sparselmm.design.summary import Variables
from sparselmm.distributed.keys import keys_of, scrambled
from sparselmm.distributed.subjects import Subjects
from sparselmm.distributed.tasks import reduced, total
from sparselmm.errors import InputError
from sparselmm.means.margins import margin_columns
from sparselmm.messages import few

SAMPLE_ROWS = 2**16  # about so many are drawn at random; one for each level comes besides
MOST_DASK_LEVELS = 10_000  # of a factor, since the sample holds a subject for each
_COLUMNS_SHOWN = 12  # in a message


def sample_of(variables: Variables, subjects: Subjects) -> pd.DataFrame:
    """A random sample, and enough subjects besides that it has every level of every factor, and the earliest dates."""
    share = SAMPLE_ROWS / max(sum(subjects.lengths), 1)
    outermost = subjects.outermost

    def chosen(table: Table) -> Ints:
        # By the hash of a subject's label, or of a row's values, so that the same are drawn at each reduction.
        keys = keys_of(table, outermost or tuple(map(column, table.columns)))
        threshold = (2 * share - 1) * 2.0**63  # that share of the range of int64 lies below it
        drawn = np.flatnonzero(scrambled(keys) < threshold)[: 2 * SAMPLE_ROWS]
        levels = [_row_of_each_level(grouping, table) for grouping in dict.fromkeys(_factors(variables, table))]
        dates = [extremes(values) for values in _dates(variables, table)]
        return np.concatenate([[0], drawn, *levels, *dates]).astype(np.intp)

    sample = collect(variables, subjects, chosen)
    if sample is None:
        raise InputError(f"The data have no rows with a value in each of {few(variables.columns, _COLUMNS_SHOWN)}.")
    return sample


def _factors(variables: Variables, table: Table) -> Iterator[Grouping]:
    """The factors for whose levels the model has parameters, or by which marginal means count the rows."""
    for variable in variables.values:
        if _is_factor(variable, table):
            yield (variable,)
    if variables.outcome == "categories":
        yield (variables.formula.response,)
    counted = [*variables.formula.offsets, *variables.formula.fixed.variables]
    if variables.residual is None:
        counted += [variable for terms in variables.terms for variable in terms.variables]
    for name in margin_columns(counted, table.columns)[0]:
        yield (column(name),)
    yield from (spec.by for spec in variables.formula.random if spec.by)
    for axis in variables.axes:
        if axis.by:
            yield axis.by
        if axis.request.reads == "labels" or axis.request.needs_levels:
            yield axis.coordinates
    # Labels that are only compared, as in I(arm == "B"), are checked for misspellings too.
    for name in variables.columns_of(variables.values):
        if _is_compared(name, variables, table):
            yield (column(name),)


def _is_compared(name: str, variables: Variables, table: Table) -> bool:
    return is_labels(table.columns[name]) and any(name in compared_names(variable) for variable in variables.values)


def _dates(variables: Variables, table: Table) -> Iterator[pd.Series]:
    for variable in variables.values:
        if _is_one_column(variable, table) and is_dates(table.series(variable)):
            yield table.series(variable)


def extremes(values: pd.Series) -> list[int]:
    """The rows of the least and the greatest; for dates also by the hour, which decides whether days are whole."""
    if is_labels(values):
        return []
    orderings = [values]
    if is_dates(values):
        clock = values.dt.tz_localize(None)
        orderings.append(clock - clock.dt.normalize())
    return [int(row) for ordering in orderings for row in (ordering.array.argmin(), ordering.array.argmax())]


def _is_factor(variable: Expression, table: Table) -> bool:
    return variable.makes_labels or (_is_one_column(variable, table) and is_labels(table.series(variable)))


def _is_one_column(variable: Expression, table: Table) -> bool:
    return not isinstance(table.evaluate(variable), dict)


def _codes(variable: Expression, table: Table) -> Ints:
    """The labels go unchecked here: they are judged when those of all the partitions are together."""
    return pd.factorize(table.series(variable), sort=True)[0]


def _row_of_each_level(variables: tuple[Expression, ...], table: Table) -> Ints:
    codes, *others = (_codes(variable, table) for variable in variables)
    for other in others:
        codes = meet(codes, other)
    count = int(codes.max()) + 1
    if count > MOST_DASK_LEVELS:
        raise InputError(
            f"{grouping_name(variables)} has more than {MOST_DASK_LEVELS:,} levels, and on Dask a factor, a "
            "visit or a stratum may have no more. Merge its levels, make it the group of a random term, "
            "or convert it to numbers."
        )
    return representatives(codes, count)


def collect(variables: Variables, subjects: Subjects, choose: Callable[[Table], Ints]) -> pd.DataFrame | None:
    """The used rows of the subjects in which some row is chosen, or None if there are none.

    The choice is made in each partition, and again each time that the chosen of several are joined.
    """
    outermost = subjects.outermost
    labels = set(variables.columns) - set(variables.columns_of(variables.values))

    def chosen(frame: pd.DataFrame) -> pd.DataFrame | None:
        table = variables.table(frame)
        if not len(table):
            return None
        rows = choose(table)
        if not len(rows):
            return None
        keys = keys_of(table, outermost)
        of_chosen_subject = pd.Index(keys).isin(pd.unique(keys[rows]))
        some = frame.take(table.rows.used[of_chosen_subject])
        trimmed = {name: some[name].cat.remove_unused_categories() for name in labels if _is_long(some, name)}
        return some.assign(**trimmed)

    return reduced(chosen, subjects.frames, lambda some: chosen(concat(some)))


def _is_long(frame: pd.DataFrame, name: str) -> bool:
    """Whether this is a category with more labels than rows, as one of all the subjects is."""
    return name in frame and is_category(frame[name]) and len(frame[name].cat.categories) > len(frame)


def not_row_wise(variables: Variables, subjects: Subjects) -> list[str]:
    """The labels of the variables that read other rows in some partition.

    A function may do so only for some rare rows, which the sample need not have.
    """
    doubtful = [
        one for one in dict.fromkeys(variables.uses) if not is_arithmetic(one, variables.columns, variables.context)
    ]

    def of_frame(frame: pd.DataFrame) -> list[str]:
        table = variables.table(frame)
        return [variable.label for variable in doubtful if len(table) and not is_row_wise(variable, table)]

    return total(of_frame, subjects.frames) if doubtful else []


def refuse_other_rows(labels: Sequence[str]) -> None:
    if labels:
        raise InputError(
            f"The value of {labels[0]} at one row depends on the other rows, so each partition would give its own. "
            "Use center() or scale(), which are made global, or precompute the column."
        )
