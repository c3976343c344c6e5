"""Where a response is predicted perfectly, by fixed terms or by random ones, so that some estimate is infinite."""

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.likelihood.generalised.families import Family
from sparselmm.likelihood.generalised.mode import outcomes
from sparselmm.likelihood.generalised.objective import GeneralisedPoint
from sparselmm.likelihood.generalised.plain import plain_fit
from sparselmm.likelihood.part import Part, Source


def fewest_columns(source: Source, family: Family, triangle: Floats, escape: Floats) -> list[int]:
    """Columns of the user's X, which is the engine's times `triangle`, that show the separation with none to spare."""
    shares = np.abs(np.linalg.solve(triangle, escape)) * np.linalg.norm(triangle, axis=0)
    needed = [int(index) for index in np.argsort(shares) if shares[index] > 1e-6 * shares.max()]
    for index in list(needed):
        fewer = [other for other in needed if other != index]
        if fewer and plain_fit(source, family, np.linalg.qr(triangle[:, fewer])[0]).escape is not None:
            needed = fewer
    return sorted(needed)


def is_binary(source: Source, family: Family) -> bool:
    """Whether each row is one trial with two outcomes."""

    def binary(part: Part) -> bool:
        y, trials = outcomes(part)
        return bool(np.logical_or(*family.at_limits(y, trials)).all() and trials.max() == 1)

    return all(source.map(binary))


def separated_by_levels(source: Source, family: Family, grouping: int) -> bool:
    """Whether each level's rows are all at one limit, to which one of its effects can take them together."""

    def exceptions(part: Part) -> tuple[int, Floats, Floats]:
        own = part.observations.groupings[grouping]
        sizes, low, high = (np.bincount(own.codes, weights) for weights in (None, *family.at_limits(*outcomes(part))))
        return int(np.sum((low < sizes) & (high < sizes))), (own.values < 0).sum(axis=0), (own.values > 0).sum(axis=0)

    mixed, negative, positive = source.sum(exceptions)
    return not mixed and bool(np.any((negative == 0) != (positive == 0)))


def separated_at_modes(point: GeneralisedPoint) -> bool:
    """Whether the fixed and the random effects together put every row on the side of its own limit."""
    conditions = point.conditions

    def separated(part: Part) -> bool:
        mode = conditions.mode(part)
        low, high = conditions.family.at_limits(mode.y, mode.trials)
        return bool(np.all(low | high) and mode.eta[low].max(initial=-np.inf) < mode.eta[high].min(initial=np.inf))

    return all(point.likelihood.source.map(separated))
