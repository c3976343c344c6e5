import datetime
import json
import math
import pickle

import numpy as np
import pandas as pd
import pytest
from design.summaries import design_of, specification_of
from numpy.testing import assert_allclose, assert_array_equal

from sparselmm import InputError
from sparselmm.design.axes import AxisRequest
from sparselmm.design.encoding import Wanted, encode_new_rows
from sparselmm.storage.schema import read_specification, write_specification


def reloaded(specification, context=None):
    return read_specification(write_specification(specification), context)


def test_the_callers_names_are_kept_as_the_fit_saw_them(cohort):
    context = {"shift": 3, "bounds": [2, 9], "half": lambda x: x / 2, "unused": cohort}
    specification = specification_of("y ~ half(x + shift) + np.clip(x, *bounds)", cohort, context=context)
    context["bounds"][1] = 0
    assert set(specification.borrowed.values) == {"shift", "bounds", "half"}
    assert encode_new_rows(specification, {"x": [11], "shift": [50]}, Wanted(), context={"shift": 70}).x.tolist() == [
        [1, 7, 9]
    ]


@pytest.mark.parametrize("copy", [reloaded, lambda specification: pickle.loads(pickle.dumps(specification))])
def test_what_cannot_be_stored_must_be_passed_again(cohort, copy):
    context = {"log": lambda x, base: np.log(x) / base, "constants": math}
    specification = copy(specification_of("y ~ log(x, 2) + (0 + I(x * constants.pi) | id)", cohort, context=context))
    with pytest.raises(InputError, match=r"uses 'log'.*context="):  # never the transform of that name
        # Nor, for a file, a later caller's.
        encode_new_rows(specification, cohort, Wanted(), context=None if specification.trusted else context)
    specification = specification if specification.trusted else reloaded(specification, context)
    assert_allclose(encode_new_rows(specification, cohort, Wanted(), context=context).x[:, 1], np.log(cohort.x) / 2)


@pytest.mark.parametrize(
    "terms",
    [
        "scale(x) * C(arm, contr.treatment('B'))",
        "poly(x, 3) + C(visit, Sum)",
        "bs(x, df=5) + factor(week, levels=[100, 12, 4, 0])",
        "cr(x, df=4) + cc(week, df=2)",
        "ns(x, knots=knots) + np.where(arm == 'A', -x, cut) + I(2 * x * week + week)",
        "center(date) + np.sin(2 * np.pi * x) + offset(log(x))",
        "center(x * (arm != '\"'))",
    ],
)
def test_a_saved_specification_encodes_as_the_fit_did(cohort, terms):
    cohort["date"] = pd.Timestamp("2020-03-01", tz="America/New_York") + pd.to_timedelta(cohort.week, "D")
    axes = [AxisRequest("shape", (name,), "id", "arm", "lags", False, True) for name in ("visit", "date")]
    context = {"knots": np.array([8.0, 15.0]), "cut": 2}
    design = design_of(f"y ~ {terms} + (visit | id)", cohort, axes=axes, dispersion="~ arm", context=context)
    specification = reloaded(design.specification)
    new = encode_new_rows(specification, cohort[-2:], Wanted(groups=[0], residual=True))
    assert_allclose(new.x, design.x[-2:], atol=1e-14)
    assert_array_equal(new.groups[0].z, [[1, 0, 1, 0], [1, 0, 0, 1]])
    assert [axis.coordinates[:, 0].tolist() for axis in new.axes] == [[2, 3], [12, 100]]
    assert new.dispersion.tolist() == [[1], [1]]
    assert write_specification(specification) == write_specification(design.specification)
    assert "2020-06-09" not in write_specification(specification)  # the date of a visit


