"""Each kind of fault, through each function that reads data."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from awkward_input.tables import RESPONSES, trial
from numpy.testing import assert_allclose
from scipy import stats

import sparselmm
from sparselmm import InputError

DATA, TERMS = trial(), "x + arm + log(w) + (1 | id)"


def changed(name, value):
    return DATA.assign(**{name: DATA[name].astype(object).mask(DATA.index == 5, value).infer_objects()})


def genes(data=DATA):
    grid = sparselmm.to_grid(data, "id", "t")
    return grid.assign(y=grid.y * xr.DataArray([1, 2], dims="gene"))


@pytest.fixture(scope="module")
def fit():
    return sparselmm.fit(f"y ~ {TERMS}", DATA, residual="ar1(t | id)")


READERS = {
    "gaussian": lambda fit, data: sparselmm.fit(f"y ~ {TERMS}", data),
    "poisson": lambda fit, data: sparselmm.fit(f"count ~ {TERMS}", data, family="poisson"),
    "many": lambda fit, data: sparselmm.fit_many(f"y ~ {TERMS}", genes(data), "gene"),
    "predict": lambda fit, data: fit.predict(data),
    "forecast": lambda fit, data: fit.forecast(data),
    "history": lambda fit, data: fit.forecast(DATA[:1], history=data),
}
FAULTS = {
    "absent": (DATA.rename(columns={"arm": "Arm"}), "Did you mean 'Arm'"),
    "infinite": (changed("x", np.inf), "x is infinite"),
    "log of zero": (changed("w", 0), r"log\(w\) is infinite"),
    "log of a negative": (changed("w", -1), r"log\(w\) is undefined"),
    "censored": (changed("x", "<5"), "'x'.*'<5'"),
    "stray space": (changed("arm", "b "), "'arm'.*'b '"),
    "marker": (changed("id", "."), r"'id'.*'\.'"),
    "twice": (pd.concat([DATA, DATA.x], axis=1), "2 columns named 'x'"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("reader", READERS)
def test_refusals(fit, reader, fault):
    data, message = FAULTS[fault]
    with pytest.raises(InputError, match=message):
        READERS[reader](fit, data)


FORMS = {
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "arrow-backed": lambda data: data.convert_dtypes(dtype_backend="pyarrow"),
    "nullable": lambda data: data.convert_dtypes(),
    "objects": lambda data: data.astype(object),
    "small": lambda data: data.astype({"t": "int8", "w": "int8", "id": "float32"}),
    "unused level": lambda data: data.assign(arm=pd.Categorical(data.arm, ["none", "A", "B"])),
    "unused column": lambda data: data.assign(other=np.nan).set_axis(data.index // 3),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_result_is_the_same_in_any_form(fit, form):
    data = FORMS[form](DATA)
    again = sparselmm.fit(f"y ~ {TERMS}", data, residual="ar1(t | id)")
    for result in (
        lambda fit, data: fit.anova().statistic,
        lambda fit, data: fit.contrast({"arm[T.B]": 1}).std_error,
        lambda fit, data: fit.marginal_means("arm").estimate,
        lambda fit, data: fit.predict(data).std_error,
        lambda fit, data: fit.forecast(data, history=DATA[DATA.t < 1]).estimate,
    ):
        assert_allclose(result(again, data), result(fit, DATA), rtol=1e-6)
    assert_allclose(sparselmm.compare(fit, again).loglik, fit.loglik)
    assert_allclose(
        sparselmm.fit_many(f"y ~ {TERMS}", genes(data), "gene", residual="ar1(t | id)").loglik[0], fit.loglik
    )


@pytest.mark.parametrize("family", RESPONSES)
def test_a_missing_value_is_a_row_left_out(family):
    formula = f"{RESPONSES[family]} ~ scale(x) + arm + (1 | id)"
    holed = DATA.assign(x=DATA.x.mask(DATA.index == 3), id=DATA.id.astype(str).mask(DATA.index == 8, ""))
    ours, expected = (sparselmm.fit(formula, data, family=family) for data in (holed, DATA.drop([3, 8])))
    assert_allclose(ours.coef, expected.coef, atol=1e-5)
    assert_allclose(ours.marginal_means("arm").estimate, expected.marginal_means("arm").estimate, atol=1e-5)
    assert_allclose(ours.predict(holed).estimate, expected.fitted().reindex(obs=DATA.index), atol=1e-4)


def test_one_count_over_several_exposures():
    data = {"y": [3, 3, 3, 3], "e": [1, 2, 4, 5]}
    assert_allclose(sparselmm.fit("y ~ offset(log(e))", data, family="poisson").coef, np.log(12 / 12), atol=1e-7)
    with pytest.raises(InputError, match="constant"):
        sparselmm.fit("y ~ offset(log(e))", data | {"y": [0] * 4}, family="poisson")


def test_a_two_by_two_table_gives_its_odds_ratio():
    data = {"y": [3, 8], "n": [10, 12], "arm": ["A", "B"]}
    fit = sparselmm.fit("y ~ arm", data, family="binomial", trials="n")
    found = fit.fixed_effects().sel(term="arm[T.B]")
    assert_allclose([found.estimate, found.std_error**2], [np.log(8 / 4 * 7 / 3), 1 / 3 + 1 / 7 + 1 / 8 + 1 / 4], 1e-5)
    assert_allclose(fit.loglik, stats.binom.logpmf([3, 8], [10, 12], [3 / 10, 8 / 12]).sum())
    assert "arm[T.B]" in str(fit)
    for formula, family in (("y ~ arm", "negative_binomial"), ("y ~ arm + (1 | n)", "poisson")):
        with pytest.raises(InputError, match="more rows than columns"):
            sparselmm.fit(formula, data, family=family)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"weights": "date"}, "'date' holds dates"),
        ("cbind(count, w) ~ x", {"family": "binomial"}, "trials="),
        ("y ~ as.factor(t)", {}, r"write factor\(\)"),
        ("y ~ .", {}, "name them"),
    ],
)
def test_habits_from_other_packages(formula, options, message):
    with pytest.raises(InputError, match=message):
        sparselmm.fit(formula, DATA, **options)


@pytest.mark.parametrize("name", ["term", "obs", "estimate", "parameter", "draw", "df", "column", "number", "status"])
@pytest.mark.parametrize("grid", [False, True])
def test_a_subject_with_one_of_our_names(name, grid):
    expected = sparselmm.fit("y ~ x + (1 | id)", DATA)
    data = DATA.rename(columns={"id": name})
    data = sparselmm.to_grid(data, name, "t") if grid else data
    fit = sparselmm.fit(f"y ~ x + (1 | {name})", data)
    for result, taken in (
        (lambda fit, data: fit.fitted(), ()),
        (lambda fit, data: fit.random_effects().estimate, ("term", "estimate")),
        (lambda fit, data: fit.predict(data).estimate, ("estimate",)),
    ):
        if name in taken:
            with pytest.raises(InputError, match=f"its own '{name}'.*Rename"):
                result(fit, data)
        else:
            assert_allclose(result(fit, data).values.ravel(), result(expected, DATA).values.ravel())


def test_many_responses_with_our_names():
    assert (sparselmm.fit_many("y ~ x", genes().rename(gene="number"), "number").status == "ok").all()
    for name in ("term", "estimate", "status"):
        with pytest.raises(InputError, match=f"its own '{name}'"):
            sparselmm.fit_many("y ~ x", genes().assign_coords({name: ("gene", [1, 2])}), "gene")


@pytest.mark.parametrize("term", ["arm", "factor(t0)"])
def test_a_factor_that_differs_between_responses(term):
    data = genes(DATA.assign(t0=DATA.t * 10))
    data = data.assign({name: data[name].broadcast_like(data.y) for name in ("arm", "t0")})
    found = sparselmm.fit_many(f"y ~ {term}", data, "gene").estimate.isel(gene=0)
    expected = sparselmm.fit(f"y ~ {term}", data.isel(gene=0)).coef
    assert_allclose(found.sel(term=expected.term), expected)


def test_a_grid_carries_a_column_of_lists():
    assert sparselmm.to_grid(DATA.assign(notes=[[t] for t in DATA.t]), "id", "t").notes.values[3, 2] == [2]
