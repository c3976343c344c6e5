"""The layout of the random effects in U = ZΛ, the pattern of C = I + UᵀW⁻¹U, and Z's products on that pattern.

Each grouping's effects are laid out column by column, as (q, levels), so that Λ acts on all levels in one product.
The grouping with the most effects comes first, and is eliminated first. `factor.py` factorises C.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from sparselmm.arrays import Floats, Ints
from sparselmm.codes import lies_within, ranks_in_runs, renumber
from sparselmm.covariance.model import RandomCovariance
from sparselmm.engine.levels import LevelPattern, Prior
from sparselmm.engine.observations import GroupingFactor
from sparselmm.engine.operators.interface import Pairs, listed
from sparselmm.linalg.patterns import analyse
from sparselmm.linalg.resources import require_memory
from sparselmm.linalg.solvers import SparsePattern

DIAGONAL = None  # in place of the pairs of a diagonal W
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

    @property
    def is_curve(self) -> bool:
        """Whether all the rows share one level, as they do a smooth's."""
        return len(self.levels) == 1

    def by_level(self, effects: Floats) -> Floats:
        """Its rows of an array over all effects, as (levels, q × columns)."""
        return np.hstack(list(effects[self.span].reshape(self.width, len(self.levels), -1)))

    def of(self, effects: Floats) -> Floats:
        """Its rows of an array over all effects, as (q, levels × columns)."""
        return effects[self.span].reshape(self.width, -1)

    def indices(self, levels: Ints) -> Ints:
        """The places of these levels' effects, as (q, levels)."""
        return self.span.start + np.arange(self.width)[:, None] * len(self.levels) + levels


