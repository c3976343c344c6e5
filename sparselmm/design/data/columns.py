"""Brings a column to one of six types: float64, int64, bool, dates or durations, text, a declared category."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sparselmm.design.data.misread import cure_for_text
from sparselmm.errors import InputError
from sparselmm.wording import few

DAY = pd.Timedelta(days=1)


def is_category(values: pd.Series) -> bool:
    return isinstance(values.dtype, pd.CategoricalDtype)


def is_labels(values: pd.Series) -> bool:
    return values.dtype.kind not in "fiubMm"


def is_dates(values: pd.Series) -> bool:
    return bool(values.dtype.kind == "M")


def unwrap(values: pd.Series) -> pd.Series:
    """Leave the Arrow, sparse and masked-float types, in which a NaN need not count as missing."""
    if isinstance(values.dtype, pd.ArrowDtype):
        return values.array.__arrow_array__().to_pandas()
    if isinstance(values.dtype, pd.SparseDtype):
        return values.sparse.to_dense()
    if values.dtype.kind == "f" and values.dtype != np.float64:
        return pd.Series(values.to_numpy(np.float64, na_value=np.nan))
    return values


def find_missing(values: pd.Series, name: str) -> NDArray[np.bool_]:
    """Where the column has no value. Blank text is none."""
    missing = pd.isna(values.array)
    if not is_labels(values):
        return missing
    try:
        blanks = [label for label in values.unique().tolist() if isinstance(label, str) and not label.strip()]
    except TypeError as error:
        raise InputError(f"{name!r} holds lists or other containers. Give each row a single value.") from error
    return missing | values.isin(blanks).to_numpy() if blanks else missing


def standardise(values: pd.Series, name: str) -> pd.Series:
    """The column in the type that its values call for, however they were held. None of them may be missing."""
    if is_category(values) or values.dtype in (np.float64, np.int64, np.bool_) or values.dtype.kind in "Mm":
        return values
    match pd.api.types.infer_dtype(values):
        case _ if values.empty:
            return values
        case "integer":
            fits = values.min() >= -(2**63) and values.max() < 2**63
            return values.astype(np.int64 if fits else np.uint64 if values.dtype.kind == "u" else str)
        case "floating" | "mixed-integer-float" | "decimal":
            return values.astype(np.float64)
        case "boolean":
            return values.astype(np.bool_)
        case "date" | "datetime" | "datetime64":
            zones = {getattr(date, "tzinfo", None) for date in values.unique()}
            return pd.to_datetime(values, utc=len(zones) > 1)
        case "timedelta" | "timedelta64":
            return pd.to_timedelta(values)
        case "period":  # one that no row has still counts as a lag
            return values.astype(pd.CategoricalDtype(pd.period_range(values.min(), values.max()), ordered=True))
        case "interval" | "time":
            return values.astype(pd.CategoricalDtype(ordered=True))
        case "complex":
            raise InputError(f"{name!r} holds complex numbers. Use their real part or their modulus.")
        case "string":
            return values
        case "bytes":
            return values.map(lambda label: label.decode(errors="backslashreplace"))
    return values.map(str)


@dataclass(frozen=True)
class Origin:
    """The date from which days are counted."""

    date: pd.Timestamp
    by_clock: bool = True  # an hour that the clocks skip or repeat does not count

    @classmethod
    def earliest(cls, columns: Sequence[pd.Series]) -> "Origin":
        origin = cls(min(dates.min() for dates in columns))
        # Dates at one hour of the local day are whole days apart, even where the clocks changed between them.
        return cls(origin.date, all((origin.days(dates) % 1 == 0).all() for dates in columns))

    def days(self, dates: pd.Series) -> pd.Series:
        if self.by_clock:
            return (dates.dt.tz_localize(None) - self.date.tz_localize(None)) / DAY
        return (dates - self.date) / DAY


def to_floats(values: pd.Series) -> pd.Series:
    """Numbers and booleans as float64, and durations as days."""
    return values / DAY if values.dtype.kind == "m" else values.astype(np.float64)


def zone_name(zone: Any) -> str | None:
    """A name from which pandas can make the time zone again."""
    if zone is None:
        return None
    if named := re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?(.*)'\)|([\w/+:-]+)", str(zone)):
        return named[1] or named[2]
    return pd.Timestamp(0, tz=zone).isoformat()[-len("+00:00") :]


def show_date(date: Any) -> str:
    return str(date.date() if date == date.normalize() and date.tz is None else date)


def not_numbers(values: pd.Series, what: str) -> InputError:
    """The refusal of labels where numbers are needed."""
    labels = pd.Series(np.asarray(values.unique(), dtype=object))
    strays = labels[pd.to_numeric(labels.map(str), errors="coerce").isna()]
    held = "a category" if is_category(values) else "text"
    if cure := "Use pandas.to_numeric" if strays.empty else cure_for_text(labels.map(str).tolist()):
        return InputError(f"{what} must be numbers, but is held as {held}: {few(labels)}. {cure}.")
    return InputError(
        f"{what} must be numbers, but is held as {held}, with {few(strays)}. Replace those by numbers or NaN, "
        "and convert the column with pandas.to_numeric, or pandas.to_datetime for dates."
    )
