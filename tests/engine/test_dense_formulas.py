"""Every result of a fit against the textbook's dense formulas."""

import numpy as np
import pytest
from models import MODELS, assert_effects, assert_maximum, fitted
from numpy.testing import assert_allclose
from scipy import stats

from sparselmm.linalg.solvers import choose_solver

every_model = pytest.mark.parametrize("name", MODELS)
BY_ML = [name for name in MODELS if name.endswith((", slope", "exchangeable, none", "power, crossed"))]
both_methods = pytest.mark.parametrize(("name", "method"), [(n, "reml") for n in MODELS] + [(n, "ml") for n in BY_ML])


def tolerance(name):
    """The dense formulas lose digits where the random effects dwarf the errors."""
    return 1e-4 if "vast" in name else 1e-8


@both_methods
def test_likelihood_and_fixed_effects(name, method):
    fit, oracle = fitted(name, method)
    (n, p), k = oracle.X.shape, len(oracle.theta)
    assert (fit.converged, fit.solver, fit.n_obs, fit.n_covariance_parameters) == (True, choose_solver(None), n, k)
    assert_allclose(fit.loglik, oracle.loglik, rtol=1e-10)
    assert_allclose([fit.aic, fit.bic], np.array([2, np.log(n)]) * (p + k) - 2 * oracle.loglik)
    assert_allclose(fit.coef, oracle.coef, rtol=tolerance(name))
    assert_allclose(fit.coef_covariance, oracle.coef_covariance, rtol=tolerance(name), atol=1e-12)


# The solver factorises only W's dense blocks and C, so a spread of the models covers all that it meets.
@pytest.mark.parametrize("name", [name for at, name in enumerate(MODELS) if at % 4 == 0 or "crossed" in name])
def test_superlu_finds_the_same_maximum(name):
    fit, oracle = fitted(name, solver="superlu")
    assert (fit.converged, fit.singular, fit.solver) == (True, False, "superlu")
    assert_allclose(fit.loglik, oracle.loglik, rtol=1e-10)
    assert_allclose(fit.coef, oracle.coef, rtol=tolerance(name))
    assert_allclose(fit.coef_covariance, oracle.coef_covariance, rtol=tolerance(name), atol=1e-12)
    assert_maximum(oracle)
    assert_effects(fit, oracle, 10 * tolerance(name))


@both_methods
def test_the_fit_is_a_maximum_with_the_right_curvature(name, method):
    fit, oracle = fitted(name, method)
    information, df = oracle.observed_information, oracle.satterthwaite
    assert not fit.singular
    assert_maximum(oracle)
    assert np.linalg.eigvalsh(information)[0] > 0
    assert fit.loglik > oracle.at(oracle.covariance.truth).loglik
    assert_allclose(fit.covariance_parameters().std_error, np.sqrt(np.linalg.inv(information).diagonal()), rtol=1e-3)
    table, errors = fit.fixed_effects(confidence=0.9), np.sqrt(oracle.coef_covariance.diagonal())
    assert_allclose(table.df, df, rtol=1e-3)
    assert_allclose(table.statistic, oracle.coef / errors, rtol=1e-4)
    assert_allclose(table.p_value, 2 * stats.t.sf(abs(oracle.coef / errors), df), rtol=1e-3, atol=1e-12)
    assert_allclose([table.lower, table.upper], stats.t.interval(0.9, df, oracle.coef, errors), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.covariance.random])
def test_random_effects_and_each_levels_line(name):
    fit, oracle = fitted(name)
    assert_effects(fit, oracle, 10 * tolerance(name))
    for group, term in oracle.covariance.random.items():
        G = fit.random_covariance(group)
        assert_allclose(G, oracle.covariance.parts(oracle.theta)[0][group], rtol=1e-9, atol=1e-12)
        lines = fit.coefficients(group).sel({group: term.levels})
        assert set(lines.term.values) == {*fit.coef.term.values, *G.term.values}
        # Each line is Aβ + Bb.
        A = np.tile(lines.term.values[:, None].astype(object) == fit.coef.term.values, (len(term.levels), 1))
        B = np.kron(np.eye(len(term.levels)), lines.term.values[:, None] == G.term.values)
        mean, _, error, with_coef = oracle.effects(group)
        variances = (A @ oracle.coef_covariance @ A.T + B @ error @ B.T + 2 * B @ with_coef @ A.T).diagonal()
        assert_allclose(lines.estimate.values.ravel(), A @ oracle.coef + B @ mean, atol=10 * tolerance(name))
        assert_allclose(lines.std_error.values.ravel() ** 2, variances, rtol=10 * tolerance(name))


@every_model
def test_results_per_row(name):
    fit, oracle = fitted(name)
    data, order, atol = MODELS[name].data, MODELS[name].order, tolerance(name)
    assert_allclose(fit.fitted(), data.y - oracle.residuals, atol=atol)
    assert_allclose(fit.residuals(), oracle.residuals, atol=atol)
    assert_allclose(fit.residuals("marginal"), oracle.marginal, atol=atol)
    assert_allclose(fit.residuals("pearson"), oracle.residuals / np.sqrt(oracle.R.diagonal()), atol=atol)
    normalized = fit.residuals("normalized").values
    if order is None:
        assert_allclose(normalized @ normalized, oracle.residuals @ np.linalg.solve(oracle.R, oracle.residuals))
    else:
        rows = data.sort_values(["id", *order], kind="stable").index.values
        assert_allclose(normalized, oracle.normalized(rows), atol=atol)


@every_model
def test_marginal_covariance(name):
    fit, oracle = fitted(name)
    data = MODELS[name].data
    for subject in (0, 5):
        found, rows = fit.marginal_covariance(subject), np.flatnonzero(data.id == subject)
        labels = rows if found.dims[0] == "obs" else data[found.dims[0]].values[rows]
        if len(set(labels)) == len(labels):
            found = found.sel(dict.fromkeys(found.dims, labels))
        assert_allclose(found, oracle.V[np.ix_(rows, rows)], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "labels", "read"),
    [
        ("stable, none", ["variance", "reach", "shape"], lambda s: [s.variance, s.reach, s.shape]),
        ("nugget, none", ["variance", "rho", "nugget"], lambda s: [s.variance, s.rho, s.nugget]),
        ("heterogeneous, site", ["rho", *(f"variance[{v}]" for v in range(6))], lambda s: [s.rho, *s.variance.values]),
        (
            "by, intercept",
            ["[0]: variance", "[0]: rho", "[1]: variance", "[1]: rho"],
            lambda s: [s[0].variance, s[0].rho, s[1].variance, s[1].rho],
        ),
        (
            "sum, rater",
            ["variance", "rho", "variance"],
            lambda s: [s.parts[0].variance, s.parts[0].rho, s.parts[1].variance],
        ),
        (
            "product, site",
            ["var(0)", "cov(0, 1)", "var(1)", "rho"],
            lambda s: [*s.parts[0].matrix.values[np.tril_indices(2)], s.parts[1].rho],
        ),
    ],
)
def test_the_residual_structure_holds_the_estimates_under_their_names(name, labels, read):
    fit, oracle = fitted(name)
    assert_allclose(read(fit.residual_structure), oracle.theta[-len(labels) :])
    assert all(map(str.endswith, fit.covariance_parameters().parameter.values[-len(labels) :], labels))


def test_the_text_and_the_object_form_hold_a_value_fixed_alike():
    model = MODELS["dense, slope"]
    fit = model.fit(residual="stable(t | id, shape=1.5)")
    assert fit.residual_structure.shape == 1.5
    assert_maximum(model.oracle(fit))
