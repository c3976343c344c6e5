"""The covariance model of a binary or counted response. Fitting and loading share it, so that they cannot differ."""

from collections.abc import Sequence

import numpy as np

from sparselmm.covariance import Independent
from sparselmm.covariance.binding import Binder, Scale
from sparselmm.covariance.context import Context
from sparselmm.covariance.model import CovarianceModel
from sparselmm.covariance.parameters import Parameters, Slot
from sparselmm.covariance.points import Site
from sparselmm.covariance.random import RandomCovariance
from sparselmm.likelihood.generalised.families import Family


def generalised_model(
    slots: Sequence[Slot], effects: tuple[RandomCovariance, ...], family: Family | None, mean_square: float = 1.0
) -> CovarianceModel:
    """Its parameters are G's `slots`, then any family's own, which are scaled by the response's `mean_square`."""
    binder, context = Binder(), Context(Site(np.empty((1, 0))))
    binder.slots.extend(slots)
    if family is not None:
        for name, kind in family.parameters.items():
            span = slice(binder.size, binder.size + kind.size)
            binder.slots.append(Slot(family.name, name, kind.adapted(context, family, mean_square), span))
    noise = Binder().leaf(Independent(variance=1.0), 0, context, "", Scale(1.0))  # there is no R to estimate
    return CovarianceModel(Parameters(tuple(binder.slots)), effects, noise, (), bandwidth=0)
