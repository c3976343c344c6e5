"""A covariance parameter's values on one side of its estimate, measured on a scale that suits a search along them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.kinds import Positive
from sparselmm.covariance.parameters import Parameters, Slot


@dataclass(frozen=True)
class Ray:
    """Distances are plain differences, so a limit that can be an estimate is at a finite one."""

    top: Any  # the likelihood's point at the estimates
    slot: Slot
    place: int
    side: int
    error: float

    @property
    def parameters(self) -> Parameters:
        return self.top.model.parameters

    @cached_property
    def estimate(self) -> float:
        return self.shown(self.top.natural)

    @cached_property
    def limit(self) -> float:
        return self.parameters.limits[int(self.side > 0)][self.place]

    @property
    def unit(self) -> float:
        """A distance of about one standard error."""
        return self.error if 0 < self.error < np.inf else abs(self.estimate) or 1.0

    @property
    def length(self) -> float:
        """The distance to the limit; or where that is infinite, one that is as good."""
        return min(self.distance(self.limit), 1e8 * self.unit)

    def shown(self, natural: Floats) -> float:
        return self.parameters.shown(natural)[self.place]

    def distance(self, value: float) -> float:
        return self.side * (value - self.estimate)

    def value(self, distance: float) -> float:
        return self.estimate + self.side * distance

    def slopes(self, natural: Floats) -> Floats:
        """Of the distance, along the natural form."""
        return self.side * self.parameters.shown_jacobian(natural)[self.place]

    def starts(self, free: Floats, distance: float) -> list[Floats]:
        """`free`, and the same with this parameter put at the distance: no climb crosses a plateau on the way."""
        slot, size = self.slot, self.parameters.size
        if len(slot.kind.shape) > 1:  # a matrix has no plateau
            return [free]
        values = self.parameters.values(self.parameters.natural(free[:size])[0])
        values[slot.key] = np.array(values[slot.key], float)
        values[slot.key].flat[slot.kind.held + self.place - slot.span.start] = self.value(distance)
        placed = free.copy()
        placed[slot.span] = self.parameters.start_from(values)[slot.span]
        return [free, placed]


class _Logarithmic(Ray):
    """For a range, or a correlation per unit of time, which is uncertain by orders of magnitude and never zero."""

    @property
    def unit(self) -> float:
        return min(super().unit / self.estimate, 1.0)

    @property
    def length(self) -> float:
        return self.distance(self.limit) if 0 < self.limit < np.inf else 50 + abs(np.log(self.estimate))

    def shown(self, natural: Floats) -> float:
        return max(super().shown(natural), 1e-300)

    def distance(self, value: float) -> float:
        return self.side * (np.log(value) - np.log(self.estimate))

    def value(self, distance: float) -> float:
        return np.exp(np.log(self.estimate) + self.side * distance)

    def slopes(self, natural: Floats) -> Floats:
        return super().slopes(natural) / self.shown(natural)


class _Reciprocal(Ray):
    """For a number shown as one over its natural form, whose estimate may be infinite: a negative binomial's shape."""

    @property
    def unit(self) -> float:
        return min(self.top.average_information[self.place, self.place] ** -0.5, 1 + 1 / self.estimate)

    def distance(self, value: float) -> float:
        return self.side * (1 / self.estimate - 1 / value)

    def value(self, distance: float) -> float:
        return 1 / (1 / self.estimate - self.side * distance)

    def slopes(self, natural: Floats) -> Floats:
        return -self.side * np.eye(len(natural))[self.place]


def rays(top: Any, place: int, error: float) -> list[Ray]:
    """Below and above the estimate of the parameter at this place."""
    slot = next(slot for slot in top.model.parameters.slots if slot.span.start <= place < slot.span.stop)
    kind, scale = slot.kind, Ray
    if isinstance(kind, Positive) and kind.lower == 0:
        scale = _Logarithmic
    elif kind.is_variance and not kind.shape and np.isinf(kind.shown(0.0)):
        scale = _Reciprocal
    return [scale(top, slot, place, side, error) for side in (-1, 1)]
