"""A fit on Dask against the fit of the same rows in memory."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import sparselmm

LINE = "y ~ time * arm + age + (1 + time | id)"


@pytest.mark.parametrize("how", ["one", "whole", "empty", "split", "scattered"])
def test_any_partitioning(cohort, split, assert_same_fit, how):
    rows, lazy = split(cohort, how)
    assert_same_fit(sparselmm.fit(LINE, lazy), sparselmm.fit(LINE, rows))


MODELS = {
    "no groups": ("y ~ time + arm", {"method": "ml"}),
    "nested": ("y ~ time + (1 | site) + (1 | id)", {"solver": "superlu"}),
    "banded": ("y ~ time + (1 | id)", {"residual": "spatial_power(time | id)", "weights": "w"}),
    "unstructured": ("y ~ week + arm", {"residual": "unstructured(week | id)"}),
    "lags of labels": ("y ~ time", {"residual": "toeplitz(week | id)"}),
    "strata": ("y ~ time + (1 | site)", {"residual": "compound_symmetry(1 | site:id, by=dose)"}),
    "dispersion": ("y ~ time + offset(w) + (1 | id)", {"dispersion": "~ arm + time"}),
    "chain": ("y ~ time + (1 | id)", {"residual": ["compound_symmetry(1 | id)", "ar1(visit | id)"]}),
    "splines": ("y ~ ns(time, df=3) + bs(center(age), df=5) + poly(w, 2) + (1 | id)", {}),
    "centres": ("y ~ scale(age) + center(date) + standardize(w) + ns(time, knots=[2]) + (1 + center(time) | id)", {}),
    "dates": ("y ~ date + factor(dose) + (1 | id)", {}),
    "quadrature": ("event ~ time + (1 | id)", {"family": "binomial"}),
    "laplace": ("count ~ time + (1 | site/id)", {"family": "negative_binomial"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_models(cohort, split, assert_same_fit, name):
    (formula, options), (rows, lazy) = MODELS[name], split(cohort, "split")
    assert_same_fit(sparselmm.fit(formula, lazy, **options), sparselmm.fit(formula, rows, **options))


def test_a_column_that_one_row_saves_from_aliasing(cohort, split, assert_same_fit):
    rows = cohort.dropna().reset_index(drop=True)
    rows, lazy = split(rows.assign(twin=rows.time + 0.1 * (rows.index == 302), double=2 * rows.time))
    formula, options = "y ~ time + twin + double + (1 | id)", {"method": "ml"}
    found = sparselmm.fit(formula, lazy, **options)
    assert list(found.coef.term) == ["Intercept", "time", "twin"]
    assert_same_fit(found, sparselmm.fit(formula, rows, **options))


@pytest.mark.parametrize(
    ("residual", "times"),
    [
        ("toeplitz(when | id)", lambda rows: 2 * (rows.visit % 3) + (rows.id == 50) * (rows.visit == 1)),
        ("spatial_power(when | id)", lambda rows: 2 * rows.visit + 0.5 * (rows.id == 50) * (rows.visit == 1)),
    ],
)
def test_a_gap_that_one_subject_has(cohort, split, residual, times):
    rows = cohort[cohort.visit < 3].assign(when=times, y=lambda rows: rows.y * (-1) ** rows.visit)
    rows, lazy = split(rows, "one")
    found, expected = (sparselmm.fit("y ~ 1", data, residual=residual) for data in (lazy, rows))
    assert found.loglik == pytest.approx(expected.loglik, rel=1e-8)
    assert list(found.covariance_parameters().parameter) == list(expected.covariance_parameters().parameter)


def test_effects_that_dwarf_the_errors_need_the_rows_again(cohort, split):
    rows, lazy = split(cohort.assign(y=cohort.y + 1e4 * np.sin(cohort.id)))
    found, expected = (sparselmm.fit("y ~ time + (1 | id)", data) for data in (lazy, rows))
    assert found.loglik == pytest.approx(expected.loglik, rel=1e-8)


def test_a_crowded_worker_keeps_no_factors(cohort, split, assert_same_fit, monkeypatch):
    monkeypatch.setattr("sparselmm.distributed.partition._is_crowded", lambda: True)
    rows, lazy = split(cohort)
    for options in ({}, {"residual": "ar1(visit | id)"}):
        assert_same_fit(*(sparselmm.fit("y ~ time + (1 | id)", data, **options) for data in (lazy, rows)))


def test_parquet_with_categories_and_text_subjects(cohort, assert_same_fit, tmp_path):
    arms = pd.Categorical(cohort.arm, ["rare", "b", "a"])
    rows = cohort.assign(arm=arms, id="S" + cohort.id.astype(str), site=cohort.site.astype("category"))
    for number, start in enumerate(range(0, len(rows), 151)):
        rows.iloc[start : start + 151].to_parquet(tmp_path / f"{number}.parquet")
    formula = "y ~ time + arm + (1 | site/id)"
    assert_same_fit(sparselmm.fit(formula, dd.read_parquet(tmp_path)), sparselmm.fit(formula, rows))


def test_subjects_in_the_index(cohort, assert_same_fit):
    rows = cohort.set_index("id")
    assert_same_fit(sparselmm.fit(LINE, dd.from_pandas(rows, 3)), sparselmm.fit(LINE, rows))


def test_a_grid_with_text_labels_and_a_third_dimension(cohort, assert_same_fit):
    rows = pd.concat([cohort.assign(eye="left"), cohort.assign(eye="right", y=cohort.y + np.sin(cohort.time * 99))])
    grid = rows.assign(id="S" + rows.id.astype(str)).set_index(["eye", "id", "week"])[["y"]].to_xarray()
    found, expected = (sparselmm.fit("y ~ eye + week + (1 | id)", data) for data in (grid.chunk(id=50), grid))
    assert_same_fit(found, expected)
    np.testing.assert_allclose(found.fitted().transpose(*expected.fitted().dims), expected.fitted(), atol=1e-4)
