"""Adaptive Gauss-Hermite quadrature over one grouping factor, for all of a part's subjects at once.

With b = Λu, a subject's nodes are u = û + Sx, where û is the mode and SSᵀ the inverse of the curvature H there.
The gradient is that of the sum as it is computed, so it follows û and S as they move.
"""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise, product

import numpy as np
from scipy import special

from sparselmm.arrays import Floats, Ints
from sparselmm.engine.laplace import Mode

MOST_DIMENSIONS = 3
MOST_NODES = (351, 101, 35)  # per dimension. Beyond the first, the outer weights underflow.
_CELLS = 2**15  # rows × nodes at a time, to stay in the cache
_JITTER = 1e-11  # on G's diagonal, so that its Cholesky factor has a derivative on the boundary too


@cache
def rule(nodes: int, dimensions: int) -> tuple[Floats, Floats]:
    """The product grid, (dimensions, points), and the logarithms of its weights for ∫ f(x) dx / (2π)^(d/2)."""
    points, weights = special.roots_hermitenorm(nodes)
    logs = np.log(weights) + points**2 / 2 - np.log(2 * np.pi) / 2
    chosen = np.array(list(product(range(nodes), repeat=dimensions))).T
    return points[chosen], logs[chosen].sum(axis=0)


def cholesky_root(matrix: Floats) -> Floats:
    """The Λ for quadrature. The grid turns with Λ, so unlike eigenvectors it must be a smooth function of G."""
    return np.linalg.cholesky(matrix + np.diag(_JITTER + 1e-14 * matrix.diagonal()))


def quadrature(mode: Mode, nodes: int) -> tuple[float, Floats, Floats, Floats]:
    """The log-likelihood, and its gradient along β, G's parameters and the family's."""
    assert mode.z_matrix is not None
    (covariance,), (link,) = mode.covariances, mode.z_matrix.effects.links
    root, width, starts = covariance.roots[0], link.row.width, mode.starts
    z, counts = mode.z_matrix.z.data.reshape(-1, width), np.diff(starts)
    loads, centres = z @ root, link.row.of(mode.spherical).T
    scales = _inverse_roots(np.eye(width) + root.T @ link.of(mode.cross).T @ root)

    def per_row(array: Floats) -> Floats:
        return np.repeat(array, counts, axis=0)

    def per_subject(array: Floats) -> Floats:
        return np.add.reduceat(array, starts[:-1])

    grid, log_weights = rule(nodes, width)
    reach = np.einsum("nq,nqr->nr", loads, per_row(scales))  # η = η̂ + reach · x
    values, moments, pulls, direct = _integrate(mode, reach, centres, scales, grid, log_weights)

    # The means of ∇g and of ∇g xᵀ over the nodes, for the integrand exp(g), say how the sum answers û and S.
    answers = per_subject(loads[:, :, None] * pulls[:, None, :])
    answers -= centres[:, :, None] * moments[:, None, 0] + scales @ moments[:, 1:]
    upper = np.triu(scales.mT @ answers[..., 1:] + np.eye(width))
    softness = scales @ ((upper + upper.mT) / 2 * (1 - np.eye(width) / 2)) @ scales.mT  # −∂ℓ/∂H
    softened = np.einsum("nqr,nr->nq", per_row(softness), loads)
    leverage = np.einsum("nq,nq->n", softened, loads)
    first, second, third = mode.slopes
    pull = answers[..., 0] + per_subject(loads * (third * leverage)[:, None])
    adjoint = per_row(np.einsum("lqr,lsr,ls->lq", scales, scales, pull))
    moved = np.einsum("nq,nq->n", adjoint, loads)
    along_eta = pulls[:, 0] + third * leverage + second * moved
    along_loads = along_eta[:, None] * per_row(centres) + np.einsum("nqr,nr->nq", per_row(scales), pulls[:, 1:])
    along_loads += first[:, None] * adjoint + 2 * second[:, None] * softened
    own = mode.family.parameter_slopes(mode.y, mode.trials, mode.eta)
    return (
        float(values.sum() + np.log(np.einsum("lqq->lq", scales)).sum()),
        along_eta @ mode.x,
        np.einsum("jab,ab->j", covariance.derivatives, _through_cholesky(z.T @ along_loads, *covariance.roots)),
        direct + np.array([moved @ of_first + leverage @ of_second for _, of_first, of_second in own]),
    )


