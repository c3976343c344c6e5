"""Laplace's approximation for the outer effects v, such as sites' and raters', over quadrature for the subjects.

With the nodes where they are, let F(v) be the sum of the logarithms of the subjects' weighted sums, and U the outer
terms' ZΛ. The integral is F(v̂) − ½|v̂|² − ½ log|C| at the mode v̂. By Louis's (1982) formula,

    C = I − Uᵀ E[ℓ″] U − Σ Cov[Uᵀℓ′],

with K⁻¹ for I where a term's levels are held by their precision. Here ℓ is a row's log density along η, the sum is
over the subjects, and the moments are over each subject's nodes.
A cell is a subject together with one outer effect that its rows have. A pair is two cells of one subject.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from sparselmm.arrays import Floats, Ints
from sparselmm.codes import renumber
from sparselmm.engine.chunks import Chunk
from sparselmm.engine.effects import CrossBlock, EffectBlock, EffectsPattern
from sparselmm.engine.factor import EffectsFactor
from sparselmm.engine.integrals.laplace import gradient_along_g
from sparselmm.engine.integrals.modes import Mode
from sparselmm.engine.integrals.nodes import Nodes, NodeSums, Subjects
from sparselmm.families.family import Family
from sparselmm.linalg.resources import require_memory

_MOST_STEPS = 50
_TOLERANCE = 1e-8  # of a Newton step's largest change of η, in the family's units
_ROUNDING_TOLERANCE = 1e-6  # for steps that have stopped halving
_SCORE_TOLERANCE = 1e-4  # relative. The gradient errs by its square
_MOST_SMALL_STEPS = 3  # for the scores' sake. What is then left is rounding
_LONGEST_STEP = 1.0
_HEIGHT_ROUNDING = 1e-11  # relative: a fall that is no sign of a bad step
_KEPT_CELLS = 2**22  # rows × nodes, up to which the last pass's arrays are kept for the derivatives
_PAIRS_PER_ROW = 4  # with twice as many or more, tiles shrink in proportion
_BYTES_PER_PAIR = 96.0
_BYTES_PER_ROW_PAIR = 24.0
_USE_LAPLACE = "Pass nodes=1 for Laplace's approximation."


@dataclass(frozen=True)
class OuterLayout:
    """The cells and the pairs of one chunk, both in the order of its subjects. A row has w outer effects."""

    z: Floats  # (n, w)
    effects: Ints  # the outer effects' places among all the effects
    row_cells: Ints  # (n, w)
    row_pairs: Ints | None  # (n, w, w); None where every row has all the outer effects, as it has a curve's
    cell_starts: Ints  # (subjects + 1,)
    pair_starts: Ints  # (subjects + 1,)
    cell_subjects: Ints
    pair_cells: tuple[Ints, Ints]
    pair_entries: Ints  # each pair's place among C's entries, or that of its mirror image
    is_mirrored: NDArray[np.bool_]  # which of the two
    pattern: EffectsPattern  # of C
    _tiling: dict[int, list["_Tile"]] = field(default_factory=dict, init=False)  # the latest, by its number of points

    @classmethod
    def of(cls, chunk: Chunk, subjects: Subjects) -> Self:
        return chunk.layout("outer", lambda: cls._made(chunk, subjects))

    @classmethod
    def _made(cls, chunk: Chunk, subjects: Subjects) -> Self:
        assert chunk.z_matrix is not None
        among_all = [term for term in chunk.z_matrix.effects.terms if term.grouping != subjects.term.grouping]
        effects = np.concatenate([np.arange(term.span.start, term.span.stop) for term in among_all])
        starts = np.searchsorted(effects, [(term.span.start, term.span.stop) for term in among_all]).tolist()
        terms = [replace(term, span=slice(*ends)) for term, ends in zip(among_all, starts, strict=True)]
        row_effects = np.hstack([term.indices(chunk.z_matrix.codes(term.grouping)).T for term in terms])
        size = len(effects)

        owners = subjects.of_rows
        cells, row_cells = _numbered(owners[:, None].astype(np.int64) * size + row_effects)
        cell_subjects, cell_effects = np.divmod(cells, size)
        counts = np.bincount(cell_subjects)
        cell_starts, pair_starts = np.r_[0, np.cumsum(counts)], np.r_[0, np.cumsum(counts**2)]
        what = f"Quadrature under crossed terms, with up to {counts.max():,} of their effects in one level,"
        require_memory(_BYTES_PER_PAIR * pair_starts[-1], what, _USE_LAPLACE)

        pair_subjects = np.repeat(np.arange(len(counts)), counts**2)
        first, second = np.divmod(np.arange(pair_starts[-1]) - pair_starts[pair_subjects], counts[pair_subjects])
        pair_cells = cell_starts[pair_subjects] + first, cell_starts[pair_subjects] + second
        within = row_cells - cell_starts[owners, None]
        row_pairs = None
        if row_effects.shape[1] < size:
            require_memory(_BYTES_PER_ROW_PAIR * len(owners) * within.shape[1] ** 2, what, _USE_LAPLACE)
            first_pairs = pair_starts[owners, None, None]
            row_pairs = first_pairs + within[:, :, None] * counts[owners, None, None] + within[:, None]

        cross_blocks, pair_entries, is_mirrored = _entries(terms, *(cell_effects[own] for own in pair_cells))
        return cls(
            z=np.hstack([chunk.observations.groupings[term.grouping].z for term in terms]),
            effects=effects,
            row_cells=row_cells,
            row_pairs=row_pairs,
            cell_starts=cell_starts,
            pair_starts=pair_starts,
            cell_subjects=cell_subjects,
            pair_cells=pair_cells,
            pair_entries=pair_entries,
            is_mirrored=is_mirrored,
            pattern=EffectsPattern(terms, cross_blocks, chunk.route.solver),
        )

    def tiles(self, subjects: Subjects, points: int) -> list["_Tile"]:
        """The subjects in sets that stay in the cache at this many points."""
        tiles = self._tiling.get(points)
        if tiles is None:
            # A tile's largest arrays are over its rows or over its pairs.
            crowding = max(int(self.pair_starts[-1] // (_PAIRS_PER_ROW * subjects.starts[-1])), 1)
            tiles = [_Tile(self, subjects, some, rows) for some, rows in subjects.tiles(points * crowding)]
            self._tiling.clear()
            self._tiling[points] = tiles
        return tiles


def _entries(terms: list[EffectBlock], first: Ints, second: Ints) -> tuple[list[CrossBlock], Ints, NDArray[np.bool_]]:
    """The cross blocks that hold these pairs of effects, and the layout's `pair_entries` and `is_mirrored`."""
    starts = [term.span.start for term in terms]
    first_term, second_term = (np.searchsorted(starts, own, "right") - 1 for own in (first, second))
    is_mirrored = first_term < second_term
    first, second = np.where(is_mirrored, second, first), np.where(is_mirrored, first, second)
    later, earlier = np.maximum(first_term, second_term), np.minimum(first_term, second_term)

    blocks: list[CrossBlock] = []
    entries = np.empty(len(first), np.intp)
    for place, column in enumerate(terms):
        for number, row in enumerate(terms[place:], place):
            own = (later == number) & (earlier == place)
            row_effect, row_codes = np.divmod(first[own] - row.span.start, len(row.levels))
            column_effect, column_codes = np.divmod(second[own] - column.span.start, len(column.levels))
            block, cells = CrossBlock.joining(
                row, column, row_codes, column_codes, blocks[-1].span.stop if blocks else 0
            )
            entries[own] = (
                block.span.start + (row_effect * column.width + column_effect) * len(block.row_levels) + cells
            )
            blocks.append(block)
    return blocks, entries, is_mirrored


