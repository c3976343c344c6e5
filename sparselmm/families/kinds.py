"""Kinds of parameter that suit the built-in families."""

from typing import Any

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.kinds import Positive, Variance


class Spread(Positive):
    """A positive number along which the likelihood has one peak, so that no search need scan its range."""

    def __init__(self, start: Any = 1.0, *, per: Any = None) -> None:
        super().__init__(start, per=per)

    def scan(self) -> list[Floats]:
        return []


class Excess(Variance):
    """The variance that a family adds to a simpler one's, which it becomes at zero."""

    def __init__(self, start: float) -> None:
        super().__init__()
        self._start = start

    def starts(self) -> list[Floats]:
        return [self.unconstrained(self._start)]


class InverseExcess(Excess):
    """A shape or a precision. Its constrained form is its reciprocal, so that infinity is a boundary like any."""

    def reported(self, value: Any) -> Any:
        with np.errstate(divide="ignore"):
            return np.divide(1.0, value)

    def unconstrained(self, value: Any) -> Floats:
        return super().unconstrained(1 / value)

    def _allows(self, array: Floats) -> Any:
        return array > 0
