"""The summary of all the partitions is that of the table in memory, however little the sample shows."""

from dataclasses import replace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sparselmm.design.summary import summarise
from sparselmm.distributed.data import read_lazily
from sparselmm.model.estimation import FitRequest

OPTIONS = dict.fromkeys(
    ["weights", "dispersion", "zero_inflation", "hurdle", "censored", "trials", "subject", "visit", "cluster"]
)


def table(origin):
    """Four partitions of ten subjects. The first subject shows none of what the last partition does."""
    random = np.random.default_rng(0)
    visits = [[0, 4, 8]] * 38 + [[0, 2, 4, 6, 8, 10], [0, 30]]
    rows = pd.DataFrame([(id, week) for id, weeks in enumerate(visits) for week in weeks], columns=["id", "week"])
    x = random.integers(0, 80, len(rows)) / 8
    rows = rows.assign(x=origin + x, twice=2 * x, rare=1.0 * (rows.id == 35), y=random.normal(size=len(rows)))
    rows.loc[rows.id.between(10, 19), "y"] = np.nan  # the whole of the second partition
    rows.loc[rows.id == 25, "twice"] = np.nan
    return rows


@pytest.mark.parametrize("origin", [0, 1e9])
def test_with_a_sample_of_one_subject(origin, monkeypatch):
    monkeypatch.setattr("sparselmm.distributed.sample.SAMPLE_ROWS", 0)
    rows = table(origin)
    lazy = dd.from_map(lambda at: rows[rows.id // 10 == at], range(4), meta=rows[:0])
    formula = "y ~ x + twice + rare + (1 + week | id)"
    request = FitRequest.checked(formula, "ar1(week | id)", None, "gaussian", None, None, **OPTIONS)
    (on_dask,) = read_lazily(request, lazy, None)
    in_memory = summarise(request.variables(request.residuals[0], list(rows), None), rows)
    assert len(on_dask.summary.design.subject.levels) == 1
    assert on_dask.summary.shapes == in_memory.shapes

    found, expected = on_dask.summary.metadata, in_memory.metadata
    for metadata in (found, expected):
        assert (metadata.columns, metadata.aliased) == (("Intercept", "x", "rare"), ("twice",))
        assert metadata.n_obs == len(rows) - 33
        assert metadata.left_out == {"missing y": 30, "missing twice": 3}
        assert metadata.level_counts == {"id": 29}
        (spacing,) = metadata.spacing
        gaps = spacing["gaps"]
        assert (spacing["block_size"], gaps.shortest, gaps.step, gaps.longest) == (6, 2, 2, 30)
    assert found.notes == expected.notes
    assert_allclose(found.r_factor, expected.r_factor, rtol=1e-6)
    assert_allclose(found.groups[0].r_factor.T @ found.groups[0].r_factor, mean_squares(rows.dropna().week))
    assert_allclose(found.specification.row_space.null_space, expected.specification.row_space.null_space, atol=1e-5)
    # The two quantiles only set starts, and are averaged over the partitions.
    gaps = expected.spacing[0]["gaps"]
    assert replace(found.spacing[0]["gaps"], short=gaps.short, typical=gaps.typical) == gaps


def mean_squares(week):
    """ZᵀZ / n, for an intercept and a slope."""
    return [[1, week.mean()], [week.mean(), np.mean(week**2)]]
