"""Simulated responses against the dense covariance and each family's known moments."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from models import MODELS
from numpy.testing import assert_allclose
from scipy import linalg, special

import sparselmm
from sparselmm import InputError

PATHS = [
    "independent, slope",
    "diagonal, slash",
    "power, crossed",
    "negative, double bar",
    "by, intercept",
    "dense, partly crossed",
    "unstructured, rater",
    "sum over crossed groups, none",
    "product, site",
    "power, dispersion",
    "second order, rater",
    "offset",
]


def assert_law(draws, mean, covariance):
    """Whitened by the dense V, the draws are independent standard normals."""
    white = linalg.solve_triangular(np.linalg.cholesky(covariance), (np.asarray(draws) - mean).T, lower=True)
    rows, count = white.shape
    assert np.abs(white.mean(axis=1)).max() < 4.5 / np.sqrt(count)
    assert abs(white.var() - 1) < 4.5 * np.sqrt(2 / white.size)
    # The edges of Marchenko and Pastur's law, which a wrong variance along any direction would cross.
    singular = linalg.svdvals(white) / np.sqrt(count)
    assert np.abs(singular - 1).max() < np.sqrt(rows / count) + 3 / np.sqrt(count)


@pytest.mark.parametrize("name", PATHS)
def test_draws_from_a_fit_have_its_mean_and_covariance(name):
    model = MODELS[name]
    fit = model.fit()
    V = model.covariance(fit.covariance_parameters().estimate.values)
    assert_law(fit.simulate(3000, seed=0), model.X @ fit.coef.values + np.asarray(model.offset), V)


def test_draws_lie_as_the_fitted_values_do_and_follow_the_seed(trial):
    for data in (trial, trial.to_dataframe().reset_index().sample(frac=1, random_state=0)):
        fit = sparselmm.fit("log(y) ~ arm * week", data, residual="ar1(week | id)")
        draws = fit.simulate(5, seed=3)
        assert draws.name == "log(y)"
        assert draws.dims == ("draw", *fit.fitted().dims)
        xr.testing.assert_equal(draws.isel(draw=0, drop=True).isnull(), fit.fitted().isnull())
        xr.testing.assert_allclose(draws[:2], fit.simulate(2, seed=3))
        assert not draws.equals(fit.simulate(5, seed=4))


@pytest.mark.parametrize("family", ["poisson", "negative_binomial", "binomial"])
def test_stated_and_fitted_families_have_their_moments(family):
    rows = pd.DataFrame({"id": np.arange(600) // 4, "exposure": 2.0, "size": 7})
    formula = "y ~ 1 + offset(log(exposure)) + (1 | id)"
    model = {"family": family} | ({"link": "probit", "trials": "size"} if family == "binomial" else {})

    def check(draws, intercept, variance, shape):
        eta = intercept + np.log(2)
        if family == "binomial":
            assert_allclose(draws.mean(), 7 * special.ndtr(eta / np.sqrt(1 + variance)), rtol=0.01)
            return
        mean, pairs = np.exp(eta + variance / 2), np.exp(2 * eta + 2 * variance)
        assert_allclose(draws.mean(), mean, rtol=0.02)
        assert_allclose((draws[:, ::4].values * draws[:, 1::4].values).mean(), pairs, rtol=0.05)
        assert_allclose((draws * (draws - 1)).mean(), pairs * (1 + 1 / shape), rtol=0.05)

    shape = {"shape": 3} if family == "negative_binomial" else {}
    draws = sparselmm.simulate(formula, rows, 300, coefficients=[0.1], random={"id": 0.3}, seed=0, **model, **shape)
    check(draws, 0.1, 0.3, shape.get("shape", np.inf))
    fit = sparselmm.fit(formula, rows.assign(y=draws[0]), **model)
    variance, *fitted_shape = fit.covariance_parameters().estimate.values
    check(fit.simulate(300, seed=1), fit.coef.item(), variance, [*fitted_shape, np.inf][0])


PLAN = xr.Dataset({"arm": ("id", ["A", "B", "A", "B"])}, {"id": [1, 2, 3, 4], "week": [0, 1, 3]})
STATED = {
    "coefficients": {"week": 0.5, "Intercept": 10, "arm[T.B]": -2},
    "random": {"id": [[4, -0.5], [-0.5, 1]]},
    "residual": "ar1(week | id, variance=2, rho=0.6)",
}
FORMULA = "y ~ arm + week + (1 + week | id)"


@pytest.mark.parametrize("kind", ["grid", "pandas", "polars", "mapping"])
def test_stated_parameters_give_the_dense_law(kind):
    table, week = PLAN.to_dataframe().reset_index(), PLAN.week.values
    design = {"grid": PLAN, "pandas": table, "polars": pl.from_pandas(table), "mapping": table.to_dict("list")}[kind]
    draws = sparselmm.simulate(FORMULA, design, 20_000, **STATED, seed=0)
    assert draws.name == "y"
    assert draws.dims == (("draw", "id", "week") if kind == "grid" else ("draw", "obs"))
    Z = np.column_stack([np.ones(3), week])
    block = Z @ STATED["random"]["id"] @ Z.T + 2 * 0.6 ** np.abs(week[:, None] - week)
    mean = 10 + 0.5 * table.week.values - 2 * (table.arm == "B").values
    assert_law(draws.values.reshape(-1, 12), mean, np.kron(np.eye(4), block))
    assert list(table) == ["id", "week", "arm"]


def test_a_term_states_its_own_structure_and_aliased_columns_count():
    design = PLAN.assign(twice=2 * PLAN.week, w=PLAN.week + 1)
    formula = "y ~ week + twice + compound_symmetry(0 + factor(week) | id, variance=3, rho=0.5)"
    stated = {"coefficients": [1, 2, 3], "residual": "independent(variance=2)", "weights": "w"}
    draws = sparselmm.simulate(formula, design, 20_000, **stated, seed=0)
    block = 1.5 + 1.5 * np.eye(3) + np.diag([2, 1, 0.5])
    assert_law(draws.values.reshape(-1, 12), np.tile([1, 9, 25], 4), np.kron(np.eye(4), block))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"coefficients": {"Intercept": 1, "week": 0}}, r"lacks 'arm\[T.B\]'"),
        ({"coefficients": {"time": 1}}, "has 'time'"),
        ({"coefficients": [1, 2]}, "each of the 3 terms"),
        ({"coefficients": [1, 2, np.nan]}, "finite number"),
        ({"random": None}, "'id: matrix'"),
        ({"random": {"id": 4}}, "over 'Intercept', 'week'"),
        ({"random": {"id": [[1, 2], [2, 1]]}}, "positive semidefinite"),
        ({"random": {"site": 1}}, "not 'site'"),
        ({"residual": "ar1(week | id, variance=2)"}, "'residual: rho'"),
        ({"residual": None}, "'residual: variance'"),
        ({"residual": "independent(variance=0)"}, "singular|no variance"),
        ({"residual": None, "family": "negative_binomial"}, "shape="),
        ({"shape": 2}, "only with"),
        ({"n": 0}, "number of draws"),
        ({"seed": "a"}, "seed must"),
    ],
)
def test_a_missing_or_faulty_value_is_named(change, message):
    with pytest.raises(InputError, match=message):
        sparselmm.simulate(FORMULA, PLAN, **STATED | change)


def test_a_held_variance_for_each_visit():
    plan = {"id": np.arange(8000) // 2, "visit": np.arange(8000) % 2}
    residual = "ar1(visit | id, heterogeneous=True, variance=[1, 9], rho=0.5)"
    draws = sparselmm.simulate("y ~ 1", plan, coefficients=[0], residual=residual, seed=0).values.reshape(-1, 2)
    assert_allclose(np.cov(draws.T), [[1, 1.5], [1.5, 9]], rtol=0.1)


def test_a_draw_out_of_no_trials_is_zero():
    draws = sparselmm.simulate("y ~ 1", {"n": [0, 5, 7]}, coefficients=[40], family="binomial", trials="n")
    assert draws.values.tolist() == [[0, 5, 7]]


def test_a_dataset_with_no_dimensions_is_refused():
    with pytest.raises(sparselmm.InputError, match="no dimensions"):
        sparselmm.simulate("y ~ 1", xr.Dataset(), coefficients=[0], residual="independent(variance=1)")
