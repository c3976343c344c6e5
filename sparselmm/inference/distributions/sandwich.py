"""Cluster-robust covariances of the fixed effects, on the whitened model, with Bell and McCaffrey's degrees of freedom.

In coordinates where Φ = I, cluster i has the information Fᵢ = XᵢᵀVᵢ⁻¹Xᵢ and the score sᵢ = XᵢᵀVᵢ⁻¹rᵢ. Its score is
inflated by (I − Fᵢ)^(−power), which needs p × p matrices only, however many rows the cluster has.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple
from uuid import UUID, uuid4

import numpy as np
from scipy import sparse

from sparselmm.arrays import Floats
from sparselmm.covariance.model import CovarianceModel
from sparselmm.likelihood.part import Part, Source
from sparselmm.partitions import renumber

POWERS = {"empirical": 0.0, "bias_reduced": 0.5, "jackknife": 1.0}
_CELLS = 2**22  # clusters × fixed effects × contrasts at a time


class ClusterScores(NamedTuple):
    scores: Floats  # (clusters, p), inflated
    axes: Floats  # (clusters, p, p): the eigenvectors of Fᵢ
    leverages: Floats  # (clusters, p): its eigenvalues
    inflations: Floats


@dataclass(frozen=True, eq=False)
class Sandwich:
    source: Source  # no cluster is in two of its parts
    model: CovarianceModel
    root: Floats  # [X y] · root = X Φ^½
    residual: Floats
    basis: Floats
    power: float
    token: UUID = field(default_factory=uuid4, init=False)

    @property
    def clusters(self) -> Callable[[Part], ClusterScores]:
        """A function that does not hold the source, since it is sent to the parts."""
        model, root, residual, power, token = self.model, self.root, self.residual, self.power, self.token

        def make(part: Part) -> ClusterScores:
            codes, rows = renumber(part.observations.components)[1], np.arange(len(part.rows))
            x, solved = part.data @ root, part.marginal(model).data.solved @ np.column_stack([root, residual])
            sums = np.stack([sparse.csr_array((column, (codes, rows))) @ solved for column in x.T], axis=1)
            leverages, axes = np.linalg.eigh(sums[..., :-1])
            # A direction that one cluster alone informs has no residual, and takes no part.
            inflations = np.where(leverages < 1 - 1e-9, (1 - leverages).clip(1e-9) ** -power, 0)
            scores = np.einsum("cpq,cq->cp", axes, inflations * np.einsum("cpq,cp->cq", axes, sums[..., -1]))
            return ClusterScores(scores, axes, leverages, inflations)

        return lambda part: part.remembered(token, lambda: make(part))

    @cached_property
    def covariance(self) -> Floats:
        clusters = self.clusters

        def squares(part: Part) -> tuple[Floats]:
            scores = clusters(part).scores
            return (scores.T @ scores,)

        return self.root[:-1] @ self.source.sum(squares)[0] @ self.root[:-1].T

    def df(self, contrasts: Floats) -> Floats:
        """tr(G)² / tr(G²), for Gᵢⱼ = δᵢⱼ aᵢᵀFᵢaᵢ − (Fᵢaᵢ)ᵀ(Fⱼaⱼ), where aᵢ is the contrast inflated for cluster i."""
        clusters, working = self.clusters, contrasts @ self.basis @ self.root[:-1]
        working /= np.linalg.norm(working, axis=1, keepdims=True)

        def sums(part: Part) -> tuple[Floats, Floats, Floats]:
            _, axes, leverages, inflations = clusters(part)
            count, size = working.shape
            trace, squares, products = np.zeros(count), np.zeros(count), np.zeros((count, size, size))
            step = max(_CELLS // leverages.size, 1)
            for some in (slice(first, first + step) for first in range(0, count, step)):
                inflated = working[some] @ axes * inflations[:, None]
                own = np.einsum("clp,cp->lc", inflated**2, leverages)
                pulls = (inflated * leverages[:, None] @ axes.mT).swapaxes(0, 1)
                lengths = np.einsum("lcp,lcp->lc", pulls, pulls)
                trace[some], squares[some] = (own - lengths).sum(axis=1), (own * (own - 2 * lengths)).sum(axis=1)
                products[some] = pulls.mT @ pulls
            return trace, squares, products

        trace, squares, products = self.source.sum(sums)
        return trace**2 / (squares + np.square(products).sum(axis=(1, 2)))
