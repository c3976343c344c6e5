"""W with dense blocks: assembled a stack at a time, and factorised by the sparse solver."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.kernels import Derivative, Kernel, apply, contract
from sparselmm.covariance.points import Coordinates
from sparselmm.engine.operators.stacks import Stack, stacked
from sparselmm.linalg.resources import threads_for
from sparselmm.linalg.solvers import NotPositiveDefinite

# Of a variance over its conditional one. Beyond it a pivot is all rounding error, and the likelihood could be anything.
_LARGEST_INFLATION = 1e14

# For square roots. All are relative to the diagonal.
_WELL_CONDITIONED = 1e-8  # the least pivot with which a Cholesky factor serves
_EIGENVALUE_FLOOR = 1e-40
_NEGATIVE = 1e-6  # for each row of a block: an eigenvalue further below zero is no rounding of its entries


class Stacks:
    """The pattern of a W with dense blocks, on rows that are in the order of `by_block_size`."""

    def __init__(self, coordinate_sets: Sequence[Coordinates], blocks: Ints, solver: str) -> None:
        self.stacks = stacked(coordinate_sets, blocks, solver)

    @property
    def factorisations(self) -> tuple[str, ...]:
        return tuple(name for stack in self.stacks for name in stack.cholesky.factorisations)

    @property
    def pairs(self) -> tuple[Ints, Ints]:
        """The rows and the columns of the entries of W⁻¹."""
        first, second = zip(*(stack.listed_pairs() for stack in self.stacks), strict=True)
        return np.concatenate(first), np.concatenate(second)

    def at(self, kernel: Kernel, parameters: slice) -> "Dense":
        return Dense(self.stacks, kernel, parameters)


class Dense:
    """The `Operator` of a W with dense blocks."""

    def __init__(self, stacks: list[Stack], kernel: Kernel, parameters: slice) -> None:
        self._stacks = stacks
        self._kernel = kernel
        self._parameters = parameters

    @cached_property
    def _inverted(self) -> list[tuple[Floats, Floats]]:
        """For each stack, the log-determinants and the inverses of its distinct blocks."""
        return [_invert(stack, stack.covariance(self._kernel)) for stack in self._stacks]

    @cached_property
    def _inverses(self) -> list[Floats]:
        """For each stack, the inverses of all its blocks."""
        return [inverses[stack.pattern] for stack, (_, inverses) in zip(self._stacks, self._inverted, strict=True)]

    @property
    def logdet(self) -> float:
        inverted = zip(self._stacks, self._inverted, strict=True)
        return sum(float(stack.counts @ logdets) for stack, (logdets, _) in inverted)

    def _times(self, blocks: Iterator[Floats] | list[Floats], columns: Floats) -> Floats:
        product = np.empty(columns.shape)
        for stack, matrices in zip(self._stacks, blocks, strict=True):
            product[stack.rows] = stack.to_rows(matrices @ stack.of(columns))
        return product

    def solve(self, columns: Floats) -> Floats:
        return self._times(self._inverses, np.ascontiguousarray(columns))

    def multiply(self, columns: Floats) -> Floats:
        blocks = (stack.covariance(self._kernel)[stack.pattern] for stack in self._stacks)
        return self._times(blocks, np.ascontiguousarray(columns))

    def squares(self, columns: Floats) -> Floats:
        """columnsᵀ W⁻¹ columns."""
        return self.solve(columns).T @ columns

    def _cholesky(self, stack: Stack) -> Floats:
        try:
            return np.linalg.cholesky(stack.covariance(self._kernel))
        except np.linalg.LinAlgError:
            raise NotPositiveDefinite from None

    def whiten(self, columns: Floats) -> Floats:
        return self._times((np.linalg.inv(self._cholesky(stack))[stack.pattern] for stack in self._stacks), columns)

    def colour(self, columns: Floats) -> Floats:
        """The inverse of `whiten`."""
        return self._times((self._cholesky(stack)[stack.pattern] for stack in self._stacks), columns)

    def precision(self) -> Floats:
        """W⁻¹ on the pairs."""
        return np.concatenate(list(map(Stack.to_pairs, self._stacks, self._inverses)))

    def times(self, entries: Floats, columns: Floats) -> Floats:
        """The matrix that has these entries on the pairs, times columns."""
        return self._times((stack.on_pairs(entries) for stack in self._stacks), columns)

    def gradient(self, errors: Floats, shared: Floats | None) -> Floats:
        """The gradient of E log p(ε), where E εεᵀ = errors · errorsᵀ + `shared` on the pairs."""
        total = np.zeros(self._parameters.stop)
        for stack, along_entries in zip(self._stacks, self._along_entries(errors, shared), strict=True):
            total += contract(stack.derivatives(self._kernel), along_entries, len(total))
        return total[self._parameters] / 2

    def derivatives_times(self, vector: Floats) -> Floats:
        """W′ times a vector for each parameter: (rows, parameters)."""
        return self._applied((stack.derivatives(self._kernel) for stack in self._stacks), vector)

    def gradient_and_times(self, errors: Floats, shared: Floats | None, vector: Floats) -> tuple[Floats, Floats]:
        """The last two from one evaluation of the derivatives, which are most of the cost and too large to keep."""
        total = np.zeros(self._parameters.stop)

        def contracted(stack: Stack, along_entries: Floats) -> Iterator[Derivative]:
            for derivative in stack.derivatives(self._kernel):
                total[:] += contract([derivative], along_entries, len(total))
                yield derivative

        product = self._applied(map(contracted, self._stacks, self._along_entries(errors, shared)), vector)
        return total[self._parameters] / 2, product

    def _along_entries(self, errors: Floats, shared: Floats | None) -> Iterator[Floats]:
        """For each stack, twice the derivative of E log p(ε) along the entries of its distinct blocks."""
        solved = self.solve(errors)
        for stack, (_, inverses) in zip(self._stacks, self._inverted, strict=True):
            own = stack.of(solved)
            squares = stack.by_pattern(own @ np.ascontiguousarray(own.mT))
            if shared is None:
                squares -= stack.counts[:, None, None] * inverses
            else:
                squares -= _marginal_precisions(inverses, stack.by_pattern(stack.on_pairs(shared)), stack.counts)
            yield squares

    def _applied(self, derivatives: Iterator[Iterator[Derivative]], vector: Floats) -> Floats:
        """W′ times a vector for each parameter, from each stack's derivatives."""
        product = np.empty((len(vector), self._parameters.stop))
        for stack, own in zip(self._stacks, derivatives, strict=True):
            vectors = stack.of(vector)
            total = np.zeros((*vectors.shape, self._parameters.stop))
            apply(own, vectors, total.transpose(2, 0, 1), stack.pattern)
            product[stack.rows] = stack.to_rows(total)
        return product[:, self._parameters]


