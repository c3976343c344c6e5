"""The one module that knows CHOLMOD, both interfaces of scikit-sparse, and SuperLU.

A matrix comes as its lower triangle, sorted and without duplicates, already in its order of elimination.
"""

import warnings
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from threading import Lock
from typing import Any, Protocol

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spilu, splu

from sparselmm.arrays import Floats, Ints
from sparselmm.errors import InputError
from sparselmm.messages import require_choice

_WARNINGS_LOCK = Lock()  # the filters are global, and two threads would leave them changed


class NotPositiveDefinite(ArithmeticError):
    """A matrix has no Cholesky factor. To the optimiser that is a step too far."""


@dataclass(frozen=True)
class Cholesky:
    """The factor of A = LLᵀ. The pivots are the squares of L's diagonal, `solve` applies A⁻¹, and `lower` makes L."""

    pivots: Floats
    solve: Callable[[Floats], Floats]
    lower: Callable[[], sparse.csc_matrix]

    def __post_init__(self) -> None:
        if not self.pivots.min() > 0:  # an LDLᵀ or LU factor exists for an indefinite matrix too
            raise NotPositiveDefinite

    @property
    def logdet(self) -> float:
        return float(np.log(self.pivots).sum())


@dataclass(frozen=True)
class Factorisation:
    """What the engine needs of a positive definite matrix: log|A|, A⁻¹ times columns, and the selected inverse."""

    logdet: float
    solve: Callable[[Floats], Floats]
    inverse: Callable[[], Floats]  # at the pattern's entries
    root: Callable[[], Any] | None = None  # makes a sparse B with BBᵀ = A, unless the matrix has leading blocks


class SparsePattern(Protocol):
    """An analysed pattern, to be refilled with values."""

    factorisations: tuple[str, ...]  # the names of those that `factorise` runs

    def factorise(self, values: Floats) -> Factorisation: ...


@cache
def _cholmod_failure() -> str | None:
    """Why CHOLMOD cannot be used here, if it cannot."""
    try:
        import_module("sksparse.cholmod")
    except Exception as error:  # a build for another NumPy or SuiteSparse fails in many ways
        if isinstance(error, ModuleNotFoundError) and error.name == "sksparse":
            return "is not installed. Install SuiteSparse and sparselmm's `cholmod` extra"
        return f"is installed but does not load ({type(error).__name__}: {error}). Build it again for this environment"
    return None


def choose_solver(name: str | None) -> str:
    """The solver asked for, or by default CHOLMOD where it loads."""
    if name is None:
        return "superlu" if _cholmod_failure() else "cholmod"
    require_choice("solver", name, ("cholmod", "superlu"))
    if name == "cholmod" and (failure := _cholmod_failure()):
        raise InputError(f"solver='cholmod' needs scikit-sparse, which {failure}, or pass solver='superlu'.")
    return name


class Analysis:
    """The symbolic analysis of one pattern, to be refilled with values."""

    def __init__(self, indices: Ints, indptr: Ints, solver: str) -> None:
        size = len(indptr) - 1
        # SciPy would drop stored zeros from a matrix that it built, so this one is only ever refilled.
        self._matrix = sparse.csc_matrix((np.ones(len(indices)), indices, indptr), shape=(size, size))
        self._solver = solver
        self._factorise: Callable[[Any], Cholesky] | None = None

    @property
    def factorisations(self) -> tuple[str, ...]:
        """The name of what `factorise` runs."""
        return ("CHOLMOD" if self._solver == "cholmod" else "SuperLU",)

    def factorise(self, values: Floats) -> Cholesky:
        if not np.isfinite(values.sum()):
            raise NotPositiveDefinite
        if self._factorise is None:
            self._factorise = _cholmod(self._matrix) if self._solver == "cholmod" else _superlu
        matrix = copy(self._matrix)  # shallow, so that two threads do not fill one array
        matrix.data = values
        return self._factorise(matrix)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_factorise": None}  # CHOLMOD's objects do not pickle

    def minimum_degree_order(self) -> Ints:
        """An order of elimination that keeps the fill low, found without factorising."""
        if self._solver == "cholmod":
            from sksparse import cholmod

            if hasattr(cholmod, "analyze"):
                return np.array(cholmod.analyze(self._matrix, mode="simplicial", ordering_method="amd").P())
            return np.array(cholmod.CholeskyFactor(self._matrix, lower=True, order="amd").perm)
        # SciPy exposes SuperLU's ordering only on a factor; an incomplete one that drops everything is nearly free.
        size = self._matrix.shape[0]
        dominant = (self._matrix + self._matrix.T).sign() + sparse.identity(size) * size
        incomplete = spilu(dominant.tocsc(), drop_tol=1.0, fill_factor=1, **_symmetric_mode("MMD_AT_PLUS_A"))
        return np.argsort(incomplete.perm_c)


