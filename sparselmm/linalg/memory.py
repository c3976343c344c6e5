"""The refusal of work that would not fit in memory."""

import psutil

from sparselmm.errors import InputError


def memory_limit() -> float:
    """The bytes that one job may plan for: half of the machine's memory."""
    return psutil.virtual_memory().total / 2


def require_memory(size: float, what: str, cure: str) -> None:
    """Raise before `what` allocates `size` bytes, if that is too many."""
    if size > 2**27 and size > memory_limit():
        raise InputError(
            f"{what} would need about {size / 2**30:,.1f} GiB, and the limit is {memory_limit() / 2**30:,.1f} GiB "
            f"(half of this machine's memory). {cure}"
        )
