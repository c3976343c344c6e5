"""Likelihoods with two peaks, of which a climb from least squares finds the lower."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from oracle import gaps, same
from scipy import optimize, stats

import sparselmm


def confounded(subjects=60, spread=0.2, visits=4, seed=0):
    """Between subjects the slope of x is 2.5, and within them 0. `spread` is that of x within subjects."""
    random, id = np.random.default_rng(seed), np.repeat(np.arange(subjects), visits)
    level = random.normal(size=subjects)[id]
    errors = spread * (0.4 * random.normal(size=subjects)[id] + 3.5 * spread * random.normal(size=len(id)))
    x = level + spread * random.normal(size=len(id))
    return pd.DataFrame({"id": id, "v": np.arange(len(id)) % visits, "x": x, "y": 2.5 * level + errors})


def peaks(data, columns):
    """The heights of a random intercept's peaks by ML, from the least variance up, each with its coefficients."""
    values = np.column_stack([*columns, data.y])
    sizes, sums = np.bincount(data.id), np.array([np.bincount(data.id, column) for column in values.T]).T
    within = values - (sums / sizes[:, None])[data.id]

    def at(log_ratio):
        shrink = 1 + np.exp(log_ratio) * sizes
        root = np.linalg.qr(np.vstack([within, sums / np.sqrt(sizes * shrink)[:, None]]), "r")
        deviance = len(data) * (1 + np.log(2 * np.pi * root[-1, -1] ** 2 / len(data))) + np.log(shrink).sum()
        return -deviance / 2, np.linalg.solve(root[:-1, :-1], root[:-1, -1])

    grid = np.arange(-25.0, 26)
    heights = np.array([-np.inf, *(at(one)[0] for one in grid), -np.inf])
    tops = grid[(heights[1:-1] > heights[:-2]) & (heights[1:-1] > heights[2:])]
    return [at(optimize.minimize_scalar(lambda one: -at(one)[0], bounds=(top - 1, top + 1)).x) for top in tops]


def higher_peak(data, columns=None):
    lower, higher = peaks(data, [np.ones(len(data)), data.x] if columns is None else columns)
    assert higher[0] > lower[0] + 1
    return higher


def dense_peaks(data, X, covariance, *starts):
    """The heights by ML above each start, for V as a function of standard deviations."""

    def deviance(logs):
        V = covariance(*np.exp(2 * logs))
        root = np.linalg.qr(np.linalg.solve(np.linalg.cholesky(V), np.column_stack([X, data.y])), "r")
        return np.linalg.slogdet(2 * np.pi * V)[1] + root[-1, -1] ** 2

    bounds = [(-9, 5)] * len(starts[0])
    return [-optimize.minimize(deviance, np.log(start), bounds=bounds).fun / 2 for start in starts]


@pytest.mark.parametrize(
    ("terms", "residual"),
    [("+ (1 | id)", None), ("", "compound_symmetry(1 | id)"), ("+ (1 | id)", "ar1(v | id, rho=0)")],
)
@pytest.mark.parametrize("spread", [0.2, 0.01])
def test_a_slope_between_subjects_and_another_within(terms, residual, spread):
    data = confounded(spread=spread)
    loglik, coefficients = higher_peak(data)
    fit = sparselmm.fit(f"y ~ x {terms}", data, residual=residual, method="ml")
    assert_allclose(fit.loglik, loglik, rtol=0, atol=1e-5)
    assert_allclose(fit.coef, coefficients, atol=1e-4)
    assert not fit.singular  # the variance is large, and has not run away
    assert_allclose(fit.fixed_effects().df.sel(term="x"), 180, rtol=0.2)


@pytest.mark.parametrize(
    ("terms", "residual"),
    [("+ (1 + v | id)", None), ("", "unstructured(v | id)"), ("", "toeplitz(v | id)"), ("", "arma(v | id)")],
)
def test_a_model_that_holds_the_random_intercept_is_no_lower(terms, residual):
    data = confounded()
    assert sparselmm.fit(f"y ~ x {terms}", data, residual=residual, method="ml").loglik > higher_peak(data)[0] - 1e-3


def test_a_missing_intercept():
    data = confounded(subjects=30, spread=1).assign(x=lambda rows: rows.v + 20.0, y=lambda rows: rows.y / 4 + 60)
    assert_allclose(sparselmm.fit("y ~ 0 + x + (1 | id)", data, method="ml").loglik, higher_peak(data, [data.x])[0])


