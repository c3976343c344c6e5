"""A user's matrix over labels. It is aligned by label, never by position."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from sparselmm.arrays import Floats, Ints
from sparselmm.errors import InputError
from sparselmm.messages import few

_ASYMMETRY = 1e-8  # of the larger of two diagonal entries, or of the entries themselves, that rounding may leave
_FORMS = "a DataFrame or a DataArray with the labels on both sides, or a pair (matrix, labels), dense or sparse"


def spellings(labels: Any) -> pd.Index:
    """Each label as text, in which 7, 7.0 and "7" are the same: a file's header is text whatever its rows hold."""
    index = pd.Index(labels)
    if index.dtype.kind == "f" and np.all((index % 1 == 0) & (np.abs(index) < 2**53)):
        index = index.astype(np.int64)
    if index.dtype.kind in "iu":
        return pd.Index(list(map(str, index.tolist())), dtype=object)
    texts = [str(int(one)) if isinstance(one, float) and one.is_integer() else str(one) for one in index.tolist()]
    return pd.Index(texts, dtype=object)


class Labels:
    """Distinct labels in order."""

    def __init__(self, labels: Any, owner: str) -> None:
        self.values: NDArray[Any] = np.array(pd.Index(labels).tolist(), object)
        self._owner = owner
        self._spellings = spellings(labels)
        if pd.isna(self.values).any():
            raise InputError(f"A label of {owner} is missing. Give it one, or leave that row out.")
        if self._spellings.has_duplicates:
            repeated = self._spellings[self._spellings.duplicated()].unique()
            raise InputError(f"The labels {few(repeated)} are repeated in {owner}. Give each once.")

    def places(self, labels: Any) -> Ints:
        """Where each of an array of labels stands."""
        wanted = np.asarray(labels, object)
        places = self._spellings.get_indexer(spellings(wanted.ravel().tolist()))
        if (places < 0).any():
            lacking = pd.unique(wanted.ravel()[places < 0])
            raise InputError(
                f"The data have the labels {few(lacking)}, which {self._owner} lacks. Its own are "
                f"{few(self.values)}. Add them to it, spell them alike, or leave those rows out."
            )
        return places.reshape(wanted.shape)


class LabelledMatrix:
    """A symmetric matrix over labels, for a `Setting` to prepare: `kinship = Setting(prepare=LabelledMatrix)`.

    It takes a labelled DataFrame or DataArray, or a pair of a matrix and its labels, and keeps a copy.
    """

    def __init__(self, matrix: Any) -> None:
        entries, rows, columns = _parts(matrix)
        self._labels = Labels(rows, "the matrix")
        size = len(self._labels.values)
        if entries.shape != (size, size):
            raise InputError(
                f"The matrix has the shape {entries.shape} and {size:,} labels. It must be square on them."
            )
        if columns is not None:
            own = Labels(columns, "the matrix's columns")
            if len(strangers := spellings(rows).symmetric_difference(spellings(columns), sort=False)):
                raise InputError(
                    f"The labels {few(strangers)} are on only one side of the matrix. Its rows and its columns need "
                    "the same ones. A file that has them in its first column is read with index_col=0."
                )
            entries = entries[:, own.places(self.labels)]
        self.values: Any = self._symmetric(entries)
        """The entries in the order of `labels`: a NumPy array, or a SciPy CSR array if it was given as sparse."""

    @property
    def labels(self) -> Sequence[Any]:
        """Those of its rows and of its columns."""
        return self._labels.values  # type: ignore[return-value]

    def places(self, labels: Any) -> Ints:
        """Where each of an array of labels stands among `labels`. One that is not there is refused."""
        return self._labels.places(labels)

    def at(self, label: NDArray[Any]) -> Floats:
        """The entries among each block's labels: (blocks, k, k) for `points.label`. One that it lacks is refused."""
        places = self._labels.places(label)
        rows, columns = np.broadcast_arrays(places[:, :, None], places[:, None, :])
        if not sparse.issparse(self.values):
            return self.values[rows, columns]
        return np.asarray(self.values[rows.ravel(), columns.ravel()]).reshape(rows.shape)

    def blocks(self, labels: Sequence[Any]) -> Ints:
        """A number for each label, which two share if a chain of entries that are not zero joins them."""
        return self._components[self._labels.places(labels)]

    @cached_property
    def _components(self) -> Ints:
        if not sparse.issparse(self.values) and self.values[0].all():
            return np.zeros(len(self.values), np.intp)
        return connected_components(sparse.csr_array(self.values != 0), directed=False)[1]

    def _symmetric(self, entries: Any) -> Any:
        if not np.isfinite(entries.data if sparse.issparse(entries) else entries).all():
            raise InputError("The matrix has entries that are missing or infinite. If those mean zero, use .fillna(0).")
        differences = sparse.coo_array(entries - entries.T)
        rows, columns = differences.row, differences.col
        diagonal = np.abs(entries.diagonal())
        sizes = np.sqrt(diagonal[rows] * diagonal[columns]) if diagonal.any() else abs(entries).max()
        faulty = np.flatnonzero(np.abs(differences.data) > _ASYMMETRY * sizes)
        if len(faulty):
            first, second = rows[faulty[0]], columns[faulty[0]]
            raise InputError(
                f"The matrix is not symmetric: it has {entries[first, second]:.9g} at ({self.labels[first]}, "
                f"{self.labels[second]}) and {entries[second, first]:.9g} at its mirror image. Fill in both triangles, "
                "and do not divide the rows by their sums. If the difference is only rounding, pass (A + A.T) / 2."
            )
        return (entries + entries.T) / 2

    def __repr__(self) -> str:
        return f"<LabelledMatrix over {len(self.labels):,} labels>"