@pytest.mark.parametrize(
    "levels",
    [
        ["b", "1", "é"],
        [3, 1, 2**62 + 1],
        [0.1, 1e-20, 3.0],
        [True, False],
        pd.date_range("2020-01-01", periods=3, freq="ns"),
        pd.date_range("2020-03-01", periods=3, freq="MS", tz="Europe/Berlin"),
        pd.date_range("2020-03-01", periods=3, freq="MS", tz="dateutil/Europe/Berlin"),
        pd.date_range("2020-03-01", periods=3, tz=datetime.timezone(datetime.timedelta(hours=-3.5))),
        pd.to_timedelta([1, 2, 3], "h"),
        pd.IntervalIndex.from_breaks([-np.inf, 0, 2.5, np.inf], closed="left"),
        pd.period_range("2020-01", periods=3, freq="Q"),
        [datetime.time(9), datetime.time(8)],
    ],
)
def test_levels_keep_their_types(cohort, levels):
    levels = pd.Index(levels)
    cohort["level"] = pd.Categorical.from_codes(np.arange(24) % len(levels), levels)
    specification = reloaded(specification_of("y ~ 0 + level", cohort))
    assert specification.learnt.levels["level"].tolist() == levels.tolist()
    assert specification.learnt.levels["level"].inferred_type == levels.inferred_type
    assert_array_equal(encode_new_rows(specification, {"level": levels[::-1]}, Wanted()).x, np.eye(len(levels))[::-1])


def test_a_specification_holds_no_subjects_label_or_value(cohort):
    cohort["id"] = pd.Categorical("patient" + cohort.id.astype(str))
    context = {"look_up": lambda who, table: who.map(table).astype(float), "ages": dict.fromkeys(cohort.id, 1.0)}
    axis = AxisRequest("shape", ("x",), "id", None, "distances", False, True)
    terms = "scale(x, center=week) + arm + (1 | arm/id) + (1 | factor(id))"
    assert b"patient" not in pickle.dumps(specification_of(f"y ~ {terms}", cohort, axes=[axis]))
    text = write_specification(
        specification_of(f"y ~ look_up(id, ages) + {terms}", cohort, axes=[axis], context=context)
    )
    assert "patient" not in text
    assert not json.loads(text)["recipe"]["Recipe"]["learnt"]["Learnt"]["transform_states"]["mapping"]


@pytest.mark.parametrize(
    "code",
    [
        "I(x + open(PATH, 'w').fileno())",
        "I(x.to_csv(PATH))",
        "np.savetxt(PATH, x)",
        "I(np.lib.npyio.savetxt(PATH, x))",
        "I(x + eval('1'))",
        "I((lambda: x)())",
        "I([value for value in x])",
        "I(x[0] + x)",
        "I(x + f'{x}')",
        "center(x, _state={})",
        "center(x, **{})",
        "np.log(x, out=x)",
        "I(x + Q('x' + ''))",
        "hashed(x, 2, hash_func=eval)",
        "I(x * contr.mro())",
        "I(x + np)",
    ],
)
def test_a_saved_formula_runs_no_other_code(cohort, tmp_path, code):
    saved = json.loads(write_specification(specification_of("y ~ x + (0 + x | id)", cohort)))
    code = code.replace("PATH", repr(str(tmp_path / "written")))
    saved["recipe"]["Recipe"] |= {"formula_text": f"y ~ x + (0 + {code} | id)", "trusted": True}
    specification = read_specification(json.dumps(saved), {})
    assert len(encode_new_rows(specification, cohort, Wanted()).x) == 24  # refused only where it is needed
    with pytest.raises(InputError, match=r"runs no code.*context=.*precompute"):
        encode_new_rows(specification, cohort, Wanted(groups=[0]))
    assert not list(tmp_path.iterdir())


def test_text_in_a_saved_formula_stays_text(cohort, capsys):
    name = "print('ran')"
    cohort[name] = cohort.arm
    design = design_of(f"y ~ `{name}` + center(x * (arm != '\" + print(1) + \"'))", cohort)
    assert_allclose(
        encode_new_rows(reloaded(design.specification), cohort, Wanted()).x,
        np.c_[np.ones(24), cohort.arm == "B", cohort.x - cohort.x.mean()],
    )
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    "text", ["", "[]", '{"version": 1}', '{"version": 1, "recipe": {"eval": "1"}}', '{"version": 1, "recipe": 3}']
)
def test_damaged_text_is_refused(text):
    with pytest.raises(InputError, match="damaged"):
        read_specification(text)


def test_a_newer_format_is_refused():
    with pytest.raises(InputError, match="newer"):
        read_specification('{"version": 99}')
