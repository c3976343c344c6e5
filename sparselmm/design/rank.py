"""X's R factor: which columns can be estimated, and which combinations of them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from sparselmm.arrays import Floats, Ints
from sparselmm.errors import InputError

ALIASED = 1e-7  # a residual below this share of a column's spread
EXACT_FIT = 1e-10  # the same for the response, which a strong signal must not get refused
ROUNDING = 1e-13  # a residual below this share of the uncentred columns that combine to give it

_NEARLY_EXACT = 1e-6  # a residual below this share of the response needs the full test for an exact fit


@dataclass(frozen=True)
class RFactor:
    """The R of the QR decomposition of a constant and some columns. Those of separate rows add up.

    The columns are measured from their first row, so that a far origin costs no digits.
    """

    origin: Floats  # (1 + columns,), starting with 0
    upper: Floats  # (1 + columns, 1 + columns)
    n_rows: int

    @classmethod
    def of(cls, *columns: Floats) -> "RFactor":
        origin = np.hstack([0, *(array[0] for array in columns)])
        constant = np.broadcast_to(1.0, len(columns[0]))
        return cls(origin, r_factor_of(constant, *columns, origin=origin), len(constant))

    def __add__(self, other: "RFactor") -> "RFactor":
        stacked = np.vstack([self.upper, other._measured_from(self.origin)])
        return RFactor(self.origin, r_factor_of(stacked), self.n_rows + other.n_rows)

    def _measured_from(self, origin: Floats) -> Floats:
        upper = self.upper.copy()
        upper[0] += upper[0, 0] * (self.origin - origin)
        return upper

    @property
    def columns(self) -> Floats:
        """The columns in an orthonormal basis whose first vector is the constant. Later rows hold the centred ones."""
        return self._measured_from(np.zeros_like(self.origin))[:, 1:]

    @property
    def means(self) -> Floats:
        return self.columns[0] / self.upper[0, 0]

    @property
    def variances(self) -> Floats:
        return np.sum(self.upper[1:, 1:] ** 2, axis=0) / self.n_rows

    def varying(self) -> list[int]:
        """The columns that are aliased neither with a constant nor with earlier ones."""
        with_constant = self._measured_from(np.zeros_like(self.origin))
        kept, _ = independent_columns(with_constant, np.full(len(with_constant), ALIASED))
        return np.flatnonzero(kept[1:]).tolist()


class FixedRank(NamedTuple):
    kept: Ints  # the columns of X that are not aliased
    r_factor: Floats  # (p + 1, p + 1): R of [X y] = QR over those, with a positive diagonal
    null_space: Floats  # (columns, aliased): 1 at an aliased column, less its coefficients on the earlier ones


def fixed_rank(factor: RFactor, response_name: str | None, may_saturate: bool = False) -> FixedRank:
    """From the R factor of [X y]. It refuses a response that leaves nothing for the covariance to explain.

    A response with no name is not one for least squares: it is not checked, and has only a 1 in the triangle.
    A model with no variance to estimate `may_saturate`: have a column for each row.
    """
    reduced, n_rows = factor.columns, factor.n_rows
    width = reduced.shape[1] - 1
    kept, relations = independent_columns(reduced, np.append(np.full(width, ALIASED), EXACT_FIT))
    estimable = np.flatnonzero(kept[:width])
    if n_rows <= len(estimable) and not (may_saturate and n_rows == width):
        raise InputError(
            f"There are {n_rows} usable rows for {width} fixed columns. A fit needs more rows than columns: "
            "drop terms, or bring more data."
        )
    if response_name is None:
        reduced[:, -1], kept[-1] = 0, True
    elif not factor.upper[:, -1].any():
        value = factor.origin[-1]
        raise InputError(f"The response {response_name!r} is constant, {value:g}, so it has no variance to fit.")
    if not kept[width]:
        raise InputError(
            f"The fixed terms fit the response {response_name!r} exactly, so no variance is left to fit. "
            "Drop any term that was computed from the response."
        )
    r_factor = np.asarray(np.linalg.qr(reduced[:, kept], mode="r"))
    r_factor[-1, -1] = r_factor[-1, -1] or 1
    r_factor = np.triu(r_factor * np.sign(np.diag(r_factor))[:, None])
    return FixedRank(estimable, r_factor, relations[:width, np.flatnonzero(~kept[:width])])


def with_other_response(r_factor: Floats, x: Floats, y: Floats, name: str) -> Floats:
    """The R of [X y], from that of the same X with another response. Only the last column changes."""
    r_factor, residuals = r_factor.copy(), y
    r_factor[:, -1] = 0
    inverse = np.linalg.inv(r_factor[:-1, :-1])
    for _ in range(2):  # the second round takes out what rounding left
        shares = residuals @ x @ inverse
        residuals = residuals - x @ (inverse @ shares)
        r_factor[:-1, -1] += shares
    r_factor[-1, -1] = np.linalg.norm(residuals)
    if r_factor[-1, -1] > _NEARLY_EXACT * np.linalg.norm(y):
        return r_factor
    return fixed_rank(RFactor.of(x, y), name).r_factor


def independent_columns(reduced: Floats, tolerances: Floats) -> tuple[np.ndarray, Floats]:
    """Whether each column adds to the kept ones before it, and as columns the combinations that give the residuals."""
    size, width = reduced.shape
    norms, centred_norms = np.linalg.norm(reduced, axis=0), np.linalg.norm(reduced[1:], axis=0)
    kept = np.zeros(width, dtype=bool)
    relations = np.eye(width)
    basis, recipes = np.zeros((width, size)), np.zeros((width, width))  # basis = recipes @ reduced.T
    constant = np.eye(1, size)[0]  # what the kept columns leave of it
    for j, residual in enumerate(reduced.T.copy()):
        for _ in range(2):  # Gram-Schmidt is accurate when done twice
            shares = basis[:j] @ residual
            residual -= shares @ basis[:j]
            relations[:, j] -= shares @ recipes[:j]
        length = np.linalg.norm(residual)
        spread = centred_norms[j] if constant @ constant < ALIASED**2 else norms[j]
        if length > max(tolerances[j] * spread, ROUNDING * (np.abs(relations[:, j]) @ norms)):
            kept[j], basis[j], recipes[j] = True, residual / length, relations[:, j] / length
            constant -= (basis[j] @ constant) * basis[j]
    return kept, relations


@dataclass(frozen=True)
class RowSpace:
    """The span of X's rows. Neither a column's units nor a row's length changes what lies in it."""

    columns: tuple[str, ...]  # the aliased too
    kept: tuple[int, ...]
    null_space: Floats  # (columns, aliased)
    scales: Floats  # a typical size of each column
    slack: Floats  # how far from zero a row of that size may be along each null vector

    @classmethod
    def whole(cls, columns: tuple[str, ...]) -> "RowSpace":
        """Where no column is aliased."""
        size = len(columns)
        return cls(columns, tuple(range(size)), np.empty((size, 0)), np.ones(size), np.empty(0))

    @classmethod
    def of(cls, columns: tuple[str, ...], factor: RFactor, rank: FixedRank) -> "RowSpace":
        """From the R factor of [X y], with all the columns of X."""
        scales = np.linalg.norm(factor.columns[:, :-1], axis=0) / np.sqrt(factor.n_rows)
        scales[scales == 0] = 1
        deviations = np.sqrt(np.delete(factor.variances[:-1], rank.kept))
        slack = ALIASED * deviations + ROUNDING * (scales @ np.abs(rank.null_space))
        return cls(columns, tuple(rank.kept.tolist()), rank.null_space, scales, slack)

    def departures(self, rows: Floats) -> Floats:
        """How far each row is from zero along each null vector, for its size."""
        sizes = (np.abs(rows) / self.scales).max(axis=-1, keepdims=True)
        return np.abs(rows @ self.null_space) / np.where(sizes > 0, sizes, 1)

    def contains(self, rows: Floats) -> NDArray[np.bool_]:
        if not len(self.slack):
            return np.ones(rows.shape[:-1], dtype=bool)
        return np.asarray((self.departures(rows) <= self.slack).all(axis=-1))


def r_factor_of(*columns: Floats, origin: Floats | None = None) -> Floats:
    """The square upper-triangular R of these arrays side by side, by Householder steps on pieces that fit in cache.

    An `origin` is subtracted from each row.
    """
    columns = tuple(array.reshape(len(array), -1) for array in columns)
    width = sum(array.shape[1] for array in columns)
    step = max(2**15 // width, 8 * width)
    upper = np.zeros((width, width))
    for start in range(0, len(columns[0]), step):
        pieces = [array[start : start + step] for array in columns]
        stacked = np.empty((width + len(pieces[0]), width), order="F")
        stacked[:width] = upper
        np.concatenate(pieces, axis=1, out=stacked[width:])
        if origin is not None:
            stacked[width:] -= origin
        upper = np.triu(lapack.dgeqrf(stacked, lwork=64 * width, overwrite_a=True)[0][:width])
    return upper
