"""The model without its random effects: a start for β, and the test of whether β has an estimate at all."""

from dataclasses import dataclass

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.likelihood.generalised.families import Family
from sparselmm.likelihood.part import Part, Source


@dataclass(frozen=True)
class PlainFit:
    beta: Floats
    escape: Floats | None  # a direction along which no row's likelihood falls, and some rise for ever


def plain_fit(source: Source, family: Family, basis: Floats) -> PlainFit:
    """Newton's method for β = basis · coefficients."""

    def at(beta: Floats) -> tuple[float, Floats, Floats]:
        def sums(part: Part) -> tuple[float, Floats, Floats]:
            rows, x = part.observations, part.data[:, :-1]
            assert rows.trials is not None
            eta = x @ beta if rows.offset is None else x @ beta + rows.offset
            first, second, _ = family.slopes(rows.y, rows.trials, eta)
            return family.log_density(rows.y, rows.trials, eta)[0].sum(), first @ x, (x.T * -second) @ x

        value, gradient, information = source.sum(sums)
        return value, gradient @ basis, basis.T @ information @ basis

    def offsets(part: Part) -> tuple[Floats]:
        rows = part.observations
        return (np.zeros(len(basis)) if rows.offset is None else rows.offset @ part.data[:, :-1],)

    # X's columns are orthonormal, so this start takes out as much of the offset as they can.
    beta = -basis @ (source.sum(offsets)[0] @ basis) / source.rows
    value, gradient, information = at(beta)
    for _ in range(200):
        values, axes = np.linalg.eigh(information)
        step = axes @ (gradient @ axes / np.maximum(values, 1e-15 * values.max(initial=0) + 1e-300))
        gain, step = gradient @ step, basis @ step
        if gain < 1e-9 or np.abs(step).max() < 1e-7:
            break
        for shrink in min(
            1, 5 / np.linalg.norm(step) + 0.1 * np.linalg.norm(beta) / np.linalg.norm(step)
        ) * 0.5 ** np.arange(30):
            if (trial := at(beta + shrink * step))[0] > value - 1e-13 * abs(value):
                beta, (value, gradient, information) = beta + shrink * step, trial
                break
        else:
            break
    return PlainFit(beta, next((way for way in (step, beta) if _escapes(source, family, way)), None))


def _escapes(source: Source, family: Family, direction: Floats) -> bool:
    def extremes(part: Part) -> tuple[float, float]:
        rows, change = part.observations, part.data[:, :-1] @ direction
        assert rows.trials is not None
        low, high = family.at_limits(rows.y, rows.trials)
        help_ = np.where(low, -change, np.where(high, change, -np.abs(change)))
        return help_.min(), help_.max()

    worst, best = np.array(list(source.map(extremes))).T
    return bool(best.max() > 1e-3 and worst.min() > -1e-6 * best.max())
