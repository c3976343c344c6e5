"""Means of a generalised fit that are no transform of one contrast: those of the population, and those with parts."""

from collections.abc import Callable

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.errors import InputError
from sparselmm.families.means import parts_in_mean, population_mean
from sparselmm.families.response import GeneralisedFamily, RowData
from sparselmm.inference.delta import Linearisation, linearise
from sparselmm.means.reference_grid import ReferenceGrid
from sparselmm.model.fitted import FittedModel, beta_of


def response_means(
    fit: FittedModel, grid: ReferenceGrid, contrasts: Floats, offsets: Floats, proportional: bool, population: bool
) -> Linearisation:
    """The mean response at each row of the grid: at random effects of zero, or in the `population` over them all.

    Every linear predictor is first averaged over the other factors, and so is the variance of the random part.
    """
    family, specification = fit.model.family, fit.model.specification
    assert isinstance(family, GeneralisedFamily)
    if family.zeros == "hurdle" and specification.trials:
        raise InputError("Beyond a hurdle the mean share depends on the trials. Use predict() on rows that have them.")
    parts = {}
    for part in specification.parts:
        if part.name in parts_in_mean(family):
            columns = grid.average_of(part.terms, part.row_space.columns, proportional)
            parts[part.name] = np.where(part.row_space.contains(columns)[:, None], columns, np.nan)[
                :, part.row_space.kept
            ]
    rows = RowData(len(contrasts), parts=parts)
    variance = _random_variance(fit, grid, proportional) if population else lambda _: np.zeros(len(contrasts))

    def means(eta: Floats, constrained: Floats) -> Floats:
        return population_mean(family.at(constrained).on(rows), eta, variance(constrained))

    eta = contrasts @ beta_of(fit) + offsets
    with np.errstate(invalid="ignore"):  # what is not estimable stays NaN
        return linearise(fit, means, eta, contrasts @ fit.model.basis.matrix, family.response.unit)


def _random_variance(fit: FittedModel, grid: ReferenceGrid, proportional: bool) -> Callable[[Floats], Floats]:
    """The mean of zᵀGz at each row of the grid, as a function of the covariance parameters."""
    specification = fit.model.specification
    random = specification.formula.random
    squares = [  # for each group, a mean of zzᵀ for each of its terms
        [
            grid.average_of(random[term].terms, specification.random_columns[term], proportional, squared=True)
            for term in terms
        ]
        for terms in specification.terms_by_group
    ]

    def variance(constrained: Floats) -> Floats:
        total = np.zeros(int(np.prod(grid.shape)))
        for effects, of_terms in zip(fit.model.covariance.at(constrained).effects, squares, strict=True):
            for piece, square in zip(effects.pieces, of_terms, strict=True):
                total += square @ (piece.to_user @ piece.matrix @ piece.to_user.T).ravel()
        return total.clip(0)

    return variance
