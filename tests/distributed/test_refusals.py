import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import sparselmm
from sparselmm import InputError

PLAIN = "y ~ time + (1 | id)"


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ time + (1 | id) + (1 | visit)", {}, "visit and id cross"),
        ("y ~ time + (1 | site)", {"residual": "ar1(id | visit)"}, "cross"),
        (PLAIN, {"cluster": "visit"}, "cross"),
        (PLAIN, {"residual": "exponential(time)"}, "one block of all the rows"),
        ("y ~ cr(time, df=3) + (1 | id)", {}, "precompute the column"),
        ("y ~ scale(time, center=age) + (1 | id)", {}, "constant settings"),
        ("y ~ I(time - time.mean()) + (1 | id)", {}, "depends on the other rows"),
        ("y ~ tiem + (1 | id)", {}, "time"),
        ("y ~ ns(time) + (1 | id)", {}, "either df"),
    ],
)
def test_models(cohort, split, formula, options, message):
    with pytest.raises(InputError, match=message):
        sparselmm.fit(formula, split(cohort)[1], **options)


def test_labels_that_recur_in_another_partition_cross(cohort, split):
    """Inside each partition these are nested."""
    lazy = split(cohort.assign(site=cohort.id // 30, ward=cohort.id % 30))[1]
    with pytest.raises(InputError, match="write site:ward"):
        sparselmm.fit("y ~ time + (1 | site) + (1 | ward)", lazy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.assign(visit=rows.visit.mask(rows.id == 61, rows.visit // 2)), "two rows at one visit"),
        (lambda rows: rows.assign(time=rows.time.mask(rows.id == 61, np.inf)), "infinite"),
        (lambda rows: rows.assign(y=np.nan), "no rows"),
    ],
)
def test_faults_in_one_subject(cohort, split, change, message):
    with pytest.raises(InputError, match=message):
        sparselmm.fit(PLAIN, split(change(cohort))[1], residual="ar1(visit | id)")


def test_labels_that_differ_in_case_meet(cohort, split):
    lazy = split(cohort.assign(name=("s" + cohort.id.astype(str)).mask(cohort.id == 100, "S1")))[1]
    with pytest.raises(InputError, match="differ only in case"):
        sparselmm.fit("y ~ time + (1 | name)", lazy)


def test_results(cohort, split):
    lazy = split(cohort)[1]
    fit = sparselmm.fit(PLAIN, lazy)
    for result, message in [
        (fit.matrices, "stay in their partitions"),
        (fit.variogram, "stay in their partitions"),
        (lambda: fit.residuals("deviance"), "kind must be"),
        (lambda: fit.marginal_covariance(-1), "No fitted row has id=-1"),
        (lambda: fit.predict(lazy), "must be in memory"),
        (lambda: fit.predict(pd.DataFrame({"time": [1.0]})), "id"),
        (lambda: fit.fixed_effects(covariance="empirical", cluster="site"), "Refit with cluster='site'"),
    ]:
        with pytest.raises(InputError, match=message):
            result()


def test_the_library_does_not_import_dask():
    subprocess.run([sys.executable, "-c", "import sys, sparselmm; assert 'dask' not in sys.modules"], check=True)
