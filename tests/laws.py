"""A model for each family and part, with its density from scipy.stats and its likelihood by the trapezoid rule.

Each is `y ~ x + (1 | id)`. Its parameters, in the order in which a fit reports them, are β, the variance, and the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from scipy import special, stats

import sparselmm
from sparselmm.families import Positive


@sparselmm.register("student_in_tests")
class Student(sparselmm.Family):
    scale = Positive()
    df = Positive(5)

    def log_density(self, y, eta):
        constant = special.gammaln((self.df + 1) / 2) - special.gammaln(self.df / 2) - np.log(np.pi * self.df) / 2
        return constant - np.log(self.scale) - (self.df + 1) / 2 * np.log1p(((y - eta) / self.scale) ** 2 / self.df)

    def draw(self, random, eta):
        return eta + self.scale * random.standard_t(self.df, eta.shape)


@sparselmm.register("lognormal_in_tests")
class Lognormal(sparselmm.Family):
    """Its mean is not the inverse link."""

    outcome = "positive"
    links = ("log",)
    sigma = Positive()

    def log_density(self, y, eta):
        return -(((np.log(y) - eta) / self.sigma) ** 2) / 2 - np.log(y * self.sigma * np.sqrt(2 * np.pi))

    def draw(self, random, eta):
        return random.lognormal(eta, self.sigma)


class Categories:
    """A cumulative model, with the methods of a frozen distribution."""

    def __init__(self, latent, thresholds, eta):
        self.latent, self.cuts, self.eta = latent, np.r_[-np.inf, thresholds, np.inf], eta

    def cdf(self, y):
        return self.latent.cdf(self.cuts[np.asarray(y, int)] - self.eta)

    def logpmf(self, y):
        return np.log(np.maximum(self.cdf(y) - self.cdf(y - 1), 1e-300))

    def mean(self):
        return sum(y * np.exp(self.logpmf(y)) for y in range(1, len(self.cuts)))

    def var(self):
        return sum((y - self.mean()) ** 2 * np.exp(self.logpmf(y)) for y in range(1, len(self.cuts)))

    def ppf(self, share):
        return 1.0 + sum(self.cdf(y) < share for y in range(1, len(self.cuts) - 1))


class Zeros:
    """A count with extra zeros, or behind a hurdle."""

    def __init__(self, count, logit, hurdle=False):
        self.count = count
        self.scale = special.expit(-logit) / (count.sf(0) if hurdle else 1)

    def cdf(self, y):
        return np.where(y < 0, 0, 1 - self.scale * self.count.sf(y))

    def logpmf(self, y):
        return np.where(y == 0, np.log(self.cdf(0)), np.log(self.scale) + self.count.logpmf(y))

    def mean(self):
        return self.scale * self.count.mean()

    def var(self):
        return self.scale * (self.count.var() + self.count.mean() ** 2) - self.mean() ** 2

    def ppf(self, share):
        return np.where(share <= self.cdf(0), 0, self.count.isf(np.minimum((1 - share) / self.scale, 1 - 1e-12)))


def nbinom(mean, shape):
    return stats.nbinom(shape, shape / (shape + mean))


def beta(eta, precision):
    return special.expit(eta) * precision, special.expit(-eta) * precision


@dataclass(frozen=True)
class Law:
    options: dict
    rest: tuple  # the true values
    given: Callable  # (eta, rows, *rest) -> a frozen distribution
    limits: tuple = ()  # of detection

    @property
    def ordinal(self):
        return self.options.get("family") == "ordinal"

    def eta(self, at, rows):
        return at[0] * rows["x"] if self.ordinal else at[0] + at[1] * rows["x"]

    def at(self, at, rows, effect):
        return self.given(self.eta(at, rows) + effect, rows, *at[3 - self.ordinal :])

    def variance(self, at):
        return at[2 - self.ordinal]

    def log_density(self, at, rows, effect):
        with np.errstate(all="ignore"):
            law, y = self.at(at, rows, effect), rows["y"]
            if self.limits:
                return np.select([rows["side"] < 0, rows["side"] > 0], [law.logcdf(y), law.logsf(y)], law.logpdf(y))
            discrete = not hasattr(getattr(law, "dist", None), "logpdf")
            return law.logpmf(y) if discrete else law.logpdf(y)

    def by_subject(self, at, data, points=201):
        line, step = np.linspace(-7, 7, points, retstep=True)
        rows = {name: data[name].to_numpy()[:, None] for name in data}
        densities = self.log_density(at, rows, np.sqrt(self.variance(at)) * line)
        sums = np.add.reduceat(densities, np.flatnonzero(np.diff(data.id, prepend=-1)))
        return special.logsumexp(sums + stats.norm.logpdf(line) + np.log(step), axis=1)

    def loglik(self, at, data):
        return self.by_subject(at, data).sum()

    def study(self, subjects=60, visits=5, seed=0, others=0.0):
        """`others` is the standard deviation of the effects of sites and of raters."""
        random = np.random.default_rng(seed)
        id_ = np.repeat(np.arange(subjects), visits)
        size = len(id_)
        data = pd.DataFrame({"id": id_, "x": random.normal(size=size), "w": random.uniform(-1, 1, size)})
        data = data.assign(n=random.integers(4, 12, size), site=id_ % 8, rater=random.integers(0, 7, size))
        effect = 0.7 * random.normal(size=subjects)[id_]
        effect += others * (random.normal(size=8)[data.site] + random.normal(size=7)[data.rater])
        true = np.r_[[0.5] if self.ordinal else [0.6, 0.5], 0.49, self.rest]
        y = self.at(true, {name: data[name].to_numpy() for name in data}, effect).ppf(random.random(size))
        if not self.limits:
            return data.assign(y=y)
        return data.assign(y=y.clip(*self.limits), side=1 * (y > self.limits[1]) - (y < self.limits[0]))

    def fit(self, data, terms="(1 | id)", **options):
        return sparselmm.fit(f"y ~ x + {terms}", data, progress=False, **self.options | options)


def estimates(fit, column="estimate", **options):
    tables = [fit.fixed_effects(**options), fit.covariance_parameters()]
    if fit.family == "ordinal":
        tables.append(fit.thresholds())
    stated = [part.name for part in fit.model.specification.parts]
    tables += [fit.fixed_effects(part="dispersion" if name == "dispersion" else "zero") for name in stated]
    return np.concatenate([table[column].values for table in tables])


def ordinal(link, latent):
    return Law({"family": "ordinal", "link": link}, (-1, 0, 0.8), lambda eta, _, *cuts: Categories(latent, cuts, eta))


LAWS = {
    "gamma": Law({"family": "gamma"}, (3,), lambda eta, _, k: stats.gamma(k, scale=np.exp(eta) / k)),
    "beta": Law({"family": "beta"}, (9,), lambda eta, _, precision: stats.beta(*beta(eta, precision))),
    "beta-binomial": Law(
        {"family": "beta_binomial", "trials": "n"},
        (5,),
        lambda eta, rows, precision: stats.betabinom(rows["n"], *beta(eta, precision)),
    ),
    "negative binomial 1": Law(
        {"family": "negative_binomial_1"}, (1.5,), lambda eta, _, alpha: nbinom(np.exp(eta), np.exp(eta) / alpha)
    ),
    "ordinal logit": ordinal("logit", stats.logistic),
    "ordinal probit": ordinal("probit", stats.norm),
    "ordinal cloglog": ordinal("cloglog", stats.gumbel_l),
    "censored": Law({"censored": "side"}, (0.8,), lambda eta, _, sigma: stats.norm(eta, sigma), (0, 1.8)),
    "censored, dispersion": Law(
        {"censored": "side", "dispersion": "~ w"},
        (-0.2, 0.4),
        lambda eta, rows, a, b: stats.norm(eta, np.exp(a + b * rows["w"])),
        (0, np.inf),
    ),
    "gamma, dispersion": Law(
        {"family": "gamma", "dispersion": "~ w"},
        (1, 0.5),
        lambda eta, rows, a, b: stats.gamma(k := np.exp(a + b * rows["w"]), scale=np.exp(eta) / k),
    ),
    "inflated Poisson": Law(
        {"family": "poisson", "zero_inflation": "~ w"},
        (-1, 0.8),
        lambda eta, rows, a, b: Zeros(stats.poisson(np.exp(eta)), a + b * rows["w"]),
    ),
    "inflated binomial": Law(
        {"family": "binomial", "trials": "n", "zero_inflation": "~ 1"},
        (-1,),
        lambda eta, rows, a: Zeros(stats.binom(rows["n"], special.expit(eta)), a),
    ),
    "inflated negative binomial, dispersion": Law(
        {"family": "negative_binomial", "zero_inflation": "~ 1", "dispersion": "~ w"},
        (-0.7, 0.8, 0.5),
        lambda eta, rows, a, c, d: Zeros(nbinom(np.exp(eta), np.exp(c + d * rows["w"])), a),
    ),
    "Poisson hurdle": Law(
        {"family": "poisson", "hurdle": "~ w"},
        (-0.5, 0.8),
        lambda eta, rows, a, b: Zeros(stats.poisson(np.exp(eta)), a + b * rows["w"], hurdle=True),
    ),
    "negative binomial 1 hurdle": Law(
        {"family": "negative_binomial_1", "hurdle": "~ 1"},
        (1.5, -1),
        lambda eta, _, alpha, a: Zeros(nbinom(np.exp(eta), np.exp(eta) / alpha), a, hurdle=True),
    ),
    "Student": Law({"family": "student_in_tests"}, (0.6, 4), lambda eta, _, scale, df: stats.t(df, eta, scale)),
    "lognormal": Law({"family": Lognormal()}, (0.6,), lambda eta, _, sigma: stats.lognorm(sigma, scale=np.exp(eta))),
}


@cache
def fitted_law(name):
    """A law, its study, and the default fit."""
    data = LAWS[name].study()
    return LAWS[name], data, LAWS[name].fit(data)
