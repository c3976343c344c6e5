"""How a residual covariance is stated, and how it comes back fitted."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import toeplitz
from scipy.stats import multivariate_normal

import sparselmm
from sparselmm import InputError, register
from sparselmm.covariance import AR1, ARMA, CompoundSymmetry, Exponential, Independent, Points, Toeplitz

APART = toeplitz([0, 2, 4, 6])


@pytest.fixture
def fit(teeth):
    return lambda residual: sparselmm.fit("distance ~ age", teeth, residual=residual, method="ml", subject="Subject")


@pytest.mark.parametrize(
    ("text", "stated"),
    [
        ("exponential(age | Subject, range=3)", Exponential(range=3).on("age | Subject")),
        (" exponential ( age|Subject , nugget = TRUE ) ", Exponential().on("age | Subject", nugget=True)),
        ("arma(factor(age) | Subject, p=2)", ARMA(p=2).on("factor(age) | Subject")),
        ("toeplitz(age | Subject, by=Sex)", Toeplitz(by="Sex").on("age | Subject")),
        ("ar1(age | Subject) + independent()", AR1().on("age | Subject") + Independent().on("")),
        (
            "ar1(age | Subject) * (compound_symmetry(1 | Subject, rho=0.8))",
            AR1().on("age | Subject") * CompoundSymmetry(rho=0.8).on("1 | Subject"),
        ),
    ],
)
def test_text_and_objects_state_the_same_model(fit, text, stated):
    assert fit(text).loglik == fit(stated).loglik == fit(str(stated)).loglik


@pytest.mark.parametrize(
    ("residual", "message"),
    [
        ("toeplits(age | Subject)", "Did you mean 'toeplitz'"),
        ("toeplitz", r"name\(coordinates \| group\)"),
        ("toeplitz(age | Subject", "brackets"),
        ("toeplitz(age | Subject) +", "Cannot read"),
        ("toeplitz(age | Subject | Sex)", "one group"),
        ("toeplitz(1 | Subject)", "needs a column"),
        ("exponential(age | Subject, rang=3)", "Did you mean 'range'"),
        ("exponential(age | Subject, range=3, range=4)", "twice"),
        ("exponential(age | Subject, range=long)", "must be a number"),
        ("exponential(age | Subject, range=-1)", "outside its range"),
        ("antedependence(age | Subject, rho=[0.1, 0.2])", r"shape \(3,\)"),
        ("diagonal(age | Subject, heterogeneous=True)", "already has one variance"),
        (Exponential(), r"\.on\("),
    ],
)
def test_mistakes_are_named(fit, residual, message):
    with pytest.raises(InputError, match=message):
        fit(residual)


@pytest.mark.parametrize(
    ("residual", "correlations"),
    [
        ("exponential(age | Subject, variance=5, range=4)", np.exp(-APART[0] / 4)),
        ("exponential(age | Subject, variance=5, range=4, nugget=0.25)", [1, *0.75 * np.exp(-APART[0, 1:] / 4)]),
        ("toeplitz(age | Subject, variance=5, rho=[0.5, 0.4, -0.1])", [1, 0.5, 0.4, -0.1]),
        ("antedependence(age | Subject, variance=5, rho=-0.5)", [1, -0.5, 0.25, -0.125]),
        ("arma(factor(age) | Subject, variance=5, q=1, theta=0.5)", [1, 0.4, 0, 0]),
    ],
)
def test_fixed_parameters_are_used_and_not_counted(fit, teeth, residual, correlations):
    found = fit(residual)
    errors = (teeth["distance"] - found.fitted().values).to_numpy().reshape(-1, 4)
    assert found.n_covariance_parameters == 0
    assert found.loglik == pytest.approx(multivariate_normal(cov=5 * toeplitz(correlations)).logpdf(errors).sum())


def exponential(structure):
    deviations = np.sqrt(np.broadcast_to(structure.variance, 4))
    return np.outer(deviations, deviations) * np.exp(-APART / structure.range)


@pytest.mark.parametrize(
    ("residual", "rebuilt"),
    [
        ("exponential(age | Subject)", exponential),
        ("exponential(age | Subject, range=3)", exponential),
        ("exponential(age | Subject, heterogeneous=True)", exponential),
        ("exponential(age | Subject, nugget=True)", lambda s: exponential(s) * np.where(APART, 1 - s.nugget, 1)),
        ("exponential(age | Subject, by=Sex)", lambda s: exponential(s["Female"])),
        (
            "exponential(age | Subject) + independent()",
            lambda s: exponential(s.parts[0]) + s.parts[1].variance * np.eye(4),
        ),
        (
            "exponential(age | Subject, range=30) * compound_symmetry(1 | Subject)",
            lambda s: exponential(s.parts[0]) * s.parts[1].variance * np.where(APART, s.parts[1].rho, 1),
        ),
        ("toeplitz(age | Subject)", lambda s: s.covariance(Points(APART[:1, :, None]))[0]),
    ],
)
def test_the_fitted_structure_holds_all_of_r(fit, residual, rebuilt):
    found = fit(residual)
    assert_allclose(rebuilt(found.residual_structure), found.marginal_covariance("F01"))


def test_estimates_over_visits_are_labelled(fit):
    found = fit("antedependence(age | Subject, heterogeneous=True)").residual_structure
    assert found.variance["age"].values.tolist() == [8, 10, 12, 14]
    assert found.rho["step"].values.tolist() == ["8, 10", "10, 12", "12, 14"]


def test_structures_are_immutable_and_built_in_names_are_kept():
    with pytest.raises(AttributeError, match="replace"):
        Exponential().range = 3
    with pytest.raises(InputError, match="built-in"):
        register("toeplitz")(Exponential)
