"""The Gaussian log-likelihood, restricted or not, with β profiled out.

ℓ = −½[m log 2π + log|V| + rᵀV⁻¹r + log|XᵀV⁻¹X|], with m = n − p. For ML, m = n and the last term goes.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from scipy.linalg import lapack

from sparselmm.arrays import Floats
from sparselmm.covariance.model import CovarianceModel
from sparselmm.covariance.parameters import Parameters
from sparselmm.engine.chunks import Chunk, ChunkedData
from sparselmm.engine.evaluators import ByLevels, ByStatistics
from sparselmm.engine.rivals import Rivals, Splits, neighbour_shifts, splits_by_products, splits_by_rows, subset_shifts
from sparselmm.linalg.solvers import NotPositiveDefinite


@dataclass(frozen=True)
class GaussianLikelihood:
    chunks: ChunkedData
    model: CovarianceModel
    restricted: bool
    held: Floats | None = None  # β, where it is not to be profiled out

    approximate_hessian: ClassVar[bool] = False

    @property
    def parameters(self) -> Parameters:
        return self.model.parameters

    @property
    def rows(self) -> int:
        return self.chunks.rows

    @property
    def noise(self) -> float:
        margin = self.parameters.margin  # bounds the condition of W, by which rounding errors grow
        return 1e-11 + self.rows * (1e-13 if margin is None else 1e-16 / margin.max())

    @property
    def simple_errors(self) -> bool:
        return self.chunks.route.by_statistics is not None

    def __call__(self, unconstrained: Floats) -> "GaussianPoint":
        return GaussianPoint(self, unconstrained)

    def inside(self, margin: float) -> "GaussianLikelihood | None":
        """With W kept this far from singular. None where W is fixed, or is all of V."""
        margins = np.zeros(self.parameters.size)
        margins[self.model.block_parameters] = margin
        if not self.model.low_rank or not margins.any():
            return None
        return replace(self, model=replace(self.model, parameters=replace(self.parameters, margin=margins)))

    def at_fixed_beta(self, beta: Floats) -> "GaussianLikelihood":
        return replace(self, restricted=False, held=beta)

    def with_beta(self, unconstrained: Floats, beta: Floats) -> Floats:
        return unconstrained

    def rivals(self, point: "GaussianPoint") -> Rivals:
        model, residual = point.model, point.residual
        to_residuals = np.eye(len(residual))  # takes [X y] to [X r]
        to_residuals[:, -1] = residual

        def counts_and_squares(sets: list[Floats]) -> tuple[Floats, Floats]:
            squares = np.array([rows.T @ rows for rows in sets])
            return np.array([len(rows) for rows in sets]), to_residuals.T @ squares @ to_residuals

        def splits(chunk: Chunk) -> Splits:
            state = chunk.at(model)
            if isinstance(state, ByStatistics):
                return splits_by_products(state)
            state = chunk.marginal(model)
            data, solved = chunk.data, state.data.solved
            groups = chunk.observations.residual_groups(model)
            factor = None if state.z_matrix is None else state.factor
            return splits_by_rows(chunk, data, solved, state.solve, np.ones(len(data)), factor, groups)

        def subsets(chunk: Chunk) -> tuple[Floats, Floats]:
            solved = chunk.marginal(model).data.solved
            return counts_and_squares([solved, *(solved[rows] for rows in chunk.observations.with_own_variance(model))])

        def differences(chunk: Chunk) -> tuple[Floats, Floats]:
            data, pairs = chunk.data, chunk.observations.neighbours(model)
            return counts_and_squares([data, *(data.take(one, 0) - data.take(other, 0) for one, other in pairs)])

        beta = point.coefficients
        found = Rivals.of(Splits(*self.chunks.sum(splits)).times(to_residuals), beta)
        if len(beta) and model.heteroscedastic:
            found.betas.extend(beta + shift for shift in subset_shifts(*self.chunks.sum(subsets)))
        if len(beta) and self.chunks.route.operator.bandwidth != 0:
            found.betas.extend(beta + shift for shift in neighbour_shifts(*self.chunks.sum(differences)))
        return found


class GaussianPasses:
    """The likelihood at one V. Making it is the first pass; derivatives, along the natural form, make the second."""

    def __init__(self, likelihood: GaussianLikelihood, model: CovarianceModel) -> None:
        self.likelihood, self.model = likelihood, model
        logdet, gram = likelihood.chunks.sum(lambda chunk: chunk.at(model).moments())
        self.count = count = likelihood.rows
        if likelihood.held is None:
            root, failed = lapack.dpotrf(gram)
            if failed:
                raise NotPositiveDefinite
            # The inverse of that root holds a root of Φ = (XᵀV⁻¹X)⁻¹, and in its last column (−β, 1) to scale.
            inverse = lapack.dtrtri(root)[0]
            self.residual = inverse[:, -1] * root[-1, -1]  # r = [X y] · residual
            self.coefficient_root = inverse[:, :-1]  # with a last row of zeros
            square = root[-1, -1] ** 2
            if likelihood.restricted:
                count -= len(gram) - 1
                logdet += 2 * np.log(root.diagonal()[:-1]).sum()
        else:
            self.residual = np.r_[-likelihood.held, 1]
            self.coefficient_root = np.zeros_like(gram[:, :-1])
            square = self.residual @ gram @ self.residual
        self.value = float(-(count * np.log(2 * np.pi) + logdet + square) / 2)
        if not np.isfinite(self.value):
            raise NotPositiveDefinite

    @property
    def coefficients(self) -> Floats:
        return -self.residual[:-1]

    @property
    def coefficient_covariance(self) -> Floats:
        return self.coefficient_root[:-1] @ self.coefficient_root[:-1].T

    def coefficient_covariance_at(self, constrained: Floats) -> Floats:
        """At other covariance parameters."""
        return GaussianPasses(self.likelihood, self.model.at(constrained)).coefficient_covariance

    @property
    def _mixture(self) -> Floats:
        mixture = np.concatenate([self.coefficient_root, self.residual[:, None]], axis=1)
        return mixture if self.likelihood.restricted else mixture[:, -1:]

    @cached_property
    def constrained_gradient(self) -> Floats:
        model, mixture = self.model, self._mixture
        return self.likelihood.chunks.sum(lambda chunk: (chunk.at(model).gradient(mixture),))[0]

    @cached_property
    def average_information(self) -> Floats:
        """½ NᵀPN along the natural form: the mean of the observed and the expected information, for a linear V."""
        model, mixture, residual = self.model, self._mixture, self.residual
        sums = self.likelihood.chunks.sum(lambda chunk: chunk.at(model).second_pass(mixture, residual))
        self.constrained_gradient, with_data, with_itself = sums
        fixed = self.coefficient_root.T @ with_data
        return (with_itself + with_itself.T) / 4 - fixed.T @ fixed / 2

    @cached_property
    def closed_form(self) -> tuple[Floats, Floats] | None:
        """The expected information and each ∂Φ/∂θⱼ, where a linear V's cross-products give them without differences."""
        model, root, restricted = self.model, self.coefficient_root, self.likelihood.restricted
        if self.likelihood.chunks.route.by_statistics is not ByLevels or model.constrained is None:
            return None

        def traces(chunk: Chunk) -> tuple[Any, ...]:
            state = chunk.at(model)
            return state.traces(root, restricted) if isinstance(state, ByLevels) else (np.nan, np.nan)

        own, with_x = self.likelihood.chunks.sum(traces)
        if np.isnan(own).any():
            return None
        # Σ θⱼV′ⱼ = V, so what concerns σ² follows from the rest.
        theta, variance, size = model.constrained[:-1], model.constrained[-1], len(root) - 1
        half_traces = self.average_information @ model.constrained - self.constrained_gradient
        expected = np.empty((len(half_traces),) * 2)
        expected[:-1, :-1] = (own + own.T) / 4 + restricted * with_x @ with_x.T / 2
        expected[-1, :-1] = expected[:-1, -1] = (half_traces[:-1] - theta @ expected[:-1, :-1]) / variance
        expected[-1, -1] = (half_traces[-1] - theta @ expected[:-1, -1]) / variance
        with_x = np.concatenate([with_x, [(np.eye(size).ravel() - theta @ with_x) / variance]])
        return expected, root[:-1] @ with_x.reshape(len(with_x), size, size) @ root[:-1].T

    def trace_gradient(self) -> tuple[Floats, Floats]:
        """−½ tr(PV′), the gradient's part that does not depend on y; and Φ."""
        model, mixture = self.model, self._mixture
        mixture[:, -1] = 0
        (gradient,) = self.likelihood.chunks.sum(lambda chunk: (chunk.at(model).gradient(mixture),))
        return gradient, self.coefficient_covariance


class GaussianPoint(GaussianPasses):
    """The same in the optimiser's free form."""

    def __init__(self, likelihood: GaussianLikelihood, unconstrained: Floats) -> None:
        self.unconstrained, (self.constrained, self.jacobian) = (
            unconstrained,
            likelihood.parameters.constrained(unconstrained),
        )
        super().__init__(likelihood, likelihood.model.at(self.constrained))

    @cached_property
    def gradient(self) -> Floats:
        return self.constrained_gradient @ self.jacobian

    @cached_property
    def curvature(self) -> Floats:
        """Nearly minus the Hessian. The information alone vanishes at a boundary; the chain rule's term does not."""
        information = self.jacobian.T @ self.average_information @ self.jacobian
        return information - self.model.parameters.curvature(self.unconstrained, self.constrained_gradient)

    @cached_property
    def exact_curvature(self) -> Floats | None:
        """Minus the Hessian, if it has a closed form: observed information is twice the average less the expected."""
        if self.closed_form is None:
            return None
        return self.curvature + self.jacobian.T @ (self.average_information - self.closed_form[0]) @ self.jacobian
