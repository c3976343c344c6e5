"""The linear mixed model as a textbook states it, in dense matrices. Nothing here calls sparselmm."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag


@dataclass(frozen=True)
class Matrix:
    """A matrix as an explicit function of its parameters, with the values from which to simulate.

    `a + b` and `a * b` act entry by entry and `a | b` is block-diagonal. The parameters are a's, then b's.
    """

    function: Callable
    truth: tuple = ()

    def __call__(self, theta):
        assert len(theta) == len(self.truth)
        return self.function(*(theta if np.any(np.imag(theta)) else np.real(theta)))

    def derivatives(self, theta):
        """By a complex step, which is exact to rounding."""
        return [self(theta + 1e-30j * unit).imag * 1e30 for unit in np.eye(len(theta))]

    def _with(self, other, operation):
        size = len(self.truth)
        return Matrix(lambda *theta: operation(self(theta[:size]), other(theta[size:])), (*self.truth, *other.truth))

    def __add__(self, other):
        return self._with(other, np.add)

    def __mul__(self, other):
        return self._with(other, np.multiply)

    def __or__(self, other):
        return self._with(other, block_diag)


def known(matrix):
    return Matrix(lambda: matrix)


def scalar(truth):
    return Matrix(lambda value: value, (truth,))


def same(labels):
    labels = np.asarray(labels)
    return 1.0 * (labels[:, None] == labels)


def gaps(times):
    times = np.asarray(times)
    return np.abs(times[:, None] - times)


def power(times, rho):
    distances, places = np.unique(gaps(times), return_inverse=True)
    return Matrix(lambda rho: (rho**distances)[places], (rho,))


def exchangeable(size, rho):
    return Matrix(lambda rho: rho + (1 - rho) * np.eye(size), (rho,))


def nugget(size, share):
    return Matrix(lambda share: 1 - share + share * np.eye(size), (share,))


def scales(levels, *variances):
    """sᵢ sⱼ, with a variance s² for each level."""
    return Matrix(lambda *v: np.outer(*[np.sqrt(v)[np.asarray(levels)]] * 2), variances)


def dispersion(columns, *coefficients):
    columns = np.column_stack(columns)
    return Matrix(lambda *c: np.outer(*[np.exp(columns @ c)] * 2), coefficients)


def diagonal(*variances):
    return Matrix(lambda *v: np.diag(v), variances)


def unstructured(*truth, levels=None):
    """From the lower triangle, row by row."""
    size = int(np.sqrt(2 * len(truth)))
    levels = np.arange(size) if levels is None else np.asarray(levels)
    high, low = np.maximum.outer(levels, levels), np.minimum.outer(levels, levels)
    places = high * (high + 1) // 2 + low
    return Matrix(lambda *entries: np.array(entries)[places], truth)


class Random:
    """One grouping factor: each row's label, the columns of its design, and their G."""

    def __init__(self, labels, columns, G):
        self.levels, codes = np.unique(np.asarray(labels), return_inverse=True)
        self.columns, self.G, self.together = np.column_stack(columns).astype(float), G, same(codes)
        self.Z = (np.eye(len(self.levels))[codes][:, :, None] * self.columns[:, None]).reshape(len(codes), -1)

    def spread(self, G):
        """ZGZᵀ."""
        return self.columns @ G @ self.columns.T * self.together


class Covariance:
    """V = ZGZᵀ + R, whose parameters are those of each G and then R's."""

    def __init__(self, random, R):
        self.random, self.R = random, R
        self.truth = np.concatenate([*(term.G.truth for term in random.values()), R.truth])

    def _split(self, theta):
        *pieces, last = np.split(theta, np.cumsum([len(term.G.truth) for term in self.random.values()], dtype=int))
        return list(zip(self.random.values(), pieces, strict=True)), last

    def parts(self, theta):
        """Each group's G, and R."""
        terms, last = self._split(theta)
        return dict(zip(self.random, (term.G(piece) for term, piece in terms), strict=True)), self.R(last)

    def __call__(self, theta):
        terms, last = self._split(theta)
        return self.R(last) + sum(term.spread(term.G(piece)) for term, piece in terms)

    def derivatives(self, theta):
        terms, last = self._split(theta)
        of_G = [term.spread(slope) for term, piece in terms for slope in term.G.derivatives(piece)]
        return np.array(of_G + self.R.derivatives(last))

    def simulate(self, seed):
        V = self(self.truth)
        return np.linalg.cholesky(V) @ np.random.default_rng(seed).normal(size=len(V))


