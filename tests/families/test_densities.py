"""The built-in densities against scipy.stats, far into their tails and up to their limits."""

import numpy as np
import pytest
import textbook
from numpy.testing import assert_allclose
from scipy import special, stats

import sparselmm
from sparselmm import families
from sparselmm.families import BetaBinomial, Binomial, NegativeBinomial, NegativeBinomial1, Ordinal, Poisson
from sparselmm.families.special import rising_sums
from sparselmm.families.zeros import Hurdle

FAMILIES = {
    "logit": Binomial("logit"),
    "probit": Binomial("probit"),
    "cloglog": Binomial("cloglog"),
    "poisson": Poisson(),
    "negative_binomial": NegativeBinomial(shape=2.5),
}
BUILT_IN = ["Binomial", "BetaBinomial", "Ordinal", "Poisson", "NegativeBinomial", "NegativeBinomial1"]
BUILT_IN += ["Gamma", "Beta", "CensoredGaussian"]
each_kind = pytest.mark.parametrize("kind", FAMILIES)


def whole(family, y, n, eta):
    eta = np.asarray(eta, float)
    return family.replace(trials=float(n)).log_density(np.full(len(eta), float(y)), eta)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_family_passes_the_users_check(name):
    assert sparselmm.check_family(getattr(families, name)) is None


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


@pytest.mark.parametrize(("link", "law"), [("logit", stats.logistic), ("probit", stats.norm)])
@pytest.mark.parametrize("far", [30.0, 299.0, 500.0])
def test_a_middle_category_in_both_tails(link, law, far):
    family = Ordinal(link).replace(categories=tuple("abc"), gaps=(1.5,))
    expected = law.logsf(far) + np.log1p(-np.exp(law.logsf(far + 1.5) - law.logsf(far)))
    assert_allclose(whole(family, 2, 1, [-far, far + 1.5]), expected, rtol=1e-12)


@each_kind
@pytest.mark.parametrize(("y", "n"), [(0, 1), (1, 1), (3, 7)])
def test_derivatives_far_out(kind, y, n):
    family, eta = FAMILIES[kind].replace(trials=float(n)), np.array([-200, -35, -8, -1, 0, 0.4, 3, 8, 35, 200])
    y = np.full(len(eta), float(y))

    def chain(eta):
        return np.array([family.log_density(y, eta), *family.derivatives(y, eta)])

    assert_allclose(chain(eta)[1:], (chain(eta + 1e-4) - chain(eta - 1e-4))[:3] / 2e-4, rtol=1e-6, atol=1e-6)
    assert_allclose(family.kernel(y, eta).first, chain(eta)[1], rtol=1e-12, atol=1e-14)
    assert np.all(chain(eta)[2] <= 0)


@pytest.mark.parametrize("excess", [1e-7, 0.01, 0.4, 30])
@pytest.mark.parametrize("count", [0, 1, 12, 300])
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("shape", lambda excess: NegativeBinomial(shape=1 / excess)),
        ("alpha", lambda excess: NegativeBinomial1(alpha=excess)),
        ("precision", lambda excess: BetaBinomial(precision=1 / excess).replace(trials=320.0)),
    ],
)
def test_derivatives_along_the_excess_variance(name, make, excess, count):
    y, eta = np.full(3, float(count)), np.array([-3, 1, 5.0])

    def chain(excess):
        return np.array([make(excess).log_density(y, eta), *make(excess).derivatives(y, eta)])

    family, step = make(excess), 1e-8 + 1e-5 * excess
    derivatives = np.array(family.parameter_derivatives(y, eta)[name])
    derivatives[0] += family.normaliser(y)[1].get(name, 0)
    assert_allclose(derivatives, (chain(excess + step) - chain(excess - step))[:3] / (2 * step), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("count", [0, 1, 2, 9, 4000])
@pytest.mark.parametrize("product", [0, 1e-9, 0.0199, 0.0201, 1, 1e9])
def test_rising_sums_on_both_sides_of_their_series(count, product):
    z, i = product / max(count, 1), np.arange(count)
    expected = [np.log1p(i * z).sum(), *((i / (1 + i * z) ** k).sum() for k in (1, 2, 3))]
    assert_allclose(np.ravel(rising_sums(np.array([float(count)]), np.array([z]), 3)), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("excess", [1e-14, 0.0])
def test_the_limits_are_poisson_and_binomial(excess):
    eta, inverse = np.array([-2, 1, 3.0]), 1 / excess if excess else np.inf
    poisson, binomial = stats.poisson.logpmf(6, np.exp(eta)), stats.binom.logpmf(6, 9, special.expit(eta))
    assert_allclose(whole(NegativeBinomial().replace(shape=inverse), 6, 1, eta), poisson)
    assert_allclose(whole(NegativeBinomial1(alpha=excess), 6, 1, eta), poisson)
    assert_allclose(whole(BetaBinomial().replace(precision=inverse), 6, 9, eta), binomial)


@pytest.mark.parametrize("mean", [1e-30, 0.99e-5, 1.01e-5])
def test_a_beta_binomial_zero_on_both_sides_of_its_series(mean):
    expected = np.log1p(-mean / (1 + np.arange(20) / 3)).sum()
    assert_allclose(whole(BetaBinomial(precision=3), 0, 20, [special.logit(mean)]), expected, rtol=1e-8)


def test_huge_counts_tend_to_the_normal_and_the_gamma():
    y, eta = 1e14, np.log(1e14) + np.array([0, 1e-7])
    assert_allclose(whole(FAMILIES["poisson"], y, 1, eta), stats.norm.logpdf([0, 1]) - np.log(1e7), atol=1e-6)
    eta = np.log(y) + np.array([-2, 0, 1])
    gamma = 2.5 * np.log(2.5 * y / np.exp(eta)) - 2.5 * y / np.exp(eta) - special.gammaln(2.5) - np.log(y)
    assert_allclose(whole(FAMILIES["negative_binomial"], y, 1, eta), gamma, atol=1e-10)


@pytest.mark.parametrize(
    "count",
    [
        Poisson(),
        NegativeBinomial(shape=0.7),
        NegativeBinomial1(alpha=0.0),
        BetaBinomial(precision=1e9).replace(trials=6.0),
    ],
)
def test_beyond_a_hurdle_a_tiny_mean_gives_ones(count):
    hurdle, eta = Hurdle(count, np.zeros(3)), np.array([-20.0, -40, -100])
    assert_allclose(hurdle.log_density(np.ones(3), eta), np.log(0.5), atol=1e-7)
    assert_allclose(hurdle.mean(eta) * count.trials, 0.5, atol=1e-7)
    assert set(hurdle.take(np.arange(300) % 3).draw(np.random.default_rng(0), np.tile(eta, 100))) == {0, 1}