def test_from_a_start_at_the_lower_peak():
    data = confounded()
    start = sparselmm.fit("y ~ x + (1 | id)", data.assign(y=data.y - 2.5 * data.groupby("id").x.transform("mean")))
    assert_allclose(sparselmm.fit("y ~ x + (1 | id)", data, method="ml", start=start).loglik, higher_peak(data)[0])


@pytest.mark.parametrize("lazy", [False, True])
def test_on_more_rows_than_a_sample_or_a_chunk(lazy):
    data = confounded(subjects=9000)
    with dask.config.set(scheduler="sync"):
        fit = sparselmm.fit("y ~ x + (1 | id)", dd.from_pandas(data, npartitions=3) if lazy else data, method="ml")
    assert_allclose(fit.loglik, higher_peak(data)[0])


def test_each_of_many_responses():
    data = confounded()
    responses = np.array([np.random.default_rng(1).normal(size=len(data)), data.y])
    dataset = xr.Dataset({"y": (("response", "row"), responses), "x": ("row", data.x), "id": ("row", data.id)})
    found = sparselmm.fit_many("y ~ x + (1 | id)", dataset, "response", method="ml")
    assert_allclose(found.loglik[1], higher_peak(data)[0])


def test_small_levels_that_vary_more_than_large_ones():
    random, id = np.random.default_rng(0), np.repeat(np.arange(40), np.where(np.arange(40) < 12, 60, 1))
    data = pd.DataFrame({"id": id, "y": (id >= 12) * 3 * random.normal(size=40)[id] + random.normal(size=len(id))})
    assert_allclose(sparselmm.fit("y ~ 1 + (1 | id)", data, method="ml").loglik, higher_peak(data, [data.y**0])[0])


def test_a_covariate_that_varies_between_subjects_and_between_raters():
    random, (id, rater) = np.random.default_rng(0), np.divmod(np.arange(144), 12)
    level = random.normal(size=12)[id] + random.normal(size=12)[rater]
    data = pd.DataFrame({"id": id, "rater": rater, "x": level + 0.1 * random.normal(size=144)})
    data["y"] = 3 * level + 0.1 * random.normal(size=144)
    X = np.column_stack([np.ones(144), data.x])
    lower, higher = dense_peaks(
        data, X, lambda a, b, c: a * same(id) + b * same(rater) + c * np.eye(144), [0.02, 0.02, 0.3], [3, 3, 0.1]
    )
    assert higher > lower + 10
    assert_allclose(sparselmm.fit("y ~ x + (1 | id) + (1 | rater)", data, method="ml").loglik, higher, atol=1e-4)


def test_visits_that_disagree_about_a_common_mean():
    random, v = np.random.default_rng(0), np.repeat([0, 1, 2], [40, 30, 30])
    data = pd.DataFrame({"v": v, "y": np.array([0, 3, 6])[v] + np.array([1, 1, 0.02])[v] * random.normal(size=100)})
    lower, higher = dense_peaks(data, np.ones(100), lambda *each: np.diag(np.array(each)[v]), [3, 1, 3], [6, 3, 0.02])
    assert higher > lower + 10
    assert_allclose(sparselmm.fit("y ~ 1", data, residual="diagonal(v)", method="ml").loglik, higher, atol=1e-4)


@pytest.mark.parametrize("options", [{"residual": "independent(by=arm)"}, {"dispersion": "~ arm"}])
@pytest.mark.parametrize("labels", ["AB", "BA"])
def test_arms_that_disagree_about_a_common_slope(options, labels):
    random, exact = np.random.default_rng(0), np.arange(100) < 40
    data = pd.DataFrame({"x": random.normal(size=100), "arm": np.where(exact, *labels)})
    data["y"] = np.where(exact, 3 * data.x + 0.02 * random.normal(size=100), 0.3 * random.normal(size=100))
    X = np.column_stack([np.ones(100), data.x])
    lower, higher = dense_peaks(data, X, lambda *each: np.diag(np.where(exact, *each)), [3, 0.3], [0.02, 3])
    assert higher > lower + 10
    assert_allclose(sparselmm.fit("y ~ x", data, method="ml", **options).loglik, higher, atol=1e-4)


def test_large_counts():
    """The slope within subjects is 0, but the higher peak is by that between them, with hardly any variance."""
    data = confounded(subjects=20, spread=0.05, visits=6)
    level = data.groupby("id").x.transform("mean")
    data = data.assign(y=np.random.default_rng(0).poisson(np.exp(5.9 + level)))

    def without_effects(beta):
        return -stats.poisson.logpmf(data.y, np.exp(beta[0] + beta[1] * data.x)).sum()

    fit = sparselmm.fit("y ~ x + (1 | id)", data, family="poisson", nodes=1)
    assert fit.loglik > -optimize.minimize(without_effects, [5.9, 1], method="Nelder-Mead").fun - 1e-3


