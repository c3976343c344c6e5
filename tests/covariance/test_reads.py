"""What a structure reads of the points is what it declares, or else what it is seen to read."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sparselmm
from sparselmm import CovarianceStructure
from sparselmm.covariance import Interval, Variance
from sparselmm.covariance.binding import needs

RHO = 0.37
RANDOM = np.random.default_rng(0)
DATA = pd.DataFrame({"id": np.arange(60) // 4, "t": RANDOM.uniform(0, 5, 60), "y": RANDOM.normal(size=60)})


class Always(CovarianceStructure):
    variance = Variance()
    rho = Interval(0, 1)

    def covariance(self, points):
        return self.variance * self.rho**points.distance


class Seldom(Always):
    """It reads distances only in a narrow range of rho, which no trial value meets."""

    def covariance(self, points):
        if abs(self.rho - RHO) < 1e-3:
            return super().covariance(points)
        return self.variance * points.identity


class Declared(Seldom):
    reads = "distances"


@pytest.mark.parametrize(("structure", "reads"), [(Always, "distances"), (Seldom, "nothing"), (Declared, "distances")])
def test_only_a_declaration_shows_what_is_seldom_read(structure, reads):
    assert needs(structure(), 1).reads == reads


@pytest.mark.parametrize("structure", [Always, Declared])
def test_the_structure_is_given_distances(structure):
    found = sparselmm.fit("y ~ 1", DATA, residual=structure(rho=RHO).on("t | id"))
    expected = sparselmm.fit("y ~ 1", DATA, residual=f"spatial_power(t | id, rho={RHO})")
    assert_allclose(found.loglik, expected.loglik, rtol=1e-9)
