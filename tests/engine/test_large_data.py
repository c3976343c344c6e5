"""The paths that only larger data take: several chunks, a search on a sample, and the factors of crossed terms."""

import threading

import numpy as np
import pandas as pd
import pytest
from models import MODELS, assert_derivatives, assert_effects, assert_maximum, assert_same_fit, fitted, model
from numpy.testing import assert_allclose
from oracle import Random, diagonal, gaps, known, same, scalar, unstructured
from scipy import optimize
from threadpoolctl import threadpool_limits

import sparselmm
from sparselmm.engine import chunks, routes
from sparselmm.engine.chunks import Chunk
from sparselmm.engine.observations import Observations
from sparselmm.engine.operators.forms import NeighboursForm
from sparselmm.linalg.bordered import Bordered
from sparselmm.linalg.takahashi import Takahashi


def spy(monkeypatch, owner, name):
    """The results of every call of a method."""
    results, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (results.append(original(*args)), results[-1])[1])
    return results


@pytest.mark.parametrize(
    "name",
    [
        "independent, nested",
        "independent by, slope",
        "power, inside",
        "second order, none",
        "shared, slash",
    ],
)
def test_data_divided_into_chunks(name, monkeypatch):
    whole, divide, pieces = fitted(name)[0], Observations.divide, []
    monkeypatch.setattr(Observations, "divide", lambda self, *_: pieces.extend(divide(self, 55)) or iter(pieces))
    fit = MODELS[name].fit()
    oracle = MODELS[name].oracle(fit)
    assert len(pieces) > 2
    assert_allclose(fit.loglik, oracle.loglik)
    assert_maximum(oracle)
    assert_effects(fit, oracle)
    assert_derivatives(fit, oracle)
    assert_same_fit(fit, whole)
    assert_allclose(fit.residuals("normalized"), whole.residuals("normalized"), atol=1e-5)


@pytest.mark.parametrize("rho", [0.6, -0.6])
def test_a_search_that_begins_on_a_sample(rho, monkeypatch):
    subjects, visits = 5000, np.array([0, 2, 4, 5])  # only the last gap tells the sign of rho

    def V(theta):
        return theta[0] + theta[1] * theta[2] ** abs(visits[:, None] - visits)

    def deviance(theta):
        inverse = np.linalg.inv(V(theta))
        r = y - (y @ inverse).sum() / (subjects * inverse.sum())
        return subjects * np.linalg.slogdet(2 * np.pi * V(theta))[1] + np.vdot(r @ inverse, r)

    y = np.random.default_rng(0).multivariate_normal(np.ones(4), V([1, 2, rho]), subjects, method="cholesky")
    best = optimize.minimize(deviance, [1, 2, rho], method="Nelder-Mead", options={"xatol": 1e-7, "fatol": 1e-8})
    samples = spy(monkeypatch, Observations, "sample")
    data = {"y": y.ravel(), "id": np.repeat(np.arange(subjects), 4), "v": np.tile(visits, subjects)}
    fit = sparselmm.fit("y ~ 1 + (1 | id)", data, residual="ar1(v | id)", method="ml")
    assert len(samples[0]) < fit.n_obs / 2
    assert_allclose(fit.loglik, -best.fun / 2, rtol=0, atol=1e-6)
    assert_allclose(fit.covariance_parameters().estimate, best.x, rtol=1e-4)


@pytest.mark.parametrize(("method", "serial"), [(Bordered, False), (Takahashi, True)])
def test_many_crossed_effects(method, serial, monkeypatch):
    random, n = np.random.default_rng(2), 1080
    id, v = np.divmod(np.arange(n), 3)
    d = pd.DataFrame(
        {"id": id, "t": v + random.random(n), "x": random.normal(size=n), "rater": random.integers(30, size=n)}
    )
    d["run"], one = np.arange(n), np.ones(n)
    terms = {"id": Random(id, [one, d.x], unstructured(3, 0.5, 2)), "rater": Random(d.rater, [one], diagonal(1))}
    # Errors that are correlated from one subject to the next leave no separate blocks to eliminate first.
    errors = (
        ("ar1(run, rho=0.5)", scalar(1) * known(0.5 ** gaps(d.run)))
        if serial
        else (None, scalar(1) * known(same(d.run)))
    )
    stated = model(d, ("(1 + x | id) + (1 | rater)", terms), errors)
    factors = spy(monkeypatch, method, "factorise")
    fit = stated.fit()
    oracle = stated.oracle(fit)
    assert factors
    assert_allclose(fit.loglik, oracle.loglik, rtol=1e-10)
    assert_allclose(fit.coef_covariance, oracle.coef_covariance)
    assert_maximum(oracle)
    assert_effects(fit, oracle)


