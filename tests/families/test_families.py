"""Each density against scipy.stats, and each derivative against differences."""

import numpy as np
import pytest
import textbook
from numpy.testing import assert_allclose
from scipy import special, stats

from sparselmm.families.family import Binomial, NegativeBinomial, Poisson
from sparselmm.families.links import Cloglog, Log, Logit, Probit

FAMILIES = {
    "logit": Binomial(Logit()),
    "probit": Binomial(Probit()),
    "cloglog": Binomial(Cloglog()),
    "poisson": Poisson(Log()),
    "negative_binomial": NegativeBinomial(Log(), 2.5),
}
each_kind = pytest.mark.parametrize("kind", FAMILIES)


def whole(family, y, n, eta):
    y, n = np.array([y], float), np.array([n], float)
    return family.log_density(y, n, np.asarray(eta, float))[0] + family.normaliser(y, n)[0]


@each_kind
@pytest.mark.parametrize(("y", "n"), [(0, 1), (1, 1), (2, 7), (40, 90)])
def test_density(kind, y, n):
    eta = np.linspace(-5, 2, 15)
    assert_allclose(whole(FAMILIES[kind], y, n, eta), textbook.log_density(kind, y, n, eta, 2.5), rtol=1e-10)


@pytest.mark.parametrize(("kind", "law"), [("logit", stats.logistic), ("probit", stats.norm)])
def test_symmetric_tails(kind, law):
    eta = np.array([-1e6, -700, -40, 40, 700, 1e6])
    assert_allclose(whole(FAMILIES[kind], 1, 1, eta), law.logcdf(eta), rtol=1e-12, atol=1e-14)
    assert_allclose(whole(FAMILIES[kind], 0, 1, eta), law.logsf(eta), rtol=1e-12, atol=1e-14)


def test_cloglog_tails():
    eta = np.array([-1e6, -700, -40.0])
    assert_allclose(whole(FAMILIES["cloglog"], 1, 1, eta), eta)
    assert_allclose(whole(FAMILIES["cloglog"], 0, 1, [5, 100]), stats.gumbel_l.logsf([5, 100]))


@each_kind
@pytest.mark.parametrize(("y", "n"), [(0, 1), (1, 1), (3, 7)])
def test_slopes(kind, y, n):
    family, eta = FAMILIES[kind], np.array([-200, -35, -8, -1, 0, 0.4, 3, 8, 35, 200])
    y, n = np.full(len(eta), float(y)), np.full(len(eta), float(n))

    def chain(eta):
        return np.array([family.log_density(y, n, eta)[0], *family.derivatives(y, n, eta)])

    assert_allclose(chain(eta)[1:], (chain(eta + 1e-4) - chain(eta - 1e-4))[:3] / 2e-4, rtol=1e-6, atol=1e-6)
    assert_allclose(family.log_density(y, n, eta)[1], chain(eta)[1], rtol=1e-12, atol=1e-14)
    assert np.all(chain(eta)[2] <= 0)


@each_kind
def test_mean_variance_and_draws(kind):
    family, eta, n = FAMILIES[kind], np.linspace(-30, 3, 12), 4.0 if kind in textbook.KINDS[:3] else 1.0
    link, inverse = family.link, textbook.INVERSE_LINKS[kind]
    assert_allclose(link.mean(eta), inverse(eta))
    assert_allclose(link.mean_derivative(eta), (inverse(eta + 1e-5) - inverse(eta - 1e-5)) / 2e-5, rtol=1e-3)
    draws = family.draw(np.random.default_rng(0), np.full(40_000, n), np.full(40_000, 0.7)) / n
    assert_allclose([draws.mean(), draws.var()], [0.7, family.variance(n, 0.7)], rtol=0.04)


@pytest.mark.parametrize("frailty", [1e-7, 0.01, 0.4, 30])
@pytest.mark.parametrize("count", [0, 1, 12, 300])
def test_slopes_along_the_frailty(frailty, count):
    y, eta = np.full(3, float(count)), np.array([-3, 1, 5.0])

    def chain(frailty):
        family = FAMILIES["negative_binomial"].at([frailty])
        return np.array(
            [family.log_density(y, y, eta)[0] + family.normaliser(y[:1], y)[0], *family.derivatives(y, y, eta)]
        )

    family, step = FAMILIES["negative_binomial"].at([frailty]), 1e-8 + 1e-5 * frailty
    slopes = np.array(family.parameter_derivatives(y, y, eta)[0])
    slopes[0] += family.normaliser(y[:1], y)[1]
    assert_allclose(slopes, (chain(frailty + step) - chain(frailty - step))[:3] / (2 * step), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", [1e14, np.inf])
def test_poisson_is_the_limit(shape):
    eta = np.array([-2, 1, 3.0])
    assert_allclose(whole(NegativeBinomial(Log(), shape), 6, 1, eta), stats.poisson.logpmf(6, np.exp(eta)))


def test_huge_counts_tend_to_the_normal_and_the_gamma():
    y, eta = 1e14, np.log(1e14) + np.array([0, 1e-7])
    assert_allclose(whole(FAMILIES["poisson"], y, 1, eta), stats.norm.logpdf([0, 1]) - np.log(1e7), atol=1e-6)
    eta = np.log(y) + np.array([-2, 0, 1])
    gamma = 2.5 * np.log(2.5 * y / np.exp(eta)) - 2.5 * y / np.exp(eta) - special.gammaln(2.5) - np.log(y)
    assert_allclose(whole(FAMILIES["negative_binomial"], y, 1, eta), gamma, atol=1e-10)
