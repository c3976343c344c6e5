"""Rows that the fixed terms fit exactly, under a covariance that can give them no variance."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from awkward_input.tables import trial

import sparselmm
from sparselmm import InputError
from sparselmm.covariance import CovarianceStructure, Real, Variance

RAW = trial(subjects=30)
RAW["base"] = RAW.groupby("id").y.transform("first")
CHANGE = RAW.assign(y=RAW.y - RAW.base)
FORMULA, UNSTRUCTURED = "y ~ arm * visit", "unstructured(visit | id)"
AT_BASELINE = "'y' does not vary at (visit='V0'|t=0)"


class LogDeviations(CovarianceStructure):
    log_sd = Real(per="level")

    def covariance(self, points):
        return np.exp(2 * self.log_sd)[points.level][:, :, None] * points.identity


class OneFactor(CovarianceStructure):
    """No visit's variance is below the one that all share."""

    variance = Variance()
    loading = Real(1.0, per="level")

    def covariance(self, points):
        loading = self.loading[points.level]
        return loading[:, :, None] * loading[:, None, :] + self.variance * points.identity


@pytest.mark.parametrize("method", ["reml", "ml"])
@pytest.mark.parametrize(
    ("random", "options"),
    [
        ("", {"residual": UNSTRUCTURED}),
        ("", {"residual": "unstructured(visit | id, by=arm)", "weights": "w"}),
        ("", {"residual": "ar1(t | id, heterogeneous=True)"}),
        ("", {"residual": "ar1(t | id) * diagonal(visit)"}),
        ("", {"residual": "ar1(t | id) + diagonal(visit)"}),
        ("", {"residual": "independent(by=visit)"}),
        ("", {"residual": "brownian(t | id) + independent()"}),
        ("", {"residual": LogDeviations().on("visit | id")}),
        ("", {"residual": [UNSTRUCTURED, "compound_symmetry(visit | id)"]}),
        ("", {"residual": ["compound_symmetry(visit | id)", UNSTRUCTURED]}),
        ("+ (1 | id)", {"residual": "diagonal(visit)"}),
        ("+ (t | id)", {"dispersion": "~ visit + x"}),
        ("", {"residual": "ar1(t | id)", "dispersion": "~ I(t > 0)"}),
    ],
)
def test_a_change_from_baseline_is_refused_under_a_variance_of_its_own(random, options, method):
    with pytest.raises(InputError, match=AT_BASELINE + ": it has the same value, 0,"):
        sparselmm.fit(FORMULA + random, CHANGE, method=method, **options)


@pytest.mark.parametrize(
    ("formula", "data"),
    [
        ("y ~ base + arm * visit", RAW),  # the baseline on both sides
        ("y ~ visit + offset(base)", RAW),
        ("I(y - base) ~ visit", RAW),
        ("y ~ t", RAW.assign(y=100 * RAW.y / RAW.base)),  # 100, up to rounding
        ("y ~ t", RAW.assign(y=RAW.y + 0.1 - RAW.base - 0.1)),  # 0, up to rounding
        (FORMULA, CHANGE.assign(y=CHANGE.y + (CHANGE.arm == "B") + 1e9)),
    ],
)
def test_a_visit_that_the_fixed_terms_fit_exactly(formula, data):
    with pytest.raises(InputError, match="does not vary at visit='V0'"):
        sparselmm.fit(formula, data, residual=UNSTRUCTURED)


def test_a_stratum_or_one_of_its_visits():
    with pytest.raises(InputError, match="does not vary at arm='A':"):
        sparselmm.fit(FORMULA, RAW.assign(y=RAW.y.mask(RAW.arm == "A", 3)), residual="ar1(t | id, by=arm)")
    cured = RAW.assign(y=RAW.y.mask((RAW.arm == "B") & (RAW.t == 3), 0))
    with pytest.raises(InputError, match="does not vary at visit='V3', arm='B':"):
        sparselmm.fit(FORMULA, cured, residual="unstructured(visit | id, by=arm)")
    assert sparselmm.fit(FORMULA, cured, residual=UNSTRUCTURED).converged


