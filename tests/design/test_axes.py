import numpy as np
import pandas as pd
import pytest
from design.summaries import design_of
from numpy.testing import assert_allclose, assert_array_equal

from sparselmm.design.axes import AxisRequest
from sparselmm.errors import InputError

WORDS = ["Baseline", "Week 4", "Week 12", "End"]


@pytest.mark.parametrize(
    ("labels", "categories", "ordered", "positions"),
    [
        (["V1", "V2", "V3", "V10"], None, None, [0, 1, 2, 3]),
        (["Day -14", "Day -7", "Day 0.5", "Day 2"], None, None, [0, 1, 2, 3]),
        (["V-1", "V-2", "V-3", "V-10"], None, None, [0, 1, 2, 3]),
        (["V1", "V2", "V4", "V10"], ["V1", "V10", "V2", "V3", "V4"], False, [0, 1, 3, 4]),
        (["V1", "V10", "V2", "V4"], ["V1", "V10", "V2", "V3", "V4"], True, [0, 1, 2, 4]),
        (WORDS, ["Baseline", "Week 4", "Week 8", "Week 12", "End"], False, [0, 1, 3, 4]),
        ([0, 4, 12, 100], [0, 4, 12, 100], False, [0, 1, 2, 3]),
    ],
)
def test_visit_order(cohort, on_axis, labels, categories, ordered, positions):
    visits = labels * 6 if categories is None else pd.Categorical(labels * 6, categories, ordered)
    summary = on_axis(cohort.assign(visit=visits)[::-1], "visit", reads="lags")
    (axis,) = summary.design.axes
    assert_array_equal(axis.coordinates[::-1, 0], positions * 6)
    assert axis.visits.levels.tolist() == labels
    assert_array_equal(axis.visits.codes[::-1], [0, 1, 2, 3] * 6)
    assert f"{labels[-1]} = {positions[-1]}" in summary.metadata.notes[0]


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_only_lags_need_an_evident_order(cohort, on_axis, dtype):
    data = cohort.assign(visit=WORDS * 6).astype({"visit": dtype})
    visits = on_axis(data, "visit", reads="labels").design.axes[0].visits
    assert visits.levels[visits.codes].tolist() == WORDS * 6
    with pytest.raises(InputError, match="ordered=True"):
        on_axis(data, "visit", reads="lags")


def test_numbers_are_lags_and_their_factor_is_positions(cohort, on_axis):
    assert_array_equal(on_axis(cohort, "week", reads="lags").design.axes[0].coordinates[:, 0], cohort.week)
    for coordinate, reads in [("factor(week)", "lags"), ("week", "labels")]:
        design = on_axis(cohort, coordinate, reads=reads).design
        assert_array_equal(design.axes[0].coordinates[:4, 0], [0, 1, 2, 3])
        assert design.axes[0].visits.levels.tolist() == [0, 4, 12, 100]
        assert design.rows.visit_labels(np.array([2]))[0] == "week"


@pytest.mark.parametrize(
    "hold",
    [
        lambda dates: dates,
        lambda dates: dates.dt.date,
        lambda dates: dates.dt.date.astype("date32[pyarrow]"),
        lambda dates: dates.dt.tz_localize("Europe/London"),  # the clocks change on 29 March
        lambda dates: dates - dates.min(),
    ],
)
def test_dates_and_durations_are_days(cohort, on_axis, hold):
    when = hold(pd.Timestamp("2020-03-20") + pd.to_timedelta(cohort.week, unit="D"))
    for reads in ("lags", "distances"):
        summary = on_axis(cohort.assign(when=when), "when", reads=reads)
        (axis,) = summary.design.axes
        assert_array_equal(axis.coordinates[:, 0], cohort.week)
        assert ("since 2020-03-20" in " ".join(summary.metadata.notes)) == (when.dtype.kind != "m")


def test_hours_across_a_change_of_clocks_are_elapsed_time(cohort, on_axis):
    when = pd.date_range("2020-10-24 20:00", periods=24, freq="h", tz="Europe/London")
    (axis,) = on_axis(cohort.assign(when=when), "when", reads="distances").design.axes
    assert_allclose(axis.coordinates[:, 0], np.arange(24) / 24)


def test_distances_in_several_dimensions(cohort, on_axis):
    (axis,) = on_axis(cohort, "log(x)", "week", reads="distances", group="arm:id", by="arm").design.axes
    assert_allclose(axis.coordinates, np.column_stack([np.log(cohort.x), cohort.week]))
    assert axis.visits is None
    assert (len(axis.group.levels), axis.by.levels.tolist()) == (6, ["A", "B"])


def test_a_structure_that_reads_nothing(cohort, on_axis):
    design = on_axis(cohort, "visit", reads="nothing").design
    assert design.axes[0].coordinates.shape == (24, 0)
    assert design.rows.visit_labels(np.array([3, 0]))[1].tolist() == ["V10", "V1"]
    assert len(on_axis(cohort, "visit", reads="nothing", needs_levels=True).design.axes[0].visits.levels) == 4
    assert on_axis(cohort, reads="nothing", group=None, by="visit").design.subject is None


def test_the_subject_is_the_residuals_group_before_the_largest(cohort):
    formula, request = "y ~ (1 | arm) + (1 | id)", AxisRequest("shape", (), "arm", None, "nothing", False, True)
    design = design_of(formula, cohort, axes=[request])
    assert design.subject is design.axes[0].group is design.groups[0].factor
    assert design_of(formula, cohort).subject.name == "id"
    assert design_of(formula, cohort, subject="visit").subject.name == "visit"


@pytest.mark.parametrize(
    ("coordinates", "options", "message"),
    [
        (["x"], {"reads": "lags"}, "spatial_power"),
        (["text"], {"reads": "lags"}, r"factor\(text\)"),
        (["text"], {"reads": "distances"}, "time 'text' must be numbers"),
        (["factor(week)"], {"reads": "distances"}, "not labels"),
        (["week + x"], {"reads": "distances"}, r"write week, x; for the second write I\(week \+ x\)"),
        (["week", "x"], {"reads": "labels"}, "lies on one column"),
        ([], {"reads": "distances"}, "needs a column"),
        ([], {"reads": "nothing", "needs_levels": True}, "needs a column"),
        (["wek"], {"reads": "lags"}, "Did you mean 'week'"),
        (["date"], {"reads": "distances", "stationary": False}, "holds dates"),
        (["week - 1"], {"reads": "distances", "stationary": False}, "negative at rows 0, 4"),
        (["week"], {"reads": "lags", "by": "visit"}, "by=visit changes inside id 11, 12"),
        (["week"], {"reads": "lags", "by": "arm", "group": None}, "Give it a group"),
        (["week"], {"reads": "lags", "group": "id + arm"}, "several groups"),
    ],
)
def test_bad_axes(cohort, on_axis, coordinates, options, message):
    data = cohort.assign(text=cohort.week.astype(str), date=pd.to_datetime(cohort.week, unit="D"))
    with pytest.raises(InputError, match=message):
        on_axis(data, *coordinates, **options)
