"""Timings as Markdown tables, and the check that all libraries found the same maximum."""

import math
import os
import platform
import re
from pathlib import Path

from .measure import Failure, Timing

# Ours may be lower than a peer's by rounding alone. A peer gets more room, since its optimiser may stop early.
LOWER_BY = 1e-3
HIGHER_BY = 0.1

Runs = dict[str, list[Timing | Failure]]  # by workload


def failures(runs: Runs) -> list[str]:
    return [
        f"{name}: {run.library} failed ({run.reason})"
        for name, row in runs.items()
        for run in row
        if isinstance(run, Failure)
    ]


def disagreements(runs: Runs) -> list[str]:
    return [
        f"{name}: our log-likelihood is {ours.loglik - peer.loglik:+.4f} from {peer.library}'s"
        for name, (ours, *peers) in runs.items()
        for peer in peers
        if isinstance(ours, Timing) and isinstance(peer, Timing) and not peer.other_likelihood
        if not -LOWER_BY <= ours.loglik - peer.loglik <= HIGHER_BY
    ]


def comparison_table(runs: Runs) -> str:
    """Each workload's runs are ours, then the peers'."""
    lines = []
    for name, row in runs.items():
        ours = row[0]
        for run in row:
            if isinstance(run, Failure):
                lines.append([name, "", run.library, "failed"])
                continue
            ratio, loglik = "", f"{run.loglik:.4f}"
            if run is not ours and isinstance(ours, Timing):
                ratio, loglik = figure(run.seconds / ours.seconds), f"{run.loglik - ours.loglik:+z.4f}"
            if run.other_likelihood:
                loglik += f" ({run.other_likelihood})"
            library, repeats = f"{run.library} {run.version}", run.warm_runs or "1, cold"
            seconds, memory = figure(run.seconds), f"{run.megabytes:,.0f}"
            lines.append([name, f"{run.rows:,}", library, seconds, ratio, repeats, memory, loglik])
    header = ["workload", "rows", "library", "seconds", "× ours", "runs", "peak MB", "log-likelihood (peer − ours)"]
    return markdown(header, lines)


def scaling_table(runs: Runs) -> str:
    """Each workload's runs are ours at the smaller size, then at the larger."""
    lines = []
    for name, (small, large) in runs.items():
        if isinstance(small, Failure) or isinstance(large, Failure):
            lines.append([name, "failed"])
            continue
        line = [name]
        for field in ("rows", "seconds", "megabytes"):
            before, after = getattr(small, field), getattr(large, field)
            line += [f"{figure(before)} → {figure(after)}", figure(after / before)]
        lines.append(line)
    return markdown(["workload", "rows", "ratio", "seconds", "ratio", "peak MB", "ratio"], lines)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = named[1] if named else platform.machine()
    return f"{processor}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}"


def figure(value: float) -> str:
    """At least three significant digits, and no exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"


def markdown(header: list[str], lines: list[list]) -> str:
    padded = [line + [""] * (len(header) - len(line)) for line in lines]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in [header, ["---"] * len(header), *padded])