def _integrate(
    mode: Mode, reach: Floats, centres: Floats, scales: Floats, grid: Floats, log_weights: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    """Each subject's log sum; and under its posterior weights on the nodes, the means of (1, x)(1, x)ᵀ, of each
    row's ∂ log p / ∂η · (1, x), and in total of ∂ log p along the family's parameters.
    """
    starts, family = mode.starts, mode.family
    basis = np.vstack([np.ones(grid.shape[1]), grid])
    squares = (basis[:, None] * basis).reshape(-1, grid.shape[1])
    lines, places = np.vstack([mode.eta, reach.T]), np.concatenate([centres[:, :, None], scales], axis=2)
    priors = (places.mT @ places).reshape(len(places), -1) / -2  # −½|u|² is this times `squares`
    # The integrand is largest at the mode, so relative to that nothing overflows.
    peaks = np.add.reduceat(family.log_density(mode.y, mode.trials, mode.eta)[0], starts[:-1])
    tops, priors[:, 0] = peaks + priors[:, 0], -peaks
    counts, moments, pulls = np.diff(starts), np.zeros((len(squares), len(centres))), np.zeros(lines.shape)
    scores = np.zeros((len(family.parameters), len(centres)))
    for subjects, rows, points in _tiles(starts, grid.shape[1]):
        y, trials, eta = mode.y[rows], mode.trials[rows], basis[:, points].T @ lines[:, rows]  # (points, rows)
        densities, slopes = family.log_density(y, trials, eta)
        firsts = starts[subjects] - rows.start
        logs = np.add.reduceat(densities, firsts, axis=1)
        logs += squares[:, points].T @ priors[subjects].T + log_weights[points, None]
        weights = np.exp(np.maximum(logs, -600))
        moments[:, subjects] += squares[:, points] @ weights
        slopes *= np.repeat(weights, counts[subjects], axis=1)
        pulls[:, rows] += basis[:, points] @ slopes
        for total, own in zip(scores, family.parameter_slopes(y, trials, eta), strict=True):
            total[subjects] += (weights * np.add.reduceat(own[0], firsts, axis=1)).sum(axis=0)
    totals = moments[0]
    means = (moments / totals).T.reshape(-1, len(basis), len(basis))
    return tops + np.log(totals), means, (pulls / np.repeat(totals, counts)).T, scores @ (1 / totals)


def _tiles(starts: Ints, points: int) -> Iterator[tuple[slice, slice, slice]]:
    """Whole subjects, their rows, and as many of the grid's points as keep the product small."""
    marks = np.arange(0, starts[-1], max(_CELLS // points, 64))
    for first, last in pairwise(np.unique([*np.searchsorted(starts, marks), len(starts) - 1])):
        most = max(2 * _CELLS // (starts[last] - starts[first]), 1)
        for point in range(0, points, most):
            yield slice(first, last), slice(starts[first], starts[last]), slice(point, point + most)


def _inverse_roots(curvatures: Floats) -> Floats:
    """Upper-triangular S with SSᵀ = H⁻¹."""
    return curvatures**-0.5 if curvatures.shape[1] == 1 else np.triu(np.linalg.inv(np.linalg.cholesky(curvatures)).mT)


def _through_cholesky(along_root: Floats, root: Floats, inverse: Floats) -> Floats:
    """A gradient along G, from that along its Cholesky factor."""
    return inverse.T @ (np.tril(root.T @ np.tril(along_root)) * (1 - np.eye(len(root)) / 2)) @ inverse
