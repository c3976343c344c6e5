"""The refusal of work that would not fit in memory."""

import sys

import psutil

from sparselmm.errors import InputError


def memory_limit() -> float:
    """The bytes that one job may plan for: half of the machine's memory, or of a lower `ulimit -v`."""
    size = psutil.virtual_memory().total
    if sys.platform == "linux" and (cap := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        size = min(size, cap)
    return size / 2


def require_memory(size: float, what: str, cure: str) -> None:
    """Raise before `what` allocates `size` bytes, if that is too many."""
    if size > 2**27 and size > memory_limit():
        raise InputError(
            f"{what} would need about {size / 2**30:,.1f} GiB, and the limit is {memory_limit() / 2**30:,.1f} GiB "
            f"(half of the memory that this process may use). {cure}"
        )
