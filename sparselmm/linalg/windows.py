"""Loops over many small windows, each a row with its neighbours. A window's first `counts` neighbours are present.

A Cholesky factor is held row by row without its upper half, and with the reciprocals of its diagonal.
"""

import numpy as np

from sparselmm.arrays import Floats, Ints
from sparselmm.linalg.compiled import compiled


@compiled
def _solve(factor: Floats, count: int, vector: Floats) -> None:
    """Overwrite the first `count` entries with their solution, and the other neighbours' with zeros."""
    for i in range(count):
        start = i * (i + 1) // 2
        total = vector[i]
        for j in range(i):
            total -= factor[start + j] * vector[j]
        vector[i] = total * factor[start + i]
    for i in range(count - 1, -1, -1):
        start = i * (i + 1) // 2
        vector[i] *= factor[start + i]
        for j in range(i):
            vector[j] -= factor[start + j] * vector[i]
    vector[count:-1] = 0


@compiled
def regress(covariances: Floats, counts: Ints, factors: Floats, filters: Floats, variances: Floats) -> None:
    """Regress each window's last row on the others. It fills their factors, (−slopes, 1), and the variance left."""
    for window in range(len(covariances)):
        covariance, factor, weights = covariances[window], factors[window], filters[window]
        for i in range(counts[window]):
            start = i * (i + 1) // 2
            for j in range(i + 1):
                other = j * (j + 1) // 2
                total = covariance[i, j]
                for k in range(j):
                    total -= factor[start + k] * factor[other + k]
                if j < i:
                    factor[start + j] = total * factor[other + j]
                else:
                    factor[start + i] = 1 / np.sqrt(total) if total > 0 else np.nan
        weights[:] = -covariance[-1]
        _solve(factor, counts[window], weights)
        weights[-1] = 1
        total = 0.0
        for j in range(len(weights)):
            total += weights[j] * covariance[-1, j]
        variances[window] = total


@compiled
def solve_each(factors: Floats, counts: Ints, vectors: Floats) -> None:
    """Solve for each of (m, windows, size) vectors, in place, with the covariance of that window's neighbours."""
    for window in range(len(factors)):
        for place in range(len(vectors)):
            _solve(factors[window], counts[window], vectors[place, window])


@compiled
def unfilter(rows: Ints, filters: Floats, counts: Ints, columns: Floats, transposed: bool) -> None:
    """L⁻¹ or L⁻ᵀ times (n, m) columns, in place, for the unit lower triangular L that has `filters` at `rows`."""
    size, width = columns.shape
    for step in range(size):
        row = size - 1 - step if transposed else step
        for place in range(counts[row]):
            target, source = (rows[row, place], row) if transposed else (row, rows[row, place])
            for column in range(width):
                columns[target, column] -= filters[row, place] * columns[source, column]
