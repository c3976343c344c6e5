"""Fits from Parquet on two workers of 2 GB each, beside the time per row of a fit in memory.

python -m benchmarks.out_of_core [--scale 0.1] [slope] [power]
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

from benchmarks import datasets
from benchmarks.workloads import WORKLOADS

# Millions of rows in all; and the scale at which datasets.py makes about a million.
SIZES = {"slope": (50, 1.0), "power": (10, 5.0)}
FILE_ROWS = 500_000
WORKERS, MEMORY = 2, "2GB"


def write(name: str, scale: float, folder: Path) -> None:
    """A file at a time, each with its own subjects."""
    millions, unit = SIZES[name]
    files, first = max(round(millions * scale * 1e6 / FILE_ROWS), WORKERS), 0
    for number in range(files):
        rows = getattr(datasets, name)(np.random.default_rng([datasets.SEED, number]), unit * millions * scale / files)
        rows["subject"] += first
        first = rows["subject"].max() + 1
        rows.to_parquet(folder / f"{number:05}.parquet")


def timed_fit(name: str, data):
    """From the data to standard errors."""
    import sparselmm

    model, start = WORKLOADS[name].model, perf_counter()
    fit = sparselmm.fit(model.formula, data, residual=model.residual, progress=False)
    fit.fixed_effects(df="asymptotic")
    return perf_counter() - start, fit.n_obs


def in_memory(name: str) -> float:
    """Seconds per row, on a million rows."""
    rows = datasets.load(name, SIZES[name][1])
    return median([timed_fit(name, rows)[0] for _ in range(4)][1:]) / len(rows)


def on_cluster(name: str, folder: Path) -> tuple[float, int, float, float]:
    """Seconds, rows, and the peak megabytes of the client and of the largest worker."""
    import dask.dataframe as dd
    from distributed import Client, LocalCluster

    options = {"n_workers": WORKERS, "threads_per_worker": 1, "memory_limit": MEMORY}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # with no dashboard it still takes a port
    with LocalCluster(host="127.0.0.1", dashboard_address=None, **options) as cluster, Client(cluster) as client:
        workers = set(client.nthreads())
        timed_fit(name, dd.from_pandas(datasets.load(name, 0.01).set_index("subject"), WORKERS))  # to warm up
        seconds, rows = timed_fit(name, dd.read_parquet(folder))
        peaks = client.run(peak_megabytes)
        if set(peaks) != workers:
            sys.exit(f"{name}: a worker ran out of memory and was restarted")
        return seconds, rows, peak_megabytes(), max(peaks.values())


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def apart(function, *arguments):
    """In a process of its own, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(SIZES)}; by default both")
    parser.add_argument("--scale", type=float, default=1.0, help="the share of the full number of rows")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(SIZES):
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    print("| workload | rows | seconds | µs per row | in memory | ratio | client, MB | largest worker, MB |")
    print("| --- |" + " ---: |" * 7)
    for name in arguments.workloads or SIZES:
        with tempfile.TemporaryDirectory() as folder:
            apart(write, name, arguments.scale, Path(folder))
            seconds, rows, client, worker = apart(on_cluster, name, Path(folder))
        ours, plain = seconds / rows, apart(in_memory, name)
        cells = [name, f"{rows:,}", f"{seconds:.1f}", f"{1e6 * ours:.2f}", f"{1e6 * plain:.2f}", f"{ours / plain:.1f}"]
        print("|", " | ".join([*cells, f"{client:,.0f}", f"{worker:,.0f}"]), "|", flush=True)


if __name__ == "__main__":
    main()
