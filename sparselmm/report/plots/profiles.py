"""Subjects' responses over time, and the fit's account of them."""

from typing import Any

import numpy as np
import pandas as pd

from sparselmm.arrays import Floats, Ints
from sparselmm.design.encoding import Design, subject_rows
from sparselmm.design.factors import as_text, to_factor
from sparselmm.diagnostics.residuals import fitted_values
from sparselmm.diagnostics.timeline import at_fitted_rows, fitted_column, fitted_times, series_codes
from sparselmm.errors import InputError
from sparselmm.model.fitted import FittedModel, design_of
from sparselmm.report.plots import canvas
from sparselmm.report.plots.canvas import Axes, LegendEntries, Target

_SAMPLE, _MOST_POINTS = 40, 500  # subjects, and rows of each


def draw(fit: FittedModel, time: str | None, by: str | None, subjects: Any, ax: Target) -> Axes:
    design = design_of(fit)
    line, times = fitted_times(design, time)
    observed = design.response / (1 if design.trials is None else design.trials)
    fitted = at_fitted_rows(design, fitted_values(fit))
    name = design.response_name + (f" / {design.specification.trials}" if design.specification.trials else "")
    if subjects is not None:
        if by is not None:
            raise InputError("Named subjects each have their own colour. Leave out by, or subjects.")
        chosen = {as_text(label): _in_order(subject_rows(design, label), times) for label in listed_subjects(subjects)}
        ax = canvas.axes(ax, canvas.time_label(line), name, "observed (dots) and fitted (lines)")
        entries = _each(ax, chosen, times + canvas.time_axis(ax, line), observed, fitted)
        canvas.legend(ax, entries, design.rows.subject)
        return ax

    colours, labels = _colours(design, by)
    # Lines between 0 and 1 show nothing, and hide the means.
    binary = fit.model.family.name == "binomial" and np.isin(observed, (0, 1)).all()
    sample = [] if binary else _sample(design, colours)
    ax = canvas.axes(ax, canvas.time_label(line), name, _note(design, sample))
    times = times + canvas.time_axis(ax, line)
    alpha = 0.3 if len(sample) > 12 else 0.6
    for rows in sample:
        rows = _in_order(rows, times)
        joined = design.subject is not None and len(rows) > 1
        colour = "0.5" if by is None else f"C{colours[rows[0]]}"
        ax.plot(times[rows], observed[rows], "-" if joined else ".", color=colour, alpha=alpha, linewidth=0.8)
    canvas.legend(ax, _means(ax, colours, labels, times, observed, fitted), by)
    return ax


def listed_subjects(subjects: Any) -> list[Any]:
    """One label or several."""
    labels = np.ravel(subjects).tolist() if hasattr(subjects, "dims") else subjects
    labels = list(labels) if pd.api.types.is_list_like(labels) else [labels]
    if not labels:
        raise InputError("subjects is empty. Give at least one label, or leave it out.")
    canvas.require_few(len(labels), "subjects", "Name fewer in subjects=.")
    return labels


def _colours(design: Design, by: str | None) -> tuple[Ints, list[str]]:
    if by is None:
        return np.zeros(len(design.response), np.intp), []
    factor = to_factor(fitted_column(design, by), by)
    canvas.require_few(len(factor.levels), f"levels of {by!r}", "Colour by a column with fewer.")
    return factor.codes, list(map(as_text, factor.levels))


def _sample(design: Design, colours: Ints) -> list[Ints]:
    """The rows of some subjects, apart for each colour."""
    series = series_codes(design)
    chosen = np.sort(np.random.default_rng(0).permutation(series.max() + 1)[:_SAMPLE])
    own = (np.flatnonzero(series == code) for code in chosen)
    return [rows[colours[rows] == colour] for rows in own for colour in np.unique(colours[rows])]


def _note(design: Design, sample: list[Ints]) -> str:
    notes = []
    if sample and design.subject is not None and len(design.subject.levels) > _SAMPLE:
        notes.append(f"{_SAMPLE} of {len(design.subject.levels):,} subjects")
    if any(len(rows) > _MOST_POINTS for rows in sample):
        notes.append(f"{_MOST_POINTS} rows of each series")
    return f"{', '.join(notes)}; means of all rows" if notes else ""


def _in_order(rows: Ints, times: Floats) -> Ints:
    return rows[np.argsort(times[rows], kind="stable")][canvas.evenly(len(rows), _MOST_POINTS)]


def _each(ax: Axes, chosen: dict[str, Ints], times: Floats, observed: Floats, fitted: Floats) -> LegendEntries:
    entries: LegendEntries = []
    for colour, (label, rows) in enumerate(chosen.items()):
        (dots,) = ax.plot(times[rows], observed[rows], "o", color=f"C{colour}", markersize=4)
        (curve,) = ax.plot(times[rows], fitted[rows], color=f"C{colour}")
        entries.append(((dots, curve), label))
    return entries


def _means(
    ax: Axes, colours: Ints, labels: list[str], times: Floats, observed: Floats, fitted: Floats
) -> LegendEntries:
    entries: LegendEntries = []
    for colour in range(len(labels) or 1):
        rows = colours == colour
        x, seen, expected = canvas.local_means(times[rows], observed[rows], fitted[rows])
        (curve,) = ax.plot(x, expected, color=f"C{colour}", linewidth=2.2)
        (dots,) = ax.plot(x, seen, "o", color=f"C{colour}", markeredgecolor="white", zorder=3)
        if labels:
            entries.append((curve, labels[colour]))
    if labels:  # the key to the marks belongs to no one colour
        dots, curve = ax.plot([], [], "ko", [], [], "k-")
    return [*entries, (dots, "observed mean"), (curve, "fitted mean")]
