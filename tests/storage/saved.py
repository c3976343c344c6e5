"""A small trial, and the comparison of a loaded fit with the one that was saved."""

import numpy as np
import pandas as pd
import xarray as xr

import sparselmm

OVERRIDES = [
    {},
    {"df": "satterthwaite", "information": "expected"},
    {"df": "kenward_roger", "covariance": "model"},
    {"df": "kenward_roger", "covariance": "model", "information": "expected"},
    {"df": "between_within"},
    {"df": "residual", "covariance": "empirical"},
    {"df": "satterthwaite", "covariance": "empirical"},
    {"df": "satterthwaite", "covariance": "bias_reduced"},
    {"df": "satterthwaite", "covariance": "jackknife"},
]


def trial(subjects=24, seed=0):
    random = np.random.default_rng(seed)
    who, visit = np.divmod(np.arange(4 * subjects), 4)
    n, effects = len(who), random.normal(size=(2, subjects))[:, who]
    years, arm = visit + random.uniform(0, 0.7, n), np.array(["placebo", "low", "high"])[who % 3]
    signal = 0.3 * years * (who % 3) + effects[0] + 0.4 * effects[1] * years
    columns = {
        "id": [f"patient{7000 + number}" for number in who],
        "site": who // 4,
        "arm": arm,
        "visit": np.array(["V1", "V2", "V3", "V10"])[visit],
        "week": 2 * visit,
        "years": years,
        "date": pd.Timestamp("2020-03-01", tz="Europe/Oslo") + pd.to_timedelta(np.rint(200 * years), unit="D"),
        "age": random.uniform(30, 80, subjects)[who],
        "w": random.uniform(0.5, 2, n),
        "n": 5,
        "y": signal + np.convolve(random.normal(size=n + 2), [0.8, 0.6, 0.3], "valid"),
        "count": random.poisson(np.exp(0.5 + 0.3 * signal) * random.gamma(2, 0.5, n)),
        "successes": random.binomial(5, 1 / (1 + np.exp(1 - signal))),
    }
    return pd.DataFrame(columns).drop(index=range(3, n, 11))


def reloaded(fit, directory, suffix=".nc", **arguments):
    fit.save(path := directory / f"fit{suffix}")
    return sparselmm.load(path, **arguments)


def assert_alike(found, expected, result, rtol=1e-7):
    """The same result, or a refusal from both."""
    try:
        wanted = result(expected)
    except sparselmm.InputError:
        with np.testing.assert_raises(sparselmm.InputError):
            result(found)
    else:
        xr.testing.assert_allclose(got := result(found), wanted, rtol=rtol, atol=1e-10)
        assert got.attrs == wanted.attrs


def assert_same_tables(found, expected, overrides=OVERRIDES):
    assert str(found) == str(expected)
    for name in ("loglik", "aic", "bic", "n_obs", "singular", "converged", "family", "method", "nodes", "attempts"):
        assert getattr(found, name) == getattr(expected, name)
    for name in ("covariance_parameters", "icc", "r_squared", "ratios", "random_covariance", "anova", "marginal_means"):
        assert_alike(found, expected, lambda fit, name=name: getattr(fit, name)())
    assert_alike(found, expected, lambda fit: fit.coef_covariance)
    contrasts = np.random.default_rng(0).normal(size=(2, expected.coef.size))
    for options in overrides:
        assert_alike(found, expected, lambda fit, options=options: fit.contrast(contrasts, **options))
