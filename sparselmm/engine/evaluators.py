"""The Gaussian likelihood's sums over one chunk: from its rows, or from its sufficient statistics.

Where R is σ² times a known diagonal, the cross-products of Z and [X y] are formed once, and no iteration touches the
rows. V is then linear in σ² and the Gs together, so all that concerns σ² follows from the rest by Euler's identity.
"""

from copy import copy
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from sparselmm.arrays import Floats
from sparselmm.covariance.model import CovarianceModel
from sparselmm.engine.effects import EffectsFactor, ZMatrix
from sparselmm.engine.protocols import Operator, OperatorPattern


class Split(NamedTuple):
    """Columns B = errors + U · spherical, as the model would divide a response. Then V⁻¹B = W⁻¹ · errors."""

    errors: Floats
    spherical: Floats
    solved: Floats

    def inner(self, other: "Split") -> Floats:
        """BᵀV⁻¹B′ as a sum of two squares, which no ratio of variances can make cancel."""
        return self.solved.T @ other.errors + self.spherical.T @ other.spherical


class ByRows:
    def __init__(self, data: Floats, blocks: OperatorPattern, z_matrix: ZMatrix | None, model: CovarianceModel) -> None:
        self._data, self._blocks, self.z_matrix, self.model = data, blocks, z_matrix, model

    @cached_property
    def w(self) -> Operator:
        return self._blocks.at(self.model.block_kernel, self.model.block_parameters)

    @cached_property
    def factor(self) -> EffectsFactor:
        assert self.z_matrix is not None
        return EffectsFactor(self.z_matrix.effects, self.z_matrix.cross(self.w.precision()), self.model.effects)

    def split(self, columns: Floats) -> Split:
        errors, spherical = self._errors_and_effects(columns)
        return Split(errors, spherical, self.w.solve(errors))

    def _errors_and_effects(self, columns: Floats) -> tuple[Floats, Floats]:
        if self.z_matrix is None:
            return columns, np.zeros((0, columns.shape[1]))
        spherical = self.factor.solve(self.factor.loads(self.z_matrix.z_transposed @ self.w.solve(columns)))
        errors = self.z_matrix.z @ self.factor.effects(spherical)
        return np.subtract(columns, errors, out=errors), spherical

    def solve(self, columns: Floats) -> Floats:
        """V⁻¹ times columns."""
        return self.split(columns).solved

    @cached_property
    def data(self) -> Split:
        return self.split(self._data)

    @property
    def spherical(self) -> Floats:
        return self.data.spherical

    def derivatives_times(self, vector: Floats, scores: Floats | None = None) -> Floats:
        """V′ times a vector for each parameter. `scores` is Zᵀ times it, where that is known more exactly."""
        if scores is None and self.z_matrix is not None:
            scores = self.z_matrix.z_transposed @ vector
        return self._with_effects(self.w.derivatives_times(vector), scores)

    def _with_effects(self, of_w: Floats, scores: Floats | None) -> Floats:
        """V′ times a vector, from W′ times it and Zᵀ times it."""
        if self.z_matrix is None or scores is None:
            return of_w
        directions = self.z_matrix.effects.directions(self.model.effects, scores, self.model.parameters.size)
        product = self.z_matrix.z @ directions
        product[:, self.model.block_parameters] += of_w
        return product

    def shared(self) -> Floats | None:
        """UC⁻¹Uᵀ on the pairs of W: the covariance of W's share of y, given y and β."""
        return None if self.z_matrix is None else self.z_matrix.spread(self.factor.conditional())

    def moments(self) -> tuple[float, Floats]:
        """The first pass: log|V| and [X y]ᵀV⁻¹[X y]."""
        return self.w.logdet + (0 if self.z_matrix is None else self.factor.logdet), self.data.inner(self.data)

    def gradient(self, mixture: Floats) -> Floats:
        """Where ∂ℓ/∂V = ½(V⁻¹BBᵀV⁻¹ − V⁻¹) for B = [X y] · mixture."""
        return self._whole_gradient(self.w.gradient(self.data.errors @ mixture, self.shared()), mixture)

    def _whole_gradient(self, of_w: Floats, mixture: Floats) -> Floats:
        gradient = np.zeros(self.model.parameters.size)
        if self.z_matrix is not None:
            gradient += self.factor.gradient(self.spherical @ mixture, len(gradient))[0]
        gradient[self.model.block_parameters] += of_w
        return gradient

    def second_pass(self, mixture: Floats, residual: Floats) -> tuple[Floats, Floats, Floats]:
        """The gradient; and [X y]ᵀV⁻¹N and NᵀV⁻¹N, for the working variates N = V′V⁻¹r and r = [X y] · residual."""
        data = self.data
        gradient, moved = self.w.gradient_and_times(data.errors @ mixture, self.shared(), data.solved @ residual)
        scores = None if self.z_matrix is None else self.factor.scores(self.spherical @ residual[:, None])
        errors, spherical = self._errors_and_effects(self._with_effects(moved, scores))
        with_data = data.solved.T @ errors + data.spherical.T @ spherical
        return self._whole_gradient(gradient, mixture), with_data, self.w.squares(errors) + spherical.T @ spherical


