"""Covariance structures: the plug-in interface, the kinds of parameter, and the built-in structures."""

from sparselmm.covariance.check import check_structure
from sparselmm.covariance.decay import Decay
from sparselmm.covariance.kinds import Correlation, Interval, Length, Positive, Real, Variance
from sparselmm.covariance.matrix import CovarianceMatrix
from sparselmm.covariance.points import Points
from sparselmm.covariance.registry import register
from sparselmm.covariance.structure import CovarianceStructure, Entries, Setting
from sparselmm.covariance.structures import (
    AR1,
    ARMA,
    Antedependence,
    Brownian,
    CompoundSymmetry,
    Diagonal,
    Exponential,
    Gaussian,
    Independent,
    IntegratedOU,
    Matern,
    RationalQuadratic,
    SpatialPower,
    Spherical,
    Toeplitz,
    Unstructured,
)

__all__ = [
    "AR1",
    "ARMA",
    "Antedependence",
    "Brownian",
    "CompoundSymmetry",
    "Correlation",
    "CovarianceMatrix",
    "CovarianceStructure",
    "Decay",
    "Diagonal",
    "Entries",
    "Exponential",
    "Gaussian",
    "Independent",
    "IntegratedOU",
    "Interval",
    "Length",
    "Matern",
    "Points",
    "Positive",
    "RationalQuadratic",
    "Real",
    "Setting",
    "SpatialPower",
    "Spherical",
    "Toeplitz",
    "Unstructured",
    "Variance",
    "check_structure",
    "register",
]
