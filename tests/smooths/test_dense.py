"""Smooths against dense formulas, on a spline basis that is built here from its textbook definition."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, special

import sparselmm

K = 6
FORMULA = f"y ~ arm + s(t, k={K}, by=arm) + (1 | id)"
NEW = pd.DataFrame({"arm": list("ABAB"), "t": [-1.0, 2.2, 4.5, 9.0], "id": [0, 1, 2, 999], "visit": [-1, 8, 9, 0]})


@cache
def growth():
    random = np.random.default_rng(3)
    data = pd.DataFrame({"id": np.repeat(np.arange(24), 6), "visit": np.tile(np.arange(6), 24)})
    data["t"] = data["visit"] + random.uniform(0, 1, len(data))
    data["arm"] = np.where(data["id"] % 2, "B", "A")
    errors = random.multivariate_normal(np.zeros(6), 0.3 * linalg.toeplitz(0.5 ** np.arange(6)), 24).ravel()
    data["y"] = np.where(data["id"] % 2, np.sin(data["t"]), np.log(0.3 + data["t"])) + errors
    data["y"] += random.normal(size=24)[data["id"]]
    return data.sample(frac=0.9, random_state=0).reset_index(drop=True)


@cache
def fitted():
    return sparselmm.fit(FORMULA, growth(), residual="ar1(visit | id)")


def spline(fitted_x, k):
    """The function that gives a curve's penalised columns (Wood, 2017, section 5.3.1)."""
    knots = np.quantile(np.unique(fitted_x), np.linspace(0, 1, k))
    h = np.diff(knots)
    d = np.diff(np.diff(np.eye(k), axis=0) / h[:, None], axis=0)
    b = np.diag((h[:-1] + h[1:]) / 3) + np.diag(h[1:-1] / 6, 1) + np.diag(h[1:-1] / 6, -1)
    second = np.pad(np.linalg.solve(b, d), [(1, 1), (0, 0)])

    def row(x):
        j = np.clip(np.searchsorted(knots, x) - 1, 0, k - 2)
        left, right = x - knots[j], knots[j + 1] - x
        line = (right * np.eye(k)[j] + left * np.eye(k)[j + 1]) / h[j]
        bends = [(max(u, 0) ** 3 / h[j] - h[j] * u) / 6 for u in (right, left)]
        if left < 0:
            bends[0] = 0
        if right < 0:
            bends[1] = 0
        return line + bends[0] * second[j] + bends[1] * second[j + 1]

    on_rows = np.array([row(x) for x in fitted_x])
    centred = linalg.null_space(on_rows.sum(axis=0)[None])
    values, vectors = np.linalg.eigh(centred.T @ d.T @ np.linalg.solve(b, d) @ centred)
    root = centred @ vectors[:, 1:] / np.sqrt(values[1:])
    root /= np.sqrt(np.square(on_rows @ root).sum() / len(on_rows))
    return lambda xs: np.array([row(x) for x in xs]) @ root


def columns(rows):
    """[X, the penalised columns of arm A, those of arm B]."""
    t = growth()["t"].to_numpy()
    z, line = spline(t, K)(rows["t"]), (rows["t"].to_numpy() - t.mean()) / t.std()
    b = (rows["arm"] == "B").to_numpy(float)
    return np.column_stack([np.ones(len(rows)), b, line * (1 - b), line * b, z * (1 - b)[:, None], z * b[:, None]])


def around_the_mean(theta, first, second, errors=True):
    same = np.equal.outer(first["id"].to_numpy(), second["id"].to_numpy())
    lags = np.abs(np.subtract.outer(first["visit"].to_numpy(), second["visit"].to_numpy()))
    return same * (theta[0] + errors * theta[3] * theta[4] ** lags)


def estimates():
    return fitted().covariance_parameters()["estimate"].to_numpy()