def _cholmod(pattern: sparse.csc_matrix) -> Callable[[sparse.csc_matrix], Cholesky]:
    """Analyse a pattern, and give the function that factorises any matrix on it."""
    from sksparse import cholmod

    if hasattr(cholmod, "analyze"):  # scikit-sparse 0.4
        symbolic = cholmod.analyze(pattern, ordering_method="natural")

        def numeric(matrix: sparse.csc_matrix) -> Cholesky:
            factor = symbolic.cholesky(matrix)
            return Cholesky(factor.D(), factor.solve_A, lambda: factor.copy().L())

    else:
        symbolic = cholmod.CholeskyFactor(pattern, lower=True, order="natural")

        def numeric(matrix: sparse.csc_matrix) -> Cholesky:
            factor = symbolic.copy()  # refactorising in place would lose the supernodal form
            factor.factorize(matrix)

            def solve(rhs: Floats) -> Floats:
                with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):  # it warns of a mere spread of scales
                    return factor.solve(rhs).reshape(rhs.shape)

            lower = sparse.csc_matrix(factor.copy().get_factor())
            return Cholesky(lower.diagonal() ** 2, solve, lambda: lower)

    def factorise(matrix: sparse.csc_matrix) -> Cholesky:
        try:
            return numeric(matrix)
        except cholmod.CholmodNotPositiveDefiniteError:
            raise NotPositiveDefinite from None
        except cholmod.CholmodOutOfMemoryError as error:
            raise MemoryError("CHOLMOD ran out of memory.") from error

    return factorise


def _symmetric_mode(order: str) -> dict[str, Any]:
    """The options under which SuperLU pivots on the diagonal, so that its LU is an LDLᵀ."""
    return {"permc_spec": order, "diag_pivot_thresh": 0.0, "options": {"SymmetricMode": True, "Equil": False}}


def _superlu(lower: sparse.csc_matrix) -> Cholesky:
    try:
        factor = splu((lower + sparse.tril(lower, -1).T).tocsc(), **_symmetric_mode("NATURAL"))
    except RuntimeError:  # "Factor is exactly singular"
        raise NotPositiveDefinite from None
    if np.any(factor.perm_r != factor.perm_c):  # it leaves the diagonal only for a zero pivot
        raise NotPositiveDefinite
    pivots = factor.U.diagonal()

    def cholesky_factor() -> sparse.csc_matrix:
        # SuperLU may postorder the elimination tree, which relabels the factor and changes none of its entries.
        scaled = (factor.L @ sparse.diags(np.sqrt(pivots))).tocsc()
        return scaled[:, factor.perm_c][factor.perm_c]

    return Cholesky(pivots[factor.perm_c], factor.solve, cholesky_factor)


def lower_triangle(rows: Ints, columns: Ints, size: int) -> sparse.csc_matrix:
    """The lower triangle, holding for each entry its place among those given."""
    places = np.flatnonzero(rows >= columns)
    return sparse.csc_matrix((places, (rows[places], columns[places])), shape=(size, size))
