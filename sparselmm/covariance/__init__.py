"""Covariance structures: the plug-in interface, the kinds of parameter, and the built-in structures."""

from sparselmm.covariance.decay import Decay
from sparselmm.covariance.kinds import Correlation, Interval, Length, Positive, Real, Variance
from sparselmm.covariance.matrix import CovarianceMatrix
from sparselmm.covariance.points import Points
from sparselmm.covariance.registry import register
from sparselmm.covariance.structure import CovarianceStructure, Entries, Setting
from sparselmm.covariance.structures import AR1, CompoundSymmetry, Diagonal, Independent, SpatialPower, Unstructured

__all__ = [
    "AR1",
    "CompoundSymmetry",
    "Correlation",
    "CovarianceMatrix",
    "CovarianceStructure",
    "Decay",
    "Diagonal",
    "Entries",
    "Independent",
    "Interval",
    "Length",
    "Points",
    "Positive",
    "Real",
    "Setting",
    "SpatialPower",
    "Unstructured",
    "Variance",
    "register",
]
