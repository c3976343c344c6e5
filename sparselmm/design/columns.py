"""Brings a column to one of six types: float64, int64, bool, dates or durations, text, a declared category.

It also refuses labels that are evidently something else, such as numbers held as text or a missing value's marker.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sparselmm.arrays import Ints
from sparselmm.errors import InputError
from sparselmm.messages import few

DAY = pd.Timedelta(days=1)
_EXACT_IN_FLOAT = 2**53  # floats tell whole numbers apart only below this
SAS_ZERO = 16.0**-65  # what pandas reads for each zero of a SAS transport file
_ROUNDING_ULPS = 8  # levels within so many units in the last place differ only by rounding

# Controls, the soft hyphen, joiners, marks of direction, fillers, variation selectors, the byte-order mark and tags.
_INVISIBLE = (
    r"\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f"
    r"\u202a-\u202e\u2060-\u206f\u2800\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff9-\ufffb\U000e0000-\U000e0fff"
)
_UNSEEN = re.compile(f"[{_INVISIBLE}]")
_BLANK = re.compile(rf"[\s{_INVISIBLE}]*")
_SPACE = re.compile(r"(?<!\d) | (?!\d)")  # between digits it has a meaning: "1 12" and "11 2" are two labels
_DASH = re.compile("[\u2010-\u2015\u2212]")  # what word processors make of a hyphen

_MAX_NUMERALS = 10  # text with more distinct numbers than this is a measurement, not a set of labels
_NUMERAL = re.compile(
    r"[-+−(]?[$€£¥]?\s?-?(?:\d+(?:[,'\s]\d{3})*(?:[.,]\d*)?|[.,]\d+|\d+(?:\.\d{3})+,\d+)(?:[eE][-+]?\d+)?\s?[%$€£)]?"
    r"|[-−]?\d+[.,]\d+ ?[a-zA-Zµ°/]+"  # with a unit; "12 months" may well be a label
)
_WITH_COMMA = re.compile(r"[-+−]?[\d.]*,\d+")
# What stands in a column of numbers where there is none, such as "<0.5" or "n/a".
_STAND_IN = re.compile(r"\W+|[<>≤≥]=?\s*[-\d.,]+|\.[a-z]|#[a-z/0]+[!?]|#?n/?a|<na>|nan|null|missing", re.IGNORECASE)
_DATE = re.compile(
    r"(?:(?:19|20)\d\d([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:19|20)\d\d|\d\d?/\d\d?/\d\d"
    r"|\d\d?[- ]?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[- ]?\d\d(?:\d\d)?)(?:[ T:]\d\d?:\d\d.*)?",
    re.IGNORECASE,
)
# What R, SAS, Stata, databases, spreadsheets and pandas write for a missing value. "Na" is sodium, and "Nan" a name.
_MISSING = re.compile(
    r"\.[a-zA-Z_]?|NA|na|NaN|nan|NAN|-NaN|-nan|NaT|\\N|-?1\.#(?:IND|QNAN)"
    r"|(?i:n/a\.?|n\.a\.?|<na>|null|<null>|\(null\)|#n/?a|#n/a n/a|#(?:null|value|ref|num|div/0)!|#name\?)"
)
# These may well be a treatment or a test's result, except among many numbered labels.
_MISSING_AMONG_NUMBERS = re.compile(r"none|missing|[-?*]+", re.IGNORECASE)
_READ_COMMAS = 'Read the file with decimal="," or thousands=","'
_READ_DATES = "Convert it with pandas.to_datetime(..., format=...)"


def is_category(values: pd.Series) -> bool:
    return isinstance(values.dtype, pd.CategoricalDtype)


def is_labels(values: pd.Series) -> bool:
    return values.dtype.kind not in "fiubMm"


def is_dates(values: pd.Series) -> bool:
    return bool(values.dtype.kind == "M")


def has_long_integers(values: pd.Series | pd.Index) -> bool:
    """Whether floats would lose digits of these whole numbers."""
    if is_category(values):
        return has_long_integers(values.array.categories)
    return values.dtype.kind in "iu" and bool(((values >= _EXACT_IN_FLOAT) | (values <= -_EXACT_IN_FLOAT)).any())


def to_numpy(values: pd.Series, with_gaps: bool = False) -> NDArray[Any]:
    """Whole numbers beside a NaN are floats, unless they are too long. `with_gaps` leaves room for NaNs to come."""
    if (with_gaps or values.hasnans) and has_long_integers(values):
        return values.astype(object).to_numpy(na_value=np.nan, copy=True)
    return np.array(values)


def unwrap(values: pd.Series) -> pd.Series:
    """Undo what a container or a file's reader made of the values.

    That is bytes for text, SAS's zeros, and the Arrow, sparse and masked-float types, where NaN need not be missing.
    """
    if isinstance(values.dtype, pd.ArrowDtype):
        values = _from_arrow(values)
    elif isinstance(values.dtype, pd.SparseDtype):
        values = values.sparse.to_dense()
    if values.dtype.kind == "f":
        if values.dtype != np.float64:
            values = pd.Series(values.to_numpy(np.float64, na_value=np.nan))
        return _with_true_zeros(values)
    if is_category(values):
        labels = values.array.categories
        misread = labels.inferred_type != "string" and SAS_ZERO in labels.tolist() and 0 not in labels.tolist()
        return values.cat.rename_categories({SAS_ZERO: 0.0}) if misread else values
    match pd.api.types.infer_dtype(values):
        case "floating" | "mixed-integer-float":
            return _with_true_zeros(values)
        case "bytes":
            return values.astype(object).map({label: decoded(label) for label in values.dropna().unique()})
    return values


def _from_arrow(values: pd.Series) -> pd.Series:
    if values.dtype.kind in "iu" and values.hasnans:  # Arrow's own conversion would make floats
        return pd.Series(pd.arrays.IntegerArray(values.fillna(0).to_numpy(), values.isna().to_numpy()))
    return values.array.__arrow_array__().to_pandas()


def _with_true_zeros(values: pd.Series) -> pd.Series:
    numbers = values.to_numpy(np.float64, na_value=np.nan) if values.dtype == np.object_ else values.to_numpy()
    zeros = numbers == SAS_ZERO
    return values.mask(zeros, 0.0) if zeros.any() else values


def find_missing(values: pd.Series, name: str) -> NDArray[np.bool_]:
    """Where the column has no value. Blank text is none."""
    missing = pd.isna(values.array)
    if not is_labels(values):
        return missing
    try:
        blanks = [label for label in values.unique().tolist() if is_blank(label)]
    except TypeError as error:
        raise InputError(f"{name!r} holds lists or other containers. Give each row a single value.") from error
    return missing | values.isin(blanks).to_numpy() if blanks else missing


def standardise(values: pd.Series, name: str) -> pd.Series:
    """The column in the type that its values call for, however they were held. None of them may be missing."""
    if is_category(values) or values.dtype in (np.float64, np.int64, np.bool_) or values.dtype.kind in "Mm":
        return values
    if values.empty:
        return values
    match pd.api.types.infer_dtype(values):
        case "integer":
            if values.min() >= -(2**63) and values.max() < 2**63:
                return values.astype(np.int64)
            return values.astype(np.uint64 if values.dtype.kind == "u" else str)
        case "floating" | "mixed-integer-float" | "decimal":
            numbers = values.astype(np.float64)
            return values.map(int) if _are_long_labels(values, numbers) else numbers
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
    return values.map(lambda label: str(decoded(label)))


def _are_long_labels(values: pd.Series, numbers: pd.Series) -> bool:
    """Whether these objects, such as a database's decimals, are whole numbers with more digits than their floats."""
    long = values[numbers.abs() >= _EXACT_IN_FLOAT]
    if long.empty or any(isinstance(value, float) for value in long) or np.isinf(numbers).any():
        return False
    return all(value == int(value) for value in values.unique())


