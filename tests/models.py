"""Models that between them take every path through the engine, each stated twice: as a call, and as dense formulas."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from oracle import (
    Covariance,
    Matrix,
    Oracle,
    Random,
    diagonal,
    differences,
    dispersion,
    exchangeable,
    gaps,
    known,
    nugget,
    power,
    same,
    scalar,
    scales,
    unstructured,
)

import sparselmm
from sparselmm import CovarianceStructure, register
from sparselmm.covariance import Correlation, Interval, Length, Variance
from sparselmm.linalg.solvers import choose_solver


@register("stable")
class Stable(CovarianceStructure):
    """cov(s, t) = variance * exp(-(|s - t| / reach) ** shape)"""

    variance = Variance()
    reach = Length()
    shape = Interval(0, 2)

    def covariance(self, points):
        return self.variance * np.exp(-((points.distance / self.reach) ** self.shape))


def second_order(first, second):
    """An AR(2)'s correlations up to lag 5, from its partial autocorrelations."""
    correlations = [1, first]
    for _ in range(4):
        correlations.append(first * (1 - second) * correlations[-1] + second * correlations[-2])
    return np.array(correlations)


class SecondOrder(CovarianceStructure):
    """Its inverse has bandwidth 2 where no visit is skipped."""

    variance = Variance()
    first = Correlation()
    second = Correlation()
    bandwidth = 2

    def covariance(self, points):
        return self.variance * second_order(self.first, self.second)[points.lag]


def cohort(subjects=32, seed=0, dropout=False):
    """Up to six visits `v` at irregular times `t`, in shuffled rows. The visits are also 2 outcomes × 3 occasions."""
    random = np.random.default_rng(seed)
    id, v = np.divmod(np.arange(6 * subjects), 6)
    n = len(id)
    columns = {
        "id": id,
        "v": v,
        "t": v + random.uniform(0, 0.8, n),
        "x": random.normal(size=n),
        "arm": id % 2,
        "site": id // 4,
        "half": v // 3,
        "rater": random.integers(9, size=n),
        "ward": id // 8 * 3 + random.integers(3, size=n),
        "outcome": v % 2,
        "occasion": v // 2,
        "w": random.uniform(0.3, 3, n),
        "shift": random.normal(size=n),
    }
    kept = v < random.choice([1, 2, 4, 6, 6, 6, 6], subjects)[id] if dropout else random.random(n) > 0.13
    kept &= (id > 0) | (v == 0)
    return pd.DataFrame(columns).iloc[random.permutation(np.flatnonzero(kept))].reset_index(drop=True)


@dataclass(frozen=True)
class Model:
    formula: str
    data: pd.DataFrame
    X: np.ndarray
    covariance: Covariance
    options: dict = field(default_factory=dict)
    order: tuple | None = ("v",)  # the columns that order a block's rows; None where that is left open
    offset: np.ndarray | float = 0.0

    def fit(self, **options):
        return sparselmm.fit(self.formula, self.data, **self.options | options)

    def oracle(self, fit):
        theta = np.nan_to_num(fit.covariance_parameters().estimate.values)
        return Oracle(self.data.y - self.offset, self.X, self.covariance, theta, fit.method)


def model(data, terms, residual, *, seed=1, fixed="t + x", order=("v",), **options):
    """`terms` and `residual` each pair the text for `fit` with the dense statement of the same thing."""
    X = np.column_stack([np.ones(len(data)), data.t, data.x])[:, : 0 if fixed == "0" else 3]
    covariance = Covariance(terms[1], residual[1])
    offset = data["shift"].values if "offset" in fixed else 0.0
    data = data.assign(y=X @ [2, 0.5, -1][: X.shape[1]] + offset + covariance.simulate(seed))
    formula = " + ".join(filter(None, [f"y ~ {fixed}", terms[0]]))
    return Model(formula, data, X, covariance, {"residual": residual[0], "subject": "id", **options}, order, offset)


