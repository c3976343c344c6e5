"""Time sparselmm beside its peers, one process at a time, and print a Markdown table."""

import argparse
import sys
import tempfile
from pathlib import Path

from . import report
from .environments import PYTHON_PEERS, R_PEERS, worker_command
from .measure import measure
from .workloads import WORKLOADS, Workload


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of: {', '.join(WORKLOADS)}")
    parser.add_argument("--peers", nargs="+", help=f"all, none, or of: {', '.join(R_PEERS + PYTHON_PEERS)}")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of subjects")
    parser.add_argument("--scaling", action="store_true", help="sparselmm alone, at the scale and at ten times it")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no workload is called {', '.join(sorted(unknown))}; choose from {', '.join(WORKLOADS)}")
    peers = [*R_PEERS, *PYTHON_PEERS, "all", "none"]
    if unknown := {package(peer) for peer in args.peers or []} - set(peers):
        parser.error(f"no peer is called {', '.join(sorted(unknown))}; choose from {', '.join(peers)}")
    if args.scale <= 0:
        parser.error("the scale must be positive")
    if args.scaling and (fixed := [name for name in args.workloads if not WORKLOADS[name].scalable]):
        parser.error(f"cannot scale {', '.join(fixed)}: the size is fixed")
    return args


def package(library: str) -> str:
    return library.partition(":")[0]


def choose_peers(workload: Workload, requested: list[str] | None) -> list[str]:
    """Of those requested, the peers that can fit the workload."""
    if requested is None:
        return workload.peers.split()
    able = f"{workload.peers} {workload.other_peers}".split()
    return able if "all" in requested else [peer for peer in requested if package(peer) in map(package, able)]


def compare(workloads: dict[str, Workload], peers: list[str] | None, scale: float, folder: Path) -> list[str]:
    libraries = {name: [w.ours, *choose_peers(w, peers)] for name, w in workloads.items()}
    # Install first, so that a missing tool shows at once and not minutes into the run.
    for row in libraries.values():
        for library in row:
            worker_command(package(library))
    runs = {
        name: [measure(library, w.model, scale if w.scalable else 1.0, folder) for library in libraries[name]]
        for name, w in workloads.items()
    }
    print(report.comparison_table(runs))
    return report.failures(runs) + report.disagreements(runs)


def scale_up(workloads: dict[str, Workload], scale: float, folder: Path) -> list[str]:
    runs = {
        name: [measure(w.ours, w.model, size, folder) for size in (scale, 10 * scale)]
        for name, w in workloads.items()
        if w.scalable
    }
    print(report.scaling_table(runs))
    return report.failures(runs)


def main() -> None:
    args = parse_arguments()
    names = args.workloads or list(WORKLOADS)
    workloads = {name: WORKLOADS[name] for name in names}
    with tempfile.TemporaryDirectory() as folder:
        if args.scaling:
            faults = scale_up(workloads, args.scale, Path(folder))
        else:
            faults = compare(workloads, args.peers, args.scale, Path(folder))
    print(f"\n{report.machine()}", flush=True)
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