@dataclass(frozen=True)
class Origin:
    """The date from which days are counted."""

    date: pd.Timestamp
    by_clock: bool = True  # an hour that the clocks skip or repeat does not count

    @classmethod
    def earliest(cls, columns: Sequence[pd.Series]) -> "Origin":
        origin = cls(min(dates.min() for dates in columns))
        # Dates at one hour of the local day are whole days apart, even where the clocks changed between them.
        whole_days_apart = all((origin.days(dates) % 1 == 0).all() for dates in columns)
        return cls(origin.date, by_clock=whole_days_apart)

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
    cure = "Use pandas.to_numeric" if strays.empty else cure_for_text(labels.map(str).tolist())
    if cure:
        return InputError(f"{what} must be numbers, but is held as {held}: {few(labels)}. {cure}.")
    return InputError(
        f"{what} must be numbers, but is held as {held}, with {few(strays)}. Replace those by numbers or NaN, "
        "and convert the column with pandas.to_numeric, or pandas.to_datetime for dates."
    )


@dataclass(frozen=True)
class Factor:
    """Rows sorted into labelled levels. Every level occurs, unless new rows were given a fit's levels."""

    name: str
    codes: Ints  # (rows,): each row's place among the levels
    levels: pd.Index


def decoded(label: Any) -> Any:
    """Bytes, as SAS and netCDF files give them, become text."""
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else label


