"""Fits that do not hold their rows are compared where their fingerprints agree."""

import dask.dataframe as dd
import numpy as np
import pytest
from storage.saved import reloaded, trial

import sparselmm
from sparselmm import InputError

DATA = trial()
INTERCEPTS, SLOPES = "y ~ years + (1 | id)", "y ~ years + (1 + years | id)"


@pytest.mark.parametrize("where", ["file", "dask"])
def test_criteria_are_those_of_the_fits_in_memory(where, tmp_path):
    smaller, larger = sparselmm.fit(INTERCEPTS, DATA), sparselmm.fit(SLOPES, DATA)
    bare = reloaded(larger, tmp_path) if where == "file" else sparselmm.fit(SLOPES, dd.from_pandas(DATA, 2))
    found = sparselmm.compare(smaller, bare)
    np.testing.assert_allclose(found.aic, [2 * 4 - 2 * smaller.loglik, 2 * 6 - 2 * larger.loglik])
    assert found.p_value.isnull().all()
    assert found.reference[1] == "a test needs the rows"


@pytest.mark.parametrize(
    ("formula", "data", "method"),
    [
        (SLOPES, DATA[1:], "ml"),
        (SLOPES, DATA.assign(y=DATA.y[::-1].to_numpy()), "ml"),
        ("I(2 * y) ~ years + (1 | id)", DATA, "ml"),
        ("y ~ I(years**2) + (1 | id)", DATA, "reml"),
        ("y ~ years + offset(years**2) + (1 | id)", DATA, "reml"),
    ],
)
def test_other_data_are_refused(formula, data, method, tmp_path):
    bare = reloaded(sparselmm.fit(INTERCEPTS, DATA, method=method), tmp_path)
    with pytest.raises(InputError, match=r"load\(path, data="):
        sparselmm.compare(bare, sparselmm.fit(formula, data, method=method))
