"""Covariance structures: the plug-in interface, the kinds of parameter, and the built-in structures."""

from sparselmm.covariance.amplitudes import Amplitude, Deviation, Loadings
from sparselmm.covariance.check import check_structure
from sparselmm.covariance.kinds import Correlation, CovarianceMatrix, Decay, Interval, Length, Positive, Real, Variance
from sparselmm.covariance.labelled import LabelledMatrix
from sparselmm.covariance.points import Points
from sparselmm.covariance.settings import Covariate, Setting
from sparselmm.covariance.structure import CovarianceStructure, Entries, register
from sparselmm.covariance.structures.arma import ARMA
from sparselmm.covariance.structures.basic import (
    AR1,
    CompoundSymmetry,
    Diagonal,
    Independent,
    SpatialPower,
    Unstructured,
)
from sparselmm.covariance.structures.drift import Brownian, IntegratedOU
from sparselmm.covariance.structures.factor import FactorAnalytic
from sparselmm.covariance.structures.lags import Antedependence, Toeplitz
from sparselmm.covariance.structures.related import CAR, Known, Pedigree, PrecisionStructure
from sparselmm.covariance.structures.spatial import Exponential, Gaussian, Matern, RationalQuadratic, Spherical

__all__ = [
    "AR1",
    "ARMA",
    "CAR",
    "Amplitude",
    "Antedependence",
    "Brownian",
    "CompoundSymmetry",
    "Correlation",
    "CovarianceMatrix",
    "CovarianceStructure",
    "Covariate",
    "Decay",
    "Deviation",
    "Diagonal",
    "Entries",
    "Exponential",
    "FactorAnalytic",
    "Gaussian",
    "Independent",
    "IntegratedOU",
    "Interval",
    "Known",
    "LabelledMatrix",
    "Length",
    "Loadings",
    "Matern",
    "Pedigree",
    "Points",
    "Positive",
    "PrecisionStructure",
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
