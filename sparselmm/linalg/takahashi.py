"""Any sparse pattern: the solver's factor, and its inverse on the factor's entries by Takahashi's recursion.

With A = LLᵀ and Z = A⁻¹, ZL is upper triangular with diagonal 1 / diag(L). Read column by column from the last,
that gives Z on L's pattern from entries already known. The dense trailing block is left to LAPACK.
The method is that of Takahashi, Fagan and Chen (1973).
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from sparselmm.arrays import Floats, Ints
from sparselmm.linalg.bordered import FILL_CURE
from sparselmm.linalg.compiled import compiled
from sparselmm.linalg.resources import memory_limit, require_memory, threads_for
from sparselmm.linalg.solvers import Analysis, Factorisation, lower_triangle

_BYTES_PER_ENTRY = 64  # the factor, its copy, the inverse, and their indices
_CHEAP = 10  # operations per entry of the matrix below which no other order is worth looking for
_CHEAP_ANYWAY = 1e8  # operations that are allowed besides
_LEAST_SAVING = 2  # the factor by which a minimum-degree order must cut the work, to replace the given one
_LEAST_COUNTED = 2.0**31  # entries of L up to which the count is always finished
_DENSE_ONE_IN = 3  # trailing columns with an entry in one of this many rows are cheaper to treat as dense


class _Ordered(NamedTuple):
    """A pattern under one order of elimination."""

    order: Ints
    columns: Ints  # of each given entry, or of its mirror image, in the lower triangle
    rows: Ints
    lower: sparse.csc_matrix
    counts: Ints  # of the entries in each column of L


class Takahashi:
    """The `SparsePattern` of any matrix. L's first `_head` columns are treated as sparse, and the rest as dense."""

    def __init__(self, rows: Ints, columns: Ints, size: int, solver: str) -> None:
        ordered = _choose_order(rows, columns, size, solver)
        lower, counts = ordered.lower, ordered.counts
        entries = float(counts.sum())
        require_memory(_BYTES_PER_ENTRY * entries, f"A factor of {entries:,.0f} or more entries", FILL_CURE)

        self._order = ordered.order
        self._analysis = Analysis(lower.indices, lower.indptr, solver)
        self.factorisations = self._analysis.factorisations
        self._work = 3 * _work(counts)
        self._places = np.flatnonzero(rows >= columns)[lower.data]
        self._indptr = np.r_[0, np.cumsum(counts)]
        sparse_columns = np.flatnonzero(_DENSE_ONE_IN * counts < size - np.arange(size))
        self._head = head = int(sparse_columns[-1]) + 1 if len(sparse_columns) else 0
        by_row = lower.tocsr()
        self._indices = _factor_pattern(by_row.indptr, by_row.indices, self._indptr[: head + 1])

        # Where each given entry lies in the inverse, which is the sparse columns and then the flattened dense block.
        keys = np.repeat(np.arange(head), counts[:head]) * size + self._indices
        sparse_places = np.searchsorted(keys, ordered.columns.astype(np.int64) * size + ordered.rows)
        dense_places = len(keys) + (ordered.columns.astype(np.int64) - head) * (size - head) + ordered.rows - head
        self._entries = np.where(ordered.columns < head, sparse_places, dense_places)

    def factorise(self, values: Floats) -> Factorisation:
        with threads_for(self._work):
            factor = self._analysis.factorise(values[self._places])

        def solve(rhs: Floats) -> Floats:
            solution = np.empty_like(rhs)
            solution[self._order] = factor.solve(rhs[self._order])
            return solution

        def inverse() -> Floats:
            cholesky = factor.lower()
            head = self._head
            with threads_for(self._work):
                dense = lapack.dpotri(cholesky[head:, head:].toarray("F"), lower=True, overwrite_c=True)[0].T
            leading = _recursion(cholesky.indptr, cholesky.indices, cholesky.data, self._indptr, self._indices, dense)
            return np.concatenate([leading, dense.ravel()])[self._entries]

        def root() -> sparse.csr_array:
            return sparse.csr_array(factor.lower())[np.argsort(self._order)]

        return Factorisation(factor.logdet, solve, inverse, root)


