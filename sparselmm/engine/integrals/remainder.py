"""An estimate of the error of Laplace's approximation over correlated levels, where no quadrature is possible.

Under the Gaussian at the mode, the integral is Laplace's times E exp(Σ rₗ), where rₗ is what a quadratic leaves of the
log density of level l's rows. Each level's own log E exp(rₗ) takes a small quadrature. Between two levels there is the
covariance of their cubic terms, which is the leading one (Shun and McCullagh, 1995).
"""

import numpy as np

from sparselmm.arrays import Floats, Ints
from sparselmm.engine.chunks import Chunk
from sparselmm.engine.integrals.modes import Mode
from sparselmm.engine.integrals.rules import rule

_BATCH_ENTRIES = 2**22  # of cells × q³ at a time


def log_remainder(chunk: Chunk, mode: Mode, nodes: int) -> float:
    """The log-likelihood less Laplace's, on a chunk whose only grouping has correlated levels."""
    assert mode.z_matrix is not None
    (block,) = mode.z_matrix.effects.cross_blocks
    (grouping,) = chunk.observations.groupings
    z, codes, count = grouping.z, mode.z_matrix.codes(0), len(block.row.levels)
    covariances = block.of(mode.exact.factor.conditional()).transpose(2, 0, 1)  # of two levels' effects, by cell
    is_own = block.row_levels == block.column_levels
    values, axes = np.linalg.eigh(covariances[is_own])
    reach = np.einsum("nq,nqr->nr", z, (axes * np.sqrt(values.clip(0))[:, None])[codes])  # η moves by reach · x

    def by_level(of_rows: Floats) -> Floats:
        total = np.zeros((count, *of_rows.shape[1:]))
        np.add.at(total, codes, of_rows)
        return total

    third = mode.derivatives[2]
    skews = third * np.square(reach).sum(axis=1)
    loads = mode.exact.gather(skews[:, None])
    level_skews = by_level(skews[:, None] * z)
    linear = np.vdot(loads, mode.exact.factor.solve(loads))
    linear -= np.einsum("la,lab,lb->", level_skews, covariances[is_own], level_skews)

    cubes = by_level(np.einsum("n,na,nb,nc->nabc", third, z, z, z))
    cubic = 0.0
    others = np.flatnonzero(~is_own)  # those beyond C's pattern are left out, since a correlation's cube is small there
    for cells in np.array_split(others, len(others) * cubes[0].size // _BATCH_ENTRIES + 1):
        moved = cubes[block.column_levels[cells]]
        for _ in range(3):
            moved = np.einsum("sad,sbcd->sabc", covariances[cells], moved)
        cubic += np.vdot(cubes[block.row_levels[cells]], moved)
    return _own_levels(mode, reach, codes, nodes) + float(linear / 8 + cubic / 12)


def _own_levels(mode: Mode, reach: Floats, codes: Ints, nodes: int) -> float:
    """Σ log E exp(rₗ)."""
    first, second, _ = mode.derivatives
    at_mode = mode.family.kernel(mode.y, mode.eta).value
    logs = np.full(codes.max() + 1, -np.inf)
    points, log_weights = rule(nodes, reach.shape[1])
    for point, log_weight in zip(points.T, log_weights, strict=True):
        step = reach @ point
        remainders = mode.family.kernel(mode.y, mode.eta + step).value - at_mode - step * (first + second * step / 2)
        logs = np.logaddexp(logs, np.bincount(codes, remainders) + log_weight - point @ point / 2)
    return float(logs.sum())
