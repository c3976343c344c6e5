"""G for the penalised columns of a curve: one variance times the identity."""

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.binding import Binder
from sparselmm.covariance.kinds import Variance
from sparselmm.covariance.model import RandomCovariance, StatedTerm, bind_random
from sparselmm.covariance.structures.basic import Independent

_SCANNED = np.r_[0, 10.0 ** np.arange(-5, 5)]  # times the start: from a straight line to a curve with no penalty


class SmoothingVariance(Variance):
    """A gentle bend and a wiggly curve can each be a maximum, and so can a straight line."""

    def scan(self) -> list[Floats]:
        return [self.unconstrained(ratio * self.unit) for ratio in _SCANNED]


class _Penalty(Independent):
    variance = SmoothingVariance()


def bind_curve(binder: Binder, name: str, columns: tuple[str, ...], total: float) -> RandomCovariance:
    """It starts by explaining the response's `total` variance.

    The columns are only scaled, and not made orthonormal: on the rows of one level they may be all but aliased.
    """
    size = len(columns)
    structure = _Penalty()
    term = StatedTerm(structure, name, columns, np.arange(size), name, structure)
    return bind_random(binder, [term], np.eye(size) / np.sqrt(size), total, total)
