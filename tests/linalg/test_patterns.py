import pickle
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse

from sparselmm.errors import InputError
from sparselmm.linalg.blocks import BlockCholesky
from sparselmm.linalg.patterns import analyse
from sparselmm.linalg.solvers import NotPositiveDefinite, choose_solver


def effects_matrix(groups, slopes=1, seed=0):
    """I + ZᵀZ, with `slopes` effects per level of the first grouping; and that grouping's shape."""
    rng = np.random.default_rng(seed)
    groups = [np.unique(codes, return_inverse=True)[1] for codes in groups]
    rows = np.arange(len(groups[0]))
    Z = sparse.hstack(
        [sparse.csr_matrix((rng.normal(size=len(rows)), (rows, codes))) for codes in groups[:1] * slopes + groups[1:]]
    )
    return (Z.T @ Z + sparse.identity(Z.shape[1])).tocoo(), (groups[0].max() + 1, slopes)


def designs():
    rng = np.random.default_rng(1)
    subject = np.repeat(np.arange(700), 4)
    nearby = (subject + rng.integers(0, 5, len(subject))) % 700
    sparse_subject = np.repeat(np.arange(1500), 2)
    return {
        "one grouping": ("Separate", [subject], 3),
        "nested": ("Separate", [subject, subject // 4, subject // 12], 1),
        "crossed": ("Bordered", [subject, rng.integers(0, 90, len(subject))], 1),
        "crossed with slopes": ("Bordered", [subject, rng.integers(0, 90, len(subject)), subject % 7], 2),
        "all meet all": ("Filled", list(np.divmod(np.arange(2000), 40)), 2),
        "too few to be dense": ("Separate", list(np.divmod(np.arange(1000), 40)), 2),
        "too few for LAPACK's inverse": ("Separate", list(np.divmod(np.arange(920), 40)), 2),
        "partly crossed": ("Takahashi", [subject, nearby], 2),
        "scattered": ("Takahashi", [sparse_subject, rng.integers(0, 1400, 3000), rng.integers(0, 1200, 3000)], 1),
    }


@cache
def dense_algebra(name):
    """The log-determinant, three right-hand sides with their solutions, and the inverse on the matrix's pattern."""
    matrix, _ = effects_matrix(*designs()[name][1:])
    root = linalg.cholesky(matrix.toarray(), lower=True)
    inverse_square_root, _ = linalg.lapack.dtrtri(root, lower=True)
    inverse = inverse_square_root.T @ inverse_square_root
    rhs = np.random.default_rng(2).normal(size=(len(inverse), 3))
    return 2 * np.log(root.diagonal()).sum(), rhs, inverse @ rhs, inverse[matrix.row, matrix.col]


@pytest.mark.parametrize("name", designs())
def test_each_method_agrees_with_dense_algebra(name, solver):
    method, groups, slopes = designs()[name]
    matrix, leading = effects_matrix(groups, slopes)
    pattern = analyse(matrix.row, matrix.col, matrix.shape[0], solver, leading)
    assert type(pattern).__name__ == method
    # Refilling must not keep anything from an earlier factor, not even where that one had zeros.
    assert_allclose(pattern.factorise(1.0 * (matrix.row == matrix.col)).inverse(), matrix.row == matrix.col)
    factor = pickle.loads(pickle.dumps(pattern)).factorise(matrix.data)
    logdet, rhs, solved, inverse = dense_algebra(name)
    assert_allclose(factor.logdet, logdet)
    assert_allclose(factor.solve(rhs), solved, atol=1e-11)
    assert_allclose(factor.solve(rhs[:, :1]), solved[:, :1], atol=1e-11)
    assert_allclose(factor.inverse(), inverse, atol=1e-11)


@pytest.mark.parametrize("size", [1, 4, 127, 128])
def test_blocks_are_inverted_together(size, solver):
    roots = np.random.default_rng(0).normal(size=(3, size, 2 * size))
    blocks = roots @ roots.mT
    logdets, inverses = BlockCholesky(3, size, solver).invert(blocks)
    assert_allclose(logdets, np.linalg.slogdet(blocks)[1])
    assert_allclose(inverses, np.linalg.inv(blocks), atol=1e-11)


@pytest.mark.parametrize("block", [[[1, 2], [2, 1]], [[1, 1], [1, 1]], [[0, 1], [1, 0]], [[1, np.nan], [np.nan, 1]]])
@pytest.mark.parametrize("size", [2, 128])
def test_a_block_without_a_factor_is_refused(block, size, solver):
    with pytest.raises(NotPositiveDefinite):
        BlockCholesky(1, size, solver).invert(linalg.block_diag(block, np.eye(size - 2))[None])


def test_fill_that_would_not_fit_is_refused_with_its_size(solver, monkeypatch):
    monkeypatch.setattr("sparselmm.linalg.resources.memory_limit", lambda: 2**27)
    rng = np.random.default_rng(0)
    matrix, leading = effects_matrix([np.repeat(np.arange(8000), 4), rng.integers(0, 7000, 32000)])
    with pytest.raises(InputError, match=r"entries would need about .* GiB"):
        analyse(matrix.row, matrix.col, matrix.shape[0], solver, leading)


def test_an_unknown_solver_is_refused():
    with pytest.raises(InputError, match="'cholmod' or 'superlu'"):
        choose_solver("umfpack")