class _CellColumns(NamedTuple):
    """Cells laid out as (levels, width), so that the cells of a block of K with any other level share a column."""

    places: Ints
    width: int

    @classmethod
    def of(cls, blocks: Ints | None, levels: Ints, others: Ints) -> "_CellColumns | None":
        """For cells that have these `levels` on a side with these `blocks`, and the `others` on their other side."""
        if blocks is None:
            return None
        radix = int(others.max()) + 1
        keys, columns = renumber(blocks[levels].astype(np.int64) * radix + others)
        slots = ranks_in_runs(keys // radix)
        width = int(slots.max()) + 1
        return cls(levels.astype(np.int64) * width + slots[columns], width)

    def apply(self, function: Callable[[Floats], Floats], blocks: Floats, levels: int) -> Floats:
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
    def cell_columns(self) -> tuple[_CellColumns | None, _CellColumns | None]:
        """For the row's side and for the column's, where K's root acts on that side."""
        return (
            _CellColumns.of(self.row.dense_blocks, self.row_levels, self.column_levels),
            _CellColumns.of(self.column.dense_blocks, self.column_levels, self.row_levels),
        )

    def of(self, entries: Floats) -> Floats:
        return entries[self.span].reshape(self.row.width, self.column.width, -1)

    def beside_curve(self, entries: Floats) -> "_BesideCurve | None":
        """Its entries, if one of its terms is a curve."""
        if self.column.is_curve:
            return _BesideCurve(self.row, self.column, self.row_levels, self.of(entries))
        if self.row.is_curve:
            return _BesideCurve(self.column, self.row, self.column_levels, self.of(entries).swapaxes(0, 1))
        return None


class _BesideCurve(NamedTuple):
    """A cross block between a term and a curve."""

    term: EffectBlock
    curve: EffectBlock
    levels: Ints  # the term's, in each cell
    blocks: Floats  # a view of the entries, as (the term's q, the curve's q, cells)


class EffectsPattern:
    """The analysed pattern of C. A cross block between two terms stands for its mirror image too."""

    def __init__(self, terms: Sequence[EffectBlock], cross_blocks: Sequence[CrossBlock], solver: str) -> None:
        self.terms = terms
        self.cross_blocks = cross_blocks
        self.size = terms[-1].span.stop
        self.n_entries = cross_blocks[-1].span.stop
        self._solver = solver

    def forget(self) -> None:
        """Free what can be computed again."""
        for name in ("identity", "pattern"):
            vars(self).pop(name, None)

    @cached_property
    def identity(self) -> Ints:
        """The places of the diagonal among C's entries."""
        return np.flatnonzero(np.equal(*self._entries()))

    @property
    def factorisations(self) -> tuple[str, ...]:
        """The names of those that run for each K, and for C."""
        of_levels = (term.correlation for term in self.terms if term.correlation and term.dense_blocks is None)
        return (*(name for one in of_levels for name in one.pattern.factorisations), *self.pattern.factorisations)

    def term(self, grouping: int) -> EffectBlock:
        """A grouping's place among the effects."""
        return next(term for term in self.terms if term.grouping == grouping)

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
        rows, columns = np.empty((2, self.n_entries), np.int32)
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
                if covariance.k.has_parameters:  # which come last
                    along_k = [operator.derivatives_times(vector).T for vector in covariance.matrix @ own]
                    product[span.start - span.stop :] = np.stack(along_k, axis=1)
            directions[term.span, covariance.span] = product.reshape(-1, term.width * len(term.levels)).T
        return directions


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
        entries = np.empty(self.effects.n_entries)
        solved = self._solved_curves(precision)
        for cross_block, cells in zip(self.effects.cross_blocks, self._cells, strict=True):
            if (beside := cross_block.beside_curve(entries)) is not None:
                totals = self._by_level(beside.term, solved[beside.curve.grouping])
                beside.blocks[:] = totals.take(beside.levels, axis=2)
                continue
            left, right = self._sides(cross_block)
            blocks = cross_block.of(entries)
            symmetric = left is right
            for a, column in enumerate(left):
                weighted = np.einsum("un,uvn->vn", column, precision.reshape(-1, *right.shape[1:]))
                for b, other in enumerate(right):
                    if symmetric and b < a:
                        blocks[a, b] = blocks[b, a]
                    else:
                        blocks[a, b] = np.bincount(cells, np.einsum("vn,vn->n", weighted, other), blocks.shape[2])
        return entries

    def _solved_curves(self, precision: Floats) -> dict[int, Floats]:
        """Each curve's columns times W⁻¹, as (q, n). They are too many to be taken pair by pair for each other term."""
        curves = {term.grouping: self._columns[term.grouping] for term in self.effects.terms if term.is_curve}
        if self._first is None or self._second is None or not curves:
            return {index: columns * precision for index, columns in curves.items()}
        pairs = listed(self._first) if self._first is self._second else (self._first[0], self._second[0])
        inverse = sparse.csr_array((precision, pairs), shape=(self.z.shape[0],) * 2)
        return {index: columns @ inverse for index, columns in curves.items()}

    def _by_level(self, term: EffectBlock, others: Floats) -> Floats:
        """The products of a term's columns with (m, n) others, over the rows of each level: (q, m, levels)."""
        columns, codes = self._columns[term.grouping], self._codes[term.grouping]
        if term.is_curve:
            return (columns @ others.T)[:, :, None]
        return np.array([[np.bincount(codes, own * other, len(term.levels)) for other in others] for own in columns])

    def cross_by_blocks(self, solve: Callable[[Floats], Floats], rows: int) -> Floats:
        """The same from W⁻¹ as a function on the first `rows`, whose blocks each lie within one level of every term.

        The first pairs must be those rows, each with itself. Any later pairs have no weight.
        """
        solved = {index: solve(columns[:, :rows].T).T for index, columns in self._columns.items()}
        entries = np.empty(self.effects.n_entries)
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
        moved: dict[int, Floats] = {}  # for each curve, its part of K times Zᵀ: (q, n)
        for cross_block, cells in zip(self.effects.cross_blocks, self._cells, strict=True):
            copies = 1 if cross_block.row is cross_block.column else 2  # with its mirror image
            if (beside := cross_block.beside_curve(entries)) is not None:
                index = beside.curve.grouping
                moved[index] = moved.get(index, 0) + copies * self._over_rows(beside)
                continue
            left, right = self._sides(cross_block)
            for own, column in zip(cross_block.of(entries) * copies, left, strict=True):
                total = total + column[:, None] * np.einsum("bn,bvn->vn", own.take(cells, axis=1), right)
        for index, columns in moved.items():
            left, right = _at(columns, self._first), _at(self._columns[index], self._second)
            total = total + np.einsum("aun,avn->uvn", left, right)
        return np.ravel(total)

    def _over_rows(self, beside: _BesideCurve) -> Floats:
        """Each row's columns of the term, times the block of its level: (the curve's q, n)."""
        term = beside.term
        columns = self._columns[term.grouping]
        if term.is_curve:
            return beside.blocks[:, :, 0].T @ columns
        by_level = np.zeros((*beside.blocks.shape[:2], len(term.levels)))
        by_level[:, :, beside.levels] = beside.blocks
        return np.einsum("an,abn->bn", columns, by_level.take(self._codes[term.grouping], axis=2))


def times_by_level(matrices: Floats, columns: Floats) -> Floats:
    """Each level's matrix, of (q, q, levels), times its rows of some columns over one term's effects."""
    by_level = columns.reshape(len(matrices), matrices.shape[2], -1)
    return np.einsum("abl,blm->alm", matrices, by_level).reshape(columns.shape)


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
