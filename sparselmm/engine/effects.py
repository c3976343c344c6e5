"""The random effects in U = ZΛ, through the sparse factor of C = I + UᵀW⁻¹U.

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
from sparselmm.covariance.model import RandomCovariance
from sparselmm.engine.observations import GroupingFactor, Pairs
from sparselmm.linalg.patterns import analyse
from sparselmm.linalg.solvers import NotPositiveDefinite, SparsePattern
from sparselmm.partitions import lies_within, renumber

DIAGONAL = None


@dataclass(frozen=True)
class EffectBlock:
    grouping: int  # its place in the model
    levels: Ints  # those of the grouping that occur here
    width: int  # q
    span: slice

    def of(self, effects: Floats) -> Floats:
        """Its rows of an array over all effects, as (q, levels × columns)."""
        return effects[self.span].reshape(self.width, -1)

    def indices(self, levels: Ints) -> Ints:
        return self.span.start + np.arange(self.width)[:, None] * len(self.levels) + levels


@dataclass(frozen=True)
class CrossBlock:
    """The blocks of ZᵀW⁻¹Z between the levels of two terms, held as (q, q, cells)."""

    row: EffectBlock
    column: EffectBlock
    row_levels: Ints
    column_levels: Ints
    span: slice  # among C's entries

    def of(self, entries: Floats) -> Floats:
        return entries[self.span].reshape(self.row.width, self.column.width, -1)


class Effects:
    """The analysed pattern of C. A link between two terms stands for its mirror image too."""

    def __init__(self, terms: Sequence[EffectBlock], links: Sequence[CrossBlock], solver: str) -> None:
        self.terms, self.links, self.size, self._solver = terms, links, terms[-1].span.stop, solver

    @cached_property
    def identity(self) -> Ints:
        return np.flatnonzero(np.equal(*self._entries()))

    @cached_property
    def pattern(self) -> SparsePattern:
        first = self.terms[0]
        separate = len(self.links[0].row_levels) == len(first.levels)
        return analyse(*self._entries(), self.size, self._solver, (len(first.levels) * separate, first.width))

    def _entries(self) -> tuple[Ints, Ints]:
        rows, columns = np.empty((2, self.links[-1].span.stop), np.int32)
        for link in self.links:
            link.of(rows)[:] = link.row.indices(link.row_levels)[:, None]
            link.of(columns)[:] = link.column.indices(link.column_levels)
        return rows, columns

    def matrix(self, entries: Floats) -> sparse.csr_array:
        """The whole symmetric matrix that has these entries."""
        rows, columns = self._entries()
        mirrored = [link.span for link in self.links if link.row is not link.column]
        values, *places = (
            np.concatenate([own, *(other[span] for span in mirrored)])
            for own, other in ((entries, entries), (rows, columns), (columns, rows))
        )
        return sparse.csr_array((values, tuple(places)), shape=(self.size, self.size))

    def directions(self, covariances: Sequence[RandomCovariance], scores: Floats, size: int) -> Floats:
        """G′ times a vector over the effects, for each of `size` parameters."""
        moved = np.zeros((self.size, size))
        for term in self.terms:
            own = covariances[term.grouping]
            moved[term.span, own.span] = (own.derivatives @ term.of(scores)).reshape(-1, len(moved[term.span])).T
        return moved


def _congruent(left: Floats, blocks: Floats, right: Floats) -> Floats:
    """leftᵀ · block · right for each of (q, q, cells) blocks."""
    return left.T @ (right.T @ blocks).reshape(len(left), -1)


class EffectsFactor:
    """C at one value of G, from the entries of ZᵀW⁻¹Z."""

    def __init__(self, effects: Effects, cross: Floats, covariances: Sequence[RandomCovariance]) -> None:
        self._effects, self._cross, self._covariances = effects, cross, covariances
        entries = self._each_link(cross, transposed=False)
        # Beyond this the identity in C is lost to rounding, and with it any effect that the rows leave undetermined.
        if not entries[effects.identity].max() < 1e15:
            raise NotPositiveDefinite
        entries[effects.identity] += 1
        self._factor = effects.pattern.factorise(entries)
        self.logdet, self.size = self._factor.logdet, effects.size

    def _root(self, term: EffectBlock) -> Floats:
        return self._covariances[term.grouping].roots[0]

    def _each_link(self, entries: Floats, transposed: bool) -> Floats:
        """ΛᵀAΛ, or ΛAΛᵀ."""
        result = np.empty_like(entries)
        for link in self._effects.links:
            left, right = self._root(link.row), self._root(link.column)
            left, right = (left.T, right.T) if transposed else (left, right)
            result[link.span] = _congruent(left, link.of(entries), right).ravel()
        return result

    def _each_term(self, matrices: Iterator[Floats], columns: Floats) -> Floats:
        result = np.empty(columns.shape)
        for term, matrix in zip(self._effects.terms, matrices, strict=True):
            np.matmul(matrix, term.of(columns), out=term.of(result))
        return result

    def loads(self, columns: Floats) -> Floats:
        """Λᵀ times columns."""
        return self._each_term((self._root(term).T for term in self._effects.terms), columns)

    def solve(self, loads: Floats) -> Floats:
        """C⁻¹ times columns. From ΛᵀZᵀW⁻¹B that gives B's spherical effects u."""
        return np.ascontiguousarray(self._factor.solve(loads))

    def effects(self, spherical: Floats) -> Floats:
        """Λu, which is GZᵀV⁻¹B."""
        return self._each_term(map(self._root, self._effects.terms), spherical)

    def scores(self, spherical: Floats) -> Floats:
        """Λ⁻ᵀu, which is ZᵀV⁻¹B without the cancellation of Woodbury's form."""
        return self._each_term((self._covariances[t.grouping].roots[1].T for t in self._effects.terms), spherical)

    def through(self, directions: Floats) -> Floats:
        """ZᵀV⁻¹Z times columns."""
        return self.scores(self.solve(self.loads(self._effects.matrix(self._cross) @ directions)))

    @cached_property
    def inverse(self) -> Floats:
        """C⁻¹ on its pattern."""
        return self._factor.inverse()

    def conditional(self) -> Floats:
        """The entries of ΛC⁻¹Λᵀ: the covariance of the effects given y and β."""
        return self._each_link(self.inverse, transposed=True)

    @cached_property
    def level_products(self) -> Floats:
        """The (q, q, levels) blocks of ZᵀV⁻¹Z, which are all of it where a single grouping's levels do not meet."""
        (link,) = self._effects.links
        root, inverse = self._covariances[link.row.grouping].roots
        return inverse.T @ np.einsum("acl,cbl->abl", root.T @ link.of(self._cross), link.of(self.inverse))

    def posterior(self, grouping: int, spherical: Floats) -> tuple[Ints, Floats, Floats]:
        """A grouping's levels; for each, Λu as (q, columns), and its (q, q) block of ΛC⁻¹Λᵀ."""
        link = next(link for link in self._effects.links if link.row.grouping == link.column.grouping == grouping)
        # Without the floor on Λ, an effect that has no variance is exactly zero.
        term, root = link.row, self._root(link.row) * (self._covariances[grouping].matrix.diagonal() > 0)[:, None]
        blocks = link.of(self.inverse)[:, :, link.row_levels == link.column_levels]
        means = (root @ term.of(spherical)).reshape(len(root), len(term.levels), -1)
        return term.levels, means.swapaxes(0, 1), _congruent(root.T, blocks, root.T).reshape(blocks.shape).T

    def gradient(self, spherical: Floats, size: int, other: Floats | None = None) -> tuple[Floats, float]:
        """Along G's parameters, and along the logarithm of a scale common to every G.

        Here ∂ℓ/∂V = ½(V⁻¹BBᵀV⁻¹ − V⁻¹), for a B with these spherical effects; the second B may have `other` ones.
        """
        traces = {term.grouping: np.zeros((term.width,) * 2) for term in self._effects.terms}
        for link in self._effects.links:  # the diagonal blocks of ZᵀV⁻¹Z · Λ = ZᵀW⁻¹Z · ΛC⁻¹, summed over levels
            cross, inverse = link.of(self._cross), link.of(self.inverse)
            traces[link.row.grouping] += _inner(self._root(link.column).T @ cross, inverse)
            if link.row is not link.column:
                cross, inverse = cross.swapaxes(0, 1), inverse.swapaxes(0, 1)
                traces[link.column.grouping] += _inner(self._root(link.row).T @ cross, inverse)
        gradient, growth, others = np.zeros(size), 0.0, spherical if other is None else other
        for term in self._effects.terms:
            own = self._covariances[term.grouping]
            squares = own.roots[1].T @ (term.of(spherical) @ term.of(others).T)
            slope = (squares - traces[term.grouping]) @ own.roots[1]
            gradient[own.span] = own.derivatives.reshape(-1, slope.size) @ slope.ravel()
            growth += np.vdot(own.matrix, slope)
        return gradient / 2, growth / 2


