"""Whatever is written works or raises our own error, and random models ignore how their data are presented."""

from contextlib import suppress

import numpy as np
import polars as pl
import xarray as xr
from awkward_input.tables import RESPONSES, trial
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import sparselmm
from sparselmm import SparseLMMError

DATA = trial(subjects=10, visits=3)
COLUMNS = st.sampled_from([*DATA.columns, "nothing", "1", "0", "2", "-1", "0.5", "`x`", "'A'", "é", "None", "np"])
FUNCTIONS = st.sampled_from(
    ["", "I", "log", "factor", "C", "offset", "scale", "center", "ns", "bs", "poly", "np.sum", "diagonal", "ar1", "Q"]
)
SIGNS = st.sampled_from(["+", "+", "-", "*", ":", "/", "|", "||", "^", ",", "==", "=", " ", ".", "%in%"])
TERMS = st.recursive(
    COLUMNS,
    lambda inner: st.builds("{}{}{}".format, inner, SIGNS, inner) | st.builds("{}({})".format, FUNCTIONS, inner),
    max_leaves=4,
)
STRUCTURES = st.sampled_from(
    [
        "independent",
        "compound_symmetry",
        "diagonal",
        "unstructured",
        "ar1",
        "toeplitz",
        "antedependence",
        "arma",
        "spatial_power",
        "exponential",
        "gaussian",
        "spherical",
        "matern",
        "rational_quadratic",
        "brownian",
        "integrated_ou",
    ]
)
KEYWORDS = st.sampled_from(["heterogeneous", "nugget", "by", "rho", "variance", "range", "p", "q", "self", "values"])
LITERALS = COLUMNS | st.sampled_from(["True", "FALSE", "", "[1, 2]", "[]", "1e999", "{}", "1j", "[[1], 2]", "..."])
CALLS = st.builds(
    "{}({}{}{})".format,
    STRUCTURES,
    st.sampled_from(["t", "visit", ""]) | TERMS,
    st.sampled_from([" | id", " | id", ""]) | TERMS.map(" | {}".format),
    st.just("") | st.builds(", {}={}".format, KEYWORDS, LITERALS),
)
VALUES = [
    *(None, True, 0, -1, 2, 0.5, np.nan, np.inf, "", "x", "arm", "id", "ML", b"x", str),
    *([], ["arm"], [["arm"]], [None], {}, {"x"}, {"x": "a"}, {"x": [np.nan]}),
]
ARRAYS = [np.ones(2), np.array(["a", "b"]), DATA.x]  # for all but the options that take one of a few words
WORDS = {"family", "link", "df", "information", "covariance", "solver", "scale", "kind", "interval"}
SWITCHES = {"progress", "noise", "joint"}


@st.composite
def mistyped(draw, texts):
    text = draw(texts)
    place = draw(st.integers(0, len(text)))
    slip = draw(st.sampled_from([None, None, "", *"()[]{}`'\"~\\#\t\r\0$"]))
    return text if slip is None else text[:place] + slip + text[place + 1 :]


def attempt(function, *arguments, **options):
    with suppress(SparseLMMError):
        str(function(*arguments, **options))


@settings(max_examples=150)
@example("I(x), event ~ id")
@given(mistyped(st.builds("{} ~ {}".format, st.just("y") | TERMS, TERMS | st.builds("({} | {})".format, TERMS, TERMS))))
def test_any_formula(formula):
    attempt(sparselmm.fit, formula, DATA)


@settings(max_examples=80)
@example("arma(t | id, self=1)")
@example("ar1(t | id, variance=[[1], 2])")
@given(mistyped(CALLS | st.builds("{} {} {}".format, CALLS, st.sampled_from("+*"), CALLS)))
def test_any_residual(residual):
    attempt(sparselmm.fit, "y ~ x", DATA, residual=residual)


