"""Any sparse pattern: the solver's factor, and its inverse on the factor's entries by Takahashi's recursion.

With A = LLᵀ and Z = A⁻¹, ZL is upper triangular with diagonal 1 / diag(L). Read column by column from the last,
that gives Z on L's pattern from entries already known. The dense trailing block is left to LAPACK.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit
from scipy import sparse
from scipy.linalg import lapack

from sparselmm.arrays import Floats, Ints
from sparselmm.linalg.bordered import FILL_CURE
from sparselmm.linalg.resources import memory_limit, require_memory, threads_for
from sparselmm.linalg.solvers import Analysis, Factorisation, lower_triangle

_BYTES_PER_ENTRY = 64  # the factor, its copy, the inverse, and their indices
_CHEAP = 10  # operations per entry of the matrix below which no other order is worth looking for


class Takahashi:
    def __init__(self, rows: Ints, columns: Ints, size: int, solver: str) -> None:
        low, high = np.minimum(rows, columns), np.maximum(rows, columns)
        given = rows >= columns
        hopeless = max(2.0**31, memory_limit() / _BYTES_PER_ENTRY)

        def arranged(order: Ints) -> tuple[Ints, Ints, sparse.csc_matrix, Ints]:
            rank = np.argsort(order)
            first, second = np.minimum(rank[low], rank[high]), np.maximum(rank[low], rank[high])
            lower = lower_triangle(second[given], first[given], size)
            by_row = lower.tocsr()
            return first, second, lower, _column_counts(by_row.indptr, by_row.indices, hopeless)

        self._order: Ints = np.arange(size)
        first, second, lower, counts = arranged(self._order)
        if _work(counts) > _CHEAP * len(rows) + 1e8:
            order = Analysis(lower.indices, lower.indptr, solver).minimum_degree_order()
            other = arranged(order)
            if _work(other[3]) < _work(counts) / 2 or counts.sum() > hopeless:
                self._order, (first, second, lower, counts) = order, other
        entries = float(counts.sum())
        require_memory(_BYTES_PER_ENTRY * entries, f"A factor of {entries:,.0f} or more entries", FILL_CURE)

        self._analysis = Analysis(lower.indices, lower.indptr, solver)
        self.factorisations = self._analysis.factorisations
        self._work = 3 * _work(counts)
        self._places = np.flatnonzero(given)[lower.data]
        self._indptr = np.r_[0, np.cumsum(counts)]
        # Trailing columns that are at least a third full are cheaper to treat as dense.
        self._head = head = int(np.flatnonzero(np.r_[True, 3 * counts < size - np.arange(size)])[-1])
        by_row = lower.tocsr()
        self._indices = _factor_pattern(by_row.indptr, by_row.indices, self._indptr[: head + 1])
        keys = np.repeat(np.arange(head), counts[:head]) * size + self._indices
        sparse_places = np.searchsorted(keys, first.astype(np.int64) * size + second)
        dense_places = len(keys) + (first.astype(np.int64) - head) * (size - head) + second - head
        self._entries = np.where(first < head, sparse_places, dense_places)

    def factorise(self, values: Floats) -> Factorisation:
        with threads_for(self._work):
            factor = self._analysis.factorise(values[self._places])

        def solve(rhs: Floats) -> Floats:
            solution = np.empty_like(rhs)
            solution[self._order] = factor.solve(rhs[self._order])
            return solution

        def inverse() -> Floats:
            root, head = factor.lower(), self._head
            with threads_for(self._work):
                dense = lapack.dpotri(root[head:, head:].toarray("F"), lower=True, overwrite_c=True)[0].T
            leading = _recursion(root.indptr, root.indices, root.data, self._indptr, self._indices, dense)
            return np.concatenate([leading, dense.ravel()])[self._entries]

        return Factorisation(factor.logdet, solve, inverse)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return njit(cache=True)(function)
    except RuntimeError:  # Numba can write neither beside this file nor in the home, so each process compiles anew
        return njit(function)


def _work(counts: Ints) -> float:
    return float(np.square(counts, dtype=float).sum())


@_compiled
def _column_counts(indptr: Ints, indices: Ints, hopeless: float) -> Ints:
    """Entries per column of L, from the lower triangle by rows. Row i of L is a subtree of the elimination tree."""
    size = len(indptr) - 1
    counts, parent, seen = np.ones(size, np.int64), np.full(size, -1), np.arange(size)
    total = 0
    for row in range(size):
        for column in indices[indptr[row] : indptr[row + 1]]:
            while seen[column] != row:
                seen[column] = row
                counts[column] += 1
                total += 1
                if parent[column] < 0:
                    parent[column] = row
                column = parent[column]
        if total > hopeless:  # counting on would only delay the refusal
            break
    return counts


@_compiled
def _factor_pattern(indptr: Ints, indices: Ints, starts: Ints) -> Ints:
    """The row indices of L's leading columns, which begin at `starts`: the same walk, recorded."""
    size, head = len(indptr) - 1, len(starts) - 1
    pattern, filled = np.empty(starts[-1], np.int64), starts[:-1] + 1
    pattern[starts[:-1]] = np.arange(head)
    seen = np.arange(size)
    for row in range(size):
        for first in indices[indptr[row] : indptr[row + 1]]:
            column = np.int64(first)
            while column < head and seen[column] != row:
                seen[column] = row
                pattern[filled[column]] = row
                filled[column] += 1
                column = pattern[starts[column] + 1]
    return pattern


@_compiled
def _recursion(root_starts: Ints, root_rows: Ints, root: Floats, starts: Ints, rows: Ints, dense: Floats) -> Floats:
    """Z on the leading columns' pattern; dense[i, j], i <= j, is Z on the trailing block."""
    size = len(starts) - 1
    head = size - len(dense)
    inverse, scattered = np.zeros(len(rows)), np.zeros(size)
    for column in range(head - 1, -1, -1):
        # The solvers pad or prune their factors, so L's values are looked up by row.
        stored = range(root_starts[column], root_starts[column + 1])
        for place in stored:
            scattered[root_rows[place]] = root[place]
        first, last, pivot = starts[column], starts[column + 1], scattered[column]
        for a in range(first + 1, last):
            i, total = rows[a], 0.0
            walker = starts[i]
            for b in range(a, last):
                j = rows[b]
                if i >= head:
                    known = dense[i - head, j - head]
                else:
                    while rows[walker] != j:
                        walker += 1
                    known = inverse[walker]
                total += known * scattered[j]
                if b > a:
                    inverse[b] -= known * scattered[i] / pivot
            inverse[a] -= total / pivot
        total = 1 / pivot
        for a in range(first + 1, last):
            total -= inverse[a] * scattered[rows[a]]
        inverse[first] = total / pivot
        for place in stored:
            scattered[root_rows[place]] = 0.0
    return inverse
