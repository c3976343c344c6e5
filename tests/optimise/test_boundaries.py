"""Estimates at the edge of their range, and parameters that the data do not determine."""

import numpy as np
import pandas as pd
import pytest
from models import MODELS, Stable, assert_effects, assert_maximum, assert_same_fit, model, statements
from numpy.testing import assert_allclose
from oracle import Covariance, Matrix, Oracle, Random, diagonal, known, power, same, scalar, scales, unstructured

import sparselmm
from sparselmm import IdentifiabilityError, InputError

COHORT = MODELS["power, slope"].data


def panel(y):
    id, v = np.indices(y.shape).reshape(2, -1)
    return pd.DataFrame({"y": y.ravel(), "id": id, "v": v, "t": 0.7 * v})


def exactly(V, subjects=30):
    """A complete panel whose sample mean is zero and whose sample covariance is exactly V."""
    noise = np.random.default_rng(0).normal(size=(subjects, len(V)))
    return panel(np.linalg.qr(noise - noise.mean(axis=0))[0] @ np.linalg.cholesky(V).T * np.sqrt(subjects - 1))


def mean_only(data, R, theta, random=None):
    return Oracle(data.y, np.ones((len(data), 1)), Covariance(random or {}, R), theta)


def assert_finite_errors(fit):
    assert fit.converged
    assert np.isfinite(fit.fixed_effects().to_dataarray()).all()
    table = fit.covariance_parameters()
    assert np.isfinite(table.std_error).all()
    assert ((table.lower <= table.estimate) & (table.estimate <= table.upper)).all()


REPELLING, LAGS = np.eye(4) - 0.2, abs(np.arange(4)[:, None] - np.arange(4))


@pytest.mark.parametrize("terms", ["(1 | id)", "(1 + v | id)", "(1 + v || id)"])
def test_no_variance_between_subjects_gives_least_squares(terms, solver):
    data = exactly(np.eye(4) - 0.15 - 0.1 * np.outer(*[np.arange(4) - 1.5] * 2))
    fit = sparselmm.fit(f"y ~ 1 + {terms}", data, solver=solver)
    assert fit.singular
    assert_finite_errors(fit)
    assert not fit.random_covariance().any()
    assert not fit.random_effects().drop_vars(["lower", "upper"]).to_dataarray().any()
    assert_allclose(fit.loglik, mean_only(data, known(data.y.var() * np.eye(len(data))), []).loglik)
    assert_allclose(fit.fixed_effects().std_error, data.y.sem())
    assert_allclose(fit.fixed_effects().df, len(data) - 1, rtol=1e-4)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "residual", [None, "ar1(v | id, rho=0.2)", "stable(v | id, shape=1, reach=0.6213349345596119)"]
)
def test_random_effects_with_a_correlation_of_one(sign, residual, solver):
    line, other = 1 + sign * 0.5 * np.arange(4), np.arange(4) - 1.5
    data = exactly(0.2**LAGS + 2 * np.outer(line, line) - 0.08 * np.outer(other, other) - 0.2)
    fit = sparselmm.fit("y ~ 1 + (1 + v | id)", data, residual=residual, solver=solver)
    R = scalar(1) * known(same(data.id) * (0.2 if residual else 0.0) ** abs(data.v.values[:, None] - data.v.values))
    random = {"id": Random(data.id, [np.ones(len(data)), data.v], unstructured(1, 0, 1))}
    oracle, G = mean_only(data, R, fit.covariance_parameters().estimate, random), fit.random_covariance().values
    assert fit.singular
    assert_finite_errors(fit)
    assert_allclose(G[0, 1] / np.sqrt(G[0, 0] * G[1, 1]), sign, rtol=1e-9)
    assert_allclose(fit.loglik, oracle.loglik)
    assert_effects(fit, oracle)
    # At a maximum over the cone, ∂ℓ/∂G is negative semidefinite and vanishes along G.
    first, cross, second, noise = oracle.gradient
    slope = np.array([[first, cross / 2], [cross / 2, second]])
    assert np.trace(slope) < 0
    assert_allclose([*(slope @ G).ravel(), noise], 0, atol=1e-4)