def random_terms(d):
    one = np.ones(len(d))
    slope, outcomes = unstructured(2, 0.1, 0.3), [d.occasion == k for k in range(3)]

    def intercept(labels, variance=1.5):
        return Random(labels, [one], diagonal(variance))

    return {
        "none": ("", {}),
        "intercept": ("(1 | id)", {"id": intercept(d.id, 3)}),
        "vast": ("(1 | id)", {"id": intercept(d.id, 1e5)}),
        "slope": ("(1 + t | id)", {"id": Random(d.id, [one, d.t], slope)}),
        "slope only": ("(0 + x | id)", {"id": Random(d.id, [d.x], diagonal(1))}),
        "three": (
            "(1 + t + x | id)",
            {"id": Random(d.id, [one, d.t, d.x], unstructured(3, 0.1, 0.4, 0.2, 0, 1))},
        ),
        "double bar": ("(1 + t || id)", {"id": Random(d.id, [one, d.t], diagonal(2, 0.3))}),
        "two terms": (
            "(1 + t | id) + (0 + x | id)",
            {"id": Random(d.id, [one, d.t, d.x], slope | diagonal(1))},
        ),
        "exchangeable G": (
            "compound_symmetry(0 + factor(occasion) | id)",
            {"id": Random(d.id, outcomes, scalar(4) * exchangeable(3, 0.4))},
        ),
        "serial G": (
            "ar1(0 + factor(occasion) | id)",
            {"id": Random(d.id, outcomes, scalar(4) * power(range(3), -0.5))},
        ),
        "site": ("(1 | site)", {"site": intercept(d.site)}),
        "inside": ("(1 | id:half)", {"id:half": intercept(d.id.astype(str) + ":" + d.half.astype(str), 4)}),
        "nested": (
            "(1 | site) + (1 + t | id)",
            {"site": intercept(d.site, 6), "id": Random(d.id, [one, d.t], slope)},
        ),
        "slash": (
            "(1 | site/id)",
            {"site": intercept(d.site, 6), "site:id": intercept(d.site.astype(str) + ":" + d.id.astype(str), 3)},
        ),
        "rater": ("(1 | rater)", {"rater": intercept(d.rater)}),
        "crossed": (
            "(1 + x | rater) + (1 + t | id)",
            {"rater": Random(d.rater, [one, d.x], unstructured(2, 0.2, 1)), "id": Random(d.id, [one, d.t], slope)},
        ),
        "partly crossed": (
            "(1 | id) + (1 + x | ward) + (1 | rater)",
            {
                "id": intercept(d.id, 3),
                "ward": Random(d.ward, [one, d.x], unstructured(2, 0.2, 1)),
                "rater": intercept(d.rater),
            },
        ),
    }


def residuals(d):
    n, within, eye = len(d), known(same(d.id)), known(np.eye(len(d)))
    serial = scalar(1) * power(d.t, 0.4) * within
    stable = Matrix(lambda reach, shape: np.exp(-(((gaps(d.t) + 1e-300) / reach) ** shape)), (1.0, 1.2))
    pair = unstructured(1, 0.4, 2, levels=d.outcome)
    visits = (0.5 + np.diag(np.linspace(0.5, 1.5, 6)))[np.tril_indices(6)]

    def arm(k):
        return known(np.outer(d.arm == k, d.arm == k) * same(d.id))

    return {
        "independent": (None, scalar(1) * eye),
        "known": ("independent(variance=0.8)", known(0.8 * np.eye(n))),
        "diagonal": ("diagonal(occasion | id)", scales(d.occasion, 1, 2, 3) * eye),
        "independent by": ("independent(by=arm)", scales(d.arm, 1, 3) * eye),
        "power": ("spatial_power(t | id)", serial),
        "one series": ("spatial_power(clock)", scalar(1) * power(6 * d.id + d.t, 0.4)),
        "negative": ("ar1(v | id)", scalar(1) * power(d.v, -0.5) * within),
        "fixed rho": ("spatial_power(t | id, rho=0.3)", scalar(1) * known(0.3 ** gaps(d.t)) * within),
        "fixed variance": ("ar1(v | id, variance=1.3)", known(1.3) * power(d.v, 0.4) * within),
        "heterogeneous": (
            "ar1(v | id, heterogeneous=True)",
            power(d.v, 0.4) * scales(d.v, 2, 3, 2, 4, 3, 2) * within,
        ),
        "by": (
            "ar1(v | id, by=arm)",
            scalar(1) * power(d.v, 0.4) * arm(0) + scalar(2) * power(d.v, -0.4) * arm(1),
        ),
        "second order": (
            SecondOrder().on("v | id"),
            scalar(1) * Matrix(lambda *pacf: second_order(*pacf)[gaps(d.v)], (0.3, -0.5)) * within,
        ),
        "exchangeable": ("compound_symmetry(v | id)", scalar(1) * exchangeable(n, 0.4) * within),
        "repelling": ("compound_symmetry(1 | id)", scalar(1) * exchangeable(n, -0.1) * within),
        "unstructured": ("unstructured(v | id)", unstructured(*visits, levels=d.v) * within),
        "stable": ("stable(t | id)", scalar(1) * stable * within),
        "dense": (Stable(shape=1.5).on("t | id"), scalar(1) * Matrix(lambda r: stable([r, 1.5]), (1.0,)) * within),
        "shared": (
            Stable(shape=1.0).on("v | id"),
            scalar(1) * Matrix(lambda reach: np.exp(-gaps(d.v) / reach), (1.3,)) * within,
        ),
        "nugget": ("spatial_power(t | id, nugget=True)", scalar(2) * power(d.t, 0.7) * nugget(n, 0.3) * within),
        "fixed nugget": ("spatial_power(t | id, nugget=0.25)", serial * known(0.75 + 0.25 * np.eye(n))),
        "sum": ("spatial_power(t | id) + independent()", scalar(2) * power(d.t, 0.7) * within + scalar(1) * eye),
        "sum over nested groups": (
            "spatial_power(t | id) + compound_symmetry(1 | site, rho=0.9)",
            serial + scalar(1) * known((0.9 + 0.1 * np.eye(n)) * same(d.site)),
        ),
        "sum over crossed groups": (
            "ar1(v | id) + compound_symmetry(1 | ward, rho=0.8)",
            scalar(1) * power(d.v, 0.5) * within + scalar(1) * known((0.8 + 0.2 * np.eye(n)) * same(d.ward)),
        ),
        "product": ("unstructured(outcome | id) * ar1(occasion | id)", pair * power(d.occasion, 0.4) * within),
        "later matrix": (
            "ar1(occasion | id) * unstructured(outcome | id)",
            scalar(1) * power(d.occasion, 0.4) * Matrix(lambda *rest: pair([1, *rest]), (0.4, 2)) * within,
        ),
    }


