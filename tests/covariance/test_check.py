"""check_structure passes sound structures and names each planted fault; so, where it can, does a fit."""

import inspect

import numpy as np
import pytest

import sparselmm
from sparselmm import CovarianceStructure, InputError, check_structure
from sparselmm.covariance import (
    ARMA,
    Correlation,
    CovarianceMatrix,
    Interval,
    Length,
    Matern,
    Positive,
    SpatialPower,
    Spherical,
    Variance,
)


class Stable(CovarianceStructure):
    variance = Variance()
    reach = Length()
    shape = Interval(0, 2)

    def covariance(self, points):
        return self.variance * np.exp(-((points.distance / self.reach) ** self.shape))


class Power(CovarianceStructure):
    variance = Variance()
    rho = Interval(0, 1)

    def covariance(self, points):
        return self.variance * self.rho**points.distance


class Periodic(CovarianceStructure):
    variance = Variance()
    period = Length()
    sharpness = Positive()

    def covariance(self, points):
        return self.variance * np.exp(-self.sharpness * np.sin(np.pi * points.distance / self.period) ** 2)


class Free(CovarianceStructure):
    matrix = CovarianceMatrix()
    basis_free = True

    def covariance(self, points):
        return self.matrix[points.level[:, :, None], points.level[:, None, :]]


def planted(formula, **attributes):
    """A class whose covariance is variance * formula(x, points), with x = distance / reach."""

    def covariance(self, points):
        return self.variance * formula(points.distance / self.reach, points)

    members = {"variance": Variance(), "reach": Length(), "covariance": covariance}
    return type("Planted", (CovarianceStructure,), members | attributes)


def decay(x, points):
    return np.exp(-x)


def with_derivatives(**formulas):
    def derivatives(self, points):
        return {name: formula(points.distance / self.reach) for name, formula in formulas.items()}

    return planted(decay, derivatives=derivatives)


class TooWide(Stable):
    shape = Interval(0, 2.5)


class AnyCommonCorrelation(CovarianceStructure):
    rho = Correlation()

    def covariance(self, points):
        return np.where(points.identity, 1, self.rho)


class InfiniteAtTheLimit(Power):
    def covariance(self, points):
        return super().covariance(points) / (1 - self.rho**2)


class SteepAtTheLimit(Power):
    def derivatives(self, points):
        return {"rho": self.variance * points.distance * self.rho ** (points.distance - 1)}


WRONG_SHAPE = planted(lambda x, points: np.exp(-x)[0])
NAN = planted(lambda x, points: np.sin(x) / x)
ASYMMETRIC = planted(lambda x, points: np.exp(-x) * np.where(np.tri(x.shape[1]), 1, 0.5))
INDEFINITE = planted(lambda x, points: 2 * np.exp(-x / 50) - points.identity)
BY_POSITION = planted(lambda x, points: 0.5 ** np.abs(np.subtract.outer(*[np.arange(x.shape[1])] * 2)) + 0 * x)


BUILT_IN = [
    name
    for name, value in vars(sparselmm.covariance).items()
    if isinstance(value, type) and issubclass(value, CovarianceStructure) and not inspect.isabstract(value)
    if value.reads != "names"  # those take a matrix, and are checked with one among the tests of levels
]


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_passes(name):
    check_structure(getattr(sparselmm.covariance, name))


@pytest.mark.parametrize(
    "structure",
    [Stable, Power, Periodic, Free, TooWide(shape=1.5), SpatialPower(rho=-0.3), ARMA(p=3, q=3), ARMA(p=2), ARMA(q=2)],
    ids=str,
)
def test_sound_structures_pass(structure):
    check_structure(structure)


def test_more_dimensions():
    check_structure(Spherical, dimensions=3)
    check_structure(Matern(smoothness=1.5), dimensions=2)
    triangle = planted(lambda x, points: np.maximum(1 - x, 0))
    check_structure(triangle)
    with pytest.raises(InputError, match="indefinite"):
        check_structure(triangle, dimensions=2)


@pytest.mark.parametrize(
    ("structure", "fault"),
    [
        (WRONG_SHAPE, "shape"),
        (planted(lambda x, points: np.exp(-x + 0j)), "real numbers"),
        (NAN, "NaN"),
        (planted(lambda x, points: np.exp(-x) * np.exp(points.distance) / np.exp(points.distance)), "NaN.*irregular"),
        (InfiniteAtTheLimit, "infinite.*rho=1"),
        (ASYMMETRIC, "not symmetric"),
        (INDEFINITE, "indefinite"),
        (TooWide, "indefinite"),
        (TooWide(shape=2.4), "indefinite"),
        (AnyCommonCorrelation, "indefinite"),
        (BY_POSITION, "order of the rows"),
        (planted(lambda x, points: np.exp(-x) * len(x)), "other blocks"),
        (planted(lambda x, points: np.exp(-x) / x.shape[1]), "other rows"),
        (planted(lambda x, points: np.minimum(points.coordinates, points.coordinates.mT)), "stationary = False"),
        (planted(lambda x, points: np.exp(-(x**2)), bandwidth=1), "bandwidth of 1"),
        (planted(decay, bandwidth=0), "bandwidth of 0"),
        (planted(decay, basis_free=True), "basis_free"),
        (with_derivatives(reach=lambda x: x * np.exp(-x)), "derivatives for reach that disagree"),
        (with_derivatives(varience=lambda x: np.exp(-x)), "varience, which it does not declare"),
        (with_derivatives(variance=lambda x: np.exp(-x)[0]), r"derivatives\(\)\['variance'\].*shape"),
        (SteepAtTheLimit, "infinite derivatives.*rho=0"),
        (planted(lambda x, points: points.time), "raises AttributeError"),
        (planted(lambda x, points: np.negative(x, out=points.distance)), "read-only"),
        (Stable(shape=3), "outside its range"),
        (CovarianceStructure, "needs a method covariance"),
        ("stable", "takes a subclass"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_planted_faults_are_named(structure, fault):
    with pytest.raises(InputError, match=fault):
        check_structure(structure)


@pytest.mark.parametrize(
    ("structure", "fault"),
    [(WRONG_SHAPE, "shape"), (NAN, "NaN"), (ASYMMETRIC, "not symmetric"), (INDEFINITE, "indefinite")],
)
@pytest.mark.parametrize("formula", ["Reaction ~ Days", "Reaction ~ Days + (1 | Subject)"])
def test_a_fit_names_the_fault_too(sleep, formula, structure, fault):
    with pytest.raises(InputError, match=f"Planted.*{fault}"):
        sparselmm.fit(formula, sleep, residual=structure().on("Days | Subject"))
