import pytest
import xarray as xr

import sparselmm


@pytest.mark.parametrize(
    ("formula", "family"),
    [("y ~ time + (1 + time | id, by=dose)", "gaussian"), ("count ~ time + (1 | id, by=arm)", "poisson")],
)
def test_a_g_for_each_stratum(cohort, split, assert_same_fit, formula, family):
    rows, lazy = split(cohort, "empty")
    found, expected = (sparselmm.fit(formula, data, family=family) for data in (lazy, rows))
    assert_same_fit(found, expected)
    effects = found.random_effects().compute().set_xindex("id").sortby("id")
    xr.testing.assert_allclose(effects["estimate"], expected.random_effects()["estimate"], atol=1e-4)
