"""Formulas as R's users type them. Each expected value is R's meaning, written out in plain NumPy or plain terms."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from design.summaries import design_of, summary_of
from numpy.testing import assert_allclose

import sparselmm
from sparselmm.design.formula import parse_formula
from sparselmm.errors import InputError

rng = np.random.default_rng(4)
t, x, g = np.tile([0, 1, 2, 5, 11], 12), rng.uniform(1, 9, 60).round(2), np.repeat(np.arange(12), 5)
f, h = rng.random((2, 60)) < 0.5
arm = rng.choice(["A", "B", "C"], 60)
DATA = pd.DataFrame({"t": t, "x": x, "g": g, "f": f, "h": h, "k": 1 * f, "arm": arm})
DATA["y"] = x + np.sqrt(t) + rng.normal(size=12)[g] + rng.normal(size=60)
steps = np.digitize(t, [1.5, 4])


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I((t > 1) + (t > 4))", steps),
        ("I((t > 1) - (t > 4))", steps == 1),
        ("I(-(t > 1))", np.where(t > 1, -1, 0)),
        ("I(((t > 1) + (t > 4))^2 / 2)", steps**2 / 2),
        ("I((f | h) + f + h)", np.choose(1 * f + h, [0, 2, 3])),
        ("np.add(t > 1, t > 4)", steps),
        ("exp(t > 1)", np.where(t > 1, np.e, 1)),
        ("I(t > 1 & f)", (t > 1) & f),
        ("I(k & t > 0)", f & (t > 0)),
        ("I(t > 4 | x < 5 & f)", (t > 4) | ((x < 5) & f)),
        ("I(!t > 1 & f)", (t <= 1) & f),
        ("I(!k)", ~f),
        ("center(f | h)", (f | h) - np.mean(f | h)),
        ("I(2 * t %% 3)", 2 * (t % 3)),
        ("I((2 * t) %% 3)", (2 * t) % 3),
        ("I(x * t^2 %% 7 %/% 2)", x * (t**2 % 7 // 2)),
        ("I(-t %% 3)", (-t) % 3),
        ("I(x * t %in% c(1, 5))", x * np.isin(t, [1, 5])),
        ("I(!arm %in% c('A', 'C'))", arm == "B"),
        ("I(arm != 'A & B' & f == TRUE)", f),
        ("I(-x^2)", -(x**2)),
        ("log(x, 10)", np.log10(x)),
        ("log(x, base = 3)", np.log(x) / np.log(3)),
        ("exp10(x / 9)", 10 ** (x / 9)),
        ("np.sin(pi * x)", np.sin(np.pi * x)),
        ("scale(x, scale = FALSE)", x - x.mean()),
        ("scale(x, center = T, scale = F)", x - x.mean()),
    ],
)
def test_values(term, expected):
    assert_allclose(design_of(f"y ~ 0 + {term}", DATA).x[:, 0], expected, atol=1e-14)


@pytest.mark.parametrize(
    ("typed", "plain"),
    [  # terms(typed) and terms(plain) are the same in R
        ("x %in% a", "a:x"),
        ("(x + t) %in% (a + b)", "a:b:x + a:b:t"),
        ("a * x %in% b", "a + b:x + a:b:x"),
        ("0 + t + (1 + x)", "t + x"),
        ("t - (x - 1) + 0 - 0", "t"),
        ("a + (b - a)", "a + b"),
        ("x + -1", "0 + x"),
        ("((x)) + ((1 | g))", "x + (1 | g)"),
        ("(x + offset(t) + ((1 | g) + (0 + t | (g))))", "x + offset(t) + (1 | g) + (0 + t | g)"),
        ("(1 | b %in% g)", "(1 | g:b)"),
    ],
)
def test_terms(typed, plain):
    def parts(text):
        model = parse_formula(f"y ~ {text}")
        return str(model.fixed.formula), model.offsets, [(str(one.terms.formula), one.group) for one in model.random]

    assert parts(typed) == parts(plain)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("(x)^2", r"I\(\(x\)\*\*2\)"),
        ("(x - 1)^2", "For the power"),
        *((terms, "intercept") for terms in ("(x - 1)", "t + (0 + x)", "a * (x - 1)", "((0 + t) | g)")),
        ("1/x", r"inside I\(\)"),
        ("x/2", r"inside I\(\)"),
        ("x - 2", r"inside I\(\)"),
        ("(t > 1)", r"inside I\(\)"),
        ("arm:(1 + x)", "Write out each term"),
        ("x - (t + (1 | g))", "random term"),
        ("I(x | g)", "true or false"),
        ("I(x * (t == '2'))", "compares numbers with the text '2'"),
        ("I(x * arm %in% c(1, 2))", "compares numbers with the text"),
        ("I(T * x)", "Did you mean 't'"),
        ("I((c == 1) * x)", "no column 'c'"),
        ("ifelse(f | h, x, 0)", "np.where"),
        ("factor(t, levels = 0:11)", r"c\(1, 2, 3\)"),
        ("bs(x, knots = c(5, 20))", "inside the range"),
    ],
)
def test_refusals(terms, message):
    with pytest.raises(InputError, match=message):
        summary_of(f"y ~ {terms}", DATA)


def test_raw_powers_go_by_their_degree():
    summary = summary_of("y ~ 0 + poly(x, 2, raw=TRUE)", DATA)
    assert summary.metadata.columns == ("poly(x, 2, raw=TRUE)[1]", "poly(x, 2, raw=TRUE)[2]")
    assert_allclose(summary.design.x, np.column_stack([x, x**2]))


@pytest.mark.parametrize("levels", ["c(5, 0, 1, 2, 11)", "levels = c(5, c(0, 1, 2), 11)"])
def test_levels_of_a_factor(levels):
    matrix = design_of(f"y ~ factor(t, {levels})", DATA).x
    assert_allclose(matrix[:, 1:], np.equal.outer(t, [0, 1, 2, 11]))


def test_a_factor_of_added_comparisons_has_three_levels():
    assert_allclose(design_of("y ~ 0 + factor((t > 1) + (t > 4))", DATA).x, np.eye(3)[steps])


def test_b_splines_sort_their_knots_and_extrapolate():
    new = pd.DataFrame({"x": [-2.0, 4, 14]})
    spline = sparselmm.fit("y ~ bs(x, knots = c(6, 3), degree = 1)", DATA)
    broken_line = sparselmm.fit("y ~ x + np.maximum(x, 3) + np.maximum(x, 6)", DATA)
    assert_allclose(spline.predict(new).estimate, broken_line.predict(new).estimate)


def test_a_librarys_namesakes_do_not_replace_the_transforms():
    context = {"poly": np.poly, "log": np.log, "c": lambda values: values - 5}
    matrix = design_of("y ~ 0 + poly(x, 1, raw=True) + log(x, 2) + c(t)", DATA, context=context).x
    assert_allclose(matrix, np.column_stack([x, np.log2(x), t - 5]))


def test_every_part_and_entry_point_reads_alike(tmp_path):
    typed = "y ~ (poly(x, 2, raw=TRUE)) - 1 + center(t %in% c(1, 5)) + (0 + (I((t > 1) + (t > 4))) | g)"
    options = {"dispersion": "~ I(t > 1 & f)", "residual": "ar1(I((t > 0) + (t > 1) + (t > 2) + (t > 5)) | g)"}
    columns = DATA.assign(some=np.isin(t, [1, 5]) - 0.4, steps=steps, both=(t > 1) & f, visit=np.arange(60) % 5)
    expected = sparselmm.fit(
        "y ~ 0 + x + I(x * x) + some + (0 + steps | g)", columns, dispersion="~ both", residual="ar1(visit | g)"
    )
    fit = sparselmm.fit(typed, DATA, **options)
    lazy = sparselmm.fit(typed, dd.from_pandas(DATA, npartitions=2), **options)
    assert_allclose([fit.loglik, lazy.loglik], expected.loglik)
    fit.save(tmp_path / "fit.nc")
    found = sparselmm.load(tmp_path / "fit.nc", DATA).predict(DATA[7:10])
    assert_allclose(found.estimate, expected.predict(columns[7:10]).estimate, rtol=1e-5)