def differences(function, point, step=1e-5):
    """Central differences along each coordinate, stacked on a first axis."""
    return np.array([(function(point + h) - function(point - h)) / (2 * step) for h in step * np.eye(len(point))])


class Oracle:
    """All that follows from y, X and V(θ) at one θ."""

    def __init__(self, y, X, covariance, theta, method="reml"):
        self.y, self.X, self.covariance, self.method = np.asarray(y, float), X, covariance, method
        self.theta = np.asarray(theta, float)
        self.V = covariance(self.theta)
        self.inverse = np.linalg.inv(self.V)
        self.coef_covariance = np.linalg.inv(X.T @ self.inverse @ X)
        self.coef = self.coef_covariance @ X.T @ self.inverse @ self.y
        self.marginal = self.y - X @ self.coef
        self.P = self.inverse - self.inverse @ X @ self.coef_covariance @ (X.T @ self.inverse)

    def at(self, theta):
        return Oracle(self.y, self.X, self.covariance, theta, self.method)

    @cached_property
    def loglik(self):
        (n, p), logdet = self.X.shape, 2 * np.log(np.linalg.cholesky(self.V).diagonal()).sum()
        if self.method == "reml":
            n, logdet = n - p, logdet - np.linalg.slogdet(self.coef_covariance)[1]
        return -(n * np.log(2 * np.pi) + logdet + self.marginal @ self.inverse @ self.marginal) / 2

    @cached_property
    def _derivatives(self):
        return self.covariance.derivatives(self.theta)

    @cached_property
    def gradient(self):
        solved, trace = self.inverse @ self.marginal, self.P if self.method == "reml" else self.inverse
        return np.tensordot(self._derivatives, np.outer(solved, solved) - trace) / 2

    @cached_property
    def average_information(self):
        working = self._derivatives @ self.P @ self.y
        return working @ self.P @ working.T / 2

    @cached_property
    def observed_information(self):
        steps = np.diag(1e-5 / np.sqrt(self.average_information.diagonal()))
        return np.array([(self.gradient - self.at(self.theta + step).gradient) / step.sum() for step in steps])

    @cached_property
    def satterthwaite(self):
        weights = self.inverse @ self.X @ self.coef_covariance
        slopes = (weights * (self._derivatives @ weights)).sum(axis=1)
        variances = (slopes * np.linalg.solve(self.observed_information, slopes)).sum(axis=0)
        return 2 * self.coef_covariance.diagonal() ** 2 / variances

    def effects(self, name):
        """Over all of a group's effects: the BLUP, Var(b | y, β), Var(b̂ − b), and Cov(b̂ − b, β̂)."""
        term = self.covariance.random[name]
        G = np.kron(np.eye(len(term.levels)), self.covariance.parts(self.theta)[0][name])
        GZ = G @ term.Z.T
        with_coef = -GZ @ self.inverse @ self.X @ self.coef_covariance
        return GZ @ self.inverse @ self.marginal, G - GZ @ self.inverse @ GZ.T, G - GZ @ self.P @ GZ.T, with_coef

    @cached_property
    def R(self):
        return self.covariance.parts(self.theta)[1]

    @property
    def residuals(self):
        return self.R @ self.inverse @ self.marginal

    def normalized(self, order):
        result = np.empty(len(self.y))
        result[order] = np.linalg.solve(np.linalg.cholesky(self.R[np.ix_(order, order)]), self.residuals[order])
        return result
