"""The random effects in U = ZΛ, through the sparse factor of C = I + UᵀW⁻¹U.

With G = ΛΛᵀ the effects are b = Λu for spherical effects u, as in Bates, Mächler, Bolker and Walker (2015).

Each grouping's effects are laid out column by column, as (q, levels), so that Λ acts on all levels in one product.
The grouping with the most effects comes first, and is eliminated first.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from sparselmm.arrays import Floats, Ints
from sparselmm.codes import lies_within, renumber
from sparselmm.covariance.model import RandomCovariance
from sparselmm.engine.observations import GroupingFactor, Pairs
from sparselmm.linalg.patterns import analyse
from sparselmm.linalg.solvers import NotPositiveDefinite, SparsePattern

DIAGONAL = None  # in place of the pairs of a diagonal W
# Beyond this the identity in C is lost to rounding, and with it any effect that the rows leave undetermined.
_LARGEST_DIAGONAL = 1e15


@dataclass(frozen=True)
class EffectBlock:
    """One random term's place in an array over all the effects."""

    grouping: int  # its place in the model
    levels: Ints  # those of the grouping that occur here
    width: int  # q
    span: slice

    def of(self, effects: Floats) -> Floats:
        """Its rows of an array over all effects, as (q, levels × columns)."""
        return effects[self.span].reshape(self.width, -1)

    def indices(self, levels: Ints) -> Ints:
        """The places of these levels' effects, as (q, levels)."""
        return self.span.start + np.arange(self.width)[:, None] * len(self.levels) + levels


@dataclass(frozen=True)
class CrossBlock:
    """The blocks of ZᵀW⁻¹Z between the levels of two terms, held as (q, q, cells).

    A cell is a pair of levels, one of each term, that some pair of rows joins.
    """

    row: EffectBlock
    column: EffectBlock
    row_levels: Ints
    column_levels: Ints
    span: slice  # among C's entries

    def of(self, entries: Floats) -> Floats:
        return entries[self.span].reshape(self.row.width, self.column.width, -1)


class EffectsPattern:
    """The analysed pattern of C. A cross block between two terms stands for its mirror image too."""

    def __init__(self, terms: Sequence[EffectBlock], cross_blocks: Sequence[CrossBlock], solver: str) -> None:
        self.terms = terms
        self.cross_blocks = cross_blocks
        self.size = terms[-1].span.stop
        self._solver = solver

    @cached_property
    def identity(self) -> Ints:
        """The places of the diagonal among C's entries."""
        return np.flatnonzero(np.equal(*self._entries()))

    @cached_property
    def pattern(self) -> SparsePattern:
        first = self.terms[0]
        levels_are_separate = len(self.cross_blocks[0].row_levels) == len(first.levels)
        leading_blocks = len(first.levels) if levels_are_separate else 0
        return analyse(*self._entries(), self.size, self._solver, (leading_blocks, first.width))

    def _entries(self) -> tuple[Ints, Ints]:
        """The row and the column of each of C's entries."""
        rows, columns = np.empty((2, self.cross_blocks[-1].span.stop), np.int32)
        for cross_block in self.cross_blocks:
            cross_block.of(rows)[:] = cross_block.row.indices(cross_block.row_levels)[:, None]
            cross_block.of(columns)[:] = cross_block.column.indices(cross_block.column_levels)
        return rows, columns

    def matrix(self, entries: Floats) -> sparse.csr_array:
        """The whole symmetric matrix that has these entries."""
        rows, columns = self._entries()
        mirrored = [cross_block.span for cross_block in self.cross_blocks if cross_block.row is not cross_block.column]

        def with_mirror(own: Any, mirror: Any) -> Any:
            return np.concatenate([own, *(mirror[span] for span in mirrored)])

        places = with_mirror(rows, columns), with_mirror(columns, rows)
        return sparse.csr_array((with_mirror(entries, entries), places), shape=(self.size, self.size))

    def directions(self, covariances: Sequence[RandomCovariance], scores: Floats, size: int) -> Floats:
        """G′ times a vector over the effects, for each of `size` parameters: (effects, size)."""
        directions = np.zeros((self.size, size))
        for term in self.terms:
            covariance = covariances[term.grouping]
            product = covariance.derivatives @ term.of(scores)  # (parameters, q, levels)
            directions[term.span, covariance.span] = product.reshape(-1, term.width * len(term.levels)).T
        return directions


