import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    """With few subjects drawn at random, the sample has every level only through its representative rows."""
    monkeypatch.setattr("sparselmm.distributed.sample.SAMPLE_ROWS", 60)
    with dask.config.set(scheduler="sync"):
        yield


@pytest.fixture(scope="session")
def cohort():
    """Subjects in sites, with skipped visits, missing values and a level that one subject has."""
    random, subjects = np.random.default_rng(3), 120
    rows = pd.DataFrame({"id": np.repeat(np.arange(subjects), 5), "visit": np.tile(np.arange(5), subjects)})
    rows["site"] = rows.id // 8
    rows["week"] = "W" + (4 * rows.visit).astype(str)
    rows["time"] = rows.visit + random.uniform(0, 0.6, len(rows))
    rows["date"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rows.id + 30 * rows.visit, "D")
    rows["arm"] = np.where(rows.id == 77, "rare", np.array(["a", "b"])[rows.id % 2])
    rows["dose"] = (rows.id % 3).astype(float)
    rows["age"] = random.normal(50, 10, subjects)[rows.id]
    rows["w"] = random.uniform(0.5, 2, len(rows))
    errors = random.normal(size=(subjects, 5)) @ np.linalg.cholesky(0.5 ** np.abs(np.arange(5) - np.c_[:5])).T
    lines = random.normal(size=(subjects, 2))[rows.id]
    mean = 0.3 * rows.time + 0.5 * (rows.arm == "b") + lines[:, 0] + random.normal(size=15)[rows.site]
    rows["y"] = mean + 0.5 * lines[:, 1] * rows.time + errors.ravel()
    rows["event"] = np.where(mean - 1 + random.logistic(size=len(rows)) > 0, "yes", "no")
    rows["count"] = random.poisson(np.exp(mean / 2) * random.gamma(3, 1 / 3, len(rows)))
    rows.loc[random.random(len(rows)) < 0.04, "y"] = np.nan
    rows.loc[random.random(len(rows)) < 0.02, "age"] = np.nan
    return rows[random.random(len(rows)) < 0.9].reset_index(drop=True)


@pytest.fixture(scope="session")
def split():
    """Divides a table among partitions in one of several ways. Gives the rows in their new order too."""

    def divide(rows, how="whole"):
        starts = np.flatnonzero(rows.id.diff() != 0)
        cuts = {
            "one": [],
            "whole": starts[[len(starts) // 4, len(starts) // 2]],
            "empty": [0, starts[1], starts[1], starts[len(starts) // 2], len(rows)],
            "split": [starts[9] + 1, starts[len(starts) // 2] + 1],
            "scattered": [0, 1, len(rows) // 3, len(rows) // 3],
        }[how]
        rows = rows.sample(frac=1, random_state=0) if how == "scattered" else rows
        pieces = [rows.iloc[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(rows)], strict=True)]
        return rows, dd.from_delayed([dask.delayed(piece) for piece in pieces], meta=rows.iloc[:0])

    return divide


@pytest.fixture(scope="session")
def assert_same_fit():
    def check(found, expected):
        assert found.loglik == pytest.approx(expected.loglik, rel=1e-8)
        assert (found.n_obs, found.singular) == (expected.n_obs, expected.singular)
        assert found.n_covariance_parameters == expected.n_covariance_parameters
        assert found.summary().facts[:-1] == expected.summary().facts[:-1]
        assert found.summary().notes == expected.summary().notes
        xr.testing.assert_allclose(found.coef, expected.coef, rtol=1e-5, atol=1e-6)
        xr.testing.assert_allclose(found.fixed_effects(), expected.fixed_effects(), rtol=1e-3, atol=1e-5)
        tables = (fit.covariance_parameters()[["estimate", "std_error"]] for fit in (found, expected))
        xr.testing.assert_allclose(*tables, rtol=1e-3, atol=1e-5)

    return check
