"""Degrees of freedom and sandwiches for fits that are not Gaussian."""

import numpy as np
import pandas as pd
import pytest
from laws import LAWS, estimates
from numpy.testing import assert_allclose
from scipy import special, stats
from textbook import fit, gradient, laplace, study

import sparselmm


def balanced(clusters):
    random = np.random.default_rng(clusters)
    cluster = np.repeat(np.arange(clusters), 12)
    y = 2 * random.normal(size=clusters)[cluster] + random.normal(size=len(cluster))
    return pd.DataFrame({"cluster": cluster, "arm": cluster % 2, "y": y, "side": 0})


@pytest.mark.parametrize("clusters", [4, 8, 30])
def test_equal_gaussian_clusters_get_the_exact_interval(clusters):
    data = balanced(clusters)
    means = data.groupby("cluster").mean()
    exact = stats.ttest_ind(means.y[means.arm == 1], means.y[means.arm == 0]).confidence_interval()
    found = sparselmm.fit("y ~ arm + (1 | cluster)", data, censored="side").fixed_effects().sel(term="arm")
    assert_allclose([found.lower, found.upper], exact, atol=2e-3 * (exact.high - exact.low))


def test_a_gaussian_regression_gets_the_exact_interval():
    data = balanced(8)[::10]
    exact = stats.ttest_ind(data.y[data.arm == 1], data.y[data.arm == 0]).confidence_interval()
    found = sparselmm.fit("y ~ arm", data, censored="side").fixed_effects().sel(term="arm")
    assert_allclose([found.lower, found.upper], exact, rtol=1e-4)


def test_a_variance_of_zero_counts_with_half_its_uncertainty():
    data = balanced(8)
    data["y"] -= data.groupby("cluster").y.transform("mean")
    found = sparselmm.fit("y ~ arm + (1 | cluster)", data.assign(y=data.y.round()), family="ordinal")
    assert found.singular
    assert found.fixed_effects().df.item() == pytest.approx(16, rel=0.2)


def test_a_table_of_counts_has_the_df_of_its_trials():
    table = {"arm": [0, 0, 1, 1], "y": [30, 35, 50, 44], "n": [100] * 4}
    found = sparselmm.fit("y ~ arm", table, family="binomial", trials="n")
    assert_allclose(found.fixed_effects().df, 398)
    assert np.isinf(found.fixed_effects(df="asymptotic").df).all()


def test_a_joint_test_does_not_depend_on_the_reference_level():
    data = study("poisson", 12).assign(group=lambda rows: np.array(list("abc"))[rows.id % 3])
    first, second = (
        fit("y ~ group + (1 | id)", rows, "poisson").anova() for rows in (data, data.replace({"group": {"a": "z"}}))
    )
    assert 2 < first.den_df < 9
    assert_allclose(first.to_dataarray(), second.to_dataarray(), rtol=1e-4)


@pytest.mark.parametrize(("covariance", "power"), [("empirical", 0), ("bias_reduced", 0.5), ("jackknife", 1)])
def test_a_sandwich_with_no_random_term_is_that_of_the_weighted_regression(covariance, power):
    data = study("logit")
    found = fit("y ~ x + t", data, covariance=covariance, cluster="site")
    x = np.column_stack([np.ones(len(data)), data.x, data.t])
    mean = special.expit(x @ found.coef.values)
    deviations = np.sqrt(mean * (1 - mean))
    whitened, residuals = x * deviations[:, None], (data.y.to_numpy() - mean) / deviations
    bread = np.linalg.inv(whitened.T @ whitened)
    scores = []
    for rows in data.groupby("site").indices.values():
        values, axes = np.linalg.eigh(np.eye(len(rows)) - whitened[rows] @ bread @ whitened[rows].T)
        scores.append(bread @ whitened[rows].T @ (axes * values**-power) @ axes.T @ residuals[rows])
    assert_allclose(found.fixed_effects().std_error, np.linalg.norm(scores, axis=0), rtol=1e-5)
    assert np.all(found.fixed_effects().df < 6)


def test_the_sandwich_of_a_nested_laplace_fit_has_the_sites_whole_scores():
    data = study("poisson", 24)
    data["y"] += data.site
    found = fit("y ~ x + (1 | site) + (1 | id)", data, "poisson", nodes=1)

    def by_site(at):
        def loads(rows):
            return np.column_stack([np.sqrt(at[2]) + 0 * rows.x, np.sqrt(at[3]) * pd.get_dummies(rows.id)])

        return np.array([laplace("poisson", rows, at[:2], loads(rows))[0] for _, rows in data.groupby("site")])

    at = estimates(found)
    hessian = gradient(lambda at: gradient(by_site, at, 1e-3).sum(axis=1), at, 1e-3)
    expected = np.linalg.norm(np.linalg.solve(hessian, gradient(by_site, at, 1e-3)), axis=1)[:2]
    assert_allclose(found.fixed_effects(covariance="empirical").std_error, expected, rtol=5e-3)


def test_population_means_average_over_slopes_and_other_factors():
    law = LAWS["inflated Poisson"]
    data = law.study().assign(arm=lambda rows: np.where(rows.id % 2, "a", "b"), late=lambda rows: rows.w > 0)
    found = law.fit(data, "arm + (1 + C(late) | id)", zero_inflation="~ arm", nodes=5)
    beta, gamma = found.coef.to_series(), found.fixed_effects(part="zero").estimate.values
    g = found.random_covariance().values
    eta = beta["Intercept"] + beta["x"] * data.x.mean() + np.array([0, beta["arm[T.b]"]])
    expected = np.exp(eta) * np.exp([g[0, 0] / 2, g.sum() / 2]).mean() * special.expit(-gamma.cumsum())
    assert_allclose(found.marginal_means("arm", population=True).estimate, expected)
    ratio = found.marginal_means(difference="arm", scale="response")
    assert_allclose(ratio.estimate, expected[0] / expected[1])
    assert ratio.attrs["kind"] == "mean ratio"
