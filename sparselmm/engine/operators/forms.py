"""The ways to hold a covariance, and the choice among them from what its structures declare."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sparselmm.arrays import Ints
from sparselmm.codes import lies_within
from sparselmm.covariance.binding import gives_precision, neighbours_of, residual_bandwidth
from sparselmm.covariance.kernels import Kernel, Leaf
from sparselmm.covariance.points import Places
from sparselmm.covariance.structure import Residual
from sparselmm.covariance.structures.related import PrecisionStructure
from sparselmm.engine.operators.banded import Windows
from sparselmm.engine.operators.dense import Stacks
from sparselmm.engine.operators.interface import OperatorPattern
from sparselmm.engine.operators.precision import PrecisionPattern
from sparselmm.engine.operators.series import Steps
from sparselmm.engine.operators.stacks import by_block_size
from sparselmm.engine.operators.vecchia import Neighbours, ordered
from sparselmm.linalg.resources import require_memory

LONG_SERIES = 32  # rows, up to which dense blocks cost little more
_SERIES_CURE = "A long series is held in dense blocks only where a random term varies within it. Drop that term."

_BYTES_PER_ENTRY = 64  # of a dense block, in all the arrays that an evaluation keeps
_WORKING_BYTES_PER_ENTRY = 128  # of the largest block, besides, while it is worked on
_BYTES_PER_WINDOW_ENTRY = 16  # its distances, and its factor


class OperatorForm(Protocol):
    """A way to hold W."""

    @property
    def bandwidth(self) -> int | None:
        """How many rows on each side tell all that its block tells of a row; None if no such number does."""

    def arranged(self, places: Places, rows: Ints) -> Ints:
        """These rows, which are sorted by block and then by coordinates, in the order that `pattern` needs."""

    def pattern(self, places: Places, solver: str) -> OperatorPattern:
        """W's pattern on rows that are in the order of `arranged`."""

    def require_memory(self, places: Places, what: str, cure: str) -> None:
        """Refuse rows on which W would not fit."""


def form_of(stated: Residual, start: Callable[[], Kernel]) -> OperatorForm:
    """The cheapest form for R or for K. `start` gives its kernel at the starting values."""
    neighbours = neighbours_of(stated)
    bandwidth = residual_bandwidth(stated)
    if gives_precision(stated):
        leaf = start()
        if isinstance(leaf, Leaf):  # and not multiplied by weights or a dispersion
            assert isinstance(leaf.structure, PrecisionStructure)
            return PrecisionForm(leaf.structure)
    if bandwidth is not None:
        return BandedForm(bandwidth)
    return DenseForm() if neighbours is None else NeighboursForm(*neighbours)


@dataclass(frozen=True)
class BandedForm:
    """W⁻¹ is banded, or with a bandwidth of 0 diagonal."""

    bandwidth: int

    def arranged(self, places: Places, rows: Ints) -> Ints:
        return rows

    def pattern(self, places: Places, solver: str) -> Windows:
        return Windows.preceding(places, self.bandwidth)

    def require_memory(self, places: Places, what: str, cure: str) -> None:
        """A band takes no more than a few times the rows themselves."""


@dataclass(frozen=True)
class DenseForm:
    """W is block-diagonal, with dense blocks."""

    bandwidth: None = None

    def arranged(self, places: Places, rows: Ints) -> Ints:
        assert places.blocks is not None
        return rows[by_block_size(places.blocks[rows])]

    def pattern(self, places: Places, solver: str) -> Stacks:
        assert places.blocks is not None
        return Stacks(places.coordinate_sets, places.blocks, solver)

    def require_memory(self, places: Places, what: str, cure: str) -> None:
        assert places.blocks is not None
        require_dense_blocks(places.blocks, what, cure)


@dataclass(frozen=True)
class SeriesForm:
    """W is a Markov process plus noise. A chunk holds it as `steps` if it can, and otherwise in dense blocks."""

    bandwidth: None = None

    def arranged(self, places: Places, rows: Ints) -> Ints:
        """The order of dense blocks, which suits the steps too."""
        return DenseForm().arranged(places, rows)

    def pattern(self, places: Places, solver: str) -> Stacks:
        """That of a chunk with no `steps`. New rows may need more memory for it than a fit did."""
        DenseForm().require_memory(places, "The residual covariance", _SERIES_CURE)
        return DenseForm().pattern(places, solver)

    def require_memory(self, places: Places, what: str, cure: str) -> None:
        """That depends on the groupings too: see `require_memory_beside`."""

    def require_memory_beside(self, places: Places, groupings: Sequence[Ints], what: str) -> None:
        """Refuse rows whose blocks must be dense, and would not fit."""
        if self.steps(places, groupings) is None:
            DenseForm().require_memory(places, what, _SERIES_CURE)

    def steps(self, places: Places, groupings: Sequence[Ints]) -> Steps | None:
        """The pattern that takes O(rows), if some block is long and each lies within one level of these groupings."""
        blocks = places.blocks
        assert blocks is not None
        is_long = np.unique_counts(blocks).counts.max() > LONG_SERIES
        return Steps(places) if is_long and all(lies_within(blocks, codes) for codes in groupings) else None


@dataclass(frozen=True)
class NeighboursForm:
    """Each row depends on its `count` nearest earlier rows alone."""

    count: int
    coordinate_set: int  # in which they are nearest
    bandwidth: None = None

    def arranged(self, places: Places, rows: Ints) -> Ints:
        return ordered(places, self.coordinate_set, rows)

    def pattern(self, places: Places, solver: str) -> Neighbours:
        return Neighbours(places, self.coordinate_set, self.count)

    def require_memory(self, places: Places, what: str, cure: str) -> None:
        assert places.blocks is not None
        window = min(self.count + 1.0, np.bincount(places.blocks).max())
        require_memory(_BYTES_PER_WINDOW_ENTRY * len(places) * window**2, what, "Use fewer neighbours.")


@dataclass(frozen=True)
class PrecisionForm:
    """W is part of the inverse of a sparse matrix."""

    start: PrecisionStructure
    bandwidth: None = None

    def arranged(self, places: Places, rows: Ints) -> Ints:
        return rows

    def pattern(self, places: Places, solver: str) -> PrecisionPattern:
        return PrecisionPattern(places, self.start, solver)

    def require_memory(self, places: Places, what: str, cure: str) -> None:
        """The size of the factor is known once its pattern is analysed, which refuses it then."""


def require_dense_blocks(blocks: Ints, name: str, cure: str) -> None:
    """Refuse dense blocks that would not fit in memory. `blocks` gives each row's block."""
    sizes = np.bincount(blocks).astype(float)
    what = f"{name}, with dense blocks of up to {sizes.max():,.0f} rows,"
    require_memory(_BYTES_PER_ENTRY * sizes @ sizes + _WORKING_BYTES_PER_ENTRY * sizes.max() ** 2, what, cure)
