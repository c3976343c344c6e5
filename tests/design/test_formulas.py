import math
import pickle

import numpy as np
import pandas as pd
import pytest
from design.summaries import design_of, metadata_of, summary_of
from formulaic import model_matrix
from numpy.testing import assert_allclose, assert_array_equal

from sparselmm.errors import InputError


@pytest.mark.parametrize(
    "terms",
    [
        "1",
        "x * week",
        "0 + x:week + 2:x",
        "arm * x",
        "0 + arm + log(x)",
        "x - 1",
        "(arm + x + week)**2",
        "C(week) + center(x)",
        "C(arm, contr.sum) + C(week, contr.treatment(12))",
        "bs(x, df=4) + poly(week, 2)",
        "scale(x):arm + {x * x}",
        "I(arm == 'B') + np.sin(x)",
        "I((x > 9) | (week > 5))",
    ],
)
def test_fixed_terms_are_formulaics(cohort, terms):
    expected = model_matrix(terms, cohort)
    summary = pickle.loads(pickle.dumps(summary_of(f"y ~ {terms} + (1 | id)", cohort)))
    assert summary.metadata.columns == tuple(expected.columns)
    assert summary.design.x.dtype == np.float64
    assert_allclose(summary.design.x, expected.to_numpy(float), atol=1e-14)


def test_no_fixed_columns(cohort):
    summary = summary_of("y ~ 0 + (1 | id)", cohort)
    assert summary.design.x.shape == (24, 0)
    assert_allclose(summary.metadata.r_factor, [[np.linalg.norm(cohort.y)]])


def test_arithmetic_as_an_r_user_means_it(cohort):
    design = design_of("y - x ~ I(2 * week^2 + 1) + sqrt(x) + offset(log(x)) - offset(week)", cohort)
    assert_allclose(design.response, cohort.y - cohort.x)
    assert_allclose(design.offset, np.log(cohort.x) - cohort.week)
    assert_allclose(design.x[:, 1:], np.column_stack([2 * cohort.week**2 + 1, cohort.x**0.5]))


def test_natural_spline_spans_the_truncated_power_basis(cohort):
    x = cohort.x.to_numpy()
    knots = np.quantile(x, [0, 1 / 3, 2 / 3, 1])
    d = [(np.maximum(x - k, 0) ** 3 - np.maximum(x - knots[-1], 0) ** 3) / (knots[-1] - k) for k in knots[:-1]]
    textbook = np.column_stack([np.ones(24), x, d[0] - d[2], d[1] - d[2]])
    matrix = design_of("y ~ ns(x, df=3)", cohort).x
    assert matrix.shape == (24, 4)
    assert_allclose(matrix @ np.linalg.lstsq(matrix, textbook)[0], textbook, atol=1e-9)


@pytest.mark.parametrize("name", ["a b", "a.b", "größe", "µg", "class", "2nd", "a|b", "a:b (c", "it's", "a^2~"])
def test_backticks_work_everywhere(cohort, on_axis, name):
    data = cohort.rename(columns={"x": name, "id": f"{name} id", "y": f"{name} y"}).assign(y=cohort.y)
    x, group = f"`{name}`", f"`{name} id`"
    formula = f"`{name} y` ~ {x} + center(log({x} * {x})) + offset({x}) + ({x} | {group})"
    summary = summary_of(formula, data, dispersion=f"~ {x}", weights=x, subject=f"{name} id")
    design = summary.design
    logs = 2 * np.log(cohort.x)
    assert summary.metadata.columns[1] == design.groups[0].columns[1] == summary.metadata.dispersion.names[0] == name
    assert "quoted" not in summary.metadata.columns[2]
    assert_allclose(design.x[:, 2], logs - logs.mean())
    assert design.subject is design.groups[0].factor
    assert design.subject.name == f"{name} id"
    assert_array_equal(on_axis(data, x, reads="distances", group=group).design.axes[0].coordinates[:, 0], cohort.x)


def test_keywords_and_dots_need_no_backticks_outside_code(cohort):
    data = cohort.rename(columns={"id": "class", "x": "body.mass"})
    design = design_of("y ~ body.mass + log(Q('body.mass')) + (1 | class)", data)
    assert_allclose(design.x[:, 2], np.log(cohort.x))
    assert design.subject.name == "class"


def test_callers_names(cohort):
    context = {"half": lambda x: x / 2, "shift": 3, "week": 0, "log": math.log, "scale": 2}
    data = cohort.assign(center=cohort.arm)
    design = design_of("y ~ half(week + shift) + log(x) + scale(x) + center:center(x)", data, context=context)
    assert_allclose(design.x[:, 1], (cohort.week + 3) / 2)
    assert_allclose(design.x[:, 3], (cohort.x - cohort.x.mean()) / cohort.x.std())
    pickle.dumps(design)
    with pytest.raises(InputError, match="no column 'shift'"):
        summary_of("y ~ shift", cohort, context=context)
    with pytest.raises(InputError, match="Make it a column"):
        summary_of("y ~ I(x * z)", cohort, context={"z": cohort.y})


