"""Quadrature under nested and crossed terms, and the measure of Laplace's error, against direct integration."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from textbook import errors, fit, gradient, study

import sparselmm

LINE, STEP = np.linspace(-7, 7, 71, retstep=True)
LOG_WEIGHTS = stats.norm.logpdf(LINE) + np.log(STEP)


def rare_events(sites, subjects, visits=3, site_sd=0.7, seed=0):
    random = np.random.default_rng(seed)
    id_ = np.repeat(np.arange(sites * subjects), visits)
    data = pd.DataFrame({"id": id_, "site": id_ // subjects, "x": random.normal(size=len(id_))})
    eta = -2.5 + 0.5 * data.x + 2 * random.normal(size=sites * subjects)[id_]
    eta += site_sd * random.normal(size=sites)[data.site]
    return data.assign(y=1 * (random.logistic(size=len(id_)) < eta), rater=random.integers(0, 5, len(id_)))


def by_subject(data, eta, deviation):
    """Each subject's log-likelihood, for `eta` of (..., rows)."""
    densities = special.log_expit((2 * data.y.to_numpy() - 1) * (eta[..., None, :] + deviation * LINE[:, None]))
    sums = np.add.reduceat(densities, np.flatnonzero(np.diff(data.id, prepend=-1)), axis=-1)
    return special.logsumexp(sums + LOG_WEIGHTS[:, None], axis=-2)


def nested(data, at):
    """The exact log-likelihood at β and the two standard deviations, the sites' first."""
    subjects = by_subject(data, at[0] + at[1] * data.x.to_numpy() + at[2] * LINE[:, None], at[3])
    sites = subjects.reshape(len(LINE), data.site.max() + 1, -1).sum(axis=2)
    return special.logsumexp(sites + LOG_WEIGHTS[:, None], axis=0).sum()


def estimates(found):
    return np.r_[found.coef, np.sqrt(found.covariance_parameters().estimate)]


def test_a_nested_fit_is_near_the_exact_maximum_where_laplace_is_not():
    data = rare_events(12, 15, seed=1)
    found, laplace = (fit("y ~ x + (1 | site) + (1 | id)", data, nodes=nodes) for nodes in (None, 1))
    exact = optimize.minimize(lambda at: -nested(data, at), estimates(found))
    assert found.loglik == pytest.approx(-exact.fun, abs=0.05)
    assert_allclose((found.coef - exact.x[:2]) / errors(found), 0, atol=0.03)
    assert abs(laplace.coef[0] - exact.x[0]) > 0.5 * errors(found)[0]


def test_twins_are_integrated_at_both_levels(tmp_path):
    data = rare_events(150, 2, site_sd=2)
    found = fit("y ~ x + (1 | site/id)", data)
    at = estimates(found)
    covariance = np.linalg.inv(-gradient(lambda at: gradient(lambda at: nested(data, at), at, 1e-3), at, 1e-3))
    assert "of site and of site:id" in " ".join(str(found).split())
    assert found.loglik == pytest.approx(nested(data, at), abs=2e-3)
    assert_allclose(covariance[:2] @ gradient(lambda at: nested(data, at), at) / errors(found), 0, atol=0.01)
    assert_allclose(errors(found), np.sqrt(covariance.diagonal()[:2]), rtol=0.01)
    assert_allclose(found.fixed_effects(covariance="empirical").std_error, errors(found), rtol=0.25)
    found.save(tmp_path / "fit.nc")
    assert str(sparselmm.load(tmp_path / "fit.nc", data)) == str(found)


@pytest.mark.parametrize("terms", ["(1 | site/id)", "(1 + t | id) + (0 + x | site)"])
def test_the_gradient_over_both_levels(terms):
    options = {"nodes": 1, "zero_inflation": "~ x"}
    point = fit(f"y ~ x + {terms}", study("negative_binomial", 12), "negative_binomial", **options).maximum.point
    likelihood = replace(point.likelihood, nodes=3, both_levels=True)
    there = likelihood.parameters.starts()[0]
    assert_allclose(likelihood(there).gradient, gradient(lambda there: likelihood(there).value, there), 1e-5, 1e-5)


def test_a_crossed_fit_is_laplace_over_the_integrated_subjects(solver):
    data = rare_events(1, 60, site_sd=0)
    data["y"] = data.y.where(data.rater > 0, 0) | (data.rater == 4) & (data.x > 0)
    found = fit("y ~ x + (1 + x | rater) + (1 | id)", data, nodes=101, solver=solver)
    values, axes = np.linalg.eigh(found.random_covariance("rater").values)
    z = np.column_stack([np.ones(len(data)), data.x]) @ (axes * np.sqrt(values.clip(0)))
    loads = (np.eye(5)[data.rater][:, :, None] * z[:, None]).reshape(len(data), -1)
    fixed, deviation = found.coef.values[0] + found.coef.values[1] * data.x.to_numpy(), estimates(found)[-1]

    def depth(v):
        return v @ v / 2 - by_subject(data, fixed + loads @ v, deviation).sum()

    mode = optimize.minimize(depth, np.zeros(10), jac=lambda v: gradient(depth, v), tol=1e-9)
    curvature = gradient(lambda v: gradient(depth, v, 1e-3), mode.x, 1e-3)
    assert values.max() > 0.1
    assert found.loglik == pytest.approx(-mode.fun - np.linalg.slogdet(curvature)[1] / 2, abs=1e-4)


