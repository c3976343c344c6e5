"""The group `/model` of a file becomes a fit: a model, its estimates, and with the data its rows too."""

import json
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from sparselmm.covariance.binding import DispersionColumns, residual_bandwidth
from sparselmm.covariance.parameters import Parameters
from sparselmm.covariance.points import Gaps
from sparselmm.design.encoding import Design, ModelSpecification, encode_fitted_rows
from sparselmm.design.fingerprint import fingerprint
from sparselmm.design.frame import Table
from sparselmm.design.summary import DesignMetadata
from sparselmm.design.terms import encode_terms
from sparselmm.diagnostics.shares import Shares
from sparselmm.engine.evaluators import ByLevels, ByStatistics
from sparselmm.engine.gaussian import GaussianLikelihood
from sparselmm.engine.observations import Basis
from sparselmm.engine.routes import BandedForm, Route, operator_form
from sparselmm.errors import InputError
from sparselmm.families.family import Family, GaussianFamily, GeneralisedFamily
from sparselmm.inference.information import Sensitivity
from sparselmm.inference.wald import default_options
from sparselmm.linalg.solvers import choose_solver
from sparselmm.means.margins import Margins
from sparselmm.messages import few
from sparselmm.model.binding import Model, Starts, bind_covariance
from sparselmm.model.estimation import choose_family
from sparselmm.model.fitted import Attempt, Estimates, FittedModel, QuadratureError, RowsInMemory
from sparselmm.model.generalised import generalised_likelihood
from sparselmm.optimise.newton import Maximum, attempt
from sparselmm.storage.guards import refuse_code
from sparselmm.storage.sandwiches import SummedSandwich
from sparselmm.storage.schema import read_margins, read_recipe
from sparselmm.storage.statement import Plain, read_group, read_residual
from sparselmm.storage.version_1 import migrated
from sparselmm.storage.version_1_expressions import with_functions
from sparselmm.storage.version_1_tables import as_fitted

_CHANGED = "A covariance structure has changed since the fit was saved: {}. Register it as it was then, or fit again."
_ABSOLUTE_CHANGE, _RELATIVE_CHANGE = 1e-4, 1e-8  # of the log-likelihood, beyond which the model is another


def read_fit(arrays: xr.Dataset, data: Any, context: Mapping[str, Any] | None) -> FittedModel:
    arrays = migrated(arrays)
    saved = json.loads(arrays.attrs["description"])
    family = choose_family(saved["family"], saved["link"])
    chosen = {name: saved["defaults"][name] for name in ("df", "information", "covariance", "cluster", "confidence")}
    options = default_options(family, saved["method"] == "reml", chosen)
    specification = read_recipe(arrays.attrs["recipe"], with_functions(context))
    margins = read_margins(arrays.attrs["margins"])
    refuse_code(specification, options.cluster, "loaded")

    design = None if data is None else _fitted_design(saved["rows"], specification, margins, data)
    model = _model(saved, arrays, _outline(saved, arrays, specification, design), family, design)
    arrays = _by_label(arrays, model.covariance.parameters)
    estimates = _estimates(saved, arrays, margins)
    own = estimates.constrained[len(estimates.constrained) - len(family.parameters) :]
    model = replace(model, covariance=model.covariance.at(estimates.constrained), family=family.at(own))
    attempts = tuple(Attempt(one["residual"], one["outcome"], one["reason"]) for one in saved["attempts"])
    if design is None:
        estimates.derived.update(_sandwiches(saved, arrays))  # with the rows they are made anew, for any contrast
        return FittedModel(model, estimates, None, None, options, attempts)

    rows = RowsInMemory.of(model, design)
    maximum = _maximum(model, estimates, rows)
    return FittedModel(replace(model, covariance=maximum.point.model), estimates, rows, maximum, options, attempts)


def _outline(
    saved: Plain, arrays: xr.Dataset, specification: ModelSpecification, design: Design | None
) -> DesignMetadata:
    dispersion = None
    if names := specification.dispersion_columns:
        columns = None if design is None else design.dispersion
        variances = np.ones(len(names)) if columns is None else columns.var(axis=0)  # they only scale a search's steps
        dispersion = DispersionColumns(names, np.array(saved["dispersion_centre"]), variances)
    return DesignMetadata(
        specification=specification if design is None else design.specification,
        r_factor=arrays["triangles"].values[0],
        groups=tuple(map(read_group, saved["groups"])),
        spacing=tuple(map(_measured, saved.get("measured", ()))),
        dispersion=dispersion,
        n_obs=saved["rows"]["used"],
        left_out=saved["rows"]["left_out"],
        level_counts=saved["rows"]["levels"],
        notes=tuple(saved["notes"]),
    )


