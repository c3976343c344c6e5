"""The entry point for planning a study: responses from stated parameters, with no fit."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from formulaic.utils.context import capture_context

from sparselmm.covariance.residual import Residual, as_residual
from sparselmm.design.formulas.formula import parse_formula, with_response
from sparselmm.design.terms.response import read_trials
from sparselmm.design.terms.table import Table
from sparselmm.errors import InputError
from sparselmm.estimation.gaussian import assemble
from sparselmm.estimation.plan import Plan
from sparselmm.estimation.stated import PLACEHOLDER, fixed_part, require_stated, stated_family, with_g, with_placeholder
from sparselmm.inference.basis import Basis
from sparselmm.inference.rows.simulation import responses
from sparselmm.linalg import NotPositiveDefinite, choose_solver
from sparselmm.results.draws import Seed, generator, on_rows


def simulate(
    formula: str,
    design: Any,
    n: int = 1,
    *,
    coefficients: Any = None,
    random: Mapping[str, Any] | None = None,
    residual: str | Residual | None = None,
    weights: str | None = None,
    family: str = "gaussian",
    link: str | None = None,
    trials: str | None = None,
    shape: float | None = None,
    subject: str | None = None,
    visit: str | None = None,
    seed: Seed = None,
) -> xr.DataArray:
    """Draw responses from a model whose parameters are all stated: over `draw`, and then `obs` or the grid.

    Args:
        formula: As for `fit`. Its left side only names the result.
        design: The planned rows: a table, or a Dataset, all of whose dimensions make the grid. It needs no response.
        n: The number of draws.
        coefficients: β, as a mapping from terms to values, a DataArray over `term`, or a list in the terms' order.
        random: G by group: a matrix in the order of the group's terms, or its diagonal, or one variance. A term may
            state its own values instead, as in `compound_symmetry(0 + machine | worker, variance=2, rho=0.5)`.
        residual: R with all its values, as in `"ar1(week | id, variance=4, rho=0.6)"`.
        weights: A column of precision weights, by which each row's residual variance is divided.
        family: `"gaussian"`, `"binomial"`, `"poisson"` or `"negative_binomial"`.
        link: For the binomial, `"logit"` (the default), `"probit"` or `"cloglog"`.
        trials: For the binomial, the column of totals of which the response counts the successes.
        shape: For the negative binomial, whose variance is μ + μ² / shape.
        subject: The column or dimension that labels subjects in the result.
        visit: The column or dimension that labels visits in the result.
        seed: A whole number or a NumPy Generator.

    Raises:
        InputError: A value is missing or out of its range, or the design cannot be used.
    """
    if not isinstance(formula, str) or isinstance(residual, list | tuple):
        raise InputError('simulate() takes a formula as text, like "y ~ time + (1 | id)", and one residual.')
    name, columns = parse_formula(formula).response.label, {"subject": subject, "visit": visit, "dispersion": None}
    stand_in = with_response(formula, PLACEHOLDER)
    plan = Plan.checked(stand_in, residual, None, family, link, None, weights=weights, trials=trials, **columns)
    chosen = stated_family(plan.family, shape)
    # Another family's design and G are assembled as a Gaussian model's, whose R then goes unused.
    errors = plan.residuals[0] or as_residual("independent(variance=1)")
    built = with_g(replace(plan, family=None).design(with_placeholder(design), errors, capture_context(1)), random)
    with np.errstate(all="ignore"):
        rows, model = assemble(built, errors, Basis(built.fixed.triangle))
    fixed = fixed_part(built, coefficients)
    require_stated(model.parameters)
    totals = read_trials(trials, Table(dict(built.table.items()), built.rows, {})) if trials else np.ones(len(rows))
    draws = responses(replace(rows, trials=totals), model, chosen, fixed, choose_solver(None), n, generator(seed))
    try:
        return on_rows(draws, n, built.rows, name)
    except NotPositiveDefinite:
        raise InputError(f"{errors} is singular on these rows. Add `+ independent(variance=...)`.") from None
