"""All of a model's covariance parameters as one vector, to and from the structures."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats
from sparselmm.covariance.kinds import Kind

# Factors on a variance's unconstrained form, which is about its standard deviation.
_DWARFING = 2.0
_DWARFED = 0.2
_ALL_BUT_ZERO = 0.1
_DISREGARDED = 4.0  # so large a variance that its visit has no say in β

_FEW_LEVELS = 5  # with more, disregarding one visit changes the regression within subjects little


@dataclass(frozen=True)
class Slot:
    """One parameter of one structure, and its place in the vector."""

    owner: str  # "residual", a group, or a part of either
    attribute: str
    kind: Kind  # adapted to the data
    span: slice

    @property
    def key(self) -> tuple[str, str]:
        return self.owner, self.attribute

    @property
    def labels(self) -> list[str]:
        return [f"{self.owner}: {label}" for label in self.kind.labels(self.attribute)]


@dataclass(frozen=True)
class Centring:
    """Dispersion is fitted on centred columns. The variances that it scales are reported where those are zero."""

    coefficients: Slot
    means: Floats
    variances: tuple[Slot, ...]


@dataclass(frozen=True)
class Parameters:
    """The k covariance parameters as one vector. It applies each `Kind` to its slot, and proposes starts.

    Starts, scans and cycles are all unconstrained vectors, (k,).
    """

    slots: tuple[Slot, ...]
    centring: Centring | None = None
    margin: Floats | None = None  # the share of the way from its boundary to `typical` that each is kept inside

    @cached_property
    def size(self) -> int:
        return sum(slot.kind.size for slot in self.slots)

    @cached_property
    def _used(self) -> list[Slot]:
        """The slots that have something to estimate."""
        return [slot for slot in self.slots if slot.kind.size]

    @cached_property
    def labels(self) -> list[str]:
        return [label for slot in self._used for label in slot.labels]

    def _joined(self, pieces: Iterator[Any]) -> Floats:
        """One vector from a piece for each used slot."""
        vector = np.empty(self.size)
        for slot, piece in zip(self._used, pieces, strict=True):
            vector[slot.span] = piece
        return vector

    def constrained(self, unconstrained: Floats) -> tuple[Floats, Floats]:
        """The constrained form, (k,), and its Jacobian, (k, k)."""
        constrained, jacobian = np.empty(self.size), np.zeros((self.size, self.size))
        for slot in self._used:
            constrained[slot.span], jacobian[slot.span, slot.span] = slot.kind.constrained(unconstrained[slot.span])
        if self.margin is None:
            return constrained, jacobian
        return constrained + self.margin * (self.typical - constrained), (1 - self.margin)[:, None] * jacobian

    def unconstrained(self, constrained: Floats) -> Floats:
        return self._joined(slot.kind.unconstrain(constrained[slot.span]) for slot in self._used)

    def curvature(self, unconstrained: Floats, gradient: Floats) -> Floats:
        """The chain rule's second-order term, for a gradient along the constrained form."""
        curvature = np.zeros((self.size, self.size))
        for slot in self._used:
            curvature[slot.span, slot.span] = slot.kind.curvature(unconstrained[slot.span], gradient[slot.span])
        return curvature

    @cached_property
    def typical(self) -> Floats:
        """The constrained form of the likeliest start."""
        typical = self._joined(slot.kind.constrained(slot.kind.starts()[0])[0] for slot in self._used)
        typical.flags.writeable = False
        return typical

    def growth(self, constrained: Floats) -> Floats:
        """Each variance over its likeliest start; zero for the other parameters."""
        typical = self.typical

        def of(slot: Slot) -> Floats:
            kind = slot.kind
            current = kind.elements(kind.value(constrained[slot.span]))
            start = kind.elements(kind.value(typical[slot.span]))
            is_variance = kind.is_variance & (np.asarray(kind.lower) == 0)  # which a matrix's covariances are not
            if kind.power == 1 and len(kind.shape) == 2:  # nor is any one loading
                return np.zeros(kind.size)
            return np.divide(current, start, out=np.zeros(kind.size), where=is_variance) ** (2 // kind.power)

        return self._joined(map(of, self._used))

    @cached_property
    def powers(self) -> Floats:
        """Of the response's unit in each parameter: 2 for a variance, 1 for a loading, and 0 for most others."""
        return self._joined(slot.kind.is_variance * slot.kind.power for slot in self._used)

    def rescaled(self, factors: Floats) -> "Parameters":
        """For variances that should start at other sizes: each times its factor."""
        slots = tuple(replace(slot, kind=copy(slot.kind)) for slot in self.slots)
        for slot in slots:
            slot.kind.rescale(factors[slot.span.start])
        return Parameters(slots)

    def starts(self) -> list[Floats]:
        """The likeliest start, then each other start of each parameter in turn."""
        starts = [(slot, slot.kind.starts()) for slot in self._used]
        first = self._joined(own[0] for _, own in starts)
        return [first, *(_with(first, slot, other) for slot, own in starts for other in own[1:])]

    def restarts(self, unconstrained: Floats, among: NDArray[np.bool_] | None = None) -> list[Floats]:
        """`unconstrained` with each parameter that has several starts and is `among` these put back at each."""
        starts = [(slot, slot.kind.starts()) for slot in self._used if among is None or among[slot.span].any()]
        return [_with(unconstrained, slot, start) for slot, own in starts if len(own) > 1 for start in own]

    def mixed_starts(self, unconstrained: Floats, most: int) -> list[Floats]:
        """`unconstrained` at each combination of the parameters' starts; of too many, only their first and last.

        Two correlations that compete may both have to change sign before the likelihood rises.
        """
        slots = [slot for slot in self._used if len(slot.kind.starts()) > 1]
        if len(slots) < 2:
            return []
        choices = [slot.kind.starts() for slot in slots]
        if prod(map(len, choices)) > most:
            choices = [[own[-1], own[0]] for own in choices]
        return [_with_each(unconstrained, slots, pieces) for pieces in islice(product(*choices), most)]

    def cycles(self, frequencies: Floats) -> list[Floats]:
        """The likeliest start with a cycle of each frequency, in all the parameters that can hold one; or none."""
        slots = [slot for slot in self._used if slot.kind.cycle(0) is not None]
        if not slots:
            return []
        first = self.starts()[0]
        return [_with_each(first, slots, [slot.kind.cycle(frequency) for slot in slots]) for frequency in frequencies]

    def inflated(self, unconstrained: Floats, factor: float) -> Floats:
        """`unconstrained` with every variance multiplied by this factor."""
        larger = factor ** (self.powers / 2) * self.constrained(unconstrained)[0]
        return self._joined(
            slot.kind.unconstrain(larger[slot.span]) if slot.kind.is_variance else unconstrained[slot.span]
            for slot in self._used
        )

    def dwarfing_starts(self, factor: float) -> list[Floats]:
        """The likeliest start with each unconstrained variance in turn multiplied by this, and the others small."""
        variances = [slot for slot in self._used if slot.kind.is_variance]
        if len(variances) < 2:
            return []
        starts = []
        for slot in variances:
            start = self.starts()[0]
            for other in variances:
                start[other.span] *= factor if other is slot else _DWARFED
            starts.append(start)
        return starts

    def lopsided_starts(self) -> list[Floats]:
        """The likeliest start with each term dwarfing the others, and with each level's variance all but zero."""
        variances = [slot for slot in self._used if slot.kind.is_variance]
        first = self.starts()[0]
        starts = self.dwarfing_starts(_DWARFING)
        for slot in variances:
            if len(slot.kind.shape) == 1 or (len(variances) > 2 and not slot.kind.shape):
                for index in range(slot.span.start, slot.span.stop):
                    start = first.copy()
                    start[index] *= _ALL_BUT_ZERO
                    starts.append(start)
        return starts

    def disregarding_starts(self) -> list[Floats]:
        """The likeliest start with the variance of each of a few levels dwarfing those of the others.

        The other visits may agree closely within subjects, but only under a β that this one fits badly.
        """
        starts = []
        for slot in self._used:
            if slot.kind.is_variance and len(slot.kind.shape) == 1 and slot.kind.size <= _FEW_LEVELS:
                for level in np.eye(slot.kind.size, dtype=bool):
                    start = self.starts()[0]
                    start[slot.span] *= np.where(level, _DISREGARDED, _DWARFED)
                    starts.append(start)
        return starts

    @cached_property
    def searched(self) -> NDArray[np.bool_]:
        """Which parameters can have several maxima, other than the `scanned_variances`."""
        several = self._joined(bool(slot.kind.starts()[1:] or slot.kind.scan()) for slot in self._used) > 0
        return several & ~self.scanned_variances

    @property
    def searched_slots(self) -> Iterator[NDArray[np.bool_]]:
        """For each slot of those, which parameters are its own."""
        for slot in self._used:
            if self.searched[slot.span].any():
                yield self._joined(other is slot for other in self._used) > 0

    @cached_property
    def scanned_variances(self) -> NDArray[np.bool_]:
        """Which are variances with a scan, as a smooth's is. More rows never pin those down, so no sample can."""
        return self._joined(bool(slot.kind.is_variance and slot.kind.scan()) for slot in self._used) > 0

    def scans(self, unconstrained: Floats, among: NDArray[np.bool_] | None = None) -> list[list[Floats]]:
        """A line through `unconstrained` across the range of each parameter that has a scan and is `among` these."""
        slots = [slot for slot in self._used if among is None or among[slot.span].any()]
        lines = [[_with(unconstrained, slot, point) for point in slot.kind.scan()] for slot in slots]
        return [line for line in lines if line]

    def snapped(self, unconstrained: Floats) -> Floats:
        return self._joined(slot.kind.snapped(unconstrained[slot.span]) for slot in self._used)

    def endless(self, unconstrained: Floats) -> NDArray[np.bool_]:
        """Which are as good as at a limit that no unconstrained form reaches."""
        return self._joined(slot.kind.is_endless(unconstrained[slot.span]) for slot in self._used) > 0

    def start_from(self, values: Mapping[tuple[str, str], Any]) -> Floats:
        """The likeliest start, but for the parameters that another fit's `values` hold in the same shape."""
        start = self.starts()[0]
        for slot in self._used:
            value = values.get(slot.key)
            if value is not None and np.shape(value) == slot.kind.shape:
                factor = self._uncentring(slot, values)
                if factor != 1:  # a division would strip a value of what it remembers, such as a `PerUnit`'s range
                    value = value / factor
                unconstrained = slot.kind.unconstrained(value)
                start[slot.span] = np.where(np.isfinite(unconstrained), unconstrained, start[slot.span])
        return start

    def _uncentring(self, slot: Slot, values: Mapping[tuple[str, str], Any]) -> float:
        """The factor exp(−2 x̄ᵀγ) that takes a variance from the dispersion's mean columns x̄ to columns of zero."""
        if self.centring is None or slot not in self.centring.variances:
            return 1
        means = self.centring.means
        coefficients = values.get(self.centring.coefficients.key, ())
        return np.exp(-slot.kind.power * (means @ coefficients)) if np.shape(coefficients) == means.shape else 1

    def values(self, constrained: Floats) -> dict[tuple[str, str], Any]:
        """Each parameter's value as the user gets it back, by owner and attribute."""
        values = {slot.key: slot.kind.reported(slot.kind.value(constrained[slot.span])) for slot in self.slots}
        if self.centring is not None:
            for slot in self.centring.variances:
                values[slot.key] = values[slot.key] * self._uncentring(slot, values)
        return values

    def reported(self, constrained: Floats) -> Floats:
        """The numbers that `labels` name."""
        values = self.values(constrained)
        return self._joined(slot.kind.elements(values[slot.key]) for slot in self._used)

    def neighbours(self, constrained: Floats) -> tuple[Floats, Floats]:
        ends = [slot.kind.neighbours(constrained[slot.span]) for slot in self._used]
        return self._joined(below for below, _ in ends), self._joined(above for _, above in ends)

    def reported_jacobian(self, constrained: Floats) -> Floats:
        """The Jacobian of `reported` along the constrained parameters, (k, k), by finite differences."""
        below, above = self.neighbours(constrained)
        jacobian = np.empty((self.size, self.size))
        for place, moved in enumerate(np.eye(self.size, dtype=bool)):
            before, after = (self.values(np.where(moved, end, constrained)) for end in (below, above))
            change = self._joined(slot.kind.change(before[slot.key], after[slot.key]) for slot in self._used)
            jacobian[:, place] = change / (above[place] - below[place])
        return jacobian

    @property
    def limits(self) -> tuple[Floats, Floats]:
        """The range of each reported number."""
        lower = self._joined(slot.kind.lower for slot in self._used)
        upper = self._joined(slot.kind.upper for slot in self._used)
        return lower, upper


def _with(unconstrained: Floats, slot: Slot, piece: Floats) -> Floats:
    changed = unconstrained.copy()
    changed[slot.span] = piece
    return changed


def _with_each(unconstrained: Floats, slots: Sequence[Slot], pieces: Sequence[Any]) -> Floats:
    for slot, piece in zip(slots, pieces, strict=True):
        unconstrained = _with(unconstrained, slot, piece)
    return unconstrained
