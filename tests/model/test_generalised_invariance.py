"""Changes to the input, or to the route, that must not change the fit."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special
from textbook import errors, fit, study

from sparselmm.engine.observations import Observations

MODEL = "y ~ x + (1 | id)"


def assert_same(found, expected, constant=0.0):
    assert found.loglik == pytest.approx(expected.loglik + constant, abs=1e-6)
    assert np.all(np.abs(found.coef - expected.coef) < 1e-5 + 1e-4 * errors(expected))
    assert_allclose(errors(found), errors(expected), rtol=1e-4)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_trials_are_rows(link):
    data = study(link, trials=3)
    rows = pd.concat([data.assign(y=data.y > trial) for trial in range(3)])
    assert_same(fit(MODEL, data, link, trials="n"), fit(MODEL, rows, link), np.log(special.comb(3, data.y)).sum())


def test_rows_with_no_trials_are_absent():
    data = study("logit", trials=3)
    found = fit(MODEL, pd.concat([data, data[:9].assign(y=0, n=0)]), trials="n")
    assert_same(found, fit(MODEL, data, trials="n"))
    assert found.n_obs == len(data)


def test_booleans_and_labels():
    data = study("logit")
    expected, labelled = fit(MODEL, data), fit(MODEL, data.assign(y=np.where(data.y, "yes", "no")))
    assert_same(fit(MODEL, data.assign(y=data.y == 1)), expected)
    assert_same(labelled, expected)
    assert "The event is y = 'yes'" in str(labelled)
    reversed_ = pd.Categorical(np.where(data.y, "yes", "no"), ["yes", "no"])
    assert_allclose(fit(MODEL, data.assign(y=reversed_)).coef, -expected.coef, atol=1e-6)


@pytest.mark.parametrize("kind", ["cloglog", "poisson", "negative_binomial"])
def test_an_offset_moves_the_coefficients(kind):
    data = study(kind)
    found, expected = fit(MODEL + " + offset(o)", data.assign(o=500 + 3 * data.x), kind), fit(MODEL, data, kind)
    assert_allclose(found.coef + np.array([500, 3]), expected.coef, atol=1e-5)
    assert_allclose(found.fitted(), expected.fitted(), rtol=1e-5)


def test_grids_and_row_order():
    data = study("logit").sample(frac=0.9, random_state=0)
    expected, found = fit(MODEL, data), fit(MODEL, data.set_index(["id", "visit"])[["y", "x"]].to_xarray())
    assert_same(found, expected)
    fitted = found.fitted().to_series()[list(zip(data.id, data.visit, strict=True))]
    assert_allclose(fitted, expected.fitted(), atol=1e-6)


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize(("unit", "origin"), [(1e-7, 0), (3e7, 1.7e9), (1, 2000)])
def test_units_and_origins(unit, origin, nodes):
    data = study("poisson", slope_sd=0.6)
    expected, found = (
        fit("y ~ t + (1 + t | id)", rows, "poisson", nodes=nodes)
        for rows in (data, data.assign(t=data.t * unit + origin))
    )
    assert found.loglik == pytest.approx(expected.loglik, abs=1e-6)
    assert_allclose(unit * np.r_[found.coef[1], errors(found)[1]], [expected.coef[1], errors(expected)[1]], rtol=1e-4)


@pytest.mark.parametrize("kind", ["logit", "negative_binomial"])
def test_starts(kind):
    data = study(kind)
    expected = fit(MODEL, data, kind)
    for start in (expected, fit(MODEL, study(kind, sd=0, seed=2), kind), fit(MODEL, study("poisson"), "poisson")):
        assert_same(fit(MODEL, data, kind, start=start), expected)


def test_pickling(solver):
    data = study("negative_binomial")
    expected = fit(MODEL, data, "negative_binomial", solver=solver)
    found = pickle.loads(pickle.dumps(expected))
    assert_same(found, expected)
    assert_allclose(found.random_effects().estimate, expected.random_effects().estimate, atol=1e-8)


@pytest.mark.parametrize("formula", [MODEL, MODEL + " + rare"])
def test_a_sample_is_only_a_start(formula, monkeypatch):
    data = study("logit", subjects=7000)
    data["rare"] = data.id.between(6, 12)  # no subject of the sample has it
    found = fit(formula, data, nodes=3)
    assert len(found.maximum.point.likelihood.chunks.members) > 1
    monkeypatch.setattr(Observations, "sample", lambda *_: None)
    assert_same(found, fit(formula, data, nodes=3))