def _measured(plain: Plain) -> dict[str, Any]:
    facts = {"block_size": plain["largest_block"]} if "largest_block" in plain else {}
    if "level_variances" in plain:
        facts["variances"] = np.array(plain["level_variances"])
    if gaps := plain.get("gaps"):
        sizes = {"shortest": gaps["shortest"], "short": gaps["short"], "typical": gaps["median"], "span": gaps["span"]}
        facts["gaps"] = Gaps(**sizes, whole=gaps["whole"], step=gaps["step"], longest=gaps["longest_lag"])
    return facts


def _model(saved: Plain, arrays: xr.Dataset, metadata: DesignMetadata, family: Family, design: Design | None) -> Model:
    """The rows, where there are any, only set the scales on which a profile or a refit will step."""
    solver = "superlu" if saved["solver"] == "superlu" else choose_solver(None)
    residual = read_residual(saved["residual"]) if isinstance(family, GaussianFamily) else None
    total = 1.0 if residual is None else sum(saved["variances"]["groups"]) + saved["variances"]["residual"]
    weight = 1.0 if design is None or design.weights is None else float(design.weights.mean())
    count = len(metadata.groups)
    starts = Starts([total / count for _ in metadata.groups], weight * total / (count + 1), total, design)
    covariance, facts = bind_covariance(metadata, family, residual, starts)

    route = Route(BandedForm(0), None, solver)
    if residual is not None:
        blocks = saved["blocks"]
        covariance = replace(covariance, absorbed=blocks["absorbed_group"])
        operator = operator_form(residual_bandwidth(residual) if covariance.absorbed is None else None)
        route = Route(
            operator, ByLevels if blocks["linear"] else ByStatistics if blocks["proportional"] else None, solver
        )
    basis = Basis(arrays["triangles"].values[1])
    return Model(metadata, family, residual, saved["method"] == "reml", covariance, route, basis, facts)


def _estimates(saved: Plain, arrays: xr.Dataset, margins: Margins) -> Estimates:
    check, variances = saved.get("node_check"), saved["variances"]
    derived = _derived_for_tests(arrays)
    derived["margins"] = margins
    derived["shares"] = Shares(variances["fixed"], np.array(variances["groups"], float), variances["residual"])
    derived["fingerprint"] = int(saved["rows"]["fingerprint"], 16)
    derived["independent_subjects"] = saved["rows"]["independent_subjects"]
    return Estimates(
        constrained=arrays["natural"].values,
        identified=arrays["informed"].values > 0,
        coefficients=arrays["coefficients"].values,
        loglik=saved["working_loglik"],
        converged=True,
        iterations=saved["iterations"],
        singular=saved["singular"],
        variance_growth=saved.get("variance_growth", 1.0),
        nodes=saved.get("nodes"),
        quadrature_error=check and QuadratureError(check["estimates"], check["loglik"], check["enough"]),
        factorisations=tuple(saved.get("factorisations", ())),  # the earliest files do not say
        derived=derived,
    )


def _derived_for_tests(arrays: xr.Dataset) -> dict[Hashable, Any]:
    names: dict[Hashable, str] = {"covariance": "covariance", "between_within": "between_within_df"}
    derived: dict[Hashable, Any] = {}
    for information in ("observed", "expected"):
        names["errors", information] = f"{information}_errors"
        names["adjusted", information] = f"{information}_kenward_roger"
        if f"{information}_slopes" in arrays:
            root, slopes = arrays[f"{information}_root"].values, arrays[f"{information}_slopes"].values
            derived["sensitivity", information] = Sensitivity(root, slopes)
    if "coefficient_root" in arrays:
        derived["joint_root"] = np.vstack([arrays["observed_root"].values, arrays["coefficient_root"].values])
    return derived | {key: arrays[name].values for key, name in names.items() if name in arrays}


def _sandwiches(saved: Plain, arrays: xr.Dataset) -> dict[Hashable, SummedSandwich]:
    sums = ("covariance", "term_df", "whitening", "quadratic", "quartic")
    return {
        ("sandwich", one["covariance"], one["cluster"]): SummedSandwich(
            *(arrays[f"sandwich_{name}"].values[place] for name in sums)
        )
        for place, one in enumerate(saved.get("sandwiches", ()))
    }