def _choose_order(rows: Ints, columns: Ints, size: int, solver: str) -> _Ordered:
    """The given order of elimination, unless it is costly and a minimum-degree order is much better."""
    low, high = np.minimum(rows, columns), np.maximum(rows, columns)
    in_lower = rows >= columns
    hopeless = max(_LEAST_COUNTED, memory_limit() / _BYTES_PER_ENTRY)

    def under(order: Ints, most_work: float) -> _Ordered:
        """Its counts stop once they are hopeless, or have shown more work than this."""
        rank = np.argsort(order)
        new_columns = np.minimum(rank[low], rank[high])
        new_rows = np.maximum(rank[low], rank[high])
        lower = lower_triangle(new_rows[in_lower], new_columns[in_lower], size)
        return _Ordered(order, new_columns, new_rows, lower, counted(lower, most_work))

    def counted(lower: sparse.csc_matrix, most_work: float) -> Ints:
        by_row = lower.tocsr()
        return column_counts(by_row.indptr, by_row.indices, hopeless, most_work)

    cheap = _CHEAP * len(rows) + _CHEAP_ANYWAY
    given = under(np.arange(size), cheap)
    if _work(given.counts) <= cheap:
        return given
    reordered = under(Analysis(given.lower.indices, given.lower.indptr, solver).minimum_degree_order(), np.inf)
    most_work = _LEAST_SAVING * _work(reordered.counts)
    given = given._replace(counts=counted(given.lower, most_work))
    return reordered if _work(given.counts) > most_work or given.counts.sum() > hopeless else given


def _work(counts: Ints) -> float:
    """Roughly the operations of a factorisation whose columns have these numbers of entries."""
    return float(np.square(counts, dtype=float).sum())


@compiled
def column_counts(indptr: Ints, indices: Ints, hopeless: float, most_work: float) -> Ints:
    """Entries per column of L, from the lower triangle by rows. Row i of L is a subtree of the elimination tree."""
    size = len(indptr) - 1
    counts = np.ones(size, np.int64)
    parent = np.full(size, -1)
    seen = np.arange(size)  # the last row whose walk passed each column
    total = 0
    work = 0.0
    for row in range(size):
        for column in indices[indptr[row] : indptr[row + 1]]:
            while seen[column] != row:
                seen[column] = row
                work += 2 * counts[column] + 1
                counts[column] += 1
                total += 1
                if parent[column] < 0:
                    parent[column] = row
                column = parent[column]
        if total > hopeless or work > most_work:  # counting on would change no decision
            break
    return counts


@compiled
def _factor_pattern(indptr: Ints, indices: Ints, starts: Ints) -> Ints:
    """The row indices of L's leading columns, which begin at `starts`: the same walk, recorded."""
    size = len(indptr) - 1
    head = len(starts) - 1
    pattern = np.empty(starts[-1], np.int64)
    filled = starts[:-1] + 1  # each column's next empty place, after its diagonal
    pattern[starts[:-1]] = np.arange(head)
    seen = np.arange(size)
    for row in range(size):
        for first in indices[indptr[row] : indptr[row + 1]]:
            column = np.int64(first)
            while column < head and seen[column] != row:
                seen[column] = row
                pattern[filled[column]] = row
                filled[column] += 1
                column = pattern[starts[column] + 1]  # its parent is its first row below the diagonal
    return pattern


@compiled
def _recursion(l_starts: Ints, l_rows: Ints, l_values: Floats, starts: Ints, rows: Ints, dense: Floats) -> Floats:
    """Z on the pattern of the leading columns, which `starts` and `rows` give.

    The first three arguments are L by compressed columns. dense[i, j], for i ≤ j, is Z on the trailing block.
    """
    size = len(starts) - 1
    head = size - len(dense)
    inverse = np.zeros(len(rows))
    scattered = np.zeros(size)  # one column of L, by row
    for column in range(head - 1, -1, -1):
        # The solvers pad or prune their factors, so L's values are looked up by row.
        stored = range(l_starts[column], l_starts[column + 1])
        for place in stored:
            scattered[l_rows[place]] = l_values[place]
        first, last = starts[column], starts[column + 1]
        pivot = scattered[column]
        for a in range(first + 1, last):
            i = rows[a]
            total = 0.0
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
            scattered[l_rows[place]] = 0.0
    return inverse
