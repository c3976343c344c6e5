"""Tables as pandas reads them from real exports: the same answer, or a message that names the cause."""

import io

import numpy as np
import pandas as pd
import pytest
from awkward_input.tables import trial
from numpy.testing import assert_allclose

import sparselmm
from sparselmm import InputError

DATA, FORMULA = trial(), "y ~ x + arm + (1 | id)"


def reread(data, written, **read):
    return pd.read_csv(io.StringIO(data.to_csv(index=False, **written)), **read)


def marked(name, marker):
    return DATA.assign(**{name: DATA[name].astype(str).mask(DATA.index % 9 == 0, marker)})


def test_decimal_commas_are_named_and_their_cure_works():
    european = {"sep": ";", "decimal": ","}
    misread = reread(DATA, european, sep=";")
    for data in (misread, misread.assign(y=DATA.y), DATA.assign(x=DATA.w.map({1: "0,5", 2: "1", 3: "2,5"}))):
        with pytest.raises(InputError, match='decimal=","'):
            sparselmm.fit(FORMULA, data)
    assert_allclose(sparselmm.fit(FORMULA, reread(DATA, european, **european)).coef, sparselmm.fit(FORMULA, DATA).coef)


@pytest.mark.parametrize("spelling", ["{:,.0f}", "{:.1f}%", "${:,.2f}", "{:.1f} kg", "−{:.1f}", "({:.0f})", " {:.1f} "])
def test_formatted_numbers_make_no_dummies(spelling):
    with pytest.raises(InputError, match="'x' looks like numbers"):
        sparselmm.fit(FORMULA, DATA.assign(x=(DATA.x * 1000 + 5000).map(spelling.format)))


@pytest.mark.parametrize("marker", [".", ".a", " NA", "#DIV/0!", "#VALUE!", "<0,5", "-"])
def test_a_marker_among_a_few_numbers_makes_no_dummies(marker):
    with pytest.raises(InputError, match="'w' looks like numbers"):
        sparselmm.fit("y ~ w", marked("w", marker))


@pytest.mark.parametrize(
    "labels",
    [("+", "-"), ("10 mg", "20 mg"), ("1", "2"), ("<65", ">=65"), ("1.1", "1.10"), ("None", "Mild")],
)
def test_true_labels_stay_labels(labels):
    data = DATA.assign(arm=np.array(labels)[DATA.id % 2])
    assert_allclose(sparselmm.fit(FORMULA, data).loglik, sparselmm.fit(FORMULA, DATA).loglik)


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d%b%Y", "%Y-%m-%dT%H:%M:%S"])
def test_dates_as_text_are_neither_a_factor_nor_evenly_spaced_visits(spelling):
    data = reread(
        DATA.assign(date=pd.Timestamp(2020, 1, 1) + pd.to_timedelta(DATA.t**2, "D")), {"date_format": spelling}
    )
    for formula, residual in (("y ~ date", None), ("y ~ 1", "ar1(date | id)"), ("y ~ 1", "exponential(date | id)")):
        with pytest.raises(InputError, match=r"'date'.*to_datetime"):
            sparselmm.fit(formula, data, residual=residual)


@pytest.mark.parametrize(("name", "marker"), [("id", "."), ("id", "NA"), ("id", "nan"), ("arm", "."), ("t", "#N/A")])
def test_a_marker_of_missing_values_is_no_subject_arm_or_visit(name, marker):
    with pytest.raises(InputError, match=f"'{name}' has the label '{marker}'.*na_values"):
        sparselmm.fit("y ~ arm", marked(name, marker), residual="unstructured(t | id)")


def test_a_grid_does_not_declare_a_marker():
    with pytest.raises(InputError, match="na_values"):
        sparselmm.to_grid(DATA.assign(id=DATA.id.astype(str).replace("3", ".")), "id", "t")


@pytest.mark.parametrize("spelling", ["{:03}", "{:.1f}"])
def test_one_subject_in_two_spellings(spelling):
    data = DATA.assign(id=DATA.id.astype(str).mask(DATA.t > 1, DATA.id.map(spelling.format)))
    with pytest.raises(InputError, match="'id' spells one number in two ways"):
        sparselmm.fit(FORMULA, data)


def test_one_accent_in_two_encodings():
    with pytest.raises(InputError, match="accent"):
        sparselmm.fit(FORMULA, DATA.assign(arm=DATA.arm.replace("A", "\u00e9").mask(DATA.index == 0, "e\u0301")))


def test_long_identifiers_that_a_missing_one_turned_into_floats():
    data = reread(DATA.assign(id=(DATA.id + 10**17).astype("Int64").mask(DATA.index == 0)), {})
    with pytest.raises(InputError, match="'id' holds floats too large"):
        sparselmm.fit(FORMULA, data)


@pytest.mark.parametrize(("formula", "residual"), [("y ~ factor(t)", None), ("y ~ 1", "unstructured(t | id)")])
def test_visits_that_differ_by_rounding(formula, residual):
    with pytest.raises(InputError, match="only by rounding"):
        sparselmm.fit(formula, DATA.assign(t=np.where(DATA.id % 2, DATA.t * 0.1, DATA.t / 10)), residual=residual)


def test_a_header_that_was_not_split_or_stripped():
    with pytest.raises(InputError, match="separator"):
        sparselmm.fit(FORMULA, reread(DATA, {"sep": ";"}))
    with pytest.raises(InputError, match=r"Did you mean ' y'\? Strip"):
        sparselmm.fit(FORMULA, DATA.add_prefix(" "))


def test_periods_count_their_gaps():
    data = DATA.assign(month=pd.PeriodIndex([pd.Period("2020-01") + t**2 for t in DATA.t]), lag=DATA.t**2)
    by_month, by_lag = (sparselmm.fit("y ~ x", data, residual=f"ar1({name} | id)") for name in ("month", "lag"))
    assert_allclose(by_month.loglik, by_lag.loglik)
