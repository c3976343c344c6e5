"""A maximum of the Gaussian likelihood, and what is computed from it on first use."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.binding import variances
from sparselmm.covariance.model import CovarianceModel
from sparselmm.covariance.points import Batch
from sparselmm.errors import InputError
from sparselmm.inference.basis import Basis
from sparselmm.inference.posterior import Posterior, gaussian_posterior
from sparselmm.inference.sensitivity import Sensitivity, observed_sensitivity
from sparselmm.likelihood.gaussian import GaussianPoint
from sparselmm.likelihood.maximise import Maximum
from sparselmm.likelihood.observations import Observations
from sparselmm.likelihood.part import Part
from sparselmm.linalg import NotPositiveDefinite, require_memory


@dataclass(frozen=True)
class GaussianSolution:
    maximum: Maximum[GaussianPoint]
    observations: Observations
    basis: Basis
    informed: NDArray[np.bool_]  # the parameters on which V depends
    _posteriors: dict[int, Posterior] = field(default_factory=dict)

    @property
    def point(self) -> GaussianPoint:
        return self.maximum.point

    @property
    def model(self) -> CovarianceModel:
        return self.point.model

    @property
    def restricted(self) -> bool:
        return self.point.likelihood.restricted

    @property
    def loglik(self) -> float:
        return self.point.value - self.restricted * self.basis.logdet

    @property
    def natural(self) -> Floats:
        """The covariance parameters, with NaN for those that nothing informs."""
        return np.where(self.informed, self.point.natural, np.nan)

    @cached_property
    def singular(self) -> bool:
        rows = np.arange(0, len(self.observations), len(self.observations) // 1000 + 1)
        noise = variances(self.model.residual, self.observations.sites, rows).mean()
        return any(effects.is_singular(noise) for effects in self.model.effects)

    @cached_property
    def sensitivity(self) -> Sensitivity:
        with np.errstate(all="ignore"):
            return observed_sensitivity(self.point, self.maximum.curvature)

    @cached_property
    def parameter_errors(self) -> Floats:
        """Standard errors of the parameters as they are shown."""
        jacobian = self.model.parameters.shown_jacobian(self.point.natural)
        errors = np.linalg.norm(jacobian @ self.sensitivity.directions, axis=1)
        # The observed information holds a parameter on its boundary still. Its error is that of a step inside.
        information = self.point.average_information
        scales = np.sqrt(information.diagonal().clip(np.finfo(float).tiny))
        inverse = np.linalg.pinv(information / scales / scales[:, None], hermitian=True)
        inside = np.sqrt(np.einsum("ij,jk,ik->i", jacobian / scales, inverse, jacobian / scales).clip(0))
        return np.where(errors < 1e-6 * inside, inside, errors)

    def posterior(self, grouping: int) -> Posterior:
        if grouping not in self._posteriors:
            self._posteriors[grouping] = gaussian_posterior(self.point, grouping)
        return self._posteriors[grouping]

    def residuals(self, kind: str) -> Floats:
        rows = self.observations
        residuals = rows.combine(self.point.residual)
        if kind == "marginal":
            return residuals
        for index, grouping in enumerate(rows.groupings):
            residuals -= np.einsum("nq,nq->n", grouping.z, self.posterior(index).mean[grouping.codes])
        if kind == "response":
            return residuals
        if kind == "pearson":
            deviations = np.sqrt(variances(self.model.residual, rows.sites, np.arange(len(rows))))
            return np.divide(residuals, deviations, out=np.full(len(rows), np.nan), where=deviations > 0)
        if kind == "normalized":
            return self._normalized(residuals)
        raise InputError(f"kind must be 'response', 'marginal', 'pearson' or 'normalized', not {kind!r}.")

    def _normalized(self, residuals: Floats) -> Floats:
        def whitened(part: Part) -> Floats:
            return part.blocks.at(self.model.residual, self.model.block_parameters).whiten(residuals[part.rows, None])

        try:
            return self.point.likelihood.source.per_row(whitened)[:, 0]
        except NotPositiveDefinite:
            raise InputError("The fitted R is singular, so it cannot normalize. Use kind='pearson'.") from None

    def marginal_covariance(self, rows: Ints) -> Floats:
        """V over some rows, dense."""
        require_memory(
            48.0 * len(rows) ** 2, f"V over {len(rows):,} rows", "Use matrices().covariance, which is sparse."
        )
        everything = self.observations
        blocks = rows if everything.blocks is None else everything.blocks[rows]
        matrix = self.model.residual.covariance(Batch(everything.sites, rows[None]))[0]
        matrix = np.where(blocks[:, None] == blocks, matrix, 0)  # across blocks a structure may give NaN
        for grouping, effects in zip(everything.groupings, self.model.effects, strict=True):
            z, codes = grouping.take(rows).z, grouping.codes[rows]
            matrix += z @ effects.matrix @ z.T * (codes[:, None] == codes)
        return matrix
