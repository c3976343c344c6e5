"""Adaptive Gauss-Hermite quadrature over one grouping factor, for all of a chunk's subjects at once.

With b = Λu, a subject's nodes are u = û + Sx, where û is the mode and SSᵀ the inverse of the curvature H there.
The gradient is that of the sum as it is computed, so it follows û and S as they move.
The rule is that of Liu and Pierce (1994). Below, a chunk has n rows, and each subject has q effects.
"""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from scipy import special

from sparselmm.arrays import Floats, Ints
from sparselmm.engine.laplace import Mode

MOST_DIMENSIONS = 3
MOST_NODES = (351, 101, 35)  # per dimension. Beyond the first, the outer weights underflow.
_CELLS = 2**15  # rows × nodes at a time, to stay in the cache
_LEAST_TILE_ROWS = 64  # however many nodes there are; the nodes are then divided too
_JITTER = 1e-11  # on G's diagonal, so that its Cholesky factor has a derivative on the boundary too
_RELATIVE_JITTER = 1e-14  # besides, for a diagonal so large that rounding would lose the first
_LEAST_LOG_WEIGHT = -600  # keeps a node's weight from underflowing


@cache
def rule(nodes: int, dimensions: int) -> tuple[Floats, Floats]:
    """The product grid, (dimensions, points), and the logarithms of its weights for ∫ f(x) dx / (2π)^(d/2)."""
    points, weights = special.roots_hermitenorm(nodes)
    logs = np.log(weights) + points**2 / 2 - np.log(2 * np.pi) / 2
    chosen = np.array(list(product(range(nodes), repeat=dimensions))).T
    return points[chosen], logs[chosen].sum(axis=0)


def jittered_cholesky(matrix: Floats) -> Floats:
    """The Λ for quadrature. The grid turns with Λ, so unlike eigenvectors it must be a smooth function of G."""
    return np.linalg.cholesky(matrix + np.diag(_JITTER + _RELATIVE_JITTER * matrix.diagonal()))


def quadrature(mode: Mode, nodes: int) -> tuple[float, Floats, Floats, Floats]:
    """The log-likelihood, and its gradient along β, G's parameters and the family's."""
    assert mode.z_matrix is not None
    (covariance,) = mode.covariances
    (block,) = mode.z_matrix.effects.cross_blocks
    cholesky, inverse_cholesky = covariance.square_roots
    width = block.row.width
    starts = mode.starts
    counts = np.diff(starts)
    z = mode.z_matrix.z.data.reshape(-1, width)
    loads = z @ cholesky  # (n, q): η moves by loads · u
    centres = block.row.of(mode.spherical).T  # (subjects, q): û
    scales = _inverse_square_roots(
        np.eye(width) + cholesky.T @ block.of(mode.cross).T @ cholesky
    )  # (subjects, q, q): S

    def per_row(array: Floats) -> Floats:
        return np.repeat(array, counts, axis=0)

    def per_subject(array: Floats) -> Floats:
        return np.add.reduceat(array, starts[:-1])

    grid, log_weights = rule(nodes, width)
    reach = np.einsum("nq,nqr->nr", loads, per_row(scales))  # η = η̂ + reach · x
    sums = _integrate(mode, reach, centres, scales, grid, log_weights)
    value = float(sums.log_sums.sum() + np.log(np.einsum("lqq->lq", scales)).sum())

    # The means of ∇g and of ∇g xᵀ over the nodes, for the integrand exp(g), are the derivatives along û and S.
    along_nodes = per_subject(loads[:, :, None] * sums.scores[:, None, :])
    along_nodes -= centres[:, :, None] * sums.moments[:, None, 0] + scales @ sums.moments[:, 1:]

    # S moves with H, and H with each row's second derivative.
    first, second, third = mode.derivatives
    upper = np.triu(scales.mT @ along_nodes[..., 1:] + np.eye(width))
    against_curvature = scales @ ((upper + upper.mT) / 2 * (1 - np.eye(width) / 2)) @ scales.mT  # −∂ℓ/∂H
    weighted_loads = np.einsum("nqr,nr->nq", per_row(against_curvature), loads)
    leverage = np.einsum("nq,nq->n", weighted_loads, loads)

    # û moves so that ∇g stays zero there. One solve with H carries the derivative along û back to the rows.
    along_mode = along_nodes[..., 0] + per_subject(loads * (third * leverage)[:, None])
    adjoint = per_row(np.einsum("lqr,lsr,ls->lq", scales, scales, along_mode))
    adjoint_eta = np.einsum("nq,nq->n", adjoint, loads)

    along_eta = sums.scores[:, 0] + third * leverage + second * adjoint_eta
    along_loads = along_eta[:, None] * per_row(centres) + np.einsum("nqr,nr->nq", per_row(scales), sums.scores[:, 1:])
    along_loads += first[:, None] * adjoint + 2 * second[:, None] * weighted_loads
    along_g = _through_cholesky(z.T @ along_loads, cholesky, inverse_cholesky)
    of_family = mode.family.parameter_derivatives(mode.y, mode.trials, mode.eta)
    through_nodes = np.array([adjoint_eta @ of_first + leverage @ of_second for _, of_first, of_second in of_family])
    return (
        value,
        along_eta @ mode.x,
        np.einsum("jab,ab->j", covariance.derivatives, along_g),
        sums.family_scores + through_nodes,
    )


