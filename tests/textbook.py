"""Small simulated studies, and their likelihoods from scipy.stats by slow and obvious means."""

from itertools import product

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

import sparselmm

INVERSE_LINKS = {
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
    "poisson": np.exp,
    "negative_binomial": np.exp,
}
KINDS = list(INVERSE_LINKS)  # a binomial link, or a family of counts


def study(kind, subjects=30, visits=5, sd=1.0, slope_sd=0.0, intercept=0.3, trials=1, seed=0):
    random = np.random.default_rng(seed)
    id_, rows = np.repeat(np.arange(subjects), visits), subjects * visits
    visit = np.tile(np.arange(visits), subjects)
    data = pd.DataFrame({"id": id_, "visit": visit, "t": 2 * visit / visits - 0.8, "x": random.normal(size=rows)})
    data = data.assign(n=trials, site=id_ % 6, rater=random.integers(0, 7, rows), arm=random.choice(list("abc"), rows))
    effects = random.normal(size=(2, subjects))[:, id_]
    mean = INVERSE_LINKS[kind](intercept + 0.5 * data.x + sd * effects[0] + slope_sd * effects[1] * data.t)
    if kind == "negative_binomial":
        mean = mean * random.gamma(3, 1 / 3, rows)
    return data.assign(y=random.poisson(mean) if kind in KINDS[3:] else random.binomial(trials, mean))


def fit(formula, data, kind="logit", **options):
    family = {"family": kind} if kind in KINDS[3:] else {"family": "binomial", "link": kind}
    return sparselmm.fit(formula, data, progress=False, **family, **options)


def errors(found):
    return np.sqrt(np.diag(found.coef_covariance))


def shape_of(found):
    return found.covariance_parameters().estimate.values[-1] if found.family == "negative_binomial" else None


def log_density(kind, y, n, eta, shape=None):
    with np.errstate(all="ignore"):
        mean = INVERSE_LINKS[kind](eta)
        if kind == "negative_binomial":
            return stats.nbinom.logpmf(y, shape, shape / (shape + mean))
        return stats.poisson.logpmf(y, mean) if kind == "poisson" else stats.binom.logpmf(y, n, mean)


def root_of(matrix):
    values, axes = np.linalg.eigh(matrix)
    return axes * np.sqrt(values.clip(0))


def integrated(kind, data, beta, G, columns=(), shape=None, points=801, reach=8.0):
    """The log-likelihood of y ~ x + (1 + columns | id), by the trapezoid rule on one fixed grid."""
    line, step = np.linspace(-reach, reach, points, retstep=True)
    grid = np.array(list(product(line, repeat=len(G)))).T
    log_weights = (stats.norm.logpdf(grid) + np.log(step)).sum(axis=0)
    z = data.assign(one=1.0)[["one", *columns]].to_numpy()
    y, n, x = (data[name].to_numpy()[:, None] for name in "ynx")
    densities = log_density(kind, y, n, beta[0] + beta[1] * x + z @ root_of(G) @ grid, shape)
    by_subject = np.add.reduceat(densities, np.flatnonzero(np.diff(data.id, prepend=-1)))
    return special.logsumexp(by_subject + log_weights, axis=1).sum()


def laplace(kind, data, beta, loads, shape=None):
    """For η = β₀ + β₁x + loads · u: the approximation, the mode, and the curvature there."""
    y, n, fixed = data.y.to_numpy(), data.n.to_numpy(), beta[0] + beta[1] * data.x.to_numpy()

    def around(u):
        below, at, above = (log_density(kind, y, n, fixed + loads @ u + step, shape) for step in (-1e-3, 0, 1e-3))
        weights = (2 * at - above - below) / 1e-6
        return (
            u @ u / 2 - at.sum(),
            u - loads.T @ (above - below) / 2e-3,
            np.eye(len(u)) + loads.T * weights @ loads,
        )

    mode = optimize.minimize(lambda u: around(u)[:2], np.zeros(loads.shape[1]), jac=True, method="L-BFGS-B").x
    for _ in range(3):
        value, slope, curvature = around(mode)
        mode = mode - np.linalg.solve(curvature, slope)
    return -value - np.linalg.slogdet(curvature)[1] / 2, mode, curvature


def gradient(function, at, step=1e-5):
    return np.array([(function(at + move) - function(at - move)) / (2 * step) for move in step * np.eye(len(at))])