def statements(data):
    data = data.assign(clock=6 * data.id + data.t)
    return data, random_terms(data), residuals(data)


def _table():
    data, terms, errors = statements(cohort())
    pairs = {
        "independent": [name for name in terms if name not in ("slope only", "site", "inside", "rater")],
        "known": ["crossed"],
        "diagonal": ["none", "slash"],
        "independent by": ["slope"],
        "power": ["none", "slope", "two terms", "exchangeable G", "inside", "nested", "crossed", "partly crossed"],
        "one series": ["rater"],
        "negative": ["double bar", "vast"],
        "fixed rho": ["slope"],
        "fixed variance": ["intercept"],
        "heterogeneous": ["site"],
        "by": ["intercept"],
        "exchangeable": ["none", "slope only"],
        "unstructured": ["rater"],
        "stable": ["none"],
        "dense": ["slope", "two terms", "serial G", "inside", "crossed", "partly crossed"],
        "shared": ["intercept", "double bar", "slash"],
        "nugget": ["none"],
        "fixed nugget": ["slope"],
        "sum": ["rater"],
    }
    table = {f"{r}, {g}": model(data, terms[g], errors[r]) for r, groups in pairs.items() for g in groups}
    for name, group, order in [
        ("repelling", "none", ()),
        ("sum over nested groups", "slope only", None),
        ("sum over crossed groups", "none", None),
        ("product", "site", ("outcome", "occasion")),
        ("later matrix", "none", ("v",)),
    ]:
        table[f"{name}, {group}"] = model(data, terms[group], errors[name], order=order)
    weighted, dispersed = known(np.outer(data.w, data.w) ** -0.5), dispersion([data.arm, data.t], 0.4, -0.1)
    for name in ("independent", "power", "shared"):
        text, R = errors[name]
        table[f"{name}, weights"] = model(data, terms["crossed"], (text, R * weighted), seed=2, weights="w")
        table[f"{name}, dispersion"] = model(
            data, terms["intercept"], (text, R * weighted * dispersed), weights="w", dispersion="~ arm + t"
        )
        table[f"{name}, no fixed effects"] = model(data, terms["slope"], errors[name], fixed="0")
    table["offset"] = model(data, terms["slope"], errors["power"], fixed="t + x + offset(shift)")
    data, terms, errors = statements(cohort(dropout=True))
    for group in ("none", "rater"):
        table[f"second order, {group}"] = model(data, terms[group], errors["second order"])
    return table | _long_series()


def first_order_arma(lags, phi, theta):
    first = (1 + phi * theta) * (phi + theta) / (1 + 2 * phi * theta + theta**2)
    return np.where(lags == 0, 1, first * phi ** np.maximum(lags - 1, 0))


