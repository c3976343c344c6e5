"""Fits on schedulers with more than one thread or process."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
import xarray as xr
from distributed import Client, LocalCluster

import sparselmm
from sparselmm.covariance import Variance
from sparselmm.distributed.rows import ChunksOnDask


def test_a_worker_dies_during_the_fit(cohort, split, monkeypatch):
    class Decay(sparselmm.CovarianceStructure):
        variance = Variance()
        noise = Variance()

        def covariance(self, points):
            return self.variance * np.exp(-points.distance) + self.noise * (points.distance == 0)

    def halved(values):
        return values / 2

    (rows, lazy), formula, residual = split(cohort, "scattered"), "y ~ halved(time) + (1 | id)", Decay().on("time | id")
    expected, passes, original = sparselmm.fit(formula, rows, residual=residual), [], ChunksOnDask.sum
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 2, "threads_per_worker": 2}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # with no dashboard it still takes a port
    with dask.config.set(scheduler=None), LocalCluster(**options) as cluster, Client(cluster) as client:
        processes = client.run(os.getpid)

        def eventful(source, function):
            passes.append(function)
            if len(passes) == 4:  # between two passes that share their factors
                address = next(iter(client.who_has(client.futures_of(source._kept[-1])).values()))[0]
                os.kill(processes[address], signal.SIGKILL)
            return original(source, function)

        monkeypatch.setattr(ChunksOnDask, "sum", eventful)
        found = sparselmm.fit(formula, lazy, residual=residual)
        assert len(passes) > 4 and set(client.run(os.getpid).values()) != set(processes.values())
        assert found.loglik == pytest.approx(expected.loglik, rel=1e-8)
        assert found.residual_structure.variance == pytest.approx(expected.residual_structure.variance, rel=1e-4)
        np.testing.assert_allclose(found.fitted(), expected.fitted(), atol=1e-4)


def test_passes_at_once_on_the_same_partitions(cohort, split):
    (rows, lazy), formula = split(cohort), "y ~ time + (1 | id)"
    options = [{"df": "kenward_roger"}, {"covariance": "empirical"}, {"covariance": "jackknife"}, {}]
    with dask.config.set(scheduler="threads"), ThreadPoolExecutor(4) as pool:
        found, expected = (sparselmm.fit(formula, data, residual="ar1(visit | id)") for data in (lazy, rows))
        for table, own in zip(pool.map(lambda own: found.fixed_effects(**own), options), options, strict=True):
            xr.testing.assert_allclose(table, expected.fixed_effects(**own), rtol=1e-3, atol=1e-5)
