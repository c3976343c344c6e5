"""Fixed factors that are nested in others, as clinics are in countries, and the weights of their combinations."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from sparselmm.arrays import Floats, Ints


@dataclass(frozen=True, eq=False)
class Nesting:
    """A factor is nested in an outer one if it has more levels, and each of them occurs with one outer level only.

    Labels that recur under several outer levels are crossed with them, so a missing combination is an empty cell.
    """

    levels: Mapping[str, pd.Index] = field(default_factory=dict)  # of the nested and the outer factors
    # Nested factor -> outer factor -> for each nested level the position of its outer level; -1 if that is left out.
    outer: Mapping[str, Mapping[str, Ints]] = field(default_factory=dict)

    @classmethod
    def of(cls, levels: Mapping[str, pd.Index], positions: Mapping[str, Ints]) -> "Nesting":
        """`positions` gives each factor's level in each cell that has rows."""
        outer: dict[str, dict[str, Ints]] = {}
        for inner, inner_levels in levels.items():
            coarser = [name for name in levels if 1 < len(levels[name]) < len(inner_levels)]
            for name in coarser:
                own = np.full(len(inner_levels), -1)
                own[positions[inner]] = positions[name]
                if (own[positions[inner]] == positions[name]).all():
                    outer.setdefault(inner, {})[name] = own
        return cls._linked(levels, outer)

    @classmethod
    def _linked(cls, levels: Mapping[str, pd.Index], outer: Mapping[str, Mapping[str, Ints]]) -> "Nesting":
        outer = {inner: own for inner, own in outer.items() if own}
        linked = {*outer, *(name for own in outer.values() for name in own)}
        return cls({name: labels for name, labels in levels.items() if name in linked}, outer)

    def at(self, levels: Mapping[str, pd.Index]) -> "Nesting":
        """Among these factors alone, and with these of their levels, in this order."""

        def moved(inner: str, name: str) -> Ints:
            old_inner = self.levels[inner].get_indexer(levels[inner])
            old_outer = self.outer[inner][name][old_inner]
            new_positions = levels[name].get_indexer(self.levels[name])
            return np.asarray(new_positions[old_outer])

        kept = [inner for inner in self.outer if inner in levels]
        outer = {inner: {name: moved(inner, name) for name in self.outer[inner] if name in levels} for inner in kept}
        return self._linked(levels, outer)

    def renamed(self, names: Mapping[str, str]) -> "Nesting":
        outer = {names[inner]: {names[name]: own[name] for name in own} for inner, own in self.outer.items()}
        return Nesting({names[name]: labels for name, labels in self.levels.items()}, outer)

    def with_outer(self, names: Collection[str]) -> frozenset[str]:
        return frozenset(names).union(*(self.outer.get(name, ()) for name in names))

    def shares(self, names: Sequence[str], given: Iterable[str] = ()) -> Floats:
        """The relative weights of these factors' combinations.

        An outer level's weight is shared equally among the levels nested in it. The `given` factors are not averaged
        over, so a level of theirs keeps the whole weight.
        """
        axes = list(self.levels)
        whole = self.with_outer([name for name in given if name in self.outer])
        joint = np.ones([len(labels) for labels in self.levels.values()])
        for inner, outer in self.outer.items():
            axis = axes.index(inner)
            belongs = [
                along_axes(np.equal.outer(own, np.arange(len(self.levels[name]))), [inner, name], axes)
                for name, own in outer.items()
            ]
            occurs = reduce(np.logical_and, belongs)
            if inner in whole:
                joint *= occurs
                continue
            # An empty cell of crossed outer factors keeps its weight, and so makes a mean inestimable.
            crossed = reduce(np.logical_and, [one.any(axis, keepdims=True) for one in belongs])
            occurs = np.where(occurs.any(axis, keepdims=True), occurs, crossed)
            joint *= occurs / np.maximum(occurs.sum(axis, keepdims=True), 1)
        margin = joint.sum(tuple(axis for axis, name in enumerate(axes) if name not in names))
        return np.asarray(along_axes(margin, [name for name in axes if name in names], names))

    def cells(self) -> tuple[dict[str, Ints], Floats]:
        """Each factor's level in each combination that has weight, and those weights. Without nesting there is one."""
        if not self.levels:
            return {}, np.ones(1)
        shares = self.shares(list(self.levels))
        return dict(zip(self.levels, np.nonzero(shares), strict=True)), shares[shares > 0]


def along_axes(values: Any, names: Sequence[str], axes: Sequence[str]) -> Any:
    """An array over `names`, laid out to broadcast against one over `axes`."""
    values = np.transpose(values, np.argsort([axes.index(name) for name in names]))
    return np.expand_dims(values, tuple(place for place, name in enumerate(axes) if name not in names))
