"""The model without its random effects: a start for β, and the test of whether β has an estimate at all."""

from dataclasses import dataclass

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.likelihood.generalised.families import Family
from sparselmm.likelihood.generalised.mode import fixed_part, outcomes
from sparselmm.likelihood.part import Part, Source

_MOST_STEPS = 200


@dataclass(frozen=True)
class PlainFit:
    beta: Floats
    root: Floats  # of its covariance
    escape: Floats | None  # a direction along which no row's likelihood falls, and some rise for ever

    @property
    def sharp(self) -> bool:
        """Whether the rows pin β down in every direction, on the scale of X's basis."""
        return self.escape is None and bool(np.linalg.svd(self.root, compute_uv=False).max(initial=0) < 3)


def plain_fit(source: Source, family: Family, basis: Floats) -> PlainFit:
    """Newton's method for β in the span of an orthonormal basis."""

    def at(beta: Floats, root: Floats) -> tuple[float, Floats, Floats]:
        def sums(part: Part) -> tuple[float, Floats, Floats]:
            (y, trials), eta, x = outcomes(part), fixed_part(part, beta), root.T @ part.data[:, :-1].T
            first, second, _ = family.slopes(y, trials, eta)
            return family.log_density(y, trials, eta)[0].sum(), x @ first, (x * -second) @ x.T

        return source.sum(sums)

    # X's columns are orthonormal, so this start takes out as much of the offset as they can.
    (offsets,) = source.sum(lambda part: (fixed_part(part, np.zeros(len(basis))) @ part.data[:, :-1],))
    beta, root = -basis @ (offsets @ basis) / source.rows, basis
    value, gradient, information = at(beta, root)
    for _ in range(_MOST_STEPS):
        # Each step whitens the columns for the next, so that an outlying row does not square their condition.
        values, axes = np.linalg.eigh(information)
        whitener = axes / np.sqrt(np.maximum(values, 1e-14 * values.max(initial=0) + 1e-100))
        root, gradient = root @ whitener, gradient @ whitener
        step = root @ gradient
        if not gradient @ gradient > 1e-11 or np.abs(step).max() < 1e-8:
            break
        longest = min(1, (5 + np.linalg.norm(beta)) / np.linalg.norm(step))
        for shrink in longest * 0.5 ** np.arange(30):
            if (trial := at(beta + shrink * step, root))[0] > value - 1e-13 * abs(value):
                beta, (value, gradient, information) = beta + shrink * step, trial
                break
        else:
            break
    return PlainFit(beta, root, _escape(source, family, beta, step))


def _escape(source: Source, family: Family, beta: Floats, step: Floats) -> Floats | None:
    """Under complete separation β itself leads away. Under quasi-complete, Newton's last step does."""

    def extremes(part: Part) -> tuple[float, float, float]:
        (y, trials), changes = outcomes(part), np.array([beta, step]) @ part.data[:, :-1].T
        low, high = family.at_limits(y, trials)
        along_beta, along_step = np.where(low, -changes, np.where(high, changes, -np.abs(changes)))
        # A row far out moves a long way under any step. It is no evidence, since it has nothing left to gain.
        live = np.abs(family.slopes(y, trials, fixed_part(part, beta))[0]) > 1e-40
        return along_beta.min(), along_step.min(), -along_step[live].max(initial=0)

    margin, worst, best = np.min(list(source.map(extremes)), axis=0) * [1, 1, -1]
    return step if best > 1e-3 and worst > -1e-7 * best else beta if margin > 1e-6 else None
