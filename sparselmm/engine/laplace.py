"""The random effects' conditional mode on one part, and Laplace's approximation there.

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

_MOST_STEPS = 200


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
    def __init__(
        self, chunk: Chunk, family: GeneralisedFamily, covariances: Sequence[RandomCovariance], beta: Floats
    ) -> None:
        # The part keeps its latest mode. Were the part kept here too, a dropped fit would not free its memory at once.
        self.family, self.covariances, self.z_matrix = family, covariances, chunk.z_matrix
        self.x, (self.y, self.trials) = chunk.data[:, :-1], outcomes(chunk)
        self.eta = fixed = fixed_part(chunk, beta)
        if self.z_matrix is None:
            self.slopes = family.slopes(self.y, self.trials, fixed)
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
        before, chunk.warm_start = np.inf, None
        caution, last_step = 1.0, np.zeros(len(fixed))
        for _ in range(_MOST_STEPS):
            self.eta = fixed + random
            first, second, third = self.family.slopes(self.y, self.trials, self.eta)
            self.cross = self.z_matrix.cross(-second)
            self.factor = EffectsFactor(self.z_matrix.effects, self.cross, self.covariances)
            self.spherical = self.regress((first - second * random)[:, None])
            step = self.spread(self.spherical)[:, 0] - random
            size = np.abs(step).max()
            if size < 1e-10 or before / 2 < size < 1e-7:  # the second: rounding allows no better
                # Under weights as large as counts can be, even this last step shows in the first slope.
                chunk.warm_start, self.slopes = random + step, (first + second * step, second, third)
                self.eta += step
                return
            if size > 0.1:
                # While |log p‴| ≤ c |log p″|, this much of a step is sure to climb. No value need be computed.
                # That c is 1 for most families. A step that turns back suggests a larger one.
                caution += 0.1 * bool(step @ last_step < 0)
                sizes = np.maximum.reduceat(np.abs(step), self.starts[:-1]) * caution + 1e-300
                step *= np.repeat(np.where(sizes > 0.5, np.log1p(sizes) / sizes, 1), np.diff(self.starts))
            random, before, last_step = random + step, size, step
        raise FloatingPointError("The conditional modes were not found.")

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
        weights = -self.slopes[1][:, None]
        return weights * (columns - self.spread(self.regress(weights * columns)))

    @cached_property
    def x_spherical(self) -> Floats:
        """Minus the derivative of the mode along β."""
        return self.regress(-self.slopes[1][:, None] * self.x)

    def laplace(self, size: int) -> tuple[float, Floats, Floats, Floats]:
        """log p(y | û) − ½|û|² − ½ log|C|, and its gradient along β, `size` parameters of G, and the family's."""
        first, second, third = self.slopes
        value = float(self.family.log_density(self.y, self.trials, self.eta)[0].sum())
        own = self.family.parameter_slopes(self.y, self.trials, self.eta)
        if self.z_matrix is None:
            return value, first @ self.x, np.zeros(0), np.array([slopes[0].sum() for slopes in own])
        # log|C| moves with the weights, and so with the mode; one more solve carries that back to the parameters.
        leverage = self.z_matrix.spread(self.factor.conditional()) / 2
        # At the mode Uᵀ·first is û. Whatever rounding has left between them is taken out by the same solve.
        pull = first + third * leverage
        adjoint = self.factor.solve(self.factor.loads(self.z_matrix.z_transposed @ pull[:, None]) - self.spherical)
        moved = self.spread(adjoint)[:, 0]
        return (
            value - (np.vdot(self.spherical, self.spherical) + self.factor.logdet) / 2,
            (pull + second * moved) @ self.x,
            self.factor.gradient(self.spherical, size, self.spherical + 2 * adjoint)[0],
            np.array([direct.sum() + moved @ of_first + leverage @ of_second for direct, of_first, of_second in own]),
        )

    def information(self, size: int) -> tuple[Floats, Floats]:
        """Roughly: the Gaussian working model's along β and G's parameters, and the family's own from its scores."""
        weighted = -self.slopes[1][:, None] * self.x
        own = np.array(
            [slopes[0] @ slopes[0] for slopes in self.family.parameter_slopes(self.y, self.trials, self.eta)]
        )
        if self.z_matrix is None:
            return weighted.T @ self.x, own
        factor, effects = self.factor, self.z_matrix.effects
        directions = effects.directions(self.covariances, factor.scores(self.spherical), size)
        scores = factor.through(directions)
        x_spherical = self.regress(weighted)
        with_x = factor.scores(x_spherical).T @ directions
        fixed = weighted.T @ (self.x - self.spread(x_spherical))
        return np.block([[directions.T @ scores / 2, with_x.T / 2], [with_x / 2, fixed]]), own
