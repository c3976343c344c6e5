"""The model without its random effects, which gives a start for β."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.engine.chunks import Chunk, ChunkedData
from sparselmm.engine.laplace import fixed_part, outcomes
from sparselmm.families.family import GeneralisedFamily
from sparselmm.families.links import BinaryLink

_MOST_STEPS = 200


@dataclass(frozen=True)
class PlainFit:
    beta: Floats
    root: Floats  # of its covariance
    step: Floats  # the one that would come next

    @property
    def well_determined(self) -> bool:
        """Whether the rows pin β down in every direction, on the scale of X's basis."""
        return bool(np.all(np.abs(self.step) < 1e-3) and np.linalg.svd(self.root, compute_uv=False).max(initial=0) < 3)


def plain_fit(chunks: ChunkedData, family: GeneralisedFamily, size: int) -> PlainFit:
    # X's columns are orthonormal, so this start takes out as much of the offset as they can.
    (offsets,) = chunks.sum(lambda chunk: (fixed_part(chunk, np.zeros(size)) @ chunk.data[:, :-1],))
    start = -offsets / chunks.rows
    return newton(chunks, family, lambda chunk, beta: (*outcomes(chunk), fixed_part(chunk, beta)), start, np.eye(size))


def newton(
    chunks: ChunkedData,
    density: GeneralisedFamily | BinaryLink,
    rows: Callable[[Chunk, Floats], tuple[Floats, Floats, Floats]],
    beta: Floats,
    root: Floats,
) -> PlainFit:
    """Newton's method from β, within the span of `root`. `rows` gives a part's counts, trials and η at any β."""

    def at(beta: Floats, root: Floats) -> tuple[float, Floats, Floats]:
        def sums(chunk: Chunk) -> tuple[float, Floats, Floats]:
            given, x = rows(chunk, beta), root.T @ chunk.data[:, :-1].T
            first, second, _ = density.slopes(*given)
            return density.log_density(*given)[0].sum(), x @ first, (x * -second) @ x.T

        return chunks.sum(sums)

    value, gradient, information = at(beta, root)
    for _ in range(_MOST_STEPS):
        # Each step whitens the columns for the next, so that an outlying row does not square their condition.
        values, axes = np.linalg.eigh(information)
        whitener = axes / np.sqrt(np.maximum(values, 1e-14 * values.max(initial=0) + 1e-100))
        root, gradient = root @ whitener, gradient @ whitener
        step = root @ gradient
        if not gradient @ gradient > 1e-11 or np.abs(step).max() < 1e-8:
            break
        longest = min(1, (5 + np.linalg.norm(beta)) / np.linalg.norm(step))
        for shrink in longest * 0.5 ** np.arange(30):
            if (trial := at(beta + shrink * step, root))[0] > value - 1e-13 * abs(value):
                beta, (value, gradient, information) = beta + shrink * step, trial
                break
        else:
            break
    return PlainFit(beta, root, step)
