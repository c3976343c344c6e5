"""Blocks of several sizes that share a stack, padded to the longest, against the dense formulas."""

import numpy as np
import pandas as pd
import pytest
from models import MODELS, assert_derivatives, assert_effects, assert_maximum, cohort, model, statements
from numpy.testing import assert_allclose
from oracle import Matrix, gaps, known, same, scalar
from scipy import stats

import sparselmm
from sparselmm.covariance import CovarianceStructure, Length, Variance
from sparselmm.engine.operators import stacks


def sizes_of_stacks(fit):
    (chunk,) = fit.rows.chunks.members
    return [stack.size for stack in chunk.w_pattern.stacks]


@pytest.mark.parametrize("most_padding", [0, 40, 10**6])
@pytest.mark.parametrize("name", ["dense, slope", "dense, crossed", "shared, slash", "unstructured, rater"])
def test_any_amount_of_padding_gives_the_dense_formulas(name, most_padding, monkeypatch):
    monkeypatch.setattr(stacks, "_MOST_PADDING", most_padding)
    fit = MODELS[name].fit()
    oracle = MODELS[name].oracle(fit)
    sizes = sorted(set(MODELS[name].data.id.value_counts()))
    assert sizes_of_stacks(fit) == {0: sizes, 40: sizes[1:], 10**6: sizes[-1:]}[most_padding]
    assert_allclose(fit.loglik, oracle.loglik, rtol=1e-10)
    assert_maximum(oracle)
    assert_derivatives(fit, oracle)
    assert_effects(fit, oracle)


@pytest.mark.parametrize(("short", "sizes"), [(357, [4]), (358, [3, 4])])
def test_blocks_are_padded_only_while_that_is_cheap(short, sizes):
    """Each block of three rows would gain seven entries."""
    random, id = np.random.default_rng(0), np.repeat(np.arange(short + 5), [3] * short + [4] * 5)
    data = {"id": id, "t": random.random(len(id)), "y": random.normal(size=len(id))}
    fit = sparselmm.fit("y ~ 0", data, residual="rational_quadratic(t | id, range=0.01)", method="ml")
    assert sizes_of_stacks(fit) == sizes
    V = fit.residual_structure.variance * same(id) / (1 + (gaps(data["t"]) / 0.01) ** 2)
    assert_allclose(fit.loglik, stats.multivariate_normal(cov=V).logpdf(data["y"]))


def test_a_stack_that_would_be_too_large_is_divided(monkeypatch):
    monkeypatch.setattr(stacks, "_MOST_ENTRIES", 10 * 6**2)
    fit = MODELS["dense, crossed"].fit()
    oracle = MODELS["dense, crossed"].oracle(fit)
    assert len(sizes_of_stacks(fit)) == 4  # for 32 subjects
    assert_allclose(fit.loglik, oracle.loglik, rtol=1e-10)
    assert_derivatives(fit, oracle)


class Wave(CovarianceStructure):
    """It has no value for two rows at one time, which is what a block's padding looks like."""

    variance = Variance()
    range = Length(0.3)

    def covariance(self, points):
        x = points.distance / self.range
        return self.variance * np.where(points.identity == 1, 1, 0.8 * np.sin(x) / x)


def test_a_structure_need_have_no_value_on_the_padding():
    data, terms, _ = statements(cohort())
    wave = Matrix(lambda reach: 0.8 * np.sinc(gaps(data.t) / reach / np.pi) + 0.2 * np.eye(len(data)), (0.4,))
    stated = model(data, terms["rater"], (Wave().on("t | id"), scalar(1) * wave * known(same(data.id))))
    fit = stated.fit()
    assert len(sizes_of_stacks(fit)) == 1
    assert_allclose(fit.loglik, stated.oracle(fit).loglik, rtol=1e-10)
    assert_maximum(stated.oracle(fit))


def test_a_padded_block_is_not_taken_for_one_with_a_repeated_time():
    random = np.random.default_rng(0)
    times = [[0, 1], [0, 1, 1]] * 20
    data = pd.DataFrame({"id": np.repeat(np.arange(40), list(map(len, times))), "t": np.concatenate(times)})
    data["y"] = random.normal(size=40)[data.id] + random.normal(size=len(data))
    fit = sparselmm.fit("y ~ 0", data, residual="gaussian(t | id, range=2.0, nugget=0.4)", method="ml")
    correlations = 0.6 * np.exp(-((gaps(data.t) / 2) ** 2)) + 0.4 * np.eye(len(data))
    V = fit.residual_structure.variance * correlations * same(data.id)
    assert_allclose(fit.loglik, stats.multivariate_normal(cov=V).logpdf(data.y))


@pytest.mark.parametrize("reach", [1.0, 300.0])
def test_correlated_levels_in_padded_blocks(reach):
    """At the longer range K is singular to rounding, and its root comes from its eigenvectors."""
    random, data = np.random.default_rng(0), cohort(dropout=True)
    K = np.exp(-((gaps(data.t) / reach) ** 2)) * same(data.id)
    data["y"] = random.multivariate_normal(np.zeros(len(data)), 2 * K + np.eye(len(data)))
    fit = sparselmm.fit(f"y ~ 0 + (1 | gaussian(t | id, range={reach}))", data, method="ml")
    variance, noise = fit.covariance_parameters().estimate.values
    V = variance * K + noise * np.eye(len(data))
    assert_allclose(fit.loglik, stats.multivariate_normal(cov=V).logpdf(data.y))
    solved = np.linalg.solve(V, data.y)
    assert_allclose(solved @ K @ solved, np.trace(np.linalg.solve(V, K)), rtol=1e-5)
    assert_allclose(fit.fitted(), variance * K @ solved, atol=1e-7)