class _NodeSums(NamedTuple):
    """Sums over the nodes x. The means are under each subject's posterior weights on them."""

    log_sums: Floats  # (subjects,): of the weighted integrand
    moments: Floats  # (subjects, 1 + q, 1 + q): the means of (1, x)(1, x)ᵀ
    scores: Floats  # (n, 1 + q): the means of each row's ∂ log p / ∂η · (1, x)
    family_scores: Floats  # the means of ∂ log p along each of the family's parameters, summed over the rows


def _integrate(
    mode: Mode, reach: Floats, centres: Floats, scales: Floats, grid: Floats, log_weights: Floats
) -> _NodeSums:
    """One pass over all rows and nodes. At the node x, η = η̂ + reach · x and u = centres + scales · x."""
    starts = mode.starts
    family = mode.family
    basis = np.vstack([np.ones(grid.shape[1]), grid])
    squares = (basis[:, None] * basis).reshape(-1, grid.shape[1])
    eta_coefficients = np.vstack([mode.eta, reach.T])  # of (1, x)
    u_coefficients = np.concatenate([centres[:, :, None], scales], axis=2)
    priors = (u_coefficients.mT @ u_coefficients).reshape(len(centres), -1) / -2  # −½|u|² is this times `squares`
    # The integrand is largest at the mode, so relative to that nothing overflows.
    mode_densities = np.add.reduceat(family.log_density(mode.y, mode.trials, mode.eta)[0], starts[:-1])
    log_peaks = mode_densities + priors[:, 0]
    priors[:, 0] = -mode_densities

    counts = np.diff(starts)
    moments = np.zeros((len(squares), len(centres)))
    scores = np.zeros(eta_coefficients.shape)
    family_scores = np.zeros((len(family.parameters), len(centres)))
    for subjects, rows, points in _tiles(starts, grid.shape[1]):
        y, trials = mode.y[rows], mode.trials[rows]
        eta = basis[:, points].T @ eta_coefficients[:, rows]  # (points, rows)
        densities, derivatives = family.log_density(y, trials, eta)
        first_rows = starts[subjects] - rows.start
        logs = np.add.reduceat(densities, first_rows, axis=1)
        logs += squares[:, points].T @ priors[subjects].T + log_weights[points, None]
        weights = np.exp(np.maximum(logs, _LEAST_LOG_WEIGHT))
        moments[:, subjects] += squares[:, points] @ weights
        derivatives *= np.repeat(weights, counts[subjects], axis=1)
        scores[:, rows] += basis[:, points] @ derivatives
        for total, (of_density, _, _) in zip(family_scores, family.parameter_derivatives(y, trials, eta), strict=True):
            total[subjects] += (weights * np.add.reduceat(of_density, first_rows, axis=1)).sum(axis=0)
    totals = moments[0]
    return _NodeSums(
        log_sums=log_peaks + np.log(totals),
        moments=(moments / totals).T.reshape(-1, len(basis), len(basis)),
        scores=(scores / np.repeat(totals, counts)).T,
        family_scores=family_scores @ (1 / totals),
    )


def _tiles(starts: Ints, points: int) -> Iterator[tuple[slice, slice, slice]]:
    """Whole subjects, their rows, and as many of the grid's points as keep the product small."""
    marks = np.arange(0, starts[-1], max(_CELLS // points, _LEAST_TILE_ROWS))
    for first, last in pairwise(np.unique([*np.searchsorted(starts, marks), len(starts) - 1])):
        most = max(2 * _CELLS // (starts[last] - starts[first]), 1)
        for point in range(0, points, most):
            yield slice(first, last), slice(starts[first], starts[last]), slice(point, point + most)


def _inverse_square_roots(curvatures: Floats) -> Floats:
    """Upper-triangular S with SSᵀ = H⁻¹."""
    if curvatures.shape[1] == 1:
        return curvatures**-0.5
    return np.triu(np.linalg.inv(np.linalg.cholesky(curvatures)).mT)


def _through_cholesky(along_cholesky: Floats, cholesky: Floats, inverse: Floats) -> Floats:
    """A gradient along G, from that along its Cholesky factor."""
    lower = np.tril(cholesky.T @ np.tril(along_cholesky))
    halved_diagonal = 1 - np.eye(len(cholesky)) / 2
    return inverse.T @ (lower * halved_diagonal) @ inverse
