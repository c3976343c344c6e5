"""What holds on some rows, or at some values of the parameters, need not hold at the rest."""

import numpy as np
import pandas as pd
import pytest
from models import SecondOrder
from numpy.testing import assert_allclose
from scipy import optimize

import sparselmm
from sparselmm import CovarianceStructure
from sparselmm.covariance import Independent, Interval, Variance


def blockwise_maximum(y, covariance, start):
    """By ML with a common mean, for a (blocks, k) response and one k × k covariance."""

    def deviance(theta):
        inverse = np.linalg.inv(covariance(theta))
        r = y - (y @ inverse).sum() / (len(y) * inverse.sum())
        return len(y) * np.linalg.slogdet(2 * np.pi * covariance(theta))[1] + np.vdot(r @ inverse, r)

    return -optimize.minimize(deviance, start, method="Nelder-Mead", options={"fatol": 1e-8}).fun / 2


def panel(subjects, deviations):
    random = np.random.default_rng(0)
    y = random.normal(size=(subjects, 1)) + deviations * random.normal(size=(subjects, len(deviations)))
    id, v = np.indices(y.shape).reshape(2, -1)
    return y, pd.DataFrame({"id": id, "v": v, "y": y.ravel()})


@pytest.mark.parametrize("subjects", [30, 400, 700])
def test_a_known_variance_on_every_other_row(subjects):
    known = np.resize([0.0, 4.0], 4)
    y, data = panel(subjects, np.sqrt(1 + known))
    data["id"], y, known = data.id // 10, y.reshape(-1, 40), np.tile(known, 10)  # blocks too long to be made dense
    residual = "independent() + diagonal(v, variance=[0, 4, 0, 4])"
    expected = blockwise_maximum(y, lambda theta: theta[0] ** 2 + np.diag(theta[1] ** 2 + known), [1, 1])
    assert_allclose(sparselmm.fit("y ~ 1 + (1 | id)", data, residual=residual, method="ml").loglik, expected)


class Floored(Independent):
    """Proportional to its variance, but only above the floor."""

    def covariance(self, points):
        return (self.variance + max(0.5 - self.variance, 0) ** 2) * points.identity

    def derivatives(self, points):
        return {}


def test_a_structure_that_is_proportional_at_its_start_alone():
    y, data = panel(40, np.full(4, 0.4))
    data["y"], y = data.y + 9 * (data.id % 2), y + 9 * (np.arange(40) % 2)[:, None]
    fit = sparselmm.fit("y ~ 1 + (1 | id)", data, residual=Floored().on(""), method="ml")
    assert_allclose(fit.loglik, blockwise_maximum(y, lambda theta: theta[0] ** 2 + 0.25 * np.eye(4), [1]))


class WithShortCut(CovarianceStructure):
    variance = Variance()
    rho = Interval(-0.9, 0.9)

    def covariance(self, points):
        return self.variance * (points.identity if self.rho == 0 else self.rho**points.lag)


def test_a_structure_that_reads_no_lags_at_its_start():
    y, data = panel(40, np.ones(3))
    weeks = np.array([0, 1, 5])
    fit = sparselmm.fit("y ~ 1", data.assign(v=weeks[data.v]), residual=WithShortCut().on("v | id"), method="ml")
    lags = abs(weeks[:, None] - weeks)
    assert_allclose(fit.loglik, blockwise_maximum(y, lambda theta: theta[0] * theta[1] ** lags, [2, 0.5]))


def test_a_bandwidth_that_fails_only_across_one_gap():
    _, data = panel(200, np.ones(6))
    assert sparselmm.fit("y ~ 1", data, residual=SecondOrder().on("v | id")).converged
    with pytest.raises(sparselmm.InputError, match="bandwidth of 2"):
        sparselmm.fit("y ~ 1", data.query("id != 150 or v != 3"), residual=SecondOrder().on("v | id"))


class Flat(CovarianceStructure):
    """Compound symmetry whose `share` starts at 0.5, and has no effect below 0.6."""

    variance = Variance()
    share = Interval(0, 1)

    def covariance(self, points):
        return self.variance * np.where(points.identity > 0, 1, max(0.1, 2 * self.share - 1.1))


def test_a_parameter_that_is_flat_around_its_start_is_estimated():
    _, data = panel(100, np.ones(4))
    variance, share = sparselmm.fit("y ~ 1", data, residual=Flat().on("v | id")).covariance_parameters().estimate.values
    same = sparselmm.fit("y ~ 1", data, residual="compound_symmetry(v | id)")
    assert_allclose([variance, 2 * share - 1.1], same.covariance_parameters().estimate, rtol=1e-4)


class Capped(Flat):
    """On its plateau the variance grows to suit a correlation of 0.9, so `share` alone gains nothing by leaving."""

    def covariance(self, points):
        return self.variance * np.where(points.identity > 0, 1, min(0.9, 2.1 - 2 * self.share))


def test_the_search_leaves_a_plateau():
    _, data = panel(100, np.ones(4))
    same = sparselmm.fit("y ~ 1", data, residual="compound_symmetry(v | id)")
    assert_allclose(sparselmm.fit("y ~ 1", data, residual=Capped().on("v | id")).loglik, same.loglik, atol=1e-6)
