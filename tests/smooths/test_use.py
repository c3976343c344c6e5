"""What a user does with smooths besides estimating them: other units, files, comparisons, figures and mistakes."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import sparselmm
from sparselmm import InputError

NEW = pd.DataFrame({"t": [-1.0, 2.5, 8.0], "arm": list("ABA"), "z": 0.5})


@cache
def table():
    random = np.random.default_rng(0)
    data = pd.DataFrame({"id": np.repeat(np.arange(30), 6), "visit": np.tile(np.arange(6), 30)})
    data["t"], data["z"] = data["visit"] + random.random(180), random.random(180)
    data["arm"] = np.where(data["id"] % 2, "B", "A")
    eta = np.sin(data["t"]) + random.normal(0, 0.5, 30)[data["id"]]
    data["y"], data["count"] = (
        eta + random.normal(0, 0.4, 180),
        random.poisson(np.exp(1 + eta + random.normal(0, 0.4, 180))),
    )
    data["grade"] = pd.cut(eta + random.logistic(size=180), [-np.inf, -1, 1, np.inf], labels=list("abc"))
    return data


@pytest.mark.parametrize("method", ["reml", "ml"])
def test_units_origin_and_order_do_not_matter(method):
    data = table()
    fit = sparselmm.fit("y ~ s(t) + (1 | id)", data, method=method)
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(100 * data["t"], "D")
    for t in (1e6 - 1e3 * data["t"], 1e-9 * data["t"], dates):
        other = sparselmm.fit("y ~ s(`the time`) + (1 | id)", data.assign(**{"the time": t})[::-1], method=method)
        assert_allclose(other.loglik, fit.loglik, atol=1e-6)
        assert_allclose(other.fitted()[::-1], fit.fitted(), atol=1e-5)


def test_a_variance_of_zero_is_a_straight_line():
    data = table()
    noise = np.resize([1.0, -1.0], 180)
    data = data.assign(x=np.arange(180.0), y=np.arange(180) / 50 + noise)
    fit, line = sparselmm.fit("y ~ s(x)", data), sparselmm.fit("y ~ x", data)
    assert not fit.singular
    assert_allclose(fit.smooths()["effective_df"], 1)
    xr.testing.assert_allclose(fit.predict({"x": [0, 300]}), line.predict({"x": [0, 300]}), rtol=1e-5)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_nearly_straight_curve_keeps_its_degrees_of_freedom(family):
    random = np.random.default_rng(0)
    for _ in range(10):
        x = random.random(100)
        curve = sparselmm.fit("y ~ s(x)", {"x": x, "y": random.poisson(np.exp(1 + x))}, family=family).smooths(10)
        assert curve["df"].min() > 0.99  # which it nears where the line crosses zero, and has no error of its own
        assert curve["df"].median() > 5


@pytest.mark.parametrize(
    ("response", "options"),
    [
        ("y", {"residual": "ar1(visit | id)", "df": "kenward_roger"}),
        ("count", {"family": "negative_binomial", "nodes": 1}),
        ("grade", {"family": "ordinal"}),
    ],
)
def test_a_saved_fit_has_its_curves(response, options, tmp_path):
    fit = sparselmm.fit(f"{response} ~ arm + s(t, k=5, by=arm) + (1 | id)", table(), **options)
    fit.save(tmp_path / "fit.nc")
    for data in (None, table()[::-1]):
        loaded = sparselmm.load(tmp_path / "fit.nc", data=data)
        assert str(loaded) == str(fit)
        xr.testing.assert_allclose(loaded.smooths(), fit.smooths())
        xr.testing.assert_allclose(loaded.predict(NEW, random=False), fit.predict(NEW, random=False))
        request = {"at": {"t": [1, 4]}, "difference": "arm", "population": True}
        xr.testing.assert_allclose(loaded.marginal_means("t", **request), fit.marginal_means("t", **request))


def test_comparisons_and_tests():
    def fit(terms, method="reml"):
        return sparselmm.fit(f"y ~ arm + {terms} + (1 | id)", table(), method=method)

    def reference(*fits):
        return sparselmm.compare(*fits)["reference"].values[-1]

    curve = fit("s(t)")
    assert reference(fit("t"), curve) == "½χ²(0) + ½χ²(1)"
    assert reference(fit("s(t, k=4)"), fit("s(t) + (0 + z | id)")) == "not nested"
    assert reference(fit("s(t)", "ml"), fit("ns(t, 4)", "ml")) == "not nested"
    assert reference(fit("s(t)", "ml"), fit("s(t, by=arm)", "ml")) == "not nested"
    with pytest.raises(InputError, match="different fixed designs"):
        sparselmm.compare(fit("1"), curve)
    assert curve.anova()["effect"].values.tolist() == ["arm"]
    assert curve.anova().attrs["not_tested"] == "s(t)"


def test_imputations_and_refits_follow_the_curve():
    data = table().assign(t=lambda d: d["visit"].astype(float))
    missed = (data["visit"] == 2) & (data["id"] < 20)
    data["y"] = data["y"].mask(missed)
    fit = sparselmm.fit("y ~ s(t, k=5) + (1 | id)", data, subject="id", visit="visit")
    forecasts = fit.forecast(data[missed])
    assert_allclose(fit.impute(100, seed=0).sel(visit=2)[:, :20].mean(), forecasts["estimate"].mean(), atol=0.06)
    refits = fit.bootstrap(lambda refit: refit.smooths(4)["estimate"], 15, seed=0)
    assert_allclose(refits.mean("draw"), fit.smooths(4)["estimate"], atol=0.08)


def test_the_figure_shows_each_curve_and_band():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    fit = sparselmm.fit("y ~ arm + s(t, by=arm) + s(z, k=4)", table())
    panels, curves = fit.plot.smooths(), fit.smooths()
    assert [(panel.get_xlabel(), len(panel.collections)) for panel in panels] == [("t", 2), ("z", 1)]
    assert_allclose(panels[0].lines[1].get_ydata(), curves["estimate"].sel(smooth="s(t):arm[B]"))
    assert_allclose(panels[1].collections[0].get_paths()[0].vertices[:, 1].max(), curves["upper"][2].max())
    with pytest.raises(InputError, match="Name its variable"):
        fit.plot.smooths(ax=panels[0])
    pyplot.close("all")


def test_a_function_of_ones_own_named_s(tmp_path):
    def s(values, power):
        return values**power

    fit = sparselmm.fit("y ~ s(t, 2):arm", table())
    assert_allclose(fit.coef, sparselmm.fit("y ~ I(t**2):arm", table()).coef)
    fit.save(tmp_path / "fit.nc")
    xr.testing.assert_allclose(sparselmm.load(tmp_path / "fit.nc", context={"s": s}).predict(NEW), fit.predict(NEW))


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ s(visit)", {}, "'visit' has 6. Write k=6 or less"),
        ("y ~ s(I(0 * t))", {}, "has 1. Make it an ordinary term"),
        ("y ~ s(arm)", {}, "'arm' holds labels"),
        ("y ~ s(t, z)", {}, "takes one variable"),
        ("y ~ te(t, z)", {}, "takes one variable"),
        ("y ~ s(t, bs='tp')", {}, "option bs="),
        ("y ~ s(t, k=2)", {}, "whole number from 3"),
        ("y ~ s(t, by=z)", {}, r"by=factor\(z\)"),
        ("y ~ s(t) * arm", {}, "interaction"),
        ("y ~ t + s(t)", {}, "aliased with other terms"),
        ("y ~ s(t) + s(t, by=arm)", {}, "same straight line"),
        ("y ~ t + (s(t) | id)", {}, "a term of its own"),
        ("y ~ exp(s(t))", {}, "a term of its own"),
        ("y ~ s(t)", {"dispersion": "~ s(t)"}, "a term of its own"),
        ("count ~ t", {"family": "poisson", "hurdle": "~ s(t)"}, "a term of its own"),
        ("count ~ s(t)", {"family": "poisson", "nodes": 5}, "always have Laplace"),
        ("I(abs(t - 3) < 1) ~ s(t)", {"family": "binomial"}, "separation by the smooths"),
        ("I(abs(t - 3) < 1) ~ s(t) + (1 | id)", {"family": "binomial"}, "separation by the smooths"),
        ("y ~ s(t) + (1 | id)", {"covariance": "empirical"}, "independent clusters"),
        ("y ~ s(t) + (1 | id)", {"df": "between_within"}, "between_within"),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(InputError, match=message):
        sparselmm.fit(formula, table(), **options)


def test_refusals_elsewhere():
    with pytest.raises(InputError, match="independent clusters"):
        sparselmm.fit("y ~ s(t) + (1 | id)", table()).fixed_effects(covariance="bias_reduced")
    with pytest.raises(InputError, match="no smooths"):
        sparselmm.fit("y ~ t", table()).smooths()
    with pytest.raises(InputError, match="no curve until it is fitted"):
        sparselmm.simulate("y ~ s(t)", table(), coefficients=[0, 1], residual="independent(variance=1)")
    dask = pytest.importorskip("dask.dataframe")
    with pytest.raises(InputError, match="Dask needs independent subjects"):
        sparselmm.fit("y ~ s(t) + (1 | id)", dask.from_pandas(table(), 2))