def test_no_residual_variance_with_two_rows_and_a_slope(solver):
    random = np.random.default_rng(0)
    id, t = np.repeat(np.arange(40), 2), random.uniform(0, 1, 80) + np.tile([0, 1.05], 40)
    effects = random.normal(size=(40, 2))
    effects[:, 1] *= np.diff(t)[::2] ** 2  # close rows differ even less than they would without errors
    data = pd.DataFrame({"id": id, "t": t, "y": effects[id, 0] + effects[id, 1] * t})
    fit = sparselmm.fit("y ~ t + (1 + t | id)", data, solver=solver)
    covariance = Covariance({"id": Random(id, [np.ones(80), t], unstructured(1, 0, 1))}, scalar(1) * known(np.eye(80)))
    # Without errors each subject's line is seen exactly.
    exact = Oracle(data.y, np.column_stack([np.ones(80), t]), covariance, [*np.cov(effects.T)[np.tril_indices(2)], 0])
    assert exact.gradient[-1] < 0
    assert_finite_errors(fit)
    assert_allclose(fit.loglik, exact.loglik, rtol=0, atol=1e-6)
    assert_allclose(fit.covariance_parameters().estimate, exact.theta, rtol=1e-4, atol=1e-7)
    assert_allclose(fit.coef_covariance, np.cov(effects.T) / 40, rtol=1e-4)
    assert_allclose(fit.fixed_effects().df, 39, rtol=1e-2)
    assert_allclose(fit.coefficients().estimate, effects, atol=1e-5)


@pytest.mark.parametrize("residual", ["spatial_power(t | id)", Stable(shape=1.0).on("t | id"), "stable(t | id)"])
def test_a_range_of_zero(residual, solver):
    data = exactly(REPELLING)
    fit = sparselmm.fit("y ~ 1", data, residual=residual, solver=solver)
    assert fit.converged
    assert_allclose(fit.loglik, mean_only(data, known(data.y.var() * np.eye(len(data))), []).loglik, rtol=0, atol=1e-6)
    assert_allclose(fit.fixed_effects().std_error, data.y.sem(), rtol=1e-5)
    assert_allclose(fit.fixed_effects().df, len(data) - 1, rtol=1e-2)


@pytest.mark.parametrize(
    "residual",
    [
        "spatial_power(t | id, nugget=True)",
        "spatial_power(t | id) + independent()",
        "stable(t | id, shape=1, nugget=True)",
    ],
)
def test_an_endless_range_is_a_random_intercept(residual, solver):
    data = exactly(np.eye(4) + 1 + 0.05 * LAGS)
    between, within = 4 * data.groupby("id").y.mean().var(), data.groupby("id").y.var().mean()
    R = known(within * np.eye(len(data)) + (between - within) / 4 * same(data.id))
    fit = sparselmm.fit("y ~ 1", data, residual=residual, solver=solver)
    assert fit.converged
    assert_allclose(fit.loglik, mean_only(data, R, []).loglik, rtol=0, atol=1e-6)
    assert_allclose(fit.fixed_effects().std_error, np.sqrt(between / len(data)), rtol=1e-5)
    assert_allclose(fit.fixed_effects().df, 29, rtol=1e-2)


@pytest.mark.parametrize("residual", ["spatial_power(t | id, nugget=True)", "spatial_power(t | id) + independent()"])
def test_a_nugget_of_zero(residual, solver):
    data = exactly(0.7 ** (LAGS**1.5))
    fit = sparselmm.fit("y ~ 1", data, residual=residual, solver=solver)
    *rest, share = fit.covariance_parameters().estimate.values
    assert share == 0
    assert_finite_errors(fit)
    assert_maximum(mean_only(data, scalar(1) * power(data.t, 0.5) * known(same(data.id)), rest))
    assert_same_fit(fit, sparselmm.fit("y ~ 1", data, residual="spatial_power(t | id)", solver=solver))


def noise(seed):
    """Independent responses of 40 subjects at five irregular times, and the generator for any more."""
    random, (id, v) = np.random.default_rng(seed), np.divmod(np.arange(200), 5)
    return pd.DataFrame({"id": id, "v": v, "t": v + 0.8 * random.random(200), "y": random.normal(size=200)}), random


