"""The likelihood of binary and counted responses, by Laplace or by fine quadrature. Nothing here calls sparselmm."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import optimize, sparse, special

from benchmarks.studies.campaign.blocks import Effects, padded_rows
from benchmarks.studies.campaign.parameters import Parameters, positive, real
from benchmarks.studies.campaign.search import Comparison

_GRID = np.linspace(-1, 1, 49)
_REACH = 7.5  # from the mode. The integrand falls at least as fast as a standard normal density
_DIFFERENCE = 1e-4
VAST = 50.0  # a standard deviation on the link's scale at which each response is a step function of the effects
_LARGEST_SHAPE = 1e8  # beyond which counts are Poisson's to rounding


def logit(y, trials, eta, shape):
    """Each family gives the log density less its constant, the derivative along η, and minus the second derivative."""
    chance = special.expit(eta)
    softplus = np.maximum(eta, 0) + np.log1p(np.exp(-np.abs(eta)))
    return y * eta - trials * softplus, y - trials * chance, trials * chance * (1 - chance)


def probit(y, trials, eta, shape):
    event, other = special.log_ndtr(eta), special.log_ndtr(-eta)
    up, down = (np.exp(-(eta**2) / 2 - side) / np.sqrt(2 * np.pi) for side in (event, other))
    misses = trials - y
    return y * event + misses * other, y * up - misses * down, y * up * (up + eta) + misses * down * (down - eta)


def cloglog(y, trials, eta, shape):
    hazard = np.exp(np.clip(eta, -600, 100))
    chance, misses = -np.expm1(-hazard), trials - y
    ratio = hazard * np.exp(-hazard) / chance
    return (
        y * np.log(chance) - misses * hazard,
        y * ratio - misses * hazard,
        y * ratio * (ratio + hazard - 1) + misses * hazard,
    )


def poisson(y, trials, eta, shape):
    mean = np.exp(np.minimum(eta, 100))
    return y * eta - mean, y - mean, mean


def negative_binomial(y, trials, eta, shape):
    mean = np.exp(np.minimum(eta, 100))
    ratio = 1 + mean / shape
    log_ratio = np.log1p(mean / shape) + np.maximum(eta - 100, 0)
    return y * eta - (y + shape) * log_ratio, (y - mean) / ratio, mean * (1 + y / shape) / ratio**2


DENSITIES = {one.__name__: one for one in (logit, probit, cloglog, poisson, negative_binomial)}


class DenseMixed:
    """η = Xβ + ZΛu + offset, with standard normal u, and a dense Z for each level of `block`.

    A subclass states the `parameters`, and the rows' densities for a `shape`, which stands for the family's own.
    `laplace` says whether the mode must be exact, and `rough` is a rough link of y.
    """

    parameters: Parameters

    def __init__(
        self,
        table: pd.DataFrame,
        fixed: Sequence[str],
        terms: Sequence[Effects],
        block: str,
        laplace: bool,
        rough: pd.Series,
    ) -> None:
        self.table, self.terms, self.laplace, self.rows = table, terms, laplace, len(table)
        self.beta = real("", len(fixed), 0.1)
        self.places = rows = padded_rows(table[block].to_numpy())
        self.present = 1.0 * (rows >= 0)
        self.y, self.trials, self.offset = (table[name].to_numpy(float)[rows] for name in ("y", "trials", "offset"))
        self.basis, self.triangle = np.linalg.qr(table[list(fixed)].to_numpy(float))
        self.basis, self.triangle = self.basis * np.sqrt(self.rows), self.triangle / np.sqrt(self.rows)
        self.x = self.basis[rows] * self.present[..., None]
        # β counts from the regression of a rough link of y, so that zero is a fair start.
        self.origin = self.basis.T @ rough.to_numpy() / self.rows
        self.z = []  # for each term: (blocks, rows, levels in a block, columns)
        for term in terms:
            levels = table.groupby(block)[term.group].rank(method="dense").to_numpy(int) - 1
            z = np.eye(levels.max() + 1)[levels][:, :, None] * table[list(term.columns)].to_numpy(float)[:, None]
            self.z.append(z[rows] * self.present[..., None, None])
        self.modes = np.zeros((len(rows), sum(z[0, 0].size for z in self.z), 1))

    def _factors(self, free: np.ndarray) -> list[np.ndarray]:
        """Each Λ. Its entries are hyperbolic sines, in units of their column's root mean square."""
        factors = []
        for term in self.terms:
            factor = np.zeros((len(term.columns),) * 2)
            factor[term.entries] = np.sinh(free[self.parameters.spans[term.parameter]]) * term.units[term.entries[0]]
            factors.append(factor)
        return factors

    def _largest_deviation(self, free: np.ndarray) -> float:
        return max(np.sinh(np.abs(free[self.parameters.spans[term.parameter]])).max() for term in self.terms)

    def _rows(self, eta: np.ndarray, shape) -> list[np.ndarray]:
        """The log density, its derivative, and minus its second derivative, for η of shape (blocks, rows, any)."""
        raise NotImplementedError

    def _values(self, eta: np.ndarray, shape) -> np.ndarray:
        return self._rows(eta, shape)[0]

    def _curvature(self, U: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return U.mT @ (weight * U) + np.eye(U.shape[2])

    def _predictor(self, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Xβ + offset, and U = ZΛ."""
        if self._largest_deviation(free) > 4 * VAST:
            raise np.linalg.LinAlgError
        fixed = (self.x @ (self.origin + free[: self.beta.size]) + self.offset)[..., None]
        pieces = [
            (z @ factor).reshape(*self.y.shape, -1) for z, factor in zip(self.z, self._factors(free), strict=True)
        ]
        return fixed, np.concatenate(pieces, axis=2)

    def _gradient(self, free: np.ndarray, along_eta: np.ndarray, along_U: np.ndarray) -> list[np.ndarray]:
        """Along β and each Λ."""
        gradient = [np.einsum("bkp,bk->p", self.x, along_eta)]
        pieces = np.split(along_U, np.cumsum([z[0, 0].size for z in self.z])[:-1], axis=2)
        for term, z, piece in zip(self.terms, self.z, pieces, strict=True):
            along_factor = z.reshape(-1, z.shape[3]).T @ piece.reshape(-1, z.shape[3])
            own = free[self.parameters.spans[term.parameter]]
            gradient.append(along_factor[term.entries] * np.cosh(own) * term.units[term.entries[0]])
        return gradient

    def _free(self, coefficients: np.ndarray, estimates: pd.Series) -> np.ndarray:
        """The unconstrained parameters at sparselmm's estimates."""
        values = Parameters(list(self.parameters.spans)[1:]).read(estimates)
        values[self.beta] = (self.triangle @ coefficients - self.origin)[None]
        return self.parameters.unconstrain(values)

    def _mode(self, fixed: np.ndarray, U: np.ndarray, shape: float) -> tuple[np.ndarray, np.ndarray]:
        """By Newton's steps, halved block by block; and minus the Hessian there."""

        def at(u):
            value, slope, weight = self._rows(fixed + U @ u, shape)
            return value.sum(axis=(1, 2)) - (u**2).sum(axis=(1, 2)) / 2, slope, weight

        u = self.modes
        value, slope, weight = at(u)
        for _ in range(100):
            curvature = self._curvature(U, weight)
            step = np.linalg.solve(curvature, U.mT @ slope - u)
            if np.abs(U @ step).max() < (1e-8 if self.laplace else 1e-2):
                self.modes = u
                return u, curvature
            for _ in range(60):
                reached, slope, weight = at(u + step)
                if not (fell := ~(reached >= value - 1e-9 * (1 + np.abs(value)))).any():
                    break
                step[fell] /= 2
            u, value = u + step, reached
        self.modes = np.zeros_like(u)
        raise np.linalg.LinAlgError

    def _laplace(self, fixed, U, shape, mode, curvature):
        """log p(y | û) − |û|²/2 − log|H|/2. Its derivatives follow the mode and the curvature as they move."""
        eta = fixed + U @ mode
        value, slope, weight = self._rows(eta, shape)
        solved = U @ np.linalg.inv(curvature)
        leverage = (solved * U).sum(axis=2, keepdims=True)
        through_weights = -leverage * _difference(lambda h: self._rows(eta + h, shape)[2]) / 2
        through_mode = solved.mT @ through_weights
        moved = U @ through_mode
        along_eta = slope + through_weights - weight * moved
        along_U = along_eta * mode.mT + slope * through_mode.mT - weight * solved

        def along_shape(other):
            value, slope, weight = self._rows(eta, other)
            return (value + moved * slope - leverage * weight / 2).sum()

        loglik = value.sum() - (mode**2).sum() / 2 - np.linalg.slogdet(curvature)[1].sum() / 2
        return loglik, along_eta[..., 0], along_U, along_shape

    def _quadrature(self, fixed, U, shape, mode, curvature, grid):
        """The trapezoidal rule over s, for u = mode + width × sinh(s). The derivatives are posterior mean scores."""
        width = 1 / np.sqrt(curvature)
        end = np.arcsinh(_REACH / width)
        u = mode + width * np.sinh(end * grid)
        eta = fixed + U * u
        value, slope, _ = self._rows(eta, shape)
        masses = width * np.cosh(end * grid) * end * (grid[1] - grid[0]) / np.sqrt(2 * np.pi)
        terms = value.sum(axis=1, keepdims=True) - u**2 / 2 + np.log(masses)
        top = terms.max(axis=2, keepdims=True)
        logliks = top + np.log(np.exp(terms - top).sum(axis=2, keepdims=True))
        posterior = np.exp(terms - logliks).mT
        return (
            logliks.sum(),
            (slope @ posterior)[..., 0],
            slope @ (posterior * u.mT),
            lambda other: (self._values(eta, other) @ posterior).sum(),
        )


class DenseGeneralised(DenseMixed):
    """The unconstrained parameters are β on an orthogonal basis, the entries of each Λ, and the shape's logarithm."""

    def __init__(
        self,
        table: pd.DataFrame,
        fixed: Sequence[str],
        terms: Sequence[Effects],
        block: str,
        family: str,
        laplace: bool,
    ) -> None:
        self.density, self.binomial = DENSITIES[family], family in ("logit", "probit", "cloglog")
        base = np.log(table["trials"] - table["y"] + 0.5) if self.binomial else table["offset"]
        super().__init__(table, fixed, terms, block, laplace, np.log(table["y"] + 0.5) - base)
        self.shape = positive(".*shape", 3.0, 1.2) if family == "negative_binomial" else None
        self.parameters = Parameters([self.beta, *(term.parameter for term in terms), *filter(None, [self.shape])])

    def _constant(self, shape: float) -> float:
        y, trials = self.table["y"].to_numpy(int), self.table["trials"].to_numpy()
        constant = -special.gammaln(y + 1).sum()
        if self.binomial:
            return constant + (special.gammaln(trials + 1) - special.gammaln(trials - y + 1)).sum()
        if self.shape is None:
            return constant
        # log Γ(y + shape) − log Γ(shape) − y log(shape), as a sum that holds at any shape
        return constant + np.r_[0, np.log1p(np.arange(y.max()) / shape).cumsum()][y].sum()

    def _rows(self, eta: np.ndarray, shape: float) -> list[np.ndarray]:
        found = self.density(self.y[..., None], self.trials[..., None], eta, shape)
        return [one * self.present[..., None] for one in found]

    def __call__(self, free: np.ndarray, grid: np.ndarray = _GRID) -> tuple[float, np.ndarray]:
        fixed, U = self._predictor(free)
        shape = min(self.shape.constrain(free[-1]), _LARGEST_SHAPE) if self.shape else np.inf
        mode, curvature = self._mode(fixed, U, shape)
        if self.laplace:
            value, along_eta, along_U, along_shape = self._laplace(fixed, U, shape, mode, curvature)
        else:
            value, along_eta, along_U, along_shape = self._quadrature(fixed, U, shape, mode, curvature, grid)

        gradient = self._gradient(free, along_eta, along_U)
        if self.shape:
            gradient.append([_difference(lambda h: along_shape(shape * np.exp(h)) + self._constant(shape * np.exp(h)))])
        return value + self._constant(shape), np.concatenate(gradient)

    def degenerate(self, free: np.ndarray) -> bool:
        return bool(self.binomial and self._largest_deviation(free) > VAST)

    def separated(self, peak: np.ndarray) -> bool:
        """Whether the fixed terms predict some rows perfectly, or all terms together predict every row."""
        y, trials = self.table["y"].to_numpy(), self.table["trials"].to_numpy()
        sides = (self.binomial & (y == trials)) * 1.0 - (y == 0)
        signed, inner = (sides[:, None] * self.basis)[sides != 0], self.basis[sides == 0]
        if len(inner) and np.linalg.matrix_rank(inner) == self.beta.size:
            return False
        found = optimize.linprog(
            -signed.sum(axis=0), -signed, np.zeros(len(signed)), inner, np.zeros(len(inner)), (-1, 1)
        )
        if found.fun < -1e-6 or len(inner):
            return bool(found.fun < -1e-6)
        effects = [
            sparse.csr_array(
                (self.table[name].to_numpy(float), (np.arange(self.rows), pd.factorize(self.table[term.group])[0]))
            )
            for term in self.terms
            for name in term.columns
        ]
        design = sparse.hstack([sparse.csr_array(self.basis), *effects]) * sides[:, None]
        return bool(
            optimize.linprog(np.zeros(design.shape[1]), -design, -np.ones(self.rows), bounds=(None, None)).success
        )

    def compare(self, coefficients: np.ndarray, estimates: pd.Series) -> Comparison:
        free = self._free(coefficients, estimates)
        loglik = self(free, np.linspace(-1, 1, 2 * len(_GRID) - 1))[0]
        return Comparison(loglik, abs(loglik - self(free)[0]), 0.0, free)


def _difference(function):
    return (function(_DIFFERENCE) - function(-_DIFFERENCE)) / (2 * _DIFFERENCE)
