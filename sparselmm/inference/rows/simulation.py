"""Draws of a model's responses. They cost what one pass of the likelihood does: O(rows) under a band."""

from collections.abc import Iterator

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.model import CovarianceModel
from sparselmm.likelihood.generalised.families import Family
from sparselmm.likelihood.observations import Observations
from sparselmm.likelihood.part import Source

_BATCH_ENTRIES = 2**22


class Sampler:
    """Turns independent standard normals into Zb + ε, or without `errors` into Zb, at any value of the parameters."""

    def __init__(self, rows: Observations, model: CovarianceModel, errors: bool, solver: str) -> None:
        self._rows, self._source = rows, Source.of(rows, model, solver) if errors else None
        self._groupings = {i: rows.groupings[i] for i in (model.low_rank if errors else range(len(model.effects)))}
        sizes = [(one.codes.max() + 1) * one.values.shape[1] for one in self._groupings.values()]
        self._edges = np.cumsum([len(rows) * errors, *sizes])
        self.size = int(self._edges[-1])  # the normals that one draw takes

    def colour(self, model: CovarianceModel, normals: Floats) -> Floats:
        """From (size, draws) to (rows, draws)."""
        own, *shared = np.split(normals, self._edges[:-1])
        total = np.zeros((len(self._rows), normals.shape[1]))
        for part in self._source.parts if self._source else ():
            taken, own = np.split(own, [len(part.rows)])
            total[part.rows] = part.blocks.at(model.block_kernel, model.block_parameters).colour(taken)
        for (index, grouping), spherical in zip(self._groupings.items(), shared, strict=True):
            loads = model.effects[index].roots[0].T @ grouping.columns
            for column, levels in zip(loads, np.split(spherical, len(loads)), strict=True):
                total += column[:, None] * levels[grouping.codes]
        return total


def responses(
    rows: Observations,
    model: CovarianceModel,
    family: Family | None,
    fixed: Floats,
    solver: str,
    count: int,
    random: np.random.Generator,
) -> Iterator[Floats]:
    """One draw after another around `fixed`, which is Xβ with any offset. The first ones do not depend on `count`."""
    sampler, (for_normals, for_outcomes) = Sampler(rows, model, family is None, solver), random.spawn(2)
    step = max(_BATCH_ENTRIES // len(rows), 1)
    for start in range(0, count, step):
        normals = for_normals.standard_normal((min(step, count - start), sampler.size))
        for eta in fixed + sampler.colour(model, normals.T).T:
            if family is None:
                yield eta
            else:
                assert rows.trials is not None
                yield family.draw(for_outcomes, rows.trials, family.link.mean(eta))
