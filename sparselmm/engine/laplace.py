"""The random effects' conditional mode on one chunk, and Laplace's approximation there.

At the mode the model is, to second order, a Gaussian one with R⁻¹ = diag(−∂² log p / ∂η²). So it shares C and its
factor with the Gaussian engine.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.model import RandomCovariance
from sparselmm.engine.chunks import Chunk
from sparselmm.engine.effects import EffectsFactor
from sparselmm.families.family import GeneralisedFamily

# Newton's method for the mode. A step's size is its largest change of η.
_MOST_STEPS = 200
_TOLERANCE = 1e-10
_ROUNDING_TOLERANCE = 1e-7  # for steps that have stopped halving, since rounding allows no better
_LONG_STEP = 0.1  # beyond it a step is examined for damping, component by component
_DAMPED_BEYOND = 0.5  # a component's step, times the caution
_CAUTION_INCREMENT = 0.1  # for each step that turns back
_TINY = 1e-300  # keeps a step of zero from dividing by zero


def outcomes(chunk: Chunk) -> tuple[Floats, Floats]:
    """The counts, and their trials."""
    rows = chunk.observations
    assert rows.trials is not None
    return rows.y, rows.trials


def fixed_part(chunk: Chunk, beta: Floats) -> Floats:
    """Xβ, with any offset."""
    eta, offset = chunk.data[:, :-1] @ beta, chunk.observations.offset
    return eta if offset is None else eta + offset


class Mode:
    """The spherical effects û that maximise log p(y | u) − ½|u|² on one chunk, at given β, G and family.

    At the mode, `eta` is η, `derivatives` holds the first three derivatives of each row's log p along η, `cross` the
    entries of ZᵀR⁻¹Z, `factor` the factor of C, and `spherical` û, as (effects, 1). With no effects only the first two
    exist.
    """

    def __init__(
        self, chunk: Chunk, family: GeneralisedFamily, covariances: Sequence[RandomCovariance], beta: Floats
    ) -> None:
        # The chunk keeps its latest mode. Were it kept here too, a dropped fit would not free its memory at once.
        self.family = family
        self.covariances = covariances
        self.z_matrix = chunk.z_matrix
        self.x = chunk.data[:, :-1]
        self.y, self.trials = outcomes(chunk)
        self.eta = fixed = fixed_part(chunk, beta)
        if self.z_matrix is None:
            self.derivatives = family.derivatives(self.y, self.trials, fixed)
        else:
            self.starts = chunk.component_starts
            self._find(chunk, fixed)

    def _find(self, chunk: Chunk, fixed: Floats) -> None:
        """The mode is unique, but the Zb that another point left can put η where the weights overflow.

        So can Zb = 0, where the random effects cancel a vast Xβ. At η = 0 the weights are of order one.
        """
        for start in (chunk.warm_start, np.zeros(len(fixed))):
            if start is not None:
                with suppress(ArithmeticError, np.linalg.LinAlgError):
                    return self._climb(chunk, fixed, start)
        return self._climb(chunk, fixed, -fixed)

    def _climb(self, chunk: Chunk, fixed: Floats, random: Floats) -> None:
        """Newton's method on Zb from `random`. The next evaluation starts where this one ends."""
        assert self.z_matrix is not None
        chunk.warm_start = None
        last_step = np.zeros(len(fixed))
        last_size = np.inf
        caution = 1.0
        for _ in range(_MOST_STEPS):
            self.eta = fixed + random
            first, second, third = self.family.derivatives(self.y, self.trials, self.eta)
            self.cross = self.z_matrix.cross(-second)
            self.factor = EffectsFactor(self.z_matrix.effects, self.cross, self.covariances)
            self.spherical = self.regress((first - second * random)[:, None])
            step = self.spread(self.spherical)[:, 0] - random
            size = np.abs(step).max()
            if size < _TOLERANCE or last_size / 2 < size < _ROUNDING_TOLERANCE:
                chunk.warm_start = random + step
                # Under weights as large as counts can be, even this last step shows in the first derivative.
                self.derivatives = (first + second * step, second, third)
                self.eta += step
                return
            if size > _LONG_STEP:
                if step @ last_step < 0:
                    caution += _CAUTION_INCREMENT
                step *= self._damping(step, caution)
            random = random + step
            last_step, last_size = step, size
        raise FloatingPointError("The conditional modes were not found.")

    def _damping(self, step: Floats, caution: float) -> Floats:
        """For each row, the share of its component's step that is sure to climb, so that no value need be computed.

        It is sure while |log p‴| ≤ caution · |log p″|. For most families that holds at 1, and a step that turns back
        suggests more.
        """
        sizes = np.maximum.reduceat(np.abs(step), self.starts[:-1]) * caution + _TINY
        shares = np.where(sizes > _DAMPED_BEYOND, np.log1p(sizes) / sizes, 1)
        return np.repeat(shares, np.diff(self.starts))

    def regress(self, columns: Floats) -> Floats:
        """C⁻¹Uᵀ times columns."""
        assert self.z_matrix is not None
        return self.factor.solve(self.factor.loads(self.z_matrix.z_transposed @ columns))

    def spread(self, spherical: Floats) -> Floats:
        """U times columns."""
        assert self.z_matrix is not None
        return self.z_matrix.z @ self.factor.effects(spherical)

    def solve(self, columns: Floats) -> Floats:
        """The working model's V⁻¹ times columns."""
        weights = -self.derivatives[1][:, None]
        return weights * (columns - self.spread(self.regress(weights * columns)))

    @cached_property
    def x_spherical(self) -> Floats:
        """Minus the derivative of the mode along β."""
        return self.regress(-self.derivatives[1][:, None] * self.x)

    def laplace(self, size: int) -> tuple[float, Floats, Floats, Floats]:
        """log p(y | û) − ½|û|² − ½ log|C|, and its gradient along β, `size` parameters of G, and the family's."""
        first, second, third = self.derivatives
        value = float(self.family.log_density(self.y, self.trials, self.eta)[0].sum())
        of_family = self.family.parameter_derivatives(self.y, self.trials, self.eta)
        if self.z_matrix is None:
            return value, first @ self.x, np.zeros(0), np.array([of_density.sum() for of_density, _, _ in of_family])
        value -= float((np.vdot(self.spherical, self.spherical) + self.factor.logdet) / 2)

        # log|C| moves with the weights, and so with the mode; one more solve carries that back to the parameters.
        leverage = self.z_matrix.spread(self.factor.conditional()) / 2
        along_eta = first + third * leverage
        # At the mode Uᵀ·first is û. Whatever rounding has left between them is taken out by the same solve.
        along_mode = self.factor.loads(self.z_matrix.z_transposed @ along_eta[:, None]) - self.spherical
        adjoint = self.factor.solve(along_mode)
        adjoint_eta = self.spread(adjoint)[:, 0]

        along_beta = (along_eta + second * adjoint_eta) @ self.x
        along_g, _ = self.factor.gradient(self.spherical, size, self.spherical + 2 * adjoint)
        along_family = [
            of_density.sum() + adjoint_eta @ of_first + leverage @ of_second
            for of_density, of_first, of_second in of_family
        ]
        return value, along_beta, along_g, np.array(along_family)

    def information(self, size: int) -> tuple[Floats, Floats]:
        """An approximate information, in two pieces.

        The first is the Gaussian working model's, along `size` parameters of G and then β. The second is a diagonal for
        the family's parameters: the sums of their squared scores.
        """
        weighted = -self.derivatives[1][:, None] * self.x
        derivatives = self.family.parameter_derivatives(self.y, self.trials, self.eta)
        of_family = np.array([of_density @ of_density for of_density, _, _ in derivatives])
        if self.z_matrix is None:
            return weighted.T @ self.x, of_family
        factor = self.factor
        directions = self.z_matrix.effects.directions(self.covariances, factor.scores(self.spherical), size)
        of_g = directions.T @ factor.through(directions) / 2
        x_spherical = self.regress(weighted)
        between = factor.scores(x_spherical).T @ directions / 2
        of_beta = weighted.T @ (self.x - self.spread(x_spherical))
        return np.block([[of_g, between.T], [between, of_beta]]), of_family
