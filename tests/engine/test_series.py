"""Long series with noise, at the limits of their range and of their size. `models.py` has their ordinary cases."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats

import sparselmm
from sparselmm import CovarianceStructure
from sparselmm.covariance import Length, Variance
from sparselmm.engine.operators.forms import LONG_SERIES
from sparselmm.engine.operators.series import Steps
from sparselmm.model.fitted import rows_in_memory


def diaries(subjects=6, days=60, process=1.0, noise=0.5, theta=0.0, seed=0):
    random = np.random.default_rng(seed)
    id, day = np.divmod(np.arange(subjects * days), days)
    serial = signal.lfilter([1, theta], [1, -0.7], random.normal(size=(subjects, days))).ravel()
    return pd.DataFrame({"id": id, "day": day, "y": process * serial + noise * random.normal(size=len(id))})


def takes_steps(fit):
    return isinstance(rows_in_memory(fit).chunks.members[0].w_pattern, Steps)


def density(fit, data):
    """At an ML fit of `ar1(day | id, nugget=True)`."""
    found = fit.residual_structure
    lags = np.abs(data.day.values[:, None] - data.day.values)
    correlations = (1 - found.nugget) * float(found.rho) ** lags + found.nugget * np.eye(len(data))
    V = found.variance * correlations * (data.id.values[:, None] == data.id.values)
    return stats.multivariate_normal.logpdf(data.y - fit.coef.item(), cov=V)


@pytest.mark.parametrize("days", [LONG_SERIES, LONG_SERIES + 1])
def test_each_side_of_a_long_series_with_repeated_days(days):
    data = diaries(days=days).assign(day=lambda rows: rows.day - (rows.day % 5 == 1))
    fit = sparselmm.fit("y ~ 1", data, residual="ar1(day | id, nugget=True)", method="ml")
    assert takes_steps(fit) == (days > LONG_SERIES)
    assert_allclose(fit.loglik, density(fit, data), rtol=1e-11)


def test_no_noise_is_reached_exactly():
    data = diaries(noise=0, theta=0.5)
    fit = sparselmm.fit("y ~ 1 + (1 | id)", data, residual="ar1(day | id, nugget=True)")
    plain = sparselmm.fit("y ~ 1 + (1 | id)", data, residual="ar1(day | id)")
    assert fit.residual_structure.nugget == 0
    assert_allclose(fit.loglik, plain.loglik, rtol=0, atol=1e-8)
    assert_allclose(fit.fixed_effects().df, plain.fixed_effects().df, rtol=1e-3)


def test_no_process_is_reached_exactly():
    data = diaries(process=0).assign(y=lambda rows: rows.y - 0.5 * rows.y.shift(fill_value=0))
    fit = sparselmm.fit("y ~ 1", data, residual="exponential(day | id, range=3) + independent()", method="ml")
    assert fit.covariance_parameters().estimate[0] == 0
    assert_allclose(fit.loglik, stats.norm.logpdf(data.y, data.y.mean(), data.y.std(ddof=0)).sum(), rtol=1e-12)


def test_a_series_that_no_dense_block_could_hold():
    data = diaries(subjects=1, days=100_000, noise=0, theta=0.3)
    fit = sparselmm.fit("y ~ 1", data, residual="arma(day)")
    found = fit.residual_structure
    assert_allclose([*found.phi, *found.theta], [0.7, 0.3], atol=0.015)
    innovations = fit.residuals("normalized").values
    assert abs(np.corrcoef(innovations[1:], innovations[:-1])[0, 1]) < 0.01
    with pytest.raises(sparselmm.InputError, match="random term varies within it"):
        sparselmm.fit("y ~ 1 + (1 | weekday)", data.assign(weekday=data.day % 7), residual="arma(day)")


def test_a_users_bandwidth_is_checked_under_a_nugget_too():
    class Claimed(CovarianceStructure):
        variance = Variance()
        reach = Length()
        bandwidth = 1

        def covariance(self, points):
            return self.variance / (1 + points.distance / self.reach)

    with pytest.raises(sparselmm.InputError, match="bandwidth"):
        sparselmm.fit("y ~ 1", diaries(), residual=Claimed(nugget=True).on("day | id"))


def test_saved_and_on_dask(tmp_path):
    pytest.importorskip("h5netcdf")
    data, call = diaries(), {"formula": "y ~ day + (1 | id)", "residual": "ar1(day | id, nugget=True)"}
    fit = sparselmm.fit(data=data, **call)
    fit.save(tmp_path / "fit.nc")
    later = data.query("day < 3").assign(day=lambda rows: rows.day + 60)
    assert_allclose(sparselmm.load(tmp_path / "fit.nc", data).forecast(later).upper, fit.forecast(later).upper, 1e-6)
    lazy = pytest.importorskip("dask.dataframe").from_pandas(data, npartitions=3)
    assert_allclose(sparselmm.fit(data=lazy, **call).loglik, fit.loglik, rtol=0, atol=1e-6)
