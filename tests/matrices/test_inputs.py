"""Labels, copies, and each refusal."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.linalg import null_space

from sparselmm import InputError, MatrixModel, error_contrasts

ROWS, TERMS, EFFECTS = list("fbdace"), ["one", "time"], ["u", "w", "v"]
X = np.column_stack([np.ones(6), [0.0, 1, 3, 4, 7, 9]])
Z = np.repeat(np.eye(3), 2, axis=0)
G = np.array([[2.0, 0.5, 0], [0.5, 1, 0.2], [0, 0.2, 3]])
R = np.diag(np.arange(1.0, 7)) + 0.1
Y = np.array([1.0, 3, 2, 5, 4, 8])
K = null_space(X.T)
PRECISION = np.linalg.inv(Z @ G @ Z.T + R)
BETA = np.linalg.solve(X.T @ PRECISION @ X, X.T @ PRECISION @ Y)
BLUP = G @ Z.T @ PRECISION @ (Y - X @ BETA)


def frames():
    """Each in an order of its own."""
    return {
        "X": pd.DataFrame(X, ROWS, TERMS),
        "Z": pd.DataFrame(Z, ROWS, EFFECTS).sort_index(),
        "G": pd.DataFrame(G, EFFECTS, EFFECTS).iloc[::-1].sort_index(axis=1),
        "R": pd.DataFrame(R, ROWS, ROWS).iloc[::-1].sort_index(axis=1),
    }


def test_pandas_labels_are_aligned_and_carried():
    model, y = MatrixModel(**frames()), pd.Series(Y, ROWS).sort_values()
    assert_allclose(model.gls(y).estimate.sel(term=TERMS), BETA)
    assert_allclose(model.blup(y).estimate.sel(effect=EFFECTS), BLUP)
    assert list(model.blup(y).effect_2) == list(model.effects) == EFFECTS
    assert_allclose(model.conditional(y, pd.Series(BETA, TERMS)[::-1]).estimate, BLUP)
    assert list(model.rows) == list(model.X.obs) == ROWS
    for found, expected in ((model.Z, Z), (model.G, G), (model.R, R)):
        assert_array_equal(found.toarray(), expected)
    for contrasts in (pd.DataFrame(K, ROWS).sort_index(), error_contrasts(frames()["X"].sort_index())):
        assert model.loglik(y, contrasts=contrasts) == pytest.approx(model.loglik(Y, contrasts=K))


def test_xarray_dimensions_are_found_by_name_and_kept():
    dims = {"X": ("row", "coef"), "Z": ("row", "herd"), "G": ("herd", "herd_2"), "R": ("row", "row_2")}
    arrays = {name: xr.DataArray(frame, dims=dims[name]) for name, frame in frames().items()}
    model = MatrixModel(**{name: array.T for name, array in arrays.items()})
    y = xr.DataArray(Y, {"row": ROWS}).sortby("row")
    assert model.gls(y).covariance.dims == ("coef", "coef_2")
    assert_allclose(model.blup(y).estimate.sel(herd=EFFECTS), BLUP)


def test_other_kinds_of_array():
    dummies = pd.get_dummies(pd.Series([0, 0, 1, 1, 2, 2]), sparse=True)
    model = MatrixModel(pd.DataFrame(X).astype({0: "Int8", 1: "Float32"}), dummies, G.tolist(), sparse.dok_array(R))
    assert_allclose(model.blup(Y.astype(np.int8)[:, None]).estimate, BLUP)


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_nothing_is_changed_or_shared(form, solver):
    given, y = [form(matrix) for matrix in (X, Z, G, R)], Y.copy()
    model = MatrixModel(*given, solver=solver)
    model.loglik(y, contrasts=error_contrasts(given[0]))
    assert_array_equal(y, Y)
    for own, original in zip(given, (X, Z, G, R), strict=True):
        assert_array_equal(sparse.csr_array(own).toarray(), original)
    for array in (*given, model.X.values, model.Z, model.G, model.R, model.covariance):
        (array.data if sparse.issparse(array) else array)[...] = 0
    assert_allclose(model.blup(y).estimate, BLUP)
    assert_allclose(model.covariance.toarray(), model.Z @ model.G @ model.Z.T.toarray() + model.R.toarray())


def changed(matrix, place, value):
    matrix = np.array(matrix)
    matrix[place] = value
    return matrix


UNITS = np.outer([1e-12, 1e-12, 1e12], [1e-12, 1e-12, 1e12])
YEARS = np.column_stack([np.ones(6), 2020 + X[:, 1] / 7])
SHIFT = np.array([[1, -2020.3], [0, 1]])
REFUSALS = {
    "short Z": ({"Z": Z[1:]}, "5 rows of Z for 6 rows of X"),
    "small G": ({"G": G[1:, 1:]}, "2 rows of G for 3 columns of Z"),
    "small R": ({"R": R[1:, 1:]}, "5 rows of R for 6 rows of X"),
    "variances": ({"R": np.ones(6)}, "must be square"),
    "scalar": ({"R": 2.0}, "0 dimensions"),
    "Z alone": ({"G": None}, "go together"),
    "G alone": ({"Z": None}, "go together"),
    "text": ({"X": X.astype(str)}, "X is not an array of real numbers"),
    "complex": ({"G": sparse.csr_array(G * 1j)}, "G is not an array of real numbers"),
    "NaN in X": ({"X": changed(X, (2, 1), np.nan)}, "X has missing or infinite values, in the rows 2"),
    "masked X": ({"X": np.ma.masked_equal(X, 3)}, "X has missing"),
    "NaN in Z": ({"Z": sparse.csc_array(changed(Z, (4, 1), np.nan))}, "Z has missing .* rows 4"),
    "NaN in G": ({"G": changed(G, (0, 1), np.nan)}, "G has missing"),
    "infinite R": ({"R": changed(R, (0, 0), np.inf)}, "R has missing or infinite"),
    "other rows": (frames() | {"Z": frames()["Z"].rename({"a": "z"})}, "lack 'a', and have 'z'"),
    "other effects": (frames() | {"G": frames()["G"].rename(columns={"u": "z"})}, "columns of G differ"),
    "repeated labels": (frames() | {"Z": frames()["Z"].rename({"a": "b"})}, "repeat the labels 'b'"),
    "asymmetric G": ({"G": changed(G, (0, 1), 0.6) * UNITS}, "G is not symmetric"),
    "triangular R": ({"R": np.tril(R) * 1e-30}, "R is not symmetric"),
    "indefinite G": ({"G": changed(G, ([0, 1], [1, 0]), 1.5) * UNITS}, "G is not positive semidefinite"),
    "negative variance": ({"G": np.diag([1, -1e-30, 1])}, "G is not positive semidefinite: at 1"),
    "covariance without variance": ({"G": changed(G, (1, 1), 0) * 1e-30}, "G is not positive semidefinite: at 1"),
    "indefinite R, definite V": ({"R": np.eye(6) - 0.6 * Z @ Z.T}, "R is not positive semidefinite"),
    "no R": ({"R": np.zeros((6, 6))}, "V = ZGZᵀ . R is singular"),
    "no variance": ({"Z": None, "G": None, "R": np.diag([1.0, 1, 0, 1, 1, 1])}, "is singular"),
    "negligible R": ({"G": G * 1e30, "R": R * 1e15}, "is singular"),
    "singular but for cancellation": (
        {"Z": YEARS, "G": SHIFT @ SHIFT.T, "R": np.diag([0.0, 0, 0, 1, 1, 1])},
        "is singular",
    ),
    "overflow": ({"Z": Z * 1e200}, "overflows"),
    "aliased": ({"X": np.column_stack([X, X @ [0.1, 0.3]]) * [1e-200, 1, 1e200]}, "rank-deficient: the columns 2"),
    "zero column": ({"X": X * [0, 1]}, "rank-deficient: the columns 0"),
    "square X": ({"X": np.eye(6)}, "needs more rows than columns"),
}


@pytest.mark.parametrize("fault", REFUSALS)
def test_bad_matrices_are_refused(fault, solver):
    changes, message = REFUSALS[fault]
    with pytest.raises(InputError, match=message):
        MatrixModel(**{"X": X, "Z": Z, "G": G, "R": R} | changes, solver=solver)


def test_a_v_that_lacks_one_dimension_is_refused_however_it_rounds(solver):
    rng = np.random.default_rng(0)
    for _ in range(30):
        root = rng.normal(size=(6, 5)) * 10.0 ** rng.integers(-8, 8, (6, 1))
        with pytest.raises(InputError, match="is singular"):
            MatrixModel(X, root[:, :3], G, root[:, 3:] @ root[:, 3:].T, solver=solver)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.gls(Y[1:]), "5 rows of y for 6"),
        (lambda model: model.gls(X), "one vector at a time"),
        (lambda model: model.gls(changed(Y, 1, np.nan)), "y has missing .* 'b'"),
        (lambda model: model.gls(pd.Series(Y)), "labels of the rows of y differ"),
        (lambda model: model.conditional(Y, [1, 2, 3]), "3 rows of beta for 2 columns of X"),
        (lambda model: model.blup(Y, covariance="some"), "one of 'full', 'diagonal', 'none'"),
        (lambda model: model.loglik(Y, "gls"), "'reml' or 'ml'"),
        (lambda model: model.loglik(Y, "ml", K), "restricted likelihood"),
        (lambda model: model.loglik(Y, contrasts=K[:, 1:]), "n − p = 4"),
        (lambda model: model.loglik(Y, contrasts=K.T), "4 rows of contrasts"),
        (lambda model: model.loglik(Y, contrasts=K * [1, 0, 1, 1]), "linearly dependent"),
        (lambda model: model.loglik(Y, contrasts=K[:, [0, 1, 2, 2]] @ R[:4, :4] * 1e20), "linearly dependent"),
        (lambda model: model.loglik(Y, contrasts=(K + 1e-5) * 1e-20), "not orthogonal to X"),
        (lambda model: model.loglik(Y, contrasts=error_contrasts(X**2)), "not orthogonal to X"),
        (lambda model: model.loglik(Y, contrasts=changed(K, (0, 0), np.nan)), "contrasts has missing"),
        (lambda _: MatrixModel(X).blup(Y), "no random effects"),
        (lambda _: MatrixModel(X, solver="lapack"), "solver must be"),
        (lambda _: error_contrasts(X[:, [0, 0]]), "rank-deficient"),
        (lambda _: error_contrasts(X.T), "more rows than columns"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(MatrixModel(**frames()))


@pytest.fixture
def little_memory(monkeypatch):
    for module in ("linalg.resources", "matrices.assembled"):
        monkeypatch.setattr(f"sparselmm.{module}.memory_limit", lambda: 2**27)


def indicators(codes):
    return sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))


@pytest.mark.usefixtures("little_memory")
def test_what_would_not_fit_in_memory_is_refused(solver):
    n, rng = 10_000, np.random.default_rng(0)
    with pytest.raises(InputError, match=r"V, with about 50,000,000 entries, would need about 3\.7 GiB"):
        MatrixModel(np.ones(n), indicators(np.arange(n) % 2), np.eye(2), solver=solver)
    crossed = sparse.hstack([indicators(rng.permutation(n) // 4) for _ in range(3)])
    with pytest.raises(InputError, match=r"The factor of V, .* GiB"):
        MatrixModel(np.ones(n), crossed, sparse.eye_array(crossed.shape[1]), solver=solver)
    model = MatrixModel(np.ones(n), sparse.eye_array(n), sparse.eye_array(n), solver=solver)
    with pytest.raises(InputError, match=r"10,000 random effects .* covariance='diagonal'"):
        model.blup(np.zeros(n))
    with pytest.raises(InputError, match="dense basis"):
        model.loglik(np.zeros(n), contrasts=2 * error_contrasts(np.ones(n)))
    with pytest.raises(InputError, match="dense 10,000 × 9,999 product"):
        error_contrasts(np.ones(n)) @ np.broadcast_to(1.0, (n - 1, n - 1))


@pytest.mark.usefixtures("little_memory")
def test_many_effects_on_the_same_rows_are_not_mistaken_for_a_large_v():
    Z = sparse.kron(sparse.eye_array(200), np.ones((20, 30)))
    assert MatrixModel(np.ones(4000), Z, sparse.eye_array(6000)).covariance.nnz == 200 * 20**2
