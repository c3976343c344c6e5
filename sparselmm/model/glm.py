"""The generalised linear model without its random effects, which gives a start for β and shows separation."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.engine.chunks import Chunk, ChunkedData
from sparselmm.engine.laplace import fixed_part, outcomes
from sparselmm.families.family import GeneralisedFamily
from sparselmm.families.links import BinaryLink

_MOST_STEPS = 200
_MOST_HALVINGS = 30
_LEAST_DECREMENT = 1e-11  # Newton's method stops once gᵀH⁻¹g, twice the predicted increase, is no larger
_LEAST_STEP = 1e-8  # or once no coefficient would move this far
_LONGEST_STEP = 5  # beyond the length of β itself
_ROUNDING = 1e-13  # the share by which the log-likelihood may fall in a step that is accepted
_RELATIVE_FLOOR, _ABSOLUTE_FLOOR = 1e-14, 1e-100  # under the information's eigenvalues, so that it has an inverse

# β is well determined if its next step, and its standard error in any direction, are below these.
_SETTLED_STEP = 1e-3
_LARGEST_ERROR = 3


@dataclass(frozen=True)
class GLMFit:
    """Where Newton's method stopped."""

    beta: Floats  # (p,)
    covariance_root: Floats  # (p, r): S with Cov(β) = SSᵀ, for a search in r directions
    step: Floats  # (p,): the one that would come next

    @property
    def well_determined(self) -> bool:
        """Whether the rows pin β down in every direction, on the scale of X's basis."""
        if not np.all(np.abs(self.step) < _SETTLED_STEP):
            return False
        std_errors = np.linalg.svd(self.covariance_root, compute_uv=False)
        return bool(std_errors.max(initial=0) < _LARGEST_ERROR)


def fit_glm(chunks: ChunkedData, family: GeneralisedFamily, size: int) -> GLMFit:
    """The maximum likelihood fit of the `size` fixed effects alone."""

    def offset_products(chunk: Chunk) -> tuple[Floats]:
        return (fixed_part(chunk, np.zeros(size)) @ chunk.data[:, :-1],)

    def rows(chunk: Chunk, beta: Floats) -> tuple[Floats, Floats, Floats]:
        return *outcomes(chunk), fixed_part(chunk, beta)

    # XᵀX = nI, so this start takes out as much of the offset as X's columns can.
    (products,) = chunks.sum(offset_products)
    return newton(chunks, family, rows, -products / chunks.rows, np.eye(size))


def newton(
    chunks: ChunkedData,
    density: GeneralisedFamily | BinaryLink,
    rows: Callable[[Chunk, Floats], tuple[Floats, Floats, Floats]],
    beta: Floats,
    basis: Floats,
) -> GLMFit:
    """Newton's method with step halving from β, (p,), within the span of `basis`, (p, r).

    `rows` gives a chunk's counts, trials and linear predictor η at any β.
    """

    def evaluate(beta: Floats, basis: Floats) -> tuple[float, Floats, Floats]:
        """The log-likelihood, with its gradient and information along the basis."""

        def sums(chunk: Chunk) -> tuple[float, Floats, Floats]:
            given = rows(chunk, beta)
            x = basis.T @ chunk.data[:, :-1].T
            first, second, _ = density.derivatives(*given)
            return density.log_density(*given)[0].sum(), x @ first, (x * -second) @ x.T

        return chunks.sum(sums)

    value, gradient, information = evaluate(beta, basis)
    for _ in range(_MOST_STEPS):
        # Each step whitens the columns for the next, so that an outlying row does not square their condition.
        values, axes = np.linalg.eigh(information)
        floor = _RELATIVE_FLOOR * values.max(initial=0) + _ABSOLUTE_FLOOR
        whitener = axes / np.sqrt(np.maximum(values, floor))
        basis = basis @ whitener
        gradient = gradient @ whitener
        step = basis @ gradient
        if not gradient @ gradient > _LEAST_DECREMENT or np.abs(step).max() < _LEAST_STEP:
            break
        longest = min(1, (_LONGEST_STEP + np.linalg.norm(beta)) / np.linalg.norm(step))
        for fraction in longest * 0.5 ** np.arange(_MOST_HALVINGS):
            candidate = beta + fraction * step
            trial = evaluate(candidate, basis)
            if trial[0] > value - _ROUNDING * abs(value):
                beta = candidate
                value, gradient, information = trial
                break
        else:
            break
    return GLMFit(beta, basis, step)
