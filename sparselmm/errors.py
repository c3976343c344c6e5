"""The errors that sparselmm raises."""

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
