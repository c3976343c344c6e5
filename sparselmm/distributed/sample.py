"""Some whole subjects, brought to the client: the levels of the factors are learnt from them, and searches start there."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
from dask.dataframe.dispatch import concat

from sparselmm.arrays import Ints
from sparselmm.design.columns import is_category, is_dates, is_labels
from sparselmm.design.expressions import Expression, column
from sparselmm.design.factors import representatives
from sparselmm.design.formula import Grouping
from sparselmm.design.frame import Table, compared_names, is_arithmetic, is_row_wise
from sparselmm.design.summary import Variables
from sparselmm.distributed.keys import grouping_name, keys_of, scrambled
from sparselmm.distributed.subjects import Subjects
from sparselmm.distributed.tasks import reduced, total
from sparselmm.errors import InputError
from sparselmm.means.margins import margin_columns
from sparselmm.messages import few
from sparselmm.partitions import meet

SAMPLE_ROWS = 2**16  # about so many are drawn at random; one for each level comes besides
MOST_DASK_LEVELS = 10_000


def sample_of(variables: Variables, subjects: Subjects) -> pd.DataFrame:
    """A random sample, and enough subjects besides that it has every level of every factor, and the earliest dates."""
    share = SAMPLE_ROWS / max(sum(subjects.lengths), 1)
    outermost = subjects.outermost

    def chosen(table: Table) -> Ints:
        # By the hash of a subject's label, or of a row's values, so that the same are drawn at each reduction.
        keys = keys_of(table, outermost or tuple(map(column, table.columns)))
        drawn = np.flatnonzero(scrambled(keys) < (2 * share - 1) * 2.0**63)[: 2 * SAMPLE_ROWS]
        levels = [_of_cells(grouping, table) for grouping in dict.fromkeys(_factors(variables, table))]
        dates = [extremes(values) for values in _dates(variables, table)]
        return np.concatenate([[0], drawn, *levels, *dates]).astype(np.intp)

    if (sample := collect(variables, subjects, chosen)) is None:
        raise InputError(f"The data have no rows with a value in each of {few(variables.columns, 12)}.")
    return sample


def _factors(variables: Variables, table: Table) -> Iterator[Grouping]:
    """Those for whose levels the model has parameters, or by which means count the rows."""
    yield from ((variable,) for variable in variables.values if _is_factor(variable, table))
    yield from ((column(name),) for name in margin_columns(variables.formula, table.columns)[0])
    for axis in variables.axes:
        if axis.by:
            yield axis.by
        if axis.request.reads == "labels" or axis.request.needs_levels:
            yield axis.coordinates
    # Labels that are only compared, as in I(arm == "B"), are checked for misspellings too.
    yield from (
        (column(name),) for name in variables.columns_of(variables.values) if _is_compared(name, variables, table)
    )


def _is_compared(name: str, variables: Variables, table: Table) -> bool:
    return is_labels(table.columns[name]) and any(name in compared_names(variable) for variable in variables.values)


def _dates(variables: Variables, table: Table) -> Iterator[pd.Series]:
    for variable in variables.values:
        if not isinstance(table.evaluate(variable), dict) and is_dates(values := table.series(variable)):
            yield values


def extremes(values: pd.Series) -> list[int]:
    """The least and the greatest; for dates also by the hour, which decides whether their days are whole."""
    if is_labels(values):
        return []
    hours = [(clock := values.dt.tz_localize(None)) - clock.dt.normalize()] if is_dates(values) else []
    return [int(row) for one in (values, *hours) for row in (one.array.argmin(), one.array.argmax())]


def _is_factor(variable: Expression, table: Table) -> bool:
    return variable.makes_labels or (
        not isinstance(table.evaluate(variable), dict) and is_labels(table.series(variable))
    )


def _codes(variable: Expression, table: Table) -> Ints:
    """The labels go unchecked here: they are judged when those of all the partitions are together."""
    return pd.factorize(table.series(variable), sort=True)[0]


def _of_cells(variables: tuple[Expression, ...], table: Table) -> Ints:
    codes, *others = (_codes(variable, table) for variable in variables)
    for other in others:
        codes = meet(codes, other)
    if (count := int(codes.max()) + 1) > MOST_DASK_LEVELS:
        raise InputError(
            f"{grouping_name(variables)} has more than {MOST_DASK_LEVELS:,} levels, and on Dask a factor, a "
            "visit or a stratum may have no more. Merge its levels, make it the group of a random term, "
            "or convert it to numbers."
        )
    return representatives(codes, count)


def collect(variables: Variables, subjects: Subjects, choose: Callable[[Table], Ints]) -> pd.DataFrame | None:
    """The used rows of the subjects in which some row is chosen: from each partition, and again from those."""
    outermost = subjects.outermost
    labels = set(variables.columns) - set(variables.columns_of(variables.values))

    def chosen(frame: pd.DataFrame) -> pd.DataFrame | None:
        table = variables.table(frame)
        if not len(table) or not len(rows := choose(table)):
            return None
        keys = keys_of(table, outermost)
        some = frame.take(table.rows.used[pd.Index(keys).isin(pd.unique(keys[rows]))])
        unused = {name: some[name].cat.remove_unused_categories() for name in labels if _is_long(some, name)}
        return some.assign(**unused)

    return reduced(chosen, subjects.frames, lambda some: chosen(concat(some)))


def _is_long(frame: pd.DataFrame, name: str) -> bool:
    """Whether this is a category with more labels than rows, as one of all the subjects is."""
    return name in frame and is_category(frame[name]) and len(frame[name].cat.categories) > len(frame)


def not_row_wise(variables: Variables, subjects: Subjects) -> list[str]:
    """A function may read other rows only for some rare ones, which the pilot need not have."""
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
