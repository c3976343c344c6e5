"""Numba, for the few loops that NumPy cannot express. A module that uses it is imported only when it is needed."""

from collections.abc import Callable
from typing import Any

from numba import njit

# Sums may be taken in any order, which lets them use vector instructions. NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy", "nogil": True}


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # Numba can write neither beside the module nor in the home, so each process compiles anew
        return njit(**_OPTIONS)(function)
