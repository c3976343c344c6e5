"""The entry point: from a formula and a table to a `Fit`."""

from collections.abc import Callable, Sequence
from difflib import get_close_matches
from inspect import signature
from typing import Any

import numpy as np
from formulaic.utils.context import capture_context
from tqdm import tqdm

from sparselmm.assembly import assemble, axis_request, refuse_faults
from sparselmm.covariance.residual import Residual, as_residual
from sparselmm.design import Design, build_design
from sparselmm.errors import ConvergenceError, IdentifiabilityError, InputError
from sparselmm.inference.contrasts import Options
from sparselmm.inference.solution import GaussianSolution
from sparselmm.likelihood.gaussian import GaussianLikelihood
from sparselmm.likelihood.identifiability import informed_parameters
from sparselmm.likelihood.part import Source
from sparselmm.likelihood.search import search
from sparselmm.linalg import choose_solver
from sparselmm.results.fit import Attempt, Fit


def fit(
    formula: str,
    data: Any,
    *,
    residual: str | Residual | Sequence[str | Residual] | None = None,
    dispersion: str | None = None,
    weights: str | None = None,
    method: str = "reml",
    subject: str | None = None,
    visit: str | None = None,
    df: str | None = None,
    confidence: float | None = None,
    start: Fit | None = None,
    solver: str | None = None,
    progress: bool = True,
    **unknown: Any,
) -> Fit:
    """Fit the mixed model y = Xβ + Zb + ε, with V = ZGZᵀ + R.

    Args:
        formula: Fixed terms and random terms, as in `"log(bili) ~ years * trt + (1 + years | id)"`.
        data: A pandas or Polars frame, an Arrow table, a mapping of arrays, or an xarray Dataset, long or a grid.
        residual: All of R, as in `"spatial_power(years | id)"`; by default independent errors with one variance.
            Of a list, the first that is identified and converges is used.
        dispersion: Terms in which the log of the residual standard deviation is linear, as in `"~ arm"`.
        weights: A column of precision weights, by which each row's residual variance is divided.
        method: `"reml"` or `"ml"`.
        subject: The column or dimension that labels subjects in the results.
        visit: The column or dimension that labels visits in the results.
        df: The default degrees of freedom of tests and intervals: `"satterthwaite"`.
        confidence: The default level of intervals: 0.95.
        start: An earlier fit, from whose covariance parameters to start.
        solver: `"cholmod"`, the default where it is installed, or `"superlu"`.
        progress: Whether to show a bar once the work has taken two seconds.

    Raises:
        InputError: The data or an option cannot be used.
        IdentifiabilityError: Some covariance parameters trade off exactly.
        ConvergenceError: No maximum was found.
    """
    _refuse_options(unknown, method, start)
    options, solver, context = (
        Options().overridden(df=df, confidence=confidence),
        choose_solver(solver),
        capture_context(1),
    )
    chain, columns = (
        _chain(residual),
        {"dispersion": dispersion, "weights": weights, "subject": subject, "visit": visit},
    )
    # A mistake anywhere in the chain is refused now, and not on the day that the fallback is needed.
    designs = [
        build_design(formula, data, axes=[*map(axis_request, one.placements())], context=context, **columns)
        for one in chain
    ]
    attempts: list[Attempt] = []
    with (
        tqdm(desc="Fitting", unit=" evaluations", delay=2, leave=False, disable=not progress) as bar,
        np.errstate(all="ignore"),
    ):
        for design, candidate in zip(designs, chain, strict=True):
            result = None
            try:
                solution = _solve(design, candidate, method.lower() == "reml", start, solver, bar.update)
            except IdentifiabilityError as error:
                attempts.append(Attempt(str(candidate), "not identified", str(error)))
                continue
            attempts.append(
                Attempt(
                    str(candidate), *(["converged"] if solution.maximum.converged else ["not converged", _NO_MAXIMUM])
                )
            )
            result = Fit(design, candidate, solution, options, solver, tuple(attempts))
            if result.converged:
                return result
    reasons = (
        "\n".join(f"{one.residual}: {one.reason}" for one in attempts) if len(attempts) > 1 else attempts[0].reason
    )
    raise IdentifiabilityError(reasons) if result is None else ConvergenceError(reasons, result)


_NO_MAXIMUM = (
    "The likelihood has no maximum that could be reached: it usually keeps rising as V becomes singular, because the "
    "covariance has too many parameters for these data. Choose a simpler structure or fewer random effects. "
    "The error's .fit shows the last iterate."
)


def _solve(
    design: Design, residual: Residual, restricted: bool, start: Fit | None, solver: str, tick: Callable[[], object]
) -> GaussianSolution:
    assembly = assemble(design, residual)
    rows, model = assembly.observations, assembly.model
    likelihood = GaussianLikelihood(Source.of(rows, model, solver), model, restricted)
    informed = informed_parameters(likelihood.source, model, restricted)
    given = None if start is None else model.parameters.start_from(start._values)
    maximum = search(likelihood, model.parameters, likelihood.sample(rows, solver), given, tick)
    if maximum is None:
        raise InputError(
            f"V is not positive definite at any starting value with residual={str(residual)!r}. If that structure is "
            "singular on these rows, add measurement error with nugget=True or `+ independent()`."
        )
    refuse_faults(maximum.point.model, rows, design, residual, "at the estimates")
    return GaussianSolution(maximum, rows, assembly.basis, informed)


def _chain(residual: Any) -> list[Residual]:
    chain = list(residual) if isinstance(residual, list | tuple) else [residual]
    if not chain:
        raise InputError("residual=[] leaves nothing to try. List one or more covariances, or leave it out.")
    return [as_residual("independent()" if one is None else one) for one in chain]


def _refuse_options(unknown: dict[str, Any], method: Any, start: Any) -> None:
    for name in unknown:
        known = list(signature(fit).parameters)[2:-1]
        guess = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, known, 1))
        raise InputError(f"fit() has no option {name!r}.{guess} Its options are {', '.join(known)}.")
    if str(method).lower() not in ("reml", "ml"):
        raise InputError(f"method must be 'reml' or 'ml', not {method!r}.")
    if not isinstance(start, Fit | None):
        raise InputError(f"start takes an earlier Fit, not a {type(start).__name__}.")
