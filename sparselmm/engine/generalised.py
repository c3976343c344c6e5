"""A generalised model's log-likelihood, as a function of G, the family's parameters and β together.

The random effects are integrated out by Laplace's approximation, or with several nodes by adaptive quadrature
over the inner grouping, and Laplace's approximation over any others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar
from uuid import UUID, uuid4

import numpy as np
from scipy.linalg import block_diag

from sparselmm.arrays import Floats
from sparselmm.covariance.model import CovarianceModel, RandomCovariance
from sparselmm.covariance.parameters import Parameters
from sparselmm.engine.chunks import Chunk, ChunkedData
from sparselmm.engine.columns import ORTHONORMAL, UNPACKED, PackedData
from sparselmm.engine.integrals.allotment import Allotment
from sparselmm.engine.integrals.laplace import Integral, laplace, working_information
from sparselmm.engine.integrals.modes import Mode
from sparselmm.engine.integrals.nested import nested_quadrature
from sparselmm.engine.integrals.nodes import Nodes, Subjects
from sparselmm.engine.integrals.quadrature import quadrature
from sparselmm.engine.integrals.rules import CholeskyCovariance
from sparselmm.engine.rivals import Rivals, StratumSums, strata_by_rows
from sparselmm.families.response import GeneralisedFamily

_LEAST_WEIGHT = 1e-12  # of a row in the working model; one that is predicted perfectly has none
_HESSIAN_TOLERANCE = 1e-7  # of the log-likelihood for each row


@dataclass(frozen=True)
class GeneralisedLikelihood:
    """The log-likelihood as a function of the unconstrained parameters: an objective for the search."""

    chunks: ChunkedData
    model: CovarianceModel  # its parameters are G's, then the family's
    family: GeneralisedFamily
    parameters: Parameters  # the model's, then β
    nodes: int
    noise: float
    both_levels: bool = False  # of a nested model have quadrature
    plan: "NodePlan | None" = None  # with it, `nodes` is the most that any subject has

    approximate_hessian: ClassVar[bool] = True  # where subjects have few rows, the working model is far from the truth

    @property
    def simple_errors(self) -> bool:
        return not self.model.has_fitted_k

    @property
    def has_given_matrix(self) -> bool:
        return self.model.has_given_matrix

    @property
    def rows(self) -> int:
        return self.chunks.rows

    def with_nodes(self, nodes: int, plan: "NodePlan | None" = None) -> "GeneralisedLikelihood":
        return replace(self, nodes=nodes, plan=plan)

    def for_hessian(self) -> "GeneralisedLikelihood":
        """The log-likelihood of many rows needs more digits of each subject's integral than its curvature does."""
        if self.plan is None or self.plan.tolerance >= _HESSIAN_TOLERANCE:
            return self
        return replace(self, plan=replace(self.plan, tolerance=_HESSIAN_TOLERANCE))

    def __call__(self, unconstrained: Floats) -> "GeneralisedPoint":
        return GeneralisedPoint(self, unconstrained)

    def inside(self, margin: float) -> None:
        """There is no R that could become singular."""

    def rivals(self, point: "GeneralisedPoint") -> Rivals:
        """The signs of another maximum in the Gaussian working model at the modes."""
        if not self.model.effects:
            return Rivals([], False, point.coefficients, point.value)
        conditions, point_model = point.conditions, point.model

        def strata(chunk: Chunk) -> StratumSums:
            mode = conditions.mode(chunk)
            first, model = mode.derivatives[0], mode.working
            variances = 1 / np.maximum(mode.weights, _LEAST_WEIGHT / conditions.family.response.unit**2)
            working_residual = model.spread(mode.spherical)[:, 0] + first * variances
            data = PackedData(np.column_stack([mode.x, working_residual]), UNPACKED, ORTHONORMAL)
            solved = np.column_stack([model.solve(mode.x), first])
            groups = chunk.observations.residual_groups(point_model)
            return strata_by_rows(chunk, data, solved, model.solve, variances, model.factor, groups)

        return Rivals.of(StratumSums(*self.chunks.sum(strata)), point.coefficients, point.value)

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
        self.family = likelihood.family.at(self.constrained)
        self.conditions = Conditions.of(
            self.family,
            self.model.effects,
            self.coefficients,
            likelihood.nodes,
            likelihood.both_levels,
            likelihood.plan,
        )
        value, self.constrained_gradient = likelihood.chunks.sum(self.conditions.loglik)
        if not np.isfinite(value):
            raise FloatingPointError
        self.value = float(value)
        self.gradient = self.constrained_gradient @ self.jacobian

    @cached_property
    def average_information(self) -> Floats:
        """A positive semidefinite stand-in for minus the Hessian, along the constrained parameters."""
        size = self.conditions.g_size
        working, of_family = self.likelihood.chunks.sum(self.conditions.information)
        information = block_diag((working + working.T) / 2, of_family)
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
        conditions = Conditions.of(self.family, self.model.at(constrained).effects, self.coefficients)
        size = conditions.g_size
        information, _ = self.likelihood.chunks.sum(conditions.information)
        return np.linalg.inv(information[size:, size:])