def penalised_fit(theta):
    """The extended coefficients, their covariance, and the information without the penalty."""
    data = growth()
    c = columns(data)
    solved = np.linalg.solve(around_the_mean(theta, data, data), c)
    penalty = np.diag(np.r_[np.zeros(4), np.repeat(1 / theta[1:3], K - 2)])
    covariance = np.linalg.inv(c.T @ solved + penalty)
    return covariance @ solved.T @ data["y"].to_numpy(), covariance, c.T @ solved


def whole_v(theta):
    z = columns(growth())[:, 4:]
    return around_the_mean(theta, growth(), growth()) + z * np.repeat(theta[1:3], K - 2) @ z.T


def restricted_loglik(theta):
    x, y, v = columns(growth())[:, :4], growth()["y"].to_numpy(), whole_v(theta)
    solved = np.linalg.solve(v, x)
    r = y - x @ np.linalg.solve(x.T @ solved, solved.T @ y)
    logdets = np.linalg.slogdet(v)[1] + np.linalg.slogdet(x.T @ solved)[1]
    return -((len(y) - 4) * np.log(2 * np.pi) + logdets + r @ np.linalg.solve(v, r)) / 2


def differences(function, theta, step=1e-3):
    steps = np.diag(step * theta)
    return np.array([(function(theta + one) - function(theta - one)) / (2 * one.sum()) for one in steps])


def test_likelihood_and_effective_df():
    theta = estimates()
    assert_allclose(fitted().loglik, restricted_loglik(theta), atol=1e-8)
    assert_allclose(differences(restricted_loglik, theta) * theta, 0, atol=1e-3)
    _, covariance, information = penalised_fit(theta)
    shares = np.diag(covariance @ information)
    assert_allclose(fitted().smooths()["effective_df"], shares[2:4] + shares[4:].reshape(2, -1).sum(axis=1))
    assert_allclose(fitted().matrices().covariance.toarray(), whole_v(theta), atol=1e-9)


def test_population_predictions_with_satterthwaites_df():
    theta, rows = estimates(), columns(NEW)

    def variances(theta):
        return np.diag(rows @ penalised_fit(theta)[1] @ rows.T)

    found = fitted().predict(NEW, random=False)
    assert_allclose(found["estimate"], rows @ penalised_fit(theta)[0])
    assert_allclose(found["std_error"] ** 2, variances(theta))
    hessian = differences(lambda at: differences(restricted_loglik, at), theta)
    shrinkage = np.minimum(np.sqrt(2 * theta**2 / np.diag(np.linalg.inv(-hessian))), 1)  # to one df at least
    gradients = differences(variances, theta) * np.r_[1, shrinkage[1:3], 1, 1][:, None]
    df = 2 * variances(theta) ** 2 / np.diag(gradients.T @ np.linalg.solve(-hessian, gradients))
    assert_allclose((found["upper"] - found["estimate"]) / found["std_error"], special.stdtrit(df, 0.975), rtol=1e-3)


def test_means_slopes_and_curves():
    gamma, covariance, _ = penalised_fit(estimates())

    def at(arm, times):
        return columns(pd.DataFrame({"arm": arm, "t": times}))

    def check(found, rows):
        assert_allclose(found["estimate"].to_numpy().ravel(), rows @ gamma, atol=1e-6)
        assert_allclose(found["std_error"].to_numpy().ravel() ** 2, np.diag(rows @ covariance @ rows.T), rtol=1e-5)

    times = np.array([0.5, 3.0, 7.0])
    gaps = fitted().marginal_means("t", at={"t": times}, difference="arm")
    check(gaps, at("A", times) - at("B", times))
    check(fitted().contrast(gaps["L"]), at("A", times) - at("B", times))
    check(fitted().marginal_means("t", at={"t": times}), (at("A", times) + at("B", times)) / 2)
    slopes = fitted().marginal_means("t", at={"t": times, "arm": "B"}, slope="t")
    check(slopes, (at("B", times + 1e-5) - at("B", times - 1e-5)) / 2e-5)
    curve = fitted().smooths(5).sel(smooth="s(t):arm[B]")
    grid = np.linspace(growth()["t"].min(), growth()["t"].max(), 5)
    assert_allclose(curve["x"], grid)
    check(curve, at("B", grid) * (np.arange(len(gamma)) > 1))


