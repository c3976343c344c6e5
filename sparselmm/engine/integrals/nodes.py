"""Where quadrature puts each subject's nodes, and the sums over them. A subject is a level of the inner grouping.

With b = Λu, a subject's nodes are u = û + Sx, where û is its mode and SSᵀ the inverse of the curvature H there
(Liu and Pierce, 1994). Below, a chunk has n rows, and each subject has q effects.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from sparselmm.arrays import Floats, Ints
from sparselmm.codes import renumber
from sparselmm.engine.chunks import Chunk
from sparselmm.engine.effects import EffectBlock
from sparselmm.engine.integrals.modes import Mode
from sparselmm.engine.integrals.rules import shared_rule

_CELLS = 2**15  # rows × nodes at a time, to stay in the cache
_LEAST_TILE_ROWS = 64  # however many nodes there are
_LEAST_LOG_WEIGHT = -600  # keeps a node's weight from underflowing


@dataclass(frozen=True)
class Subjects:
    """A chunk's subjects, in the order of its rows."""

    term: EffectBlock
    starts: Ints  # where each one's rows begin, and last n
    levels: Ints  # each one's place among the term's levels
    z: Floats  # (n, q)

    @classmethod
    def of(cls, chunk: Chunk) -> Self:
        if "subjects" not in chunk.layouts:
            inner, z_matrix = chunk.observations.inner, chunk.z_matrix
            assert inner is not None and z_matrix is not None
            grouping = chunk.observations.groupings[inner]
            _, levels = renumber(grouping.codes)
            starts = np.flatnonzero(np.r_[True, levels[1:] != levels[:-1], True])
            (term,) = (term for term in z_matrix.effects.terms if term.grouping == inner)
            chunk.layouts["subjects"] = cls(term, starts, levels[starts[:-1]], np.ascontiguousarray(grouping.z))
        return chunk.layouts["subjects"]

    @cached_property
    def counts(self) -> Ints:
        return np.diff(self.starts)

    @cached_property
    def of_rows(self) -> Ints:
        """Each row's subject."""
        return np.repeat(np.arange(len(self.levels)), self.counts)

    def per_row(self, array: Floats) -> Floats:
        return np.repeat(array, self.counts, axis=0)

    def sums(self, array: Floats) -> Floats:
        return np.add.reduceat(array, self.starts[:-1])

    def tiles(self, points: int) -> Iterator[tuple[slice, slice]]:
        """Whole subjects and their rows, so few that they stay in the cache at this many points."""
        marks = np.arange(0, self.starts[-1], max(_CELLS // points, _LEAST_TILE_ROWS))
        for first, last in pairwise(np.unique([*np.searchsorted(self.starts, marks), len(self.levels)])):
            yield slice(first, last), slice(self.starts[first], self.starts[last])


class NodeSums(NamedTuple):
    """A function of the integrand at the nodes, and its derivatives, summed over the nodes x.

    For the logarithm of the plain weighted sum, the derivatives are means under each subject's posterior weights.
    """

    terms: Floats  # of the function, which is their sum
    moments: Floats  # (subjects, 1 + q, 1 + q): along the log prior at x, times (1, x)(1, x)ᵀ
    scores: Floats  # (n, 1 + q): along η at x, times (1, x)
    along_family: Mapping[str, Floats]  # (n,) for each name


class Nodes:
    """All the subjects' nodes. At the node x, η = η̂ + reach · x and u = centres + scales · x."""

    def __init__(self, subjects: Subjects, mode: Mode, nodes: int) -> None:
        width = subjects.term.width
        self.subjects = subjects
        self.loads = subjects.z @ mode.covariances[subjects.term.grouping].square_roots[0]  # η moves by loads · u
        self.centres = subjects.term.of(mode.spherical).T[subjects.levels]  # (subjects, q)
        # A row whose density is convex at the mode is left out of H, which could otherwise be all but singular.
        self.weights = np.maximum(-mode.derivatives[1], 0)
        weighted = self.weights[:, None] * self.loads
        curvatures = np.eye(width) + subjects.sums(weighted[:, :, None] * self.loads[:, None, :])
        self.scales = _inverse_square_roots(curvatures)  # (subjects, q, q)
        self.reach = np.einsum("nq,nqr->nr", self.loads, subjects.per_row(self.scales))

        grid, self.log_weights = shared_rule(nodes, mode.covariances[subjects.term.grouping].axes)
        self.basis = np.vstack([np.ones(grid.shape[1]), grid])  # (1 + q, points)
        self.squares = (self.basis[:, None] * self.basis).reshape(-1, grid.shape[1])
        # −½|u|² is `priors` times `squares`.
        coefficients = np.concatenate([self.centres[:, :, None], self.scales], axis=2)
        self.priors = np.einsum("lqa,lqb->lab", coefficients, coefficients).reshape(len(coefficients), -1) / -2

    @property
    def log_volumes(self) -> Floats:
        """Each subject's log|S|."""
        return np.log(np.einsum("lqq->lq", self.scales)).sum(axis=1)

    def integrate(self, mode: Mode) -> NodeSums:
        """The logarithm of each subject's weighted sum, in one pass over all rows and nodes."""
        subjects, basis, squares = self.subjects, self.basis, self.squares
        eta_coefficients = np.vstack([mode.eta, self.reach.T])  # of (1, x)
        # The integrand is largest at the mode, or not far from it, so relative to that nothing overflows.
        at_mode = mode.family.kernel(mode.y, mode.eta)
        mode_densities = subjects.sums(at_mode.value)
        log_peaks = mode_densities + self.priors[:, 0]
        priors = np.column_stack([-mode_densities, self.priors[:, 1:]])

        moments = np.zeros((len(squares), len(priors)))
        scores = np.zeros(eta_coefficients.shape)
        along_family = {name: np.zeros(len(mode.y)) for name in at_mode.scores}
        for some, rows in subjects.tiles(basis.shape[1]):
            family = mode.family.take(rows)
            first_rows = subjects.starts[some] - rows.start
            step = max(2 * _CELLS // (rows.stop - rows.start), 1)
            for points in (slice(first, first + step) for first in range(0, basis.shape[1], step)):
                kernel = family.kernel(mode.y[rows], basis[:, points].T @ eta_coefficients[:, rows])  # (points, rows)
                logs = np.add.reduceat(kernel.value, first_rows, axis=1)
                logs += squares[:, points].T @ priors[some].T + self.log_weights[points, None]
                weights = np.exp(np.maximum(logs, _LEAST_LOG_WEIGHT))
                moments[:, some] += squares[:, points] @ weights
                row_weights = np.repeat(weights, subjects.counts[some], axis=1)
                for name, score in kernel.scores.items():
                    along_family[name][rows] += np.einsum("kn,kn->n", row_weights, score)
                row_weights *= kernel.first
                scores[:, rows] += basis[:, points] @ row_weights
        totals = moments[0]
        row_totals = subjects.per_row(totals)
        return NodeSums(
            terms=log_peaks + np.log(totals),
            moments=(moments / totals).T.reshape(-1, len(basis), len(basis)),
            scores=(scores / row_totals).T,
            along_family={name: along / row_totals for name, along in along_family.items()},
        )


def _inverse_square_roots(curvatures: Floats) -> Floats:
    """Upper-triangular S with SSᵀ = H⁻¹."""
    if curvatures.shape[1] == 1:
        return curvatures**-0.5
    return np.triu(np.linalg.inv(np.linalg.cholesky(curvatures)).mT)
