"""A new file of a frozen fit's model has every name that the frozen file has, so the format only grows."""

import json
from pathlib import Path
from zipfile import ZipFile

import pandas as pd
import pytest
import xarray as xr

import sparselmm

FOLDER = Path(__file__).parent / "version_1"
DATA = pd.read_csv(FOLDER / "data.csv", parse_dates=["date"])
FROZEN = {
    "cohort.nc": (
        "y ~ arm + center(age) + ns(date, 2) + (1 + years | id)",
        {
            "residual": "spatial_power(years | id, nugget=0.1)",
            "weights": "w",
            "dispersion": "~ arm",
            "df": "kenward_roger",
        },
    ),
    "visits.nc": (
        "y ~ arm",
        {
            "residual": ["compound_symmetry(1 | id) + independent()", "toeplitz(visit | id, heterogeneous=True)"],
            "method": "ml",
        },
    ),
    "counts.zarr": ("count ~ years + (1 | id)", {"family": "negative_binomial"}),
}


def json_keys(value, place):
    """The path to each key. The items of a list share one path."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{place}.{key}"
            yield from json_keys(item, f"{place}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from json_keys(item, f"{place}[]")


def attribute_names(attributes, place):
    for name, value in attributes.items():
        yield f"{place}@{name}"
        if isinstance(value, str) and value.startswith(("{", "[")):
            yield from json_keys(json.loads(value), f"{place}@{name}")


def names_in(path):
    """Of the groups, the variables with their dimensions, the attributes, and the keys of those that hold JSON."""
    options = {"engine": "zarr", "consolidated": False} if path.suffix == ".zarr" else {"engine": "h5netcdf"}
    names = set()
    with xr.open_datatree(path, **options) as tree:
        for group in tree.subtree:
            names.update([group.path], attribute_names(group.attrs, group.path))
            for name, variable in group.variables.items():
                place = f"{group.path}:{name}"
                names.update([f"{place}{variable.dims}"], attribute_names(variable.attrs, place))
    return names


@pytest.mark.parametrize("name", FROZEN)
def test_a_new_file_has_every_name_of_the_frozen_one(name, tmp_path):
    frozen, new = FOLDER / name, tmp_path / f"new_{name}"
    if frozen.suffix == ".zarr":
        with ZipFile(FOLDER / f"{name}.zip") as archive:
            archive.extractall(tmp_path)
        frozen = tmp_path / name
    formula, options = FROZEN[name]
    sparselmm.fit(formula, DATA, **options).save(new)
    expected = names_in(frozen)
    assert "/model@description.rows.fingerprint" in expected
    assert sorted(expected - names_in(new)) == []