def _inner(first: Floats, second: Floats) -> Floats:
    return first.reshape(len(first), -1) @ second.reshape(len(second), -1).T


def listed(pairs: Pairs) -> tuple[Ints, Ints]:
    """As two lists. Those of windows are in the order of an array of (size, size, count)."""
    if isinstance(pairs, tuple):
        return pairs
    return np.repeat(pairs, len(pairs), axis=0).ravel(), np.tile(pairs, (len(pairs), 1)).ravel()


class ZMatrix:
    """Z, for a W⁻¹ whose entries lie on `pairs` of rows."""

    def __init__(self, groupings: Mapping[int, GroupingFactor], pairs: Pairs | None, solver: str) -> None:
        numbered = {index: renumber(grouping.codes) for index, grouping in groupings.items()}
        self._columns = {index: grouping.columns for index, grouping in groupings.items()}
        self._codes = {index: codes for index, (_, codes) in numbered.items()}
        self._first, self._second = self._as_windows(pairs)
        terms, start = [], 0
        for index in sorted(groupings, key=lambda index: -len(numbered[index][0]) * len(self._columns[index])):
            levels, width = numbered[index][0], len(self._columns[index])
            terms.append(EffectBlock(index, levels, width, slice(start, start := start + width * len(levels))))
        links, self._cells = zip(*self._links(terms), strict=True)
        self.effects = Effects(terms, links, solver)
        self.z = self._matrix(terms)
        self.z_transposed = self.z.T

    def _as_windows(self, pairs: Pairs | None) -> tuple[Ints | None, Ints | None]:
        """Windows that each lie within one level of every grouping are summed as a whole. Other pairs stand alone."""
        if pairs is DIAGONAL:
            return None, None
        if not isinstance(pairs, tuple) and all((codes[pairs] == codes).all() for codes in self._codes.values()):
            return pairs, pairs
        first, second = listed(pairs)
        return first[None], second[None]

    def _links(self, terms: list[EffectBlock]) -> Iterator[tuple[CrossBlock, Ints]]:
        """Each link, and the cell in it to which each pair of rows adds."""
        start = 0
        first = {index: _at(codes, self._first)[-1] for index, codes in self._codes.items()}
        second = first if self._first is self._second else {i: _at(c, self._second)[-1] for i, c in self._codes.items()}
        for place, column in enumerate(terms):
            for row in terms[place:]:
                row_codes, column_codes = first[row.grouping], second[column.grouping]
                if lies_within(column_codes, row_codes):
                    cells, column_levels = column_codes, np.arange(len(column.levels))
                    row_levels = np.empty_like(column_levels)
                    row_levels[column_codes] = row_codes
                else:
                    keys, cells = renumber(column_codes.astype(np.int64) * len(row.levels) + row_codes)
                    column_levels, row_levels = np.divmod(keys, len(row.levels))
                span = slice(start, start := start + row.width * column.width * len(row_levels))
                yield CrossBlock(row, column, row_levels, column_levels, span), cells

    def _matrix(self, terms: list[EffectBlock]) -> sparse.csr_array:
        shape = (len(self._codes[terms[0].grouping]), sum(term.width for term in terms))
        indices, values, place = np.empty(shape, np.int32), np.empty(shape), 0
        for term in terms:
            for number, column in enumerate(self._columns[term.grouping]):
                indices[:, place] = self._codes[term.grouping] + (term.span.start + number * len(term.levels))
                values[:, place] = column
                place += 1
        starts = np.arange(0, values.size + 1, shape[1], dtype=np.int32)
        return sparse.csr_array((values.ravel(), indices.ravel(), starts), shape=(shape[0], self.effects.size))

    def _sides(self, link: CrossBlock) -> tuple[Floats, Floats]:
        """The two terms' columns of Z, at the first and at the second rows of the pairs: each is (q, size, count)."""
        left = _at(self._columns[link.row.grouping], self._first)
        mirrored = link.row is link.column and self._first is self._second
        return left, left if mirrored else _at(self._columns[link.column.grouping], self._second)

    def cross(self, precision: Floats) -> Floats:
        """The entries of ZᵀW⁻¹Z, from W⁻¹ on the pairs."""
        entries = np.empty(self.effects.links[-1].span.stop)
        for link, cells in zip(self.effects.links, self._cells, strict=True):
            left, right = self._sides(link)
            blocks, symmetric = link.of(entries), left is right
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
        for link, cells in zip(self.effects.links, self._cells, strict=True):
            left, right = self._sides(link)
            blocks = link.of(entries) * (1 if link.row is link.column else 2)
            for own, column in zip(blocks, left, strict=True):
                total = total + column[:, None] * np.einsum("bn,bvn->vn", own.take(cells, axis=1), right)
        return np.ravel(total)


def _at(values: Any, windows: Ints | None) -> Any:
    """Along the last axis, as (…, size, count). Without windows each row is its own."""
    return values[..., None, :] if windows is None else values.take(windows, axis=-1)
