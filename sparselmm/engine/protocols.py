"""The two interfaces of the engine: a covariance as an operator, and an evaluator of the Gaussian likelihood.

A faster method for some kind of model implements one of them, and `routes.choose_route` says when it is used.
Throughout, V = W + UUᵀ on one chunk of n rows, with p fixed effects and k covariance parameters.
"""

from typing import Protocol

from sparselmm.arrays import Floats
from sparselmm.covariance.kernels import Kernel
from sparselmm.engine.effects import EffectsFactor
from sparselmm.engine.observations import Pairs


class Operator(Protocol):
    """A covariance matrix W at one value of its parameters. It is never formed as a whole."""

    @property
    def logdet(self) -> float:
        """log|W|."""

    def solve(self, columns: Floats) -> Floats:
        """W⁻¹ times (n, m) columns."""

    def squares(self, columns: Floats) -> Floats:
        """columnsᵀ W⁻¹ columns, as (m, m)."""

    def precision(self) -> Floats:
        """W⁻¹ on its pattern's pairs."""

    def gradient(self, errors: Floats, shared: Floats | None) -> Floats:
        """The gradient of E log p(ε) along W's parameters, for the density p of N(0, W).

        E εεᵀ = errors · errorsᵀ + `shared`, where `errors` is (n, m) and `shared` has an entry for each pair.
        """

    def derivatives_times(self, vector: Floats) -> Floats:
        """W′ times a vector for each of W's parameters, as columns."""

    def gradient_and_times(self, errors: Floats, shared: Floats | None, vector: Floats) -> tuple[Floats, Floats]:
        """`gradient` and `derivatives_times`, from one evaluation of the derivatives."""

    def whiten(self, columns: Floats) -> Floats:
        """L⁻¹ times columns, for the Cholesky factor L of W."""

    def colour(self, columns: Floats) -> Floats:
        """L times columns. From standard normals that is a draw."""


class OperatorPattern(Protocol):
    """All about W on some rows that does not depend on the parameters."""

    @property
    def pairs(self) -> Pairs:
        """The rows and columns at which W⁻¹ may have entries."""

    @property
    def factorisations(self) -> tuple[str, ...]:
        """The names of the factorisations that `at` runs, for the summary."""

    def at(self, kernel: Kernel, parameters: slice) -> Operator:
        """W with this kernel's entries. `parameters` are those on which it may depend."""


class Evaluator(Protocol):
    """The sums over one chunk that make up the Gaussian log-likelihood and its derivatives, at one V.

    A `mixture` is a (p + 1, m) matrix that makes columns B = [X y] · mixture, and `residual` makes r likewise.
    """

    @property
    def factor(self) -> EffectsFactor:
        """The factor of C = I + UᵀW⁻¹U."""

    @property
    def spherical(self) -> Floats:
        """C⁻¹UᵀW⁻¹[X y], as (effects, p + 1)."""

    def moments(self) -> tuple[float, Floats]:
        """The first pass: log|V| and [X y]ᵀV⁻¹[X y]."""

    def gradient(self, mixture: Floats) -> Floats:
        """The gradient along the k parameters, where ∂ℓ/∂V = ½(V⁻¹BBᵀV⁻¹ − V⁻¹)."""

    def second_pass(self, mixture: Floats, residual: Floats) -> tuple[Floats, Floats, Floats]:
        """The gradient; and [X y]ᵀV⁻¹N and NᵀV⁻¹N, for the (n, k) working variates N = V′V⁻¹r."""
