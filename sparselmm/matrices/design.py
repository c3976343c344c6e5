"""X, Z, G and R as a user gave them, aligned and checked. No check depends on the units of a column."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from sparselmm.arrays import Floats
from sparselmm.design.rank import ALIASED, RFactor, independent_columns
from sparselmm.design.sources import UsedRows
from sparselmm.errors import InputError
from sparselmm.linalg.solvers import NotPositiveDefinite
from sparselmm.matrices.assembled import factorise_definite, rescaled
from sparselmm.matrices.reading import Matrix, Side, leading, read_matrix, read_vector, require_finite
from sparselmm.messages import few, show

# What rounding may have done, on the scale of correlations.
_ASYMMETRY = 1e-8
_NEGATIVE = 1e-10


@dataclass(frozen=True)
class KnownDesign:
    """The matrices in one order and in the user's units, with their labels."""

    x: Floats  # (n, p)
    z: sparse.csr_array  # (n, q)
    g: sparse.csr_array  # (q, q)
    r: sparse.csr_array  # (n, n)
    offset: Floats | None  # (n,)
    rows: Side
    terms: Side
    effects: Side
    layout: UsedRows | None = None  # of the data, where the matrices are a fit's

    def response(self, given: Any) -> Floats:
        y = read_vector("y", given, self.rows, self.layout)
        return y if self.offset is None else y - self.offset


def known_design(X: Any, Z: Any, G: Any, R: Any, offset: Any, solver: str) -> KnownDesign:
    if (Z is None) != (G is None):
        raise InputError("Z and G go together: give both, or neither for a model without random effects.")
    # A DataArray's rows lie along the dimension that it shares with Z's rows or with R.
    row_dims = (*getattr(Z, "dims", ())[:1], *getattr(R, "dims", ()))
    shared = [dim for dim in getattr(X, "dims", ()) if dim in row_dims]
    x = read_matrix("X", X, shared[0] if shared else None)
    z = read_matrix("Z", sparse.csr_array((x.rows.size, 0)) if Z is None else Z, x.rows.dim)
    g = _read_square("G", sparse.csr_array((0, 0)) if G is None else G)
    r = _read_square("R", sparse.eye_array(x.rows.size) if R is None else R)
    rows = leading(x.rows, z.rows, r.rows, r.columns)
    effects = leading(z.columns, g.rows, g.columns)
    fixed = known_fixed_matrix(x, rows)
    random = z.as_sparse(rows, effects)
    require_finite("Z", random, rows)
    return KnownDesign(
        fixed,
        random,
        _covariance("G", g.as_sparse(effects, effects), effects, solver),
        _covariance("R", r.as_sparse(rows, rows), rows, solver),
        None if offset is None else read_vector("offset", offset, rows),
        rows,
        x.columns,
        effects,
    )


def known_fixed_matrix(x: Matrix, rows: Side) -> Floats:
    """X, of full column rank by the rule that a fit drops aliased columns by."""
    count, width = x.values.shape
    if width >= count:
        raise InputError(
            f"X has {count:,} rows and {width:,} columns, and needs more rows than columns. "
            "Drop columns or bring more rows; or transpose it, if its columns are the observations."
        )
    values = x.as_dense(rows)
    require_finite("X", values, rows)
    sizes = np.abs(values).max(axis=0)
    exact_scales = np.ldexp(1.0, np.frexp(sizes)[1] - 1)  # so that no square overflows
    kept, _ = independent_columns(RFactor.of(values / exact_scales, values[:, :0]).columns, np.full(width, ALIASED))
    if not kept.all():
        raise InputError(
            f"X is rank-deficient: the columns {few(x.columns.index[~kept])} are zero or combinations of earlier "
            "ones. Drop them."
        )
    return values


def _read_square(name: str, given: Any) -> Matrix:
    matrix = read_matrix(name, given)
    if matrix.rows.size != matrix.columns.size:
        raise InputError(
            f"{name} is {matrix.rows.size:,} × {matrix.columns.size:,}, and a covariance must be square. "
            "For a vector of variances, pass scipy.sparse.diags_array(variances)."
        )
    return matrix


def _covariance(name: str, matrix: sparse.csr_array, side: Side, solver: str) -> sparse.csr_array:
    """The matrix made exactly symmetric, if it is symmetric and positive semidefinite but for rounding."""
    require_finite(name, matrix, side)
    if not matrix.nnz:
        return matrix
    variances = matrix.diagonal()
    scales = np.sqrt(np.where(variances == 0, 1, np.abs(variances)))
    gaps = abs(rescaled(matrix - matrix.T, scales)).tocoo()
    if gaps.nnz and gaps.data.max() > _ASYMMETRY:
        row, column = (int(places[gaps.data.argmax()]) for places in gaps.coords)
        raise InputError(
            f"{name} is not symmetric: it has {matrix[row, column]:.9g} at "
            f"{show((side.index[row], side.index[column]))} and {matrix[column, row]:.9g} opposite. "
            f"Give both triangles; if only rounding parts them, pass ({name} + {name}.T) / 2."
        )
    has_entries = abs(matrix).sum(axis=0) + abs(matrix).sum(axis=1) > 0
    impossible = (variances <= 0) & has_entries
    if impossible.any():
        raise InputError(
            f"{name} is not positive semidefinite: at {few(side.index[impossible])} its variance is negative, or is "
            "zero beside a covariance that is not. Correct those entries, or set their rows and columns to zero."
        )
    matrix = sparse.csr_array(matrix / 2 + matrix.T / 2)
    correlations = rescaled(matrix, scales)
    lift = _NEGATIVE * max(abs(correlations).sum(axis=0).max(), 1)
    try:
        lifted = correlations + lift * sparse.eye_array(side.size)
        factorise_definite(lifted, np.ones(side.size), solver, name, f"Use a smaller or a sparser {name}.")
    except NotPositiveDefinite:
        raise InputError(
            f"{name} is not positive semidefinite: it gives some combination a negative variance. Check its "
            "correlations; if rounded entries are the cause, set its negative eigenvalues to zero."
        ) from None
    return matrix
