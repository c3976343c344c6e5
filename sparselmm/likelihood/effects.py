"""The random effects in U = ZΛ, through the sparse factor of C = I + UᵀW⁻¹U.

Each grouping's effects are laid out column by column, as (q, levels), so that Λ acts on all levels in one product.
The grouping with the most effects comes first, and is eliminated first.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.grouping import lies_within, renumber
from sparselmm.covariance.random import RandomCovariance
from sparselmm.likelihood.observations import Grouping
from sparselmm.linalg import NotPositiveDefinite, analyse

Pairs = tuple[Ints, Ints] | tuple[slice, slice]
DIAGONAL = (slice(None), slice(None))


@dataclass(frozen=True)
class _Term:
    grouping: int  # its place in the model
    levels: Ints  # those of the grouping that occur here
    codes: Ints
    z: Floats  # (q, rows)
    span: slice

    def of(self, effects: Floats) -> Floats:
        """Its rows of an array over all effects, as (q, levels × columns)."""
        return effects[self.span].reshape(len(self.z), -1)

    def indices(self, levels: Ints) -> Ints:
        return self.span.start + np.arange(len(self.z))[:, None] * len(self.levels) + levels


@dataclass(frozen=True)
class _Link:
    """The blocks of ZᵀW⁻¹Z between the levels of two terms, held as (q, q, cells)."""

    row: _Term
    column: _Term
    row_levels: Ints
    column_levels: Ints
    cell: Ints  # of each pair of rows
    span: slice  # among C's entries

    def of(self, entries: Floats) -> Floats:
        return entries[self.span].reshape(len(self.row.z), len(self.column.z), -1)


class Effects:
    """The pattern of C, for a W⁻¹ whose entries lie on `pairs` of rows."""

    def __init__(self, groupings: dict[int, Grouping], pairs: Pairs, solver: str) -> None:
        self._pairs = pairs
        self.terms = list(_terms(groupings))
        self.size = self.terms[-1].span.stop
        self.links = list(_links(self.terms, pairs))
        rows, columns = self._entries()
        self.identity = np.flatnonzero(rows == columns)
        first = self.terms[0]
        separate = len(self.links[0].row_levels) == len(first.levels)
        self.pattern = analyse(rows, columns, self.size, solver, (len(first.levels) * separate, len(first.z)))
        indices = np.concatenate([term.indices(term.codes) for term in self.terms]).T.astype(np.int32, order="C")
        values = np.concatenate([term.z for term in self.terms]).T.ravel()
        starts = np.arange(0, indices.size + 1, indices.shape[1], dtype=np.int32)
        self.z = sparse.csr_array((values, indices.ravel(), starts), shape=(len(indices), self.size))
        self.z_transposed = self.z.T

    def _entries(self) -> tuple[Ints, Ints]:
        pieces = [
            np.broadcast_arrays(link.row.indices(link.row_levels)[:, None], link.column.indices(link.column_levels))
            for link in self.links
        ]
        rows, columns = (np.concatenate([piece[axis].ravel() for piece in pieces]) for axis in (0, 1))
        return rows, columns

    def cross(self, precision: Floats) -> Floats:
        """The entries of ZᵀW⁻¹Z, from W⁻¹ on the pairs."""
        entries, (first, second) = np.empty(self.links[-1].span.stop), self._pairs
        for link in self.links:
            right = [column[second] for column in link.column.z]
            for blocks, left in zip(link.of(entries), link.row.z, strict=True):
                left = left[first] * precision
                blocks[:] = [np.bincount(link.cell, left * column) for column in right]
        return entries

    def spread(self, entries: Floats) -> Floats:
        """Z K Zᵀ on the pairs, from the entries of K. Only its symmetric part is right: that is all a trace needs."""
        total, (first, second) = np.zeros(len(self.links[0].cell)), self._pairs
        for link in self.links:
            right = [column[second] for column in link.column.z]
            for blocks, left in zip(link.of(entries), link.row.z, strict=True):
                blocks = blocks if link.row is link.column else 2 * blocks
                total += left[first] * sum(block[link.cell] * z for block, z in zip(blocks, right, strict=True))
        return total

    def matrix(self, entries: Floats) -> sparse.csr_array:
        """The whole symmetric matrix that has these entries."""
        rows, columns = self._entries()
        mirrored = np.concatenate(
            [
                np.arange(link.span.start, link.span.stop)[: None if link.row is not link.column else 0]
                for link in self.links
            ]
        )
        places = np.concatenate([rows, columns[mirrored]]), np.concatenate([columns, rows[mirrored]])
        return sparse.csr_array((np.concatenate([entries, entries[mirrored]]), places), shape=(self.size, self.size))

    def directions(self, covariances: Sequence[RandomCovariance], scores: Floats, size: int) -> Floats:
        """G′ times a vector over the effects, for each of `size` parameters."""
        moved = np.zeros((self.size, size))
        for term in self.terms:
            own = covariances[term.grouping]
            moved[term.span, own.span] = (own.derivatives @ term.of(scores)).reshape(-1, len(moved[term.span])).T
        return moved


def _terms(groupings: dict[int, Grouping]) -> Iterator[_Term]:
    found = {index: renumber(grouping.codes) for index, grouping in groupings.items()}
    sizes, start = {index: len(found[index][0]) * groupings[index].z.shape[1] for index in found}, 0
    for index in sorted(sizes, key=lambda index: -sizes[index]):
        z = np.ascontiguousarray(groupings[index].z.T)
        yield _Term(index, *found[index], z, slice(start, start := start + sizes[index]))


def _links(terms: list[_Term], pairs: Pairs) -> Iterator[_Link]:
    start = 0
    for place, column in enumerate(terms):
        for row in terms[place:]:
            row_codes, column_codes, count = row.codes[pairs[0]], column.codes[pairs[1]], len(column.levels)
            if lies_within(column_codes, row_codes):
                row_levels, column_levels, cell = np.empty(count, np.intp), np.arange(count), column_codes
                row_levels[column_codes] = row_codes
            else:
                keys, cell = renumber(column_codes.astype(np.int64) * len(row.levels) + row_codes)
                column_levels, row_levels = np.divmod(keys, len(row.levels))
            size = len(row.z) * len(column.z) * len(row_levels)
            yield _Link(row, column, row_levels, column_levels, cell, slice(start, start := start + size))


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
        self.logdet = self._factor.logdet

    def _root(self, term: _Term) -> Floats:
        return self._covariances[term.grouping].roots[0]

    def _each_link(self, entries: Floats, transposed: bool) -> Floats:
        """ΛᵀAΛ, or ΛAΛᵀ."""
        result = np.empty_like(entries)
        for link in self._effects.links:
            left, right = (self._root(term).T if transposed else self._root(term) for term in (link.row, link.column))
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

    @cached_property
    def inverse(self) -> Floats:
        """C⁻¹ on its pattern."""
        return self._factor.inverse()

    def conditional(self) -> Floats:
        """The entries of ΛC⁻¹Λᵀ: the covariance of the effects given y and β."""
        return self._each_link(self.inverse, transposed=True)

    def posterior(self, grouping: int, spherical: Floats) -> tuple[Ints, Floats, Floats]:
        """A grouping's levels; for each, Λu as (q, columns), and its (q, q) block of ΛC⁻¹Λᵀ."""
        link = next(link for link in self._effects.links if link.row.grouping == link.column.grouping == grouping)
        values, axes = self._covariances[grouping].spectrum
        term, root = link.row, axes * np.sqrt(np.maximum(values, 0))  # without the floor, a zero variance gives zeros
        blocks = link.of(self.inverse)[:, :, link.row_levels == link.column_levels]
        means = (root @ term.of(spherical)).reshape(len(root), len(term.levels), -1)
        return term.levels, means.swapaxes(0, 1), _congruent(root.T, blocks, root.T).reshape(blocks.shape).T

    def gradient(self, spherical: Floats, size: int) -> tuple[Floats, float]:
        """Along G's parameters, and along the logarithm of a scale common to every G.

        Here ∂ℓ/∂V = ½(V⁻¹BBᵀV⁻¹ − V⁻¹), for a B with these spherical effects.
        """
        traces = {term.grouping: np.zeros((len(term.z),) * 2) for term in self._effects.terms}
        for link in self._effects.links:  # the diagonal blocks of ZᵀV⁻¹Z · Λ = ZᵀW⁻¹Z · ΛC⁻¹, summed over levels
            cross, inverse = link.of(self._cross), link.of(self.inverse)
            traces[link.row.grouping] += _inner(self._root(link.column).T @ cross, inverse)
            if link.row is not link.column:
                cross, inverse = cross.swapaxes(0, 1), inverse.swapaxes(0, 1)
                traces[link.column.grouping] += _inner(self._root(link.row).T @ cross, inverse)
        gradient, growth, scores = np.zeros(size), 0.0, self.scores(spherical)
        for term in self._effects.terms:
            own = self._covariances[term.grouping]
            slope = term.of(scores) @ term.of(scores).T - traces[term.grouping] @ own.roots[1]
            gradient[own.span] = np.einsum("jab,ab->j", own.derivatives, slope) / 2
            growth += np.vdot(own.matrix, slope) / 2
        return gradient, growth


def _inner(first: Floats, second: Floats) -> Floats:
    return first.reshape(len(first), -1) @ second.reshape(len(second), -1).T
