"""Kenward and Roger's (1997) adjusted covariance and scaled F, in the linear form: without second derivatives of V.

Their double sums over pairs of parameters, weighted by Cov(θ̂), are single sums along a square root of it.
"""

from dataclasses import dataclass

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.inference.distributions.sampling import Sampling
from sparselmm.inference.distributions.sensitivity import Sensitivity
from sparselmm.likelihood.gaussian import GaussianPoint
from sparselmm.likelihood.part import Part

_CELLS = 2**24  # rows × fixed effects × directions at a time


def adjusted_covariance(point: GaussianPoint, sensitivity: Sensitivity) -> Floats:
    """Φ + 2 Σ (Φ wᵀV⁻¹w Φ − Φ′Φ⁻¹Φ′), where w = V′V⁻¹X."""
    model, directions, size = point.model, sensitivity.directions, len(point.coefficients)

    def squares(part: Part) -> tuple[Floats]:
        marginal, total = part.marginal(model), np.zeros((size, size))
        solved = np.ascontiguousarray(marginal.data.solved.T[:-1])
        scores = [None] * size if marginal.incidence is None else marginal.factor.scores(marginal.spherical).T[:-1]
        step = max(_CELLS // max(solved.size, 1), 1)
        for first in range(0, directions.shape[1], step):
            some = directions[:, first : first + step].T
            moved = np.empty((len(some), *solved.shape))
            for column, (vector, own) in enumerate(zip(solved, scores, strict=True)):
                moved[:, column] = some @ marginal.derivatives_times(vector, own).T
            for columns in moved:
                split = marginal.split(np.ascontiguousarray(columns.T))
                total += split.inner(split)
        return (total,)

    covariance, slopes = point.coefficient_covariance, sensitivity.slopes
    if not size:
        return covariance
    excess = covariance @ point.likelihood.source.sum(squares)[0] @ covariance
    excess -= (slopes @ np.linalg.solve(covariance, slopes)).sum(axis=0)
    return covariance + excess + excess.T


@dataclass(frozen=True)
class KenwardRoger(Sampling):
    unadjusted: Floats
    slopes: Floats

    def _joint_reference(self, contrasts: Floats, independent: Floats) -> tuple[float, float]:
        working, rank = independent @ self.basis, len(independent)
        relative = np.linalg.solve(working @ self.unadjusted @ working.T, working @ self.slopes @ working.T)
        a1, a2 = np.square(np.einsum("dll->d", relative)).sum(), np.einsum("dlm,dml->", relative, relative)
        # The general form is built to give two exact tests, but is 0/0 where they have 2 degrees of freedom.
        if rank * a2 - a1 <= 1e-10 * a1:  # analysis of variance: one variance scales all the contrasts
            return 1, float(2 * rank / a2)
        if abs((rank + 1) * a1 - 2 * a2) <= 1e-6 * a2 and (df := 2 * rank / a1 - rank + 1) > 0:  # Hotelling's T²
            return float(df / (df + rank - 1)), float(df)
        b = (a1 + 6 * a2) / (2 * rank)
        g = ((rank + 1) * a1 - (rank + 4) * a2) / ((rank + 2) * a2)
        c1, c2, c3 = np.array([g, rank - g, rank + 2 - g]) / (3 * rank + 2 * (1 - g))
        mean = 1 / (1 - a2 / rank)
        variance = 2 / rank * (1 + c1 * b) / ((1 - c2 * b) ** 2 * (1 - c3 * b))
        df = 4 + (rank + 2) / (rank * variance / (2 * mean**2) - 1)
        scale = df / (mean * (df - 2))
        return (float(scale), float(df)) if df > 0 and scale > 0 else (np.nan, np.nan)  # no F has these moments
