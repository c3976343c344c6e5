"""The law of some rows, the targets, given the observed ones: the work behind predictions, forecasts and imputations.

A target's share of W is regressed on the observed rows of its block, or under a band on its neighbours alone. What
is left is a combination of the effects in U, whose variance needs C⁻¹ only on the pairs of those same rows. So the
pairs join C's pattern with no weight, and a level that no observed row has keeps its prior.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.kernels import Kernel
from sparselmm.covariance.model import CovarianceModel
from sparselmm.covariance.points import Batch
from sparselmm.engine.chunks import CHUNK_ROWS, Chunk
from sparselmm.engine.effects import EffectsFactor, ZMatrix, listed
from sparselmm.engine.observations import Observations
from sparselmm.engine.routes import Route
from sparselmm.partitions import equal_blocks

_BATCH_ENTRIES = 2**18


@dataclass(frozen=True)
class _Task:
    """Sets of `known` observed rows, each followed by the targets that depend on them."""

    batch: Batch
    known: int

    @property
    def targets(self) -> Ints:
        return self.batch.rows[:, self.known :]


class _KrigingChunk:
    """Whole components. Their rows are numbered with the observed ones first."""

    def __init__(
        self,
        everything: Observations,
        rows: Ints,
        observed: NDArray[np.bool_],
        model: CovarianceModel,
        serial: bool,
        route: Route,
    ) -> None:
        seen = observed[rows]
        self.known, self.targets = int(seen.sum()), rows[~seen]
        self.chunk = Chunk(everything, rows[seen], model, route) if self.known else None
        self.rows = np.concatenate([self.chunk.rows, self.targets]) if self.chunk else self.targets
        self.joint = everything.take(self.rows)
        self.tasks = list(self._tasks(*self._ranges(seen, route.operator.bandwidth, serial)))
        self.z_matrix = None
        if groupings := {index: self.joint.groupings[index] for index in model.low_rank}:
            pairs = [listed(self.chunk.blocks.pairs)] if self.chunk else []
            pairs += [_all_pairs(task.batch.rows) for task in self.tasks]
            first, second = map(np.concatenate, zip(*pairs, strict=True))
            self.pair_count, self.z_matrix = len(first), ZMatrix(groupings, (first, second), route.solver)

    def _ranges(self, seen: NDArray[np.bool_], bandwidth: int | None, serial: bool) -> tuple[Ints, Ints]:
        """For each target, the first of the observed rows on which its share of W depends, and their number."""
        blocks = self.joint.blocks
        if blocks is None or not serial or not self.known:
            return np.zeros(len(self.targets), np.intp), np.zeros(len(self.targets), np.intp)
        labels, starts, sizes = np.unique(blocks[: self.known], return_index=True, return_counts=True)
        place = np.searchsorted(labels, blocks[self.known :]).clip(max=len(labels) - 1)
        first, last = starts[place], starts[place] + sizes[place] * (labels[place] == blocks[self.known :])
        if bandwidth is not None:
            before = np.cumsum(seen)[~seen]
            first, last = np.clip(before - bandwidth, first, last), np.clip(before + bandwidth, first, last)
        return first, last - first

    def _tasks(self, first: Ints, known: Ints) -> Iterator[_Task]:
        # Targets that follow each other and depend on the same rows share one solve, a bounded number at a time.
        heads = np.r_[True, (np.diff(first) != 0) | (np.diff(known) != 0) | (known[1:] <= 2)]
        rank = np.arange(len(first)) - np.flatnonzero(heads)[np.cumsum(heads) - 1]
        starts = np.flatnonzero(rank % np.maximum(known, 16) == 0)
        counts = np.diff(np.r_[starts, len(first)])
        for key in np.unique(keys := known[starts] * (len(first) + 1) + counts):
            (size, count), alike = divmod(int(key), len(first) + 1), starts[keys == key, None]
            rows = np.hstack([first[alike] + np.arange(size), self.known + alike + np.arange(count)])
            step = max(_BATCH_ENTRIES // (size + count) ** 2, 1)
            yield from (
                _Task(Batch(self.joint.coordinate_sets, rows[at : at + step]), size) for at in range(0, len(rows), step)
            )


def _all_pairs(rows: Ints) -> tuple[Ints, Ints]:
    return np.repeat(rows, rows.shape[1]), np.repeat(rows, rows.shape[1], axis=0).ravel()


class _Regression:
    """One piece at one value of the parameters."""

    def __init__(
        self, piece: _KrigingChunk, model: CovarianceModel, kernel: Kernel | None, block_kernel: Kernel
    ) -> None:
        self.piece, self._model, self._kernel = piece, model, kernel
        self._filters, self._leftovers = [], np.empty(len(piece.rows))
        for task in piece.tasks:
            (count, size), known = task.batch.rows.shape, task.known
            covariance = np.zeros((count, size, size)) if kernel is None else kernel.covariance(task.batch)
            among = covariance[:, :known, :known]
            if known and kernel is not block_kernel:
                among = block_kernel.covariance(Batch(piece.joint.coordinate_sets, task.batch.rows[:, :known]))
            slopes = np.linalg.solve(among, covariance[:, :known, known:]).mT
            self._filters.append(np.concatenate([-slopes, np.tile(np.eye(size - known), (count, 1, 1))], axis=2))
            explained = np.einsum("bmk,bkm->bm", slopes, covariance[:, :known, known:])
            self._leftovers[task.targets] = np.einsum("bii->bi", covariance)[:, known:] - explained
        if piece.z_matrix is not None:
            precision = np.zeros(piece.pair_count)
            if piece.chunk is not None:
                self._w = piece.chunk.blocks.at(block_kernel, model.block_parameters)
                own = self._w.precision()
                precision[: len(own)] = own
            self._factor = EffectsFactor(piece.z_matrix.effects, piece.z_matrix.cross(precision), model.effects)

    def errors(self, columns: Floats) -> Floats:
        piece = self.piece
        if piece.z_matrix is not None and piece.chunk is not None:
            solved = np.zeros(columns.shape)
            solved[: piece.known] = self._w.solve(columns[: piece.known])
            spherical = self._factor.solve(self._factor.loads(piece.z_matrix.z_transposed @ solved))
            columns = columns - piece.z_matrix.z @ self._factor.effects(spherical)
        errors = np.empty(columns.shape)
        for task, weights in zip(piece.tasks, self._filters, strict=True):
            errors[task.targets] = weights @ columns[task.batch.rows]
        return errors[piece.known :]

    def variances(self) -> Floats:
        piece, variances = self.piece, self._leftovers.copy()
        if piece.z_matrix is not None:
            shared, stop = piece.z_matrix.spread(self._factor.conditional()), piece.pair_count
            for task, weights in zip(piece.tasks[::-1], self._filters[::-1], strict=True):
                count, _, size = weights.shape
                blocks, stop = shared[stop - count * size**2 : stop].reshape(count, size, size), stop - count * size**2
                variances[task.targets] += np.einsum("bmk,bmk->bm", weights @ blocks, weights)
        return variances[piece.known :]

    def covariance(self) -> Floats:
        piece, entries = self.piece, []
        for task, weights in zip(piece.tasks, self._filters, strict=True):
            places = task.targets[:, :, None] - piece.known, task.batch.rows[:, None, :]
            entries.append([array.ravel() for array in np.broadcast_arrays(weights, *places)])
        values, first, second = map(np.concatenate, zip(*entries, strict=True))
        filters = sparse.csr_array((values, (first, second)), shape=(len(piece.targets), len(piece.rows)))
        filters.eliminate_zeros()
        covariance = np.zeros((len(piece.targets),) * 2)
        blocks = np.arange(len(piece.rows)) if piece.joint.blocks is None else piece.joint.blocks
        if self._kernel is not None:
            used = np.unique(filters.indices)
            for rows in equal_blocks(blocks[used]):
                own = self._kernel.covariance(Batch(piece.joint.coordinate_sets, used[rows]))
                pairs = _all_pairs(used[rows])
                matrix = sparse.csr_array((own.ravel(), pairs), shape=(len(piece.rows),) * 2)
                covariance += (filters @ matrix[:, piece.known :]).toarray()
        if piece.z_matrix is not None:
            loads = self._factor.loads((filters @ piece.z_matrix.z).T.toarray("C"))
            covariance += loads.T @ self._factor.solve(loads)
        return (covariance + covariance.T) / 2


class Kriging:
    """Which rows depend on which, found once for any value of the parameters.

    With `errors`, the targets are new responses. Without, they are Zb alone.
    """

    def __init__(
        self, rows: Observations, observed: NDArray[np.bool_], model: CovarianceModel, errors: bool, route: Route
    ) -> None:
        wanted = np.zeros(rows.components.max() + 1, bool)
        wanted[rows.components[~observed]] = True
        serial = errors or model.absorbed is not None
        needed = (some[wanted[rows.components[some]]] for some in rows.divide(CHUNK_ROWS))
        self.pieces = [_KrigingChunk(rows, some, observed, model, serial, route) for some in needed if len(some)]
        self.errors, self.places, self.count = errors, np.cumsum(~observed) - 1, int((~observed).sum())

    def at(self, model: CovarianceModel) -> "Conditional":
        return Conditional(self, model)


class Conditional:
    """Results are over the targets, in the order of the rows, and take β as known."""

    def __init__(self, kriging: Kriging, model: CovarianceModel) -> None:
        self._kriging, self._model = kriging, model

    @cached_property
    def _regressions(self) -> list[tuple[Ints, _Regression]]:
        block_kernel = self._model.block_kernel
        kernel = block_kernel if self._kriging.errors else self._model.absorbed_kernel
        places, pieces = self._kriging.places, self._kriging.pieces
        return [(places[piece.targets], _Regression(piece, self._model, kernel, block_kernel)) for piece in pieces]

    def errors(self, columns: Floats) -> Floats:
        """Columns over all rows, at the targets, less their best linear prediction from the observed rows."""
        errors = np.empty((self._kriging.count, columns.shape[1]))
        for places, regression in self._regressions:
            errors[places] = regression.errors(columns[regression.piece.rows])
        return errors

    def variances(self) -> Floats:
        variances = np.empty(self._kriging.count)
        for places, regression in self._regressions:
            variances[places] = regression.variances()
        return variances

    def covariance(self) -> Floats:
        covariance = np.zeros((self._kriging.count,) * 2)
        for places, regression in self._regressions:
            covariance[np.ix_(places, places)] = regression.covariance()
        return covariance
