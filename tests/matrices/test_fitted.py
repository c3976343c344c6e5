"""`fit.matrices()` assembles V and factorises it; the fit never does. The two must agree."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sparselmm
from sparselmm import InputError, MatrixModel


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(3)
    subject, visit = np.divmod(np.arange(200), 5)
    frame = pd.DataFrame({"id": subject, "visit": visit, "t": visit + rng.uniform(0, 0.8, 200)})
    frame["arm"], frame["rater"] = np.array(["A", "B"])[subject % 2], rng.choice(list("pqrstu"), 200)
    frame["w"], frame["seconds"] = rng.uniform(0.5, 2, 200), 1.7e9 + 1000 * frame.t
    serial = rng.normal(size=(40, 5)).cumsum(axis=1).ravel()
    frame["y"] = 2 * rng.normal(size=40)[subject] + rng.normal(size=40)[subject] * frame.t + serial
    frame["y"] += rng.normal(size=200) + (frame.rater < "s")
    # No subject is seen at both the first visit and the last.
    frame.loc[visit == 4 * (subject % 2), "y"] = np.nan
    frame.loc[7, "w"] = 0
    return frame.sample(frac=1, random_state=0)


MODELS = {
    "plain": ("y ~ t", {}),
    "slopes": ("y ~ t * arm + (1 + t | id)", {"method": "ml"}),
    "weights and dispersion": ("y ~ t + (1 | id)", {"weights": "w", "dispersion": "~ arm"}),
    "offset and aliasing": ("y ~ t + I(2 * t) + offset(w) + (1 + t || id)", {}),
    "crossed and banded": ("y ~ t + (1 + t | id) + (1 | rater)", {"residual": "ar1(visit | id)"}),
    "nested": ("y ~ t + (1 | arm/id)", {"residual": "diagonal(visit | id)"}),
    "sum": ("y ~ t + (1 | id)", {"residual": "spatial_power(t | id) + independent()"}),
    "singular R": ("y ~ t + (1 | id)", {"residual": "brownian(visit | id)"}),
    "strata": ("y ~ t + (1 | rater)", {"residual": "compound_symmetry(visit | id, by=arm)"}),
    "uninformed in R": ("y ~ t", {"residual": "unstructured(visit | id)"}),
    "uninformed in G": ("y ~ t + (0 + arm | id)", {}),
    "far origin": ("y ~ t + (1 + seconds | id)", {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_matrices_reproduce_the_fit(name, data, solver):
    formula, options = MODELS[name]
    fit = sparselmm.fit(formula, data, solver=solver, **options)
    model = fit.matrices()
    assert model.solver == solver
    assert model.loglik(data.y, fit.method) == pytest.approx(fit.loglik, abs=1e-7)
    found = model.gls(data.y.sort_index())
    assert list(found.term) == list(fit.coef.term)
    assert_allclose(found.estimate, fit.coef, rtol=1e-7)
    assert_allclose(found.covariance, fit.coef_covariance, rtol=1e-7, atol=1e-12)
    for group in model.effects.unique("group") if len(model.effects) else ():
        expected, own = fit.random_effects(group), model.effects.get_level_values("group") == group
        labels = [(group, level, term) for level in expected[group].values for term in expected.term.values]
        assert list(model.effects[own]) == labels
        blup, known = model.blup(data.y), model.conditional(data.y, fit.coef, covariance="diagonal")
        informed = expected.estimate.notnull().values.ravel()
        assert informed.mean() == (0.5 if name == "uninformed in G" else 1)
        for found, wanted in (
            (blup.estimate.sel(group=group).values, expected.estimate),
            (np.diag(blup.covariance)[own], expected.std_error**2),
            (known.variance.values[own], expected.conditional_sd**2),
        ):
            assert_allclose(found[informed], wanted.values.ravel()[informed], rtol=1e-6, atol=1e-9)
    if name != "far origin":  # where G in the data's units has too few digits left
        rebuilt = MatrixModel(model.X, model.Z, model.G, model.R, offset=model.offset, solver=solver)
        assert rebuilt.loglik(data.y[model.rows], fit.method) == pytest.approx(fit.loglik, abs=1e-7)


def test_the_matrices_are_in_the_units_of_the_data(data):
    fit = sparselmm.fit("y ~ t + (1 + t | id)", data, residual="ar1(visit | id)")
    model, used, structure = fit.matrices(), data.dropna(), fit.residual_structure
    x, same = np.column_stack([np.ones(len(used)), used.t]), np.equal.outer(*[used.id.to_numpy()] * 2)
    lags = np.abs(np.subtract.outer(*[used.visit.to_numpy()] * 2))
    assert list(model.rows) == list(model.X.obs) == list(used.index)
    assert_array_equal(model.X, x)
    assert_array_equal(model.Z.toarray(), (np.eye(40)[used.id][:, :, None] * x[:, None]).reshape(len(x), -1))
    assert_allclose(model.G.toarray(), np.kron(np.eye(40), fit.random_covariance()))
    assert_allclose(model.R.toarray(), same * structure.variance * structure.rho**lags)


def test_a_response_may_lie_on_the_grid_that_was_fitted(data):
    grid = sparselmm.to_grid(data[["id", "visit", "y", "t"]], "id", "visit")
    fit = sparselmm.fit("y ~ t + (1 | id)", grid)
    model = fit.matrices()
    assert set(model.X.coords) == {"obs", "id", "visit", "term"}
    for y in (grid.y, grid.y.T[::-1], data.dropna().set_index(["visit", "id"]).y, fit.fitted() + fit.residuals()):
        assert model.loglik(y) == pytest.approx(fit.loglik)
    with pytest.raises(InputError, match="y lies on"):
        model.loglik(grid.y.rename(id="person"))


def test_a_multiindex_and_groups_with_labels_of_different_kinds(data):
    data = data.assign(day=pd.to_datetime(data.visit, unit="D")).set_index(["id", "visit"], drop=False)
    fit = sparselmm.fit("y ~ t + (1 | id) + (1 | day) + (1 | rater)", data)
    for y in (data.y.sort_index(), fit.fitted() + fit.residuals()):
        found = fit.matrices().blup(y).estimate.sel(group="rater", level="q", term="Intercept")
        assert_allclose(found, fit.random_effects("rater").estimate.sel(rater="q", term="Intercept"))


def test_a_fit_whose_v_is_too_large_still_gives_its_other_matrices(monkeypatch):
    for module in ("linalg.resources", "matrices.assembled"):
        monkeypatch.setattr(f"sparselmm.{module}.memory_limit", lambda: 2**27)
    rows = np.arange(6000)
    data = {"site": rows % 3, "t": rows, "y": np.random.default_rng(0).normal(size=6000) + rows % 3}
    model = sparselmm.fit("y ~ 1 + (1 | site)", data).matrices()
    assert model.Z.shape == (6000, 3)
    with pytest.raises(InputError, match="V, with about 12,000,000 entries"):
        model.loglik(data["y"])
    with pytest.raises(InputError, match="R, with 36,000,000 entries"):
        sparselmm.fit("y ~ 1", data, residual="ar1(t)").matrices()
