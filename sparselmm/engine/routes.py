"""The one choice of how V is computed: which operator holds W, and which evaluator makes the likelihood's sums.

It rests on what the structures declare and on facts of all the rows. No trial on some rows, or at some values of the
parameters, could show that a saving holds for the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from sparselmm.arrays import Ints
from sparselmm.codes import GroupingShape
from sparselmm.covariance.binding import needs, residual_bandwidth
from sparselmm.covariance.kernels import Added, Kernel, Leaf, Multiplied
from sparselmm.covariance.model import CovarianceModel
from sparselmm.covariance.structure import Residual
from sparselmm.covariance.structures.basic import Diagonal, Independent, Unstructured
from sparselmm.engine.banded import Windows
from sparselmm.engine.dense import Stacks, by_block_size
from sparselmm.engine.evaluators import ByLevels, ByStatistics
from sparselmm.engine.observations import Observations
from sparselmm.engine.protocols import OperatorPattern
from sparselmm.linalg.resources import require_memory

_WIDEST_LINEAR = 16  # effects for each level, since the closed form takes their fourth power
_SMALL_BLOCK = 32  # rows, up to which a dense block costs little more than a band
_BYTES_PER_ENTRY = 64  # of a dense block, in all the arrays that an evaluation keeps
_WORKING_BYTES_PER_ENTRY = 128  # of the largest block, besides, while it is worked on
_LINEAR = (Independent, Diagonal, Unstructured)  # not their subclasses, whose formula may be another


class OperatorForm(Protocol):
    """A way to hold W."""

    @property
    def bandwidth(self) -> int | None:
        """How many neighbours on each side tell all that its block tells of a row; None if it takes the whole block."""

    def arranged(self, observations: Observations, rows: Ints) -> Ints:
        """These rows, which are in the order of the observations, in the order that `pattern` needs."""

    def pattern(self, observations: Observations, solver: str) -> OperatorPattern:
        """W's pattern on rows that are in the order of `arranged`."""

    def require_memory(self, observations: Observations, what: str, cure: str) -> None:
        """Refuse rows on which W would not fit."""


@dataclass(frozen=True)
class BandedForm:
    """W⁻¹ is banded, or with a bandwidth of 0 diagonal."""

    bandwidth: int

    def arranged(self, observations: Observations, rows: Ints) -> Ints:
        return rows

    def pattern(self, observations: Observations, solver: str) -> Windows:
        return Windows(observations.coordinate_sets, observations.blocks, len(observations), self.bandwidth)

    def require_memory(self, observations: Observations, what: str, cure: str) -> None:
        """A band takes no more than a few times the rows themselves."""


@dataclass(frozen=True)
class DenseForm:
    """W is block-diagonal, with dense blocks."""

    bandwidth: None = None

    def arranged(self, observations: Observations, rows: Ints) -> Ints:
        assert observations.blocks is not None
        return rows[by_block_size(observations.blocks[rows])]

    def pattern(self, observations: Observations, solver: str) -> Stacks:
        assert observations.blocks is not None
        return Stacks(observations.coordinate_sets, observations.blocks, solver)

    def require_memory(self, observations: Observations, what: str, cure: str) -> None:
        assert observations.blocks is not None
        require_dense_blocks(observations.blocks, what, cure)


@dataclass(frozen=True)
class Route:
    """How one model's V is computed."""

    operator: OperatorForm
    by_statistics: type[ByStatistics] | None  # the evaluator to try before the one by rows, which always serves
    solver: str

    @property
    def is_diagonal(self) -> bool:
        """Whether W is."""
        return self.operator.bandwidth == 0

    @property
    def is_banded(self) -> bool:
        """Whether W⁻¹ is held as a band, and has more than its diagonal."""
        return bool(self.operator.bandwidth)

    @property
    def is_scaled_diagonal(self) -> bool:
        """Whether W is σ² times a known diagonal matrix."""
        return self.by_statistics is not None

    @property
    def has_closed_form(self) -> bool:
        """Whether V is linear in its parameters, and the evaluator gives the expected information exactly."""
        return self.by_statistics is ByLevels

    def in_dense_blocks(self) -> "Route":
        return replace(self, operator=DenseForm())


