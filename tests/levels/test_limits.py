"""K at the ends of its range, where its precision has no bound; and matrices under which variances have two maxima."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sparselmm


def stepped_wedge(clusters, periods, rows, seed):
    random = np.random.default_rng(seed)
    cluster, period, _ = np.indices((clusters, periods, rows)).reshape(3, -1)
    frame = pd.DataFrame({"cluster": cluster, "period": period, "treated": 1.0 * (period > cluster % 4 * periods / 5)})
    return frame, random.normal(size=clusters)[cluster], random


@pytest.mark.parametrize("structure", ["ar1", "exponential", "gaussian"])
@pytest.mark.parametrize(("design", "deviation"), [((8, 5, 10, 6), 0.3), ((8, 5, 3, 5), 5), ((10, 20, 1, 2), 3)])
def test_a_correlation_of_one_is_a_random_intercept(design, deviation, structure):
    frame, effects, random = stepped_wedge(*design)
    frame["y"] = deviation * effects + random.normal(size=len(frame))
    plain = sparselmm.fit("y ~ treated + (1 | cluster)", frame)
    fit = sparselmm.fit(f"y ~ treated + (1 | {structure}(period | cluster))", frame)
    assert_allclose(fit.loglik, plain.loglik, rtol=0, atol=1e-4)
    assert_allclose(fit.fixed_effects().std_error, plain.fixed_effects().std_error, rtol=1e-3)
    assert_allclose(fit.fixed_effects().df, plain.fixed_effects().df, rtol=0.05)


@pytest.mark.parametrize("structure", ["ar1", "exponential"])
def test_so_it_is_for_counts_and_they_are_saved(structure, tmp_path):
    pytest.importorskip("h5netcdf")
    random = np.random.default_rng(3)
    cluster, period = np.indices((10, 12)).reshape(2, -1)
    counts = random.poisson(np.exp(2 + random.normal(size=10)[cluster]))
    frame = pd.DataFrame({"cluster": cluster, "period": period, "treated": 1.0 * (period > cluster), "y": counts})
    plain = sparselmm.fit("y ~ treated + (1 | cluster)", frame, family="poisson", nodes=1)
    sparselmm.fit(f"y ~ treated + (1 | {structure}(period | cluster))", frame, family="poisson").save(tmp_path / "f.nc")
    assert_allclose(sparselmm.load(tmp_path / "f.nc").fixed_effects().df, plain.fixed_effects().df, rtol=0.05)


@pytest.mark.parametrize("gap", [1e-8, 1e-14])
@pytest.mark.parametrize("k", ["gaussian(t | id, neighbours=5)", "brownian(t | id)", "exponential(t | id)"])
def test_times_that_all_but_coincide_are_as_one(k, gap):
    random = np.random.default_rng(1)
    subject, visit = np.indices((12, 8)).reshape(2, -1)
    times = visit + random.uniform(0, 0.8, 96)
    root = np.linalg.cholesky((subject[:, None] == subject) * np.exp(-np.abs(times[:, None] - times) / 3))
    y = root @ random.normal(size=96) + 0.6 * random.normal(size=96)

    def fitted(gap):
        moved = np.where(visit == 1, np.roll(times, 1) + gap, times)
        return sparselmm.fit(f"y ~ 1 + (1 | {k})", {"id": subject, "t": moved, "y": y})

    apart, together = fitted(gap), fitted(0)
    assert_allclose(apart.loglik, together.loglik, rtol=0, atol=1e-4)
    assert_allclose(apart.fixed_effects().df, together.fixed_effects().df, rtol=0.01)


@pytest.mark.parametrize("structure", ["ar1", "exponential"])
def test_an_endless_range_is_a_boundary_of_a_comparison(structure):
    frame, effects, random = stepped_wedge(15, 5, 4, seed=3)
    frame["y"] = effects + 0.4 * random.normal(size=(15, 5))[frame.cluster, frame.period] + random.normal(size=300)
    fits = [sparselmm.fit(f"y ~ 1 + (1 | {k})", frame) for k in ("cluster", f"{structure}(period | cluster)")]
    assert sparselmm.compare(*fits).reference.values[-1] == "½χ²(0) + ½χ²(1)"


@pytest.mark.parametrize("as_residual", [False, True])
@pytest.mark.parametrize("seed", [17, 54, 68])
def test_the_higher_of_two_heritabilities_is_found(seed, as_residual):
    """A coalescent tree, and a trait that forgets all but its closest relatives."""
    random, size = np.random.default_rng(seed), 40
    clades, depths, height = [[tip] for tip in range(size)], np.zeros((size, size)), 0
    while len(clades) > 1:
        height += random.exponential(2 / len(clades) / (len(clades) - 1))
        one, other = sorted(random.choice(len(clades), 2, replace=False))
        depths[np.ix_(clades[one], clades[other])] = depths[np.ix_(clades[other], clades[one])] = height
        clades[one] += clades.pop(other)
    shared = 1 - depths / height
    trait = np.exp(-depths / height * random.choice([10, 30, 100])) + 1e-9 * np.eye(size)
    y = np.linalg.cholesky(trait) @ random.normal(size=size)
    X = np.column_stack([np.ones(size), np.linalg.eigh(shared)[1][:, -2] + 0.1 * random.normal(size=size)])

    def restricted(share):
        V = share * shared + (1 - share) * np.eye(size)
        information, loads = X.T @ np.linalg.solve(V, X), X.T @ np.linalg.solve(V, y)
        variance = (y @ np.linalg.solve(V, y) - loads @ np.linalg.solve(information, loads)) / (size - 2)
        determinants = np.linalg.slogdet(V)[1] + np.linalg.slogdet(information)[1]
        return -((size - 2) * (np.log(2 * np.pi * variance) + 1) + determinants) / 2

    data, context = {"tip": np.arange(size), "x": X[:, 1], "y": y}, {"K": (shared, np.arange(size))}
    if as_residual:
        fit = sparselmm.fit("y ~ x", data, residual="known(tip, covariance=K) + independent()", context=context)
    else:
        fit = sparselmm.fit("y ~ x + (1 | known(tip, covariance=K))", data, context=context)
    assert_allclose(fit.loglik, max(map(restricted, 1 - np.logspace(-5, 0, 200))), rtol=0, atol=1e-3)


def test_a_smooth_kernel_with_neighbours_reaches_a_random_intercept():
    random = np.random.default_rng(0)
    cluster, t = np.indices((5, 80)).reshape(2, -1)
    data = {"cluster": cluster, "t": t, "y": random.normal(size=5)[cluster] + random.normal(size=400)}
    data["x"] = 1.0 * (t > 15 * cluster)
    plain = sparselmm.fit("y ~ x + (1 | cluster)", data)
    fit = sparselmm.fit("y ~ x + (1 | matern(t | cluster, smoothness=1.5, neighbours=5))", data)
    assert_allclose(fit.loglik, plain.loglik, rtol=0, atol=1e-3)
    assert_allclose(fit.fixed_effects().df, plain.fixed_effects().df, rtol=0.05)


def test_a_binary_series_whose_exact_maximum_is_far_off_is_refused():
    """By a forward filter the exact variance is 3.5. Laplace's approximation gives 0.54, and its error seems small."""
    random = np.random.default_rng(30)
    state = random.normal(size=(20, 15))
    for day in range(1, 15):
        state[:, day] = 0.9 * state[:, day - 1] + np.sqrt(1 - 0.9**2) * state[:, day]
    x = random.normal(size=(20, 15))
    y = random.binomial(1, 1 / (1 + np.exp(-0.5 * x - state)))
    subject, day = np.indices((20, 15)).reshape(2, -1)
    data = {"id": subject, "day": day, "x": x.ravel(), "y": y.ravel()}
    with pytest.raises(sparselmm.InputError, match="many times too low"):
        sparselmm.fit("y ~ x + (1 | ar1(day | id))", data, family="binomial")
    assert sparselmm.fit("y ~ x + (1 | ar1(day | id))", data, family="binomial", nodes=1).converged
