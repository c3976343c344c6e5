"""Mixed models for longitudinal data, with plug-in covariances and labelled results."""

from importlib.metadata import version

from sparselmm import missing
from sparselmm.covariance import CovarianceStructure, check_structure, register
from sparselmm.design import to_grid
from sparselmm.errors import ConvergenceError, IdentifiabilityError, InputError, SparseLMMError
from sparselmm.fitting import fit
from sparselmm.loading import load
from sparselmm.many import fit_many
from sparselmm.results.comparison import compare
from sparselmm.results.fit import Fit
from sparselmm.results.pooling import pool
from sparselmm.results.tables.matrix_model import MatrixModel, error_contrasts
from sparselmm.simulating import simulate

__version__ = version("sparselmm")

__all__ = [
    "ConvergenceError",
    "CovarianceStructure",
    "Fit",
    "IdentifiabilityError",
    "InputError",
    "MatrixModel",
    "SparseLMMError",
    "check_structure",
    "compare",
    "error_contrasts",
    "fit",
    "fit_many",
    "load",
    "missing",
    "pool",
    "register",
    "simulate",
    "to_grid",
]
