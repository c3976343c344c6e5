"""Kinds of parameter: each gives a range, starts, and a scale on which no choice of units matters.

A parameter has three forms. The optimiser moves *free* numbers of order one. Those map to *natural* numbers,
along which a structure's derivatives are taken. The structure sees the *value*, in the user's units.

Where a limit of the range is a legitimate estimate, the map reaches it at a finite point and with zero slope.
A maximum on the boundary is then an ordinary maximum, and Newton's method needs no constraints.
"""

from abc import ABC, abstractmethod
from copy import copy
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.context import Context
from sparselmm.errors import InputError

NEAR = 1e-4  # a free number this close to a boundary may be on it


class Kind(ABC):
    """The declaration of a structure's parameter."""

    is_variance = False  # the covariance is proportional to the parameters of these kinds
    needs_levels = False
    shape: tuple[int, ...] = ()
    size = 1  # of the free and of the natural form
    held = 0  # leading elements that are held at 1, and so are in neither
    lower: float | Floats = -np.inf
    upper: float | Floats = np.inf

    if TYPE_CHECKING:  # on an instance, the name holds the value

        def __get__(self, instance: Any, owner: Any) -> Any: ...

    def adapted(self, context: Context, structure: Any, variance: float | None) -> Self:
        """A copy that suits the data. A variance is about `variance`, or starts with a 1 that is held if None."""
        adapted = copy(self)
        adapted._adapt(context, structure, variance)
        return adapted

    @abstractmethod
    def _adapt(self, context: Context, structure: Any, variance: float | None) -> None: ...

    def rescale(self, factor: float) -> None:
        """Multiply the size that an adapted variance starts at."""
        raise NotImplementedError

    @abstractmethod
    def starts(self) -> list[Floats]:
        """Free forms from which to search, the likeliest first."""

    def scan(self) -> list[Floats]:
        """Free forms across the whole range, at which to look for a maximum that the starts missed."""
        return []

    def cycle(self, frequency: float) -> Floats | None:
        """The free form that suits a cycle of this many radians for each step, if this kind can hold one."""
        return None

    @abstractmethod
    def natural(self, free: Floats) -> tuple[Floats, Floats]:
        """The natural form, and its Jacobian."""

    @abstractmethod
    def curvature(self, free: Floats, gradient: Floats) -> Floats:
        """The Hessian of gradient · natural: the chain rule's second-order term."""

    @abstractmethod
    def free(self, value: Any) -> Floats:
        """The free form of a value as it is shown."""

    @abstractmethod
    def neighbours(self, natural: Floats) -> tuple[Floats, Floats]:
        """Points below and above each natural number, inside the range, between which to take a difference."""

    @abstractmethod
    def labels(self, name: str) -> list[str]:
        """A name for each natural number."""

    def value(self, natural: Floats) -> Any:
        elements = np.concatenate([np.ones(self.held), natural])
        return elements if self.shape else elements[0]

    def free_of(self, natural: Floats) -> Floats:
        """The inverse of `natural`."""
        return self.free(self.shown(self.value(natural)))

    def shown(self, value: Any) -> Any:
        """The value as the user gets it back."""
        return value

    def elements(self, value: Any) -> Floats:
        """The numbers in a value that `labels` name."""
        return np.ravel(np.asarray(value, float))[self.held :]

    def change(self, before: Any, after: Any) -> Floats:
        """The difference between the `elements` of two values that are close."""
        return self.elements(after) - self.elements(before)

    def snapped(self, free: Floats) -> Floats:
        """The free form, moved onto any boundary that it nearly touches."""
        return free

    def checked(self, name: str, value: Any) -> Any:
        """A user's value for this adapted kind, as the structure should see it."""
        array = np.asarray(value, float)
        if array.shape != self.shape and (array.ndim or len(self.shape) > 1):
            raise InputError(f"{name} must have the shape {self.shape}, not {array.shape}.")
        array = np.broadcast_to(array, self.shape).copy()
        if not np.all(np.isfinite(array) & self._allows(array)):
            low, high = np.min(self.lower), np.max(self.upper)
            raise InputError(f"{name}={value} is outside its range on these data, {low:g} to {high:g}.")
        return array[()]

    def _allows(self, array: Floats) -> Any:
        return (array >= self.lower) & (array <= self.upper)


