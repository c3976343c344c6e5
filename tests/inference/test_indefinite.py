"""Where the likelihood curves upward, the observed information has no inverse that is a covariance."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import sparselmm


@pytest.fixture(scope="module")
def data():
    random, subjects = np.random.default_rng(0), np.repeat(np.arange(30), 6)
    x, effects = random.normal(size=len(subjects)), random.normal(size=30)[subjects]
    y, count = x + 2 * effects + random.normal(size=len(x)), random.poisson(np.exp(1 + effects))
    return pd.DataFrame({"id": subjects, "visit": np.tile(np.arange(6), 30), "x": x, "y": y, "count": count})


def at_a_saddle(fit):
    """With the subjects' standard deviation near zero, though they differ much: the likelihood rises either way."""
    unconstrained = fit.maximum.point.unconstrained.copy()
    unconstrained[0] = 1e-3
    point = fit.maximum.point.likelihood(unconstrained)
    maximum = replace(fit.maximum, point=point, curvature=point.curvature)
    return replace(fit, maximum=maximum, estimates=replace(fit.estimates, constrained=point.constrained, derived={}))


@pytest.mark.parametrize("residual", ["independent()", "ar1(visit | id, rho=0.1)"])
@pytest.mark.parametrize("df", ["satterthwaite", "kenward_roger"])
def test_gaussian(data, residual, df):
    fit = at_a_saddle(sparselmm.fit("y ~ x + (1 | id)", data, residual=residual, df=df))
    assert fit.covariance_parameters().std_error.isnull().all()
    assert fit.fixed_effects().df.isnull().all()
    assert fit.anova().p_value.isnull().all()
    assert fit.fixed_effects(df="residual").p_value.notnull().all()
    assert "curves upward" in str(fit.summary())


def test_counts(data):
    fit = at_a_saddle(sparselmm.fit("count ~ x + (1 | id)", data, family="poisson"))
    assert fit.covariance_parameters().std_error.isnull().all()
    assert fit.fixed_effects().std_error.isnull().all()
    assert fit.anova().p_value.isnull().all()
    assert "curves upward" in str(fit.summary())