def test_a_slope_within_subjects_far_larger_than_that_between():
    random, id = np.random.default_rng(2), np.repeat(np.arange(100), 10)
    level, change = random.normal(size=100)[id], random.normal(size=1000)
    data = pd.DataFrame({"id": id, "x": level + 1e-4 * change, "y": 3 * level + 5 * change + random.normal(size=1000)})
    assert_allclose(sparselmm.fit("y ~ x + (1 | id)", data, method="ml").loglik, higher_peak(data)[0])


@pytest.mark.parametrize("coordinates", [["t"], ["t", "u"]])
def test_one_slope_for_the_slow_part_of_a_covariate_and_another_for_the_fast(coordinates):
    random = np.random.default_rng(1)
    data = pd.DataFrame({"g": np.arange(120) // 60, "t": np.arange(120) % 60, "u": random.uniform(0, 3, 120)})
    slow, fast = np.sin(data.t / 8 + 2 * data.g), 0.1 * random.normal(size=120)
    data = data.assign(x=slow + fast, y=10 * slow - 10 * fast + random.normal(size=120))
    squares = sum(gaps(data[name]) ** 2 for name in coordinates)

    def covariance(variance, nugget, squared_range):
        return variance * np.exp(-squares / squared_range) * same(data.g) + nugget * np.eye(120)

    X = np.column_stack([np.ones(120), data.x])
    lower, higher = dense_peaks(data, X, covariance, [0.1, 2, 5], [20, 1, 20])
    fit = sparselmm.fit("y ~ x", data, residual=f"gaussian({', '.join(coordinates)} | g, nugget=True)", method="ml")
    assert fit.loglik > higher - 1e-3 > lower + 1


@pytest.mark.parametrize(("period", "amplitude", "seed"), [(24, 10, 0), (3, 10, 2)])
def test_a_cycle_under_arma(period, amplitude, seed):
    """A sine with a random phase, plus noise, is a limit of ARMA(2, 2). So its likelihood is a floor."""
    random, rows = np.random.default_rng(seed), np.arange(240)
    data = pd.DataFrame({"g": rows // 24, "t": rows % 24})
    cycle = np.sin(2 * np.pi * data.t / period + random.uniform(0, 7, 10)[data.g])
    data = data.assign(x=cycle + 0.1 * random.normal(size=240), y=amplitude * cycle + random.normal(size=240))

    def covariance(variance, nugget):
        return variance * np.cos(2 * np.pi * gaps(data.t) / period) * same(data.g) + nugget * np.eye(240)

    (floor,) = dense_peaks(data, np.column_stack([np.ones(240), data.x]), covariance, [amplitude, 1])
    assert sparselmm.fit("y ~ x", data, residual="arma(t | g, p=2, q=2)", method="ml").loglik > floor - 0.01


@pytest.mark.parametrize("length", [1e2, 1e4, 1e6])
def test_a_range_held_far_beyond_the_data(length):
    """At a smoothness of ½ the Matérn is the exponential, so that one's likelihood is a floor."""
    data = pd.DataFrame({"t": np.arange(80.0), "y": np.random.default_rng(0).normal(size=80).cumsum()})
    data["y"] -= data.y.mean()
    correlation = np.exp(-gaps(data.t) / length)
    variance = data.y @ np.linalg.solve(correlation, data.y) / 80
    floor = stats.multivariate_normal(cov=variance * correlation).logpdf(data.y)
    assert sparselmm.fit("y ~ 1", data, residual=f"matern(t, range={length})", method="ml").loglik > floor


def test_a_profile_interval_spans_both_peaks():
    data = confounded(subjects=12, spread=0.3, visits=2)
    X, together = np.column_stack([np.ones(24), data.x]), same(data.id)

    def profile(variance):
        (height,) = dense_peaks(data, X, lambda noise: variance * together + noise * np.eye(24), [0.5])
        return height

    fit = sparselmm.fit("y ~ x + (1 | id)", data, method="ml")
    cut = fit.loglik - stats.chi2.ppf(0.6, 1) / 2
    grid = np.geomspace(1e-2, 30, 50)
    inside = np.array([profile(variance) > cut for variance in grid])
    assert np.count_nonzero(np.diff(inside)) == 4  # the values above the cut lie in two pieces
    limits = fit.covariance_parameters(interval="profile", confidence=0.6).isel(parameter=0)
    assert limits.lower < grid[inside].min()
    assert limits.upper > grid[inside].max()
    assert_allclose(profile(limits.upper.item()), cut, atol=5e-3)
