"""What the figures draw, against the fit's results; their labels; and their refusals."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import sparselmm
from sparselmm import InputError
from sparselmm.missing import plot_patterns

matplotlib = pytest.importorskip("matplotlib")
Figure = pytest.importorskip("matplotlib.figure").Figure

NAMES = ["profiles", "residuals", "qq", "variogram", "covariance", "random_effects", "means", "forecast"]
NEW = pd.DataFrame({"id": 3, "arm": "active", "week": [8, 6, 7]})


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def fit(visits):
    return sparselmm.fit("y ~ week * arm + (1 | id)", visits, residual="ar1(week | id)")


def draw(fit, name, new, ax):
    return getattr(fit.plot, name)(*[new] * (name == "forecast"), ax=ax)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def ticks(axis):
    return [text.get_text() for text in axis.get_ticklabels()]


def bars(line):
    return line.get_ydata().reshape(-1, 3)[:, :2].T


def test_profiles_show_subjects_and_means(fit, visits, ax):
    fit.plot.profiles(by="arm", ax=ax)
    rows = visits.assign(fitted=fit.fitted().values).dropna().sort_values("week")
    for line, (_, own) in zip(ax.lines, rows.groupby("id"), strict=False):
        assert_allclose(line.get_xydata(), own[["week", "y"]])
    means = rows.groupby(["arm", "week"])[["fitted", "y"]].mean()
    assert_allclose(
        [line.get_ydata() for line in ax.lines[25:29]], [*means.loc["active"].T.values, *means.loc["control"].T.values]
    )
    assert (ax.get_xlabel(), ax.get_ylabel(), legend(ax)[:2]) == ("week", "y", ["active", "control"])


def test_named_subjects_get_their_fitted_lines_over_dates(fit, visits, ax):
    fit.plot.profiles("date", subjects=[7], ax=ax)
    own = visits.assign(fitted=fit.fitted().values).dropna().query("id == 7").sort_values("date")
    assert_allclose(ax.lines[1].get_xdata(), matplotlib.dates.date2num(own["date"]), rtol=1e-12)
    assert_allclose([line.get_ydata() for line in ax.lines], own[["y", "fitted"]].T)


def test_residuals(fit, visits, ax):
    fit.plot.residuals(ax=ax)
    expected = np.column_stack([fit.fitted(), fit.residuals("pearson")])[visits["y"].notna()]
    assert_allclose(ax.collections[0].get_offsets(), expected, atol=1e-10)
    ax.clear()
    fit.plot.residuals("marginal", against="label", ax=ax)
    by_week = fit.residuals("marginal").to_pandas().groupby(visits["week"])
    assert_allclose(ax.lines[1].get_ydata(), by_week.mean())
    assert_allclose(ax.lines[3].get_ydata(), by_week.mean() + by_week.std(ddof=0))
    assert ticks(ax.xaxis) == [f"week {week}" for week in range(0, 24, 4)]


def test_qq(fit, ax):
    x, y = fit.plot.qq(ax=ax).lines[0].get_data()
    assert_array_equal(y, np.sort(fit.residuals("normalized").dropna("obs")))
    assert_allclose(stats.norm.cdf(x) * fit.n_obs, np.arange(fit.n_obs) + 0.5)


def test_variogram(fit, ax):
    found = fit.variogram(max_lag=3)
    fit.plot.variogram(max_lag=3, ax=ax)
    assert_allclose(ax.collections[0].get_offsets().T, [found["lag"], found["empirical"]])
    assert_allclose(ax.lines[0].get_ydata(), found["model"])


@pytest.mark.parametrize("correlation", [False, True])
def test_covariance_is_in_order_of_time(fit, ax, correlation):
    V = fit.marginal_covariance(4).sortby(["week", "week_2"])
    fit.plot.covariance(4, correlation=correlation, ax=ax)
    assert_allclose(ax.images[0].get_array(), V / (V[0, 0].item() if correlation else 1))
    assert ticks(ax.xaxis) == [str(week) for week in V["week"].values]


def test_random_effects_of_crossed_terms(visits, ax):
    fit = sparselmm.fit("y ~ week + (1 + week | id) + (1 | rater)", visits, confidence=0.9)
    found = fit.random_effects("id").sel(term="week").sortby("estimate")
    fit.plot.random_effects("id", "week", ax=ax)
    ends = np.array(ax.collections[0].get_segments())[:, :, 0]
    assert_allclose(ends.T, [found["lower"], found["upper"]])
    assert found.attrs["confidence"] == 0.9
    assert ticks(ax.yaxis) == [str(label) for label in found["id"].values]
    with pytest.raises(InputError, match="Name one of this model's groups"):
        fit.plot.random_effects(ax=ax)


def test_means_default_to_the_highest_interaction(fit, ax):
    found = fit.marginal_means(["arm", "week"], confidence=0.8)
    fit.plot.means(confidence=0.8, ax=ax)
    assert_allclose([line.get_ydata() for line in ax.lines[1::2]], found["estimate"])
    assert_allclose(bars(ax.lines[2]), [found["lower"][1], found["upper"][1]])
    assert (ax.get_xlabel(), ax.get_title(), legend(ax)) == ("week", "80% intervals", ["active", "control"])


def test_means_run_over_a_covariates_range(visits, ax):
    fit = sparselmm.fit("y ~ time * arm + (1 | id)", visits)
    x, y = fit.plot.means("time", difference="arm", ax=ax).lines[0].get_data()
    assert_allclose(x[[0, -1]], visits.dropna()["time"].agg(["min", "max"]))
    assert_allclose(y, -fit.coef.sel(term="arm[T.control]").item() - x * fit.coef[-1].item())


@pytest.mark.parametrize("history", [None, NEW.assign(week=[1, 0, 2], y=[5.0, 4.0, np.nan])])
def test_forecast_follows_the_rows_that_it_is_given(fit, visits, ax, history):
    found = fit.forecast(NEW, history).sortby("week")
    seen, interval, curve = fit.plot.forecast(NEW, history, ax=ax).lines
    past = visits.query("id == 3") if history is None else history
    assert_allclose(seen.get_xydata(), past.dropna().sort_values("week")[["week", "y"]])
    assert_allclose(curve.get_data(), [found["week"], found["estimate"]])
    assert_allclose(bars(interval), [found["lower"], found["upper"]])


@pytest.mark.parametrize("name", NAMES)
def test_a_grid_is_drawn_as_its_table_is(fit, visits, name):
    def grid(table):
        return sparselmm.to_grid(table, "id", "week").transpose("week", "id")

    other = sparselmm.fit(fit.formula, grid(visits[["id", "week", "arm", "y"]]), residual="ar1(week | id)")
    new = pd.concat([NEW, NEW.assign(id=5)])
    long, wide = draw(fit, name, new, Figure().subplots()), draw(other, name, grid(new), Figure().subplots())
    for ours, theirs in zip([*long.lines, *long.images], [*wide.lines, *wide.images], strict=True):
        read = "get_array" if name == "covariance" else "get_xydata"
        assert_allclose(getattr(ours, read)(), getattr(theirs, read)(), atol=1e-3)


@pytest.fixture(scope="module")
def awkward(visits):
    """Every name would be faulty as mathtext, and every label hidden in a legend. The times are zoned dates."""
    data = pd.DataFrame({"$y^$": visits["y"], "$t^$": visits["date"].dt.tz_localize("Europe/Paris")})
    data["$i^$"], data["$a^$"] = "_$^$" + visits["id"].astype(str), "_$^$" + visits["arm"]
    return data, sparselmm.fit("`$y^$` ~ `$t^$` * `$a^$` + (1 | `$i^$`)", data)


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text_and_no_setting_changes(awkward, name, ax):
    (data, fit), settings = awkward, dict(matplotlib.rcParams)
    assert draw(fit, name, data.head(3), ax) is ax
    ax.figure.savefig(io.BytesIO(), dpi=30)
    assert ax.get_xlabel() and ax.get_ylabel() and dict(matplotlib.rcParams) == settings
    if name == "means":
        assert legend(ax) == ["_$^$active", "_$^$control"]


def test_many_rows_are_thinned():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"id": np.repeat(range(2000), 5), "t": rng.uniform(size=10_000)})
    fit = sparselmm.fit("y ~ t + (1 | id)", data.assign(y=rng.normal(size=10_000) + rng.normal(size=2000)[data["id"]]))
    profiles, residuals, qq, effects = Figure().subplots(4)
    assert fit.plot.profiles(ax=profiles).get_title().startswith("40 of 2,000") and len(profiles.lines) == 42
    assert fit.plot.residuals(ax=residuals).collections[0].get_array().sum() == 10_000
    quantiles = fit.plot.qq(ax=qq).lines[0].get_ydata()
    assert len(quantiles) <= 3000
    assert_array_equal(quantiles[-500:], np.sort(fit.residuals("normalized"))[-500:])
    drawn, estimates = fit.plot.random_effects(ax=effects).lines[0].get_xdata(), fit.random_effects()["estimate"]
    assert (len(drawn), drawn[0], drawn[-1]) == (400, estimates.min(), estimates.max())


def test_other_families_are_drawn_or_refused(visits):
    data = visits.dropna().assign(hits=lambda rows: rows["y"].clip(0, 8).round(), tries=8)
    fit = sparselmm.fit("hits ~ week + (1 | id)", data, family="binomial", trials="tries", nodes=1)
    for name in NAMES:
        if name in ("variogram", "covariance", "forecast"):
            with pytest.raises(InputError, match="binomial"):
                draw(fit, name, NEW, None)
        else:
            draw(fit, name, NEW, Figure().subplots())
    assert fit.plot.residuals(ax=Figure().subplots()).get_ylabel() == "quantile residual"
    with pytest.raises(InputError, match="not normal even if"):
        fit.plot.qq("pearson")
    assert fit.plot.means(ax=Figure().subplots()).get_ylabel() == "mean hits (logit scale)"
    dots = fit.plot.profiles(ax=Figure().subplots()).lines[-1]
    assert_allclose(dots.get_ydata(), data.groupby("week")["hits"].mean() / 8)


@pytest.mark.parametrize("name", NAMES)
def test_one_series_with_no_random_term(visits, name, ax):
    fit = sparselmm.fit("y ~ time", visits.head(20))
    if name == "random_effects":
        with pytest.raises(InputError, match="no random effects"):
            draw(fit, name, None, ax)
    else:
        assert draw(fit, name, {"time": [7.0, 8.0]}, ax).has_data()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("profiles", {"by": "time"}, "Colour by a column with fewer"),
        ("profiles", {"subjects": [99]}, "No fitted row has id=99"),
        ("profiles", {"subjects": []}, "subjects is empty"),
        ("profiles", {"subjects": 1, "by": "arm"}, "Leave out by"),
        ("residuals", {"kind": "raw"}, "kind must be"),
        ("qq", {"ax": [1, 2]}, "one matplotlib Axes"),
        ("random_effects", {"term": "intercept"}, "Did you mean 'Intercept'"),
        ("means", {"factors": []}, "no factor"),
        ("forecast", {"new": NEW, "subjects": 4}, "no forecast for '4'"),
        ("forecast", {"new": NEW, "time": "date"}, "no column 'date'"),
        ("forecast", {"new": {"id": range(11), "week": 9, "arm": "active"}}, "subjects="),
    ],
)
def test_refusals(fit, name, options, message):
    with pytest.raises(InputError, match=message):
        getattr(fit.plot, name)(**options)


def test_patterns(ax):
    data = pd.DataFrame({"id": [1, 1, 1, 2, 3, 4, 4], "visit": [1, 2, 3, 1, 1, 1, 3], "y": 0.0})
    plot_patterns(data, "y", "id", "visit", ax=ax)
    assert_array_equal(ax.images[0].get_array(), [[1, 1, 1], [1, 0, 1], [1, 0, 0]])
    assert (ticks(ax.xaxis), ticks(ax.yaxis)) == (["1", "2", "3"], ["1", "1", "2"])
    assert "not monotone" in ax.get_title()


def test_matplotlib_is_needed_only_to_draw(fit, monkeypatch):
    code = "import sys, sparselmm.missing; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        fit.plot.qq()
