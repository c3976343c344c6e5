"""Kenward and Roger's (1997) adjusted covariance and scaled F, in the linear form: without second derivatives of V.

Their double sums over pairs of parameters, weighted by Cov(θ̂), are single sums along a square root of it.
"""

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.engine.chunks import Chunk
from sparselmm.engine.gaussian import GaussianPoint
from sparselmm.inference.information import Sensitivity

_CELLS = 2**24  # rows × fixed effects × directions at a time


def adjusted_covariance(point: GaussianPoint, sensitivity: Sensitivity) -> Floats:
    """Φ + 2 Σ (Φ wᵀV⁻¹w Φ − Φ′Φ⁻¹Φ′), where w = V′V⁻¹X."""
    model, directions, size = point.model, sensitivity.directions, len(point.coefficients)

    def squares(chunk: Chunk) -> tuple[Floats]:
        marginal, total = chunk.marginal(model), np.zeros((size, size))
        solved = np.ascontiguousarray(marginal.data.solved.T[:-1])
        scores = [None] * size if marginal.z_matrix is None else marginal.factor.scores(marginal.spherical).T[:-1]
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
    excess = covariance @ point.likelihood.chunks.sum(squares)[0] @ covariance
    excess -= (slopes @ np.linalg.solve(covariance, slopes)).sum(axis=0)
    return covariance + excess + excess.T