def _numbered(keys: Ints) -> tuple[Ints, Ints]:
    distinct, places = renumber(keys.ravel())
    return distinct, places.reshape(keys.shape)


def _sums(places: Ints, values: Floats, size: int = 0) -> Floats:
    return np.asarray(np.bincount(places.ravel(), values.ravel(), size), float)


class _Tile:
    """Some whole subjects, with their rows, cells and pairs. Its indices count from its own first of each."""

    def __init__(self, layout: OuterLayout, subjects: Subjects, some: slice, rows: slice) -> None:
        self.subjects, self.rows = some, rows
        cells = slice(layout.cell_starts[some.start], layout.cell_starts[some.stop])
        self.pairs = slice(layout.pair_starts[some.start], layout.pair_starts[some.stop])
        self.counts = subjects.counts[some]
        self.first_rows = subjects.starts[some] - rows.start
        self.row_cells = layout.row_cells[rows] - cells.start
        self.cell_subjects = layout.cell_subjects[cells] - some.start
        self.pair_cells = [own[self.pairs] - cells.start for own in layout.pair_cells]
        self._first_pairs = np.searchsorted(self.pair_cells[0], np.arange(len(self.cell_subjects)))
        # Under one nested intercept a subject is a cell and a pair, which spares all the gathering.
        self._simple = len(self.cell_subjects) == len(self.counts)
        self._full = layout.row_pairs is None

    def per_row(self, of_subjects: Floats) -> Floats:
        return np.repeat(of_subjects, self.counts, axis=1)

    def per_subject(self, of_rows: Floats) -> Floats:
        return np.add.reduceat(of_rows, self.first_rows, axis=1)

    def to_cells(self, of_rows: Floats, loads: Floats) -> Floats:
        """Zᵀ times (points, rows) within each subject, as (points, cells)."""
        if self._simple:
            return self.per_subject(of_rows * loads[:, 0])
        starts = np.arange(0, loads.size + 1, loads.shape[1])
        shape = len(self.cell_subjects), len(loads)
        return (sparse.csc_array((loads.ravel(), self.row_cells.ravel(), starts), shape=shape) @ of_rows.T).T

    def at_cells(self, of_subjects: Floats) -> Floats:
        return of_subjects if self._simple else of_subjects[:, self.cell_subjects]

    def cell_sums(self, of_cells: Floats) -> Floats:
        """Each subject's sum over its cells."""
        if self._simple:
            return of_cells
        return np.add.reduceat(of_cells, np.searchsorted(self.cell_subjects, np.arange(len(self.counts))), axis=1)

    def pair_products(self, left: Floats, right: Floats) -> Floats:
        """For each pair, the sum over the points of its first cell's `left` times its second cell's `right`."""
        if self._simple:
            return np.einsum("kc,kc->c", left, right)
        if self._full:
            shape = len(left), len(self.counts), -1
            return (left.reshape(shape).transpose(1, 2, 0) @ right.reshape(shape).swapaxes(0, 1)).ravel()
        first, second = self.pair_cells
        return np.einsum("pk,pk->p", np.ascontiguousarray(left.T)[first], np.ascontiguousarray(right.T)[second])

    def times(self, on_pairs: Floats, of_cells: Floats) -> Floats:
        """A symmetric matrix over each subject's cells, given on the pairs, times (points, cells)."""
        if self._simple:
            return on_pairs * of_cells
        starts = np.r_[self._first_pairs, len(on_pairs)]
        return (sparse.csr_array((on_pairs, self.pair_cells[1], starts)) @ of_cells.T).T


