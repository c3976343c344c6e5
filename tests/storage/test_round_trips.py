"""A loaded fit answers as the one that was saved."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from models import MODELS
from storage.saved import OVERRIDES, assert_alike, assert_same_tables, reloaded, trial

import sparselmm
from sparselmm import InputError
from sparselmm.covariance import SpatialPower
from sparselmm.design.fingerprint import combined, fingerprint
from sparselmm.predict.new_rows import subjects_are_independent
from sparselmm.storage import sandwiches, writing

DATA = trial()
SHUFFLED = DATA.sample(frac=1, random_state=0)
HISTORY, LATER = DATA[DATA.week < 4], DATA[DATA.week >= 4]
CHAIN = ["compound_symmetry(1 | id)", "arma(week | id, p=1, q=1, theta=[0.3])"]

FITS = {
    "splines and dates": ("y ~ arm * ns(date, 2) + scale(age) + (1 | id)", {"residual": "exponential(date | id)"}),
    "visits": ("y ~ arm * visit", {"residual": "unstructured(visit | id)", "df": "kenward_roger"}),
    "lags": ("y ~ arm + I(2 * age) + age", {"residual": "toeplitz(week | id, by=arm)", "covariance": "bias_reduced"}),
    "fallback": ("y ~ years + (1 | id)", {"residual": CHAIN, "method": "ml", "information": "expected"}),
    "drift": ("y ~ years + (1 | id)", {"residual": "brownian(week | id) + independent()", "confidence": 0.9}),
    "far origin": ("y ~ years + (1 + I(years + 1e7) | id)", {"cluster": "site", "covariance": "empirical"}),
    "singular": ("y ~ years + (1 + w | site)", {"solver": "superlu"}),
    "no groups": ("y ~ arm + years", {"dispersion": "~ I(years + 2000)"}),
    "binomial": ("successes ~ arm + years + (1 | id)", {"family": "binomial", "link": "probit", "trials": "n"}),
    "laplace": ("I(y > 1) ~ years + (1 | id) + (1 | visit)", {"family": "binomial"}),
    "counts": ("count ~ arm + offset(log(w)) + (1 | id)", {"family": "negative_binomial", "nodes": 5}),
}


def effects_with_variances(fit):
    """Where an effect is known exactly, its conditional deviation is the root of a rounding error."""
    effects = fit.random_effects()
    return effects.assign(conditional_sd=effects.conditional_sd**2)


def assert_same_rows(found, expected):
    assert_alike(found, expected, lambda fit: fit.residuals("pearson").sortby("obs"))
    assert_alike(found, expected, effects_with_variances, 1e-5)  # the limits rest on one-sided differences


@pytest.mark.parametrize("name", FITS)
def test_results_with_and_without_the_data(name, tmp_path):
    fit = sparselmm.fit(FITS[name][0], DATA, **FITS[name][1])
    bare, whole = reloaded(fit, tmp_path), sparselmm.load(tmp_path / "fit.nc", SHUFFLED)
    assert_same_tables(bare, fit, OVERRIDES if name in ("visits", "lags", "far origin", "no groups") else [])
    assert_alike(bare, fit, lambda fit: fit.predict(LATER, random=False))
    assert_alike(bare, fit, lambda fit: fit.forecast(LATER, HISTORY, joint=True))
    assert_same_rows(whole, fit)
    assert_alike(whole, fit, lambda fit: fit.predict(LATER), 1e-6)
    assert_alike(whole, fit, lambda fit: fit.fixed_effects())


@pytest.mark.parametrize(
    "name",
    [
        "power, two terms",
        "dense, serial G",
        "shared, dispersion",
        "one series, rater",
        "later matrix, none",
        "sum over crossed groups, none",
        "power, no fixed effects",
    ],
)
def test_every_form_of_the_covariance_is_bound_again(name, tmp_path):
    data, fit = MODELS[name].data, MODELS[name].fit()
    assert_same_tables(reloaded(fit, tmp_path), fit, OVERRIDES[-1:])
    assert_same_rows(sparselmm.load(tmp_path / "fit.nc", data[::-1]), fit)


@pytest.fixture(scope="module")
def fit():
    return sparselmm.fit("y ~ arm * years + (1 | id)", DATA, residual="spatial_power(years | id)")


@pytest.fixture(scope="module")
def path(fit, tmp_path_factory):
    fit.save(path := tmp_path_factory.mktemp("saved") / "fit.nc")
    return path


@pytest.fixture(scope="module")
def bare(path):
    return sparselmm.load(path)


def test_both_formats_and_a_pickle_open_in_a_fresh_process(fit, path, tmp_path):
    fit.save(tmp_path / "fit.zarr")
    (tmp_path / "fits").write_bytes(pickle.dumps([fit, sparselmm.load(path), sparselmm.load(path, DATA)]))
    code = (
        "import pickle, sparselmm, sys\n"
        "for fit in [*map(sparselmm.load, sys.argv[1:]), *pickle.load(open('fits', 'rb'))]:\n"
        "    print(fit.summary(df='kenward_roger'))"
    )
    command = [sys.executable, "-X", "utf8", "-W", "error::UserWarning", "-c", code, path, "fit.zarr"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True, encoding="utf-8").stdout
    assert printed == f"{fit.summary(df='kenward_roger')}\n" * 5


def test_a_loaded_fit_can_be_saved_and_started_from(fit, path, tmp_path):
    again = reloaded(sparselmm.load(path), tmp_path)
    assert_same_tables(again, fit)
    assert_same_rows(sparselmm.load(tmp_path / "fit.nc", DATA), fit)
    refit = sparselmm.fit(fit.formula, DATA, residual="spatial_power(years | id)", start=again)
    assert refit.loglik == pytest.approx(fit.loglik, abs=1e-8)


def test_with_the_data_nothing_is_lacking(fit, path):
    loaded = sparselmm.load(path, DATA)
    xr.testing.assert_allclose(loaded.to_datatree()["rows"].dataset, fit.to_datatree()["rows"].dataset)
    assert_alike(loaded, fit, lambda fit: fit.covariance_parameters(interval="profile"), 1e-3)
    assert_alike(loaded, fit, lambda fit: fit.anova(covariance="jackknife", cluster="site"))
    assert_alike(loaded, fit, lambda fit: fit.simulate(2, seed=0))
    assert_alike(loaded, fit, lambda fit: fit.bootstrap(lambda refit: refit.anova().statistic, n=2, seed=0), 1e-3)
    assert_alike(loaded, fit, lambda one: sparselmm.compare(sparselmm.fit("y ~ arm * years + (1 | id)", DATA), one))


@pytest.mark.parametrize(
    "result",
    [
        lambda fit: fit.fitted(),
        lambda fit: fit.residuals(),
        lambda fit: fit.random_effects(),
        lambda fit: fit.coefficients(),
        lambda fit: fit.marginal_covariance("patient7000"),
        lambda fit: fit.matrices(),
        lambda fit: fit.variogram(),
        lambda fit: fit.simulate(1),
        lambda fit: fit.impute(1),
        lambda fit: fit.predict(LATER),
        lambda fit: fit.forecast(LATER),
        lambda fit: fit.covariance_parameters(interval="profile"),
        lambda fit: fit.fixed_effects(covariance="empirical", cluster="site"),
    ],
)
def test_what_needs_rows_says_how_to_get_them(bare, result):
    with pytest.raises(InputError, match=r"load\(path, data="):
        result(bare)


def test_a_subject_that_the_history_does_not_name_is_not_taken_for_new(fit, path):
    loaded, new = sparselmm.load(path), LATER[:3].assign(id=["patient7000", "stranger", "stranger"])
    with pytest.raises(InputError, match="does not name 'stranger'"):
        loaded.forecast(new, HISTORY)
    named = pd.concat([HISTORY, pd.DataFrame({"id": ["stranger"]})])
    xr.testing.assert_allclose(loaded.forecast(new, named), fit.forecast(new, HISTORY))


@pytest.mark.parametrize("other", ["visit", "site"])
def test_a_history_is_not_enough_where_subjects_share_effects(other, tmp_path):
    loaded = reloaded(sparselmm.fit(f"y ~ years + (1 | id) + (1 | {other})", DATA), tmp_path)
    with pytest.raises(InputError, match=r"history alone is not enough.*data="):
        loaded.forecast(LATER, HISTORY)


def test_a_large_fit_saves_its_defaults_and_what_was_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_ALL_TESTS_ROWS", 10)
    fit = sparselmm.fit("y ~ arm * years + (1 | id)", DATA, df="between_within")
    fit.anova(covariance="empirical", cluster="site")
    loaded = reloaded(fit, tmp_path)
    assert_same_tables(loaded, fit, [{"df": "satterthwaite", "covariance": "empirical", "cluster": "site"}])
    assert_alike(loaded, fit, lambda fit: fit.anova(df="satterthwaite"))
    with pytest.raises(InputError, match="data="):
        loaded.anova(df="kenward_roger")


def test_a_sandwich_over_many_terms_keeps_the_df_of_each(tmp_path, monkeypatch):
    monkeypatch.setattr(sandwiches, "MOST_TERMS", 2)
    fit = sparselmm.fit("y ~ arm + (1 | id)", DATA, covariance="bias_reduced")
    loaded = reloaded(fit, tmp_path)
    assert str(loaded) == str(fit)
    with pytest.raises(InputError, match="single terms only"):
        loaded.contrast([0, 1, -1])


def test_fixed_values_keep_every_digit(tmp_path):
    data = DATA.assign(centuries=DATA.years / 1e5)
    rho = sparselmm.fit("y ~ 1", data, residual="spatial_power(centuries | id)").residual_structure.rho
    fit = sparselmm.fit("y ~ 1", data, residual=SpatialPower(rho=rho, variance=np.pi).on("centuries | id"))
    structure = reloaded(fit, tmp_path, data=data).residual_structure
    assert (rho, structure.rho.range, structure.variance) == (0, rho.range, np.pi)


def test_the_callers_functions_come_from_the_context_alone(tmp_path):
    def half(values):
        return values / 2

    cut = 50  # noqa: F841
    fit = sparselmm.fit("y ~ half(years) + I(age > cut) + (1 | id)", DATA)
    loaded = reloaded(fit, tmp_path)
    assert str(loaded) == str(fit)
    with pytest.raises(InputError, match=r"uses 'half'.*context="):
        loaded.predict(LATER, random=False)
    assert_same_rows(sparselmm.load(tmp_path / "fit.nc", DATA, context={"half": half}), fit)
    with pytest.raises(InputError, match="no longer gives them the saved likelihood"):
        sparselmm.load(tmp_path / "fit.nc", DATA, context={"half": np.sqrt})


def test_the_data_may_come_in_another_container(tmp_path):
    fit = sparselmm.fit("y ~ arm + week + date", DATA, residual="ar1(visit | id)")
    fit.save(path := tmp_path / "fit.nc")
    grid = sparselmm.to_grid(DATA, "id", "visit")
    retyped = DATA.astype({"id": "category", "week": "float32"}).assign(date=DATA.date.dt.tz_convert("UTC"), other=0)
    for data in (pl.from_pandas(SHUFFLED), retyped, grid):
        assert float(sparselmm.load(path, data).fitted().sum()) == pytest.approx(float(fit.fitted().sum()))
    on_grid = sparselmm.fit("y ~ arm + (1 | id)", grid)
    assert_alike(reloaded(on_grid, tmp_path, data=grid.transpose()), on_grid, lambda fit: fit.fitted())


def test_the_fingerprint_adds_up_over_partitions():
    assert combined(map(fingerprint, [SHUFFLED[:30], SHUFFLED[:0], SHUFFLED[30:]])) == fingerprint(DATA)


@pytest.mark.parametrize("groups", ["id", "site/id"])
def test_a_fit_to_partitions_is_saved_like_any(groups, tmp_path):
    partitions = pytest.importorskip("dask.dataframe").from_pandas(SHUFFLED, npartitions=2)
    fit = sparselmm.fit(f"y ~ arm + years + (1 | {groups})", partitions)
    bare, whole = reloaded(fit, tmp_path), sparselmm.load(tmp_path / "fit.nc", DATA)
    assert_same_tables(bare, fit, OVERRIDES[-1:])
    assert_alike(whole, fit, lambda fit: fit.predict(LATER), 1e-6)
    assert subjects_are_independent(bare) == (groups == "id")


def test_the_tree_has_every_result(fit, path):
    tree, bare = fit.to_datatree(), sparselmm.load(path).to_datatree()
    assert (tree.attrs["loglik"], tree.attrs["formula"]) == (fit.loglik, fit.formula)
    xr.testing.assert_equal(tree["fixed_effects"].to_dataset()["estimate"], fit.coef)
    xr.testing.assert_equal(tree["random_effects/id"].to_dataset(), fit.random_effects())
    xr.testing.assert_equal(tree["rows"]["fitted"], fit.fitted())
    assert set(tree.children) - set(bare.children) == {"random_effects", "rows"}
    assert {"anova", "covariance_parameters", "random_covariance", "icc"} < set(bare.children)


def test_xarray_alone_reads_the_tables_whatever_their_labels(tmp_path, suffix):
    data = DATA.rename(columns={"id": "patient/å", "years": "mg/dl"})
    fit = sparselmm.fit("y ~ `mg/dl` + (1 | `patient/å`)", data)
    assert str(reloaded(fit, tmp_path, suffix)) == str(fit)
    assert len(fit.to_datatree()["random_effects"].children) == 1
    engine = {"engine": "zarr", "consolidated": False} if suffix == ".zarr" else {"engine": "h5netcdf"}
    with xr.open_datatree(tmp_path / f"fit{suffix}", **engine) as tree:
        assert (tree.attrs["format_version"], tree.attrs["aic"]) == (1, fit.aic)
        xr.testing.assert_equal(tree["covariance_parameters"].to_dataset(), fit.covariance_parameters())
        assert tree["fixed_effects"]["estimate"].sel(term="mg/dl") == fit.coef[1]