def is_blank(label: Any) -> bool:
    text = decoded(label)
    return isinstance(text, str) and _BLANK.fullmatch(text) is not None


def visible(label: str) -> str:
    """Without invisible characters and outer spaces, and with plain characters for their wide or composed forms."""
    if not (label.isascii() and label.isprintable()):
        label = _DASH.sub("-", normalize("NFKC", _UNSEEN.sub("", label)))
    return label.strip()


def folded(label: str) -> str:
    """The same for all labels that differ only in case, spaces, invisible or wide characters, or a final full stop."""
    text = visible(label).casefold()
    if " " in text or not text.isprintable():
        text = _SPACE.sub("", " ".join(text.split()))
    return text.removesuffix(".").removesuffix("\N{IDEOGRAPHIC FULL STOP}")


def unpadded(label: str) -> str:
    """A whole number without the zeros that a spreadsheet drops or a float adds."""
    digits = label.removesuffix(".0")
    return (digits.lstrip("0") or "0") if digits.isdecimal() else label


def cure_for_text(labels: Sequence[str]) -> str | None:
    """How to convert text that is evidently dates, or numbers with commas."""
    labels = [label.strip() for label in labels]
    if 2 * len(_matching(_DATE, labels)) > len(labels):
        return _READ_DATES
    commas = _matching(_WITH_COMMA, labels)
    return _READ_COMMAS if commas and 2 * len(_matching(_NUMERAL, labels)) >= len(labels) else None


def refuse_quantities(labels: Sequence[str], name: str) -> None:
    """Text that stands for numbers or dates is not taken for a factor's levels unless the user says so."""
    cure = cure_for_text(labels)
    examples = labels
    if cure is None:
        strays = [label for label in labels if not _NUMERAL.fullmatch(label.strip())]
        stand_ins = _matching(_STAND_IN, [label.strip() for label in strays])
        numerals = len(labels) - len(strays)
        allowed_numerals = 0 if stand_ins else _MAX_NUMERALS
        if numerals < len(strays) or numerals <= allowed_numerals:
            return
        cure = 'Remove any signs or units and use pandas.to_numeric(..., errors="coerce")'
        examples = strays or labels
    kind = "dates" if cure == _READ_DATES else "numbers"
    raise InputError(
        f"{name!r} looks like {kind} held as text, such as {few(examples)}, and "
        f"would become a factor of {len(labels):,} levels. {cure}, or write factor({name}) if the levels are meant."
    )