class SufficientStatistics:
    """Of Z and [X y], weighted by R⁻¹ at σ² = 1."""

    def __init__(self, data: Floats, z_matrix: ZMatrix, variances: Floats) -> None:
        self.effects, self.rows = z_matrix.effects, len(data)
        precisions = 1 / variances
        self._precisions = None if np.all(variances == 1) else precisions[:, None]
        self.logdet = 0.0 if self._precisions is None else float(np.log(variances).sum())
        self.entries = z_matrix.cross(precisions)
        self.z_totals = z_matrix.z_transposed @ precisions
        self._take(data, z_matrix)

    @cached_property
    def zz(self) -> sparse.csr_array:
        return self.effects.matrix(self.entries)

    def forget(self) -> None:
        """Free the half that follows from the rest."""
        for owner, name in ((self, "zz"), (self.effects, "identity"), (self.effects, "pattern")):
            vars(owner).pop(name, None)

    def with_data(self, data: Floats, z_matrix: ZMatrix) -> Self:
        other = copy(self)
        other._take(data, z_matrix)
        return other

    def _take(self, data: Floats, z_matrix: ZMatrix) -> None:
        weighted = data if self._precisions is None else data * self._precisions
        self.zd, self.dd = z_matrix.z_transposed @ weighted, data.T @ weighted
        # An error in y's square is multiplied by the number of rows, and one in X's is not.
        self.least = self.dd.diagonal() * np.array([1e-6] * (data.shape[1] - 1) + [1e-3])


class ByStatistics:
    """The same two passes as `ByRows`'s."""

    def __init__(self, products: SufficientStatistics, model: CovarianceModel) -> None:
        assert model.constrained is not None
        self.products, self._model, self._variance = products, model, model.constrained[-1]
        self.factor = EffectsFactor(products.effects, products.entries / self._variance, model.effects)
        loads = self.factor.loads(products.zd)
        loads /= self._variance
        self.spherical = self.factor.solve(loads)
        self._gram = products.dd / self._variance - loads.T @ self.spherical

    @property
    def accurate(self) -> bool:
        """Whether the subtraction left enough digits. It does not where the random effects dwarf the errors."""
        return bool((self._gram.diagonal() * self._variance >= self.products.least).all())

    def moments(self) -> tuple[float, Floats]:
        return self.products.logdet + self.products.rows * np.log(self._variance) + self.factor.logdet, self._gram

    def gradient(self, mixture: Floats) -> Floats:
        gradient, growth = self.factor.gradient(self.spherical @ mixture, self._model.parameters.size)
        gradient[-1] = ((np.vdot(mixture, self._gram @ mixture) - self.products.rows) / 2 - growth) / self._variance
        return gradient

    @cached_property
    def scores(self) -> Floats:
        """ZᵀV⁻¹[X y]."""
        return self.factor.scores(self.spherical)

    def through(self, directions: Floats) -> Floats:
        """ZᵀV⁻¹Z times columns."""
        factor = self.factor
        return factor.scores(factor.solve(factor.loads(self.products.zz @ directions / self._variance)))

    def second_pass(self, mixture: Floats, residual: Floats) -> tuple[Floats, Floats, Floats]:
        """Each working variate is Z · direction, but for σ²'s, which is (r − Zb) / σ²."""
        size, share = self._model.parameters.size, residual / self._variance
        directions = self.products.effects.directions(self._model.effects, self.scores @ residual, size)
        directions[:, -1:] = self.factor.effects(self.spherical @ -share[:, None])
        with_data, with_itself = self.scores.T @ directions, directions.T @ self.through(directions)
        with_itself[-1] += share @ with_data
        with_data[:, -1] += self._gram @ share
        with_itself[:, -1] += share @ with_data
        return self.gradient(mixture), with_data, with_itself


class ByLevels(ByStatistics):
    """For one grouping with a linear G. ZᵀV⁻¹Z is then block-diagonal, and the information has a closed form."""

    def through(self, directions: Floats) -> Floats:
        blocks = self.factor.level_products
        columns = directions.reshape(len(blocks), blocks.shape[2], -1)
        return np.einsum("abl,blm->alm", blocks, columns).reshape(directions.shape)

    def traces(self, coefficient_root: Floats, restricted: bool) -> tuple[Floats, Floats]:
        """For one grouping, the sums over its levels that make up tr(PV′ⱼPV′ₖ) along G's parameters.

        They are tr(V⁻¹V′ⱼV⁻¹V′ₖ) less twice the cross term with X, and each Φ^½XᵀV⁻¹V′ⱼV⁻¹XΦ^½.
        """
        (effects,), products = self._model.effects, self.factor.level_products
        width, _, levels = products.shape
        fixed = (self.scores @ coefficient_root).reshape(width, levels, -1)
        less = products - 2 * np.einsum("alp,blp->abl", fixed, fixed) if restricted else products
        pairs = (products.reshape(-1, levels) @ less.reshape(-1, levels).T).reshape((width,) * 4)
        derivatives = effects.derivatives.reshape(-1, width**2)
        with_x = (fixed.mT[:, None] @ fixed).reshape(width**2, -1)
        return derivatives @ pairs.swapaxes(1, 2).reshape(width**2, -1) @ derivatives.T, derivatives @ with_x
