"""A fit's Z, G and R as sparse matrices. Effects lie by grouping, then by level, then by term."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from sparselmm.arrays import Floats
from sparselmm.codes import equal_blocks
from sparselmm.covariance.points import Batch
from sparselmm.design.encoding import Group
from sparselmm.linalg.resources import require_memory
from sparselmm.matrices.assembled import BYTES_PER_ENTRY
from sparselmm.matrices.design import KnownDesign
from sparselmm.matrices.model import KnownModel
from sparselmm.matrices.reading import Side, input_labels
from sparselmm.model.fitted import FittedModel, design_of, rows_in_memory


def fitted_design_and_model(fit: FittedModel) -> tuple[KnownDesign, KnownModel]:
    """The matrices at the estimates in the user's units, and the model that computes with them.

    The model keeps Z standardised, since far from the origin ZGZᵀ can cancel to nothing.
    """
    design = design_of(fit)
    x = design.x
    groups = tuple(design.groups.values())
    effects = fit.model.covariance.effects
    levels = [int(group.factor.codes.max()) + 1 for group in groups]

    z = _random_design(groups, len(x))
    to_user = _repeated(levels, [one.standardiser for one in effects])
    standardised_g = _repeated(levels, [one.matrix for one in effects])
    r = _residual_covariance(fit)
    model = KnownModel(x, z @ to_user, standardised_g, r, to_user, fit.model.route.solver)
    known = KnownDesign(
        x=x,
        z=z,
        g=_repeated(levels, [one.user_matrix for one in effects]),
        r=r,
        offset=design.offset,
        rows=Side("fitted rows", len(x), input_labels(design.rows)[design.rows.used]),
        terms=Side("columns of X", x.shape[1], pd.Index(fit.model.metadata.columns)),
        effects=Side("columns of Z", z.shape[1], _effect_labels(groups)),
        layout=design.rows,
    )
    return known, model


def _effect_labels(groups: tuple[Group, ...]) -> pd.MultiIndex | None:
    if not groups:
        return None
    names = ["group", "level", "term"]
    each = [pd.MultiIndex.from_product([[g.factor.name], np.asarray(g.factor.levels), g.columns]) for g in groups]
    # MultiIndex.append would try to sort one group's dates among another's numbers.
    return pd.MultiIndex.from_frame(pd.concat([one.to_frame(index=False) for one in each]), names=names)


def _random_design(groups: Sequence[Group], rows: int) -> sparse.csr_array:
    pieces = [sparse.csr_array((rows, 0))]
    for group in groups:
        z = group.z
        width = z.shape[1]
        columns = group.factor.codes[:, None].astype(np.int64) * width + np.arange(width)
        pieces.append(sparse.csr_array((z.ravel(), columns.ravel(), np.arange(rows + 1) * width)))
    return _without_zeros(sparse.hstack(pieces))


def _repeated(counts: Sequence[int], blocks: Sequence[Floats]) -> sparse.csr_array:
    """Each block along the diagonal, so many times."""
    pieces = [sparse.kron(sparse.eye_array(count), block, "coo") for count, block in zip(counts, blocks, strict=True)]
    return _without_zeros(sparse.block_diag([sparse.coo_array((0, 0)), *pieces]))


def _residual_covariance(fit: FittedModel) -> sparse.csr_array:
    observations = rows_in_memory(fit).observations
    size = fit.model.metadata.n_obs
    blocks = np.arange(size) if observations.blocks is None else observations.blocks
    sizes = np.bincount(blocks)
    require_memory(
        BYTES_PER_ENTRY * float(sizes @ sizes),
        f"R, with {sizes @ sizes:,} entries in blocks of up to {sizes.max():,} rows,",
        "Read the estimates from residual_structure and random_covariance() instead.",
    )
    pieces = []
    for rows in equal_blocks(blocks):
        values = fit.model.covariance.residual.covariance(Batch(observations.coordinate_sets, rows))
        pieces.append([array.ravel() for array in np.broadcast_arrays(values, rows[:, :, None], rows[:, None])])
    values, first, second = map(np.concatenate, zip(*pieces, strict=True))
    return _without_zeros(sparse.coo_array((values, (first, second)), (size, size)))


def _without_zeros(matrix: sparse.sparray) -> sparse.csr_array:
    result = sparse.csr_array(matrix, copy=True)
    result.eliminate_zeros()
    return result
