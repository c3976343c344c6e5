"""Small separate blocks with a border that fills in, as when subjects are crossed with raters.

The matrix is [[A, Bᵀ], [B, D]] with A block-diagonal. The sparse solver factorises A, and LAPACK the dense
remainder S = D − BA⁻¹Bᵀ. A supernodal factorisation of the whole spends most of its time on A's tiny supernodes.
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


@dataclass(frozen=True)
class _AlikeBlocks:
    """Leading blocks with the same number of neighbours in the border."""

    blocks: Ints  # (batch,)
    places: Ints  # (batch, block, neighbours): B's entries in the lower triangle
    neighbours: Ints  # (batch, neighbours)

    def pairs(self, border: int) -> Ints:
        return self.neighbours[:, :, None] * border + self.neighbours[:, None, :]


def _neighbour_counts(lower: sparse.csc_matrix, leading: tuple[int, int]) -> Ints:
    count, block = leading
    return np.diff(lower.indptr[: count + 1]).astype(np.int64) - block


class Bordered:
    @staticmethod
    def suits(lower: sparse.csc_matrix, leading: tuple[int, int]) -> bool:
        """Whether the remainder is dense anyway, and the blocks have too few neighbours for BLAS to help."""
        neighbours = _neighbour_counts(lower, leading)
        border = lower.shape[0] - leading[0] * leading[1]
        updates = int(neighbours @ neighbours)
        return leading[0] > 0 and border**2 <= 4 * updates + 2**18 and updates <= 64 * neighbours.sum()

    def __init__(self, rows: Ints, columns: Ints, lower: sparse.csc_matrix, leading: tuple[int, int], solver: str):
        count, block = self._leading = leading
        self._head = head = count * block
        self._border = border = lower.shape[0] - head
        require_memory(24.0 * border**2, f"The dense factor over {border:,} crossed random effects", FILL_CURE)
        self._blocks = BlockCholesky(count, block, solver)
        self.factorisations: tuple[str, ...] = (*self._blocks.factorisations, "LAPACK")
        self._places = lower.data
        starts = lower.indptr[:head].reshape(block, count).T.astype(np.int64)
        within = np.arange(block)
        self._diagonal = starts[:, np.minimum.outer(within, within)] + abs(within[:, None] - within)
        self._batches = list(self._batch(lower, starts + block - within))
        corner = lower[head:, head:].tocoo()
        self._corner = corner.col.astype(np.int64) * border + corner.row
        # The lower triangle's leading columns, emptied of A, are Bᵀ by rows.
        self._coupling = sparse.csr_matrix(lower[head:, :head].T, dtype=float)
        self._coupled = np.flatnonzero(lower.indices[: lower.indptr[head]] >= head)
        keys = np.repeat(np.arange(lower.shape[0]), np.diff(lower.indptr)) * lower.shape[0] + lower.indices
        low, high = np.minimum(rows, columns).astype(np.int64), np.maximum(rows, columns)
        self._entries = np.searchsorted(keys, low * lower.shape[0] + high)

    def _batch(self, lower: sparse.csc_matrix, starts: Ints) -> Iterator[_AlikeBlocks]:
        counts = _neighbour_counts(lower, self._leading)
        for count in np.unique(counts[counts > 0]):
            alike = np.flatnonzero(counts == count)
            for blocks in np.array_split(alike, min(len(alike), len(alike) * count**2 // 2**17 + 1)):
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
            root, failed = lapack.dpotrf(remainder.reshape(border, border).T, lower=True, overwrite_a=True)
        if failed or not np.isfinite(root[-1, -1]):
            raise NotPositiveDefinite
        gain_matrix = self._coupling.copy()
        gain_matrix.data = gains[self._coupled]

        def solve(rhs: Floats) -> Floats:
            tail = lapack.dpotrs(root, rhs[head:] - gain_matrix.T @ rhs[:head], lower=True)[0]
            leading = np.einsum("bij,jbc->ibc", inverses, rhs[:head].reshape(*self._leading[::-1], -1))
            return np.concatenate([leading.reshape(head, -1) - gain_matrix @ tail, tail])

        def inverse() -> Floats:
            with threads_for(border**3):
                dense = lapack.dpotri(root, lower=True)[0].T.ravel()
            result, blocks = np.empty_like(values), inverses.copy()
            result[corner] = dense[self._corner]
            # Only one triangle is filled; with its diagonal halved, the inverse is it plus its transpose.
            dense[:: border + 1] /= 2
            for batch in self._batches:
                gain, half = gains[batch.places], dense.take(batch.pairs(border))
                result[batch.places] = side = -(gain @ half + gain @ half.mT)
                blocks[batch.blocks] -= np.einsum("bim,bjm->bij", side, gain)
            result[self._diagonal] = blocks
            return result[self._entries]

        return Factorisation(float(logdets.sum() + 2 * np.log(root.diagonal()).sum()), solve, inverse)