@pytest.mark.parametrize(("serial", "seed"), [(False, 1), (False, 8), (True, 0), (True, 2)])
def test_one_visit_without_residual_variance(serial, seed, solver):
    data, random = noise(seed)
    data["y"] = data.y * np.where(data.v == 0, 0.1, 1) + random.normal(size=40)[data.id]
    R = (power(data.v, 0) if serial else known(same(data.v))) * scales(data.v, *[1] * 5) * known(same(data.id))
    covariance = Covariance({"id": Random(data.id, [np.ones(200)], diagonal(1))}, R)
    residual = "ar1(v | id, heterogeneous=True)" if serial else "diagonal(v | id)"
    fit = sparselmm.fit("y ~ t + (1 | id)", data, residual=residual, solver=solver)
    assert fit.residual_structure.variance[0] < 1e-8
    assert_finite_errors(fit)
    oracle = Oracle(data.y, np.column_stack([np.ones(200), data.t]), covariance, fit.covariance_parameters().estimate)
    assert_allclose(fit.loglik, oracle.loglik, rtol=0, atol=1e-6)
    assert_allclose(fit.coef_covariance, oracle.coef_covariance, rtol=1e-6)


@pytest.mark.parametrize(
    ("terms", "residual", "seed"),
    [
        ("", "spatial_power(t | id) + independent()", 13),
        ("", "spatial_power(t | id) + independent()", 33),
        ("", "spatial_power(t | id, nugget=True)", 4),
        ("+ compound_symmetry(0 + factor(v % 3) | id)", None, 12),
    ],
)
def test_a_correlation_that_a_variance_of_zero_leaves_without_effect(terms, residual, seed, solver):
    data = noise(seed)[0]
    fit = sparselmm.fit(f"y ~ 1 + t {terms}", data, residual=residual, solver=solver, progress=False)
    X = np.column_stack([np.ones(200), data.t])
    least_squares = Oracle(
        data.y, X, Covariance({}, scalar(1) * known(np.eye(200))), np.linalg.lstsq(X, data.y)[1] / 198
    )
    assert_allclose(fit.loglik, least_squares.loglik, rtol=0, atol=1e-6)
    assert_allclose(fit.fixed_effects().df, 198, rtol=1e-2)


def test_a_shape_of_zero_is_the_random_intercept_again(solver):
    data, random = noise(9)
    data["y"] += random.normal(size=40)[data.id]
    fit = sparselmm.fit("y ~ t + (1 | id)", data, residual="stable(t | id)", solver=solver)
    plain = sparselmm.fit("y ~ t + (1 | id)", data, solver=solver)
    assert_allclose(fit.loglik, plain.loglik, rtol=0, atol=1e-6)
    assert_allclose(fit.fixed_effects().df, plain.fixed_effects().df, rtol=0.02)


@pytest.mark.parametrize("residual", ["unstructured(v | id)", "compound_symmetry(v | id)"])
def test_paired_data_give_the_paired_t_test(residual):
    data = exactly(np.array([[1, -0.6], [-0.6, 2]]), 12)
    found = sparselmm.fit("y ~ v", data, residual=residual).fixed_effects().sel(term="v")
    assert_allclose([found.std_error, found.df], [np.sqrt(4.2 / 12), 11], rtol=1e-5)


@pytest.mark.parametrize(
    ("formula", "residual", "named", "spared"),
    [
        ("y ~ t + (1 | id) + (1 | rater)", "compound_symmetry(v | id)", ["id: var(Intercept)", "rho"], "rater:"),
        ("y ~ t + (0 + v | id)", "unstructured(v | id)", ["id: var(v)", "cov(1, 2)"], "var(0)"),
        ("y ~ t + (1 | row) + (1 | id)", None, ["row: var(Intercept)", "residual: variance"], "id: var"),
        ("y ~ t + (1 | id) + (1 | twin)", None, ["id: var(Intercept)", "twin: var(Intercept)"], "residual:"),
        ("y ~ t + (1 + arm | id)", None, ["var(arm)", "cov(Intercept, arm)"], "residual:"),
        ("y ~ factor(site) + (1 | site)", None, ["site: var(Intercept)"], "residual:"),
        ("y ~ t", "ar1(outcome | id:occasion, nugget=True)", ["rho", "nugget"], "residual: variance"),
    ],
)
def test_parameters_that_trade_off_are_named(formula, residual, named, spared):
    data = COHORT.assign(row=COHORT.index, twin=100 - COHORT.id)
    with pytest.raises(IdentifiabilityError) as error:
        sparselmm.fit(formula, data, residual=residual)
    assert all(name in str(error.value) for name in named)
    assert spared not in str(error.value)


