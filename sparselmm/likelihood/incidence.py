"""Z: how a part's rows meet the random effects in U, and the pattern of ZᵀW⁻¹Z that follows."""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy import sparse

from sparselmm.arrays import Floats, Ints
from sparselmm.likelihood.effects import Effects, Link, Term
from sparselmm.likelihood.observations import Grouping
from sparselmm.partitions import lies_within, renumber

Pairs = tuple[Ints, Ints] | tuple[slice, slice]
DIAGONAL = (slice(None), slice(None))


class Incidence:
    """Z, for a W⁻¹ whose entries lie on `pairs` of rows."""

    def __init__(self, groupings: Mapping[int, Grouping], pairs: Pairs, solver: str) -> None:
        numbered = {index: renumber(grouping.codes) for index, grouping in groupings.items()}
        self._columns = {index: grouping.columns for index, grouping in groupings.items()}
        self._codes, self._pairs = {index: codes for index, (_, codes) in numbered.items()}, pairs
        terms, start = [], 0
        for index in sorted(groupings, key=lambda index: -len(numbered[index][0]) * len(self._columns[index])):
            levels, width = numbered[index][0], len(self._columns[index])
            terms.append(Term(index, levels, width, slice(start, start := start + width * len(levels))))
        links, self._cells = zip(*self._links(terms), strict=True)
        self.effects = Effects(terms, links, solver)
        self.z = self._matrix(terms)
        self.z_transposed = self.z.T

    def _links(self, terms: list[Term]) -> Iterator[tuple[Link, Ints]]:
        """Each link, and the cell in it to which each pair of rows adds."""
        start = 0
        for place, column in enumerate(terms):
            for row in terms[place:]:
                row_codes = self._codes[row.grouping][self._pairs[0]]
                column_codes = self._codes[column.grouping][self._pairs[1]]
                if lies_within(column_codes, row_codes):
                    cells, column_levels = column_codes, np.arange(len(column.levels))
                    row_levels = np.empty_like(column_levels)
                    row_levels[column_codes] = row_codes
                else:
                    keys, cells = renumber(column_codes.astype(np.int64) * len(row.levels) + row_codes)
                    column_levels, row_levels = np.divmod(keys, len(row.levels))
                span = slice(start, start := start + row.width * column.width * len(row_levels))
                yield Link(row, column, row_levels, column_levels, span), cells

    def _matrix(self, terms: list[Term]) -> sparse.csr_array:
        shape = (len(self._codes[terms[0].grouping]), sum(term.width for term in terms))
        indices, values, place = np.empty(shape, np.int32), np.empty(shape), 0
        for term in terms:
            for number, column in enumerate(self._columns[term.grouping]):
                indices[:, place] = self._codes[term.grouping] + (term.span.start + number * len(term.levels))
                values[:, place] = column
                place += 1
        starts = np.arange(0, values.size + 1, shape[1], dtype=np.int32)
        return sparse.csr_array((values.ravel(), indices.ravel(), starts), shape=(shape[0], self.effects.size))

    def _sides(self, link: Link) -> tuple[Floats, Floats]:
        """The two terms' columns of Z, at the first and at the second row of each pair."""
        left, right = self._columns[link.row.grouping], self._columns[link.column.grouping]
        first, second = self._pairs
        if isinstance(first, slice) or isinstance(second, slice):
            return left, right
        return left.take(first, axis=1), right.take(second, axis=1)

    def cross(self, precision: Floats) -> Floats:
        """The entries of ZᵀW⁻¹Z, from W⁻¹ on the pairs."""
        entries = np.empty(self.effects.links[-1].span.stop)
        for link, cells in zip(self.effects.links, self._cells, strict=True):
            left, right = self._sides(link)
            for blocks, weighted in zip(link.of(entries), left * precision, strict=True):
                blocks[:] = [np.bincount(cells, weighted * column) for column in right]
        return entries

    def spread(self, entries: Floats) -> Floats:
        """Z K Zᵀ on the pairs, from the entries of K. Only its symmetric part is right: that is all a trace needs."""
        total = np.zeros(len(self._cells[0]))
        for link, cells in zip(self.effects.links, self._cells, strict=True):
            left, right = self._sides(link)
            for blocks, column in zip(link.of(entries) * (1 if link.row is link.column else 2), left, strict=True):
                total += column * np.einsum("qn,qn->n", blocks.take(cells, axis=1), right)
        return total
