import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from design.summaries import design_of, metadata_of, summary_of
from numpy.testing import assert_array_equal

from sparselmm.design.grid import to_grid
from sparselmm.errors import InputError

FORMULA = "y ~ arm + visit + x + (1 | id)"


@pytest.mark.parametrize(
    "hold",
    [
        pl.from_pandas,
        lambda d: pl.from_pandas(d[::-1]).cast({"arm": pl.Categorical}).reverse(),
        lambda d: pl.from_pandas(d).cast({"visit": pl.Enum(["V0", "V1", "V2", "V3", "V10"])}),
        pa.Table.from_pandas,
        lambda d: d.to_dict("list"),
        lambda d: d.to_xarray(),
        lambda d: d.astype({"arm": "category"}).to_xarray(),
        lambda d: d.set_index(["id", "visit"]),
        lambda d: d.set_index("id").to_xarray(),
        lambda d: to_grid(d, "id", "visit"),
        lambda d: to_grid(pl.from_pandas(d), "id", "visit"),
        lambda d: to_grid(d.to_xarray(), "id", "visit"),
        lambda d: to_grid(d, "id", "visit").stack(row=["id", "visit"]),
    ],
)
def test_every_container_gives_the_same_arrays(cohort, hold):
    cohort.loc[5, "y"] = np.nan
    design = pickle.loads(pickle.dumps(design_of(FORMULA, hold(cohort))))
    used = cohort.dropna()
    dummies = [used.visit == visit for visit in ("V2", "V3", "V10")]
    assert_array_equal(design.x, np.column_stack([np.ones(23), used.arm == "B", *dummies, used.x]))
    assert_array_equal(design.subject.levels[design.subject.codes], used.id)
    assert_array_equal(design.rows.label(design.response, "y").values.ravel(), cohort.y)


def test_results_return_to_the_inputs_rows(cohort):
    data = cohort.sample(frac=1, random_state=0).set_axis(list("abcdefghijkl") * 2)
    data.iloc[1, data.columns.get_loc("x")] = np.nan
    design = design_of(FORMULA, data, visit="week")
    result = design.rows.label(design.response[:, None] * [1, 2], "draws", {"draw": [7, 8]})
    assert (result.name, result.dims) == ("draws", ("obs", "draw"))
    assert_array_equal(result.sel(draw=8), 2 * data.y.mask(data.x.isna()))
    for name, expected in {"obs": data.index, "id": data.id, "week": data.week}.items():
        assert_array_equal(result[name], expected)
    assert design.rows.describe(np.array([1])) == f"row 'c' (id={data.id.iloc[2]}, week={data.week.iloc[2]})"
    name, labels = design_of(FORMULA, data).rows.visit_labels(np.array([0, 1]))
    assert (name, labels.tolist()) == ("obs", ["a", "c"])


@pytest.fixture
def grid():
    y = np.random.default_rng(0).normal(size=(3, 4))
    y[:, 1] = y[0, 2] = np.nan
    variables = {"y": (("id", "visit"), y), "site": ("id", ["N", "S", "S"]), "week": ("visit", [0, 4, 8, 12])}
    return xr.Dataset(variables, {"id": [7, 8, 9], "visit": ["Start", "Early", "Late", "End"]})


@pytest.mark.parametrize("order", [("id", "visit"), ("visit", "id")])
def test_a_grid_in_either_order(grid, on_axis, order):
    design = on_axis(grid.transpose(*order), "visit", reads="lags").design
    assert design.axes[0].visits.levels.tolist() == ["Start", "Late", "End"]
    positions = design.rows.label(design.axes[0].coordinates[:, 0], "position")
    assert_array_equal(positions, np.where(grid.y.notnull(), [0, 1, 2, 3], np.nan))
    design = design_of("y ~ week + (1 | site)", grid.transpose(*order))
    assert design.subject.name == "id"
    xr.testing.assert_equal(design.rows.label(design.response, "y"), grid.y)
    assert design_of("y ~ 1", grid.transpose(*order), visit="visit").subject.name == "id"
    assert design.rows.describe(np.array([0])) in ("cell (id=7, visit='Start')", "cell (visit='Start', id=7)")


def test_a_grid_with_three_dimensions(grid):
    grid["y"] = grid.y * xr.DataArray([1, 2], {"outcome": ["a", "b"]})
    design = design_of("y ~ outcome + (1 | id)", grid)
    xr.testing.assert_equal(design.rows.label(design.response, "y"), grid.y)
    with pytest.raises(InputError, match="'y' lies along 'id', but the response does not"):
        summary_of("week ~ y", grid)


def test_to_grid_knows_constants_at_missed_visits(cohort):
    grid = to_grid(cohort.drop(index=[1, 23]).sample(frac=1, random_state=0), "id", "visit")
    assert grid.visit.values.tolist() == ["V1", "V2", "V3", "V10"]
    assert (grid.arm.dims, grid.week.dims, grid.y.dims) == (("id",), ("visit",), ("id", "visit"))
    assert_array_equal(grid.week, [0, 4, 12, 100])
    assert_array_equal(grid.y.values.ravel(), cohort.y.mask(cohort.index.isin([1, 23])))


@pytest.mark.parametrize(
    ("labels", "schedule", "ordered"),
    [("abde", "abcde", True), ("edba", "edcba", False), ([0, 4, 12, 16], [0, 4, 8, 12, 16], False)],
)
def test_to_grid_keeps_declared_visits(cohort, on_axis, labels, schedule, ordered):
    grid = to_grid(cohort.assign(visit=pd.Categorical(list(labels) * 6, list(schedule), ordered)), "id", "visit")
    assert_array_equal(on_axis(grid, "visit", reads="lags").design.axes[0].coordinates[:4, 0], [0, 1, 3, 4])


def test_to_grid_of_a_long_result(cohort):
    design = design_of(FORMULA, cohort[:-1], visit="visit")
    grid = to_grid(design.rows.label(design.response[:, None] * [1, 2], "y", {"draw": [0, 1]}), "id", "visit")
    assert (grid.name, grid.dims) == ("y", ("id", "visit", "draw"))
    assert_array_equal(grid.sel(draw=1).values.ravel(), [*(2 * cohort.y[:-1]), np.nan])


def test_to_grid_refuses_two_rows_in_a_cell(cohort):
    with pytest.raises(InputError, match=r"several for \(11, 'V2'\)"):
        to_grid(pd.concat([cohort, cohort[1:2]]), "id", "visit")
    with pytest.raises(InputError, match="Did you mean 'visit'"):
        to_grid(cohort, "id", "vist")


@pytest.mark.parametrize("levels", [["none", "mild", "grave"], [3, 1, 2]])
def test_a_category_on_both_dimensions_keeps_its_order(cohort, levels, tmp_path):
    cohort["pain"] = pd.Categorical.from_codes(np.arange(24) % 3, levels, ordered=True)
    grid = to_grid(cohort[1:], "id", "week")
    grid.to_netcdf(tmp_path / "grid.nc")
    for data in (grid, grid.transpose(), grid.isel(week=1), xr.load_dataset(tmp_path / "grid.nc")):
        assert metadata_of("y ~ pain", data).columns[1:] == tuple(f"pain[T.{level}]" for level in levels[1:])
    changed = grid.assign(pain=grid.pain.copy(data=grid.x))
    assert metadata_of("y ~ pain", changed).columns == ("Intercept", "pain")