@dataclass(frozen=True, eq=False)
class Conditions:
    """All on which the conditional modes and the integral depend. A chunk knows its latest mode by the token.

    Its methods are sent to the chunks, so it must not hold them. Derivatives are along G, the family and then β.
    """

    family: GeneralisedFamily
    covariances: Sequence[RandomCovariance]
    beta: Floats
    nodes: int
    both_levels: bool
    plan: "NodePlan | None" = None
    token: UUID = field(default_factory=uuid4, init=False)

    @classmethod
    def of(
        cls,
        family: GeneralisedFamily,
        covariances: Sequence[RandomCovariance],
        beta: Floats,
        nodes: int = 1,
        both_levels: bool = False,
        plan: "NodePlan | None" = None,
    ) -> "Conditions":
        if nodes > 1:
            covariances = [CholeskyCovariance.of(covariance) for covariance in covariances]
        return cls(family, covariances, beta, nodes, both_levels, plan)

    @property
    def g_size(self) -> int:
        return max((covariance.span.stop for covariance in self.covariances), default=0)

    def mode(self, chunk: Chunk) -> Mode:
        return chunk.remembered(self.token, lambda: Mode(chunk, self.family, self.covariances, self.beta))

    def loglik(self, chunk: Chunk) -> tuple[float, Floats]:
        """A chunk's log-likelihood, and its gradient."""
        mode = self.mode(chunk)
        integral = self._integral(chunk, by_row=False)
        normaliser, of_family = self._with_normaliser(chunk, integral.along_family)
        gradient = np.concatenate([integral.along_g, of_family.sum(axis=0), integral.along_eta @ mode.x])
        return integral.value + normaliser, gradient

    def scores(self, chunk: Chunk) -> Floats:
        """The gradient by row. The sum over a component's rows is the gradient of its own log-likelihood."""
        integral = self._integral(chunk, by_row=True)
        _, of_family = self._with_normaliser(chunk, integral.along_family)
        return np.hstack([integral.along_g, of_family, integral.along_eta[:, None] * self.mode(chunk).x])

    def information(self, chunk: Chunk) -> tuple[Floats, Floats]:
        """The working model's, along G and β; and for the family's parameters, the products of the rows' scores."""
        mode = self.mode(chunk)
        of_family: Floats = np.zeros((0, 0))
        if self.family.size:
            _, of_family = self._with_normaliser(chunk, mode.family.kernel(mode.y, mode.eta).scores)
        return working_information(mode, self.g_size), of_family.T @ of_family

    def _integral(self, chunk: Chunk, by_row: bool) -> Integral:
        if self.both_levels:
            found = nested_quadrature(chunk, self.family, self.covariances, self.beta, self.nodes)
            return found if by_row else found._replace(along_g=found.along_g.sum(axis=0))
        if self.nodes > 1:
            rules = None if self.plan is None else self.plan.allotment(chunk).up_to(self.nodes)
            return quadrature(chunk, self.mode(chunk), self.nodes, self.g_size, by_row, rules)
        return laplace(self.mode(chunk), self.g_size, by_row)

    def _with_normaliser(self, chunk: Chunk, along: Mapping[str, Floats]) -> tuple[float, Floats]:
        """The sum of the normaliser; and each row's whole derivatives along the family's parameters."""
        mode = self.mode(chunk)
        normaliser, of_normaliser = mode.family.normaliser(mode.y)
        whole = {name: own + of_normaliser.get(name, 0) for name, own in along.items()}
        scores = self.family.scores(chunk.observations.for_family, mode.family, mode.y, whole)
        return float(np.broadcast_to(normaliser, len(mode.y)).sum()), scores


@dataclass(frozen=True)
class NodePlan:
    """Gives each subject of a model with one grouping only the nodes that it needs at one point."""

    unconstrained: Floats
    conditions: Conditions  # at that point
    sizes: tuple[int, ...]  # among which it chooses
    tolerance: float  # of the log-likelihood, for each row

    def allotment(self, chunk: Chunk) -> Allotment:
        """The chunk keeps it. One that has moved to another worker makes the same again."""

        def make() -> Allotment:
            mode = self.conditions.mode(chunk)
            integrand = Nodes(Subjects.of(chunk), mode, self.sizes[0]).integrand(mode)
            return Allotment(integrand, self.sizes, self.tolerance)

        return chunk.layout(("allotment", self.conditions.token, self.tolerance), make)
