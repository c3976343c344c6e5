"""Kernels: structures bound to their coordinates and their parameters' slots, and sums and products of them.

Every option is a product with one more small structure, so this is all the algebra that there is.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Any, NamedTuple, Protocol

import numpy as np

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.amplitudes import Deviation
from sparselmm.covariance.kinds import Interval, Real
from sparselmm.covariance.parameters import Slot
from sparselmm.covariance.points import Batch, Context, Points
from sparselmm.covariance.structure import CovarianceStructure, Entries, with_values
from sparselmm.errors import InputError


class Derivative(NamedTuple):
    """Part of a kernel's Jacobian: each entry of the blocks changes by `values` along its `parameter`."""

    parameter: int | Ints  # one for all entries, or one for each
    values: Floats  # (blocks, k, k)


class Kernel(Protocol):
    """A covariance of rows, as a function of the model's constrained parameters."""

    def at(self, constrained: Floats) -> "Kernel":
        """The kernel at these values of all the model's parameters."""

    def covariance(self, batch: Batch) -> Floats:
        """The covariance matrix of each block: (blocks, k, k)."""

    def derivatives(self, batch: Batch) -> Iterator[Derivative]:
        """The derivatives of `covariance`. Those along one parameter add up."""


@dataclass(frozen=True)
class Leaf:
    """One structure as a kernel."""

    structure: CovarianceStructure
    coordinate_set: int  # which of a batch's sets it is evaluated on
    slots: tuple[Slot, ...]
    constrained: Floats | None = None

    def at(self, constrained: Floats) -> "Leaf":
        values = {slot.attribute: slot.kind.value(constrained[slot.span]) for slot in self.slots}
        return Leaf(with_values(self.structure, values), self.coordinate_set, self.slots, constrained)

    def covariance(self, batch: Batch) -> Floats:
        points, together = batch.at(self.coordinate_set)
        return _masked(evaluate(self.structure, points), together)

    def derivatives(self, batch: Batch) -> Iterator[Derivative]:
        points, together = batch.at(self.coordinate_set)
        exact = self.structure.derivatives(points) if self.slots else {}
        for slot in self.slots:
            if not slot.kind.size:
                continue
            if slot.attribute in exact:
                found = self._exact(slot, exact[slot.attribute], points)
            else:
                found = self._differenced(slot, points)
            for index, values in found:
                yield Derivative(index, _masked(values, together))

    def _exact(self, slot: Slot, given: Any, points: Points) -> Iterator[Derivative]:
        """The derivatives that the structure has `given` for one slot, less those along an element that is held."""
        first, held = slot.span.start, slot.kind.held
        if isinstance(given, Entries):
            given = [given]
        source = f"derivatives()[{slot.attribute!r}]"
        assert self.constrained is not None
        chain = slot.kind.value_derivatives(self.constrained[slot.span])
        if chain is not None:
            yield from self._chained(first, chain, given, points, source)
            return
        if isinstance(given, list):
            for entries in given:
                element = np.add(entries.element, np.zeros(points.shape, np.intp))
                if held:
                    places = np.full(slot.kind.size + held, -1)  # negative where there is no parameter
                    places[slot.kind.free] = np.arange(slot.kind.size)
                    element = np.where(element >= 0, places[element], -1)
                yield Derivative(first + np.maximum(element, 0), np.where(element >= 0, entries.derivative, 0.0))
            return
        if not slot.kind.shape:
            yield Derivative(first, _shaped(given, points.shape, self.structure, source))
            return
        by_element = _shaped(given, (slot.kind.size + held, *points.shape), self.structure, source)
        for index, element in enumerate(slot.kind.free, first):
            yield Derivative(index, by_element[element])

    def _chained(self, first: int, chain: Floats, given: Any, points: Points, source: str) -> Iterator[Derivative]:
        """From those `given` along a value's entries, which move with the parameters by `chain`."""
        if not isinstance(given, list):
            given = _shaped(given, (chain.shape[1], *points.shape), self.structure, source)
        for index, moves in enumerate(chain, first):
            if isinstance(given, list):
                parts = (moves[entries.element] * entries.derivative for entries in given)
                yield Derivative(index, sum(parts, np.zeros(points.shape)))
            else:
                yield Derivative(index, np.tensordot(moves, given, 1))

    def _differenced(self, slot: Slot, points: Points) -> Iterator[Derivative]:
        """The derivatives for one slot, by finite differences."""
        for index, below, above, width in self.neighbours([slot]):
            yield Derivative(index, (evaluate(above, points) - evaluate(below, points)) / width)

    def neighbours(
        self, slots: Sequence[Slot] | None = None
    ) -> Iterator[tuple[int, CovarianceStructure, CovarianceStructure, float]]:
        """For each parameter of these slots, or of all: its place, the structure on either side, and the distance."""
        for slot in self.slots if slots is None else slots:
            assert self.constrained is not None
            constrained = self.constrained[slot.span]
            for element, ends in enumerate(zip(*slot.kind.neighbours(constrained), strict=True)):
                moved = (np.where(np.arange(len(constrained)) == element, end, constrained) for end in ends)
                below, above = (self.structure.replace(**{slot.attribute: slot.kind.value(one)}) for one in moved)
                yield slot.span.start + element, below, above, ends[1] - ends[0]


