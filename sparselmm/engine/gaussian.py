"""The Gaussian log-likelihood, with β profiled out. It may be restricted (REML; Patterson and Thompson, 1971).

ℓ = −½[m log 2π + log|V| + rᵀV⁻¹r + log|XᵀV⁻¹X|], with m = n − p. For ML, m = n and the last term goes.
Below, Φ = (XᵀV⁻¹X)⁻¹ and P = V⁻¹ − V⁻¹XΦXᵀV⁻¹, and V′ is V's derivative along one of the k covariance parameters θ.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy.linalg import lapack

from sparselmm.arrays import Floats, dense
from sparselmm.covariance.model import CovarianceModel
from sparselmm.covariance.parameters import Parameters
from sparselmm.engine.chunks import Chunk, ChunkedData
from sparselmm.engine.columns import Packing
from sparselmm.engine.curves import about_curves
from sparselmm.engine.evaluators import ByStatistics
from sparselmm.engine.rivals import (
    Rivals,
    StratumSums,
    neighbour_shifts,
    strata_by_rows,
    strata_by_statistics,
    subset_shifts,
)
from sparselmm.engine.traces import OnSchedule, traces_of
from sparselmm.linalg.solvers import NotPositiveDefinite

_LOG_TWO_PI = np.log(2 * np.pi)

# The rounding error of the log-likelihood.
_LEAST_NOISE = 1e-11
_NOISE_PER_ROW = 1e-13
_ROUNDING = 1e-16  # of one operation; the condition of W magnifies it

_ROWS_PER_PARAMETER = 50  # with more, the average information is so near the Hessian that exact steps save none
_DIFFERENCE_STEP = 1e-4  # of an unconstrained parameter; long enough for derivatives that are differences themselves


@dataclass(frozen=True)
class GaussianLikelihood:
    """ℓ as a function of the unconstrained covariance parameters: an objective for the search."""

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
        per_row = _NOISE_PER_ROW if margin is None else _ROUNDING / margin.max()
        return _LEAST_NOISE + self.rows * per_row

    @property
    def simple_errors(self) -> bool:
        return self.chunks.route.is_scaled_diagonal and not self.model.has_fitted_k

    @property
    def has_given_matrix(self) -> bool:
        return self.model.has_given_matrix

    def __call__(self, unconstrained: Floats) -> "GaussianPoint":
        return GaussianPoint(self, unconstrained)

    def inside(self, margin: float) -> "GaussianLikelihood | None":
        """The likelihood with W kept this far from singular. None where W is fixed, or is all of V."""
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
        """The signs of another maximum: in the strata, in rows with their own variance, and between neighbours."""
        model, view = point.model, self.chunks.route.view
        identity = np.eye(len(point.residual))
        to_residuals = view.weights(np.column_stack([identity[:, :-1], point.residual]))  # takes [X y] to [X r]

        def counts_and_squares(sets: list[tuple[Packing, Floats]]) -> tuple[Floats, Floats]:
            squares = np.array([packing.inner(rows, rows) for packing, rows in sets])
            return np.array([len(rows) for _, rows in sets]), squares

        def summed(function: Callable[[Chunk], tuple[Floats, Floats]]) -> tuple[Floats, Floats]:
            counts, squares = self.chunks.sum(function)
            return counts, to_residuals.T @ squares @ to_residuals

        def strata(chunk: Chunk) -> StratumSums:
            evaluator = chunk.at(model)
            if isinstance(evaluator, ByStatistics) and not (model.correlated or chunk.n_curves):
                return strata_by_statistics(evaluator)
            by_rows = chunk.by_rows(model)
            solved = by_rows.data.solved
            groups = chunk.observations.residual_groups(model)
            factor = None if by_rows.z_matrix is None else by_rows.factor
            return strata_by_rows(chunk, chunk.packed, solved, by_rows.solve, np.ones(len(solved)), factor, groups)

        def subsets(chunk: Chunk) -> tuple[Floats, Floats]:
            solved, packing = chunk.by_rows(model).data.solved, chunk.packed.packing
            own = [(packing.take(rows), solved[rows]) for rows in chunk.observations.with_own_variance(model)]
            return counts_and_squares([(packing, solved), *own])

        def differences(chunk: Chunk) -> tuple[Floats, Floats]:
            data, packing = dense(chunk.packed.values), chunk.packed.packing
            pairs = chunk.observations.neighbours(model)
            if chunk.n_curves:  # which would pass for a slow part of the errors
                data = about_curves(chunk, model)
            steps = [(packing.take(one), data.take(one, 0) - data.take(other, 0)) for one, other in pairs]
            return counts_and_squares([(packing, data), *steps])

        beta = point.coefficients
        found = Rivals.of(StratumSums(*self.chunks.sum(strata)).times(to_residuals), beta, point.unrestricted_value)
        if len(beta) and model.heteroscedastic:
            found.betas.extend(beta + shift for shift in subset_shifts(*summed(subsets)))
        if len(beta) and (model.correlated or not self.chunks.route.is_diagonal):
            found.betas.extend(beta + shift for shift in neighbour_shifts(*summed(differences)))
        return found


class GaussianPasses:
    """The likelihood at one V. Making it is the first pass over the chunks, and its derivatives take the second.

    Derivatives are along the constrained parameters. `residual` is (−β, 1), so that r = [X y] · residual.
    `coefficient_root` is (p + 1, p): a square root of Φ, above a row of zeros.
    """

    def __init__(self, likelihood: GaussianLikelihood, model: CovarianceModel) -> None:
        self.likelihood = likelihood
        self.model = model
        logdet, gram = likelihood.chunks.sum(lambda chunk: chunk.at(model).moments())
        self._view = likelihood.chunks.route.view
        gram = self._view.gram_in_basis(gram)
        count = likelihood.rows
        of_beta = 0.0  # log|XᵀV⁻¹X|
        if likelihood.held is None:
            cholesky, failed = lapack.dpotrf(gram)
            if failed:
                raise NotPositiveDefinite
            # The factor's inverse holds a square root of Φ, and in its last column a multiple of (−β, 1).
            inverse = lapack.dtrtri(cholesky)[0]
            self.residual = inverse[:, -1] * cholesky[-1, -1]
            self.coefficient_root = inverse[:, :-1]
            square = cholesky[-1, -1] ** 2  # rᵀV⁻¹r
            if likelihood.restricted:
                count -= len(gram) - 1
                of_beta = 2 * np.log(cholesky.diagonal()[:-1]).sum()
        else:
            self.residual = np.r_[-likelihood.held, 1]
            self.coefficient_root = np.zeros_like(gram[:, :-1])
            square = self.residual @ gram @ self.residual
        self.value = float(-(count * _LOG_TWO_PI + (logdet + of_beta) + square) / 2)
        self.unrestricted_value = float(-(likelihood.rows * _LOG_TWO_PI + logdet + square) / 2)
        if not np.isfinite(self.value):
            raise NotPositiveDefinite

    @property
    def coefficients(self) -> Floats:
        return -self.residual[:-1]

    @property
    def coefficient_covariance(self) -> Floats:
        return self.coefficient_root[:-1] @ self.coefficient_root[:-1].T

    def coefficient_covariance_at(self, constrained: Floats) -> Floats:
        """Φ at other covariance parameters."""
        return GaussianPasses(self.likelihood, self.model.at(constrained)).coefficient_covariance

    @cached_property
    def _whitening(self) -> Floats:
        """Takes the columns over which the chunks sum to [XΦ^½ r]."""
        return self._view.weights(np.concatenate([self.coefficient_root, self.residual[:, None]], axis=1))

    @property
    def _mixture(self) -> Floats:
        """Takes them to the B of ∂ℓ/∂V = ½(V⁻¹BBᵀV⁻¹ − V⁻¹): [XΦ^½ r] under REML, and r alone under ML."""
        return self._whitening if self.likelihood.restricted else self._whitening[:, -1:]

    @cached_property
    def constrained_gradient(self) -> Floats:
        model, mixture = self.model, self._mixture
        return self.likelihood.chunks.sum(lambda chunk: (chunk.at(model).gradient(mixture),))[0]

    @cached_property
    def average_information(self) -> Floats:
        """½ NᵀPN for the working variates N = V′V⁻¹r, as (k, k) (Gilmour, Thompson and Cullis, 1995).

        For a linear V it is the mean of the observed and the expected information. Its pass gives the gradient too.
        """
        model, mixture, residual = self.model, self._mixture, self._whitening[:, -1]
        sums = self.likelihood.chunks.sum(lambda chunk: chunk.at(model).second_pass(mixture, residual))
        self.constrained_gradient, with_data, with_itself = sums
        fixed = self._whitening[:, :-1].T @ with_data
        return (with_itself + with_itself.T) / 4 - fixed.T @ fixed / 2

    @cached_property
    def closed_form(self) -> tuple[Floats, Floats] | None:
        """The expected information, (k, k), and each ∂Φ/∂θⱼ, (k, p, p); or None where some chunk has no traces."""
        model, root = self.model, self._whitening[:, :-1]
        chunks, restricted = self.likelihood.chunks, self.likelihood.restricted
        if not chunks.route.has_traces or model.constrained is None:
            return None
        products, with_x = chunks.sum(lambda chunk: traces_of(chunk, model, root, restricted) or (np.nan,) * 2)
        if np.isnan(products).any():
            return None
        size = root.shape[1]
        with_x = (root.T @ with_x @ root).reshape(len(products), size**2)
        expected = (products + products.T) / 4
        if restricted:
            expected += with_x @ with_x.T / 2

        if chunks.route.is_scaled_diagonal:
            # Σ θⱼV′ⱼ = V, so what concerns σ², the last parameter, follows from the rest.
            theta, variance = model.constrained[:-1], model.constrained[-1]
            half_traces = self.average_information @ model.constrained - self.constrained_gradient  # ½ tr(PV′)
            expected[-1, :-1] = expected[:-1, -1] = (half_traces[:-1] - theta @ expected[:-1, :-1]) / variance
            expected[-1, -1] = (half_traces[-1] - theta @ expected[:-1, -1]) / variance
            with_x[-1] = (np.eye(size).ravel() - theta @ with_x[:-1]) / variance
        square_root = self.coefficient_root[:-1]
        return expected, square_root @ with_x.reshape(len(expected), size, size) @ square_root.T

    def trace_gradient(self) -> tuple[Floats, Floats]:
        """−½ tr(PV′), the gradient's part that does not depend on y; and Φ."""
        model, mixture = self.model, self._mixture.copy()
        mixture[:, -1] = 0
        (gradient,) = self.likelihood.chunks.sum(lambda chunk: (chunk.at(model).gradient(mixture),))
        return gradient, self.coefficient_covariance


