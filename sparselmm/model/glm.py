"""The generalised linear model without its random effects, which gives a start for β and shows separation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.engine.chunks import Chunk, ChunkedData
from sparselmm.engine.integrals.modes import fixed_part, working_weights
from sparselmm.families.links import Identity, Link
from sparselmm.families.response import GeneralisedFamily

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


class Expansion(NamedTuple):
    """A chunk's log-likelihood near one β, as a sum over the rows of a matrix."""

    matrix: Floats  # (rows, p)
    value: float
    first: Floats  # (rows,): the derivative along each row's predictor
    weights: Floats  # (rows,): minus the second, or a positive stand-in for that


def fit_glm(chunks: ChunkedData, family: GeneralisedFamily, size: int) -> GLMFit:
    """The maximum likelihood fit of the `size` fixed effects alone, with the family's parameters at their starts."""
    level = _typical_eta(family)

    def products(chunk: Chunk) -> tuple[Floats, Floats]:
        x = chunk.data[:, :-1]
        target = chunk.observations.y if level is None else level
        return x.T @ x, (target - fixed_part(chunk, np.zeros(size))) @ x

    def expand(chunk: Chunk, beta: Floats) -> Expansion:
        rows, eta = chunk.observations, fixed_part(chunk, beta)
        on_rows = family.on(rows.for_family)
        derivatives = on_rows.derivatives(rows.y, eta)
        weights = working_weights(derivatives, family.log_concave)
        return Expansion(chunk.data[:, :-1], on_rows.kernel(rows.y, eta).value.sum(), derivatives[0], weights)

    start, *_ = np.linalg.lstsq(*chunks.sum(products))
    return newton(chunks, expand, start, np.eye(size))


def _typical_eta(family: GeneralisedFamily) -> float | None:
    """A constant η from which to start; or None, where the response itself is the best guess of each row's."""
    link: Link = family.link
    if isinstance(link, Identity):
        return None
    frequencies = family.response.frequencies
    if family.categories and frequencies is not None:
        return -float(link.eta(frequencies[0] / frequencies.sum()))
    level = float(link.eta(np.asarray(family.response.mean)))
    return level if np.isfinite(level) else 0.0


def newton(chunks: ChunkedData, expand: Callable[[Chunk, Floats], Expansion], beta: Floats, basis: Floats) -> GLMFit:
    """Newton's method with step halving from β, (p,), within the span of `basis`, (p, r)."""

    def evaluate(beta: Floats, basis: Floats) -> tuple[float, Floats, Floats]:
        """The log-likelihood, with its gradient and information along the basis."""

        def sums(chunk: Chunk) -> tuple[float, Floats, Floats]:
            matrix, value, first, weights = expand(chunk, beta)
            x = basis.T @ matrix.T
            return value, x @ first, (x * weights) @ x.T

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