@pytest.mark.parametrize("errors", [False, True])
def test_predictions_and_forecasts_are_universal_kriging(errors):
    theta, data = estimates(), growth()
    old, new, g = columns(data), columns(NEW), np.repeat(theta[1:3], K - 2)
    across = around_the_mean(theta, NEW, data, errors) + new[:, 4:] * g @ old[:, 4:].T
    own = around_the_mean(theta, NEW, NEW, errors) + new[:, 4:] * g @ new[:, 4:].T
    bordered = np.block([[whole_v(theta), old[:, :4]], [old[:, :4].T, np.zeros((4, 4))]])
    right = np.hstack([across, new[:, :4]])
    weights = np.linalg.solve(bordered, right.T).T
    found = fitted().forecast(NEW) if errors else fitted().predict(NEW)
    assert_allclose(found["estimate"], weights[:, :-4] @ data["y"])
    assert_allclose(found["std_error"] ** 2, np.diag(own - weights @ right.T))


def test_a_history_does_not_replace_the_curves():
    theta, gamma = estimates(), penalised_fit(estimates())[0]
    history = growth().groupby("id").head(1)
    residuals = history["y"] - columns(history) @ gamma
    kriged = around_the_mean(theta, NEW, history) @ np.linalg.solve(around_the_mean(theta, history, history), residuals)
    assert_allclose(fitted().forecast(NEW, history)["estimate"], columns(NEW) @ gamma + kriged)


def test_the_curves_belong_to_the_mean():
    fit, theta, data = fitted(), estimates(), growth()
    mean = columns(data) @ penalised_fit(theta)[0]
    assert_allclose(fit.residuals("marginal"), data["y"] - mean, atol=1e-9)
    own = data[data["id"] == 3]
    assert_allclose(fit.marginal_covariance(3), around_the_mean(theta, own, own))
    assert_allclose(fit.icc(), [theta[0] / (theta[0] + theta[3])])
    assert_allclose(fit.r_squared()["marginal"], mean.var(ddof=1) / (mean.var(ddof=1) + theta[0] + theta[3]))
    effects = around_the_mean(theta, data, data, False) @ np.linalg.solve(
        around_the_mean(theta, data, data), data["y"] - mean
    )
    assert_allclose(fit.fitted(), mean + effects)
    assert_allclose(fit.random_effects()["estimate"].to_numpy()[data["id"], 0], effects)
    draws = fit.simulate(4000, seed=0)
    assert_allclose(draws.mean("draw"), mean, atol=0.08)
    assert_allclose(draws.var("draw").mean(), theta[0] + theta[3], rtol=0.03)


def test_kenward_roger():
    theta, x = estimates(), columns(growth())[:, :4]
    inverse, derivatives = np.linalg.inv(whole_v(theta)), differences(whole_v, theta, 1e-5)
    phi = np.linalg.inv(x.T @ inverse @ x)
    projection = inverse - inverse @ x @ phi @ x.T @ inverse
    weights = np.linalg.inv(np.einsum("iab,jba->ij", projection @ derivatives, projection @ derivatives) / 2)
    moved = derivatives @ inverse @ x
    adjusted = phi + 2 * phi @ np.einsum("ij,iap,jaq->pq", weights, moved, projection @ moved) @ phi
    options = {"df": "kenward_roger", "information": "expected"}
    table = fitted().fixed_effects(**options)
    assert_allclose(table["std_error"] ** 2, np.diag(adjusted), rtol=1e-5)
    extended = fitted().contrast({"arm[T.B]": 1}, **options)
    assert_allclose([extended["std_error"], extended["df"]], [table["std_error"][1], table["df"][1]], rtol=1e-4)