def choose_route(
    covariance: CovarianceModel, residual: Residual | None, solver: str, scaled_diagonal: bool = False
) -> tuple[CovarianceModel, Route]:
    """The route for a V that has been divided into W and UUᵀ, and that V prepared for it.

    A saved fit may have recorded that its R is a `scaled_diagonal`, where the structures do not show it. A model with
    no residual is evaluated through a working model, whose W is diagonal and changes with β.
    """
    if residual is None:
        return covariance, Route(BandedForm(0), None, solver)
    bandwidth = residual_bandwidth(residual)
    if bandwidth is None or covariance.absorbed is not None:
        return covariance, Route(DenseForm(), None, solver)

    of_w = covariance.block_parameters
    has_one_variance = bandwidth == 0 and of_w.stop - of_w.start == 1
    if not (has_one_variance and (scaled_diagonal or _is_linear(covariance.residual))):
        return covariance, Route(BandedForm(bandwidth), None, solver)
    if not _has_one_linear_g(covariance):
        return covariance, Route(BandedForm(0), ByStatistics, solver)

    (effects,) = covariance.effects
    derivatives = effects.at(covariance.parameters.typical).derivatives  # a linear G has the same ones everywhere
    linear = replace(effects, constant=derivatives)
    return replace(covariance, effects=(linear,)), Route(BandedForm(0), ByLevels, solver)


def grouping_to_absorb(
    covariance: CovarianceModel, residual: Residual, shapes: Sequence[GroupingShape], has_zero_variance_rows: bool
) -> int | None:
    """The grouping, if any, whose ZGZᵀ joins R in W. That is free where W is dense anyway.

    And where R may be singular at the maximum while V is not, only a W that holds the random effects can get there.
    """
    dense = residual_bandwidth(residual) is None
    per_visit = any(needs(term.structure, len(term.coordinates)).levels for term in residual.terms())
    for index, (shape, effects) in enumerate(zip(shapes, covariance.effects, strict=True)):
        width = len(effects.standardiser)
        most_rows = max(width, _SMALL_BLOCK) if per_visit else width
        small = 1 < shape.largest <= most_rows
        if shape.is_block and (dense or has_zero_variance_rows or small):
            return index
    return None


def _has_one_linear_g(covariance: CovarianceModel) -> bool:
    if len(covariance.effects) != 1:
        return False
    (effects,) = covariance.effects
    return len(effects.standardiser) <= _WIDEST_LINEAR and all(_is_linear(term.kernel) for term in effects.pieces)


def _is_linear(kernel: Kernel) -> bool:
    """Whether it is Σ θⱼKⱼ for constant matrices Kⱼ, with no term that is held."""
    if isinstance(kernel, Added):
        return all(map(_is_linear, kernel.parts))
    if isinstance(kernel, Multiplied):
        estimated = [part for part in kernel.parts if not _is_constant(part)]
        return len(estimated) == 1 and _is_linear(estimated[0])
    assert isinstance(kernel, Leaf)
    return type(kernel.structure) in _LINEAR and len(kernel.slots) == 1 and not kernel.slots[0].kind.held


def _is_constant(kernel: Kernel) -> bool:
    if isinstance(kernel, Added | Multiplied):
        return all(map(_is_constant, kernel.parts))
    assert isinstance(kernel, Leaf)
    return not any(slot.kind.size for slot in kernel.slots)


def require_dense_blocks(blocks: Ints, name: str, cure: str) -> None:
    """Refuse dense blocks that would not fit in memory. `blocks` gives each row's block."""
    sizes = np.bincount(blocks).astype(float)
    what = f"{name}, with dense blocks of up to {sizes.max():,.0f} rows,"
    require_memory(_BYTES_PER_ENTRY * sizes @ sizes + _WORKING_BYTES_PER_ENTRY * sizes.max() ** 2, what, cure)
