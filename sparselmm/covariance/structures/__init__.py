"""The built-in structures, one file for each family. Importing them registers their names."""

from sparselmm.covariance.structures.arma import ARMA
from sparselmm.covariance.structures.drift import Brownian, IntegratedOU
from sparselmm.covariance.structures.levels import CompoundSymmetry, Diagonal, Independent, Unstructured
from sparselmm.covariance.structures.serial import AR1, SpatialPower
from sparselmm.covariance.structures.spatial import Exponential, Gaussian, Matern, RationalQuadratic, Spherical
from sparselmm.covariance.structures.visits import Antedependence, Toeplitz

__all__ = [
    "AR1",
    "ARMA",
    "Antedependence",
    "Brownian",
    "CompoundSymmetry",
    "Diagonal",
    "Exponential",
    "Gaussian",
    "Independent",
    "IntegratedOU",
    "Matern",
    "RationalQuadratic",
    "SpatialPower",
    "Spherical",
    "Toeplitz",
    "Unstructured",
]
