"""The entry point: from a formula and a table to a `Fit`."""

from collections.abc import Sequence
from difflib import get_close_matches
from inspect import signature
from typing import Any

import numpy as np
from formulaic.utils.context import capture_context
from tqdm import tqdm

from sparselmm.covariance.residual import Residual
from sparselmm.design import Design
from sparselmm.design.outline import Outline
from sparselmm.errors import ConvergenceError, IdentifiabilityError, InputError
from sparselmm.estimation.plan import Plan
from sparselmm.estimation.settings import Settings
from sparselmm.inference.options import Options
from sparselmm.linalg import choose_solver
from sparselmm.results.core import Attempt
from sparselmm.results.fit import Fit

_NO_MAXIMUM = (
    "The likelihood has no maximum that could be reached. Usually it keeps rising as V becomes singular, because the "
    "covariance has too many parameters for these data: choose a simpler structure or fewer random effects."
)


def fit(
    formula: str,
    data: Any,
    *,
    residual: str | Residual | Sequence[str | Residual] | None = None,
    dispersion: str | None = None,
    weights: str | None = None,
    method: str | None = None,
    family: str = "gaussian",
    link: str | None = None,
    trials: str | None = None,
    nodes: int | None = None,
    subject: str | None = None,
    visit: str | None = None,
    df: str | None = None,
    information: str | None = None,
    covariance: str | None = None,
    cluster: str | None = None,
    confidence: float | None = None,
    start: Fit | None = None,
    solver: str | None = None,
    progress: bool = True,
    **unknown: Any,
) -> Fit:
    """Fit the mixed model y = Xβ + Zb + ε with V = ZGZᵀ + R, or its kin for binary and counted responses.

    Args:
        formula: Fixed terms and random terms, as in `"log(bili) ~ years * trt + (1 + years | id)"`.
        data: A pandas or Polars frame, an Arrow table, a mapping of arrays, or an xarray Dataset, long or a grid.
        residual: All of R, as in `"spatial_power(years | id)"`; by default independent errors with one variance.
            Of a list, the first that is identified and converges is used.
        dispersion: Terms in which the log of the residual standard deviation is linear, as in `"~ arm"`.
        weights: A column of precision weights, by which each row's residual variance is divided.
        method: `"reml"`, the Gaussian default, or `"ml"`.
        family: `"gaussian"`, `"binomial"`, `"poisson"` or `"negative_binomial"`.
        link: For the binomial, `"logit"` (the default), `"probit"` or `"cloglog"`.
        trials: For the binomial, the column of totals of which the response counts the successes.
        nodes: Gauss-Hermite nodes per dimension; 1 is Laplace. By default, as many as make the estimates stand still.
        subject: The column or dimension that labels subjects in the results.
        visit: The column or dimension that labels visits in the results.
        df: `"satterthwaite"` (the Gaussian default), `"kenward_roger"`, `"between_within"`, `"residual"` or
            `"asymptotic"`. This and the next four are the fit's defaults, which each table or test can override.
        information: About the covariance parameters: `"observed"` (the default) or `"expected"`.
        covariance: Of the fixed effects: `"model"` (the default), or a sandwich: `"empirical"` (CR0),
            `"bias_reduced"` (CR2) or `"jackknife"` (CR3).
        cluster: The column over which a sandwich is taken; by default the outermost nested group.
        confidence: The level of intervals; by default 0.95.
        start: An earlier fit, from whose parameters to start.
        solver: `"cholmod"`, the default where it is installed, or `"superlu"`.
        progress: Whether to show a bar once the work has taken two seconds.

    Raises:
        InputError: The data or an option cannot be used.
        IdentifiabilityError: Some covariance parameters trade off exactly.
        ConvergenceError: No maximum was found. Its `fit` holds the last iterate.
    """
    _refuse_options(unknown, start)
    columns = {"dispersion": dispersion, "weights": weights, "trials": trials, "subject": subject, "visit": visit}
    tests = {
        "df": df,
        "information": information,
        "covariance": covariance,
        "cluster": cluster,
        "confidence": confidence,
    }
    plan = Plan.checked(formula, residual, method, family, link, nodes, cluster=cluster, **columns)
    options = Options.of_fit(plan.family is None, plan.restricted, **tests)
    solver, context = choose_solver(solver), capture_context(1)
    designs = plan.designs(data, context)
    with tqdm(desc="Fitting", unit=" evaluations", delay=2, leave=False, disable=not progress) as bar:
        return _first_that_works(plan, designs, options, Settings(solver, start._values if start else None, bar.update))


def _first_that_works(plan: Plan, designs: Sequence[Design], options: Options, settings: Settings) -> Fit:
    attempts: list[Attempt] = []
    result = None
    for design, residual in zip(designs, plan.residuals, strict=True):
        name = str(residual or "none")
        try:
            with np.errstate(all="ignore"):  # a step too far is an ordinary event
                solution = plan.solve(design, residual, settings)
        except IdentifiabilityError as error:
            attempts.append(Attempt(name, "not identified", str(error)))
            continue
        converged = solution.maximum.converged
        attempts.append(Attempt(name, "converged") if converged else Attempt(name, "not converged", _NO_MAXIMUM))
        result = Fit(Outline.of(design), design, residual, solution, options, settings.solver, tuple(attempts))
        if converged:
            return result
    reasons = "\n".join(f"{one.residual}: {one.reason}" if len(attempts) > 1 else one.reason for one in attempts)
    raise IdentifiabilityError(reasons) if result is None else ConvergenceError(reasons, result)


def _refuse_options(unknown: dict[str, Any], start: Any) -> None:
    for name in unknown:
        known = list(signature(fit).parameters)[2:-1]
        guess = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, known, 1))
        raise InputError(f"fit() has no option {name!r}.{guess} Its options are {', '.join(known)}.")
    if not isinstance(start, Fit | None):
        raise InputError(f"start takes an earlier Fit, not a {type(start).__name__}.")