def _parts(matrix: Any) -> tuple[Any, Any, Any]:
    """The entries, the rows' labels, and the columns' where they have their own."""
    if isinstance(matrix, LabelledMatrix):
        return matrix.values, matrix.labels, None
    if isinstance(matrix, xr.DataArray) and matrix.ndim == 2 and all(dim in matrix.indexes for dim in matrix.dims):
        return _numbers(matrix.values), matrix.indexes[matrix.dims[0]], matrix.indexes[matrix.dims[1]]
    if isinstance(matrix, pd.DataFrame):
        if (
            isinstance(matrix.index, pd.RangeIndex)
            and isinstance(matrix.columns, pd.RangeIndex)
            and _is_default(matrix)
        ):
            raise InputError(
                "The DataFrame has no labels, only the numbers 0, 1, 2, ... that pandas gives by default. Give it "
                "index= and columns=. If the data's labels are those numbers, pass the pair (matrix.values, labels)."
            )
        return _numbers(matrix), matrix.index, matrix.columns
    if isinstance(matrix, tuple | list) and len(matrix) == 2 and np.ndim(matrix[0]) == 2 and np.ndim(matrix[1]) == 1:
        entries, labels = matrix
        entries = sparse.csr_array(entries, dtype=float) if sparse.issparse(entries) else _numbers(entries)
        return entries, list(labels), None
    if isinstance(matrix, str):
        raise unknown_name(matrix)
    raise InputError(f"This {type(matrix).__name__} has no labels by which to align it with the data. Give {_FORMS}.")


def _is_default(frame: pd.DataFrame) -> bool:
    return all((axis.start, axis.step) == (0, 1) and axis.name is None for axis in (frame.index, frame.columns))


def _numbers(entries: Any) -> Floats:
    try:
        return np.array(entries, float)
    except (TypeError, ValueError):
        raise InputError(
            "The matrix holds something other than numbers. If a column has the labels, make it the index."
        ) from None


def unknown_name(text: str) -> InputError:
    if not text.isidentifier():
        return InputError(f"Only a name can stand there, and not {text}. Assign that to a variable first.")
    return InputError(
        f"There is no variable named {text!r}. Give the name of one where fit() is called, or pass it in context=."
    )
