"""Predictions and forecasts against the dense conditional-normal formulas, on every path through the engine."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from models import MODELS
from numpy.testing import assert_allclose


def held_out(name):
    """Single visits, and every row of two subjects. A second-order band is declared only for series without gaps."""
    data = MODELS[name].data
    last = data.v == data.groupby("id").v.transform("max")
    some = last & (data.id % 3 == 0) if "second" in name else data.index % 14 == 0
    if "unstructured" in name:  # its 21 parameters need all the complete subjects
        some &= data.groupby("id").v.transform("size") < 6
    new = np.asarray(some | data.id.isin([0, 6] if "unstructured" in name else [5, 6]))
    return new & ~((data.id == 6) & (data.v > 0) & ("second" in name)).values, new


@cache
def split_fit(name):
    new, absent = held_out(name)
    model = MODELS[name]
    fit = replace(model, data=model.data[~absent]).fit(solver="superlu" if name == "power, crossed" else None)
    return model, fit, new, ~absent, np.nan_to_num(fit.covariance_parameters().estimate.values)


def conditional(model, fit, V, target, new, seen):
    """The mean and covariance of variables with the covariance `target`, whose cross-covariance with y is the same."""
    X, y, beta = model.X, (model.data.y - model.offset).values, fit.coef.values
    gain = np.linalg.solve(V[np.ix_(seen, seen)], target[np.ix_(seen, new)]).T
    left = X[new] - gain @ X[seen]
    mean = X[new] @ beta + (np.zeros(len(y)) + model.offset)[new] + gain @ (y[seen] - X[seen] @ beta)
    return mean, target[np.ix_(new, new)] - gain @ target[
        np.ix_(seen, new)
    ] + left @ fit.coef_covariance.values @ left.T


@pytest.mark.parametrize("name", MODELS)
def test_forecasts_and_predictions_are_the_conditional_law(name):
    model, fit, new, seen, theta = split_fit(name)
    V, (G, R) = model.covariance(theta), model.covariance.parts(theta)
    rows, tolerance = model.data[new].drop(columns="y"), {"rtol": 1e-6, "atol": 1e-8}

    mean, covariance = conditional(model, fit, V, V, new, seen)
    found = fit.forecast(rows, joint=True)
    assert_allclose(found.estimate, mean, **tolerance)
    assert_allclose(found.std_error**2, covariance.diagonal(), **tolerance)
    assert_allclose(found.covariance, covariance, **tolerance)
    widening = (found.upper - found.estimate) / (1.959963985 * found.std_error)
    assert ((widening > 1) & (widening < 2)).all()

    choices = [(True, V - R), (False, 0 * V)]
    choices += [([group], term.spread(G[group])) for group, term in model.covariance.random.items()]
    for random, target in choices:
        mean, covariance = conditional(model, fit, V, target, new, seen)
        found = fit.predict(rows, random=random)
        assert_allclose(found.estimate, mean, **tolerance)
        assert_allclose(found.std_error**2, covariance.diagonal(), **tolerance)

    some = model.data[seen].iloc[::3]
    assert_allclose(fit.predict(some).estimate, fit.fitted().sel(obs=some.index), **tolerance)


@pytest.mark.parametrize("name", ["power, crossed", "dense, slope", "independent, nested", "unstructured, rater"])
def test_a_history_brings_new_subjects_and_replaces_old_ones(name):
    model, fit, _, seen, theta = split_fit(name)
    data, V = model.data, model.covariance(theta)
    named = data.id.isin([0, 5, 7, 8]).values
    history = named & (data.v < 3).values & (data.id != 8).values
    new = (named & ~history) | (data.id == 6).values
    # Subject 8 is named with no response at all.
    given = data[history | (data.id == 8)].assign(y=lambda rows: rows.y.where(rows.id != 8))
    mean, covariance = conditional(model, fit, V, V, new, (seen & ~named) | history)
    found = fit.forecast(data[new], history=given)
    assert_allclose(found.estimate, mean, rtol=1e-7)
    assert_allclose(found.std_error**2, covariance.diagonal(), rtol=1e-7)


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("independent, slope", lambda structure: structure.variance),
        ("power, slope", lambda structure: 0),
        ("fixed nugget, slope", lambda structure: 0.25 * structure.variance),
        ("sum, rater", lambda structure: structure.parts[1].variance),
    ],
)
def test_without_noise_the_measurement_error_goes(name, error):
    model, fit, new, seen, theta = split_fit(name)
    V = model.covariance(theta)
    mean, covariance = conditional(model, fit, V, V - error(fit.residual_structure) * np.eye(len(V)), new, seen)
    found = fit.forecast(model.data[new], noise=False, joint=True)
    assert_allclose(found.estimate, mean, rtol=1e-7)
    assert_allclose(found.covariance, covariance, rtol=1e-7, atol=1e-9)
    assert_allclose(found.std_error**2, covariance.diagonal(), rtol=1e-7)
