"""The expected information from V itself, where no operator can hold V′ still while V moves.

That is so for correlated levels, for a sparse precision, and for Vecchia's approximation, whose exact V stands in.
"""

from typing import Any

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.codes import equal_blocks
from sparselmm.engine.chunks import Chunk
from sparselmm.engine.gaussian import GaussianPoint
from sparselmm.engine.operators.forms import NeighboursForm, PrecisionForm
from sparselmm.errors import InputError

_MOST_ROWS = 3000  # that V joins
_MOST_OPERATIONS = 1e12


def needs_dense_traces(point: GaussianPoint) -> bool:
    form = point.likelihood.chunks.route.operator
    return bool(point.model.correlated) or isinstance(form, NeighboursForm | PrecisionForm)


def dense_operations(point: GaussianPoint) -> float:
    """Roughly those of `dense_traces`. They are infinite where a block of V would be too large."""

    def cubes(chunk: Chunk) -> tuple[float]:
        sizes = np.unique_counts(chunk.observations.components).counts
        return (np.sum(sizes**3.0) if sizes.max() <= _MOST_ROWS else np.inf,)

    return point.likelihood.chunks.sum(cubes)[0] * 2 * (point.model.parameters.size + 1)


def dense_traces(point: GaussianPoint) -> tuple[Floats, Floats]:
    """½ tr(PV′ⱼPV′ₖ), as (k, k); and each ∂Φ/∂θⱼ, as (k, p, p)."""
    if dense_operations(point) > _MOST_OPERATIONS:
        raise InputError(
            "For this model the expected information takes V in dense blocks, and those are too large. "
            "Use information='observed'."
        )
    model, constrained, root = point.model, point.constrained, point.coefficient_root
    lower, upper = model.parameters.neighbours(constrained)
    sides = [
        [model.at(np.where(own, end, constrained)) for end in (lower, upper)] for own in np.eye(len(lower), dtype=bool)
    ]

    def sums(chunk: Chunk) -> tuple[Any, ...]:
        rows = chunk.observations
        traces, across = np.zeros((2, len(sides), len(sides)))
        with_x = np.zeros((len(sides), root.shape[1], root.shape[1]))
        for members in equal_blocks(rows.components):
            inverse = np.linalg.inv(rows.covariance(model, members))
            x = chunk.data[members] @ root  # XΦ^½
            products = np.array(
                [inverse @ (rows.covariance(up, members) - rows.covariance(down, members)) for down, up in sides]
            )
            products /= (upper - lower)[:, None, None, None]  # V⁻¹V′
            traces += np.einsum("jbmn,kbnm->jk", products, products, optimize=True)
            moved = products @ (inverse @ x)
            with_x += np.einsum("bmp,jbmq->jpq", x, moved, optimize=True)
            across += np.einsum("jbmp,kbmp->jk", products.mT @ x, moved, optimize=True)
        return traces, across, with_x

    traces, across, with_x = point.likelihood.chunks.sum(sums)
    if point.likelihood.restricted:
        traces += np.einsum("jpq,kpq->jk", with_x, with_x) - across - across.T
    return traces / 2, root[:-1] @ with_x @ root[:-1].T
