"""Laplace's approximation for the outer effects v, such as sites' and raters', over quadrature for the subjects.

With the nodes where they are, let F(v) be the sum of the logarithms of the subjects' weighted sums, and U the outer
terms' ZΛ. The integral is F(v̂) − ½|v̂|² − ½ log|C| at the mode v̂. By Louis's (1982) formula,

    C = I − Uᵀ E[ℓ″] U − Σ Cov[Uᵀℓ′],

where ℓ is a row's log density along η, the sum is over the subjects, and the moments are over each subject's nodes.
A cell is a subject together with one outer effect that its rows have. A pair is two cells of one subject.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from sparselmm.arrays import Floats, Ints
from sparselmm.codes import renumber
from sparselmm.engine.chunks import Chunk
from sparselmm.engine.effects import EffectBlock
from sparselmm.engine.integrals.modes import Mode
from sparselmm.engine.integrals.nodes import Nodes, NodeSums, Subjects
from sparselmm.families.family import Family
from sparselmm.linalg.patterns import analyse
from sparselmm.linalg.resources import require_memory
from sparselmm.linalg.solvers import Factorisation, SparsePattern

_MOST_STEPS = 50
_TOLERANCE = 1e-8  # of a Newton step's largest change of η, in the family's units
_ROUNDING_TOLERANCE = 1e-6  # for steps that have stopped halving
_LONGEST_STEP = 1.0
_HEIGHT_ROUNDING = 1e-11  # relative: a fall that is no sign of a bad step
_KEPT_CELLS = 2**22  # rows × nodes, up to which the last pass's arrays are kept for the derivatives
_BYTES_PER_PAIR = 96.0


@dataclass(frozen=True)
class OuterLayout:
    """The cells and the pairs of one chunk, both in the order of its subjects. A row has w outer effects."""

    terms: list[EffectBlock]
    z: list[Floats]  # of each term: (n, q)
    effects: Ints  # the outer effects' places among all the effects
    row_effects: Ints  # (n, w): each row's places among the outer effects
    row_cells: Ints  # (n, w)
    row_pairs: Ints  # (n, w, w)
    cell_starts: Ints  # (subjects + 1,)
    pair_starts: Ints  # (subjects + 1,)
    cell_subjects: Ints
    pair_cells: tuple[Ints, Ints]
    pair_entries: Ints  # each pair's place among C's entries
    diagonal: Ints  # the places of C's diagonal among its entries
    pattern: SparsePattern

    @classmethod
    def of(cls, chunk: Chunk, subjects: Subjects) -> Self:
        if "outer" not in chunk.layouts:
            chunk.layouts["outer"] = cls._made(chunk, subjects)
        return chunk.layouts["outer"]

    @classmethod
    def _made(cls, chunk: Chunk, subjects: Subjects) -> Self:
        assert chunk.z_matrix is not None
        terms = [term for term in chunk.z_matrix.effects.terms if term.grouping != subjects.term.grouping]
        groupings = [chunk.observations.groupings[term.grouping] for term in terms]
        places = [term.indices(renumber(one.codes)[1]).T for term, one in zip(terms, groupings, strict=True)]
        effects, row_effects = _numbered(np.hstack(places))
        size = len(effects)

        owners = subjects.of_rows
        cells, row_cells = _numbered(owners[:, None].astype(np.int64) * size + row_effects)
        cell_subjects, cell_effects = np.divmod(cells, size)
        counts = np.bincount(cell_subjects)
        cell_starts, pair_starts = np.r_[0, np.cumsum(counts)], np.r_[0, np.cumsum(counts**2)]
        what = f"Quadrature under crossed terms, with up to {counts.max():,} of their effects in one level,"
        require_memory(_BYTES_PER_PAIR * pair_starts[-1], what, "Pass nodes=1 for Laplace's approximation.")

        pair_subjects = np.repeat(np.arange(len(counts)), counts**2)
        first, second = np.divmod(np.arange(pair_starts[-1]) - pair_starts[pair_subjects], counts[pair_subjects])
        pair_cells = cell_starts[pair_subjects] + first, cell_starts[pair_subjects] + second
        within = row_cells - cell_starts[owners, None]
        row_pairs = pair_starts[owners, None, None] + within[:, :, None] * counts[owners, None, None] + within[:, None]

        entries, pair_entries = _numbered(cell_effects[pair_cells[0]] * size + cell_effects[pair_cells[1]])
        rows, columns = (index.astype(np.int32) for index in np.divmod(entries, size))
        return cls(
            terms=terms,
            z=[grouping.z for grouping in groupings],
            effects=effects,
            row_effects=row_effects,
            row_cells=row_cells,
            row_pairs=row_pairs,
            cell_starts=cell_starts,
            pair_starts=pair_starts,
            cell_subjects=cell_subjects,
            pair_cells=pair_cells,
            pair_entries=pair_entries,
            diagonal=np.flatnonzero(rows == columns),
            pattern=analyse(rows, columns, size, chunk.route.solver),
        )

    def tiles(self, subjects: Subjects, points: int) -> list["_Tile"]:
        # A tile's largest arrays are over its rows or over its pairs.
        crowding = max(int(self.pair_starts[-1] // (4 * subjects.starts[-1])), 1)
        return [_Tile(self, subjects, some, rows) for some, rows in subjects.tiles(points * crowding)]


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

    def per_row(self, of_subjects: Floats) -> Floats:
        return np.repeat(of_subjects, self.counts, axis=1)

    def per_subject(self, of_rows: Floats) -> Floats:
        return np.add.reduceat(of_rows, self.first_rows, axis=1)

    def to_cells(self, of_rows: Floats, loads: Floats) -> Floats:
        """Uᵀ times (points, rows) within each subject, as (points, cells)."""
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
    deviations: Floats  # of Uᵀℓ′ from its posterior mean


class _SecondOrder(NamedTuple):
    """F(v) − ½|v|² to second order."""

    height: float
    gradient: Floats
    factor: Factorisation  # of C
    first: Floats  # (n,): E[ℓ′]
    second: Floats  # (n,): E[ℓ″]


class OuterIntegral:
    """The mode v̂ at given nodes, and the derivatives of the approximation there."""

    def __init__(self, chunk: Chunk, mode: Mode, nodes: Nodes) -> None:
        self.layout = layout = OuterLayout.of(chunk, nodes.subjects)
        self._mode = mode
        self._nodes = nodes
        lambdas = [mode.covariances[term.grouping].square_roots[0] for term in layout.terms]
        self._loads = np.hstack([z @ lambda_ for z, lambda_ in zip(layout.z, lambdas, strict=True)])  # (n, w): U
        self._joint = mode.spherical[layout.effects, 0]  # v at the joint mode, around which the nodes were laid
        points = nodes.basis.shape[1]
        if chunk.layouts.get("tiled for") != points:
            chunk.layouts |= {"tiled for": points, "tiles": layout.tiles(nodes.subjects, points)}
        self._tiles: list[_Tile] = chunk.layouts["tiles"]
        self._kept: list[_AtNodes] | None = None
        self._climb(chunk)

    def _spread(self, effects: Floats) -> Floats:
        """U times a vector."""
        return np.einsum("nw,nw->n", self._loads, effects[self.layout.row_effects])

    def _gather(self, of_rows: Floats) -> Floats:
        """Uᵀ times a vector."""
        return _sums(self.layout.row_effects, self._loads * of_rows[:, None])

    def _climb(self, chunk: Chunk) -> None:
        """Newton's method, from as far from the joint mode as the last evaluation ended."""
        self._shift = np.zeros(len(self._joint)) if chunk.outer_start is None else chunk.outer_start
        chunk.outer_start = None
        self._top = self._expand()
        last_size = np.inf
        for _ in range(_MOST_STEPS):
            step = self._top.factor.solve(self._top.gradient[:, None])[:, 0]
            size = np.abs(self._spread(step)).max() / self._mode.family.unit
            if size < _TOLERANCE or last_size / 2 < size < _ROUNDING_TOLERANCE:
                # An effect that has no variance moves no η, so it does not show in the size.
                chunk.outer_start = self._shift + step
                self._last_step = step
                return
            self._step(step * min(_LONGEST_STEP / size, 1))
            last_size = size
        raise FloatingPointError("The outer effects' mode was not found.")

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
            eta = nodes.basis.T @ eta_coefficients[:, tile.rows]
            logs = tile.per_subject(family.kernel(y, eta).value)
            logs += nodes.squares.T @ nodes.priors[tile.subjects].T + nodes.log_weights[:, None]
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
        keeps = len(loads) * self._nodes.basis.shape[1] <= _KEPT_CELLS
        self._kept = [] if keeps else None
        first, second = np.empty((2, len(loads)))
        on_pairs = np.empty(layout.pair_starts[-1])
        effects = self._joint + self._shift
        height = -float(effects @ effects) / 2
        for at in self._at_nodes():
            tile = at.tile
            height += at.log_sum
            first[tile.rows] = np.einsum("kn,kn->n", at.row_posterior, at.first)
            second[tile.rows] = np.einsum("kn,kn->n", at.row_posterior, at.second)
            on_pairs[tile.pairs] = tile.pair_products(tile.at_cells(at.posterior) * at.deviations, at.deviations)
            if self._kept is not None:
                self._kept.append(at)
        of_rows = second[:, None, None] * loads[:, :, None] * loads[:, None, :]
        on_pairs += _sums(layout.row_pairs, of_rows, len(on_pairs))
        entries = -_sums(layout.pair_entries, on_pairs)
        entries[layout.diagonal] += 1
        if not np.isfinite(height + entries.sum()):
            raise FloatingPointError
        return _SecondOrder(height, self._gather(first) - effects, layout.pattern.factorise(entries), first, second)

    @cached_property
    def _inverse(self) -> Floats:
        """C⁻¹ on the pairs."""
        return self._top.factor.inverse()[self.layout.pair_entries]

    @cached_property
    def _solved_loads(self) -> Floats:
        """UC⁻¹ at each row's own effects: (n, w)."""
        return np.einsum("nvw,nw->nv", self._inverse[self.layout.row_pairs], self._loads)

    def _weights(self, at: _AtNodes, adjoint_eta: Floats | None) -> tuple[Floats, Floats, Floats, Floats]:
        """The derivatives of −½ log|C| + adjoint · Uᵀ E[ℓ′] along each node's log integrand, ℓ′ and ℓ″.

        The first is by subject, and the others by row. Last comes C⁻¹ times the deviations, at each row's w cells.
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
        return at.posterior * by_node, at.row_posterior * along_first, at.row_posterior * leverage, solved_at_rows

    def _adjoint(self) -> Floats:
        """log|C| moves with v̂. One solve carries that, and what is left of the gradient, back to the parameters."""
        along_eta = np.empty(len(self._loads))
        for at in self._kept or self._at_nodes():
            along_log, along_first, along_second, _ = self._weights(at, None)
            along_eta[at.tile.rows] = (
                np.einsum("kn,kn->n", at.tile.per_row(along_log), at.first)
                + np.einsum("kn,kn->n", along_first, at.second)
                + np.einsum("kn,kn->n", along_second, at.third)
            )
        return self._top.factor.solve(self._gather(along_eta)[:, None])[:, 0] + self._last_step

    def sums(self) -> tuple[NodeSums, Floats]:
        """The approximation with its derivatives at the nodes; and those along each row's entries of U, as (n, w)."""
        mode, nodes, top = self._mode, self._nodes, self._top
        adjoint = self._adjoint()
        adjoint_eta = self._spread(adjoint)
        moments = np.empty((len(nodes.squares), len(nodes.centres)))
        scores = np.empty((len(nodes.basis), len(mode.y)))
        along_loads = np.empty(self._loads.shape)
        along_family: dict[str, Floats] = {}
        for at in self._kept or self._at_nodes():
            tile = at.tile
            along_log, along_first, along_second, solved = self._weights(at, adjoint_eta)
            along_log += at.posterior  # which is F's own
            moments[:, tile.subjects] = nodes.squares @ along_log
            along_density = tile.per_row(along_log)
            along_eta = along_density * at.first + along_first * at.second + along_second * at.third
            scores[:, tile.rows] = nodes.basis @ along_eta
            along_loads[tile.rows] = np.einsum("kn,knw->nw", at.row_posterior * at.first, solved)
            for name, derivatives in at.family.parameter_derivatives(mode.y[tile.rows], at.eta).items():
                weighted = zip((along_density, along_first, along_second), derivatives, strict=True)
                total = along_family.setdefault(name, np.zeros(len(mode.y)))
                total[tile.rows] = sum(np.einsum("kn,kn->n", *pair) for pair in weighted)

        row_effects = self.layout.row_effects
        along_loads += scores[0, :, None] * (self._joint + self._shift)[row_effects]
        along_loads += top.second[:, None] * self._solved_loads
        along_loads += top.first[:, None] * adjoint[row_effects]
        value = top.height - top.factor.logdet / 2 + (adjoint - self._last_step / 2) @ top.gradient
        size = len(nodes.basis)
        return NodeSums(np.array([value]), moments.T.reshape(-1, size, size), scores.T, along_family), along_loads
