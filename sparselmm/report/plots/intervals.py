"""Estimates with their intervals: bars at a few places, and a band along many."""

from typing import Any

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.diagnostics.timeline import Timeline
from sparselmm.report.plots import canvas
from sparselmm.report.plots.canvas import Axes

_MOST_BARS = 12  # more intervals along a curve are drawn as a band
_MOST_POINTS = 1000


def draw_intervals(
    ax: Axes, x: Floats, estimate: Floats, lower: Floats, upper: Floats, *, colour: str, line: Timeline, dodge: float
) -> Any:
    """Returns a handle for the legend. `dodge` moves bars aside, so that those of several colours can be seen."""
    order = np.argsort(x, kind="stable")[canvas.evenly(len(x), _MOST_POINTS)]
    x, estimate, lower, upper = (values[order] for values in (x, estimate, lower, upper))
    joined = line.ordered and bool(np.all(np.diff(x) > 0))  # several outcomes at one time make no curve
    if joined and len(x) > _MOST_BARS:
        band = ax.fill_between(x, lower, upper, color=colour, alpha=0.2, linewidth=0)
        return band, ax.plot(x, estimate, color=colour)[0]
    # One broken line, since a legend finds room among lines and would cover a collection.
    ax.plot(np.repeat(x + dodge, 3), np.column_stack([lower, upper, np.full(len(x), np.nan)]).ravel(), color=colour)
    return ax.plot(x + dodge, estimate, "s-" if joined else "s", color=colour, markersize=5)[0]
