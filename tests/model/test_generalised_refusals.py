"""Separation, and input that cannot be fitted."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special
from textbook import errors, fit, study

import sparselmm
from sparselmm import IdentifiabilityError, InputError

MODEL = "y ~ t + x + arm + (1 | id)"


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize(
    ("response", "named"),
    [
        (lambda d: d.x > 0.3, "'x'"),
        (lambda d: np.where(d.visit == 2, d.y, d.visit > 2), "'t'"),
        (lambda d: d.y * (d.arm != "c"), r"'arm\[T.c\]'"),
        (lambda d: d.y | (d.arm == "a"), r"'arm\[T.b\]' and 'arm\[T.c\]'"),
        (lambda d: d.x + 2 * d.t > 0, "'t' and 'x'"),
    ],
)
def test_separation_names_the_term(response, named, link):
    with pytest.raises(InputError, match=f"separation by {named}:"):
        fit(MODEL, study(link).assign(y=response), link)


@pytest.mark.parametrize("kind", ["poisson", "negative_binomial"])
@pytest.mark.parametrize("level", [0, 15])
def test_a_level_of_zero_counts(kind, level):
    with pytest.raises(InputError, match=r"separation by 'arm\[T.b\]':"):
        fit(MODEL, study(kind, intercept=level).assign(y=lambda d: d.y * (d.arm != "b")), kind)


def test_one_separated_row_among_many():
    data = study("logit", subjects=7000)
    with pytest.raises(InputError, match="separation by 'odd':"):
        fit(MODEL + " + odd", data.assign(odd=1.0 * (data.index == 7)))


@pytest.mark.parametrize("seed", range(20))
def test_separation_agrees_with_linear_programming(seed):
    data = study("logit", subjects=2, sd=0, seed=seed)
    signed = np.c_[np.ones(10), data.t, data.x] * (2 * data[["y"]].to_numpy() - 1)
    if optimize.linprog(-signed.sum(axis=0), -signed, np.zeros(10), bounds=(-1, 1)).fun < -1e-9:
        with pytest.raises(InputError, match=r"separation|constant"):
            fit("y ~ t + x", data)
    else:
        assert fit("y ~ t + x", data).converged


def test_a_strong_effect_is_not_separation():
    data = study("logit", subjects=100)
    data["y"] = np.random.default_rng(1).random(500) < special.expit(30 * data.x)
    found = fit("y ~ x + (1 | id)", data)
    assert abs(found.coef[1] - 30) < 3 * errors(found)[1] < 40


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("outlier", [1e3, 1e6, 1e9])
def test_an_outlying_row_that_fits_perfectly_changes_nothing(outlier, link):
    data = study(link)
    expected = fit(MODEL, data[1:], link)
    data.loc[0, ["x", "y"]] = outlier, 1
    found = fit(MODEL, data, link)
    assert_allclose([*found.coef, *errors(found)], [*expected.coef, *errors(expected)], atol=1e-4)


def test_a_response_that_never_changes_within_a_subject():
    data = study("logit").assign(y=lambda d: d.id % 2)
    with pytest.raises(InputError, match="separation by id"):
        fit("y ~ x + (1 | id)", data)
    assert fit("y ~ x + (0 + t | id)", data).converged  # a slope in a centred time cannot explain that


@pytest.mark.parametrize(
    ("terms", "link", "nodes"),
    [
        ("(1 | id)", "logit", None),
        ("(1 | id)", "probit", None),
        ("(1 | id)", "logit", 1),
        ("(1 | id)", "cloglog", 15),
        ("(1 | arm / id)", "logit", None),
        ("(1 | id) + (1 | rater)", "logit", None),
    ],
)
@pytest.mark.parametrize("visits", [2, 5])
def test_a_response_that_switches_once(terms, link, nodes, visits):
    data = study(link, subjects=60, visits=visits).assign(y=lambda d: d.visit > visits * d.id / 60 - 0.5)
    with pytest.raises(InputError, match=r"separation within (arm:)?id"):
        fit(f"y ~ visit + x + {terms}", data, link, nodes=nodes)


def test_a_response_that_switches_either_way_under_more_effects_than_quadrature_takes():
    data = study("logit", subjects=16, visits=5)
    data["y"] = (data.visit > data.id // 2 % 4) == (data.id % 2 == 0)
    with pytest.raises(InputError, match="separation within id"):
        fit("y ~ visit + (1 + visit + x + I(x**2) | id)", data)


@pytest.mark.parametrize("separated", [True, False])
def test_separation_that_needs_all_of_four_effects(separated):
    random, subject = np.random.default_rng(0), np.arange(600) // 30
    z = np.column_stack([np.ones(600), random.normal(size=(600, 3))])
    eta = np.sum(z * random.normal(size=(20, 4))[subject], axis=1)
    y = eta > (0 if separated else random.logistic(size=600) / 3)
    data = {"id": subject, "a": z[:, 1], "b": z[:, 2], "c": z[:, 3], "y": y}
    if separated:
        with pytest.raises(InputError, match="separation within id"):
            fit("y ~ a + (1 + a + b + c | id)", data)
    else:
        assert fit("y ~ a + (1 + a + b + c | id)", data).converged


def test_one_subject_who_switches_back_leaves_a_maximum():
    data = study("logit", subjects=60).assign(y=lambda d: d.visit > 5 * d.id / 60 - 0.5)
    data.loc[data.id == 30, "y"] = [False, True, False, True, True]
    assert fit("y ~ visit + (1 | id)", data, nodes=1).converged


def test_a_perfect_scale_of_subjects_and_items():
    random, (id, item) = np.random.default_rng(0), np.divmod(np.arange(400), 10)
    data = {"id": id, "item": item, "y": random.normal(size=40)[id] > random.normal(size=10)[item]}
    with pytest.raises(InputError, match="separation by id and item together"):
        fit("y ~ 1 + (1 | id) + (1 | item)", data)


def test_an_effect_for_each_row():
    with pytest.raises(IdentifiabilityError, match="row: var"):
        fit("y ~ x + (1 | row)", study("logit").reset_index(names="row"))
    assert not fit("y ~ x + (1 | row)", study("logit", trials=6).reset_index(names="row"), trials="n").singular


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "binomal"}, "family must be"),
        ({"link": "log"}, "link must be"),
        ({"method": "reml"}, "does not apply"),
        ({"residual": "ar1(visit | id)"}, "does not apply"),
        ({"weights": "n"}, "does not apply"),
        ({"dispersion": "~ x"}, "does not apply"),
        ({"family": "poisson", "trials": "n"}, "does not apply"),
        ({"family": "gaussian", "nodes": 3}, "does not apply"),
        ({"df": "kenward_roger"}, "df"),
        *(({"nodes": nodes}, "whole number from 1 to") for nodes in (0, 2.5, True, "7", 1000)),
        ({"nodes": 3, "formula": "y ~ x"}, "no integral"),
        ({"nodes": 3, "formula": "y ~ x + (x + arm | id)"}, "at most 3 effects"),
        ({"formula": "visit ~ x"}, "neither 0 nor 1"),
        ({"formula": "arm ~ x"}, "3 labels"),
        ({"formula": "n ~ x"}, "constant"),
        ({"formula": "visit ~ x", "trials": "n"}, "exceed the trials"),
        ({"formula": "I(y - 1) ~ x", "family": "poisson"}, "negative"),
        ({"formula": "I(y / 2) ~ x", "family": "poisson"}, "fractional"),
        ({"formula": "y ~ t + offset(900 * x) + (1 | id)", "family": "poisson"}, "offset is a logarithm"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        sparselmm.fit(data=study("logit"), **{"formula": MODEL, "family": "binomial"} | options)
