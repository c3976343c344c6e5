"""The random effects in U = ZΛ, through the sparse factor of C = I + UᵀW⁻¹U.

With G = ΛΛᵀ the effects are b = Λu for spherical effects u, as in Bates, Mächler, Bolker and Walker (2015).

Each grouping's effects are laid out column by column, as (q, levels), so that Λ acts on all levels in one product.
The grouping with the most effects comes first, and is eliminated first. Where a grouping's levels are
correlated, C takes their covariance K as `levels.py` describes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from sparselmm.arrays import Floats, Ints
from sparselmm.codes import lies_within, renumber
from sparselmm.covariance.model import RandomCovariance
from sparselmm.engine.levels import LevelPattern, Prior
from sparselmm.engine.observations import GroupingFactor
from sparselmm.engine.operators.interface import Pairs, listed
from sparselmm.linalg.patterns import analyse
from sparselmm.linalg.resources import require_memory, threads_for
from sparselmm.linalg.solvers import NotPositiveDefinite, SparsePattern

DIAGONAL = None  # in place of the pairs of a diagonal W
# Beyond this the identity in C is lost to rounding, and with it any effect that the rows leave undetermined.
_LARGEST_DIAGONAL = 1e15
_BYTES_PER_ENTRY = 128.0  # of C where a root of K has filled it in, in all its copies and indices


@dataclass(frozen=True)
class EffectBlock:
    """One random term's place in an array over all the effects."""

    grouping: int  # its place in the model
    levels: Ints  # those of the grouping that occur here
    width: int  # q
    span: slice
    correlation: LevelPattern | None = None  # None where the levels are independent

    @property
    def dense_blocks(self) -> Ints | None:
        """Each level's block, where K enters through its root."""
        return None if self.correlation is None else self.correlation.dense_blocks

    def by_level(self, effects: Floats) -> Floats:
        """Its rows of an array over all effects, as (levels, q × columns)."""
        return np.hstack(list(effects[self.span].reshape(self.width, len(self.levels), -1)))

    def of(self, effects: Floats) -> Floats:
        """Its rows of an array over all effects, as (q, levels × columns)."""
        return effects[self.span].reshape(self.width, -1)

    def indices(self, levels: Ints) -> Ints:
        """The places of these levels' effects, as (q, levels)."""
        return self.span.start + np.arange(self.width)[:, None] * len(self.levels) + levels