def refuse_labelled_measurement(categories: pd.Index, name: str) -> None:
    """Stata's and SPSS's readers make a category of any column in which some value has a label."""
    labels = categories.tolist()
    numbers = [label for label in labels if isinstance(label, Real)]
    texts = [label for label in labels if isinstance(label, str)]
    words = [text for text in texts if not _NUMERAL.fullmatch(text.strip())]
    numerals = len(texts) - len(words)  # Parquet and Polars hold such a category's numbers as text
    if words and (len(numbers) > len(words) or numerals > max(len(words), _MAX_NUMERALS)):
        raise InputError(
            f"{name!r} is a category of numbers with the words {few(words)}, as a Stata or SPSS reader makes of a "
            "measurement with a value label. Read the file with convert_categoricals=False, or replace the words by "
            f"numbers or NaN and use pandas.to_numeric; or write factor({name}) if the levels are meant."
        )


def refuse_long_floats(factor: Factor) -> None:
    name, levels = factor.name, factor.levels
    if levels.dtype.kind == "f" and np.abs(levels.to_numpy()).max(initial=0) >= _EXACT_IN_FLOAT:
        raise InputError(
            f"{name!r} holds floats too large to keep all their digits, such as {levels[-1]:.0f}, so different labels "
            f"may have become one. Read the column as text, or write factor({name}) if none has."
        )


def refuse_false_labels(factor: Factor, meant: Collection[str] = ()) -> None:
    """Refuse text that would pool different subjects, or split one. A label that the formula spells out is `meant`."""
    if factor.levels.inferred_type != "string":
        return
    name, written = factor.name, factor.levels.tolist()
    labels = set(map(visible, written))
    refuse_missing_markers(labels.difference(meant), name, written)
    padded = [label for label in labels if unpadded(label) != label]
    pairs = [(label, unpadded(label)) for label in padded if unpadded(label) in labels]
    if pairs:
        raise InputError(
            f"{name!r} spells one number in two ways: {few(sorted(pairs))}. If they mean the same, convert it with "
            'pandas.to_numeric; if not, declare the column with .astype("category").'
        )


def refuse_missing_markers(labels: Collection[str], name: str, written: Collection[str] = ()) -> None:
    """No row is left out on a guess, since "NA" can be North America. `written` has the labels with their spaces."""
    words = [label for label in labels if not label[-1:].isdecimal()]  # no marker ends in a digit, and most subjects do
    markers = _matching(_MISSING, words)
    if doubtful := _matching(_MISSING_AMONG_NUMBERS, words):
        others = set(labels).difference(markers, doubtful)
        if len(others) > _MAX_NUMERALS and all(re.search(r"\d", label) for label in others):  # such as "S01", "S02"
            markers += doubtful
    if markers:
        # A file's reader matches them to the letter.
        markers = sorted([label for label in written if visible(label) in markers] or markers)
        raise InputError(
            f"{name!r} has the label {few(markers)}, which files use for a missing value. Read the file with "
            f"na_values={markers} (in Polars, null_values=), to leave those rows out. If the label is meant, declare "
            'the column with .astype("category") (in Polars, .cast(polars.Categorical)).'
        )


def refuse_nearly_equal_levels(factor: Factor) -> None:
    """Refuse levels such as 0.3 and 0.1 * 3, which would each get parameters of their own."""
    if factor.levels.dtype.kind != "f":
        return
    levels = np.sort(factor.levels.to_numpy())
    gaps = np.diff(levels)
    close = (gaps <= _ROUNDING_ULPS * np.abs(np.spacing(levels[1:]))) & (gaps < 1)
    if close.any():
        pairs = list(zip(levels[:-1][close].tolist(), levels[1:][close].tolist(), strict=True))
        raise InputError(f"{factor.name!r} has levels that differ only by rounding: {few(pairs)}. Round the column.")


def _matching(pattern: re.Pattern[str], labels: Collection[str]) -> list[str]:
    return list(filter(pattern.fullmatch, labels))