def test_two_visits_never_seen_together():
    data = exactly(0.5 + np.eye(3), 40).query("v != 2 * (id % 2)")
    fit = sparselmm.fit("y ~ 1", data, residual="unstructured(v | id)")
    table = fit.covariance_parameters()
    assert table.parameter[table.estimate.isnull()].values.tolist() == ["residual: cov(0, 2)"]
    assert np.argwhere(np.isnan(fit.residual_structure.matrix.values)).tolist() == [[0, 2], [2, 0]]
    assert fit.n_covariance_parameters == 5
    assert "No rows inform residual: cov(0, 2)" in str(fit)
    whole = unstructured(*range(6), levels=data.v)
    R = Matrix(lambda *theta: whole([*theta[:3], 0, *theta[3:]]), (0,) * 5) * known(same(data.id))
    table = table.dropna("parameter", subset=["estimate"])
    oracle = mean_only(data, R, table.estimate)
    assert_allclose(fit.loglik, oracle.loglik)
    assert_maximum(oracle)
    assert_allclose(fit.fixed_effects().df, oracle.satterthwaite, rtol=1e-3)
    assert_allclose(table.std_error, np.sqrt(np.linalg.inv(oracle.observed_information).diagonal()), rtol=1e-3)


def test_two_random_effects_never_seen_together():
    fit = sparselmm.fit("y ~ t + (0 + factor(arm) | id)", COHORT)
    assert_same_fit(fit, sparselmm.fit("y ~ t + diagonal(0 + factor(arm) | id)", COHORT))
    assert np.isnan(fit.random_covariance().values).tolist() == [[False, True], [True, False]]
    # A subject's effect in the other arm would be predicted through the unknown covariance.
    other = fit.random_effects().estimate.sel(id=2, term="factor(arm)[1]")
    assert np.isnan(other) or other == 0


def test_an_unattended_visit_counts_as_a_lag_and_has_no_variance():
    data = COHORT.query("v != 2").reset_index(drop=True)
    data["visit"] = pd.Categorical.from_codes(data.v, list("fedcba"), ordered=True)
    R = power(data.v, 0.5) * scales(data.v - (data.v > 2), 1, 2, 1, 2, 1) * known(same(data.id))
    stated = model(data, ("", {}), ("ar1(visit | id, heterogeneous=True)", R))
    fit = stated.fit()
    assert fit.residual_structure.variance.visit.values.tolist() == list("fecba")
    assert_allclose(fit.loglik, stated.oracle(fit).loglik)
    assert_maximum(stated.oracle(fit))


@pytest.mark.parametrize("residual", ["spatial_power(t | id)", "ar1(v | id)", "unstructured(v | id)", "stable(t | id)"])
def test_duplicate_times_are_refused_with_the_cure(residual):
    with pytest.raises(InputError, match=r"two rows.*nugget=True.*independent"):
        sparselmm.fit("y ~ t", pd.concat([COHORT, COHORT[:1].assign(y=0.0)]), residual=residual)


@pytest.mark.parametrize("name", ["nugget", "sum"])
def test_measurement_error_allows_duplicate_times(name, solver):
    data, terms, errors = statements(COHORT.assign(t=1.3 * COHORT.occasion))
    stated = model(data, terms["none"], errors[name])
    fit = stated.fit(solver=solver)
    assert_allclose(fit.loglik, stated.oracle(fit).loglik)
    assert_maximum(stated.oracle(fit))


def test_a_weight_of_zero_or_a_missing_value_removes_the_row():
    stated = MODELS["power, weights"]
    gone = (stated.data.id == 3) | (stated.data.index % 9 == 0)
    expected = sparselmm.fit(stated.formula, stated.data[~gone], **stated.options)
    for change in ({"w": stated.data.w.mask(gone, 0)}, {"t": stated.data.t.mask(gone)}):
        fit = sparselmm.fit(stated.formula, stated.data.assign(**change), **stated.options)
        assert fit.n_obs == (~gone).sum()
        assert_same_fit(fit, expected)
        assert (np.isnan(fit.fitted().values) == gone).all()


def test_nothing_left_to_estimate():
    stated = model(
        COHORT,
        ("diagonal(1 | id, variance=2)", {"id": Random(COHORT.id, [np.ones(len(COHORT))], known(2 * np.eye(1)))}),
        ("spatial_power(t | id, variance=3, rho=0.5)", known(3 * power(COHORT.t, 0)([0.5]) * same(COHORT.id))),
    )
    fit = stated.fit()
    assert fit.n_covariance_parameters == 0
    assert_allclose(fit.loglik, stated.oracle(fit).loglik)
    assert_effects(fit, stated.oracle(fit))
    assert np.isinf(fit.fixed_effects().df).all()
    assert "Intercept" in str(fit)
