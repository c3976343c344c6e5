"""The Gaussian likelihood, restricted or not, from the dense blocks of V. Nothing here calls sparselmm."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg.lapack import dtrtri

from benchmarks.studies.campaign.blocks import Effects, Patterns, Sum
from benchmarks.studies.campaign.parameters import Parameters
from benchmarks.studies.campaign.search import STEP, Comparison, stepped

_ROUNDING = 1e-15  # of each row's share of the log-likelihood, where V is well conditioned
_SINGULAR = 1e11  # the ratio of a row's variance to its conditional one at which too few digits are left
_NUDGE = 1e-7  # a variance that no data set here can tell from zero, since each has more noise than that


@dataclass(frozen=True)
class Covariance:
    """V: dense `within` each level of `block`, plus random intercepts that reach `across` the blocks."""

    block: str
    within: Sum
    across: Sequence[Effects]
    scalable: bool  # no variance is held

    @property
    def parameters(self) -> Parameters:
        return Parameters([*self.within.parameters, *(term.parameter for term in self.across)])


class Evaluation(NamedTuple):
    loglik: float
    gradient: np.ndarray
    coefficients: np.ndarray
    std_errors: np.ndarray
    scale: float  # by which V was multiplied
    inflation: float  # the largest ratio of a variance to a conditional one


class DenseGaussian:
    """With V = B + UUᵀ, where B has the dense blocks and U the intercepts across them, all follows from the Cholesky
    factor of [U X y]ᵀ B⁻¹ [U X y] + diag(I, 0, 0).
    """

    def __init__(self, table: pd.DataFrame, fixed: Sequence[str], covariance: Covariance, restricted: bool) -> None:
        self.covariance, self.restricted = covariance, restricted
        self.parameters = covariance.parameters
        self.patterns = Patterns(table, covariance.block, covariance.within.columns)
        self.blocks = covariance.within.on(self.patterns)
        self.rows, self.p = len(table), len(fixed)

        indicators = [pd.get_dummies(table[term.group]).to_numpy(float) for term in covariance.across]
        self.term_of_level = np.repeat(np.arange(len(indicators)), [one.shape[1] for one in indicators]).astype(int)
        # An orthonormal X, and y less its least-squares fit, keep digits in the cross-products.
        basis, self.triangle = np.linalg.qr(table[list(fixed)].to_numpy(float))
        self.least_squares = basis.T @ table["y"].to_numpy()
        columns = np.column_stack([*indicators, basis, table["y"].to_numpy() - basis @ self.least_squares])
        data = np.vstack([columns, np.zeros(columns.shape[1])])[self.patterns.rows]
        reduced = [_reduced(data[self.patterns.of_block == pattern]) for pattern in range(len(self.patterns.counts))]
        self.data = np.concatenate(reduced)
        self.pattern_of_data = np.repeat(np.arange(len(reduced)), [len(one) for one in reduced])
        self.first_of_pattern = np.unique(self.pattern_of_data, return_index=True)[1]

    def __call__(self, free: np.ndarray) -> tuple[float, np.ndarray]:
        found = self.evaluate(self.parameters.constrain(stepped(free)), self.covariance.scalable)
        return found.loglik if found.inflation < _SINGULAR else -np.inf, found.gradient

    def evaluate(self, values: dict, rescale: bool, nudge: float = 0.0) -> Evaluation:
        """With `rescale`, at the best multiple of V. Raises `LinAlgError` where V is singular to rounding."""
        patterns, q = self.patterns, len(self.term_of_level)
        blocks, contract = self.blocks(values)
        blocks = blocks * patterns.present + patterns.padding
        if nudge:
            blocks += nudge * (patterns.identity & patterns.present)
        factors = np.linalg.cholesky(blocks)
        pivots = np.einsum("pii->pi", factors) ** 2
        whitening = _inverses(factors)
        inflation = (np.einsum("pij,pij->pj", whitening, whitening) * np.einsum("pii->pi", blocks)).max()

        deviations = np.sqrt(np.array([values[term.parameter][:, 0] for term in self.covariance.across]))
        scales = np.ones(self.data.shape[2])
        scales[:q] = deviations[self.term_of_level, 0].real if q else []
        whitened = whitening[self.pattern_of_data] @ self.data
        stacked = whitened.reshape(-1, len(scales))
        products = stacked.T @ stacked
        system = products * np.outer(scales, scales) + np.diag(np.arange(len(scales)) < q)
        factor = np.linalg.cholesky(system)
        inflation = max(inflation, (system.diagonal() / factor.diagonal() ** 2).max())

        integrated = q + self.p * self.restricted
        count = self.rows - self.p * self.restricted
        squares = factor[-1, -1] ** 2
        scale = squares / count if rescale else 1.0
        logdet = patterns.counts @ np.log(pivots).sum(axis=1) + 2 * np.log(factor.diagonal()[:integrated]).sum()
        logdet += 2 * np.log(np.abs(self.triangle.diagonal())).sum() * self.restricted
        loglik = -(count * np.log(2 * np.pi * scale) + logdet + squares / scale) / 2

        inverse = dtrtri(factor, lower=True)[0]
        residual = inverse[-1] * factor[-1, -1]  # the combination of the columns that is y − Xβ − Uu
        moments = inverse[:integrated].T @ inverse[:integrated] + np.outer(residual, residual) / scale
        weighted = (stacked @ (moments * np.outer(scales, scales))).reshape(whitened.shape)
        spread = np.add.reduceat(weighted @ whitened.mT, self.first_of_pattern)
        spread -= patterns.counts[:, None, None] * patterns.identity
        gradient = contract(whitening.mT @ spread @ whitening * patterns.present / 2)
        if q:
            gradient = gradient - (moments * products)[:q] @ scales @ deviations[self.term_of_level].imag

        to_user = np.linalg.inv(self.triangle)
        coefficients = to_user @ (self.least_squares - residual[q:-1])
        std_errors = np.sqrt(scale * ((to_user @ inverse[q:-1, q:-1].T) ** 2).sum(axis=1))
        return Evaluation(loglik, gradient / STEP, coefficients, std_errors, scale, inflation)

    def degenerate(self, free: np.ndarray) -> bool:
        """Whether this point owes its height to a vanishing variance, along which the likelihood has no bound."""
        values = self.parameters.constrain(stepped(free))
        here = self.evaluate(values, self.covariance.scalable)
        return self.evaluate(values, self.covariance.scalable, _NUDGE / here.scale).loglik < here.loglik - 1

    def separated(self, peak: np.ndarray) -> bool:
        return False

    def compare(self, coefficients: np.ndarray, estimates: pd.Series) -> Comparison:
        values = self.parameters.read(estimates)
        # B may be singular where V is not. So take the line through two nudged values back to no nudge.
        found, further = (self.evaluate(values, rescale=False, nudge=times * _NUDGE / 100) for times in (1, 2))
        loglik = 2 * found.loglik - further.loglik
        rounding = _ROUNDING * self.rows * found.inflation
        shift = np.abs((coefficients - found.coefficients) / found.std_errors).max()
        return Comparison(loglik, rounding, shift, self.parameters.unconstrain(values))


def _reduced(data: np.ndarray) -> np.ndarray:
    """No more blocks than one has entries, with the same sums of products."""
    flat = data.reshape(len(data), -1)
    return data if len(flat) <= flat.shape[1] else np.linalg.qr(flat, mode="r").reshape(-1, *data.shape[1:])


def _inverses(factors: np.ndarray) -> np.ndarray:
    return np.array([dtrtri(factor, lower=True)[0] for factor in factors])