def _calls():
    fit, grid = sparselmm.fit("y ~ x + arm + (1 | id)", DATA), sparselmm.to_grid(DATA, "id", "t")
    many = grid.assign(y=grid.y * xr.DataArray([1], dims="gene"))
    return {
        "fit": (
            sparselmm.fit,
            {"formula": "y ~ x + (1 | id)", "data": DATA},
            "residual dispersion weights method family link trials nodes subject visit df information covariance "
            "cluster confidence start solver progress",
        ),
        "poisson": (sparselmm.fit, {"formula": "count ~ (1 | id)", "data": DATA, "family": "poisson"}, "link nodes"),
        "fit_many": (sparselmm.fit_many, {"formula": "y ~ x", "dataset": many, "over": "gene"}, "extract progress"),
        "to_grid": (sparselmm.to_grid, {"data": DATA, "subject": "id", "visit": "t"}, ""),
        "predict": (fit.predict, {"new": DATA}, "random scale confidence"),
        "forecast": (fit.forecast, {"new": DATA}, "history noise joint"),
        "contrast": (fit.contrast, {"L": {"x": 1}}, "value joint df cluster"),
        "anova": (fit.anova, {}, "information covariance"),
        "means": (fit.marginal_means, {"factors": "arm"}, "at weights difference reference slope adjust scale"),
        "residuals": (fit.residuals, {}, "kind"),
        "random_effects": (fit.random_effects, {}, "group"),
        "marginal_covariance": (fit.marginal_covariance, {"label": 1}, ""),
        "covariance_parameters": (fit.covariance_parameters, {}, "interval"),
        "matrices": (sparselmm.MatrixModel, {"X": np.ones((2, 1)), "R": np.eye(2)}, "Z G"),
    }


def test_any_value_of_any_option():
    raw = []
    for name, (function, arguments, others) in _calls().items():
        for option in [*arguments, *others.split()]:
            for value in VALUES if option in WORDS | SWITCHES else VALUES + ARRAYS:
                try:
                    with suppress(SparseLMMError):
                        function(**arguments | {option: value})
                except Exception as error:
                    raw.append(f"{name}({option}={value!r:.20}): {error!r:.80}")
    assert not raw, "\n".join(raw)


@st.composite
def models(draw):
    family = draw(st.sampled_from(["gaussian", "gaussian", *RESPONSES]))
    fixed = draw(st.sampled_from(["x", "x + arm * t", "x + visit", "x + scale(t) + arm"]))
    random = draw(st.sampled_from(["(1 | id)", "(1 + x | id)", "(1 + x || id)", "(1 | id) + (1 | rater)"]))
    options = {"family": family}
    if family == "gaussian":
        options["residual"] = draw(st.sampled_from([None, "ar1(visit | id)", "diagonal(t)", "exponential(date | id)"]))
        options["weights"] = draw(st.sampled_from([None, "w"]))
    else:
        options["nodes"] = 1 if "rater" in random else draw(st.sampled_from([1, 5]))
    return f"{RESPONSES[family]} ~ {fixed} + {random}", options


@settings(max_examples=12)
@given(models(), st.integers(0, 2**16), st.sampled_from([1e-6, 1, 1e6]), st.sampled_from([dict, pl.DataFrame]))
def test_order_units_labels_container_and_solver_change_nothing(model, seed, unit, container):
    formula, options = model
    data = trial(seed, subjects=40, visits=5).sample(frac=0.8, random_state=seed).sort_index()
    try:
        expected = sparselmm.fit(formula, data, **options)
    except SparseLMMError:
        assume(False)
    other = data.sample(frac=1, random_state=seed)
    other = other.assign(x=other.x * unit, id=[f"S{7 * who % 41}" for who in other.id], rater=other.rater + 0.5)
    columns = {name: values.tolist() for name, values in other.items()}
    fit = sparselmm.fit(formula, container(columns), solver="superlu", **options)
    assert_allclose(fit.loglik + (fit.method == "reml") * np.log(unit), expected.loglik, rtol=0, atol=1e-5)
    assert_allclose(fit.fixed_effects().statistic, expected.fixed_effects().statistic, rtol=2e-3, atol=1e-3)
    assert_allclose(fit.fitted(), expected.fitted().sel(obs=other.index.values), rtol=2e-3, atol=1e-3)
    assert fit.singular == expected.singular