def test_random_terms(cohort):
    formula = "y ~ (week | id) + x + (1 + x || id) - 1 + ar1(0 + visit | arm, heterogeneous=True, rho=-0.5)"
    summary = summary_of(formula, cohort)
    by_id, by_arm = summary.metadata.groups
    slope, diagonal = by_id.terms
    (serial,) = by_arm.terms
    assert summary.metadata.columns == ("x",)
    assert [term.structure for term in (slope, diagonal, serial)] == ["unstructured", "diagonal", "ar1"]
    assert slope.columns == ("Intercept", "week")
    group = summary.design.groups[0]
    assert_array_equal(group.z, np.column_stack([np.ones(24), cohort.week, np.ones(24), cohort.x]))
    assert group.factor is summary.design.subject
    assert group.factor.levels.tolist() == [11, 12, 13, 14, 15, 16]
    assert serial.options == "heterogeneous=True, rho=-0.5"
    assert serial.columns == ("visit[V1]", "visit[V2]", "visit[V3]", "visit[V10]")


@pytest.mark.parametrize(
    ("relabel", "positions"),
    [
        (lambda visit: visit, [0, 1, 2, 3]),
        (lambda visit: visit.astype("category"), [0, 3, 1, 2]),
        (lambda visit: pd.Categorical(visit, ["V0", "V1", "V2", "V3", "V4", "V10"]), [1, 2, 3, 5]),
        (lambda visit: visit.replace("V1", "Baseline"), None),
    ],
)
def test_positions_of_a_factors_columns(cohort, relabel, positions):
    (group,) = metadata_of("y ~ ar1(0 + visit | id)", cohort.assign(visit=relabel(cohort.visit))).groups
    (term,) = group.terms
    assert (term.positions if positions is None else term.positions.tolist()) == positions


def test_nested_groups(cohort):
    outer, inner = design_of("y ~ (1 | arm/id) + (0 + x | id:arm)", cohort).groups.values()
    assert (outer.factor.name, inner.factor.name) == ("arm", "arm:id")
    assert inner.factor.levels[inner.factor.codes].tolist() == (cohort.arm + ":" + cohort.id.astype(str)).tolist()
    assert len(inner.factor.levels) == 6
    assert inner.columns == ("Intercept", "x")  # id:arm is the same grouping


def test_colons_in_labels_merge_no_pairs(cohort):
    data = cohort.assign(a=np.repeat(["1:A", "1"], 12), b=np.repeat(["B", "A:B"], 12))
    group = design_of("y ~ (1 | a:b)", data).groups[0].factor
    assert len(set(group.codes)) == len(set(group.levels)) == 2


def test_nesting_counts_only_the_pairs_that_occur():
    a = np.arange(50_000, dtype=np.int32)
    inner = design_of("y ~ (1 | a/b)", {"a": a, "b": a[::-1], "y": np.sin(a)}).groups[1].factor
    assert_array_equal(inner.codes, a)
    assert inner.levels[-1] == "49999:0"


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y", "needs a response"),
        ("~ x", "needs a response"),
        ("y ~ ", "needs a response"),
        ("y ~ x ~ week", "one ~"),
        ("y ~ x +", "Cannot read"),
        ("y ~ x week", "Cannot read"),
        ("y ~ .", "Cannot read"),
        ("y ~ log(x +)", "Cannot read"),
        ("y ~ (1 | id", "brackets"),
        ("y ~ x)(", "brackets"),
        ("y ~ `x", "backtick"),
        ("y ~ x | id", "stands in brackets"),
        ("y ~ x * (1 | id)", "Cannot read"),
        ("y ~ x - (1 | id)", "subtracted"),
        ("y ~ (1 | )", "not a group"),
        ("y ~ (1 | 1)", "not a group"),
        ("y ~ ( | id)", "needs its terms"),
        ("y ~ (1 | id | arm)", "one bar"),
        ("y ~ (0 | id)", "no columns"),
        ("y ~ ar1(x || id)", "two structures"),
        ("y ~ week^2", r"I\(week\*\*2\)"),
        ("y ~ (1 + log(x)**2 | id)", r"I\(log\(x\)\*\*2\)"),
        ("y ~ wek", "Did you mean 'week'"),
        ("y ~ np.log(X)", "Did you mean 'x'"),
        ("y ~ (1 | ID)", "Did you mean 'id'"),
        ("y ~ log(time)", "no column 'time'"),
        ("y ~ tanh(x)", r"np\.tanh"),
        ("y ~ log(2)", "uses no column"),
        ("y ~ np.mean(x)", "one value for each"),
        ("y ~ log(arm)", "'arm' must be numbers"),
        ("y ~ arm:offset(x)", "term of its own"),
        ("y ~ log(week)", r"log\(week\) is infinite at rows 0, 4, 8, 12 and 2 more"),
        ("y ~ sqrt(week - 1)", r"undefined \(NaN\) at rows 0, 4"),
        ("y ~ factor(week, levels=[0, 4])", "lack 12, 100"),
        ("y ~ C(arm, contr.treatment('Z'))", "Cannot encode"),
        ("y ~ ns(week, df=9)", "knots"),
        ("poly(y, 2) ~ x", "several columns"),
        ("arm ~ x", "response 'arm' must be numbers"),
        (None, "comes first"),
    ],
)
def test_bad_formulas(cohort, formula, message):
    with pytest.raises(InputError, match=message):
        summary_of(formula, cohort)
