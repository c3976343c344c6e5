"""A generalised model's log-likelihood, as a function of G, the family's parameters and β together.

The random effects are integrated out by Laplace's approximation, or with several nodes by adaptive quadrature.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar
from uuid import UUID, uuid4

import numpy as np
from scipy.linalg import block_diag

from sparselmm.arrays import Floats
from sparselmm.covariance.model import CovarianceModel, RandomCovariance
from sparselmm.covariance.parameters import Parameters
from sparselmm.engine.chunks import Chunk, ChunkedData
from sparselmm.engine.laplace import Mode
from sparselmm.engine.quadrature import jittered_cholesky, quadrature
from sparselmm.engine.rivals import Rivals, Splits, splits_by_rows
from sparselmm.families.family import GeneralisedFamily

_LEAST_WEIGHT = 1e-12  # of a row in the working model; one that is predicted perfectly has none


@dataclass(frozen=True)
class GeneralisedLikelihood:
    """The log-likelihood as a function of the unconstrained parameters: an objective for the search."""

    chunks: ChunkedData
    model: CovarianceModel  # its parameters are G's, then the family's
    family: GeneralisedFamily
    parameters: Parameters  # the model's, then β
    nodes: int
    noise: float

    approximate_hessian: ClassVar[bool] = True  # where subjects have few rows, the working model is far from the truth
    simple_errors: ClassVar[bool] = True

    @property
    def rows(self) -> int:
        return self.chunks.rows

    def with_nodes(self, nodes: int) -> "GeneralisedLikelihood":
        return replace(self, nodes=nodes)

    def __call__(self, unconstrained: Floats) -> "GeneralisedPoint":
        return GeneralisedPoint(self, unconstrained)

    def inside(self, margin: float) -> None:
        """There is no R that could become singular."""

    def rivals(self, point: "GeneralisedPoint") -> Rivals:
        """The signs of another maximum in the Gaussian working model at the modes."""
        if not self.model.effects:
            return Rivals([], uneven=False)
        conditions = point.conditions

        def splits(chunk: Chunk) -> Splits:
            mode = conditions.mode(chunk)
            first, second, _ = mode.derivatives
            variances = 1 / np.maximum(-second, _LEAST_WEIGHT)
            working_residual = mode.spread(mode.spherical)[:, 0] + first * variances
            data = np.column_stack([mode.x, working_residual])
            solved = np.column_stack([mode.solve(mode.x), first])
            return splits_by_rows(chunk, data, solved, mode.solve, variances, mode.factor)

        return Rivals.of(Splits(*self.chunks.sum(splits)), point.coefficients)

    def at_fixed_beta(self, beta: Floats) -> "_HeldLikelihood":
        return _HeldLikelihood(self, beta, self.model.parameters, self.rows, self.noise)

    def with_beta(self, unconstrained: Floats, beta: Floats) -> Floats:
        return np.r_[unconstrained, self.parameters.slots[-1].kind.unconstrained(beta)]


@dataclass(frozen=True)
class _HeldLikelihood:
    """The log-likelihood as a function of G and the family's parameters, at one β."""

    whole: GeneralisedLikelihood
    coefficients: Floats
    parameters: Parameters
    rows: int
    noise: float

    approximate_hessian: ClassVar[bool] = True

    def __call__(self, unconstrained: Floats) -> "_HeldPoint":
        return _HeldPoint(unconstrained, self.whole(self.whole.with_beta(unconstrained, self.coefficients)))

    def inside(self, margin: float) -> None:
        """There is no R that could become singular."""


class _HeldPoint:
    """A point of the whole likelihood, without its derivatives along β."""

    def __init__(self, unconstrained: Floats, whole: "GeneralisedPoint") -> None:
        self.unconstrained = unconstrained
        self._whole = whole
        self.value = whole.value
        self.gradient = whole.gradient[: len(unconstrained)]

    @property
    def curvature(self) -> Floats:
        return self._whole.curvature[: len(self.unconstrained), : len(self.unconstrained)]


