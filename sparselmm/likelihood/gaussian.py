"""The Gaussian log-likelihood, restricted or not, with β profiled out.

ℓ = −½[m log 2π + log|V| + rᵀV⁻¹r + log|XᵀV⁻¹X|], with m = n − p. For ML, m = n and the last term goes.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from sparselmm.arrays import Floats
from sparselmm.covariance.model import CovarianceModel
from sparselmm.likelihood.observations import Observations
from sparselmm.likelihood.part import Part, Source
from sparselmm.linalg import NotPositiveDefinite


@dataclass(frozen=True)
class GaussianLikelihood:
    source: Source
    model: CovarianceModel
    restricted: bool

    @property
    def rows(self) -> int:
        return self.source.rows

    def sample(self, observations: Observations, solver: str) -> "GaussianLikelihood | None":
        """A cheap stand-in on some of the rows, where that is worth having."""
        parameters = self.model.parameters
        size = max(4096, self.rows // 64, 300 * parameters.size)
        if self.rows < 4 * size or not parameters.size:
            return None
        rows, representative = observations.sample(size)
        if not (representative or parameters.searched.any()):
            return None
        # Some of X's columns may vanish on a sample. The last column is already the least-squares residual.
        return GaussianLikelihood(Source.of(observations.take(rows).without_x(), self.model, solver), self.model, False)

    def __call__(self, free: Floats) -> "GaussianPoint":
        return GaussianPoint(self, free)


class GaussianPoint:
    """The likelihood at one value of the parameters. Making it is the first pass; derivatives make the second."""

    def __init__(self, likelihood: GaussianLikelihood, free: Floats) -> None:
        self.likelihood, self.free = likelihood, free
        self.natural, self.jacobian = likelihood.model.parameters.natural(free)
        self.model = model = likelihood.model.at(self.natural)
        logdet, gram = likelihood.source.sum(lambda part: part.at(model).moments())
        root, failed = lapack.dpotrf(gram)
        if failed or not np.isfinite(logdet + root[-1, -1]):
            raise NotPositiveDefinite
        # The inverse of that root holds a root of Φ = (XᵀV⁻¹X)⁻¹, and in its last column (−β, 1) to scale.
        inverse = lapack.dtrtri(root)[0]
        self.residual = inverse[:, -1] * root[-1, -1]  # r = [X y] · residual
        self.coefficient_root = inverse[:, :-1]  # with a last row of zeros
        count = likelihood.rows
        if likelihood.restricted:
            count, logdet = count - (len(gram) - 1), logdet + 2 * np.log(root.diagonal()[:-1]).sum()
        self.value = float(-(count * np.log(2 * np.pi) + logdet + root[-1, -1] ** 2) / 2)

    @property
    def coefficients(self) -> Floats:
        return -self.residual[:-1]

    @property
    def coefficient_covariance(self) -> Floats:
        return self.coefficient_root[:-1] @ self.coefficient_root[:-1].T

    @property
    def _mixture(self) -> Floats:
        return np.column_stack([self.coefficient_root] * self.likelihood.restricted + [self.residual])

    @cached_property
    def natural_gradient(self) -> Floats:
        model, mixture = self.model, self._mixture
        return self.likelihood.source.sum(lambda part: (part.at(model).gradient(mixture),))[0]

    @cached_property
    def average_information(self) -> Floats:
        """½ NᵀPN along the natural form: the mean of the observed and the expected information, for a linear V."""
        model, mixture, residual = self.model, self._mixture, self.residual

        def second_pass(part: Part) -> tuple[Floats, Floats, Floats]:
            return part.at(model).gradient(mixture), *part.at(model).information(residual)

        self.natural_gradient, with_data, with_itself = self.likelihood.source.sum(second_pass)
        fixed = self.coefficient_root.T @ with_data
        return (with_itself + with_itself.T) / 4 - fixed.T @ fixed / 2

    @cached_property
    def gradient(self) -> Floats:
        return self.natural_gradient @ self.jacobian

    @cached_property
    def curvature(self) -> Floats:
        """Nearly minus the Hessian. The information alone vanishes at a boundary; the chain rule's term does not."""
        information = self.jacobian.T @ self.average_information @ self.jacobian
        return information - self.model.parameters.curvature(self.free, self.natural_gradient)
