"""From the restricted log-likelihood to the log density of Kᵀy, for any basis K of the error contrasts.

The two differ by ½ log|XᵀX| − ½ log|KᵀK|, so KᵀVK, which is dense, is never needed.
"""

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import LinearOperator

from sparselmm.arrays import Floats
from sparselmm.design.rank import r_factor_of
from sparselmm.errors import InputError
from sparselmm.linalg.resources import require_memory
from sparselmm.linalg.solvers import NotPositiveDefinite
from sparselmm.matrices.assembled import factorise_definite, sparse_product
from sparselmm.matrices.complement import Complement, orthonormaliser

_CURE = "sparselmm.error_contrasts(X) gives a basis that is never stored."
_FEW_ROWS = 1500  # up to here a sparse K is made dense, since KᵀK has the square of its condition number
_ORTHOGONAL = 1e-8  # unit vectors whose product is no larger count as orthogonal
_ROUNDING = 1e-13  # relative: what rounding may do to a column, and the least reciprocal condition number of a basis


def contrast_constant(contrasts: LinearOperator | sparse.csr_array | Floats, x: Floats, solver: str) -> float:
    """½ log|XᵀX| − ½ log|KᵀK|, once K has proved to be a basis of the contrasts."""
    rows, width = x.shape
    if contrasts.shape[1] != rows - width:
        raise InputError(
            f"contrasts has {contrasts.shape[1]:,} columns, and a full basis has n − p = {rows - width:,}. {_CURE}"
        )
    to_basis = orthonormaliser(x)
    if isinstance(contrasts, Complement):
        log_volume = 0.0
    else:
        try:
            contrasts, log_volume = _normalised(contrasts, solver)
        except NotPositiveDefinite:
            raise InputError(
                f"The columns of contrasts are linearly dependent, so they are no basis. {_CURE}"
            ) from None
    # Nearly parallel columns of X leave their span, and so any K, uncertain by that much more.
    tolerances = _ORTHOGONAL + _ROUNDING * np.linalg.norm(x, axis=0) @ np.abs(to_basis)
    if width and np.any(np.abs(contrasts.T @ (x @ to_basis)) > tolerances):
        raise InputError(f"contrasts is not orthogonal to X: KᵀX must be zero, or Kᵀy depends on β. {_CURE}")
    return float(-np.log(np.abs(to_basis.diagonal())).sum() - log_volume)


def _normalised(
    contrasts: LinearOperator | sparse.csr_array | Floats, solver: str
) -> tuple[sparse.csr_array | Floats, float]:
    """K with columns of length 1, and ½ log|KᵀK| as it was given."""
    rows, count = contrasts.shape
    if not sparse.issparse(contrasts) or rows <= _FEW_ROWS:
        require_memory(48.0 * rows * count, f"Checking a dense basis of {count:,} contrasts", _CURE)
        contrasts = contrasts if isinstance(contrasts, np.ndarray) else contrasts @ np.eye(count)
    lengths = np.sqrt((contrasts * contrasts).sum(axis=0))
    if not np.all(lengths > 0):
        raise NotPositiveDefinite
    unit = contrasts @ sparse.diags_array(1 / lengths)
    log_volume = np.log(lengths).sum()
    if sparse.issparse(unit):
        gram = sparse_product(unit.T.tocsr(), unit, "KᵀK", _CURE)
        return unit, log_volume + factorise_definite(gram, np.ones(count), solver, "KᵀK", _CURE).logdet / 2
    upper = r_factor_of(unit)
    reciprocal_condition = lapack.dgecon(upper, np.linalg.norm(upper, 1))[0]  # an R factor is its own LU factor
    if not reciprocal_condition > _ROUNDING:
        raise NotPositiveDefinite
    return unit, log_volume + np.log(np.abs(upper.diagonal())).sum()
