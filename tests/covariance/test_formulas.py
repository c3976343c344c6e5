"""The built-ins' matrices at given values, against their definitions."""

import pickle
from decimal import Decimal, localcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from scipy.signal import lfilter

from sparselmm.covariance import ARMA, Antedependence, IntegratedOU, Matern, Points
from sparselmm.covariance.structures.arma import LagCoefficients
from sparselmm.covariance.structures.lags import ByLag


def matrix(structure, times):
    return structure.covariance(Points(np.reshape(times, (1, -1, 1)), np.arange(len(times))[None]))[0]


@pytest.mark.parametrize(
    ("phi", "theta"), [([0.7], []), ([], [0.4, -0.3]), ([0.9], [-0.2, -0.25, 0.1]), ([1.2, -0.5, 0.1], [0.6])]
)
def test_arma_is_the_autocorrelation_of_its_impulse_response(phi, theta):
    weights = lfilter(np.r_[1, theta], np.r_[1, -np.array(phi)], np.eye(1, 2000)[0])
    lags = [0, 1, 2, 3, 7, 40]
    expected = [weights[lag:] @ weights[: len(weights) - lag] / (weights @ weights) for lag in lags]
    structure = ARMA(p=len(phi), q=len(theta), phi=phi, theta=theta, variance=1)
    assert_allclose(matrix(structure, lags)[0], expected, atol=1e-13)


def test_arma_at_a_huge_lag():
    phi = 1 - 2.0**-36
    assert_allclose(matrix(ARMA(p=1, phi=phi, variance=1), [0, 10**11])[0, 1], phi**1e11, rtol=1e-5)


def test_antedependence_multiplies_signs_and_zeros():
    expected = [[1, -0.5, -0.2, 0], [-0.5, 1, 0.4, 0], [-0.2, 0.4, 1, 0], [0, 0, 0, 1]]
    assert_allclose(matrix(Antedependence(variance=1, rho=[-0.5, 0.4, 0]), range(4)), expected)


@pytest.mark.parametrize(("smoothness", "polynomial"), [(0.5, [1]), (1.5, [1, 1]), (2.5, [1 / 3, 1, 1])])
def test_matern_has_its_closed_forms(smoothness, polynomial):
    times = np.array([0, 1e-140, 1e-9, 0.3, 2, 40, 1e12])
    u = np.sqrt(2 * smoothness) * times / 2
    found = matrix(Matern(variance=1, range=2, smoothness=smoothness), times)[0]
    assert_allclose(found, np.polyval(polynomial, u) * np.exp(-u), rtol=1e-12)


@pytest.mark.parametrize("smoothness", [0.05, 0.43, 1, 7, 20])
def test_matern_is_the_bessel_function_at_every_distance(smoothness):
    times = np.r_[0, np.geomspace(1e-10, 300, 400)]
    u = np.sqrt(2 * smoothness) * times[1:] / 2
    expected = 2 ** (1 - smoothness) / special.gamma(smoothness) * u**smoothness * special.kv(smoothness, u)
    found = matrix(Matern(variance=1, range=2, smoothness=smoothness), times)[0, 1:]
    assert_allclose(found, expected, rtol=1e-12, atol=1e-250)


@pytest.mark.parametrize("reach", [1e-12, 0.01, 2, 1e4, 1e15])
def test_integrated_ou_equals_its_formula_in_a_hundred_digits(reach):
    def exact(s, t):
        s, t, r = Decimal(s), Decimal(t), Decimal(reach)
        return float(r**2 * (2 * min(s, t) / r + (-s / r).exp() + (-t / r).exp() - 1 - (-abs(s - t) / r).exp()))

    times = [0.001, 1, 1.5, 30]
    with localcontext(prec=100):
        expected = [[exact(s, t) for s in times] for t in times]
    assert_allclose(matrix(IntegratedOU(variance=1, range=reach), times), expected, rtol=1e-12)


def test_values_keep_what_they_remember_through_pickle():
    lags, coefficients = pickle.loads(pickle.dumps([ByLag.of([0.5], 7), LagCoefficients.of(np.array([0.5, 0.2]), 1)]))
    assert (lags.step, list(lags)) == (7, [0.5])
    assert (list(coefficients.partials), list(coefficients)) == ([0.5, 0.2], [0.4, 0.2])
