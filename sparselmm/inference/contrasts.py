"""Tests and intervals for linear combinations of the fixed effects."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.errors import InputError
from sparselmm.inference.solution import GaussianSolution
from sparselmm.inference.tables import Estimates, t_table


@dataclass(frozen=True)
class Options:
    """How tests and intervals are made."""

    df: str = "satterthwaite"
    confidence: float = 0.95

    def __post_init__(self) -> None:
        if self.df != "satterthwaite":
            raise InputError(f"df must be 'satterthwaite', not {self.df!r}.")
        if not (isinstance(self.confidence, float) and 0 < self.confidence < 1):
            raise InputError(f"confidence must lie between 0 and 1, as in 0.95, not {self.confidence!r}.")

    def overridden(self, **options: Any) -> Self:
        return replace(self, **{name: value for name, value in options.items() if value is not None})


def contrast_table(solution: GaussianSolution, contrasts: Floats, options: Options) -> Estimates:
    """One test for each row of L, with Satterthwaite's degrees of freedom: 2 v² / Var(v), for v = LΦLᵀ."""
    working = contrasts @ solution.basis.matrix
    variances = np.einsum("lp,lp->l", working @ solution.point.coefficient_covariance, working)
    slopes = np.einsum("dlp,lp->dl", working @ solution.sensitivity.slopes, working)
    with np.errstate(divide="ignore"):
        df = 2 / np.square(slopes / variances).sum(axis=0)
    estimates = contrasts @ solution.basis.coefficients(solution.point.coefficients)
    return t_table(estimates, np.sqrt(variances), df, options.confidence)
