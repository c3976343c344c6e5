"""Labels and numbers as readers and containers leave them: the answer of the clean table, or a refusal."""

import io
from decimal import Decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from awkward_input.tables import trial
from numpy.testing import assert_allclose
from pandas.io.sas.sas_xport import _parse_float_vec

import sparselmm
from sparselmm import InputError

DATA, FORMULA = trial(), "y ~ x + arm + (1 | id)"


@pytest.fixture(autouse=True)
def small_pilot(monkeypatch):
    monkeypatch.setattr("sparselmm.distributed.sample.SAMPLE_ROWS", 1)
    with dask.config.set(scheduler="sync"):
        yield


# Whole numbers beyond 2⁵³

FIRST = 2**60 + 1
LONG = DATA[["y", "x", "t", "arm"]].assign(id=(DATA.id + FIRST).astype("Int64").mask(DATA.index == 0))
LABELS = [None, *(FIRST + DATA.id[1:]).tolist()]
ARRAYS = {name: LONG[name].to_numpy() for name in ("y", "x", "t", "arm")}
CONTAINERS = {
    "pandas": lambda: LONG,
    "category": lambda: LONG.astype({"id": "category"}),
    "objects": lambda: LONG.assign(id=pd.Series(LABELS, dtype=object)),
    "decimals": lambda: LONG.assign(id=[label and Decimal(label) for label in LABELS]),
    "arrow-backed": lambda: LONG.astype({"id": "int64[pyarrow]"}),
    "arrow": lambda: pa.Table.from_pandas(LONG),
    "arrow dictionary": lambda: pa.table(ARRAYS | {"id": pa.array(LABELS).dictionary_encode()}),
    "arrow array": lambda: ARRAYS | {"id": pa.array(LABELS)},
    "polars": lambda: pl.from_pandas(LONG),
    "unsigned": lambda: pl.from_pandas(LONG).cast({"id": pl.UInt64}),
    "128 bits": lambda: pl.from_pandas(LONG).cast({"id": pl.Int128}),
    "list": lambda: ARRAYS | {"id": LABELS},
    "masked": lambda: ARRAYS | {"id": np.ma.array(DATA.id + FIRST, mask=DATA.index == 0)},
    "series": lambda: ARRAYS | {"id": pl.Series(LABELS)},
    "xarray": lambda: xr.Dataset.from_dataframe(LONG),
    "xarray objects": lambda: xr.Dataset({k: ("obs", v) for k, v in (ARRAYS | {"id": np.array(LABELS)}).items()}),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_long_labels_beside_a_null_keep_their_digits(container):
    data, expected = CONTAINERS[container](), sparselmm.fit(FORMULA, DATA[1:])
    for group in ("factor(id)", "arm:id", "id"):
        fit = sparselmm.fit(f"y ~ x + arm + (1 | {group})", data)
        assert_allclose(fit.loglik, expected.loglik)
    assert fit.random_effects().id.values.tolist() == list(range(FIRST, FIRST + 20))
    for result in (fit.residuals(), predicted := fit.predict(data).estimate):
        assert result.id.values[1:].tolist() == LABELS[1:]
    assert_allclose(predicted[1:], expected.predict(DATA[1:]).estimate, rtol=1e-6)
    assert sparselmm.to_grid(data, "id", "t").id.values.tolist() == list(range(FIRST, FIRST + 20))


@pytest.mark.parametrize("container", ["arrow-backed", "xarray objects"])
def test_long_labels_on_dask(container):
    data = CONTAINERS[container]()
    lazy = data.chunk(obs=30) if isinstance(data, xr.Dataset) else dd.from_pandas(data, 3)
    fit = sparselmm.fit(FORMULA, lazy)
    assert_allclose(fit.loglik, sparselmm.fit(FORMULA, DATA[1:]).loglik)
    assert fit.residuals().id.values[1:].tolist() == LABELS[1:]


def test_long_labels_in_a_calculation_and_on_a_grid_with_gaps():
    found = sparselmm.fit(f"y ~ I(id == {FIRST + 3}) + (1 | I(id // 2))", LONG)
    assert_allclose(found.loglik, sparselmm.fit("y ~ I(id == 3) + (1 | I((id + 1) // 2))", DATA[1:]).loglik)
    grid = sparselmm.to_grid(DATA.assign(rater=DATA.rater + FIRST)[1:], "id", "t")
    assert grid.rater.values.ravel()[1:].tolist() == (DATA.rater + FIRST)[1:].tolist()


# One label in two spellings

ROLES = {
    "factor": ("y ~ z", {}),
    "inside factor()": ("y ~ factor(z)", {}),
    "comparison": ("y ~ I(z == 'Drug A')", {}),
    "group": ("y ~ 1 + (1 | z:t)", {}),
    "stratum": ("y ~ 1", {"residual": "independent(by=z)"}),
    "visit": ("y ~ 1", {"residual": "diagonal(z)"}),
    "cluster": ("y ~ 1", {"cluster": "z", "covariance": "empirical"}),
    "response": ("z ~ 1", {"family": "binomial"}),
}
SPELLINGS = ["DRUG A", "Drug\xa0A", "Drug  A", "DrugA", "Drug\tA", "Drug A\u200b", "\ufeffDrug A", "Dr\xadug A"]


def with_label(label):
    return DATA.assign(z=("Drug " + DATA.arm).mask(DATA.id.isin([16, 18]), label))


@pytest.mark.parametrize("other", [*SPELLINGS, "Drug \uff21", "Drug\u3000A", "Drug A.", "Drug A. "])
def test_spellings_of_one_label_are_refused(other):
    with pytest.raises(InputError, match="'z' has labels that differ only"):
        sparselmm.fit("y ~ z", with_label(other))


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(("label", "message"), [("Drug\xa0A", "differ only"), ("NA", "label 'NA'.*category")])
def test_in_every_role(role, label, message):
    formula, options = ROLES[role]
    with pytest.raises(InputError, match=message):
        sparselmm.fit(formula, with_label(label), **options).fixed_effects()


@pytest.mark.parametrize(("first", "second"), [("s 1", "s\xa01."), ("7", "007")])
def test_spellings_of_a_subject_meet_across_partitions(first, second):
    data = DATA.assign(id=("x" + DATA.id.astype(str)).replace({"x5": first, "x13": second}))
    with pytest.raises(InputError, match=r"differ only|two ways"):
        sparselmm.fit(FORMULA, dd.from_pandas(data, 4))


def test_a_new_row_is_no_new_subject_for_an_invisible_character():
    data = DATA.assign(id="S" + DATA.id.astype(str))
    with pytest.raises(InputError, match="differ from known ones"):
        sparselmm.fit(FORMULA, data).predict(data.assign(id=data.id + "\u200b"))


@pytest.mark.parametrize(
    "labels", [("1 12", "11 2"), ("None", "Mild"), ("Na", "K"), ("1.5", "15"), ("A+", "A-"), ("e", "\xe9")]
)
def test_labels_that_do_differ(labels):
    data = DATA.assign(arm=np.array(labels)[DATA.id % 2])
    assert_allclose(sparselmm.fit(FORMULA, data).loglik, sparselmm.fit(FORMULA, DATA).loglik)


@pytest.mark.parametrize("label", ["NA", "drug A"])
def test_a_declared_category_is_taken_as_it_is_in_new_rows_too(label):
    data, options = with_label(label), {"residual": "independent(by=z)"}
    expected = sparselmm.fit("y ~ z", with_label("Other"), **options).forecast(with_label("Other")).estimate
    for declared in (data.astype({"z": "category"}), pl.from_pandas(data).cast({"z": pl.Categorical})):
        assert_allclose(sparselmm.fit("y ~ z", declared, **options).forecast(data).estimate, expected, rtol=1e-6)


def test_a_formula_may_clean_labels_or_name_a_marker():
    expected = sparselmm.fit("y ~ arm", DATA).loglik
    assert_allclose(sparselmm.fit("y ~ I(z.str.upper() == 'DRUG A')", with_label("drug a")).loglik, expected)
    assert_allclose(sparselmm.fit("y ~ I(arm == 'NA')", DATA.replace({"arm": {"A": "NA"}})).loglik, expected)


# Missing values


@pytest.mark.parametrize("marker", ["NA", "N/A", "n/a", "NULL", "null", "nan", "NaN", " NA", "\\N", ".a", "#NULL!"])
def test_markers_of_missing_values_are_refused(marker):
    with pytest.raises(InputError, match=r"'z' has the label .*na_values"):
        sparselmm.fit("y ~ z", with_label(marker))


def test_none_is_no_subject():
    with pytest.raises(InputError, match="'id' has the label 'None'"):
        sparselmm.fit(FORMULA, DATA.assign(id=("S" + DATA.id.astype(str)).replace("S3", "None")))


@pytest.mark.parametrize("blank", [b"", b"  ", "\u200b", "\xa0"])
@pytest.mark.parametrize("dtype", [object, "category"])
def test_blank_labels_leave_their_rows_out(blank, dtype):
    labels = [arm.encode() if isinstance(blank, bytes) else arm for arm in DATA.arm]
    fit = sparselmm.fit(FORMULA, DATA.assign(arm=pd.Series([blank] * 3 + labels[3:], dtype=dtype)))
    assert_allclose(fit.loglik, sparselmm.fit(FORMULA, DATA[3:]).loglik)


def test_a_null_in_an_arrow_dictionary_is_missing():
    data = DATA.assign(dose=DATA.t.map({0: None, 1: "D20", 2: "D10", 3: "D5"}))[["y", "dose"]]
    table = pa.table({"y": data.y, "dose": pa.array(data.dose).dictionary_encode()})
    xr.testing.assert_allclose(sparselmm.fit("y ~ dose", table).coef, sparselmm.fit("y ~ dose", data.dropna()).coef)


def test_a_marker_is_no_observed_response():
    with pytest.raises(InputError, match="'y' has the label 'NA'"):
        sparselmm.missing.patterns(DATA.assign(y=DATA.y.astype(str).mask(DATA.index == 3, "NA")), "y", "id", "t")


def test_bytes_beside_text_are_the_same_labels():
    data = DATA.assign(arm=[arm.encode() if row > 40 else arm for row, arm in enumerate(DATA.arm)])
    xr.testing.assert_allclose(sparselmm.fit(FORMULA, data).coef, sparselmm.fit(FORMULA, DATA).coef)


# What no single partition shows


def in_partitions(*pieces):
    meta = dd.utils.clear_known_categories(pieces[0].iloc[:0])
    return dd.from_delayed([dask.delayed(piece) for piece in pieces], meta=meta)


def test_partitions_that_each_lack_a_visit_keep_the_declared_order():
    data = DATA.assign(visit=pd.Categorical.from_codes(DATA.t, ["Start", "Mid", "Late", "End"], ordered=True))

    def lacking(first, second):
        pieces = data[(data.id < 10) & (data.t != first)], data[(data.id >= 10) & (data.t != second)]
        lazy = in_partitions(*(piece.assign(visit=piece.visit.cat.remove_unused_categories()) for piece in pieces))
        return [sparselmm.fit("y ~ x", rows, residual="ar1(visit | id)").loglik for rows in (lazy, pd.concat(pieces))]

    assert_allclose(*lacking(0, 3))
    with pytest.raises(InputError, match="no single order"):
        lacking(1, 2)


def test_a_subject_that_is_a_number_in_one_partition_and_text_in_the_next():
    data = xr.Dataset({"y": ("obs", DATA.y), "id": ("obs", np.array([*DATA.id[:42], *map(str, DATA.id[42:])], object))})
    assert_allclose(*(sparselmm.fit("y ~ 1 + (1 | id)", rows).loglik for rows in (data.chunk(obs=42), DATA)))


def test_a_share_of_successes_that_varies_in_one_subject():
    data = DATA.assign(n=4 * DATA.w, k=(2 * DATA.w).mask((DATA.id == 12) & (DATA.w == 2), 3))
    tables = (dd.from_pandas(data, 2), data)
    assert_allclose(*(sparselmm.fit("k ~ 1", rows, family="binomial", trials="n").loglik for rows in tables))


# Stata, SPSS and SAS


def test_a_measurement_with_a_value_label():
    data, file = DATA[["y", "id"]].assign(week=DATA.t**2), io.BytesIO()
    data.to_stata(file, value_labels={"week": {0: "Baseline"}})
    read = pd.read_stata(io.BytesIO(file.getvalue()))
    for formula, options in [
        ("y ~ week", {}),
        ("y ~ 1 + (week | id)", {}),
        ("y ~ 1", {"dispersion": "~ week"}),
        ("y ~ 1", {"residual": "ar1(week | id)"}),
        ("y ~ 1", {"residual": "exponential(week | id)"}),
        ("week ~ y", {}),
    ]:
        for rows in (read, read[data.week > 0]):
            with pytest.raises(InputError, match=r"'week'.*to_numeric"):
                sparselmm.fit(formula, rows, **options)
    fits = [sparselmm.fit("y ~ factor(week)", rows, residual="unstructured(week | id)") for rows in (read, data)]
    assert_allclose(fits[0].coef, fits[1].coef)


def test_a_value_label_among_numerals():
    ages = (DATA.id + 70).astype(str).replace("89", "89 or more").astype("category")
    with pytest.raises(InputError, match=r"'89 or more'.*to_numeric"):
        sparselmm.fit("y ~ age", DATA.assign(age=ages))


@pytest.mark.parametrize("dtype", ["float64", "Float64", "float64[pyarrow]", object])
def test_the_zeros_of_a_sas_transport_file_are_zeros(dtype):
    zero = _parse_float_vec(np.zeros(1, "S8"))[0]  # what pandas.read_sas makes of a zero's eight bytes
    clean = DATA.assign(w=DATA.w - 1.0)[["y", "t", "id", "w", "event"]].astype(float)
    read = clean.replace(0.0, zero).astype(dtype)
    for formula, options in [
        ("y ~ I(t > 0) + factor(event) + (1 | id)", {"weights": "w"}),
        ("event ~ t", {"family": "binomial"}),
    ]:
        xr.testing.assert_allclose(*(sparselmm.fit(formula, rows, **options).coef for rows in (read, clean)))
    with pytest.raises(InputError, match="infinite"):
        sparselmm.fit("y ~ log(t)", read)
