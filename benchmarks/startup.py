"""A new process that imports a library and fits `small`, beside statsmodels: python -m benchmarks.startup

Both run in one fresh environment that holds just the two of them.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .environments import HERE
from .report import figure, machine, markdown
from .workloads import MEAN, WORKLOADS

READ = "import pandas; data = pandas.read_csv('small.csv')"
OURS = f"sparselmm.fit({WORKLOADS['small'].model.formula!r}, data).coef_covariance"
THEIRS = f"api.mixedlm({MEAN!r}, data, groups='subject', re_formula='~time').fit().bse"
PROGRAMS = {
    ("sparselmm", "import"): "import sparselmm",
    ("statsmodels", "import"): "import statsmodels.formula.api",
    ("sparselmm", "first fit"): f"import sparselmm; {READ}; {OURS}",
    ("statsmodels", "first fit"): f"from statsmodels.formula import api; {READ}; {THEIRS}",
}


def seconds(python, program, folder):
    start = time.perf_counter()
    subprocess.run([python, "-c", program], cwd=folder, check=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        python = folder / "venv/bin/python"
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", f"{HERE.parent}[cholmod]", "statsmodels"], check=True
        )
        subprocess.run([sys.executable, "-m", "benchmarks.datasets", "small", "1", folder / "small.csv"], check=True)
        rounds = [[seconds(python, program, folder) for program in PROGRAMS.values()] for _ in range(8)]
    medians = map(statistics.median, zip(*rounds[1:], strict=True))
    print(
        markdown(
            ["library", "up to", "seconds"], [[*key, figure(own)] for key, own in zip(PROGRAMS, medians, strict=True)]
        )
    )
    print(f"\n{machine()}")