class Elementwise(Kind):
    """One number; or with `per`, one for each level, or for each step from a level to the next."""

    def __init__(self, per: Literal["level", "step"] | None = None) -> None:
        self.per = per
        self.needs_levels = per is not None
        self._suffixes = [""]

    def _adapt(self, context: Context, structure: Any, variance: float | None) -> None:
        if self.per:
            steps = [f"{first}, {second}" for first, second in pairwise(context.levels)]
            self._suffixes = [f"[{label}]" for label in (context.levels if self.per == "level" else steps)]
            self.shape = (len(self._suffixes),)
        self.held = int(self.is_variance and variance is None)
        self.size = len(self._suffixes) - self.held

    @abstractmethod
    def _map(self, free: Floats) -> tuple[Floats, Floats, Floats]:
        """The natural form, with its first and second derivatives."""

    def _all_at(self, *frees: float) -> list[Floats]:
        return [np.full(self.size, free) for free in frees]

    def natural(self, free: Floats) -> tuple[Floats, Floats]:
        natural, slope, _ = self._map(free)
        return natural, np.diag(slope)

    def curvature(self, free: Floats, gradient: Floats) -> Floats:
        return np.diag(gradient * self._map(free)[2])

    def neighbours(self, natural: Floats) -> tuple[Floats, Floats]:
        return natural * (1 - 5e-6), natural * (1 + 5e-6)

    def labels(self, name: str) -> list[str]:
        return [name + suffix for suffix in self._suffixes[self.held :]]


class Variance(Elementwise):
    """A variance in the response's squared units, zero included."""

    is_variance = True
    lower = 0.0

    def __init__(self, per: Literal["level", "step"] | None = None) -> None:
        super().__init__(per)  # so that the error for a wrong call names this class

    def _adapt(self, context: Context, structure: Any, variance: float | None) -> None:
        super()._adapt(context, structure, variance)
        relative = context.variances if self.per == "level" else np.ones(len(self._suffixes))
        self._scale = relative[1:] / relative[0] if variance is None else relative * variance

    def rescale(self, factor: float) -> None:
        self._scale = self._scale * factor

    def starts(self) -> list[Floats]:
        return self._all_at(2 * np.arcsinh(0.5))

    def _map(self, free: Floats) -> tuple[Floats, Floats, Floats]:
        # A square near zero, which it can then reach; exponential far out, where ridges are straight in logarithms.
        scale = 2 * self._scale
        return 2 * scale * np.sinh(free / 2) ** 2, scale * np.sinh(free), scale * np.cosh(free)

    def free(self, value: Any) -> Floats:
        return 2 * np.arcsinh(np.sqrt(self.elements(value) / self._scale) / 2)

    def neighbours(self, natural: Floats) -> tuple[Floats, Floats]:
        step = 1e-5 * np.maximum(natural, 1e-4 * self._scale)
        return np.maximum(natural - step, 0), natural + step

    def snapped(self, free: Floats) -> Floats:
        return np.where(np.abs(free) < NEAR, 0, free)


class Positive(Elementwise):
    """A number above zero, searched for on a logarithmic scale around `start`."""

    lower = 0.0

    def __init__(self, start: float = 1.0, *, per: Literal["level", "step"] | None = None) -> None:
        super().__init__(per)
        self._scale = start

    def starts(self) -> list[Floats]:
        return self._all_at(0)

    def scan(self) -> list[Floats]:
        return self._all_at(*np.arange(-21, 22, 1.5))

    def _map(self, free: Floats) -> tuple[Floats, Floats, Floats]:
        natural = self._scale * np.exp(np.clip(free, -100, 100))
        return natural, natural, natural

    def free(self, value: Any) -> Floats:
        return np.log(self.elements(value) / self._scale)

    def _allows(self, array: Floats) -> Any:
        return array > 0


