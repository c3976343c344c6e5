"""No subject's label or value reaches a file."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from storage.saved import assert_alike, reloaded, trial

import sparselmm

DATA = trial().assign(id=lambda data: pd.Categorical(data.id), sample=lambda data: "tube" + data.index.astype(str))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ arm + age + years + (1 + years | site:id)", {"covariance": "jackknife", "dispersion": "~ w"}),
        ("y ~ center(age) + (1 | id)", {"residual": ["compound_symmetry(1 | id)", "spatial_power(years | id)"]}),
        ("y ~ arm", {"residual": "compound_symmetry(years | id)", "weights": "w"}),
        ("y ~ arm", {"residual": "compound_symmetry(sample | id)"}),
        ("count ~ years + offset(log(w)) + (1 | id)", {"family": "poisson"}),
    ],
)
def test_the_bytes_and_the_arrays_show_no_subject(formula, options, tmp_path):
    fit = sparselmm.fit(formula, DATA, **options)
    loaded, path = reloaded(fit, tmp_path), tmp_path / "fit.nc"
    content, values = path.read_bytes(), DATA[["y", "years", "age", "w"]].values.ravel()
    assert b"patient" not in content and b"tube" not in content
    assert not [value for value in values if value.tobytes() in content or str(value)[:11].encode() in content]
    with xr.open_datatree(path, engine="h5netcdf") as tree:
        arrays = [array.values for node in tree.subtree for array in node.variables.values()]
    assert not {len(DATA), DATA.id.nunique()} & {size for array in arrays for size in array.shape}
    numbers = np.concatenate([array.ravel() for array in arrays if array.dtype.kind == "f"])
    assert not np.isclose(numbers[:, None], values, rtol=1e-10, atol=0).any()
    assert_alike(loaded, fit, lambda fit: fit.forecast(DATA[DATA.week == 4], DATA[DATA.week < 4]))


@pytest.mark.parametrize(
    ("formula", "residual"),
    [
        ("y ~ id + years", "spatial_power(years | id)"),
        ("y ~ years + (1 | id)", "independent(by=id)"),
        ("y ~ years + (1 | id)", "diagonal(factor(id))"),
    ],
)
def test_a_model_with_a_parameter_for_each_subject_is_refused(formula, residual, tmp_path):
    fit = sparselmm.fit(formula, DATA[:15], residual=residual)
    with pytest.raises(sparselmm.InputError, match="for each id, and a saved fit holds no subject's label"):
        fit.save(tmp_path / "fit.nc")
    assert not list(tmp_path.iterdir())
