"""The search for the highest of a likelihood's maxima.

Correlation parameters often have more than one. So every start is tried, and then each such parameter is moved across
its whole range to look for another. On large data that is done on a sample, and only the contenders meet all rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, Protocol, TypeVar

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.parameters import Parameters
from sparselmm.likelihood.maximise import Maximum, Point, attempt, hessian, maximise

_Point = TypeVar("_Point", bound=Point)
_Found = TypeVar("_Found", bound=Point, covariant=True)

FEW_ROWS = 5000  # up to here the average information may be far from the Hessian
_THIN = 12  # rows for each parameter
_CONTENDS = 10.0  # a sample cannot rank maxima that are closer than this in log-likelihood


class Likelihood(Protocol[_Found]):
    rough: ClassVar[bool]  # its points' curvature stays off the Hessian however many rows there are

    @property
    def parameters(self) -> Parameters: ...

    @property
    def rows(self) -> int: ...

    @property
    def noise(self) -> float:
        """The rounding error of its value."""

    def __call__(self, free: Floats) -> _Found: ...


@dataclass(frozen=True)
class _Climber(Generic[_Point]):
    likelihood: Likelihood[_Point]
    tick: Callable[[], object]
    missed: Floats | None = None  # by a rough curvature
    rough_tolerance: float = 1e-6

    def __call__(self, free: Floats) -> _Point:
        self.tick()
        return self.likelihood(free)

    @property
    def parameters(self) -> Parameters:
        return self.likelihood.parameters

    def ascend(self, point: _Point, roughly: bool) -> Maximum[_Point]:
        small = self.likelihood.rows <= FEW_ROWS
        missed = np.zeros((len(point.free),) * 2) if self.likelihood.rough and self.missed is None else self.missed
        tolerance = self.rough_tolerance if roughly else 1e-13 if small else 1e-14 * self.likelihood.rows
        return maximise(self, point, tolerance, self.likelihood.noise, small and not roughly, missed)

    def climb(self, starts: Sequence[Floats], roughly: bool) -> list[Maximum[_Point]]:
        """The maxima above these starts, the highest first; of equals, the earliest."""
        return _ranked([self.ascend(point, roughly) for start in starts if (point := attempt(self, start))])

    def explore(self, starts: Sequence[Floats]) -> list[Maximum[_Point]]:
        found = self.climb(starts, roughly=True)
        if found:
            found = _ranked(found + self.climb(list(self._other_peaks(found[0].point)), roughly=True))
        return found

    def _other_peaks(self, best: _Point) -> Iterator[Floats]:
        for line in self.parameters.scans(best.free):
            values = np.array([point.value if (point := attempt(self, free)) else -np.inf for free in line])
            padded = np.r_[-np.inf, values, -np.inf]
            peaks = (values > padded[:-2] + 1e-9) & (values > padded[2:] + 1e-9) & (values > best.value - _CONTENDS)
            home = np.argmin([np.abs(free - best.free).max() for free in line])
            yield from (line[i] for i in np.flatnonzero(peaks) if abs(i - home) > 1 or values[i] > best.value + 1e-6)

    def finish(self, contenders: list[Maximum[_Point]], margin: float) -> Maximum[_Point] | None:
        """The highest point above the distinct contenders that are within `margin` of the first."""
        kept: list[_Point] = []
        for point in (found.point for found in contenders):
            if point.value >= contenders[0].point.value - margin and not any(self._same(point, one) for one in kept):
                kept.append(point)
        return next(iter(self.climb([point.free for point in kept], roughly=False)), None)

    def _same(self, first: _Point, second: _Point) -> bool:
        """Whether two maxima are one. Their free forms may differ, as a square root's sign does."""
        one, other = (self.parameters.natural(point.free)[0][self.parameters.searched] for point in (first, second))
        return abs(first.value - second.value) < 1e-3 and np.allclose(one, other, rtol=0.05, atol=0)

    def settle(self, found: Maximum[_Point]) -> Maximum[_Point]:
        """Move exactly onto a boundary that the maximum has all but reached."""
        snapped = self.parameters.snapped(found.point.free)
        if not found.converged or (snapped == found.point.free).all():
            return found
        point = attempt(self, snapped)
        return (
            replace(found, point=point)
            if point and point.value > found.point.value - 10 * self.likelihood.noise
            else found
        )


def _ranked(found: list[Maximum[_Point]]) -> list[Maximum[_Point]]:
    top = max((one.point.value for one in found), default=0)
    return sorted(found, key=lambda one: (max(top - one.point.value, 1e-7), not one.converged))


def search(
    likelihood: Likelihood[_Point], sample: Likelihood[_Point] | None, given: Floats | None, tick: Callable[[], object]
) -> Maximum[_Point] | None:
    """The highest maximum found, or None where the likelihood has no value at any start."""
    climber, parameters, best = _Climber(likelihood, tick), likelihood.parameters, None
    starts = parameters.starts() if given is None else [given, *parameters.starts()]
    if not parameters.searched.any() and (given is not None or sample is None):
        best = next(iter(climber.climb(starts[:1], roughly=False)), None)
    elif sample is not None:
        pilot = _Climber(sample, tick, rough_tolerance=1e-4)  # a sample's maximum is only a start
        contenders = [found for found in pilot.explore(starts) if found.converged]
        contenders[1:] = [found for found in contenders[1:] if _is_sharp(found, parameters, 1.0)]  # no plateaus
        if contenders and likelihood.rough:
            missed = hessian(pilot, contenders[0].point) - contenders[0].point.curvature
            best = replace(climber, missed=missed * likelihood.rows / sample.rows).finish(contenders, _CONTENDS)
        else:
            best = climber.finish(contenders, _CONTENDS)
    if best is None or not best.converged or not _is_sharp(best, parameters):
        best = climber.finish(_ranked([*filter(None, [best]), *climber.explore(starts)]), 0.01)
    if best is not None and len(parameters.slots) > 1 and likelihood.rows < _THIN * parameters.size:
        # With few rows for each parameter, even variances rival each other. A climb that finds none is no rival.
        scattered = starts[0] + 0.7 * np.random.default_rng(0).standard_normal((8, parameters.size))
        rivals = [found for found in climber.climb(list(scattered), roughly=True) if found.converged]
        if rivals and rivals[0].point.value > best.point.value + 1e-6:
            best = next((found for found in [climber.finish(rivals, 0)] if found and found.converged), best)
    return best and climber.settle(best)


def refine(likelihood: Likelihood[_Point], near: Maximum[_Point], tick: Callable[[], object]) -> Maximum[_Point]:
    """The maximum next to that of a slightly different likelihood, whose point is already one of this."""
    climber = _Climber(likelihood, tick, near.curvature - near.point.curvature)
    return climber.settle(climber.ascend(near.point, roughly=False))


def _is_sharp(found: Maximum[_Point], parameters: Parameters, error: float = 0.3) -> bool:
    """Whether the data pin down each parameter that can have several maxima. If not, a sample may have misled."""
    if not parameters.searched.any():
        return True
    values, axes = np.linalg.eigh(found.curvature)
    return bool((axes**2 @ (1 / np.maximum(values, 1e-8)))[parameters.searched].max() < error**2)
