"""Pieces of the messages that refuse bad input."""

import re
from collections.abc import Collection, Iterable
from itertools import islice
from typing import Any

import numpy as np

from sparselmm.errors import InputError, closest, did_you_mean

FEW = 4


def show(label: Any) -> str:
    """Text in quotes, so that stray spaces can be seen; anything else as it prints."""
    if isinstance(label, tuple):
        return f"({', '.join(map(show, label))})"
    return repr(str(label)) if isinstance(label, str) else str(label)


def listing(words: Iterable[str], total: int, limit: int = FEW) -> str:
    """The first few of `total` words, and how many are not shown."""
    return ", ".join(islice(words, limit)) + (f" and {total - limit:,} more" if total > limit else "")


def few(labels: Collection[Any], limit: int = FEW) -> str:
    return listing(map(show, labels), len(labels), limit)


def nearest(name: Any, known: Collection[str]) -> str:
    """Advice for a name that is not among the known ones."""
    related = [label for label in known if label in str(name) or str(name) in label]
    guess = did_you_mean(name, known) or (did_you_mean(related[0], known) if related else "")
    return guess.strip() or f"There are: {few(known, 12) or 'none'}."


def no_such_column(name: Any, available: Collection[str]) -> InputError:
    # In Python code `log(body.mass)` asks for `body`.
    match = next((column for column in available if column.startswith(f"{name}.")), closest(name, available))
    if any(str(name) in re.split(r'[;,|\t"]', column) for column in available):
        advice = f"It is part of a longer name, in {few(available)}: read the file again with its own separator."
    elif match is None:
        advice = f"Their named columns are: {few(available, 12) or 'none'}."
    elif match != match.strip():
        advice = f"Did you mean {match!r}? Strip the spaces from the columns' names."
    else:
        advice = f"Did you mean {match!r}?" + ("" if match.isidentifier() else f" Write it in backticks: `{match}`.")
    return InputError(f"The data have no column {name!r}. {advice}")


def require_unused(names: Iterable[Any], own: Collection[Any]) -> None:
    """Refuse a name of the user's that a result needs for one of its `own` variables or dimensions."""
    if taken := [name for name in names if name in own]:
        raise InputError(f"The result has its own {few(taken)}, so nothing else can go by that name. Rename yours.")


def require_choice(name: str, value: Any, choices: Collection[str | None]) -> None:
    """Refuse anything but one of these words. An array is refused before it is compared."""
    if not isinstance(value, str | None) or value not in choices:
        *others, last = map(repr, choices)
        allowed = f"one of {', '.join(others)}, {last}" if len(others) > 1 else " or ".join([*others, last])
        raise InputError(f"{name} must be {allowed}, not {value!r}.")


def require_switch(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {value!r}.")