@pytest.mark.parametrize(
    ("random", "options"),
    [
        ("", {"residual": "compound_symmetry(visit | id)"}),
        ("", {"residual": "antedependence(t | id)"}),
        ("", {"residual": "diagonal(visit, variance=[1, 2, 3, 4])"}),
        ("", {"residual": "diagonal(visit) + independent(variance=0.1)"}),
        ("", {"residual": "ar1(t | id, variance=1) * diagonal(visit)"}),
        ("", {"residual": OneFactor().on("visit | id")}),
        ("", {"dispersion": "~ t"}),
        ("+ (0 + t | id)", {}),
    ],
)
def test_a_maximum_exists_where_the_variance_is_shared_or_has_a_floor(random, options):
    assert sparselmm.fit(FORMULA + random, CHANGE, **options).converged


def test_replicates_keep_the_measurement_error_away_from_zero():
    errors = np.random.default_rng(0).normal(size=len(CHANGE)) * (CHANGE.t > 0)
    twice = pd.concat([CHANGE, CHANGE.assign(y=CHANGE.y + errors)])
    assert sparselmm.fit(FORMULA, twice, residual=UNSTRUCTURED + " + independent()").converged


@pytest.mark.parametrize(
    "data",
    [
        CHANGE.assign(y=CHANGE.y.mask(CHANGE.index == 116, 1.0)),  # only the last subject's varies
        RAW.assign(y=RAW.y * np.where(RAW.t == 0, 1e-4, 1)),  # in other units
    ],
)
def test_a_visit_that_varies_a_little_gets_its_sample_variance(data):
    fit = sparselmm.fit("y ~ visit", data, residual="diagonal(visit)")
    np.testing.assert_allclose(fit.covariance_parameters().estimate, data.groupby("visit").y.var(), rtol=1e-3)


def test_a_chain_still_passes_over_a_visit_with_one_row():
    sparse = RAW[(RAW.t < 3) | (RAW.id == 0)]
    fit = sparselmm.fit("y ~ visit", sparse, residual=["diagonal(visit)", "independent()"])
    assert [attempt.residual for attempt in fit.attempts] == ["diagonal(visit)", "independent()"]


def test_each_of_many_responses_is_checked():
    data = xr.Dataset({"y": (("outcome", "obs"), [RAW.y, CHANGE.y]), "visit": ("obs", RAW.visit.to_numpy())})
    status = sparselmm.fit_many("y ~ visit", data, "outcome", residual="diagonal(visit)").status.values
    assert status[0] == "ok"
    assert "does not vary at visit='V0'" in status[1]


def test_each_of_many_responses_is_checked_under_the_whole_chain():
    data = xr.Dataset({"y": (("outcome", "obs"), [RAW.y, CHANGE.y]), "visit": ("obs", RAW.visit.to_numpy())})
    status = sparselmm.fit_many("y ~ visit", data, "outcome", residual=["independent()", "diagonal(visit)"]).status
    assert status.values[0] == "ok"
    assert "does not vary at visit='V0'" in status.values[1]


def test_dask_judges_by_all_the_rows(monkeypatch):
    monkeypatch.setattr("sparselmm.distributed.sample.SAMPLE_ROWS", 1)
    nearly = CHANGE.assign(y=CHANGE.y.mask(CHANGE.index == 68, 0.5))
    late = RAW.assign(y=RAW.y.mask(RAW.t == 3, 5))[(RAW.t < 3) | RAW.id.isin([13, 17])]
    with dask.config.set(scheduler="sync"):
        fit = sparselmm.fit("y ~ visit", dd.from_pandas(nearly, 3), residual="diagonal(visit | id)")
        np.testing.assert_allclose(fit.covariance_parameters().estimate, nearly.groupby("visit").y.var(), rtol=1e-3)
        for data, visit in ((CHANGE, "V0"), (late, "V3")):
            with pytest.raises(InputError, match=f"does not vary at visit='{visit}'"):
                sparselmm.fit("y ~ visit", dd.from_pandas(data, 3), residual=["ar1(t | id)", UNSTRUCTURED])
