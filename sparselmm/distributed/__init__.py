"""Fits to data that Dask holds. Only the modules of this package import Dask."""
