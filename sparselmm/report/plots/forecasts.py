"""Forecasts, after the responses that they were made from."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sparselmm.arrays import Floats
from sparselmm.design.columns import standardise, unwrap
from sparselmm.design.encoding import Design, Wanted, encode_new_rows
from sparselmm.design.factors import as_text
from sparselmm.design.frame import conform
from sparselmm.design.sources import column_names, flatten, read_columns
from sparselmm.diagnostics.timeline import Timeline, fitted_times
from sparselmm.errors import InputError
from sparselmm.messages import few
from sparselmm.model.fitted import FittedModel, design_of
from sparselmm.report.plots import canvas
from sparselmm.report.plots.canvas import Axes, LegendEntries, Target
from sparselmm.report.plots.intervals import draw_intervals
from sparselmm.report.plots.profiles import listed_subjects

_RECENT = 200  # a longer history would squeeze the forecast against the edge


def draw(
    fit: FittedModel, found: xr.Dataset, new: Any, history: Any, subjects: Any, time: str | None, ax: Target
) -> Axes:
    design = design_of(fit)
    line, times = fitted_times(design, time)
    future = _frame(design, line, new, found[["estimate", "lower", "upper"]]).dropna()
    labels = _chosen(future["subject"].unique().tolist(), subjects)
    past = _past(design, line, times, history)
    past = past[past["subject"].isin(labels)].sort_values("time", kind="stable")
    several = len(labels) > 1
    name = design.rows.subject
    interval = f"forecast, {100 * found.confidence:g}% interval"
    notes = []
    if several:
        notes.append(f"observed (dots); {interval}")
    elif labels[0]:
        notes.append(f"{name} {labels[0]}")
    if (past["subject"].value_counts() > _RECENT).any():
        notes.append(f"the last {_RECENT} observed rows")
    ax = canvas.axes(ax, canvas.time_label(line), design.response_name, "\n".join(notes))
    shift = canvas.time_axis(ax, line)
    entries: LegendEntries = []
    for colour, label in enumerate(labels):
        seen = past[past["subject"] == label].tail(_RECENT)
        ahead = future[future["subject"] == label]
        ink = f"C{colour}" if several else "0.2"
        (dots,) = ax.plot(seen["time"].to_numpy() + shift, seen["response"].to_numpy(), "o", color=ink, markersize=4)
        x = ahead["time"].to_numpy() + shift
        columns = ahead[["estimate", "lower", "upper"]].to_numpy().T
        handle = draw_intervals(ax, x, *columns, colour=f"C{colour}", line=line, dodge=0)
        entries.append((handle, label if several else interval))
    if not several and not past.empty:
        entries.insert(0, (dots, "observed"))
    canvas.legend(ax, entries, name if several else None)
    return ax


def _chosen(available: list[str], subjects: Any) -> list[str]:
    if not available:
        raise InputError("No new row has both a time and a forecast. Fill in their columns.")
    if subjects is None:
        canvas.require_few(len(available), "subjects in the new rows", "Pick some with subjects=.")
        return available
    labels = list(dict.fromkeys(map(as_text, listed_subjects(subjects))))
    unknown = [label for label in labels if label not in available]
    if unknown:
        raise InputError(f"The new rows have no forecast for {few(unknown)}. Pick from {few(available)}.")
    return labels


def _past(design: Design, line: Timeline, times: Floats, history: Any) -> pd.DataFrame:
    """The observed rows. A history replaces those of the subjects that it names, as it does in the forecast."""
    subject = design.subject
    names = "" if subject is None else _texts(subject.levels)[subject.codes]
    fitted = pd.DataFrame({"subject": names, "time": times, "response": design.response})
    if history is None:
        return fitted
    rows = encode_new_rows(design.specification, history, Wanted(residual=True, response=True))
    assert rows.response is not None
    given = _frame(design, line, history, rows.rows.label(rows.response, "response").to_dataset())
    return pd.concat([fitted[~fitted["subject"].isin(given["subject"].unique())], given.dropna()])


def _frame(design: Design, line: Timeline, data: Any, results: xr.Dataset) -> pd.DataFrame:
    """Results on the rows of some data, flat, with each row's place in time and its subject as text."""
    like = next(iter(results.values()))
    frame = pd.DataFrame({name: column.values.ravel() for name, column in results.items()})
    times = _column(data, like, line.name)
    if times is None:
        raise InputError(f"These rows have no column {line.name!r} to be drawn along. Add it, or name another time=.")
    times = standardise(times.dropna(), line.name)
    if len(times) and line.name in design.specification.column_types:
        times = conform(times, line.name, design.specification.column_types[line.name]).set_axis(times.index)
    frame["time"] = pd.Series(line.place(times) if len(times) else [], times.index, float)
    subjects = None if design.subject is None else _column(data, like, design.subject.name)
    if subjects is None:
        return frame.assign(subject="")
    codes, levels = pd.factorize(subjects)
    return frame.assign(subject=np.append(_texts(levels), np.nan)[codes])


def _column(data: Any, like: xr.DataArray, name: str) -> pd.Series | None:
    """In the order of a result's flattened values."""
    if name not in column_names(data):  # a subject such as `a:b` is only among the result's labels
        return flatten(like[name].broadcast_like(like).transpose(*like.dims)) if name in like.coords else None
    if not isinstance(data, xr.Dataset):
        if isinstance(data, Mapping) and not pd.api.types.is_list_like(data[name]):
            return pd.Series(data[name], range(like.size))
        return unwrap(read_columns(data, [name])[0][name])
    if like.ndim > 1:
        return unwrap(read_columns(data, [name], list(map(str, like.dims)))[0][name])
    values = flatten(data[name])
    return unwrap(values.repeat(like.size // len(values)).reset_index(drop=True))


def _texts(labels: pd.Index) -> np.ndarray:
    return np.array([as_text(label) for label in labels.tolist()], dtype=object)