def _long_series():
    """Eight series of about 42 rows each, which are a Markov process plus noise."""
    d = cohort(subjects=64, seed=1)
    d = d.assign(course=d.id // 8, region=d.id // 16, clock=d.id % 8 * 6 + d.t, day=d.id % 8 * 6 + d.v)
    d = d.assign(late=d.course % 2)
    one, eye, within = np.ones(len(d)), known(np.eye(len(d))), known(same(d.course))
    noisy = scalar(3) * power(d.clock, 0.8) * nugget(len(d), 0.3)
    lags = gaps(d.day)
    arma = scalar(2) * Matrix(lambda *c: first_order_arma(lags, *c), (0.6, 0.4)) * within
    walk = scalar(0.3) * known(np.minimum.outer(d.day.values, d.day.values)) * within + scalar(1) * eye
    late = [known(np.outer(d.late == k, d.late == k) * same(d.course)) for k in (0, 1)]
    scaled = known(np.outer(d.w, d.w) ** -0.5) * dispersion([d.x], 0.2)

    none = "", {}
    slope = "(1 + x | course)", {"course": Random(d.course, [one, d.x], unstructured(9, 0.2, 1))}
    nested = (
        "(1 | region) + (0 + x | course)",
        {
            "region": Random(d.region, [one], diagonal(9)),
            "course": Random(d.course, [d.x], diagonal(1)),
        },
    )
    rater = "(1 | rater)", {"rater": Random(d.rater, [one], diagonal(1.5))}
    text = "spatial_power(clock | course, nugget=True)"
    order = {"order": ("clock",)}
    return {
        "long, slope": model(d, slope, (text, noisy * within), **order),
        "long, rater": model(d, rater, (text, noisy * within), **order),
        "long, scaled": model(d, none, (text, noisy * within * scaled), weights="w", dispersion="~ x", **order),
        "long by, none": model(d, none, (text[:-1] + ", by=late)", noisy * late[0] + noisy * late[1]), **order),
        "long arma, nested": model(d, nested, ("arma(day | course)", arma), **order),
        "long walk, none": model(d, none, ("brownian(day | course) + independent()", walk), **order),
    }


MODELS = _table()


def fitted(name, method="reml", solver=None):
    """A fit, and the oracle at its estimates. Each process makes it once: see the grouping in conftest.py."""
    return _fitted(name, method, choose_solver(solver))


@cache
def _fitted(name, method, solver):
    fit = MODELS[name].fit(method=method, solver=solver)
    return fit, MODELS[name].oracle(fit)


def assert_effects(fit, oracle, rtol=1e-7):
    for name, term in oracle.covariance.random.items():
        found = fit.random_effects(name).sel({name: term.levels})
        mean, conditional, error, _ = oracle.effects(name)
        assert_allclose(found.estimate.values.ravel(), mean, rtol=rtol, atol=rtol)
        assert_allclose(found.conditional_sd.values.ravel() ** 2, conditional.diagonal(), rtol=rtol, atol=rtol / 100)
        assert_allclose(found.std_error.values.ravel() ** 2, error.diagonal(), rtol=rtol, atol=rtol / 100)


def assert_maximum(oracle):
    """Newton's next step would be far shorter than a standard error."""
    assert oracle.gradient @ np.linalg.solve(oracle.average_information, oracle.gradient) < 1e-8


def assert_same_fit(found, expected, rtol=1e-5):
    assert_allclose(found.loglik, expected.loglik, rtol=0, atol=1e-6)
    for name in ("estimate", "std_error", "df"):
        assert_allclose(
            found.fixed_effects()[name], expected.fixed_effects()[name], 10 * rtol if name == "df" else rtol, 1e-12
        )


def _objective(fit):
    """The one reach into the engine: the optimiser's vector at the fit, and a function of that vector.

    The function gives the value, less a constant; the parameters as they are reported; the gradient; and the average
    information.
    """
    optimum = fit.maximum.point

    def evaluate(unconstrained, what):
        point = optimum.likelihood(unconstrained)
        return {
            "value": lambda: point.value - optimum.value,
            "theta": lambda: point.model.parameters.reported(point.constrained),
            "gradient": lambda: point.gradient,
            "information": lambda: point.jacobian.T @ point.average_information @ point.jacobian,
        }[what]()

    return optimum.unconstrained, evaluate


def assert_derivatives(fit, oracle):
    unconstrained, evaluate = _objective(fit)
    unconstrained = unconstrained + np.random.default_rng(0).choice([-0.11, -0.07, 0.05, 0.13], len(unconstrained))
    there, gradient = oracle.at(evaluate(unconstrained, "theta")), evaluate(unconstrained, "gradient")
    derivatives, *jacobian = differences(lambda f: np.r_[evaluate(f, "value"), evaluate(f, "theta")], unconstrained).T
    jacobian, size = np.array(jacobian), np.abs(gradient).max()
    assert_allclose(evaluate(unconstrained, "value"), there.loglik - oracle.loglik, atol=1e-7)
    assert_allclose(gradient, derivatives, atol=1e-5 * size)
    assert_allclose(gradient, there.gradient @ jacobian, atol=1e-6 * size)
    information = jacobian.T @ there.average_information @ jacobian
    assert_allclose(evaluate(unconstrained, "information"), information, atol=1e-6 * information.max())
