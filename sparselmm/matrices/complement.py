"""Orthonormal bases, of some columns and of all that is orthogonal to them. Neither is stored."""

import numpy as np
from scipy.linalg import lapack, qr
from scipy.sparse import issparse
from scipy.sparse.linalg import LinearOperator

from sparselmm.arrays import Floats
from sparselmm.design.rank import r_factor_of
from sparselmm.linalg.resources import require_memory

_BLOCK, _BLOCK_WORKSPACE = 64, 65 * 64  # dormqr's largest block size, and the fixed part of its workspace


def orthonormaliser(columns: Floats) -> Floats:
    """The upper-triangular matrix that makes independent columns orthonormal."""
    return lapack.dtrtri(r_factor_of(columns))[0] if columns.size else np.empty((0, 0))


class Complement(LinearOperator):
    """The last n − p columns of the Q of an n × p matrix, held as p Householder reflectors."""

    def __init__(self, columns: Floats) -> None:
        rows, self._width = columns.shape
        (self._reflectors, self._weights), _ = qr(columns, mode="raw")
        super().__init__(np.dtype(float), (rows, rows - self._width))

    def _matmat(self, columns: Floats) -> Floats:
        return self._reflect(columns, "N")

    def _rmatmat(self, columns: Floats) -> Floats:
        return self._reflect(columns, "T")[self._width :]

    def _rmatvec(self, vector: Floats) -> Floats:
        return self._rmatmat(vector.reshape(-1, 1))

    def _reflect(self, columns: Floats, transpose: str) -> Floats:
        """Q or Qᵀ times the columns, under as many zeros as they lack rows."""
        rows, count = self.shape[0], columns.shape[1]
        require_memory(16.0 * rows * count, f"A dense {rows:,} × {count:,} product", "Take fewer columns at a time.")
        columns = columns.toarray() if issparse(columns) else columns  # type: ignore[attr-defined]
        if np.iscomplexobj(columns):
            return self._reflect(columns.real, transpose) + 1j * self._reflect(columns.imag, transpose)
        padded = np.zeros((rows, count), order="F")
        padded[rows - len(columns) :] = columns
        if not self._width or not count:
            return padded
        workspace = _BLOCK * count + _BLOCK_WORKSPACE
        return lapack.dormqr("L", transpose, self._reflectors, self._weights, padded, workspace, True)[0]
