"""Advice for a name that is not among the known ones."""

import difflib
from collections.abc import Collection
from typing import Any

from sparselmm.design.wording import few


def nearest(name: Any, known: Collection[str]) -> str:
    folded = {label.casefold(): label for label in known}
    close = [folded[match] for match in difflib.get_close_matches(str(name).casefold(), folded, n=1)]
    close = close or [label for label in known if label in str(name) or str(name) in label]
    return f"Did you mean {close[0]!r}?" if close else f"There are: {few(known, 12) or 'none'}."
