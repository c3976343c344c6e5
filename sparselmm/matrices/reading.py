"""A user's own matrices and vectors, dense, sparse or labelled, become copies in one order."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from sparselmm.arrays import Floats, Ints
from sparselmm.design.sources import OBS, UsedRows, plain_labels
from sparselmm.errors import InputError
from sparselmm.linalg.resources import require_memory
from sparselmm.messages import few, show


@dataclass(frozen=True)
class Side:
    """The rows or the columns of a matrix."""

    description: str  # as in "rows of X"
    size: int
    labels: pd.Index | None = None
    dim: Hashable | None = None

    @property
    def index(self) -> pd.Index:
        """The labels, or else the positions."""
        return pd.RangeIndex(self.size) if self.labels is None else self.labels

    def order(self, like: "Side") -> Ints | slice:
        """What puts this side in the order of another: by label where both have labels, otherwise as it stands."""
        own, wanted = self.labels, like.labels
        if self.size != like.size:
            raise InputError(
                f"There are {self.size:,} {self.description} for {like.size:,} {like.description}. "
                "Give exactly one for each."
            )
        if own is None or wanted is None:
            return slice(None)
        if own.nlevels > 1 and None not in own.names and set(own.names) == set(wanted.names):
            own = own.reorder_levels(wanted.names)
        if own.equals(wanted):
            return slice(None)
        for side, labels in ((self, own), (like, wanted)):
            if not labels.is_unique:
                raise InputError(
                    f"The {side.description} repeat the labels {few(labels[labels.duplicated()].unique())}, so they "
                    "cannot be aligned. Make the labels unique, or pass plain arrays in one order."
                )
        order = own.get_indexer(wanted) if own.nlevels == wanted.nlevels else np.full(self.size, -1)
        if np.any(order < 0):
            raise InputError(
                f"The labels of the {self.description} differ from those of the {like.description}: they lack "
                f"{few(wanted[order < 0])}, and have {few(own.delete(order[order >= 0]))}. "
                "Use the same labels, or pass plain arrays in one order."
            )
        return order


def leading(*sides: Side) -> Side:
    """Of the sides that must match, the first with labels. It sets the order of all."""
    return next((side for side in sides if side.labels is not None and side.size == sides[0].size), sides[0])


@dataclass(frozen=True)
class Matrix:
    values: Floats | sparse.csr_array
    rows: Side
    columns: Side

    def as_sparse(self, rows: Side, columns: Side) -> sparse.csr_array:
        return sparse.csr_array(self.values)[self.rows.order(rows)][:, self.columns.order(columns)]

    def as_dense(self, rows: Side) -> Floats:
        values = self.values
        if not isinstance(values, np.ndarray):
            what = f"A dense copy of the {self.columns.size:,} {self.columns.description}"
            require_memory(48.0 * self.rows.size * self.columns.size, what, "Use fewer columns or fewer rows.")
            values = values.toarray()
        return values[self.rows.order(rows)]


def read_matrix(name: str, given: Any, rows: Hashable | None = None) -> Matrix:
    """A matrix, of which a vector is the one column. A DataArray's dimension `rows` is put first."""
    if isinstance(given, xr.DataArray) and rows in given.dims:
        given = given.transpose(rows, ...)
    values = _numbers(name, given)
    if values.ndim not in (1, 2):
        raise InputError(f"{name} has {values.ndim} dimensions. Give it rows and columns, or rows alone for a vector.")
    values = values.reshape(-1, 1) if values.ndim == 1 else values
    axes = [*_axes(given), (None, None), (None, None)]  # an axis that is not listed has no labels and no name
    return Matrix(
        values,
        Side(f"rows of {name}", values.shape[0], *axes[0]),
        Side(f"columns of {name}", values.shape[1], *axes[1]),
    )


