"""A fit's Z, G and R as sparse matrices. Effects lie by grouping, then by level, then by term."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.points import Batch
from sparselmm.linalg.resources import require_memory
from sparselmm.matrices.assembled import BYTES_PER_ENTRY
from sparselmm.matrices.model import KnownModel
from sparselmm.model.fitted import FittedModel, rows_in_memory
from sparselmm.partitions import equal_blocks


def fitted_model(
    fit: FittedModel, x: Floats, groups: Sequence[tuple[Ints, Floats]], solver: str
) -> tuple[KnownModel, sparse.csr_array, sparse.csr_array]:
    """The model at the estimates, and its Z and G in the user's units, from each group's codes and columns.

    The model itself keeps Z standardised, since far from the origin ZGZᵀ can cancel to nothing.
    """
    effects, levels = fit.model.covariance.effects, [int(codes.max()) + 1 for codes, _ in groups]
    z = _random_design(groups, len(x))
    to_user = _repeated(levels, [one.standardiser for one in effects])
    g = _repeated(levels, [one.matrix for one in effects])
    model = KnownModel(x, z @ to_user, g, _residual_covariance(fit), to_user, solver)
    return model, z, _repeated(levels, [one.user_matrix for one in effects])


def _random_design(groups: Sequence[tuple[Ints, Floats]], rows: int) -> sparse.csr_array:
    pieces = [sparse.csr_array((rows, 0))]
    for codes, z in groups:
        width = z.shape[1]
        columns = codes[:, None].astype(np.int64) * width + np.arange(width)
        pieces.append(sparse.csr_array((z.ravel(), columns.ravel(), np.arange(rows + 1) * width)))
    return _without_zeros(sparse.hstack(pieces))


def _repeated(counts: Sequence[int], blocks: Sequence[Floats]) -> sparse.csr_array:
    """Each block along the diagonal, so many times."""
    pieces = [sparse.kron(sparse.eye_array(count), block, "coo") for count, block in zip(counts, blocks, strict=True)]
    return _without_zeros(sparse.block_diag([sparse.coo_array((0, 0)), *pieces]))


def _residual_covariance(fit: FittedModel) -> sparse.csr_array:
    observations, size = rows_in_memory(fit).observations, fit.model.metadata.n_obs
    blocks, pieces = np.arange(size) if observations.blocks is None else observations.blocks, []
    sizes = np.bincount(blocks)
    require_memory(
        BYTES_PER_ENTRY * float(sizes @ sizes),
        f"R, with {sizes @ sizes:,} entries in blocks of up to {sizes.max():,} rows,",
        "Read the estimates from residual_structure and random_covariance() instead.",
    )
    for rows in equal_blocks(blocks):
        values = fit.model.covariance.residual.covariance(Batch(observations.coordinate_sets, rows))
        pieces.append([array.ravel() for array in np.broadcast_arrays(values, rows[:, :, None], rows[:, None])])
    values, first, second = map(np.concatenate, zip(*pieces, strict=True))
    return _without_zeros(sparse.coo_array((values, (first, second)), (size, size)))


def _without_zeros(matrix: sparse.sparray) -> sparse.csr_array:
    result = sparse.csr_array(matrix, copy=True)
    result.eliminate_zeros()
    return result