def _maximum(model: Model, estimates: Estimates, rows: RowsInMemory) -> Maximum[Any]:
    """The likelihood at the saved estimates, which must have the saved value."""
    likelihood: Any = GaussianLikelihood(rows.chunks, model.covariance, model.restricted)
    constrained = estimates.constrained
    if isinstance(model.family, GeneralisedFamily):
        assert estimates.nodes is not None
        beta = estimates.coefficients
        likelihood = generalised_likelihood(rows.chunks, model.covariance, model.family, beta, estimates.nodes)
        constrained = np.r_[constrained, beta]
    point = attempt(likelihood, likelihood.parameters.unconstrained(constrained))
    allowed = _ABSOLUTE_CHANGE + _RELATIVE_CHANGE * abs(estimates.loglik)
    if point is None or not abs(point.value - estimates.loglik) <= allowed:
        raise InputError(
            "These are the fitted rows, but the saved model no longer gives them the saved likelihood. A function in "
            "context=, or the code of a covariance structure, has changed. Use the fit's own, or fit again."
        )
    return Maximum(point, True, estimates.iterations, point.curvature)


def _fitted_design(rows: Plain, specification: ModelSpecification, margins: Margins, data: Any) -> Design:
    """The data's design, if they are those that were fitted: as they are, or as the first release read them."""
    try:
        design = _design(specification, data)
        _require_fitted(rows, design, design.table)
    except InputError as refusal:
        try:
            fitted = as_fitted(data, specification, margins)
            design = _design(fitted.specification, fitted.data)
            _require_fitted(rows, design, fitted.table(design.rows.used))
        except (InputError, LookupError, TypeError, ValueError):
            raise refusal from refusal.__cause__
    if {*rows["levels"]} - {factor.name for factor in design.all_groups}:  # a sandwich would evaluate the name
        raise ValueError("its groups are not those of its formula")
    # A refit's type III tests need formulaic's record of the coding, which a file does not hold.
    specification = design.specification
    table = Table(design.columns, design.rows, specification.borrowed.values, specification.learnt)
    return replace(
        design, specification=replace(specification, fixed_spec=encode_terms(specification.formula.fixed, table)[1])
    )


def _design(specification: ModelSpecification, data: Any) -> Design:
    try:
        return encode_fitted_rows(specification, data)
    except InputError as error:
        raise InputError(f"The saved model cannot be laid over these data. {error}") from error


def _require_fitted(rows: Plain, design: Design, table: pd.DataFrame) -> None:
    counts = {group.name: len(group.levels) for group in design.all_groups}
    if len(table) != rows["used"]:
        difference = f"they have {len(table):,} usable rows, and it had {rows['used']:,}"
    elif fingerprint(table) != int(rows["fingerprint"], 16):
        difference = f"some value of {few(list(design.specification.kinds), 30)} differs"
    elif others := [name for name in counts if counts[name] != rows["levels"].get(name, counts[name])]:
        difference = f"{others[0]} has another number of levels"  # a fingerprint sees only a long number's first digits
    else:
        return
    raise InputError(
        f"These are not the data of the saved fit: {difference}. Pass the same rows, in any order. "
        "For other rows, load without data and use predict or forecast."
    )


def _by_label(arrays: xr.Dataset, parameters: Parameters) -> xr.Dataset:
    """The arrays in the order of these parameters, which must mean what they did."""
    then, now = arrays["parameter"].values.tolist(), parameters.labels
    if sorted(then) != sorted(now):
        sides = {"it had": [one for one in then if one not in now], "it has": [one for one in now if one not in then]}
        raise InputError(_CHANGED.format(" and ".join(f"{side} {few(own)}" for side, own in sides.items() if own)))
    arrays = arrays if then == now else arrays.sel(parameter=now)
    reported, (lower, upper) = arrays["shown"].values, parameters.limits
    errors = arrays["observed_errors" if "observed_errors" in arrays else "expected_errors"].values
    slack = np.nan_to_num(1e-8 * np.abs(reported), posinf=0) + np.nan_to_num(1e-6 * errors, posinf=0)
    same = np.isclose(parameters.reported(arrays["natural"].values).clip(lower, upper), reported, rtol=0, atol=slack)
    if len(other := np.array(now)[~same & (arrays["informed"].values > 0)]):
        raise InputError(_CHANGED.format(f"the kind or the range of {few(other.tolist())} is another"))
    return arrays