def require_finite(name: str, values: Floats | sparse.csr_array, rows: Side) -> None:
    if isinstance(values, np.ndarray):
        bad = np.nonzero(~np.isfinite(values))[0]
    else:
        bad = values.tocoo().row[~np.isfinite(values.data)]
    if len(bad):
        raise InputError(
            f"{name} has missing or infinite values, in the rows {few(rows.index[np.unique(bad)])}. "
            "Fill them in, or leave those rows out of every matrix."
        )


def read_vector(name: str, given: Any, like: Side, layout: UsedRows | None = None) -> Floats:
    """One finite value for each of `like`. With a fit's `layout` they may also lie as in its data."""
    if layout is not None and layout.is_grid and isinstance(given, xr.DataArray) and given.ndim > 1:
        given = _cells(name, given, layout)
    matrix = read_matrix(name, given, like.dim)
    if matrix.columns.size != 1:
        raise InputError(f"{name} has {matrix.columns.size:,} columns. Give one vector at a time.")
    if layout is not None and matrix.rows.size == layout.n_input:
        labels = input_labels(layout)
        if not layout.is_grid and matrix.rows.index.nlevels == 1:
            labels = plain_labels(labels)  # as a fit's own results have them
        values = matrix.as_dense(Side("rows of the data", layout.n_input, labels))[layout.used, 0]
    else:
        values = matrix.as_dense(like)[:, 0]
    require_finite(name, values, like)
    return values


def input_labels(layout: UsedRows) -> pd.Index:
    """Of all the rows that a fit was given."""
    if layout.is_grid:
        return pd.MultiIndex.from_product(
            [*map(plain_labels, layout.dimensions.values())], names=list(layout.dimensions)
        )
    return layout.dimensions[OBS]


def _cells(name: str, grid: xr.DataArray, layout: UsedRows) -> Floats:
    """A grid's values at the fitted cells."""
    if set(grid.dims) != set(layout.dimensions):
        raise InputError(f"{name} lies on {show(grid.dims)}. Give it on {show(tuple(layout.dimensions))}, as the data.")
    for dim, labels in layout.dimensions.items():
        own = Side(f"values of {dim} in {name}", grid.sizes[dim], grid.indexes.get(dim))
        grid = grid.isel({dim: own.order(Side(f"values of {dim} in the data", len(labels), labels))})
    return grid.transpose(*layout.dimensions).values.ravel()[layout.used]


def _axes(given: Any) -> list[tuple[pd.Index | None, Hashable | None]]:
    """The labels and the name of each axis that has them."""
    if isinstance(given, xr.DataArray):
        # xarray calls the axes that nobody named dim_0 and dim_1.
        return [(given.indexes.get(dim), None if re.fullmatch(r"dim_\d", str(dim)) else dim) for dim in given.dims]
    if isinstance(given, pd.DataFrame | pd.Series):
        return [(labels.copy(deep=True), None) for labels in given.axes]
    return []


def _numbers(name: str, given: Any) -> Floats | sparse.csr_array:
    """A copy in double precision."""
    if isinstance(given, pd.DataFrame) and given.size and all(map(_is_sparse, given.dtypes)):
        given = given.sparse.to_coo()
    if sparse.issparse(given) and given.dtype.kind != "c":
        copy = given.copy().astype(float)  # astype alone may sort the caller's entries
        return sparse.csr_array(copy) if copy.ndim == 2 else copy.toarray()
    try:
        values = np.asarray(given)
        if values.dtype.kind == "O" and not any(isinstance(value, str) for value in values.flat):
            values = np.where(pd.isna(values), np.nan, values).astype(float)
        if values.dtype.kind in "biuf":
            if np.ma.is_masked(given):
                values = np.where(given.mask, np.nan, values)
            return values.astype(float)
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"{name} is not an array of real numbers. Pass a NumPy, SciPy sparse, pandas or xarray array, "
        "with any text or dates encoded as numbers."
    )


def _is_sparse(dtype: Any) -> bool:
    return isinstance(dtype, pd.SparseDtype) and dtype.fill_value == 0
