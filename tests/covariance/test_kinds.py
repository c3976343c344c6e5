"""Plug-ins with parameters in the response's units, and with a bounded length."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sparselmm
from sparselmm import CovarianceStructure, InputError
from sparselmm.covariance import Amplitude, Decay, Deviation, Length, Loadings, Variance


class Serial(CovarianceStructure):
    sd = Deviation()
    rho = Decay()

    def covariance(self, points):
        return self.sd**2 * self.rho**points.distance


class Signed(CovarianceStructure):
    weight = Amplitude(per="level")
    sd = Deviation(per="level")

    def covariance(self, points):
        weight = self.weight[points.level]
        return weight[:, :, None] * weight[:, None, :] + self.sd[points.level][:, :, None] ** 2 * points.identity


class Common(CovarianceStructure):
    loadings = Loadings(1)
    variance = Variance(per="level")

    def covariance(self, points):
        loadings = self.loadings[points.level]
        return loadings @ loadings.mT + self.variance[points.level][:, :, None] * points.identity


def cycle(length):
    class Cycle(CovarianceStructure):
        variance = Variance()
        noise = Variance()
        period = length

        def covariance(self, points):
            return self.variance * np.cos(2 * np.pi * points.distance / self.period) + self.noise * points.identity

    return Cycle


@pytest.mark.parametrize(
    "structure", [Serial, Signed, Common, cycle(Length(5, lower=2, upper=9)), cycle(Length(lower=2))]
)
def test_they_pass_the_check(structure):
    sparselmm.check_structure(structure)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_deviation_is_the_root_of_a_variance(sleep, unit):
    rows = sleep.assign(y=sleep.Reaction * unit, year=2000 + sleep.Days)
    ours, theirs = (
        sparselmm.fit("y ~ Days", rows, residual=residual, dispersion="~ year")
        for residual in (Serial().on("Days | Subject"), "spatial_power(Days | Subject)")
    )
    assert ours.loglik == pytest.approx(theirs.loglik, abs=1e-6)
    assert np.log(ours.residual_structure.sd**2) == pytest.approx(np.log(theirs.residual_structure.variance), abs=0.01)
    new = rows.tail(1).assign(Days=10, year=2010)
    widths = [(found["upper"] - found["lower"]).item() for found in (ours.forecast(new), theirs.forecast(new))]
    assert widths[0] == pytest.approx(widths[1], rel=0.01)


@pytest.mark.parametrize("structure", [Signed, Common])
def test_loadings_of_either_sign(teeth, structure):
    rows = teeth.assign(y=1e5 * teeth.distance * np.where(teeth.age == 10, -1, 1))
    ours, theirs = (
        sparselmm.fit("y ~ factor(age)", rows, residual=residual)
        for residual in (structure().on("age | Subject"), "factor_analytic(age | Subject)")
    )
    assert_allclose(ours.marginal_covariance("M01"), theirs.marginal_covariance("M01"), rtol=1e-4)


def test_a_bounded_period_is_no_alias():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"id": np.repeat(range(20), 15), "t": np.tile(range(15), 20)})
    phases = random.uniform(0, 2 * np.pi, 20)[rows.id]
    rows["y"] = 2 * np.cos(2 * np.pi * rows.t / 3.7 + phases) + random.normal(size=300)

    def period(length, **held):
        return sparselmm.fit("y ~ 1", rows, residual=cycle(length)(**held).on("t | id")).residual_structure.period

    for length in (Length(lower=2), Length(10, lower=2, upper=30)):
        assert period(length) == pytest.approx(3.7, abs=0.1)
    assert period(Length(lower=3.9, upper=4.2)) == 3.9
    with pytest.raises(InputError, match="outside its range"):
        period(Length(lower=2), period=1.0)
    with pytest.raises(InputError, match="any starts between"):
        Length(1, lower=2)