class GeneralisedPoint:
    """The likelihood at one value of all the parameters. One pass gives the value and the exact gradient."""

    def __init__(self, likelihood: GeneralisedLikelihood, unconstrained: Floats) -> None:
        self.likelihood = likelihood
        self.unconstrained = unconstrained
        everything, self.jacobian = likelihood.parameters.constrained(unconstrained)
        self.constrained, self.coefficients = np.split(everything, [likelihood.model.parameters.size])
        self.model = likelihood.model.at(self.constrained)
        size = len(self.constrained) - len(likelihood.family.parameters)  # of G's parameters
        self.family = likelihood.family.at(self.constrained[size:])
        covariances: Sequence[RandomCovariance] = self.model.effects
        if likelihood.nodes > 1:
            covariances = [
                _CholeskyCovariance(one.pieces, one.standardiser, one.span, one.scale, one.r_factor)
                for one in covariances
            ]
        self.conditions = Conditions(self.family, covariances, self.coefficients)
        conditions, nodes = self.conditions, likelihood.nodes

        def one_pass(chunk: Chunk) -> tuple[Any, ...]:
            mode = conditions.mode(chunk)
            value, along_beta, along_g, along_family = quadrature(mode, nodes) if nodes > 1 else mode.laplace(size)
            normaliser, of_normaliser = conditions.family.normaliser(mode.y, mode.trials)
            return value + normaliser, np.concatenate([along_g, along_family + of_normaliser, along_beta])

        value, self.constrained_gradient = likelihood.chunks.sum(one_pass)
        if not np.isfinite(value):
            raise FloatingPointError
        self.value = float(value)
        self.gradient = self.constrained_gradient @ self.jacobian

    @cached_property
    def average_information(self) -> Floats:
        """A positive semidefinite stand-in for minus the Hessian, along the constrained parameters."""
        conditions = self.conditions
        size = len(self.constrained) - len(self.family.parameters)
        working, of_family = self.likelihood.chunks.sum(lambda chunk: conditions.mode(chunk).information(size))
        information = block_diag((working + working.T) / 2, np.diag(of_family))
        # Its order is G, β, the family. That of the parameters is G, the family, β.
        g_places, beta_places, family_places = np.split(np.arange(len(information)), [size, len(working)])
        order = np.concatenate([g_places, family_places, beta_places])
        return information[np.ix_(order, order)]

    @cached_property
    def curvature(self) -> Floats:
        information = self.jacobian.T @ self.average_information @ self.jacobian
        return information - self.likelihood.parameters.curvature(self.unconstrained, self.constrained_gradient)

    def coefficient_covariance_at(self, constrained: Floats) -> Floats:
        """(XᵀV⁻¹X)⁻¹ at other covariance parameters, of the Gaussian model with the same modes and curvature."""
        conditions = replace(self.conditions, covariances=self.model.at(constrained).effects)
        size = self.model.effects[-1].span.stop
        information, _ = self.likelihood.chunks.sum(lambda chunk: conditions.mode(chunk).information(size))
        return np.linalg.inv(information[size:, size:])


@dataclass(frozen=True, eq=False)
class Conditions:
    """All on which the conditional modes depend. A chunk knows its latest mode by the token."""

    family: GeneralisedFamily
    covariances: Sequence[RandomCovariance]
    beta: Floats
    token: UUID = field(default_factory=uuid4, init=False)

    def mode(self, chunk: Chunk) -> Mode:
        return chunk.remembered(self.token, lambda: Mode(chunk, self.family, self.covariances, self.beta))


class _CholeskyCovariance(RandomCovariance):
    """A G whose Λ is its Cholesky factor, as quadrature needs."""

    @cached_property
    def square_roots(self) -> tuple[Floats, Floats]:
        cholesky = jittered_cholesky(self.matrix)
        return cholesky, np.linalg.inv(cholesky)
