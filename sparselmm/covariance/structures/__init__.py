"""The built-in structures, one file for each family. Importing them registers their names."""

from sparselmm.covariance.structures.levels import CompoundSymmetry, Diagonal, Independent, Unstructured
from sparselmm.covariance.structures.serial import AR1, SpatialPower

__all__ = ["AR1", "CompoundSymmetry", "Diagonal", "Independent", "SpatialPower", "Unstructured"]
