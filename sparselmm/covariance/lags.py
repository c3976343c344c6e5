"""A parameter that is one correlation for each lag."""

from typing import Any

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.context import Context
from sparselmm.covariance.kinds import Correlation, Kind
from sparselmm.covariance.partials import from_correlations, slopes, to_correlations
from sparselmm.errors import InputError

MOST_LAGS = 200


class ByLag(np.ndarray):
    """Correlations at the lags `step`, 2 · `step` and so on."""

    step = 1

    @classmethod
    def of(cls, correlations: Any, step: int) -> "ByLag":
        array = np.array(correlations, float).view(cls)
        array.step = step
        return array

    def __reduce__(self) -> Any:
        return ByLag.of, (np.asarray(self), self.step)

    def __deepcopy__(self, memo: Any) -> Any:
        return ByLag.of(self, self.step)


class LagCorrelations(Kind):
    """Any correlations that a stationary series can have, at each multiple of the lags' greatest common divisor.

    The natural form is the correlations, so a lag that no pair of rows has is seen to be uninformed. The free form
    gives the partial autocorrelations, which keep them valid.
    """

    lower, upper = -1.0, 1.0
    _partial = Correlation()

    def _adapt(self, context: Context, structure: Any, variance: float | None) -> None:
        self._step, longest = context.gaps.step, context.gaps.longest
        self.size = longest // self._step
        self.shape = (self.size,)
        if self.size > MOST_LAGS:
            raise InputError(
                f"One correlation for each lag up to {longest:,} makes {self.size:,} parameters; the limit is "
                f"{MOST_LAGS} lags. Count scheduled visits with factor(...), or use ar1, arma or spatial_power."
            )

    def starts(self) -> list[Floats]:
        return [0.4 / np.arange(1, self.size + 1) ** 2]

    def natural(self, free: Floats) -> tuple[Floats, Floats]:
        return to_correlations(np.sin(free)), slopes(to_correlations, np.sin(free)).T * np.cos(free)

    def curvature(self, free: Floats, gradient: Floats) -> Floats:
        # Only the sine's share, which holds a maximum on the boundary. Inside, the rest vanishes with the gradient.
        return np.diag(-np.sin(free) * (slopes(to_correlations, np.sin(free)) @ gradient))

    def value(self, natural: Floats) -> ByLag:
        return ByLag.of(natural, self._step)

    def free(self, value: Any) -> Floats:
        return np.arcsin(from_correlations(self.elements(value)))

    def neighbours(self, natural: Floats) -> tuple[Floats, Floats]:
        return natural - 5e-6, natural + 5e-6

    def labels(self, name: str) -> list[str]:
        return [f"{name}[lag {self._step * count}]" for count in range(1, self.size + 1)]

    def snapped(self, free: Floats) -> Floats:
        return self._partial.snapped(free)

    def checked(self, name: str, value: Any) -> ByLag:
        correlations = super().checked(name, value)
        if not np.allclose(to_correlations(from_correlations(correlations)), correlations, rtol=0, atol=1e-8):
            raise InputError(f"{name}={value} are the correlations of no series: their matrix is indefinite.")
        return self.value(correlations)
