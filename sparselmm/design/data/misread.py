"""Refuses what a file's reader made of numbers, dates and missing values, where it would pass for labels."""

import re
from collections.abc import Sequence

import numpy as np

from sparselmm.design.parts import Factor
from sparselmm.errors import InputError
from sparselmm.wording import few

_MAX_NUMERALS = 10  # text with more distinct numbers than this is a measurement, not a set of labels
_NUMERAL = re.compile(
    r"[-+−(]?[$€£¥]?\s?-?(?:\d+(?:[,'\s]\d{3})*(?:[.,]\d*)?|[.,]\d+|\d+(?:\.\d{3})+,\d+)(?:[eE][-+]?\d+)?\s?[%$€£)]?"
    r"|[-−]?\d+[.,]\d+ ?[a-zA-Zµ°/]+"  # with a unit; "12 months" may well be a label
)
_WITH_COMMA = re.compile(r"[-+−]?[\d.]*,\d+")
_STAND_IN = re.compile(r"\W+|[<>≤≥]=?\s*[-\d.,]+|\.[a-z]|#[a-z/0]+[!?]|#?n/?a|<na>|nan|null|missing", re.IGNORECASE)
_DATE = re.compile(
    r"(?:(?:19|20)\d\d([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:19|20)\d\d|\d\d?/\d\d?/\d\d"
    r"|\d\d?[- ]?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[- ]?\d\d(?:\d\d)?)(?:[ T:]\d\d?:\d\d.*)?",
    re.IGNORECASE,
)
_NO_LABEL = {".", "#N/A", "<NA>"}  # of SAS and Stata, of spreadsheets, and of pandas
_NO_NUMBER = {"NA", "N/A", "NaN", "nan", "NULL"}  # among words these may be initials, or North America
_READ_COMMAS = 'Read the file with decimal="," or thousands=","'
_READ_DATES = "Convert it with pandas.to_datetime(..., format=...)"


def cure_for_text(labels: Sequence[str]) -> str | None:
    """How to convert text that is evidently dates, or numbers with commas."""
    labels = [label.strip() for label in labels]
    if 2 * len(_matching(_DATE, labels)) > len(labels):
        return _READ_DATES
    commas = _matching(_WITH_COMMA, labels)
    return _READ_COMMAS if commas and 2 * len(_matching(_NUMERAL, labels)) >= len(labels) else None


def refuse_quantities(labels: Sequence[str], name: str) -> None:
    """Text that stands for numbers or dates is not taken for a factor's levels unless the user says so."""
    cure, shown = cure_for_text(labels), labels
    if cure is None:
        strays = [label for label in labels if not _NUMERAL.fullmatch(label.strip())]
        stand_ins = _matching(_STAND_IN, [label.strip() for label in strays])
        numerals = len(labels) - len(strays)
        if numerals < len(strays) or numerals <= (0 if stand_ins else _MAX_NUMERALS):
            return
        cure, shown = 'Remove any signs or units and use pandas.to_numeric(..., errors="coerce")', strays or labels
    raise InputError(
        f"{name!r} looks like {'dates' if cure == _READ_DATES else 'numbers'} held as text, such as {few(shown)}, and "
        f"would become a factor of {len(labels):,} levels. {cure}, or write factor({name}) if the levels are meant."
    )


def refuse_false_labels(factor: Factor) -> None:
    """Labels that would pool different subjects, or split one."""
    name, levels = factor.name, factor.levels
    if levels.dtype.kind == "f" and np.abs(levels.to_numpy()).max(initial=0) > 2**53:
        raise InputError(
            f"{name!r} holds floats too large to keep all their digits, such as {levels[-1]:.0f}, so different labels "
            f"may have become one. Read the column as text, or write factor({name}) if none has."
        )
    if levels.inferred_type != "string":
        return
    labels = {label.strip() for label in levels.tolist()}
    markers = labels & _NO_LABEL
    if labels & _NO_NUMBER and all(map(_NUMERAL.fullmatch, labels - _NO_NUMBER - markers)):
        markers = labels & (_NO_LABEL | _NO_NUMBER)
    if markers:
        raise InputError(
            f"{name!r} has the label {few(sorted(markers))}, which files use for a missing value. Read the file with "
            f'na_values={sorted(markers)}, or declare the column with .astype("category") if the label is meant.'
        )
    if twins := [(label, plain) for label in labels if (plain := _plain(label)) != label and plain in labels]:
        raise InputError(
            f"{name!r} spells one number in two ways: {few(sorted(twins))}. If they mean the same, convert it with "
            'pandas.to_numeric; if not, declare the column with .astype("category").'
        )


def refuse_rounding_twins(factor: Factor) -> None:
    """Levels such as 0.3 and 0.1 * 3, which would each get parameters of their own."""
    if factor.levels.dtype.kind != "f":
        return
    levels = np.sort(factor.levels.to_numpy())
    close = (np.diff(levels) <= 8 * np.abs(np.spacing(levels[1:]))) & (np.diff(levels) < 1)
    if close.any():
        twins = list(zip(levels[:-1][close].tolist(), levels[1:][close].tolist(), strict=True))
        raise InputError(f"{factor.name!r} has levels that differ only by rounding: {few(twins)}. Round the column.")


def _matching(pattern: re.Pattern[str], labels: Sequence[str]) -> list[str]:
    return list(filter(pattern.fullmatch, labels))


def _plain(label: str) -> str:
    """A whole number without the zeros that a spreadsheet drops or a float adds."""
    digits = label.removesuffix(".0")
    return (digits.lstrip("0") or "0") if digits.isdecimal() else label
