"""The engine's X and y: an orthonormal basis, and the least-squares residual. No origin or unit then matters."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from sparselmm.arrays import Floats


@dataclass(frozen=True)
class Basis:
    triangle: Floats  # R of [X y] = QR

    @cached_property
    def transform(self) -> Floats:
        """Takes [X y] to the basis and the residual."""
        transform = lapack.dtrtri(self.triangle)[0]
        transform[:, -1] /= transform[-1, -1]
        return transform

    @property
    def matrix(self) -> Floats:
        """Takes a change in the working coefficients to one in β. A contrast L is L · matrix to the engine."""
        return self.transform[:-1, :-1]

    def coefficients(self, working: Floats) -> Floats:
        return self.matrix @ working - self.transform[:-1, -1]

    @property
    def logdet(self) -> float:
        """½ log|XᵀX|, by which the restricted log-likelihood is lower for X than for the basis."""
        return float(np.log(self.triangle.diagonal()[:-1]).sum())
