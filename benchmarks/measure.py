"""Times one library on one model, in a process of its own.

A child's peak memory is never reported below its parent's, so this process imports no NumPy and holds no data.
"""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from .environments import HERE, worker_command
from .workloads import Model

# After one fit to warm up: at least `min_runs` more, and on until `seconds` or `max_runs` is reached.
REPEATS = {"min_runs": 3, "max_runs": 100, "seconds": 3}
# A peer's first fit stands if it takes this long: warming up is then a small part of it.
LONG_FIT_SECONDS = 10


@dataclass(frozen=True)
class Timing:
    library: str
    version: str
    rows: int
    seconds: float
    warm_runs: int
    megabytes: float
    loglik: float
    other_likelihood: str | None = None  # why `loglik` cannot be compared with ours


@dataclass(frozen=True)
class Failure:
    library: str
    reason: str


@cache  # workloads with one model share the peers' runs
def measure(library: str, model: Model, scale: float, folder: Path) -> Timing | Failure:
    """`library` is NAME or NAME:VARIANT; `folder` takes the files that the processes exchange."""
    name, _, variant = library.partition(":")
    result = folder / "result.json"
    job = {
        "library": name,
        "variant": variant,
        "model": asdict(model),
        "csv": str(_write_data(model.dataset, scale, folder)),
        "result": str(result),
        "long_fit_seconds": None if name == "sparselmm" else LONG_FIT_SECONDS,
        **REPEATS,
    }
    command = [*worker_command(name), json.dumps(job)]
    print(f"Timing {library} on {model.dataset} at scale {scale:g}", file=sys.stderr)
    # Whatever a library prints stays out of the table on standard output.
    with subprocess.Popen(command, cwd=HERE.parent, stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        return Failure(library, f"exit status {os.waitstatus_to_exitcode(status)}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Timing(library, megabytes=peak_bytes / 1e6, **json.loads(result.read_text()))


def _write_data(dataset: str, scale: float, folder: Path) -> Path:
    path = folder / f"{dataset}-{scale:g}.csv"
    if not path.exists():
        command = [sys.executable, "-m", "benchmarks.datasets", dataset, str(scale), path]
        subprocess.run(command, cwd=HERE.parent, check=True)
    return path