class GaussianPoint(GaussianPasses):
    """The likelihood at one V, with its derivatives along the optimiser's unconstrained parameters."""

    def __init__(self, likelihood: GaussianLikelihood, unconstrained: Floats) -> None:
        self.unconstrained = unconstrained
        self.constrained, self.jacobian = likelihood.parameters.constrained(unconstrained)
        super().__init__(likelihood, likelihood.model.at(self.constrained))

    @cached_property
    def gradient(self) -> Floats:
        return self.constrained_gradient @ self.jacobian

    @cached_property
    def curvature(self) -> Floats:
        """Nearly minus the Hessian. The information alone vanishes at a boundary; the chain rule's term does not."""
        information = self.jacobian.T @ self.average_information @ self.jacobian
        return information - self.model.parameters.curvature(self.unconstrained, self.constrained_gradient)

    @property
    def is_worth_exact_steps(self) -> bool:
        """Whether the Hessian costs next to nothing; or a few passes, where the average information is a poor guide."""
        route = self.likelihood.chunks.route
        has_few_rows = self.likelihood.rows < _ROWS_PER_PARAMETER * len(self.unconstrained)
        return route.by_levels or (has_few_rows and not route.is_nonlinear)

    @cached_property
    def exact_curvature(self) -> Floats | None:
        """Minus the Hessian, if it has a closed form: observed information is twice the average less the expected."""
        if self.closed_form is None:
            return None
        expected, _ = self.closed_form
        linear = self.curvature + self.jacobian.T @ (self.average_information - expected) @ self.jacobian
        return linear - self._nonlinear_term() if self.likelihood.chunks.route.is_nonlinear else linear

    def _nonlinear_term(self) -> Floats:
        """The Hessian's term in W's own second derivatives, which are differenced on its schedule alone."""
        model, mixture, parameters = self.model, self._mixture, self.likelihood.parameters
        steps = _DIFFERENCE_STEP * np.eye(parameters.size)
        sides = [parameters.constrained(self.unconstrained + step)[0] for step in (*steps, *-steps)]
        kernels = [model.block_kernel.at(side) for side in sides]

        def gradients(chunk: Chunk) -> tuple[Floats]:
            scheduled = OnSchedule.of(chunk, model)
            assert scheduled is not None
            return (scheduled.held_gradients(mixture, kernels),)

        above, below = np.split(self.likelihood.chunks.sum(gradients)[0], 2)
        term = (above - below) @ self.jacobian / (2 * _DIFFERENCE_STEP)
        return (term + term.T) / 2
