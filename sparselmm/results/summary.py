"""What the summary of a fit says."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from sparselmm.arrays import Floats
from sparselmm.design.groups import groups_of
from sparselmm.inference.contrasts import Options
from sparselmm.results.report import Section, Summary

if TYPE_CHECKING:
    from sparselmm.results.fit import Fit

_SOLVERS = {"cholmod": "CHOLMOD", "superlu": "SuperLU"}


def summarise(fit: "Fit", options: Options) -> Summary:
    kind = "Linear mixed model" if fit._design.random else "Linear model by generalised least squares"
    state = "" if fit.converged else ": NOT CONVERGED"
    title = f"{kind}, fitted by {fit.method.upper()} on {_SOLVERS[fit.solver]}{state}"
    if not fit.converged:  # away from a maximum there are no standard errors to show
        values = fit._solution.model.parameters.shown(fit._solution.natural)
        rows = [
            [label, _number(value)] for label, value in zip(fit._solution.model.parameters.labels, values, strict=True)
        ]
        return Summary(title, list(_facts(fit)), [Section("Last iterate", ["", "Value"], rows)], [])
    parameters = fit.covariance_parameters(confidence=options.confidence)
    sections = [_fixed(fit, options), _random(fit), _parameters(parameters, options)]
    return Summary(title, list(_facts(fit)), [s for s in sections if s.rows], list(_notes(fit, parameters)))


def _facts(fit: "Fit") -> Iterator[tuple[str, str]]:
    design = fit._design
    yield "Formula", design.formula
    yield "Residual", str(fit._residual)
    factors = [*(group.factor for group in groups_of(design.random)), *(axis.group for axis in design.axes)]
    counts = {factor.name: len(factor.levels) for factor in factors if factor is not None}
    yield "Data", ", ".join([f"{fit.n_obs:,} rows", *(f"{count:,} levels of {name}" for name, count in counts.items())])
    if design.rows.left_out:
        yield "Left out", ", ".join(f"{count:,} with {cause}" for cause, count in design.rows.left_out.items())
    yield "Fit", f"log-likelihood {fit.loglik:.3f}, AIC {fit.aic:.2f}, BIC {fit.bic:.2f}"


def _fixed(fit: "Fit", options: Options) -> Section:
    found = fit.fixed_effects(**vars(options))
    rows = [
        [str(term), *_with_error(row[0], row[1]), f"{row[2]:.1f}", f"{row[3]:.2f}", _p_value(row[4]), *_interval(row)]
        for term, row in zip(found["term"].values, found.to_dataarray().values.T, strict=True)
    ]
    header = ["", "Estimate", "Std. error", "df", "t", "p", *_interval_header(options)]
    return Section("Fixed effects (Satterthwaite's degrees of freedom)", header, rows)


def _random(fit: "Fit") -> Section:
    rows = []
    for group in groups_of(fit._design.random):
        matrix = fit.random_covariance(group.factor.name).values
        deviations = np.sqrt(matrix.diagonal())
        with np.errstate(all="ignore"):
            correlations = matrix / deviations / deviations[:, None]
        for place, column in enumerate(group.columns):
            earlier = " ".join(f"{value:5.2f}" for value in correlations[place, :place])
            rows.append(["" if place else group.factor.name, column, _number(deviations[place]), earlier])
    width = max((len(row[3]) for row in rows), default=0)
    header = ["Group", "Term", "Std. dev.", "Correlations" if width else ""]
    rows = [[*row[:3], row[3].ljust(max(width, len(header[3])))] for row in rows]
    return Section("Random effects", [*header[:3], header[3].ljust(width)], rows, labels=2)


def _parameters(found: xr.Dataset, options: Options) -> Section:
    rows = [
        [str(name), *_with_error(row[0], row[1]), *_interval(row)]
        for name, row in zip(found["parameter"].values, found.to_dataarray().values.T, strict=True)
    ]
    return Section("Covariance parameters", ["", "Estimate", "Std. error", *_interval_header(options)], rows)


def _notes(fit: "Fit", parameters: xr.Dataset) -> Iterator[str]:
    design = fit._design
    for attempt in fit.attempts[:-1]:
        yield f"{attempt.residual} was tried first, and was {attempt.outcome}. {attempt.reason}"
    if fit.singular:
        yield "The fit is singular: a random effect has no variance, or is a combination of the others."
    names, estimates = parameters["parameter"].values, parameters["estimate"].values
    lower, upper = fit._solution.model.parameters.limits
    if (limited := (estimates <= lower) | (estimates >= upper)).any():
        yield f"At the limit of its range: {'; '.join(names[limited])}."
    if (unknown := np.isnan(estimates)).any():
        yield f"No rows inform {'; '.join(names[unknown])}."
    if design.fixed.aliased:
        yield f"Dropped as zero, or aliased with earlier columns: {', '.join(design.fixed.aliased)}."
    yield from dict.fromkeys([*design.notes, *(note for axis in design.axes for note in axis.notes)])


def _number(value: float, error: float = np.nan) -> str:
    """Four significant digits, or as many more as show two of the standard error."""
    digits = 4
    if value and 0 < error < np.inf and np.isfinite(value):
        digits = int(np.clip(np.floor(np.log10(abs(value))) - np.floor(np.log10(error)) + 2, 4, 15))
    if 10**digits <= abs(value) < 1e9:
        return f"{value:.0f}"
    return f"{value:#.{digits}g}".rstrip(".") if value else "0"


def _with_error(estimate: float, error: float) -> list[str]:
    return [_number(estimate, error), _number(error)]


def _interval(row: Floats) -> list[str]:
    return [_number(limit, row[1]) for limit in row[5:7]]


def _interval_header(options: Options) -> list[str]:
    return [f"{side} {100 * options.confidence:g}%" for side in ("Lower", "Upper")]


def _p_value(value: float) -> str:
    return "<.0001" if value < 1e-4 else f"{value:.4f}"
