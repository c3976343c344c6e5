"""A joint test belongs to its hypothesis, and not to the labels or the coding of the factors."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sparselmm

OPTIONS = [
    {"df": "satterthwaite"},
    {"df": "satterthwaite", "information": "expected"},
    {"df": "kenward_roger"},
    {"df": "between_within"},
    {"covariance": "empirical"},
    {"covariance": "bias_reduced"},
    {"covariance": "jackknife"},
]


def trial(between):
    random, (who, visit) = np.random.default_rng(1), np.divmod(np.arange(21 * 4), 4)
    errors = random.normal(size=(21, 4))
    y = (errors + between * errors.mean(axis=1, keepdims=True)).ravel() * np.sqrt(1 + visit)
    data = pd.DataFrame({"id": who, "v": visit, "arm": np.array(list("ABC"))[who % 3], "y": y})
    return data.assign(w=np.array(list("pqrs"))[visit])[random.random(len(y)) < 0.85]


@pytest.mark.parametrize(
    ("term", "residual", "between"),
    [("", "unstructured(v | id)", 2), ("+ (1 | id)", None, 2), ("+ (1 | id)", None, -0.8)],
    ids=["unstructured", "intercept", "a variance of zero"],
)
def test_labels_and_the_order_of_terms_do_not_matter(term, residual, between):
    data = trial(between)
    renamed = data.replace({"w": dict(zip("pqrs", "dbca", strict=True)), "arm": {"A": "Z"}})
    first = sparselmm.fit(f"y ~ arm * w {term}", data, residual=residual)
    second = sparselmm.fit(f"y ~ w * arm {term}", renamed, residual=residual)
    assert first.singular == (between < 0)
    for options in OPTIONS:
        found = first.anova(**options).to_dataarray()
        assert_allclose(second.anova(**options).sel(effect=["arm", "w", "w:arm"]).to_dataarray(), found, 1e-4)


def test_a_term_has_the_mean_of_its_directions():
    fit, random = sparselmm.fit("y ~ w", trial(2), residual="diagonal(w)"), np.random.default_rng(0)
    whitener = np.linalg.inv(np.linalg.cholesky(fit.coef_covariance.values[1:, 1:]))
    directions = np.pad(random.normal(size=(20_000, 3)) @ whitener, [(0, 0), (1, 0)])
    each = fit.contrast(directions).df
    assert each.max() > 1.5 * each.min()
    assert_allclose(1 / fit.anova().den_df, (1 / each).mean(), rtol=0.005)