@pytest.mark.parametrize("terms", ["(1 | site/id)", "(1 + t | id) + (1 | rater) + (1 | site)"])
def test_tiles_and_kept_arrays_change_nothing(terms, monkeypatch):
    point = fit(f"y ~ x + {terms}", study("negative_binomial", 60), "negative_binomial", nodes=3).maximum.point
    whole = point.likelihood(point.unconstrained + 0.1)
    monkeypatch.setattr("sparselmm.engine.integrals.nodes._CELLS", 100)
    monkeypatch.setattr("sparselmm.engine.integrals.outer._KEPT_CELLS", 0)
    for chunk in point.likelihood.chunks.members:
        chunk.forget()
    tiled = point.likelihood(point.unconstrained + 0.1)
    assert_allclose([tiled.value, *tiled.gradient], [whole.value, *whole.gradient], rtol=1e-6, atol=1e-7)


def test_the_order_of_rows_and_terms_changes_nothing():
    data = rare_events(8, 10)
    first = fit("y ~ x + (1 | id) + (1 | rater) + (1 | site)", data)
    second = fit("y ~ x + (1 | site) + (1 | rater) + (1 | id)", data.sample(frac=1, random_state=0))
    assert second.loglik == pytest.approx(first.loglik, abs=1e-7)


def test_a_poor_laplace_approximation_is_refused_unless_it_is_asked_for():
    random = np.random.default_rng(0)
    data = rare_events(1, 500, visits=4).assign(rater=random.permutation(2000) // 3)
    eta = 2 * random.normal(size=700)[data.rater] + random.normal(size=500)[data.id] - 3
    data = data.assign(y=1 * (random.logistic(size=2000) < eta), id=data.id * 2 + data.index % 2)
    formula = "y ~ x + (1 | id) + (1 | rater)"
    with pytest.raises(sparselmm.InputError, match=r"effects of rater, .* nodes=1"):
        fit(formula, data)
    assert fit(formula, data, nodes=1).nodes == 1


@pytest.mark.parametrize(("visits", "refused"), [(6, True), (150, False)])
def test_four_effects_are_measured_too(visits, refused):
    random = np.random.default_rng(1)
    subjects = 1800 // visits if refused else 25
    id_ = np.repeat(np.arange(subjects), visits)
    z = np.column_stack([np.ones(len(id_)), random.normal(size=(len(id_), 3))])
    eta = (z * random.normal(size=(subjects, 4))[id_] * [2, 0.4, 0.4, 0.4]).sum(axis=1) - 2.5 * refused
    data = pd.DataFrame(z, columns=list("oabc")).assign(id=id_, y=1 * (random.logistic(size=len(id_)) < eta))
    if refused:
        with pytest.raises(sparselmm.InputError, match="nodes=1"):
            fit("y ~ a + (1 + a + b + c || id)", data)
    else:
        assert "whose error would move no estimate" in " ".join(str(fit("y ~ a + (1 + a + b + c || id)", data)).split())


@pytest.mark.parametrize(("visits", "trials", "by_laplace"), [(19, 30, False), (20, 30, True), (20, 1, False)])
def test_laplace_is_kept_for_many_rows_only_where_it_is_good(visits, trials, by_laplace):
    data = study("logit", 120, visits, sd=1.5, intercept=-2 if trials == 1 else 0, trials=trials)
    assert (fit("y ~ x + (1 | id) + (1 | rater)", data, trials="n").nodes == 1) == by_laplace


@pytest.mark.parametrize("earlier", [0.0, 1e-3, 0.5])
def test_the_gradient_at_an_outer_variance_of_zero_does_not_depend_on_the_last_evaluation(earlier):
    random, (id, rater) = np.random.default_rng(0), np.divmod(np.arange(240), 6)
    data = {"id": id, "rater": rater, "y": 1 * (random.logistic(size=240) < 2 * random.normal(size=40)[id])}
    point = sparselmm.fit("y ~ 1 + (1 | id) + (1 | rater)", data, family="binomial").maximum.point

    def at(root):
        return point.likelihood(np.where(np.arange(3) == 1, root, point.unconstrained))

    near = at(1e-3)
    slope = (near.value - at(0.0).value) / near.constrained[1]
    at(earlier)
    assert at(0.0).constrained_gradient[1] == pytest.approx(slope, rel=1e-3)