class EffectsFactor:
    """The factor of C at one value of G, from the entries of ZᵀW⁻¹Z. Columns over the effects are (effects, m)."""

    def __init__(self, effects: EffectsPattern, cross: Floats, covariances: Sequence[RandomCovariance]) -> None:
        self._effects = effects
        self._cross = cross
        self._covariances = covariances
        entries = self._each_cross_block(cross, transposed=False)
        if not entries[effects.identity].max() < _LARGEST_DIAGONAL:
            raise NotPositiveDefinite
        entries[effects.identity] += 1
        self._factor = effects.pattern.factorise(entries)
        self.logdet = self._factor.logdet
        self.size = effects.size

    def _lambda(self, term: EffectBlock) -> Floats:
        """The term's Λ, a square root of its G."""
        return self._covariances[term.grouping].square_roots[0]

    def _inverse_lambda(self, term: EffectBlock) -> Floats:
        return self._covariances[term.grouping].square_roots[1]

    def _each_cross_block(self, entries: Floats, transposed: bool) -> Floats:
        """The entries of ΛᵀAΛ, or if `transposed` of ΛAΛᵀ, from those of A."""
        result = np.empty_like(entries)
        for cross_block in self._effects.cross_blocks:
            left, right = self._lambda(cross_block.row), self._lambda(cross_block.column)
            if transposed:
                left, right = left.T, right.T
            result[cross_block.span] = _congruent(left, cross_block.of(entries), right).ravel()
        return result

    def _each_term(self, matrices: Iterator[Floats], columns: Floats) -> Floats:
        """Each term's (q, q) matrix times that term's rows of the columns, for all its levels at once."""
        result = np.empty(columns.shape)
        for term, matrix in zip(self._effects.terms, matrices, strict=True):
            np.matmul(matrix, term.of(columns), out=term.of(result))
        return result

    def loads(self, columns: Floats) -> Floats:
        """Λᵀ times columns."""
        return self._each_term((self._lambda(term).T for term in self._effects.terms), columns)

    def solve(self, loads: Floats) -> Floats:
        """C⁻¹ times columns. From ΛᵀZᵀW⁻¹B that gives B's spherical effects u."""
        return np.ascontiguousarray(self._factor.solve(loads))

    def effects(self, spherical: Floats) -> Floats:
        """Λu, which is GZᵀV⁻¹B."""
        return self._each_term(map(self._lambda, self._effects.terms), spherical)

    def scores(self, spherical: Floats) -> Floats:
        """Λ⁻ᵀu, which is ZᵀV⁻¹B without the cancellation of Woodbury's form."""
        return self._each_term((self._inverse_lambda(term).T for term in self._effects.terms), spherical)

    def through(self, directions: Floats) -> Floats:
        """ZᵀV⁻¹Z times columns."""
        return self.scores(self.solve(self.loads(self._effects.matrix(self._cross) @ directions)))

    @cached_property
    def inverse(self) -> Floats:
        """C⁻¹ on its pattern."""
        return self._factor.inverse()

    def conditional(self) -> Floats:
        """The entries of ΛC⁻¹Λᵀ: the covariance of the effects given y and β."""
        return self._each_cross_block(self.inverse, transposed=True)

    @cached_property
    def level_products(self) -> Floats:
        """The (q, q, levels) blocks of ZᵀV⁻¹Z, which are all of it where a single grouping's levels do not meet."""
        (cross_block,) = self._effects.cross_blocks
        left = self._lambda(cross_block.row).T @ cross_block.of(self._cross)
        return self._inverse_lambda(cross_block.row).T @ np.einsum("acl,cbl->abl", left, cross_block.of(self.inverse))

    def posterior(self, grouping: int, spherical: Floats) -> tuple[Ints, Floats, Floats]:
        """A grouping's levels; for each, Λu as (q, columns), and its (q, q) block of ΛC⁻¹Λᵀ."""
        cross_block = next(
            cross_block
            for cross_block in self._effects.cross_blocks
            if cross_block.row.grouping == cross_block.column.grouping == grouping
        )
        term = cross_block.row
        # Without the floor on Λ, an effect that has no variance is exactly zero.
        has_variance = self._covariances[grouping].matrix.diagonal() > 0
        lambda_ = self._lambda(term) * has_variance[:, None]
        blocks = cross_block.of(self.inverse)[:, :, cross_block.row_levels == cross_block.column_levels]
        means = (lambda_ @ term.of(spherical)).reshape(term.width, len(term.levels), -1)
        covariances = _congruent(lambda_.T, blocks, lambda_.T).reshape(blocks.shape)
        return term.levels, means.swapaxes(0, 1), covariances.T

    def gradient(self, spherical: Floats, size: int, other: Floats | None = None) -> tuple[Floats, float]:
        """The gradient along G's parameters, among `size`; and along the logarithm of a scale common to every G.

        Here ∂ℓ/∂V = ½(V⁻¹BBᵀV⁻¹ − V⁻¹), for a B with these spherical effects; the second B may have `other` ones.
        """
        if other is None:
            other = spherical
        traces = self._summed_diagonal_blocks()
        gradient = np.zeros(size)
        along_scale = 0.0
        for term in self._effects.terms:
            covariance = self._covariances[term.grouping]
            inverse_lambda = self._inverse_lambda(term)
            squares = inverse_lambda.T @ (term.of(spherical) @ term.of(other).T)
            along_g = (squares - traces[term.grouping]) @ inverse_lambda  # 2 ∂ℓ/∂G
            gradient[covariance.span] = covariance.derivatives.reshape(-1, along_g.size) @ along_g.ravel()
            along_scale += np.vdot(covariance.matrix, along_g)
        return gradient / 2, along_scale / 2

    def level_gradients(self, spherical: Floats, other: Floats) -> Iterator[tuple[EffectBlock, Floats]]:
        """`gradient`, level by level: each term, and its levels' shares as (levels, its parameters)."""
        traces = {term.grouping: np.zeros((len(term.levels), term.width, term.width)) for term in self._effects.terms}
        for block in self._effects.cross_blocks:
            cross, inverse = block.of(self._cross), block.of(self.inverse)
            products = np.einsum("acn,cd,bdn->nab", cross, self._lambda(block.column), inverse)
            np.add.at(traces[block.row.grouping], block.row_levels, products)
            if block.row is not block.column:
                products = np.einsum("can,cd,dbn->nab", cross, self._lambda(block.row), inverse)
                np.add.at(traces[block.column.grouping], block.column_levels, products)
        for term in self._effects.terms:
            inverse_lambda = self._inverse_lambda(term)
            squares = np.einsum("al,bl->lab", inverse_lambda.T @ term.of(spherical), term.of(other))
            along_g = (squares - traces[term.grouping]) @ inverse_lambda
            yield term, np.einsum("jab,lab->lj", self._covariances[term.grouping].derivatives, along_g) / 2

    def _summed_diagonal_blocks(self) -> dict[int, Floats]:
        """For each grouping, the (q, q) diagonal blocks of ZᵀV⁻¹Z · Λ = ZᵀW⁻¹Z · ΛC⁻¹, summed over its levels."""
        sums: dict[int, Floats] = {term.grouping: np.zeros((term.width, term.width)) for term in self._effects.terms}
        for cross_block in self._effects.cross_blocks:
            cross, inverse = cross_block.of(self._cross), cross_block.of(self.inverse)
            sums[cross_block.row.grouping] += _inner(self._lambda(cross_block.column).T @ cross, inverse)
            if cross_block.row is not cross_block.column:
                cross, inverse = cross.swapaxes(0, 1), inverse.swapaxes(0, 1)
                sums[cross_block.column.grouping] += _inner(self._lambda(cross_block.row).T @ cross, inverse)
        return sums


