"""The fixed design: which columns can be estimated, and their QR triangle."""

from dataclasses import dataclass, replace

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.errors import InputError
from sparselmm.linalg.triangle import triangle as triangle_of

ALIASED = 1e-7  # a residual below this share of a column's spread
EXACT_FIT = 1e-10  # the same for the response, which a strong signal must not get refused
ROUNDING = 1e-13  # a residual below this share of the uncentred columns that combine to give it


@dataclass(frozen=True)
class FixedDesign:
    """X without its aliased columns."""

    matrix: Floats  # (rows, p)
    columns: tuple[str, ...]
    aliased: tuple[str, ...]
    triangle: Floats  # (p + 1, p + 1): R of [matrix, response - offset] = QR, with a positive diagonal
    all_columns: tuple[str, ...]
    null_space: Floats  # (all_columns, aliased): 1 at an aliased column, less its coefficients on the earlier ones

    def with_response(self, response: Floats, name: str) -> "FixedDesign":
        """For another response, less its offset. Only the triangle's last column changes."""
        triangle, residuals = self.triangle.copy(), response
        triangle[:, -1], inverse = 0, np.linalg.inv(triangle[:-1, :-1])
        for _ in range(2):  # the second round takes out what rounding left
            shares = residuals @ self.matrix @ inverse
            residuals, triangle[:-1, -1] = residuals - self.matrix @ (inverse @ shares), triangle[:-1, -1] + shares
        triangle[-1, -1] = np.linalg.norm(residuals)
        if not triangle[-1, -1] > 1e-6 * np.linalg.norm(response):  # close to an exact fit, which needs the full test
            triangle = fixed_design(self.matrix, self.columns, response, name).triangle
        return replace(self, triangle=triangle)


def fixed_design(
    matrix: Floats, columns: tuple[str, ...], response: Floats, response_name: str | None, may_saturate: bool = False
) -> FixedDesign:
    """Drop aliased columns, and refuse a response that leaves nothing for the covariance to explain.

    A response with no name is not one for least squares: it is not checked, and has only a 1 in the triangle.
    A model with no variance to estimate `may_saturate`: have a column for each row.
    """
    n_rows, width = matrix.shape
    reduced = reduce_columns(matrix, response)
    kept, relations = independent_columns(reduced, np.append(np.full(width, ALIASED), EXACT_FIT))
    estimable, aliased = np.flatnonzero(kept[:width]), np.flatnonzero(~kept[:width])
    if n_rows <= len(estimable) and not (may_saturate and n_rows == width):
        raise InputError(
            f"There are {n_rows} usable rows for {width} fixed columns. A fit needs more rows than columns: "
            "drop terms, or bring more data."
        )
    if response_name is None:
        reduced[:, -1], kept[-1] = 0, True
    elif (response == response[0]).all():
        raise InputError(f"The response {response_name!r} is constant, {response[0]:g}, so it has no variance to fit.")
    if not kept[width]:
        raise InputError(
            f"The fixed terms fit the response {response_name!r} exactly, so no variance is left to fit. "
            "Drop any term that was computed from the response."
        )
    triangle = np.asarray(np.linalg.qr(reduced[:, kept], mode="r"))
    triangle[-1, -1] = triangle[-1, -1] or 1
    return FixedDesign(
        matrix=matrix[:, estimable] if len(aliased) else matrix,
        columns=tuple(columns[j] for j in estimable),
        aliased=tuple(columns[j] for j in aliased),
        triangle=np.triu(triangle * np.sign(np.diag(triangle))[:, None]),
        all_columns=columns,
        null_space=relations[:width, aliased],
    )


def varying_columns(matrix: Floats) -> list[int]:
    """The columns that are aliased neither with a constant nor with earlier ones."""
    reduced = reduce_columns(np.ones((len(matrix), 1)), matrix)
    kept, _ = independent_columns(reduced, np.full(reduced.shape[1], ALIASED))
    return np.flatnonzero(kept[1:]).tolist()


def reduce_columns(left: Floats, right: Floats) -> Floats:
    """The columns [left, right] in an orthonormal basis whose first vector is the constant.

    That is the R of [1, left, right] less its first column. Rows after the first hold the centred columns.
    """
    origin = np.hstack([0, left[0], right[0]])  # measured from the first row, so that a far origin costs no digits
    upper = triangle_of(np.broadcast_to(1.0, len(left)), left, right, origin=origin)
    upper[0] += upper[0, 0] * origin
    return upper[:, 1:]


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
