"""The errors that sparselmm raises, and their guess at a misspelt name."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any


class SparseLMMError(Exception):
    """The base of every error that sparselmm raises."""


class InputError(SparseLMMError, ValueError):
    """The data or an option cannot be used as given. The message names the cause and the cure."""


class IdentifiabilityError(SparseLMMError):
    """Some covariance parameters trade off exactly, so the data cannot tell their values apart."""


class ConvergenceError(SparseLMMError):
    """The optimiser did not reach a maximum. `fit` holds the last iterate."""

    def __init__(self, message: str, fit: Any = None) -> None:
        super().__init__(message)
        self.fit = fit


def closest(name: Any, known: Collection[str]) -> str | None:
    """The known name that is most like this one, whatever their case and outer spaces."""
    folded = {label.strip().casefold(): label for label in known}
    matches = get_close_matches(str(name).strip().casefold(), folded, 1)
    return folded[matches[0]] if matches else None


def did_you_mean(name: Any, known: Collection[str]) -> str:
    """A sentence to append to a message; empty where nothing is close."""
    match = closest(name, known)
    return f" Did you mean {match!r}?" if match else ""