class _Spread(NamedTuple):
    """Cells laid out as (levels, width), so that the cells of a block of K with any other level share a column."""

    places: Ints
    width: int

    @classmethod
    def of(cls, blocks: Ints | None, levels: Ints, others: Ints) -> "_Spread | None":
        """For cells that have these `levels` on a side with these `blocks`, and the `others` on their other side."""
        if blocks is None:
            return None
        radix = int(others.max()) + 1
        keys, columns = renumber(blocks[levels].astype(np.int64) * radix + others)
        slots = np.arange(len(keys)) - np.searchsorted(keys // radix, keys // radix)
        width = int(slots.max()) + 1
        return cls(levels.astype(np.int64) * width + slots[columns], width)

    def through(self, function: Callable[[Floats], Floats], blocks: Floats, levels: int) -> Floats:
        """A function of columns over the levels, applied to (q, q, cells) entries along this side."""
        result = np.empty(blocks.shape)
        for pair in np.ndindex(blocks.shape[:2]):
            columns = np.zeros(levels * self.width)
            columns[self.places] = blocks[pair]
            result[pair] = function(columns.reshape(levels, -1)).take(self.places)
        return result


@dataclass(frozen=True)
class CrossBlock:
    """The blocks of ZᵀW⁻¹Z between the levels of two terms, held as (q, q, cells).

    A cell is a pair of levels, one of each term, that some pair of rows joins, or that K does.
    """

    row: EffectBlock
    column: EffectBlock
    row_levels: Ints
    column_levels: Ints
    span: slice  # among C's entries
    of_pairs: Ints | None = None  # within one term whose levels are correlated: the cell of each of K's pairs

    @classmethod
    def joining(
        cls, row: EffectBlock, column: EffectBlock, row_codes: Ints, column_codes: Ints, start: int
    ) -> tuple["CrossBlock", Ints]:
        """The block whose entries begin at `start`, for these pairs of levels; and each pair's cell in it."""
        of_pairs = None
        if row.correlation or column.correlation:
            row_levels, column_levels, cells, of_pairs = _joined_cells(row, column, row_codes, column_codes)
        elif lies_within(column_codes, row_codes):
            cells = column_codes
            column_levels = np.arange(len(column.levels))
            row_levels = np.empty_like(column_levels)
            row_levels[column_codes] = row_codes
        else:
            keys, cells = renumber(column_codes.astype(np.int64) * len(row.levels) + row_codes)
            column_levels, row_levels = np.divmod(keys, len(row.levels))
        stop = start + row.width * column.width * len(row_levels)
        return cls(row, column, row_levels, column_levels, slice(start, stop), of_pairs), cells

    @cached_property
    def spreads(self) -> tuple[_Spread | None, _Spread | None]:
        """For the row's side and for the column's, where K's root acts on that side."""
        return (
            _Spread.of(self.row.dense_blocks, self.row_levels, self.column_levels),
            _Spread.of(self.column.dense_blocks, self.column_levels, self.row_levels),
        )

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

    @property
    def factorisations(self) -> tuple[str, ...]:
        """The names of those that run for each K, and for C."""
        of_levels = (term.correlation for term in self.terms if term.correlation and term.dense_blocks is None)
        return (*(name for one in of_levels for name in one.pattern.factorisations), *self.pattern.factorisations)

    def own_block(self, grouping: int) -> CrossBlock:
        """The cross block of a grouping with itself."""
        return next(block for block in self.cross_blocks if block.row.grouping == block.column.grouping == grouping)

    def priors(self, covariances: Sequence[RandomCovariance]) -> list[tuple[EffectBlock, Prior]]:
        """The terms whose levels are correlated, each at its K."""
        found = []
        for term in self.terms:
            if term.correlation is not None:
                levels = covariances[term.grouping].k
                assert levels is not None
                found.append((term, term.correlation.at(levels)))
        return found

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
        """The derivative of K ⊗ G times a vector over the effects, for each of `size` parameters: (effects, size)."""
        directions = np.zeros((self.size, size))
        operators = {term.grouping: prior.operator for term, prior in self.priors(covariances)}
        for term in self.terms:
            covariance, own = covariances[term.grouping], term.of(scores)
            if covariance.k is None:
                product = covariance.derivatives @ own  # (parameters, q, levels)
            else:
                operator, span = operators[term.grouping], covariance.k.span
                product = covariance.derivatives @ operator.multiply(own.T).T
                if span.stop > span.start:  # K's parameters come last
                    along_k = [operator.derivatives_times(vector).T for vector in covariance.matrix @ own]
                    product[span.start - span.stop :] = np.stack(along_k, axis=1)
            directions[term.span, covariance.span] = product.reshape(-1, term.width * len(term.levels)).T
        return directions


class EffectsFactor:
    """The factor of C at one value of G, from the entries of ZᵀW⁻¹Z. Columns over the effects are (effects, m)."""

    def __init__(self, effects: EffectsPattern, cross: Floats, covariances: Sequence[RandomCovariance]) -> None:
        self._effects = effects
        self._covariances = covariances
        self._priors = effects.priors(covariances)
        self._plain_cross = cross
        self._cross = self._through_roots(cross, transposed=True)  # as the effects see it, but for Λ
        entries = self._each_cross_block(self._cross, transposed=False)
        if not entries[effects.identity].max() < _LARGEST_DIAGONAL:
            raise NotPositiveDefinite
        self._add_precision(entries)
        self._factor = effects.pattern.factorise(entries)
        self.logdet = self._factor.logdet + sum(term.width * prior.logdet for term, prior in self._priors)
        """log|I + UᵀW⁻¹U|, however K is held."""
        self.size = effects.size

    def _add_precision(self, entries: Floats) -> None:
        """That of the spherical effects: the identity, or a term's K⁻¹ for each of its effects."""
        diagonal = self._effects.identity
        for term, prior in self._priors:
            if term.dense_blocks is None:
                block = self._effects.own_block(term.grouping)
                assert block.of_pairs is not None
                precision = np.bincount(block.of_pairs, prior.operator.precision(), len(block.row_levels))
                np.einsum("aac->ac", block.of(entries))[:] += precision
                diagonal = diagonal[(diagonal < block.span.start) | (diagonal >= block.span.stop)]
        entries[diagonal] += 1

    def _through_roots(self, entries: Floats, transposed: bool) -> Floats:
        """The entries of LALᵀ, or if `transposed` of LᵀAL, where L holds the roots of K."""
        roots = {term.grouping: prior.root for term, prior in self._priors if term.dense_blocks is not None}
        if not roots:
            return entries
        result = entries.copy()
        for block in self._effects.cross_blocks:
            for term, spread in zip((block.row, block.column), block.spreads, strict=True):
                if spread is not None:
                    root = partial(roots[term.grouping], transposed=transposed)
                    with threads_for(2.0 * len(term.levels) * spread.width**2):
                        block.of(result)[:] = spread.through(root, block.of(result), len(term.levels))
        return result

    def _each_prior(self, function: Callable[[Prior, Floats], Floats], columns: Floats) -> Floats:
        """A function of each correlated term's prior, applied to that term's rows of the columns."""
        if not self._priors:
            return columns
        result = np.array(columns, order="C")
        for term, prior in self._priors:
            for of_effect in result[term.span].reshape(term.width, len(term.levels), -1):
                of_effect[:] = function(prior, of_effect)
        return result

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
        """Λᵀ times columns. Here and below, Λ includes any root of K."""
        columns = self._each_prior(lambda prior, own: prior.root(own, transposed=True), columns)
        return self._each_term((self._lambda(term).T for term in self._effects.terms), columns)

    def solve(self, loads: Floats) -> Floats:
        """C⁻¹ times columns. From ΛᵀZᵀW⁻¹B that gives B's spherical effects u."""
        return np.ascontiguousarray(self._factor.solve(loads))

    def effects(self, spherical: Floats) -> Floats:
        """Λu, which is GZᵀV⁻¹B."""
        spherical = self._each_prior(lambda prior, own: prior.root(own, transposed=False), spherical)
        return self._each_term(map(self._lambda, self._effects.terms), spherical)

    def penalised(self, spherical: Floats) -> Floats:
        """Cov(u)⁻¹u, which is u itself unless a K is held by its precision. It is UᵀV⁻¹B."""
        return self._each_prior(lambda prior, own: prior.penalised(own), spherical)

    def scores(self, spherical: Floats) -> Floats:
        """Λ⁻ᵀ Cov(u)⁻¹u, which is ZᵀV⁻¹B without the cancellation of Woodbury's form."""
        spherical = self._each_prior(lambda prior, own: prior.scores(own), spherical)
        return self._each_term((self._inverse_lambda(term).T for term in self._effects.terms), spherical)

    def through(self, directions: Floats) -> Floats:
        """ZᵀV⁻¹Z times columns."""
        return self.scores(self.solve(self.loads(self._effects.matrix(self._plain_cross) @ directions)))

    @cached_property
    def inverse(self) -> Floats:
        """C⁻¹ on its pattern."""
        return self._factor.inverse()

    @cached_property
    def _level_inverse(self) -> Floats:
        """The same through the roots of K, so that only each G's Λ is lacking."""
        return self._through_roots(self.inverse, transposed=False)

    def conditional(self) -> Floats:
        """The entries of ΛC⁻¹Λᵀ: the covariance of the effects given y and β."""
        return self._each_cross_block(self._level_inverse, transposed=True)

    @cached_property
    def level_products(self) -> Floats:
        """The (q, q, levels) blocks of ZᵀV⁻¹Z, which are all of it where a single grouping's levels do not meet."""
        (cross_block,) = self._effects.cross_blocks
        left = self._lambda(cross_block.row).T @ cross_block.of(self._cross)
        return self._inverse_lambda(cross_block.row).T @ np.einsum("acl,cbl->abl", left, cross_block.of(self.inverse))

    def posterior(self, grouping: int, spherical: Floats) -> tuple[Ints, Floats, Floats]:
        """A grouping's levels; for each, Λu as (q, columns), and its (q, q) block of ΛC⁻¹Λᵀ."""
        cross_block = self._effects.own_block(grouping)
        spherical = self._each_prior(lambda prior, own: prior.root(own, transposed=False), spherical)
        term = cross_block.row
        # Without the floor on Λ, an effect that has no variance is exactly zero.
        has_variance = self._covariances[grouping].matrix.diagonal() > 0
        lambda_ = self._lambda(term) * has_variance[:, None]
        blocks = cross_block.of(self._level_inverse)[:, :, cross_block.row_levels == cross_block.column_levels]
        means = (lambda_ @ term.of(spherical)).reshape(term.width, len(term.levels), -1)
        covariances = _congruent(lambda_.T, blocks, lambda_.T).reshape(blocks.shape)
        return term.levels, means.swapaxes(0, 1), covariances.T

    def gradient(self, spherical: Floats, size: int, other: Floats | None = None) -> tuple[Floats, float]:
        """Along the parameters of G and K, among `size`; and along the logarithm of a scale common to every G.

        Here ∂ℓ/∂V = ½(V⁻¹BBᵀV⁻¹ − V⁻¹), for a B with these spherical effects; the second B may have `other` ones.
        """
        if other is None:
            other = spherical
        traces = self._summed_diagonal_blocks()
        gradient = np.zeros(size)
        along_scale = 0.0
        penalised = self.penalised(other)
        for term in self._effects.terms:
            covariance = self._covariances[term.grouping]
            inverse_lambda = self._inverse_lambda(term)
            squares = inverse_lambda.T @ (term.of(spherical) @ term.of(penalised).T)
            along_g = (squares - traces[term.grouping]) @ inverse_lambda  # 2 ∂ℓ/∂G
            gradient[covariance.span] = covariance.derivatives.reshape(-1, along_g.size) @ along_g.ravel()
            along_scale += np.vdot(covariance.matrix, along_g)
        gradient /= 2
        for term, prior in self._priors:
            levels = self._covariances[term.grouping].k
            if levels is not None and levels.span.stop > levels.span.start:
                block = self._effects.own_block(term.grouping)
                inverse = np.einsum("aac->c", block.of(self.inverse))[block.of_pairs]
                sides = term.by_level(spherical), term.by_level(other)
                gradient[levels.span] = prior.gradient(*sides, inverse, partial(self._explained, term), term.width)
        return gradient, along_scale / 2

    def _explained(self, term: EffectBlock) -> Floats:
        """The diagonal of (C − I)C⁻¹ at each of a term's levels, summed over its effects."""
        products = self._each_cross_block(self._cross, transposed=False) * self.inverse
        total = np.zeros(len(term.levels))
        for block in self._effects.cross_blocks:
            if block.row is term or block.column is term:
                levels = block.row_levels if block.row is term else block.column_levels
                total += np.bincount(levels, block.of(products).sum(axis=(0, 1)), len(total))
        return total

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
            left, right = inverse_lambda.T @ term.of(spherical), term.of(other)
            shape = term.width, len(term.levels), -1
            squares = np.einsum("alm,blm->lab", left.reshape(shape), right.reshape(shape))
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


class ZMatrix:
    """Z, as (n, effects), and its products with a W⁻¹ whose entries lie on `pairs` of rows."""

    def __init__(self, groupings: Mapping[int, GroupingFactor], pairs: Pairs | None, solver: str) -> None:
        correlations = {
            index: LevelPattern(grouping.levels, grouping.codes, solver)
            for index, grouping in groupings.items()
            if grouping.levels is not None
        }
        numbered = {index: (pattern.levels, pattern.codes) for index, pattern in correlations.items()}
        numbered |= {index: renumber(one.codes) for index, one in groupings.items() if index not in numbered}
        self._columns = {index: grouping.columns for index, grouping in groupings.items()}
        self._codes = {index: codes for index, (_, codes) in numbered.items()}
        self._first, self._second = self._as_windows(pairs)
        terms = self._terms({index: levels for index, (levels, _) in numbered.items()}, correlations)
        cross_blocks, self._cells = zip(*self._cross_blocks(terms), strict=True)
        self.effects = EffectsPattern(terms, cross_blocks, solver)
        self.z = self._matrix(terms)
        self.z_transposed = self.z.T

    def codes(self, grouping: int) -> Ints:
        """Each row's place among a term's levels."""
        return self._codes[grouping]

    def _terms(self, levels: Mapping[int, Ints], correlations: Mapping[int, LevelPattern]) -> list[EffectBlock]:
        """Each grouping's place among the effects, given the levels that occur. The largest comes first."""
        sizes = {index: len(levels[index]) * len(columns) for index, columns in self._columns.items()}
        terms = []
        start = 0
        for index in sorted(sizes, key=lambda index: -sizes[index]):
            stop = start + sizes[index]
            terms.append(
                EffectBlock(
                    index, levels[index], len(self._columns[index]), slice(start, stop), correlations.get(index)
                )
            )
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
                cross_block, cells = CrossBlock.joining(
                    row, column, first[row.grouping], second[column.grouping], start
                )
                start = cross_block.span.stop
                yield cross_block, cells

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
            if blocks.shape[2] == 1:  # one cell, as between two curves
                weighted = np.einsum("aun,uvn->avn", left, precision.reshape(-1, *right.shape[1:]))
                blocks[:, :, 0] = weighted.reshape(len(left), -1) @ right.reshape(len(right), -1).T
                continue
            symmetric = left is right
            for a, column in enumerate(left):
                weighted = np.einsum("un,uvn->vn", column, precision.reshape(-1, *right.shape[1:]))
                for b, other in enumerate(right):
                    if symmetric and b < a:
                        blocks[a, b] = blocks[b, a]
                    else:
                        blocks[a, b] = np.bincount(cells, np.einsum("vn,vn->n", weighted, other), blocks.shape[2])
        return entries

    def cross_by_blocks(self, solve: Callable[[Floats], Floats], rows: int) -> Floats:
        """The same from W⁻¹ as a function on the first `rows`, whose blocks each lie within one level of every term.

        The first pairs must be those rows, each with itself. Any later pairs have no weight.
        """
        solved = {index: solve(columns[:, :rows].T).T for index, columns in self._columns.items()}
        entries = np.empty(self.effects.cross_blocks[-1].span.stop)
        for cross_block, cells in zip(self.effects.cross_blocks, self._cells, strict=True):
            left, right = self._columns[cross_block.row.grouping], solved[cross_block.column.grouping]
            blocks = cross_block.of(entries)
            for a, b in np.ndindex(blocks.shape[:2]):
                blocks[a, b] = np.bincount(cells[:rows], left[a, :rows] * right[b], blocks.shape[2])
        return entries

    def spread_by_blocks(self, entries: Floats) -> Floats:
        """`spread` for such blocks: two sets of columns, as (2, n, q), whose product within each block is Z K Zᵀ."""
        moved = {index: np.zeros(columns.shape) for index, columns in self._columns.items()}
        for cross_block, cells in zip(self.effects.cross_blocks, self._cells, strict=True):
            copies = 1 if cross_block.row is cross_block.column else 2
            right = self._columns[cross_block.column.grouping]
            blocks = copies * cross_block.of(entries)
            moved[cross_block.row.grouping] += np.einsum("abn,bn->an", blocks.take(cells, axis=2), right)
        return np.stack([np.vstack(list(side.values())).T for side in (self._columns, moved)])

    def spread(self, entries: Floats) -> Floats:
        """Z K Zᵀ on the pairs, from the entries of K. Only its symmetric part is right: that is all a trace needs."""
        total = np.zeros(1)
        for cross_block, cells in zip(self.effects.cross_blocks, self._cells, strict=True):
            left, right = self._sides(cross_block)
            copies = 1 if cross_block.row is cross_block.column else 2  # with its mirror image
            blocks = cross_block.of(entries) * copies
            if blocks.shape[2] == 1:
                total = total + np.einsum("aun,avn->uvn", left, np.tensordot(blocks[:, :, 0], right, 1))
                continue
            for own, column in zip(blocks, left, strict=True):
                total = total + column[:, None] * np.einsum("bn,bvn->vn", own.take(cells, axis=1), right)
        return np.ravel(total)


def _joined_cells(
    row: EffectBlock, column: EffectBlock, row_codes: Ints, column_codes: Ints
) -> tuple[Ints, Ints, Ints, Ints | None]:
    """The cells where K adds to those of the rows: their two levels, and the cells of the rows' and K's pairs."""
    radix = len(row.levels)
    keys = column_codes.astype(np.int64) * radix + row_codes
    own_keys = keys[:0]
    if row is column and row.correlation is not None:
        first, second = row.correlation.pairs
        own_keys = second.astype(np.int64) * radix + first

    # A root mixes the levels of its block, so whatever meets one of them meets them all.
    sides = [(term, term.dense_blocks) for term in (column, row)]
    blocks = [np.arange(len(term.levels)) if own is None else own for term, own in sides]
    column_blocks, row_blocks = np.divmod(
        np.unique(blocks[0][column_codes].astype(np.int64) * radix + blocks[1][row_codes]), radix
    )
    column_sizes, row_sizes = np.bincount(blocks[0])[column_blocks], np.bincount(blocks[1])[row_blocks]
    counts = column_sizes * row_sizes
    require_memory(
        _BYTES_PER_ENTRY * row.width * column.width * counts.sum(),
        f"The factor over correlated levels, with {counts.sum():,} pairs of levels,",
        "Use smaller blocks, a sparse precision, or for a structure over distances neighbours=20.",
    )
    owners = np.repeat(np.arange(len(counts)), counts)
    down, across = np.divmod(np.arange(counts.sum()) - (np.cumsum(counts) - counts)[owners], row_sizes[owners])
    down += np.searchsorted(blocks[0], column_blocks)[owners]
    across += np.searchsorted(blocks[1], row_blocks)[owners]

    distinct, cells = renumber(np.concatenate([keys, own_keys, down * radix + across]))
    column_levels, row_levels = np.divmod(distinct, radix)
    of_pairs = cells[len(keys) : len(keys) + len(own_keys)].copy() if len(own_keys) else None
    return row_levels, column_levels, cells[: len(keys)].copy(), of_pairs


def _at(values: Any, windows: Ints | None) -> Any:
    """The values of (…, n) at each window's rows, as (…, size, count). Without windows each row is its own."""
    return values[..., None, :] if windows is None else values.take(windows, axis=-1)