@pytest.mark.parametrize("seed", range(3))
def test_a_large_block_is_searched_through_its_neighbours(seed, monkeypatch):
    """A field on two scales, under a model with one."""
    random = np.random.default_rng(seed)
    places = random.random((200, 2))
    distances = np.hypot(*(places[:, None] - places).T)
    y = np.linalg.cholesky(np.exp(-distances / 0.02) + 2 * np.exp(-((distances / 0.4) ** 2))) @ random.normal(size=200)

    def profile(reach, share):
        V = (1 - share) * np.exp(-distances / reach) + share * np.eye(200)
        solved = np.linalg.solve(V, np.column_stack([np.ones(200), y]))
        square = y @ solved[:, 1] - solved[:, 1].sum() ** 2 / solved[:, 0].sum()
        return -(200 * (np.log(2 * np.pi * square / 200) + 1) + np.linalg.slogdet(V)[1]) / 2

    highest = max(profile(reach, share) for reach in np.geomspace(0.01, 2, 20) for share in np.linspace(0.02, 0.9, 12))
    data = {"east": places[:, 0], "north": places[:, 1], "y": y}
    approximations = spy(monkeypatch, NeighboursForm, "pattern")
    for least, is_approximated in ((201, False), (200, True)):
        monkeypatch.setattr(routes, "_COSTLY_BLOCK", least)
        fit = sparselmm.fit("y ~ 1", data, residual="exponential(east, north, nugget=True)", method="ml")
        assert bool(approximations) == is_approximated
        assert fit.loglik >= highest
        assert_allclose(fit.loglik, profile(fit.residual_structure.range, fit.residual_structure.nugget), rtol=1e-10)


@pytest.mark.parametrize("name", ["power, slope", "long, slope"])
def test_any_number_of_threads_gives_the_same_bits(name, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 50)
    at, tables = Chunk.at, []
    for count in (1, 2):
        used = set()
        monkeypatch.setattr(Chunk, "at", lambda *args, used=used: (used.add(threading.get_ident()), at(*args))[1])
        with threadpool_limits(count):
            tables.append(MODELS[name].fit().fixed_effects())
        assert (used == {threading.get_ident()}) == (count == 1)
    assert tables[0].identical(tables[1])


def weak_process(variance, length, seed):
    """Noise with a faint process under it, which a sample of the subjects cannot see. Also its dense −2ℓ."""
    times, subjects = np.array([0, 0.3, 1, 2.5, 6, 15.0]), 15_000

    def V(theta):
        return theta[0] ** 2 + theta[1] ** 2 * np.exp(-gaps(times) / np.exp(theta[2])) + theta[3] ** 2 * np.eye(6)

    y = np.random.default_rng(seed).multivariate_normal(np.zeros(6), V([0, variance**0.5, np.log(length), 1]), subjects)
    squares = y.T @ y

    def deviance(theta):
        return subjects * np.linalg.slogdet(2 * np.pi * V(theta))[1] + np.vdot(np.linalg.inv(V(theta)), squares)

    return {"y": y.ravel(), "id": np.repeat(np.arange(subjects), 6), "t": np.tile(times, subjects)}, deviance


@pytest.mark.parametrize("residual", ["exponential(t | id) + independent()", "exponential(t | id, nugget=True)"])
@pytest.mark.parametrize(("variance", "length", "seed"), [(0, 1, 0), (0, 1, 1), (0.015, 0.5, 2), (0.012, 5, 3)])
def test_a_maximum_that_only_all_the_rows_show(variance, length, seed, residual):
    data, deviance = weak_process(variance, length, seed)
    starts = [[0.05, share, log_length, 1 - share**2] for log_length in range(-3, 4) for share in (0.1, 0.9)]
    highest = -min(optimize.minimize(deviance, start).fun for start in starts) / 2
    fit = sparselmm.fit("y ~ 0 + (1 | id)", data, residual=residual, method="ml")
    assert fit.loglik == pytest.approx(highest, abs=2e-3)


@pytest.mark.parametrize(("rows", "count"), [(2**15, 1), (2**15 + 4, 2), (2**17, 2), (2**17 + 4, 4)])
def test_the_number_of_chunks(rows, count):
    id = np.arange(rows) // 4
    y = np.random.default_rng(0).normal(size=rows) + id % 3
    fit = sparselmm.fit("y ~ 1 + (1 | id)", {"id": id, "y": y})
    assert len(fit.rows.chunks.members) == count
    assert fit.residual_structure.variance == pytest.approx(y.reshape(-1, 4).var(axis=1, ddof=1).mean())
