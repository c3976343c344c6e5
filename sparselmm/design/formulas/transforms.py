"""The functions that a formula may call: formulaic's, and those that an R user expects."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.transforms import TRANSFORMS as FORMULAIC_TRANSFORMS
from formulaic.transforms import C, stateful_transform

from sparselmm.linalg import require_memory
from sparselmm.wording import few


def factor(values: Any, contrasts: Any = None, *, levels: Sequence[Any] | None = None, **options: Any) -> Any:
    """Read the values as labels. `levels` declares their order."""
    values = pd.Series(values)
    if levels is not None:
        if len(unlisted := values[~values.isin(levels)].unique()):
            raise ValueError(f"its levels lack {few(unlisted)}")
        values = pd.Series(pd.Categorical(values.to_numpy(), list(levels), ordered=True))
    return C(values, contrasts, **options)


@stateful_transform
def ns(values: Any, df: int | None = None, knots: Sequence[float] | None = None, _state: Any = None) -> Any:
    """A natural cubic spline without its intercept: `df` columns, with inner knots at equally spaced quantiles."""
    from scipy.interpolate import BSpline  # slow to import, and most models have no spline

    values = np.asarray(values, dtype=float)
    if "knots" not in _state:
        if (df is None) == (knots is None) or (df is not None and df < 1):
            raise ValueError("give either df, of at least 1, or knots")
        inner = np.quantile(values, np.arange(1, df) / df) if df else np.sort(np.ravel(np.asarray(knots)))
        _state["knots"] = [float(knot) for knot in (values.min(), *inner, values.max())]
    low, *between, high = _state["knots"]
    if not (low < high and all(low < knot < high for knot in between)):
        raise ValueError("its knots must lie strictly inside the range of the values; use fewer, or other knots")
    splines = BSpline([low] * 4 + between + [high] * 4, np.eye(len(between) + 4)[:, 1:], 3)
    # The combinations of B-splines that have no curvature at either end, and go on from there as straight lines.
    natural = np.linalg.qr(splines([low, high], nu=2).T, mode="complete").Q[:, 2:]
    inside = np.clip(values, low, high)
    basis = (splines(inside) + (values - inside)[:, None] * splines(inside, nu=1)) @ natural
    return FactorValues(dict(enumerate(basis.T, start=1)), kind="numerical", spans_intercept=False)


def offset(values: Any) -> Any:
    """Reached only where the formula's parser has not taken the offset out."""
    raise ValueError("an offset must be a term of its own among the fixed terms")


TRANSFORMS = {**FORMULAIC_TRANSFORMS, "C": factor, "factor": factor, "ns": ns, "offset": offset, "sqrt": np.sqrt}
_NARROW = 100  # columns that cost nothing to build, on however few rows
_BASES = [TRANSFORMS[name] for name in ("bs", "ns", "cr", "cs", "cc", "poly")]


def require_modest_basis(text: str, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    """Refuse a spline or a polynomial that is too wide, before it is built. `keywords` holds its state."""
    if function not in _BASES or not arguments:
        return
    sizes = [*arguments[1:2], keywords.get("df"), keywords.get("degree")]
    rows, width = np.size(arguments[0]), max((float(size) for size in sizes if isinstance(size, Real)), default=0)
    if width > max(rows, _NARROW) and not keywords["_state"]:  # once it is fitted, new rows may be few
        raise ValueError(f"it asks for {width:,.0f} columns from {rows:,} rows; use fewer")
    require_memory(32 * width * (rows + width), text, "Ask for fewer columns.")
