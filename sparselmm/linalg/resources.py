"""The machine's memory and threads, and how much of each a piece of work may take.

NumPy, SciPy and CHOLMOD may each bring a pool of threads that spin while they wait. On the engine's many small
products the pools only fight for the cores, which can make a fit twice as slow.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

import psutil
from threadpoolctl import ThreadpoolController

from sparselmm.errors import InputError
from sparselmm.linalg.solvers import choose_solver

MEMBERSHIP = Path("/proc/self/cgroup")  # this process's control groups, as lines of number:controllers:path
CGROUPS = Path("/sys/fs/cgroup")

_ALWAYS_FITS = 2**27  # bytes, up to which the limit is not looked up
_WORTH_THREADS = 3e10  # operations, beyond which threads repay their cost
_lock = Lock()
_limits: list[Any] = []  # one for each open `one_thread`. The first knows the user's own numbers of threads.


def memory_limit() -> float:
    """The bytes that one job may plan for: half of the least of the machine's memory, a container's and `ulimit -v`."""
    size = min([psutil.virtual_memory().total, *_container_limits()])
    if sys.platform == "linux":
        address_space, _ = psutil.Process().rlimit(psutil.RLIMIT_AS)
        if address_space != psutil.RLIM_INFINITY:
            size = min(size, address_space)
    return size / 2


def _container_limits() -> Iterator[int]:
    """The limits of this process's control group and of those above it, as Docker, Kubernetes and Slurm set them."""
    try:
        memberships = [line.split(":", 2) for line in MEMBERSHIP.read_text().splitlines()]
    except OSError:  # only Linux has them
        return
    for _, controllers, path in memberships:
        if not controllers:  # version 2
            root, name = CGROUPS, "memory.max"
        elif "memory" in controllers.split(","):  # version 1
            root, name = CGROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        # A container may be told the host's path to its group, and yet see that group as the root.
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                yield int((root / folder / name).read_text())


def require_memory(size: float, what: str, cure: str) -> None:
    """Raise before `what` allocates `size` bytes, if that is too many."""
    if size > _ALWAYS_FITS and size > memory_limit():
        raise InputError(
            f"{what} would need about {size / 2**30:,.1f} GiB, and the limit is {memory_limit() / 2**30:,.1f} GiB "
            f"(half of the memory that this process may use). {cure}"
        )


@cache
def _blas() -> Any:
    choose_solver(None)  # loads CHOLMOD, since only a library that is loaded can be found
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_thread() -> Iterator[None]:
    """Hold BLAS to one thread. That affects the whole process, so it ends only when the last of its users leaves."""
    with _lock:
        _limits.append(None if _limits else _blas().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            if limit := _limits.pop():
                limit.restore_original_limits()


@contextmanager
def threads_for(operations: float) -> Iterator[None]:
    """Inside `one_thread`, give BLAS the user's own number of threads again if the work is large."""
    lifted = operations > _WORTH_THREADS and bool(_limits)
    if lifted:
        _limits[0].restore_original_limits()
    try:
        yield
    finally:
        with _lock:
            if lifted and _limits:
                _blas().limit(limits=1)
