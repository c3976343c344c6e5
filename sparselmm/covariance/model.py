"""V = W + UUᵀ as a function of the parameters: W holds R, and U = ZΛ the random effects that W does not absorb.

The engine sees Z with orthonormal columns, so that neither their units nor their origin can matter.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple
from uuid import UUID, uuid4

import numpy as np
from scipy.linalg import block_diag, lapack

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.binding import Binder, Scale, needs
from sparselmm.covariance.kernels import Added, Derivative, Displaced, Kernel
from sparselmm.covariance.kinds import congruence
from sparselmm.covariance.parameters import Parameters
from sparselmm.covariance.points import Batch, Context, Coordinates
from sparselmm.covariance.structure import CovarianceStructure, option
from sparselmm.errors import InputError


@dataclass(frozen=True)
class StatedTerm:
    """One `structure(columns | group)`."""

    structure: CovarianceStructure
    owner: str
    columns: tuple[str, ...]
    positions: Floats | Ints


class _BoundTerm(NamedTuple):
    kernel: Kernel
    batch: Batch
    to_user: Floats  # from the effects that the structure describes
    to_standard: Floats


@dataclass(frozen=True)
class RandomCovariance:
    pieces: tuple[_BoundTerm, ...]
    standardiser: Floats  # the user's Z times this is the engine's; it takes the engine's effects to the user's
    span: slice  # of its parameters
    scale: float  # a rough size of the response's variance
    r_factor: Floats  # R of Z / √n = QR: all that binding took from the rows
    constant: Floats | None = None  # its derivatives, where they are known to be the same everywhere

    def at(self, constrained: Floats) -> "RandomCovariance":
        pieces = tuple(_BoundTerm(piece.kernel.at(constrained), *piece[1:]) for piece in self.pieces)
        return RandomCovariance(pieces, self.standardiser, self.span, self.scale, self.r_factor, self.constant)

    @cached_property
    def matrix(self) -> Floats:
        """G for the engine's Z."""
        return reduce(np.add, (p.to_standard @ p.kernel.covariance(p.batch)[0] @ p.to_standard.T for p in self.pieces))

    @property
    def user_matrix(self) -> Floats:
        return block_diag(
            *(congruence(piece.to_user, piece.kernel.covariance(piece.batch)[0]) for piece in self.pieces)
        )

    @cached_property
    def derivatives(self) -> Floats:
        """Of `matrix`, along each of its parameters."""
        if self.constant is not None:
            return self.constant
        total = np.zeros((self.span.stop - self.span.start, *self.standardiser.shape))
        for piece in self.pieces:
            for index, values in piece.kernel.derivatives(piece.batch):
                if isinstance(index, int):
                    total[index - self.span.start] += piece.to_standard @ values[0] @ piece.to_standard.T
                else:
                    own = np.where(index == np.arange(self.span.start, self.span.stop)[:, None, None], values, 0)
                    total += piece.to_standard @ own @ piece.to_standard.T
        return total

    @cached_property
    def spectrum(self) -> tuple[Floats, Floats]:
        """G's eigenvalues and eigenvectors."""
        return lapack.dsyev(self.matrix)[:2]

    def is_singular(self, noise: Callable[[], float]) -> bool:
        """Whether some combination of the effects has no variance to speak of, beside errors of variance `noise()`."""
        least, greatest = self.spectrum[0][[0, -1]]
        # The noise takes a pass over the rows, so it is asked for last.
        return bool(least <= 1e-14 * greatest or (least <= 1e-8 * self.scale and least <= 1e-8 * noise()))

    @cached_property
    def roots(self) -> tuple[Floats, Floats]:
        """Λ with G = ΛΛᵀ, and Λ⁻¹.

        Eigenvalues are floored far below any that matter. What Λ⁻¹ multiplies is as small as Λ in the same
        directions, and known there to full relative precision, so the product is exact even for a singular G.
        """
        values, axes = self.spectrum
        lengths = np.sqrt(np.maximum(values, 1e-40 * self.scale))
        return axes * lengths, (axes / lengths).T


@dataclass(frozen=True)
class Absorbed:
    """ZGZᵀ as a kernel, for a grouping whose levels are the residual's blocks. Its site's coordinates are Z."""

    effects: RandomCovariance
    coordinate_set: int

    def at(self, constrained: Floats) -> "Absorbed":
        return Absorbed(self.effects.at(constrained), self.coordinate_set)

    def _spread(self, matrix: Floats, batch: Batch) -> Floats:
        z = batch.at(self.coordinate_set)[0].coordinates
        return (z.reshape(-1, len(matrix)) @ matrix).reshape(z.shape) @ z.mT

    def covariance(self, batch: Batch) -> Floats:
        return self._spread(self.effects.matrix, batch)

    def derivatives(self, batch: Batch) -> Iterator[Derivative]:
        for index, derivative in enumerate(self.effects.derivatives, self.effects.span.start):
            yield Derivative(index, self._spread(derivative, batch))


