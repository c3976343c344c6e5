"""The fitted covariance: against the data's in a variogram, and as a matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from sparselmm.arrays import Ints
from sparselmm.design.encoding import Design, subject_rows
from sparselmm.design.factors import as_text
from sparselmm.diagnostics.timeline import Timeline, evident_time, fitted_column, series_codes
from sparselmm.inference.components import covariance_over
from sparselmm.model.fitted import FittedModel, design_of, require_gaussian
from sparselmm.report.plots import canvas
from sparselmm.report.plots.canvas import Axes, Target

_MOST_ROWS = 60  # of a matrix that are drawn
_MOST_WRITTEN = 6  # rows, up to which the cells show their numbers


def draw_variogram(fit: FittedModel, found: xr.Dataset, ax: Target) -> Axes:
    lag, pairs = found["lag"].values, found["n_pairs"].values
    unit = f" ({found.attrs['unit']})" if found.attrs["unit"] else ""
    note = f"a sample of {pairs.sum():,} pairs" if found.attrs["sampled_share"] < 1 else ""
    ax = canvas.axes(ax, f"lag in {found.attrs['time']}{unit}", f"semivariance of {design_of(fit).response_name}", note)
    dots = ax.scatter(lag, found["empirical"].values, s=6 + 34 * pairs / pairs.max(), color="0.2", zorder=3)
    (curve,) = ax.plot(lag, found["model"].values, marker="_" if len(lag) == 1 else "", markersize=20, linewidth=2)
    ax.update_datalim([(0, 0)])  # the gap at the origin is the measurement error
    curve.sticky_edges.y.append(0)  # and not a limit, which would clip a later curve on these axes or shared ones
    ax.autoscale_view()
    canvas.legend(ax, [(dots, "empirical"), (curve, "model")])
    return ax


def draw_matrix(fit: FittedModel, subject: Any, correlation: bool, ax: Target) -> Axes:
    require_gaussian(fit, "plot.covariance")
    design = design_of(fit)
    series = series_codes(design)
    own = np.flatnonzero(series == np.bincount(series).argmax()) if subject is None else subject_rows(design, subject)
    name, rows, labels = _first_rows(design, own)
    matrix = covariance_over(fit, rows)
    if correlation:
        with np.errstate(invalid="ignore"):  # a process may start with no variance
            matrix = matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
    notes = []
    if design.subject:
        notes.append(f"{design.subject.name} {as_text(design.subject.levels[series[own[0]]])}")
    if len(rows) < len(own):
        notes.append(f"first {len(rows)} of {len(own):,} rows")
    ax = canvas.axes(ax, name, name, ", ".join(notes))
    top = float(np.nanmax(matrix))
    signed = np.nanmin(matrix) < 0
    image = ax.imshow(matrix, cmap="RdBu_r" if signed else "Reds", vmin=-top if signed else 0, vmax=top)
    what = f"{'correlation' if correlation else 'covariance'} of {design.response_name}"
    ax.figure.colorbar(image, ax=ax).set_label(what, parse_math=False)
    canvas.ticks(ax.xaxis, labels, 8)
    canvas.ticks(ax.yaxis, labels, 8)
    ax.grid(False)
    if len(rows) <= _MOST_WRITTEN:
        for (row, column), value in np.ndenumerate(matrix):
            ink = "white" if abs(value) > 0.6 * top else "black"
            ax.text(column, row, f"{value:.{3 if abs(value) < 1e3 else 4}g}", ha="center", va="center", color=ink)
    return ax


def _first_rows(design: Design, rows: Ints) -> tuple[str, Ints, Sequence[Any]]:
    """What orders a subject's rows, the earliest of them, and their labels."""
    name = evident_time(design)
    if name is None:
        name, labels = design.rows.visit_labels(rows[:_MOST_ROWS])
        return name, rows[:_MOST_ROWS], labels.tolist()
    values = fitted_column(design, name)
    line = Timeline.of(values, name)
    rows = rows[np.argsort(line.place(values.take(rows)), kind="stable")[:_MOST_ROWS]]
    shown = line.place(values.take(rows)) if values.dtype.kind == "m" else values.take(rows)
    return canvas.time_label(line), rows, shown.tolist()