def evaluate(structure: CovarianceStructure, points: Points) -> Floats:
    """A structure's covariance on these points, checked for its shape."""
    return _shaped(structure.covariance(points), points.shape, structure, "covariance()")


def _shaped(result: Any, shape: tuple[int, ...], structure: CovarianceStructure, method: str) -> Floats:
    result = np.asarray(result)
    if result.shape != shape or result.dtype.kind not in "biuf":
        raise InputError(
            f"{type(structure).__name__}.{method} gave an array of {result.dtype} with the shape {result.shape}, where "
            f"real numbers with the shape {shape} are needed: one k × k matrix for each block, as in points.shape."
        )
    return result.astype(float, copy=False)


def _masked(values: Floats, together: Any) -> Floats:
    return values if together is None else np.where(together, values, 0)


@dataclass(frozen=True)
class Added:
    """The sum of kernels."""

    parts: Sequence[Kernel]

    def at(self, constrained: Floats) -> "Added":
        return replace(self, parts=[part.at(constrained) for part in self.parts])

    def covariance(self, batch: Batch) -> Floats:
        return reduce(np.add, (part.covariance(batch) for part in self.parts))

    def derivatives(self, batch: Batch) -> Iterator[Derivative]:
        for part in self.parts:
            yield from part.derivatives(batch)


@dataclass(frozen=True)
class Multiplied:
    """The entry-by-entry product of kernels."""

    parts: Sequence[Kernel]

    def at(self, constrained: Floats) -> "Multiplied":
        return replace(self, parts=[part.at(constrained) for part in self.parts])

    def covariance(self, batch: Batch) -> Floats:
        return reduce(np.multiply, (part.covariance(batch) for part in self.parts))

    def derivatives(self, batch: Batch) -> Iterator[Derivative]:
        factor = cache(lambda place: self.parts[place].covariance(batch))  # needed only beside a part with parameters
        for place, part in enumerate(self.parts):
            others = None
            for index, values in part.derivatives(batch):
                if others is None:
                    others = reduce(np.multiply, (factor(other) for other in range(len(self.parts)) if other != place))
                yield Derivative(index, values * others)


def structures_of(kernel: Kernel) -> list[CovarianceStructure]:
    """Those that a kernel adds or multiplies."""
    if isinstance(kernel, Added | Multiplied):
        return [structure for part in kernel.parts for structure in structures_of(part)]
    return [kernel.structure] if isinstance(kernel, Leaf) else []


@dataclass(frozen=True)
class Displaced:
    """One kernel's covariance, with another's derivatives."""

    moved: Kernel
    held: Kernel

    def at(self, constrained: Floats) -> "Displaced":
        return Displaced(self.moved.at(constrained), self.held)

    def covariance(self, batch: Batch) -> Floats:
        return self.moved.covariance(batch)

    def derivatives(self, batch: Batch) -> Iterator[Derivative]:
        return self.held.derivatives(batch)


def product_of(parts: Sequence[Kernel]) -> Kernel:
    return parts[0] if len(parts) == 1 else Multiplied(parts)