def _congruent(left: Floats, blocks: Floats, right: Floats) -> Floats:
    """leftᵀ · block · right for each of (q, q, cells) blocks."""
    return left.T @ (right.T @ blocks).reshape(len(left), -1)


def _inner(first: Floats, second: Floats) -> Floats:
    """The sum over the cells of first · secondᵀ, for two sets of (q, q, cells) blocks."""
    return first.reshape(len(first), -1) @ second.reshape(len(second), -1).T


def listed(pairs: Pairs) -> tuple[Ints, Ints]:
    """The pairs as two lists of rows. Those of windows are in the order of an array of (size, size, count)."""
    if isinstance(pairs, tuple):
        return pairs
    return np.repeat(pairs, len(pairs), axis=0).ravel(), np.tile(pairs, (len(pairs), 1)).ravel()


class ZMatrix:
    """Z, as (n, effects), and its products with a W⁻¹ whose entries lie on `pairs` of rows."""

    def __init__(self, groupings: Mapping[int, GroupingFactor], pairs: Pairs | None, solver: str) -> None:
        numbered = {index: renumber(grouping.codes) for index, grouping in groupings.items()}
        self._columns = {index: grouping.columns for index, grouping in groupings.items()}
        self._codes = {index: codes for index, (_, codes) in numbered.items()}
        self._first, self._second = self._as_windows(pairs)
        terms = self._terms({index: levels for index, (levels, _) in numbered.items()})
        cross_blocks, self._cells = zip(*self._cross_blocks(terms), strict=True)
        self.effects = EffectsPattern(terms, cross_blocks, solver)
        self.z = self._matrix(terms)
        self.z_transposed = self.z.T

    def _terms(self, levels: Mapping[int, Ints]) -> list[EffectBlock]:
        """Each grouping's place among the effects, given the levels that occur. The largest comes first."""
        sizes = {index: len(levels[index]) * len(columns) for index, columns in self._columns.items()}
        terms = []
        start = 0
        for index in sorted(sizes, key=lambda index: -sizes[index]):
            stop = start + sizes[index]
            terms.append(EffectBlock(index, levels[index], len(self._columns[index]), slice(start, stop)))
            start = stop
        return terms

    def _as_windows(self, pairs: Pairs | None) -> tuple[Ints | None, Ints | None]:
        """Windows that each lie within one level of every grouping are summed as a whole. Other pairs stand alone."""
        if pairs is DIAGONAL:
            return None, None
        if not isinstance(pairs, tuple) and all((codes[pairs] == codes).all() for codes in self._codes.values()):
            return pairs, pairs
        first, second = listed(pairs)
        return first[None], second[None]

    def _cross_blocks(self, terms: list[EffectBlock]) -> Iterator[tuple[CrossBlock, Ints]]:
        """Each cross block, and the cell in it to which each pair of rows adds."""

        def codes_at(windows: Ints | None) -> dict[int, Ints]:
            return {index: _at(codes, windows)[-1] for index, codes in self._codes.items()}

        first = codes_at(self._first)
        second = first if self._first is self._second else codes_at(self._second)
        start = 0
        for place, column in enumerate(terms):
            for row in terms[place:]:
                row_codes, column_codes = first[row.grouping], second[column.grouping]
                if lies_within(column_codes, row_codes):
                    cells = column_codes
                    column_levels = np.arange(len(column.levels))
                    row_levels = np.empty_like(column_levels)
                    row_levels[column_codes] = row_codes
                else:
                    keys, cells = renumber(column_codes.astype(np.int64) * len(row.levels) + row_codes)
                    column_levels, row_levels = np.divmod(keys, len(row.levels))
                stop = start + row.width * column.width * len(row_levels)
                yield CrossBlock(row, column, row_levels, column_levels, slice(start, stop)), cells
                start = stop

    def _matrix(self, terms: list[EffectBlock]) -> sparse.csr_array:
        shape = (len(self._codes[terms[0].grouping]), sum(term.width for term in terms))
        indices = np.empty(shape, np.int32)
        values = np.empty(shape)
        place = 0
        for term in terms:
            for number, column in enumerate(self._columns[term.grouping]):
                indices[:, place] = self._codes[term.grouping] + (term.span.start + number * len(term.levels))
                values[:, place] = column
                place += 1
        starts = np.arange(0, values.size + 1, shape[1], dtype=np.int32)
        return sparse.csr_array((values.ravel(), indices.ravel(), starts), shape=(shape[0], self.effects.size))

    def _sides(self, cross_block: CrossBlock) -> tuple[Floats, Floats]:
        """The two terms' columns of Z, at the first and at the second rows of the pairs: each is (q, size, count)."""
        left = _at(self._columns[cross_block.row.grouping], self._first)
        if cross_block.row is cross_block.column and self._first is self._second:
            return left, left
        return left, _at(self._columns[cross_block.column.grouping], self._second)

    def cross(self, precision: Floats) -> Floats:
        """The entries of ZᵀW⁻¹Z, from W⁻¹ on the pairs."""
        entries = np.empty(self.effects.cross_blocks[-1].span.stop)
        for cross_block, cells in zip(self.effects.cross_blocks, self._cells, strict=True):
            left, right = self._sides(cross_block)
            blocks = cross_block.of(entries)
            symmetric = left is right
            for a, column in enumerate(left):
                weighted = np.einsum("un,uvn->vn", column, precision.reshape(-1, *right.shape[1:]))
                for b, other in enumerate(right):
                    if symmetric and b < a:
                        blocks[a, b] = blocks[b, a]
                    else:
                        blocks[a, b] = np.bincount(cells, np.einsum("vn,vn->n", weighted, other))
        return entries

    def spread(self, entries: Floats) -> Floats:
        """Z K Zᵀ on the pairs, from the entries of K. Only its symmetric part is right: that is all a trace needs."""
        total = np.zeros(1)
        for cross_block, cells in zip(self.effects.cross_blocks, self._cells, strict=True):
            left, right = self._sides(cross_block)
            copies = 1 if cross_block.row is cross_block.column else 2  # with its mirror image
            blocks = cross_block.of(entries) * copies
            for own, column in zip(blocks, left, strict=True):
                total = total + column[:, None] * np.einsum("bn,bvn->vn", own.take(cells, axis=1), right)
        return np.ravel(total)


def _at(values: Any, windows: Ints | None) -> Any:
    """The values of (…, n) at each window's rows, as (…, size, count). Without windows each row is its own."""
    return values[..., None, :] if windows is None else values.take(windows, axis=-1)
