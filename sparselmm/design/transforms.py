"""The functions that a formula may call: formulaic's, and those that an R user expects."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.transforms import TRANSFORMS as FORMULAIC_TRANSFORMS
from formulaic.transforms import C, basis_spline, stateful_transform
from formulaic.transforms import poly as formulaic_poly

from sparselmm.design.operators import as_number
from sparselmm.linalg.resources import require_memory
from sparselmm.messages import few

_NARROW = 100  # columns that cost nothing to build, on however few rows
_BYTES_PER_ENTRY = 32  # allowed for each entry of a basis while it is built


def coded(values: Any, contrasts: Any = None, *, levels: Iterable[Any] | None = None, **options: Any) -> Any:
    """`C`: read the values as labels. `levels` declares their order."""
    values = pd.Series(values)
    if levels is not None:
        levels = list(levels)
        if len(unlisted := values[~values.isin(levels)].unique()):
            raise ValueError(f"its levels lack {few(unlisted)}")
        values = pd.Series(pd.Categorical(values.to_numpy(), levels, ordered=True))
    return C(values, contrasts, **options)


def factor(values: Any, *arguments: Any, **options: Any) -> Any:
    """As `C`, but a plain list after the values is their levels, as in R, and not one contrast."""
    if len(arguments) == 1 and np.ndim(arguments[0]) == 1:
        return coded(values, levels=arguments[0], **options)
    return coded(values, *arguments, **options)


def concatenate(*values: Any) -> Any:
    """R's `c`."""
    return np.hstack(values)


def log(x: Any, base: Any = None) -> Any:
    x = as_number(x)
    if base is None:
        return np.log(x)
    exact = {2: np.log2, 10: np.log10}  # the quotient would make log(1000, 10) a little less than 3
    return exact[base](x) if isinstance(base, int) and base in exact else np.log(x) / np.log(base)


def exp10(x: Any) -> Any:
    """Formulaic's is x to the tenth power."""
    return np.power(10.0, x)


@stateful_transform
def poly(x: Any, degree: int = 1, raw: bool = False, _state: Any = None) -> Any:
    """Column k has degree k. Formulaic counts raw powers from 0."""
    if not raw:
        return formulaic_poly(x, degree, _state=_state)
    degrees = range(1, degree + 1)
    return FactorValues(np.power.outer(np.asarray(x, dtype=float), degrees), column_names=tuple(map(str, degrees)))


@stateful_transform
def bs(
    x: Any,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str | None = None,
    _state: Any = None,
) -> Any:
    """Formulaic's B-splines. As in R, knots come in any order, and the outer pieces go on beyond the fitted range."""
    if extrapolation is None:
        extrapolation = "extend" if lower_bound is None and upper_bound is None else "raise"
    knots = None if knots is None else np.sort(np.ravel(knots)).tolist()
    basis = basis_spline(
        x, df, knots, degree, include_intercept, lower_bound, upper_bound, extrapolation, _state=_state
    )
    if _state["knots"] != sorted(_state["knots"]):
        raise ValueError("its knots must lie inside the range of the values")
    return basis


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
    all_knots = [low] * 4 + between + [high] * 4
    splines = BSpline(all_knots, np.eye(len(between) + 4)[:, 1:], 3)  # the cubic B-splines, without the first
    # The combinations of B-splines that have no curvature at either end, and go on from there as straight lines.
    constrained = np.linalg.qr(splines([low, high], nu=2).T, mode="complete").Q[:, 2:]
    inside = np.clip(values, low, high)
    basis = (splines(inside) + (values - inside)[:, None] * splines(inside, nu=1)) @ constrained
    return FactorValues(dict(enumerate(basis.T, start=1)), kind="numerical", spans_intercept=False)


@stateful_transform
def linear_part(values: Any, _state: Any = None) -> Any:
    """A smooth's variable, standardised. Unlike `scale`, it is not a name that a caller would have taken."""
    values = np.asarray(values, dtype=float)
    if not _state:
        _state.update(mean=float(values.mean()), deviation=float(values.std()) or 1.0)
    return (values - _state["mean"]) / _state["deviation"]


def offset(values: Any) -> Any:
    """Reached only where the formula's parser has not taken the offset out."""
    raise ValueError("an offset must be a term of its own among the fixed terms")


TRANSFORMS = {
    **FORMULAIC_TRANSFORMS,
    **{function.__name__: function for function in (factor, log, exp10, poly, bs, ns, linear_part, offset)},
    "C": coded,
    "sqrt": np.sqrt,
    "TRUE": True,
    "FALSE": False,
    "pi": np.pi,
}
FUNCTIONS = {**TRANSFORMS, "c": concatenate}  # `c` is known only where it is called: elsewhere it must be a column
_BASES = [TRANSFORMS[name] for name in ("bs", "ns", "cr", "cs", "cc", "poly")]


def require_modest_basis(text: str, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    """Refuse a spline or a polynomial that is too wide, before it is built. `keywords` holds its state."""
    if function not in _BASES or not arguments:
        return
    sizes = [*arguments[1:2], keywords.get("df"), keywords.get("degree")]
    rows = np.size(arguments[0])
    width = max((float(size) for size in sizes if isinstance(size, Real)), default=0)
    if width > max(rows, _NARROW) and not keywords["_state"]:  # once it is fitted, new rows may be few
        raise ValueError(f"it asks for {width:,.0f} columns from {rows:,} rows; use fewer")
    require_memory(_BYTES_PER_ENTRY * width * (rows + width), text, "Ask for fewer columns.")
