"""A parameter that is the coefficients of an autoregression or of a moving average."""

from copy import deepcopy
from typing import Any

import numpy as np
from scipy.special import comb

from sparselmm.arrays import Floats
from sparselmm.covariance.context import Context
from sparselmm.covariance.kinds import Elementwise
from sparselmm.covariance.partials import from_coefficients, to_coefficients
from sparselmm.errors import InputError

_LIMIT = 1 - 1e-8  # of a partial autocorrelation; at 1 a root would lie on the unit circle
# The share of a cycle that is left after a step. The two polynomials then all but cancel, except at its frequency.
_AR_DAMPING, _MA_DAMPING = 0.995, 0.75


class Coefficients(np.ndarray):
    """Coefficients that remember their partial autocorrelations, which rounding loses near a unit root."""

    partials: Floats
    _sign: int

    @classmethod
    def of(cls, partials: Floats, sign: int) -> "Coefficients":
        array = (sign * to_coefficients(partials)).view(cls)
        array.partials, array._sign = partials, sign
        return array

    def __deepcopy__(self, memo: Any) -> Any:
        make, arguments = self.__reduce__()
        return make(*deepcopy(arguments, memo))

    def __reduce__(self) -> Any:
        if hasattr(self, "partials"):
            return Coefficients.of, (self.partials, self._sign)
        return np.asarray(self).__reduce__()


def partials_of(coefficients: Any, sign: int) -> Floats:
    if hasattr(coefficients, "partials"):
        return coefficients.partials
    return from_coefficients(sign * np.ravel(coefficients))


class LagPolynomial(Elementwise):
    """The c of 1 − sign · (c₁z + c₂z² + …), with every root outside the unit circle.

    The structure's setting named `order` says how many. The natural form is their partial autocorrelations, the first
    of which is searched for from each of `starts`.
    """

    def __init__(self, order: str, sign: int, *starts: float) -> None:
        super().__init__()
        self._order, self._sign, self._starts = order, sign, starts

    def _adapt(self, context: Context, structure: Any, variance: float | None) -> None:
        self.size = getattr(structure, self._order)
        self.shape = (self.size,)
        self._suffixes = [f"[{lag}]" for lag in range(1, self.size + 1)]
        self.upper = comb(self.size, np.arange(1, self.size + 1))
        self.lower = -self.upper

    def starts(self) -> list[Floats]:
        # With zeros for the later ones, the two polynomials of an ARMA would share a factor and trade off.
        return [np.arcsin(np.r_[first, np.full(self.size, 0.1 * self._sign)][: self.size]) for first in self._starts]

    def cycle(self, frequency: float) -> Floats | None:
        if self.size < 2:
            return None
        damping = _AR_DAMPING if self._sign > 0 else _MA_DAMPING
        pair = 2 * damping * np.cos(frequency) / (1 + damping**2), -(damping**2)  # of roots at that angle
        return np.arcsin(np.r_[pair, np.zeros(self.size - 2)])

    def _map(self, free: Floats) -> tuple[Floats, Floats, Floats]:
        return _LIMIT * np.sin(free), _LIMIT * np.cos(free), -_LIMIT * np.sin(free)

    def value(self, natural: Floats) -> Coefficients:
        return Coefficients.of(natural, self._sign)

    def free(self, value: Any) -> Floats:
        return np.arcsin(np.clip(partials_of(value, self._sign) / _LIMIT, -1, 1))

    def neighbours(self, natural: Floats) -> tuple[Floats, Floats]:
        return np.maximum(natural - 5e-6, -_LIMIT), np.minimum(natural + 5e-6, _LIMIT)

    def checked(self, name: str, value: Any) -> Coefficients:
        if np.size(value) != self.size:
            raise InputError(f"{name} takes {self._order}={self.size} coefficients, not {np.size(value)}.")
        partials = partials_of(value, self._sign)
        if not np.all(np.abs(partials) < 1):
            raise InputError(
                f"{name}={value} is not {'stationary' if self._sign > 0 else 'invertible'}: every root of its "
                "polynomial must lie outside the unit circle."
            )
        return self.value(partials)