class Rooted(Dense):
    """Such a W through a square root L of each block, which it has even where it is singular."""

    @cached_property
    def _roots(self) -> list[tuple[Floats, Floats]]:
        """For each stack, L and L⁻¹ of its distinct blocks."""
        return [_square_roots(stack.covariance(self._kernel), stack.is_present) for stack in self._stacks]

    def _by_root(self, columns: Floats, inverse: bool, transposed: bool) -> Floats:
        chosen = (pair[inverse][stack.pattern] for stack, pair in zip(self._stacks, self._roots, strict=True))
        return self._times((blocks.mT if transposed else blocks for blocks in chosen), np.ascontiguousarray(columns))

    def colour(self, columns: Floats, transposed: bool = False) -> Floats:
        return self._by_root(columns, False, transposed)

    def whiten(self, columns: Floats, transposed: bool = False) -> Floats:
        return self._by_root(columns, True, transposed)

    def multiply(self, columns: Floats) -> Floats:
        return self.colour(self.colour(columns, transposed=True))

    @cached_property
    def _derivatives(self) -> list[list[Derivative]]:
        return [list(stack.derivatives(self._kernel)) for stack in self._stacks]

    def derivatives_times(self, vector: Floats) -> Floats:
        return self._applied(map(iter, self._derivatives), vector)

    def whitened_gradient(self, left: Floats, right: Floats, less: Floats) -> Floats:
        """½ tr(W′ L⁻ᵀ M L⁻¹) along each parameter, where M is left · rightᵀ minus `less` on the pairs."""
        total = np.zeros(self._parameters.stop)
        for stack, (_, inverses), derivatives in zip(self._stacks, self._roots, self._derivatives, strict=True):
            middle = stack.of(left) @ stack.of(right).mT
            middle -= stack.on_pairs(less)
            with threads_for(4.0 * stack.size**3):
                total += contract(derivatives, inverses.mT @ stack.by_pattern(middle) @ inverses, len(total))
        return total[self._parameters] / 2


def _square_roots(blocks: Floats, is_present: NDArray[np.bool_]) -> tuple[Floats, Floats]:
    """Cholesky factors and their inverses; or where those would lose digits, eigenvectors times their lengths."""
    diagonals = np.einsum("bii->bi", blocks)
    if not np.isfinite(blocks).all():
        raise NotPositiveDefinite
    with threads_for(3.0 * blocks.shape[1] ** 3):
        with suppress(np.linalg.LinAlgError):
            cholesky = np.linalg.cholesky(blocks)
            if np.all(np.einsum("bii->bi", cholesky) ** 2 > _WELL_CONDITIONED * diagonals):
                return cholesky, np.linalg.inv(cholesky) if len(blocks) > 1 else lapack.dtrtri(cholesky[0], 1)[0][None]
        scales = np.sqrt(np.where(diagonals > 0, diagonals, _EIGENVALUE_FLOOR))[:, :, None]
        correlations = blocks / scales / scales.mT
        # With eigenvalues above any of the block's own, the padding's eigenvectors come last, as its rows do.
        np.einsum("bii->bi", correlations)[~is_present] += blocks.shape[1]
        values, axes = np.linalg.eigh(correlations)
    if values.min() < -_NEGATIVE * blocks.shape[1]:
        raise NotPositiveDefinite
    # What L⁻¹ multiplies is as small as L in the same directions, so the floor costs no accuracy: see G's roots.
    lengths = np.sqrt(np.maximum(values, _EIGENVALUE_FLOOR))[:, None, :]
    return scales * axes * lengths, (axes / lengths / scales).mT


def _marginal_precisions(inverses: Floats, shared: Floats, counts: Floats) -> Floats:
    """counts · W⁻¹ − W⁻¹ · shared · W⁻¹, which is V⁻¹ on the blocks, summed over those of each pattern.

    The two terms cancel where W is nearly singular and V is not. Once whitened, they do so in that direction alone.
    """
    try:
        cholesky = np.linalg.cholesky(inverses)
    except np.linalg.LinAlgError:
        return np.full_like(inverses, np.nan)
    whitened = counts[:, None, None] * np.eye(inverses.shape[1]) - cholesky.mT @ shared @ cholesky
    return cholesky @ whitened @ cholesky.mT


def _invert(stack: Stack, blocks: Floats) -> tuple[Floats, Floats]:
    logdets, inverses = stack.cholesky.invert(blocks)
    if np.einsum("bii,bii->bi", blocks, inverses).max() > _LARGEST_INFLATION:
        raise NotPositiveDefinite
    return logdets, inverses
