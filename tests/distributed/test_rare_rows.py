"""What shows in one row of many, which is no extreme and which the sample lacks."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sparselmm

RANDOM = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RANDOM.normal(size=2000), "y": RANDOM.normal(size=2000), "site": np.arange(2000) % 7})
DATA.loc[1234, "x"] = 0


def test_a_response_that_leaves_its_fixed_terms_in_one_row():
    exact = DATA.assign(y=2 * DATA.x + DATA.site)
    nearly = exact.assign(y=exact.y.mask(exact.x == 0, 3.5))
    fit = sparselmm.fit("y ~ factor(site) + x", dd.from_pandas(nearly, 3))
    x = np.column_stack([np.eye(7)[nearly.site], nearly.x])
    assert_allclose(fit.covariance_parameters().estimate, np.linalg.lstsq(x, nearly.y)[1] / (2000 - 8), rtol=1e-5)
    with pytest.raises(sparselmm.InputError, match="fit the response 'y' exactly"):
        sparselmm.fit("y ~ factor(site) + x", dd.from_pandas(exact, 3))


def filled(x, site):
    return x.mask(x == 0, x.groupby(site).transform("mean"))


def test_a_function_that_fills_one_row_from_its_group():
    formula = "y ~ filled(x, site)"
    with pytest.raises(sparselmm.InputError, match="depends on the other rows"):
        sparselmm.fit(formula, dd.from_pandas(DATA, 3))
    with pytest.raises(sparselmm.InputError, match="depends on the other rows"):
        sparselmm.fit(formula, DATA).predict(DATA[1230:1240])
