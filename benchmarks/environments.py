"""Where each library runs. The peers are installed on first use, apart from sparselmm's own environment."""

import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
R_PEERS = ("lme4", "nlme", "mmrm", "glmmTMB", "ordinal")
PYTHON_PEERS = ("glmm", "gpboost", "interlace-lme", "lme-python", "mixedlm", "mixedlm-rs", "statsmodels")


def worker_command(library: str) -> list[str]:
    """The command that times `library`, given a job as one more argument."""
    if library in R_PEERS:
        prefix = _install("r", conda=("r-base=4.5", "r-jsonlite", *(f"r-{name.lower()}" for name in R_PEERS)))
        return [str(prefix / "bin/Rscript"), "--vanilla", str(HERE / "worker.R")]
    python = sys.executable
    if library in PYTHON_PEERS:
        # interlace-lme needs Python 3.13.
        python = (
            _install("python", conda=("python=3.13", "pip"), pip=("pandas", "polars", *PYTHON_PEERS)) / "bin/python"
        )
    return [str(python), "-m", "benchmarks.worker"]


@cache
def _install(name: str, conda: tuple[str, ...], pip: tuple[str, ...] = ()) -> Path:
    prefix = HERE / ".venv" / name
    # Written last, so that an interrupted install or a new peer starts it afresh.
    stamp, packages = prefix / "installed.txt", " ".join(conda + pip)
    if stamp.exists() and stamp.read_text() == packages:
        return prefix
    if not shutil.which("micromamba"):
        sys.exit(
            "The peers are installed with micromamba, which is not on the PATH. "
            "Install it, or time sparselmm alone: make bench PEERS=none"
        )
    print(f"Installing {packages} in {prefix}", file=sys.stderr)
    shutil.rmtree(prefix, ignore_errors=True)
    create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
    subprocess.run([*create, "--prefix", prefix, *conda], check=True, stdout=sys.stderr)
    if pip:
        subprocess.run([prefix / "bin/python", "-m", "pip", "install", "--quiet", *pip], check=True, stdout=sys.stderr)
    stamp.write_text(packages)
    return prefix