class Length(Positive):
    """A distance or a duration, in the units of the coordinates."""

    def __init__(self) -> None:
        super().__init__()

    def _adapt(self, context: Context, structure: Any, variance: float | None) -> None:
        super()._adapt(context, structure, variance)
        self._gaps = context.gaps
        self._scale = self._gaps.shortest / 40  # so short that no two rows are correlated

    def _lengths(self) -> list[float]:
        # A short range competes with a random effect, and a long one with noise: each can be a local maximum.
        gaps, lengths = self._gaps, [1.5 * self._gaps.typical]
        for length in (gaps.short / 2, gaps.span):
            if not 1 / 2.5 < length / lengths[0] < 2.5:
                lengths.append(length)
        return lengths

    def starts(self) -> list[Floats]:
        return self._all_at(*np.log(np.array(self._lengths()) / self._scale))

    def scan(self) -> list[Floats]:
        return self._all_at(*np.arange(np.log(8), np.log(3 * self._gaps.span / self._scale), 0.5))


class Real(Elementwise):
    """Any number, whose likely distance from `start` is about `scale`."""

    def __init__(
        self, start: float | Floats = 0.0, scale: float = 1.0, *, per: Literal["level", "step"] | None = None
    ) -> None:
        super().__init__(per)
        self._start = start
        self._scale: float | Floats = scale

    def starts(self) -> list[Floats]:
        return self._all_at(0)

    def _map(self, free: Floats) -> tuple[Floats, Floats, Floats]:
        return self._start + self._scale * free, self._scale * np.ones_like(free), np.zeros_like(free)

    def free(self, value: Any) -> Floats:
        return (self.elements(value) - self._start) / self._scale

    def neighbours(self, natural: Floats) -> tuple[Floats, Floats]:
        step = 5e-6 * np.maximum(np.abs(natural), self._scale)
        return natural - step, natural + step


class Interval(Elementwise):
    """A number from `lower` to `upper`, both included. It starts midway unless one or more `starts` are given."""

    def __init__(self, lower: float, upper: float, *starts: float, per: Literal["level", "step"] | None = None):
        if not -np.inf < lower < upper < np.inf or not all(lower < start < upper for start in starts):
            raise InputError(
                f"Interval({lower}, {upper}) needs finite limits in order, with any starts between them. "
                "Without a limit, use Positive or Real."
            )
        super().__init__(per)
        self.lower, self.upper, self._starts = lower, upper, starts or ((lower + upper) / 2,)

    def _angle(self, natural: Any) -> Floats:
        return np.arcsin(np.clip(2 * (natural - self.lower) / (self.upper - self.lower) - 1, -1, 1))

    def starts(self) -> list[Floats]:
        return self._all_at(*self._angle(np.array(self._starts)))

    def scan(self) -> list[Floats]:
        # Denser at the limits: a correlation per second, say, differs from 1 only in a late decimal.
        ends = np.pi / 2 - np.geomspace(1e-4, 0.3, 8)
        return [] if self.per else self._all_at(*-ends, *np.linspace(-1, 1, 7), *ends[::-1])

    def _map(self, free: Floats) -> tuple[Floats, Floats, Floats]:
        half = (self.upper - self.lower) / 2
        natural = np.clip(self.lower + half * (1 + np.sin(free)), self.lower, self.upper)
        return natural, half * np.cos(free), -half * np.sin(free)

    def free(self, value: Any) -> Floats:
        return self._angle(self.elements(value))

    def neighbours(self, natural: Floats) -> tuple[Floats, Floats]:
        width, room = self.upper - self.lower, np.minimum(natural - self.lower, self.upper - natural)
        step = np.clip(1e-4 * room, 1e-10 * width, 3e-6 * width)
        # Next to a limit the difference is one-sided, since a formula may jump on the limit itself, as 0 ** 0 does.
        return natural - step * (natural - step > self.lower), natural + step * (natural + step < self.upper)

    def snapped(self, free: Floats) -> Floats:
        return np.where(np.abs(np.cos(free)) < NEAR, np.sign(np.sin(free)) * np.pi / 2, free)


class Correlation(Interval):
    """A number from -1 to 1. For a correlation that is raised to a distance, see `Decay`."""

    def __init__(self, *, per: Literal["level", "step"] | None = None) -> None:
        super().__init__(-1, 1, 0.4, -0.4, per=per)
