"""Encoded rows become the engine's arrays, for a model whose parameters have their places already."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.composition import Ground, residual_rows
from sparselmm.covariance.model import CovarianceModel
from sparselmm.covariance.points import Site
from sparselmm.covariance.residual import Residual
from sparselmm.design import Axis, Design, NewRows, align
from sparselmm.design.model.groups import groups_of
from sparselmm.likelihood.observations import Grouping, Observations


def own_rows(design: Design) -> NewRows:
    """A design's rows, as if they had been encoded anew."""
    return NewRows(
        rows=design.rows,
        x=design.fixed.matrix,
        estimable=np.ones(len(design.response), bool),
        offset=design.offset,
        response=design.response,
        trials=design.trials,
        weights=design.weights,
        dispersion=None if design.dispersion is None else design.dispersion[1],
        groups={index: (group.factor, group.z) for index, group in enumerate(groups_of(design.random))},
        axes=design.axes,
        columns={},
    )


def ground(axes: Sequence[Axis]) -> Ground:
    """One placement's rows, from each piece's axis."""
    first = axes[0]
    level = None if first.visits is None else _joined([axis.visits.codes for axis in axes if axis.visits])
    group = None if first.group is None else _joined(align([axis.group for axis in axes if axis.group]))
    stratum = None if first.by is None else _joined([axis.by.codes for axis in axes if axis.by])
    levels = () if first.visits is None else tuple(map(str, first.visits.levels))
    site = Site(_joined([axis.coordinates for axis in axes]), level, group)
    return Ground(site, levels, stratum, () if first.by is None else tuple(first.by.levels))


def lay_out(
    pieces: Sequence[NewRows], residual: Residual | None, model: CovarianceModel, transform: Floats
) -> Observations:
    """The pieces one after the other, with their labels matched. A response that is not given is zero.

    The last piece may lack groups, whose Z is then zero, and the residual's columns, which must then go unused.
    """
    counts = [len(piece.x) for piece in pieces]
    groupings = tuple(_grouping(pieces, index, effects.standardiser) for index, effects in enumerate(model.effects))
    x, y = _joined([piece.x for piece in pieces]), _joined([_response(piece, residual) for piece in pieces])
    if residual is None:
        offset = None if pieces[0].offset is None else _column(pieces, "offset")
        trials = np.ones(len(y)) if pieces[0].trials is None else _column(pieces, "trials")
        return Observations(x, y, transform, groupings, (Site(x[:, :0]),), None, offset, trials)
    placed = [piece for piece in pieces if piece.axes]
    grounds = [ground(axes) for axes in zip(*(piece.axes for piece in placed), strict=True)]
    weights = None if placed[0].weights is None else _column(placed, "weights")
    centring = model.parameters.centring
    dispersion = None if centring is None else _column(placed, "dispersion") - centring.means
    sites, blocks = residual_rows(residual, grounds, weights, dispersion)
    if len(placed) < len(pieces):
        filler = np.r_[: sum(counts[:-1]), np.zeros(counts[-1], np.intp)]
        sites = tuple(site.take(filler) for site in sites)
        blocks = None if blocks is None else np.r_[blocks, blocks.max() + 1 + np.arange(counts[-1])]
    rows = Observations(x, y, transform, groupings, sites, blocks)
    return rows if model.absorbed is None else with_absorbed(rows, model.absorbed[0])


def with_absorbed(rows: Observations, index: int) -> Observations:
    """With one grouping's levels as W's blocks, and its Z as a last site."""
    grouping = rows.groupings[index]
    return replace(rows, sites=(*rows.sites, Site(np.ascontiguousarray(grouping.z))), blocks=grouping.codes)


def _grouping(pieces: Sequence[NewRows], index: int, standardiser: Floats) -> Grouping:
    given = [piece.groups[index] for piece in pieces if index in piece.groups]
    codes, values = align([factor for factor, _ in given]), [z for _, z in given]
    if len(given) < len(pieces):
        count, taken = len(pieces[-1].x), max((int(own.max(initial=-1)) for own in codes), default=-1)
        codes, values = [*codes, taken + 1 + np.arange(count)], [*values, np.zeros((count, len(standardiser)))]
    return Grouping(_joined(codes), _joined(values), standardiser)


def _response(piece: NewRows, residual: Residual | None) -> Floats:
    if piece.response is None:
        return np.zeros(len(piece.x))
    return piece.response if piece.offset is None or residual is None else piece.response - piece.offset


def _column(pieces: Sequence[NewRows], name: str) -> Floats:
    return _joined([np.ones(len(piece.x)) if (own := getattr(piece, name)) is None else own for piece in pieces])


def _joined(arrays: Sequence[Ints | Floats]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
