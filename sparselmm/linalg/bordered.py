"""Small separate blocks with a border that fills in, as when subjects are crossed with raters.

The matrix is [[A, Bᵀ], [B, D]] with A block-diagonal. The sparse solver factorises A, and LAPACK the dense
remainder, the Schur complement S = D − BA⁻¹Bᵀ. A supernodal factorisation of the whole spends most of its time on A's
tiny supernodes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from sparselmm.arrays import Floats, Ints
from sparselmm.linalg.blocks import BlockCholesky
from sparselmm.linalg.resources import require_memory, threads_for
from sparselmm.linalg.solvers import Factorisation, NotPositiveDefinite

FILL_CURE = "Drop the crossed random term with the second most levels, or coarsen its levels."

_ENTRIES_PER_UPDATE = 4  # S counts as dense if it has at most this many entries for each update that the blocks make
_SMALL_REMAINDER = 2**18  # entries of S that are allowed besides
_MOST_NEIGHBOURS = 64  # of a typical block; with more, a supernodal factorisation gains from BLAS
_BYTES_PER_ENTRY = 24.0  # of S, in all its dense copies
_BATCH_UPDATES = 2**17  # of S at a time, which bounds the arrays of one batch


@dataclass(frozen=True)
class _AlikeBlocks:
    """Leading blocks with the same number of neighbours in the border."""

    blocks: Ints  # (batch,)
    places: Ints  # (batch, block, neighbours): B's entries in the lower triangle
    neighbours: Ints  # (batch, neighbours)

    def pairs(self, border: int) -> Ints:
        """The places in the flattened S that each block updates: (batch, neighbours, neighbours)."""
        return self.neighbours[:, :, None] * border + self.neighbours[:, None, :]


class Bordered:
    """The `SparsePattern` of such a matrix. `leading` is the count and the size of A's blocks, as in `analyse`."""

    @staticmethod
    def suits(lower: sparse.csc_matrix, leading: tuple[int, int]) -> bool:
        """Whether the remainder is dense anyway, and the blocks have too few neighbours for BLAS to help."""
        count, block = leading
        neighbours = _neighbour_counts(lower, leading)
        border = lower.shape[0] - count * block
        updates = int(neighbours @ neighbours)
        is_dense = border**2 <= _ENTRIES_PER_UPDATE * updates + _SMALL_REMAINDER
        return count > 0 and is_dense and updates <= _MOST_NEIGHBOURS * neighbours.sum()

    def __init__(
        self, rows: Ints, columns: Ints, lower: sparse.csc_matrix, leading: tuple[int, int], solver: str
    ) -> None:
        count, block = self._leading = leading
        self._head = head = count * block  # A's rows
        self._border = border = lower.shape[0] - head  # D's rows
        what = f"The dense factor over {border:,} crossed random effects"
        require_memory(_BYTES_PER_ENTRY * border**2, what, FILL_CURE)
        self._blocks = BlockCholesky(count, block, solver)
        self.factorisations: tuple[str, ...] = (*self._blocks.factorisations, "LAPACK")
        self._places = lower.data

        # Each of A's columns holds its block's entries from the diagonal down, and then B's.
        starts = lower.indptr[:head].reshape(block, count).T.astype(np.int64)  # (count, block)
        within = np.arange(block)
        self._diagonal = starts[:, np.minimum.outer(within, within)] + abs(within[:, None] - within)  # A's entries
        self._batches = list(self._batch(lower, starts + block - within))
        corner = lower[head:, head:].tocoo()
        self._corner = corner.col.astype(np.int64) * border + corner.row  # D's entries in the flattened S
        # The lower triangle's leading columns, emptied of A, are Bᵀ by rows.
        self._coupling = sparse.csr_matrix(lower[head:, :head].T, dtype=float)
        self._coupled = np.flatnonzero(lower.indices[: lower.indptr[head]] >= head)  # B's entries
        self._entries = _places_in_lower(rows, columns, lower)

    def _batch(self, lower: sparse.csc_matrix, starts: Ints) -> Iterator[_AlikeBlocks]:
        """The blocks in batches. `starts` gives where B's entries begin in each column of each block."""
        counts = _neighbour_counts(lower, self._leading)
        for count in np.unique(counts[counts > 0]):
            alike = np.flatnonzero(counts == count)
            batches = min(len(alike), len(alike) * count**2 // _BATCH_UPDATES + 1)
            for blocks in np.array_split(alike, batches):
                places = starts[blocks][:, :, None] + np.arange(count)
                yield _AlikeBlocks(blocks, places, lower.indices[places[:, 0]].astype(np.int64) - self._head)

    def factorise(self, values: Floats) -> Factorisation:
        values = values[self._places]
        head, border = self._head, self._border
        corner = slice(len(values) - len(self._corner), None)
        logdets, inverses = self._blocks.invert(values[self._diagonal])
        remainder = np.zeros(border * border)
        remainder[self._corner] = values[corner]
        gains = np.empty_like(values)  # A⁻¹Bᵀ, in B's places
        for batch in self._batches:
            coupling = values[batch.places]
            gains[batch.places] = gain = np.einsum("bij,bjm->bim", inverses[batch.blocks], coupling)
            np.subtract.at(remainder, batch.pairs(border).ravel(), np.einsum("bim,bin->bmn", coupling, gain).ravel())
        with threads_for(border**3):
            cholesky, failed = lapack.dpotrf(remainder.reshape(border, border).T, lower=True, overwrite_a=True)
        if failed or not np.isfinite(cholesky[-1, -1]):
            raise NotPositiveDefinite
        gain_matrix = self._coupling.copy()
        gain_matrix.data = gains[self._coupled]

        def solve(rhs: Floats) -> Floats:
            """Block elimination: the border from S, and then the leading blocks."""
            tail = lapack.dpotrs(cholesky, rhs[head:] - gain_matrix.T @ rhs[:head], lower=True)[0]
            leading = np.einsum("bij,jbc->ibc", inverses, rhs[:head].reshape(*self._leading[::-1], -1))
            return np.concatenate([leading.reshape(head, -1) - gain_matrix @ tail, tail])

        def inverse() -> Floats:
            """With K = A⁻¹Bᵀ the inverse is [[A⁻¹ + KS⁻¹Kᵀ, −KS⁻¹], [−S⁻¹Kᵀ, S⁻¹]]. This is it on the pattern."""
            with threads_for(border**3):
                dense = lapack.dpotri(cholesky, lower=True)[0].T.ravel()
            result = np.empty_like(values)
            blocks = inverses.copy()
            result[corner] = dense[self._corner]
            # Only one triangle is filled; with its diagonal halved, the inverse is it plus its transpose.
            dense[:: border + 1] /= 2
            for batch in self._batches:
                gain = gains[batch.places]
                half = dense.take(batch.pairs(border))
                result[batch.places] = side = -(gain @ half + gain @ half.mT)
                blocks[batch.blocks] -= np.einsum("bim,bjm->bij", side, gain)
            result[self._diagonal] = blocks
            return result[self._entries]

        return Factorisation(float(logdets.sum() + 2 * np.log(cholesky.diagonal()).sum()), solve, inverse)


def _neighbour_counts(lower: sparse.csc_matrix, leading: tuple[int, int]) -> Ints:
    """How many of the border's rows each leading block meets."""
    count, block = leading
    return np.diff(lower.indptr[: count + 1]).astype(np.int64) - block


def _places_in_lower(rows: Ints, columns: Ints, lower: sparse.csc_matrix) -> Ints:
    """The place of each entry, or of its mirror image, among those of the lower triangle."""
    size = lower.shape[0]
    keys = np.repeat(np.arange(size), np.diff(lower.indptr)) * size + lower.indices
    low = np.minimum(rows, columns).astype(np.int64)
    high = np.maximum(rows, columns)
    return np.searchsorted(keys, low * size + high)
