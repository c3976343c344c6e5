"""Loops over many small windows, each a row with its neighbours.

Arrays have the windows on their last axis, so that each innermost loop runs over a batch of them at once. A Cholesky
factor is held row by row without its upper half, and with the reciprocals of its diagonal.
"""

import numpy as np

from sparselmm.arrays import Floats, Ints
from sparselmm.linalg.compiled import compiled


@compiled
def factorise(covariances: Floats, counts: Ints) -> Floats:
    """The factors of the neighbours' part of (windows, size, size) covariances, of whom the first `counts` are present.

    The reciprocal for one that is absent is zero, so that every solution is zero there.
    """
    windows, size, _ = covariances.shape
    factors = np.empty((size * (size - 1) // 2, windows))
    for window in range(windows):
        place = 0
        for i in range(size - 1):
            for j in range(i + 1):
                factors[place, window] = covariances[window, i, j]
                place += 1
    for i in range(size - 1):
        start = i * (i + 1) // 2
        for j in range(i + 1):
            other = j * (j + 1) // 2
            entry = factors[start + j]
            for k in range(j):
                first, second = factors[start + k], factors[other + k]
                for window in range(windows):
                    entry[window] -= first[window] * second[window]
            if j < i:
                reciprocal = factors[other + j]
                for window in range(windows):
                    entry[window] *= reciprocal[window]
            else:
                for window in range(windows):
                    entry[window] = 1 / np.sqrt(entry[window]) if i < counts[window] else 0
    return factors


@compiled
def solve(factors: Floats, vectors: Floats) -> None:
    """Overwrite (neighbours, windows) vectors with their solutions."""
    size, windows = vectors.shape
    for i in range(size):
        start, own = i * (i + 1) // 2, vectors[i]
        for j in range(i):
            entry, other = factors[start + j], vectors[j]
            for window in range(windows):
                own[window] -= entry[window] * other[window]
        own *= factors[start + i]
    for i in range(size - 1, -1, -1):
        start, own = i * (i + 1) // 2, vectors[i]
        own *= factors[start + i]
        for j in range(i):
            entry, other = factors[start + j], vectors[j]
            for window in range(windows):
                other[window] -= entry[window] * own[window]


@compiled
def unfilter(rows: Ints, filters: Floats, columns: Floats, transposed: bool) -> None:
    """L⁻¹ or L⁻ᵀ times (n, m) columns, in place. L is unit lower triangular, and has `filters` at `rows`: (n, size)."""
    size, width = columns.shape
    for step in range(size):
        row = size - 1 - step if transposed else step
        for place in range(rows.shape[1] - 1):
            target, source = (rows[row, place], row) if transposed else (row, rows[row, place])
            for column in range(width):
                columns[target, column] -= filters[row, place] * columns[source, column]
