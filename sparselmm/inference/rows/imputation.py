"""Draws of missed responses given the observed ones, and Rubin's rules for what is estimated from them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.model import CovarianceModel
from sparselmm.errors import InputError
from sparselmm.inference.rows.kriging import Kriging
from sparselmm.inference.rows.simulation import Sampler
from sparselmm.inference.solutions.gaussian import GaussianSolution
from sparselmm.likelihood.maximise import hessian
from sparselmm.likelihood.observations import Observations

_TRIES = 50  # at drawing parameters for which V is positive definite


def imputations(
    solution: GaussianSolution, rows: Observations, solver: str, count: int, random: np.random.Generator
) -> Iterator[Floats]:
    """Draws at the rows that follow the fitted ones, whose y must be zero. Any offset is left to be added.

    Each takes covariance parameters from their large-sample law, then β given those, then the responses given both.
    """
    point, model = solution.point, solution.model
    kriging = Kriging(rows, np.arange(len(rows)) < len(solution.observations), model, True, solver)
    sampler = Sampler(rows, model, True, solver)
    _require_known(solution, sampler)
    root = _free_root(solution)

    def draw() -> Floats:
        there = point.likelihood(point.free + root @ random.standard_normal(len(root)))
        weights = there.residual + there.coefficient_root @ random.standard_normal(len(there.coefficients))
        noise = sampler.colour(there.model, random.standard_normal((sampler.size, 1)))
        # The error of predicting the noise is a conditional draw; that of y − Xβ is minus the conditional mean.
        return kriging.at(there.model).errors(noise - rows.combine(weights)[:, None])[:, 0]

    def proper_draw() -> Floats:
        for _ in range(_TRIES):
            try:
                return draw()
            except (ArithmeticError, np.linalg.LinAlgError):
                continue
        raise InputError("V is singular at almost all likely parameters. Impute from a simpler covariance.")

    return (proper_draw() for _ in range(count))


def _free_root(solution: GaussianSolution) -> Floats:
    """A root of the parameters' covariance in the free form, where every draw is valid, even next to a boundary."""
    point = solution.point
    if not len(point.free):
        return np.empty((0, 0))
    values, axes = np.linalg.eigh(hessian(point.likelihood, point))
    # Free numbers are of order one, so that is the spread along a direction about which the data say nothing.
    return axes / np.sqrt(np.maximum(values, 1))


def _require_known(solution: GaussianSolution, sampler: Sampler) -> None:
    """V over the whole grid must have a factor, and must not move with a parameter that no data informed."""
    model, natural = solution.model, solution.point.natural
    normals = np.random.default_rng(0).standard_normal((sampler.size, 1))

    def coloured(at: CovarianceModel) -> Floats:
        try:
            return sampler.colour(at, normals)
        except (ArithmeticError, np.linalg.LinAlgError):
            return np.full((1, 1), np.nan)

    here, unknown = coloured(model), np.array(model.parameters.labels)[~solution.informed]
    if len(unknown):
        there = coloured(model.at(np.where(solution.informed, natural, model.parameters.neighbours(natural)[1])))
        if not np.abs(there - here).max() <= 1e-10 * np.abs(here).max():
            raise InputError(
                f"The missed visits depend on parameters about which the data say nothing: {'; '.join(unknown[:4])}. "
                "Fit a structure that borrows across visits, such as ar1 or spatial_power."
            )
    if not np.isfinite(here).all():
        raise InputError(
            "The fitted covariance is singular, or not known, on the whole grid, as at a lag that no subject shows. "
            "Fit a structure that covers every pair of visits, such as ar1 or spatial_power."
        )


class Pooled(NamedTuple):
    estimate: Floats
    std_error: Floats
    df: Floats
    missing_information: Floats
    monte_carlo_error: Floats


def rubin(estimates: Floats, std_errors: Floats, df: Floats) -> Pooled:
    """Over the first axis, with Barnard and Rubin's degrees of freedom. `df` are those of complete data."""
    count, between, complete = len(estimates), estimates.var(axis=0, ddof=1), df.mean(axis=0)
    added = (1 + 1 / count) * between
    total = np.mean(std_errors**2, axis=0) + added
    with np.errstate(divide="ignore", invalid="ignore"):
        share = added / total
        observed = complete * (1 - 2 / (complete + 3)) * (1 - share)
        pooled = 1 / (share**2 / (count - 1) + 1 / observed)
    information = share + (1 - share) * 2 / (pooled + 3)
    return Pooled(estimates.mean(axis=0), np.sqrt(total), pooled, information, np.sqrt(between / count))