class _AtNodes(NamedTuple):
    """One tile at one v. The arrays are (points, subjects), (points, rows) or (points, cells)."""

    tile: _Tile
    family: Family
    eta: Floats
    log_sum: float
    posterior: Floats  # each subject's weights on its nodes
    row_posterior: Floats
    first: Floats
    second: Floats
    third: Floats
    deviations: Floats  # of Zᵀℓ′ from its posterior mean


class _SecondOrder(NamedTuple):
    """F(v) − ½|v|² to second order."""

    height: float
    gradient: Floats
    factor: EffectsFactor  # of C


class OuterIntegral:
    """The mode v̂ at given nodes, and the derivatives of the approximation there."""

    def __init__(self, chunk: Chunk, mode: Mode, nodes: Nodes) -> None:
        self.layout = layout = OuterLayout.of(chunk, nodes.subjects)
        self._mode = mode
        self._nodes = nodes
        self._loads = layout.z
        self._joint = mode.spherical[layout.effects, 0]  # v at the joint mode, around which the nodes were laid
        self._tiles = layout.tiles(nodes.subjects, points=nodes.grid.basis.shape[1])
        self._kept: list[_AtNodes] | None = None
        self._climb(chunk)

    @property
    def mode(self) -> Floats:
        """v̂, over the layout's effects."""
        return self._joint + self._shift + self._last_step

    @property
    def factor(self) -> EffectsFactor:
        """That of C at v̂."""
        return self._top.factor

    def _spread(self, effects: Floats) -> Floats:
        """U times a vector."""
        among_all = np.zeros(self._mode.spherical.shape)
        among_all[self.layout.effects, 0] = effects
        return self._mode.exact.spread(among_all)[:, 0]

    def _gather(self, of_rows: Floats) -> Floats:
        """Uᵀ times a vector."""
        return self._mode.exact.gather(of_rows[:, None])[self.layout.effects, 0]

    def _climb(self, chunk: Chunk) -> None:
        """Newton's method, from as far from the joint mode as the last evaluation ended."""
        self._shift = np.zeros(len(self._joint)) if chunk.outer_start is None else chunk.outer_start
        chunk.outer_start = None
        self._top = self._expand()
        last_size = np.inf
        small_steps = 0
        for _ in range(_MOST_STEPS):
            step = self._top.factor.solve(self._top.gradient[:, None])[:, 0]
            size = np.abs(self._spread(step)).max() / self._mode.family.unit
            is_small = size < _TOLERANCE or last_size / 2 < size < _ROUNDING_TOLERANCE
            small_steps += is_small
            if is_small and (small_steps > _MOST_SMALL_STEPS or self._leaves_the_scores(step)):
                chunk.outer_start = self._shift + step
                self._last_step = step
                return
            self._step(step * (_LONGEST_STEP / max(size, _LONGEST_STEP)))
            last_size = size
        raise FloatingPointError("The outer effects' mode was not found.")

    def _leaves_the_scores(self, step: Floats) -> bool:
        """An effect that has no variance moves no η. But the gradient along that variance is made from its score."""
        effects = self._joint + self._shift + step
        change, size = np.abs(self._top.factor.scores(np.column_stack([step, effects]))).max(axis=0)
        return bool(change < _SCORE_TOLERANCE * max(size, 1 / self._mode.family.unit))

    def _step(self, step: Floats) -> None:
        """Move along the step, halved until the height does not fall."""
        start, least = self._shift, self._top.height - _HEIGHT_ROUNDING * abs(self._top.height)
        for halvings in range(_MOST_STEPS):
            self._shift = start + step / 2**halvings
            self._top = self._expand()
            if self._top.height >= least:
                return
        raise FloatingPointError

    def _at_nodes(self) -> Iterator[_AtNodes]:
        mode, nodes = self._mode, self._nodes
        eta_coefficients = np.vstack([mode.eta + self._spread(self._shift), nodes.reach.T])  # of (1, x)
        for tile in self._tiles:
            family, y = mode.family.take(tile.rows), mode.y[tile.rows]
            eta = nodes.grid.basis.T @ eta_coefficients[:, tile.rows]
            logs = tile.per_subject(family.kernel(y, eta).value)
            logs += nodes.grid.squares.T @ nodes.priors[tile.subjects].T + nodes.grid.log_weights[:, None]
            peaks = logs.max(axis=0)
            posterior = np.exp(logs - peaks)
            totals = posterior.sum(axis=0)
            posterior /= totals
            first, second, third = family.derivatives(y, eta)
            deviations = tile.to_cells(first, self._loads[tile.rows])
            deviations -= np.einsum("kc,kc->c", tile.at_cells(posterior), deviations)
            log_sum = float((peaks + np.log(totals)).sum())
            yield _AtNodes(
                tile, family, eta, log_sum, posterior, tile.per_row(posterior), first, second, third, deviations
            )

    def _expand(self) -> _SecondOrder:
        layout, loads = self.layout, self._loads
        keeps = len(loads) * self._nodes.grid.basis.shape[1] <= _KEPT_CELLS
        self._kept = [] if keeps else None
        first, second = np.empty((2, len(loads)))
        on_pairs = np.empty(layout.pair_starts[-1])
        height = 0.0
        for at in self._at_nodes():
            tile = at.tile
            height += at.log_sum
            first[tile.rows] = np.einsum("kn,kn->n", at.row_posterior, at.first)
            second[tile.rows] = np.einsum("kn,kn->n", at.row_posterior, at.second)
            on_pairs[tile.pairs] = tile.pair_products(tile.at_cells(at.posterior) * at.deviations, at.deviations)
            if self._kept is not None:
                self._kept.append(at)
        if layout.row_pairs is None:  # every subject's pairs are all of C's entries, so the first may hold the sum
            on_pairs[: layout.pair_starts[1]] += ((loads.T * second) @ loads).ravel()
        else:
            of_rows = second[:, None, None] * loads[:, :, None] * loads[:, None, :]
            on_pairs += _sums(layout.row_pairs, of_rows, len(on_pairs))
        on_pairs[layout.is_mirrored] = 0
        entries = -_sums(layout.pair_entries, on_pairs, layout.pattern.n_entries)
        if not np.isfinite(height + entries.sum()):
            raise FloatingPointError
        factor = EffectsFactor(layout.pattern, entries, self._mode.covariances)
        effects = self._joint + self._shift
        penalised = factor.penalised(effects[:, None])[:, 0]
        return _SecondOrder(height - float(effects @ penalised) / 2, self._gather(first) - penalised, factor)

    @cached_property
    def _inverse(self) -> Floats:
        """ΛC⁻¹Λᵀ on the pairs."""
        return self._top.factor.conditional()[self.layout.pair_entries]

    @cached_property
    def _solved_loads(self) -> Floats:
        """Z times that, at each row's own effects: (n, w)."""
        if self.layout.row_pairs is None:
            return self._loads @ self._inverse[: self.layout.pair_starts[1]].reshape(len(self._joint), -1)
        return np.einsum("nvw,nw->nv", self._inverse[self.layout.row_pairs], self._loads)

    def _weights(self, at: _AtNodes, adjoint_eta: Floats | None) -> tuple[Floats, Floats, Floats]:
        """The derivatives of −½ log|C| + adjoint · Uᵀ E[ℓ′] along each node's log integrand, ℓ′ and ℓ″.

        The first is by subject, and the others by row.
        """
        tile, loads = at.tile, self._loads[at.tile.rows]
        leverage = np.einsum("nw,nw->n", self._solved_loads[tile.rows], loads) / 2
        solved = tile.times(self._inverse[tile.pairs], at.deviations)
        solved_at_rows = solved[:, tile.row_cells]  # (points, rows, w)
        along_first = np.einsum("knw,nw->kn", solved_at_rows, loads)
        by_row = leverage * at.second
        if adjoint_eta is not None:
            along_first += adjoint_eta[tile.rows]
            by_row += adjoint_eta[tile.rows] * at.first
        by_node = tile.per_subject(by_row) + tile.cell_sums(at.deviations * solved) / 2
        by_node -= np.einsum("ks,ks->s", at.posterior, by_node)
        return at.posterior * by_node, at.row_posterior * along_first, at.row_posterior * leverage

    @cached_property
    def _adjoint(self) -> Floats:
        """log|C| moves with v̂. One solve carries that, and what is left of the gradient, back to the parameters."""
        along_eta = np.empty(len(self._loads))
        for at in self._kept or self._at_nodes():
            along_log, along_first, along_second = self._weights(at, None)
            along_eta[at.tile.rows] = (
                np.einsum("kn,kn->n", at.tile.per_row(along_log), at.first)
                + np.einsum("kn,kn->n", along_first, at.second)
                + np.einsum("kn,kn->n", along_second, at.third)
            )
        return self._top.factor.solve(self._gather(along_eta)[:, None])[:, 0] + self._last_step

    def gradient(self, joint_adjoint: Floats, size: int, by_row: bool) -> Floats:
        """Along the outer terms' covariances. They move v̂ and C, and also the joint mode, which has this adjoint."""
        effects = self._joint + self._shift
        spherical = np.column_stack([effects, self._joint])
        other = np.column_stack([effects + 2 * self._adjoint, 2 * joint_adjoint[self.layout.effects, 0]])
        return gradient_along_g(self._mode, self._top.factor, spherical, other, size, by_row)

    def sums(self) -> NodeSums:
        """The approximation, with its derivatives at the nodes."""
        mode, nodes, top = self._mode, self._nodes, self._top
        adjoint = self._adjoint
        adjoint_eta = self._spread(adjoint)
        moments = np.empty((len(nodes.grid.squares), len(nodes.centres)))
        scores = np.empty((len(nodes.grid.basis), len(mode.y)))
        along_family: dict[str, Floats] = {}
        for at in self._kept or self._at_nodes():
            tile = at.tile
            along_log, along_first, along_second = self._weights(at, adjoint_eta)
            along_log += at.posterior  # which is F's own
            moments[:, tile.subjects] = nodes.grid.squares @ along_log
            along_density = tile.per_row(along_log)
            along_eta = along_density * at.first + along_first * at.second + along_second * at.third
            scores[:, tile.rows] = nodes.grid.basis @ along_eta
            for name, derivatives in at.family.parameter_derivatives(mode.y[tile.rows], at.eta).items():
                weighted = zip((along_density, along_first, along_second), derivatives, strict=True)
                total = along_family.setdefault(name, np.zeros(len(mode.y)))
                total[tile.rows] = sum(np.einsum("kn,kn->n", *pair) for pair in weighted)

        value = top.height - top.factor.logdet / 2 + (adjoint - self._last_step / 2) @ top.gradient
        size = len(nodes.grid.basis)
        return NodeSums(np.array([value]), moments.T.reshape(-1, size, size), scores.T, along_family)
