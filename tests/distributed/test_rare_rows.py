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


def test_a_dispersion_covariate_with_few_values_in_one_partition():
    """In the first partition it tells one site from the other, as a factor would. In all the rows it does not."""
    subjects = np.arange(160) // 4
    data = pd.DataFrame({"site": subjects // 5, "y": np.random.default_rng(0).normal(size=160)})
    data.loc[data.site == 0, "y"] = 1.0
    expected = sparselmm.fit("y ~ 1", data, dispersion="~ site")
    assert_allclose(
        sparselmm.fit("y ~ 1", dd.from_pandas(data, npartitions=4), dispersion="~ site").loglik, expected.loglik
    )


@pytest.mark.parametrize("switching_back", [0, 2])
def test_separation_within_subjects_is_judged_on_all_of_them(switching_back, monkeypatch):
    monkeypatch.setattr("sparselmm.distributed.sample.SAMPLE_ROWS", 1)
    data = pd.DataFrame({"id": np.arange(300) // 5, "t": np.arange(300) % 5})
    data["y"] = (data.t > data.id % 4) != (data.id >= 60 - switching_back)
    model = {"formula": "y ~ t + (1 | id)", "family": "binomial", "nodes": 7}
    lazy = dd.from_pandas(data, npartitions=2)
    if switching_back:
        assert_allclose(sparselmm.fit(data=lazy, **model).coef, sparselmm.fit(data=data, **model).coef, rtol=1e-4)
    else:
        with pytest.raises(sparselmm.InputError, match="separation within id"):
            sparselmm.fit(data=lazy, **model)
