"""Partitions that hold whole subjects, and the way back from their rows to the input's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from sparselmm.arrays import Floats, Ints
from sparselmm.design.formula import Grouping
from sparselmm.design.summary import Variables, distinct
from sparselmm.distributed.inputs import Input, as_table
from sparselmm.distributed.keys import grouping_name, keys_of, scrambled
from sparselmm.distributed.tasks import Pieces, each, gathered, persisted
from sparselmm.errors import InputError

_KEY, _PIECE, _PLACE, _VALUE = (f"__sparselmm_{name}__" for name in ("key", "piece", "place", "value"))


@dataclass(frozen=True)
class Subjects:
    input: Input
    frames: Pieces  # no level of any group, and no cluster, is in two of them
    outermost: Grouping  # each of the model's groups lies within it
    lengths: tuple[int, ...]  # of the input's partitions
    shuffled: bool

    @classmethod
    def of(cls, data: Input, variables: Variables) -> "Subjects":
        outermost = _outermost(data, variables, variables.groups)
        whole = _outermost(data, variables, distinct([outermost, variables.named.get("cluster", ())]))
        frames = data.frames(variables.columns_of(whole) or None)

        def keys(frame: pd.DataFrame) -> Ints:
            return keys_of(variables.table(frame, whole), whole)

        lengths, ranges = zip(*gathered(lambda frame: (len(frame), _range(keys(frame))), frames), strict=True)
        apart = all(first[1] < second[0] for first, second in pairwise(sorted(filter(None, ranges))))
        if apart or not whole or len(set(_count_levels(frames, keys))) == 1:
            return cls(data, data.frames(), outermost, lengths, shuffled=False)
        return cls(data, _shuffle(data, variables, whole), outermost, lengths, shuffled=True)

    def per_row(self, function: Callable[..., Floats], *others: Sequence[Any]) -> Pieces:
        """Lazy values for the rows of each of the input's partitions, from a function of whole subjects."""
        if not self.shuffled:
            return each(function, self.frames, *others)

        def placed(frame: pd.DataFrame, *rest: Any) -> pd.DataFrame:
            return frame[[_PIECE, _PLACE]].reset_index(drop=True).assign(**{_VALUE: function(frame, *rest)})

        meta = pd.DataFrame({_PIECE: [0], _PLACE: [0], _VALUE: [0.0]}).iloc[:0]
        home = as_table(each(placed, self.frames, *others), meta)
        home = home.set_index(_PIECE, divisions=list(range(len(self.lengths) + 1)))
        return each(lambda frame: frame.sort_values(_PLACE)[_VALUE].to_numpy(), home.to_delayed())


def _range(keys: Ints) -> tuple[int, ...]:
    return (int(keys.min()), int(keys.max())) if len(keys) else ()


def _count_levels(frames: Pieces, keys: Callable[[pd.DataFrame], Ints]) -> tuple[int, int]:
    """The distinct keys in all the data, and the sum of those in each partition."""
    own = persisted(each(lambda frame: pd.DataFrame({_KEY: pd.unique(keys(frame))}), frames))
    met = as_table(own, pd.DataFrame({_KEY: np.zeros(0, np.int64)})).shuffle(_KEY, ignore_index=True)
    return sum(gathered(lambda frame: frame[_KEY].nunique(), met.to_delayed())), sum(gathered(len, own))


def _outermost(data: Input, variables: Variables, groupings: Sequence[Grouping]) -> Grouping:
    """The grouping within whose levels those of all the others lie."""
    if not groupings:
        return ()
    if shared := tuple(variable for variable in groupings[0] if all(variable in other for other in groupings)):
        return shared

    def count(grouping: Grouping) -> int:
        return _count_levels(data.frames(), lambda frame: keys_of(variables.table(frame), grouping))[0]

    counts = {grouping: count(grouping) for grouping in groupings}
    outer = min(counts, key=counts.__getitem__)
    for inner in groupings:
        if not set(outer) <= set(inner) and count((*outer, *inner)) > counts[inner]:
            first, second = grouping_name(outer), grouping_name(inner)
            raise InputError(
                f"The groups {first} and {second} cross: some level of {second} has rows in several of {first}. "
                f"On Dask all random terms, residual blocks and clusters must be nested. If {second} is numbered "
                f"within {first}, write {first}:{second}. Otherwise make one a fixed term, or fit in memory after "
                ".compute()."
            )
    return outer


def _shuffle(data: Input, variables: Variables, whole: Grouping) -> Pieces:
    def tagged(frame: pd.DataFrame, piece: int) -> pd.DataFrame:
        table, places = variables.table(frame, whole), np.arange(len(frame))
        keys = scrambled(places)  # rows with no subject may go anywhere
        keys[table.rows.used] = keys_of(table, whole)
        return frame.assign(**{_KEY: keys, _PIECE: piece, _PLACE: places})

    frames = data.frames()
    meta = data.table._meta.assign(**{_KEY: 0, _PIECE: 0, _PLACE: 0})
    table = as_table(each(tagged, frames, range(len(frames))), meta, verify=False)
    # Rows arrive in any order, and a partition that is made again must give the same sums.
    return persisted(each(lambda frame: frame.sort_values([_PIECE, _PLACE]), table.shuffle(_KEY).to_delayed()))