def test_under_quadrature_the_curve_is_the_mode_with_the_subjects_integrated_out():
    random = np.random.default_rng(0)
    ids, t = np.repeat(np.arange(150), 3), random.uniform(0, 6, 450)
    y = random.random(450) < special.expit(2 * np.sin(t) + 2 * random.normal(size=150)[ids])
    fit = sparselmm.fit("y ~ s(t, k=5) + (1 | id)", {"y": y.astype(int), "t": t, "id": ids}, family="binomial")
    of_subjects, of_curve = fit.covariance_parameters()["estimate"].to_numpy()
    line = fit.coef.to_numpy() @ [np.ones(450), (t - t.mean()) / t.std()]
    z = spline(t, 5)(t)
    nodes, weights = special.roots_hermitenorm(60)

    def minus_log_density(effects):
        eta = (line + z @ effects)[:, None] + np.sqrt(of_subjects) * nodes
        by_subject = special.log_expit(np.where(y[:, None], eta, -eta)).reshape(150, 3, -1).sum(axis=1)
        return effects @ effects / (2 * of_curve) - special.logsumexp(by_subject, b=weights, axis=1).sum()

    mode = optimize.minimize(minus_log_density, np.zeros(3)).x
    assert fit.nodes > 1
    assert_allclose(fit.predict({"t": t}, random=False, scale="link")["estimate"], line + z @ mode, atol=5e-3)
    assert_allclose(fit.predict({"t": t, "id": ids})["estimate"], fit.fitted(), atol=1e-7)
    averaged = special.expit((line + z @ mode)[0] + np.sqrt(of_subjects) * nodes) @ weights / weights.sum()
    assert_allclose(fit.marginal_means(at={"t": t[0]}, population=True)["estimate"], averaged, atol=1e-3)


def test_the_higher_of_two_maxima():
    """A gentle trend is one maximum, and a curve that follows the fast wave too is another."""
    x = np.linspace(0, 1, 120)
    y = 4 * (x - 0.5) ** 2 + 0.45 * np.sin(50 * x) + np.random.default_rng(1).normal(0, 0.4, 120)
    z, fixed = spline(x, 30)(x), np.column_stack([np.ones(120), (x - x.mean()) / x.std()])
    contrasts = linalg.null_space(fixed.T)
    values, vectors = np.linalg.eigh(contrasts.T @ z @ z.T @ contrasts)
    variances = 1 + np.logspace(-3, 6, 3000)[:, None] * values
    scales = np.mean((y @ contrasts @ vectors) ** 2 / variances, axis=1)
    profile = -(118 * np.log(2 * np.pi * np.e * scales) + np.log(variances).sum(axis=1)) / 2 - np.log(120)
    assert np.sum(np.diff(np.sign(np.diff(profile))) < 0) == 2
    assert_allclose(sparselmm.fit("y ~ s(x, k=30)", {"x": x, "y": y}).loglik, profile.max(), atol=1e-3)


def test_beside_correlated_levels():
    """Serial effects with independent errors are serial errors with a nugget."""
    data = growth().assign(y=growth()["y"] + np.random.default_rng(0).normal(0, 0.6, len(growth())))
    as_k = sparselmm.fit("y ~ s(t) + (1 | ar1(visit | id))", data)
    as_r = sparselmm.fit("y ~ s(t)", data, residual="ar1(visit | id, nugget=True)")
    assert_allclose(as_k.loglik, as_r.loglik, atol=1e-7)
    for column in ("estimate", "std_error", "df", "effective_df"):
        assert_allclose(as_k.smooths()[column], as_r.smooths()[column], rtol=1e-3, atol=1e-5)
    for column in ("estimate", "std_error"):
        assert_allclose(as_k.forecast(NEW)[column], as_r.forecast(NEW)[column], rtol=1e-4)
    assert_allclose(as_k.matrices().covariance.toarray(), as_r.matrices().covariance.toarray(), atol=1e-4)
