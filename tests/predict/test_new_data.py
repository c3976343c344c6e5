"""Predictions and forecasts on grids, for other families, and where the fit knows too little."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import sparselmm
from sparselmm import InputError


@pytest.fixture(scope="module")
def grid():
    random = np.random.default_rng(0)
    level, exposure = random.normal(size=(40, 1)), np.arange(1.0, 5)
    variables = {
        "y": (("id", "week"), level + random.normal(size=(40, 4)).cumsum(axis=1)),
        "events": (("id", "week"), random.poisson(exposure * np.exp(0.6 * level))),
        "arm": ("id", list("AABB") * 10),
        "exposure": ("week", exposure),
    }
    return xr.Dataset(variables, {"id": range(40), "week": range(4)})


def test_a_grid_of_later_visits_follows_the_autoregression(grid):
    fit = sparselmm.fit("y ~ week + offset(exposure)", grid, residual="ar1(week | id)")
    (intercept, slope), rho = fit.coef.values, fit.residual_structure.rho
    later = xr.Dataset({"exposure": 10.0}, {"id": [7, 2], "week": [4, 6]})
    for last, history in ((3, None), (1, grid.sel(id=[2, 7], week=[0, 1]))):
        residual = (grid.y - grid.exposure - intercept - slope * grid.week).sel(id=later.id, week=last, drop=True)
        expected = residual * float(rho) ** (later.week - last) + intercept + slope * later.week + 10
        found = fit.forecast(later, history, joint=True)
        xr.testing.assert_allclose(found.estimate, expected)
        assert found.covariance.dims == ("id", "week", "id_2", "week_2")
    again = fit.forecast(grid.sel(id=[3]))
    assert_allclose(again.estimate, grid.y.sel(id=[3]))
    assert_allclose(again.std_error, 0, atol=1e-6)


def test_a_new_subject_gets_the_populations_mean_with_g_in_its_interval(grid):
    fit = sparselmm.fit("y ~ arm + week + (1 | id)", grid)
    row, x = {"arm": ["B"], "week": [2]}, np.array([1, 1, 2])
    found = fit.predict(row | {"id": [99]})
    assert_allclose(found.estimate, x @ fit.coef.values)
    assert_allclose(found.std_error**2, x @ fit.coef_covariance.values @ x + fit.random_covariance().item())
    assert found.sizes == {"obs": 1}
    assert fit.predict(grid.to_dataframe().reset_index()[:0]).sizes == {"obs": 0}
    with pytest.raises(InputError, match=r"no column 'id'.*random=False"):
        fit.predict(row)
    with pytest.raises(InputError, match="'arm' has 'C', which the fit has not seen"):
        fit.predict(row | {"arm": ["C"]}, random=False)


def test_counts_with_an_offset(grid):
    fit = sparselmm.fit("events ~ week + offset(log(exposure)) + (1 | id)", grid, family="poisson", df="asymptotic")
    xr.testing.assert_allclose(fit.predict(grid).estimate, fit.fitted(), rtol=1e-6)
    row, x = {"week": [2], "exposure": [10]}, np.array([1, 2])
    eta, error = x @ fit.coef.values + np.log(10), np.sqrt(x @ fit.coef_covariance.values @ x)
    found = fit.predict(row, random=False)
    assert_allclose([found.estimate[0], found.upper[0]], np.exp([eta, eta + 1.959963985 * error]))
    assert_allclose(found.population_mean, np.exp(eta + fit.random_covariance().item() / 2))
    assert_allclose(fit.predict(row, random=False, scale="link").estimate, eta)
    with pytest.raises(InputError, match="Gaussian"):
        fit.forecast(grid)


def test_what_needs_an_uninformed_covariance_is_nan(grid):
    """No subject has both the first visit and the last. Subject 0 also lacks the first, and subject 99 is new."""
    apart = grid.assign(y=grid.y.where(grid.week != 3 * (grid.id % 2)))
    fit = sparselmm.fit("y ~ week", apart, residual="unstructured(week | id)")
    found = fit.forecast({"id": [0, 99, 99], "week": [0, 0, 3]}, joint=True)
    assert list(found.estimate.isnull()) == [True, False, False]
    assert_allclose(found.estimate[1:], fit.coef.values @ [[1, 1], [0, 3]])
    assert list(found.covariance[1].isnull()) == [True, False, True]
    with pytest.raises(InputError, match="has not seen"):
        fit.forecast({"id": [0], "week": [4]})