@dataclass(frozen=True, eq=False)
class CovarianceModel:
    parameters: Parameters  # those of each G, then R's
    effects: tuple[RandomCovariance, ...]  # one for each grouping
    residual: Kernel
    owners: tuple[Mapping[Any, str], ...]  # of the parameters of each structure in R, by stratum
    absorbed: int | None = None  # the grouping that W takes in, whose Z is then the last of the rows' sites
    constrained: Floats | None = None
    token: UUID = field(default_factory=uuid4, init=False)  # its identity, which holds in another process too

    def at(self, constrained: Floats) -> "CovarianceModel":
        effects = tuple(one.at(constrained) for one in self.effects)
        return CovarianceModel(
            self.parameters, effects, self.residual.at(constrained), self.owners, self.absorbed, constrained
        )

    def moved(self, constrained: Floats) -> "CovarianceModel":
        """V at other parameters, with the derivatives that it has at these."""
        there = self.at(constrained)
        pairs = zip(there.effects, self.effects, strict=True)
        effects = tuple(replace(theirs, constant=ours.derivatives) for theirs, ours in pairs)
        return replace(there, effects=effects, residual=Displaced(there.residual, self.residual))

    @property
    def absorbed_kernel(self) -> Kernel | None:
        return None if self.absorbed is None else Absorbed(self.effects[self.absorbed], coordinate_set=-1)

    @property
    def block_kernel(self) -> Kernel:
        """W."""
        absorbed = self.absorbed_kernel
        return self.residual if absorbed is None else Added([self.residual, absorbed])

    @property
    def block_parameters(self) -> slice:
        """The parameters on which W may depend."""
        first = self.effects[-1].span.stop if self.effects and self.absorbed is None else 0
        return slice(first, self.parameters.size)

    @property
    def visit_variances(self) -> list[int]:
        """For each structure in R, how many visits have an estimated variance of their own."""
        slots = [slot for slot in self.parameters.slots if slot.kind.is_variance and slot.kind.needs_levels]
        return [
            max((slot.kind.shape[0] for slot in slots if slot.owner in owners.values() and slot.kind.size), default=0)
            for owners in self.owners
        ]

    @property
    def heteroscedastic(self) -> bool:
        """Whether R's variance is estimated apart for some visits, strata or values of a dispersion column."""
        strata = any(len(owners) > 1 for owners in self.owners)
        return strata or any(self.visit_variances) or self.parameters.centring is not None

    @property
    def low_rank(self) -> list[int]:
        """The groupings in U."""
        return [index for index in range(len(self.effects)) if index != self.absorbed]


def bind_random(
    binder: Binder, terms: Sequence[StatedTerm], root: Floats, variance: float, total: float
) -> RandomCovariance:
    """G for all the terms of one grouping, to start by explaining `variance` of `total`. `root` is R of Z / √n = QR."""
    standardiser, to_standard = _orthonormaliser(root)
    start, first, pieces = binder.size, 0, []
    for term in terms:
        columns = slice(first, first := first + len(term.columns))
        share = variance * len(term.columns) / len(root)
        own = standardiser if len(terms) == 1 else _orthonormaliser(root[:, columns])[0]
        pieces.append(_bind_term(binder, term, root[:, columns], own, to_standard[:, columns], share))
    return RandomCovariance(tuple(pieces), standardiser, slice(start, binder.size), total, root)


def _orthonormaliser(root: Floats) -> tuple[Floats, Floats]:
    """A triangular matrix that makes these columns orthonormal, and its inverse. Aliased ones are only scaled."""
    lengths = np.linalg.norm(root, axis=0)
    lengths = np.where(lengths > 0, lengths, 1)
    upper = np.asarray(np.linalg.qr(root / lengths, mode="r"))
    # Columns that never meet, such as a factor's, must stay exactly apart: their covariance may be unknown.
    upper = np.where(np.abs(upper) > 1e-14, upper, 0) * np.sign(np.diag(upper))[:, None]
    if np.diag(upper).min() < 1e-13:
        upper = np.eye(len(lengths))
    return np.linalg.inv(upper) / lengths[:, None], upper * lengths


def _bind_term(
    binder: Binder, term: StatedTerm, root: Floats, standardiser: Floats, to_standard: Floats, variance: float
) -> _BoundTerm:
    structure, size = term.structure, len(term.columns)
    if option(structure, "by"):
        raise InputError(
            f"by= does not apply to the random effects of {term.owner}. For a variance in each stratum, put the "
            "stratum in the term, as in diagonal(0 + arm | id)."
        )
    # A structure over steps counts its levels in the visits' order, which need not be that of Z's columns.
    order = np.argsort(term.positions) if needs(structure, 1).reads == "lags" else np.arange(size)
    coordinates, levels = (
        Coordinates(term.positions[:, None].astype(float), np.argsort(order)),
        tuple(term.columns[i] for i in order),
    )
    batch = Batch([coordinates], np.arange(size)[None])
    if structure.basis_free and not vars(structure):
        basis = standardiser
        context = Context(coordinates, term.columns, basis=basis)
    else:
        basis, squares = np.eye(size), np.square(root).sum(axis=0)[order]
        context = Context(coordinates, levels, known={"variances": 1 / np.where(squares > 0, squares, 1)})
    to_standard = to_standard @ basis

    def explained(kernel: Kernel) -> float:
        return float(np.trace(to_standard @ kernel.covariance(batch)[0] @ to_standard.T))

    kernel = binder.calibrated(structure, 0, context, term.owner, Scale(variance), explained)
    return _BoundTerm(kernel, batch, basis, to_standard)
