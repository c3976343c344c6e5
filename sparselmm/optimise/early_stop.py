"""When one of a search's many climbs need not go on: it is bound for a known maximum, or it only crawls."""

from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.parameters import Parameters
from sparselmm.optimise.newton import Maximum, Point, predicted_increase

_Point = TypeVar("_Point", bound=Point)

# A climb will end at a known maximum if it is near that, and its own quadratic model peaks as high.
_IN_SIGHT = 10.0  # below it in log-likelihood
_IN_REACH = 0.3  # of it in each unconstrained parameter
_MISJUDGED = 0.5  # the share of what is left to climb by which the model may err

# Or if it has come just below a step that an earlier climb took along a ridge, and its model peaks no higher.
_RIDGE_HEIGHT = 3.0  # the most that such a step lies below its climb's end
_STEPS_TO_CONVERGE = 4  # the last steps of any climb, which are no sign of a ridge
_ON_RIDGE = 0.15  # the reach of such a step

# It is given up where its last steps gained no more than those before, and both together next to nothing.
_LAST_STEPS = 4
_CRAWL = 1e-2  # as a share of how far it lies below the highest known value. At that pace it would need 800 steps
_CRAWL_TOLERANCES = 10  # or for a coarse climb, as so many times its tolerance


class _Step(NamedTuple, Generic[_Point]):
    """A point that some climb passed or ended at, and that climb's maximum."""

    unconstrained: Floats
    value: float
    maximum: Maximum[_Point]


class KnownMaxima(Generic[_Point]):
    """Where the climbs of one objective have ended. `by_start` has the coarse ones, by the bytes of their starts.

    A place where a climb was given up counts too, since another that comes to it would crawl in the same way.
    """

    def __init__(self, parameters: Parameters) -> None:
        self._tops = _Steps[_Point](parameters)
        self._ridges = _Steps[_Point](parameters)
        self.highest = -np.inf
        self.by_start: dict[bytes, Maximum[_Point]] = {}

    def add(self, maximum: Maximum[_Point], path: list[tuple[Floats, float]]) -> None:
        top = maximum.point
        self.highest = max(self.highest, top.value)
        if not any(maximum is step.maximum for step in self._tops.steps):
            self._tops.steps.append(_Step(top.unconstrained, top.value, maximum))
        for unconstrained, value in path[:-_STEPS_TO_CONVERGE]:
            if value > top.value - _RIDGE_HEIGHT:
                self._ridges.steps.append(_Step(unconstrained, value, maximum))

    def above(self, point: _Point) -> Maximum[_Point] | None:
        """The one on whose quadratic slope or on whose ridge the point lies, if any."""
        tops = self._tops.just_above(point, _IN_SIGHT, _IN_REACH)
        ridges = self._ridges.just_above(point, _RIDGE_HEIGHT, _ON_RIDGE)
        if not tops and not ridges:
            return None
        predicted = predicted_increase(point, np.ones(len(point.unconstrained), bool))
        for maximum in tops:
            left = maximum.point.value - point.value
            if abs(predicted - left) < _MISJUDGED * left:
                return maximum
        return next((one for one in ridges if predicted < (1 + _MISJUDGED) * (one.point.value - point.value)), None)


class _Steps(Generic[_Point]):
    """Steps, which can be looked up by their place."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self.steps: list[_Step[_Point]] = []
        self._places = np.empty((0, parameters.size))
        self._values = np.empty(0)

    def just_above(self, point: _Point, height: float, reach: float) -> list[Maximum[_Point]]:
        """The maxima of the steps that are up to so much higher than the point, and so near in each parameter."""
        if new := self.steps[len(self._values) :]:
            self._places = np.vstack([self._places, *(self._place(step.unconstrained) for step in new)])
            self._values = np.r_[self._values, [step.value for step in new]]
        (higher,) = np.nonzero((self._values > point.value) & (self._values < point.value + height))
        if not len(higher):
            return []
        distances = np.abs(self._places[higher] - self._place(point.unconstrained)).max(axis=1)
        return [self.steps[index].maximum for index in higher[distances < reach]]

    def _place(self, unconstrained: Floats) -> Floats:
        """Of all the unconstrained forms of its parameters, the usual one."""
        return self._parameters.unconstrained(self._parameters.constrained(unconstrained)[0])


@dataclass
class EarlyStop(Generic[_Point]):
    """Watches one climb. One to full precision is given up only where it crawls below the value `to_beat`."""

    known: KnownMaxima[_Point]
    to_beat: float
    coarse_tolerance: float
    is_coarse: bool
    path: list[tuple[Floats, float]] = field(default_factory=list)  # the parameters and the value after each step

    def __call__(self, point: _Point) -> Maximum[_Point] | None:
        if self.path and point.value == self.path[-1][1]:
            return None
        self.path.append((point.unconstrained, point.value))
        if self.is_coarse and (maximum := self.known.above(point)):
            return maximum
        if self.is_coarse:
            gives_up = self._crawls(max(self.to_beat, self.known.highest), _CRAWL_TOLERANCES * self.coarse_tolerance)
        else:
            gives_up = point.value <= self.to_beat and self._crawls(self.to_beat, self.coarse_tolerance)
        return Maximum(point, True, len(self.path), point.curvature) if gives_up else None

    def _crawls(self, highest: float, negligible: float) -> bool:
        if len(self.path) <= 2 * _LAST_STEPS:
            return False
        values = [value for _, value in self.path[-1 - 2 * _LAST_STEPS :: _LAST_STEPS]]
        earlier, later = np.diff(values)
        little = max(_CRAWL * (highest - values[-1]), negligible)
        return bool(later <= earlier and earlier + later < little)
