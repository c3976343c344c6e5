"""A fit stays as it was, whatever becomes of the data, the seeds and the results that its caller holds."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import sparselmm
from sparselmm import InputError

FORMULA = "y ~ week + (1 | id)"


@pytest.fixture
def columns():
    random, person = np.random.default_rng(0), np.repeat(np.arange(12), 4)
    y = 2 * random.normal(size=12)[person] + random.normal(size=48)
    return {"id": person, "week": np.tile(np.arange(4.0), 12), "site": person // 3, "age": 30.0 + person, "y": y}


@pytest.mark.parametrize("container", [dict, pd.DataFrame])
def test_a_column_that_is_replaced_later_stays_as_it_was(columns, container):
    sandwich = {"covariance": "empirical", "cluster": "site"}
    expected = sparselmm.fit(FORMULA, columns, **sandwich).fixed_effects().std_error
    data = container(columns)
    fit = sparselmm.fit(FORMULA, data)
    data["site"] = columns["id"] % 2
    assert_allclose(fit.fixed_effects(**sandwich).std_error, expected, rtol=1e-6)


def test_rows_that_are_reordered_in_place_are_refused(columns):
    fit = sparselmm.fit(FORMULA, columns)
    for values in columns.values():
        values[:] = np.roll(values, 4)
    with pytest.raises(InputError, match="has changed since the fit"):
        fit.fixed_effects(covariance="empirical", cluster="site")
    with pytest.raises(InputError, match="has changed since the fit"):
        fit.variogram("age")


def test_a_response_left_out_for_a_covariate_is_never_imputed(columns):
    columns["age"][5] = np.nan
    observed = columns["y"].reshape(12, 4).copy()
    fit = sparselmm.fit("y ~ week + age + (1 | id)", columns, visit="week")
    columns["y"][:] = 0
    for one in (fit, pickle.loads(pickle.dumps(fit))):
        assert_array_equal(one.impute(1, seed=0)[0], observed)


def test_equal_seeds_give_equal_draws(columns):
    fit, sequence = sparselmm.fit(FORMULA, columns), np.random.SeedSequence(1)
    assert_array_equal(fit.simulate(2, sequence), fit.simulate(2, sequence))
    first, second = (np.random.Generator(np.random.PCG64(1).jumped()) for _ in range(2))
    draws = fit.simulate(2, first)
    assert_array_equal(fit.simulate(2, second), draws)
    assert (fit.simulate(2, first) != draws).all()


def test_writing_to_the_residual_structure_leaves_the_fit(columns):
    fit = sparselmm.fit("y ~ week", columns, residual="arma(week | id, p=1, q=0, phi=[0.3])")
    fit.residual_structure.phi[0] = 0.9
    assert_allclose(fit.residual_structure.phi, [0.3])
    assert "0.9" not in str(fit.summary()).split("Data")[0]


def test_predictions_say_how_their_intervals_were_made(columns):
    fit = sparselmm.fit(FORMULA, columns, covariance="empirical", df="residual")
    new = {"id": [0], "week": [5.0]}
    plain = sparselmm.fit(FORMULA, columns)
    for found, expected in ((fit.predict(new), plain.predict(new)), (fit.forecast(new), plain.forecast(new))):
        assert (found.attrs["covariance"], found.attrs["df_method"]) == ("model", "satterthwaite")
        assert_allclose(found.upper, expected.upper)
    found = fit.predict(new, random=False)
    assert (found.attrs["covariance"], found.attrs["df_method"]) == ("empirical", "residual")
    assert fit.random_effects().attrs["covariance"] == fit.coefficients().attrs["covariance"] == "model"


@pytest.mark.parametrize(
    "option", ["family", "link", "method", "df", "information", "covariance", "solver", "progress"]
)
def test_an_array_for_an_option_of_the_fit(columns, option):
    with pytest.raises(InputError, match=option):
        sparselmm.fit(FORMULA, columns, **{option: np.array(["a", "b"])})


@pytest.mark.parametrize(
    ("method", "arguments", "option"),
    [
        ("predict", [{"id": [0], "week": [1]}], "scale"),
        ("forecast", [{"id": [0], "week": [1]}], "joint"),
        ("forecast", [{"id": [0], "week": [1]}], "noise"),
        ("contrast", [{"week": 1}], "joint"),
        ("covariance_parameters", [], "interval"),
        ("fixed_effects", [], "df"),
        ("residuals", [], "kind"),
        ("bootstrap", [lambda fit: fit.loglik, 1], "progress"),
    ],
)
def test_an_array_for_an_option_of_a_result(columns, method, arguments, option):
    with pytest.raises(InputError, match=f"{option} must be"):
        getattr(sparselmm.fit(FORMULA, columns), method)(*arguments, **{option: np.array(["a", "b"])})


@pytest.mark.parametrize("renamed", ["id", "week"])
def test_a_subject_or_a_visit_named_obs(columns, renamed):
    data = pd.DataFrame(columns).drop(index=6)
    found = []
    for name in ("other", "obs"):
        subject, visit = (name if one == renamed else one for one in ("id", "week"))
        table = data.rename(columns={renamed: name})
        fit = sparselmm.fit(f"y ~ {visit} + (1 | {subject})", table, visit=visit)
        thinned = sparselmm.missing.remove(
            table, sparselmm.missing.MCAR(0.2), response="y", subject=subject, visit=visit, seed=0
        )
        grids = [fit.residuals(), fit.forecast(table).estimate, sparselmm.to_grid(thinned, subject, visit).y]
        found.append([*(sparselmm.to_grid(one, subject, visit) for one in grids), fit.impute(1, seed=0)])
    for expected, own in zip(*found, strict=True):
        xr.testing.assert_allclose(own.rename(obs="other"), expected)


def test_a_grid_of_results_without_a_visit_points_to_the_option(columns):
    with pytest.raises(InputError, match="visit='week'"):
        sparselmm.to_grid(sparselmm.fit(FORMULA, columns).residuals(), "id", "week")


@pytest.mark.parametrize("container", [pd.DataFrame, lambda rows: pd.DataFrame(rows).to_xarray()])
def test_a_grid_of_continuous_times_is_refused(container):
    rows = np.arange(600_000)
    with pytest.raises(InputError, match=r"A grid of 300,000 .* GiB"):
        sparselmm.to_grid(container({"id": rows // 2, "time": rows / 8, "y": rows}), "id", "time")


@pytest.mark.parametrize("term", ["bs(age, df=50000)", "ns(age, 50000)", "cr(age, df=50000)", "poly(age, 50000)"])
def test_a_vast_basis_is_refused(columns, term):
    with pytest.raises(InputError, match="50,000 columns from 48 rows"):
        sparselmm.fit(f"y ~ {term} + (1 | id)", columns)


def test_a_basis_too_large_for_memory_is_refused():
    rows = np.arange(600_000.0)
    with pytest.raises(InputError, match="GiB"):
        sparselmm.fit("y ~ bs(x, df=500000)", {"x": rows, "y": rows % 7})


def test_a_loaded_fit_plots_its_means(columns, tmp_path):
    pytest.importorskip("matplotlib")
    from matplotlib.figure import Figure

    sparselmm.fit("y ~ factor(week) + age + (1 | id)", columns).save(tmp_path / "fit.nc")
    loaded, ax = sparselmm.load(tmp_path / "fit.nc"), Figure().subplots()
    loaded.plot.means("week", ax=ax)
    means = columns["y"].reshape(12, 4).mean(axis=0)  # the design is balanced
    assert any(len(line.get_ydata()) == 4 and np.allclose(list(line.get_ydata()), means) for line in ax.lines)
    with pytest.raises(InputError, match="range of 'age'"):
        loaded.plot.means("age", ax=ax)
