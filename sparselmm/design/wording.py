"""Pieces of the messages that refuse bad input."""

import difflib
from collections.abc import Collection, Iterable
from itertools import islice
from typing import Any

from sparselmm.errors import InputError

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


def no_such_column(name: str, available: Collection[str]) -> InputError:
    folded = {column.casefold(): column for column in available}
    nearest = [folded[match] for match in difflib.get_close_matches(name.casefold(), folded, n=1)]
    # In Python code `log(body.mass)` asks for `body`.
    nearest = [column for column in available if column.startswith(f"{name}.")] or nearest
    if not nearest:
        return InputError(f"The data have no column {name!r}. Their named columns are: {few(available, 12) or 'none'}.")
    advice = "" if nearest[0].isidentifier() else f" Write it in backticks: `{nearest[0]}`."
    return InputError(f"The data have no column {name!r}. Did you mean {nearest[0]!r}?{advice}")