def contract(derivatives: Iterable[Derivative], weights: Floats, size: int) -> Floats:
    """For each of `size` parameters, the sum over all entries of its derivative times `weights`."""
    total = np.zeros(size)
    for index, values in derivatives:
        if isinstance(index, int):
            total[index] += np.einsum("bij,bij->", values, weights)
        else:
            total += np.bincount(index.ravel(), (values * weights).ravel(), size)
    return total


def apply(
    derivatives: Iterable[Derivative], vectors: Floats, total: Floats, blocks: Ints | slice = slice(None)
) -> None:
    """Add each parameter's derivative times one vector for each block to `total`, which is (parameters, blocks, k).

    `vectors` is (blocks, k), and `blocks` says which of the derivatives' blocks goes with each. The axes of `total` may
    lie in memory in any order, so that the caller gets its result without a transposing copy.
    """
    memory = total.ravel(order="K")
    along_parameters, along_blocks, along_rows = np.array(total.strides) // total.itemsize
    count, size = vectors.shape
    for index, values in derivatives:
        if isinstance(index, int):
            total[index] += np.einsum("bij,bj->bi", values[blocks], vectors)
        else:
            rows = along_blocks * np.arange(count)[:, None] + along_rows * np.arange(size)
            places = (along_parameters * index)[blocks] + rows[..., None]
            np.add.at(memory, places.ravel(), (values[blocks] * vectors[:, None, :]).ravel())


def _outer(scales: Floats) -> Floats:
    return scales[:, :, None] * scales[:, None, :]


class KnownScale(CovarianceStructure):
    """cov(i, j) = sᵢ sⱼ, for the coordinate s: weights, and the membership of a stratum."""

    def covariance(self, points: Points) -> Floats:
        return _outer(points.coordinates[..., 0])


class _Coefficients(Real):
    """One coefficient for each coordinate, which the context's levels name."""

    def __init__(self) -> None:
        super().__init__(per="level")

    def _adapt(self, context: Context, structure: Any, variance: float | None) -> None:
        super()._adapt(context, structure, variance)
        self.unit = 0.5 / np.sqrt(context.variances)


class Dispersion(CovarianceStructure):
    """cov(i, j) = sᵢ sⱼ, with log s linear in the coordinates."""

    dispersion = _Coefficients()

    def covariance(self, points: Points) -> Floats:
        return _outer(np.exp(points.coordinates @ self.dispersion))

    def derivatives(self, points: Points) -> dict[str, Floats]:
        columns = np.moveaxis(points.coordinates, -1, 0)
        return {"dispersion": (columns[..., :, None] + columns[..., None, :]) * self.covariance(points)}


class Nugget(CovarianceStructure):
    """cov(i, j) = 1 − nugget between different rows, and 1 on the diagonal."""

    nugget = Interval(0, 1, 0.2, 0.7)

    def covariance(self, points: Points) -> Floats:
        return np.broadcast_to(1 - self.nugget * (1 - points.identity[:1]), points.shape)

    def derivatives(self, points: Points) -> dict[str, Floats]:
        return {"nugget": np.broadcast_to(points.identity[:1] - 1, points.shape)}


class _Deviations(Deviation):
    """Variances whose constrained form is their square root, along which sᵢ sⱼ has a finite derivative at zero."""

    power = 2  # of its value, which is a variance

    def __init__(self) -> None:
        super().__init__(per="level")

    def value(self, constrained: Floats) -> Floats:
        return super().value(constrained) ** 2

    def unconstrained(self, value: Any) -> Floats:
        return super().unconstrained(np.sqrt(value))


class LevelScale(CovarianceStructure):
    """cov(i, j) = sᵢ sⱼ, with one standard deviation s for each level."""

    variance = _Deviations()

    def covariance(self, points: Points) -> Floats:
        return _outer(np.sqrt(self.variance)[points.level])

    def derivatives(self, points: Points) -> dict[str, Any]:
        level = points.level
        scales = np.sqrt(self.variance)[level]
        rows, columns = np.s_[:, :, None], np.s_[:, None, :]
        return {"variance": [Entries(level[rows], scales[columns]), Entries(level[columns], scales[rows])]}
