"""Numba, for the few loops that NumPy cannot express. A module that uses it is imported only when it is needed."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return njit(cache=True)(function)
    except RuntimeError:  # Numba can write neither beside the module nor in the home, so each process compiles anew
        return njit(function)
