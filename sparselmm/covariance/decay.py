"""A correlation per unit of distance, kept exact at any scale."""

from typing import Any, Self

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.context import Context
from sparselmm.covariance.kinds import Kind, Length


class PerUnit(float):
    """A correlation ρ = ±exp(−1 / |range|) that remembers its signed range.

    0.3 per hour underflows per year, and 0.3 per year rounds towards 1 per second; `rho ** distance` does neither.
    """

    range: float

    def __new__(cls, signed_range: float) -> Self:
        rho = super().__new__(cls, np.sign(signed_range) * np.exp(-1 / abs(signed_range)))
        rho.range = float(signed_range)
        return rho

    def __getnewargs__(self) -> tuple[float]:
        return (self.range,)

    def __pow__(self, distance: Any) -> Any:  # type: ignore[override]
        exponent = np.multiply(distance, -1 / abs(self.range))
        # Half of a Markov structure's entries are on a diagonal, and the exponential is most of its cost.
        size = np.exp(exponent, out=np.ones_like(exponent), where=exponent != 0)[()]
        return size if self.range > 0 else size * (1 - 2 * (np.rint(distance).astype(np.int64) & 1))

    def log_slope(self, distance: Any) -> Any:
        """The derivative of log |rho ** distance| along the range, which is this kind's natural form."""
        return distance * (1 / self.range / abs(self.range))


def _per_unit(value: Any) -> PerUnit:
    if isinstance(value, PerUnit):
        return value
    size = float(np.clip(abs(value), 1e-300, 1 - 1e-16))
    return PerUnit(np.copysign(1 / np.log(size), value))


class Decay(Length):
    """The ρ of ρ ** distance: from 0 to 1, or from -1 to 1 where every gap is a whole number."""

    upper = 1.0

    def __init__(self) -> None:
        super().__init__()  # so that the error for a wrong call names this class

    def _adapt(self, context: Context, structure: Any, variance: float | None) -> None:
        super()._adapt(context, structure, variance)
        self._signed = self._gaps.whole
        self.lower = -1.0 if self._signed else 0.0

    def starts(self) -> list[Floats]:
        positive = super().starts()
        return [*positive, -positive[0]] if self._signed else positive

    def scan(self) -> list[Floats]:
        positive = super().scan()
        return [-free for free in positive[::-1]] + positive if self._signed else positive

    def _map(self, free: Floats) -> tuple[Floats, Floats, Floats]:
        # The two signs meet at a range so short that the correlation is zero to rounding.
        sign = np.copysign(1, free) if self._signed else 1
        size = super()._map(sign * free)[0]
        return sign * size, size, sign * size

    def value(self, natural: Floats) -> PerUnit:
        return PerUnit(natural[0])

    def free(self, value: Any) -> Floats:
        signed_range = _per_unit(value).range
        return np.copysign([max(np.log(abs(signed_range) / self._scale), 0)], signed_range if self._signed else 1)

    def free_of(self, natural: Floats) -> Floats:
        return np.sign(natural) * np.log(np.abs(natural) / self._scale)

    def change(self, before: PerUnit, after: PerUnit) -> Floats:
        return np.array([before and before * np.expm1(1 / abs(before.range) - 1 / abs(after.range))])

    def checked(self, name: str, value: Any) -> PerUnit:
        super().checked(name, value)
        return _per_unit(value)

    def _allows(self, array: Floats) -> Any:
        return Kind._allows(self, array)
