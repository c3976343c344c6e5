"""The variances of the residuals y − Xβ̂ − Zb̂ = RPy, which are the diagonal of RPR."""

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.binding import variances
from sparselmm.covariance.model import CovarianceModel
from sparselmm.engine.chunks import Chunk
from sparselmm.engine.operators.dense import Stacks
from sparselmm.engine.operators.interface import listed

_ROUNDING = 1e-9  # a residual that keeps less than this share of its error's variance has none


def residual_variances(chunk: Chunk, model: CovarianceModel, root: Floats) -> Floats:
    """For a chunk's rows, given a (p, p) square root of Φ. It is zero for a row that the model fits exactly.

    WPW = W − UC⁻¹Uᵀ − EEᵀ with E = WV⁻¹XΦ^½. That is RPR, unless W has absorbed a grouping.
    """
    v = chunk.by_rows(model)
    of_r = variances(model.residual, chunk.observations.coordinate_sets)
    mixture = chunk.route.view.weights(np.pad(root, (0, 1)))  # over [X y], with nothing of y
    fixed = v.packing.mixed(v.data.errors, mixture)
    shared = None if v.z_matrix is None else v.z_matrix.spread(v.factor.conditional())  # on W's pairs
    if model.absorbed is not None:
        assert isinstance(chunk.w_pattern, Stacks)
        found = _through_blocks(chunk.w_pattern, model, shared, fixed)
    else:
        found = of_r - np.square(fixed).sum(axis=1)
        if shared is not None:
            first, second = listed(chunk.w_pattern.pairs)
            diagonal = np.empty(len(found))
            diagonal[first[first == second]] = shared[first == second]
            found -= diagonal
    return np.where(found > _ROUNDING * of_r, found, 0.0)


def _through_blocks(pattern: Stacks, model: CovarianceModel, shared: Floats | None, fixed: Floats) -> Floats:
    """The diagonal of T · WPW · Tᵀ for T = RW⁻¹, which acts within each of W's blocks."""
    found = np.empty(len(fixed))
    for stack in pattern.stacks:
        r = stack.covariance(model.residual)
        share = np.linalg.solve(stack.covariance(model.block_kernel), r).mT
        r, share = r[stack.pattern], share[stack.pattern]
        if shared is not None:
            r = r - share @ stack.on_pairs(shared)
        found[stack.rows] = stack.to_rows((r * share).sum(axis=2) - np.square(share @ stack.of(fixed)).sum(axis=2))
    return found
