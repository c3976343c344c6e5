"""Times a Python library on the job that measure.py passes as JSON. worker.R does the same for R."""

import json
import statistics
import sys
import time
from importlib.metadata import version
from pathlib import Path

import pandas as pd

from .calls import CALLS
from .workloads import Model


def timed(fit):
    start = time.perf_counter()
    result = fit()
    return time.perf_counter() - start, result


def main(job):
    model = Model(**job["model"])
    data = pd.read_csv(job["csv"]).astype(dict.fromkeys(model.factors, "category"))
    fit = CALLS[job["library"]](model, data, job["variant"])

    first, result = timed(fit)
    warm = []
    if job["long_fit_seconds"] is None or first < job["long_fit_seconds"]:
        while len(warm) < job["min_runs"] or (len(warm) < job["max_runs"] and sum(warm) < job["seconds"]):
            warm.append(timed(fit)[0])

    timing = {
        "version": version(job["library"]) + (f" ({result.solver})" if result.solver else ""),
        "rows": len(data),
        "seconds": statistics.median(warm or [first]),
        "warm_runs": len(warm),
        "loglik": float(result.loglik),
        "other_likelihood": result.other_likelihood,
    }
    Path(job["result"]).write_text(json.dumps(timing))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
