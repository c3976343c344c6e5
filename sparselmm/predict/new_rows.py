"""Predictions and forecasts for a user's new rows."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from sparselmm.arrays import Floats
from sparselmm.design.columns import Factor
from sparselmm.design.encoding import Design, Wanted, encode_new_rows, random_matrices
from sparselmm.design.factors import align, to_factor
from sparselmm.design.sources import column_names, is_lazy
from sparselmm.engine.observations import Observations
from sparselmm.errors import InputError
from sparselmm.families.family import GeneralisedFamily
from sparselmm.families.links import Link
from sparselmm.inference.information import coefficient_covariance
from sparselmm.inference.wald import chosen_options, wald_inference
from sparselmm.messages import few, no_such_column, require_choice, require_switch, require_unused
from sparselmm.model.checks import refuse_duplicate_coordinates
from sparselmm.model.fitted import (
    NO_ROWS,
    FittedModel,
    beta_of,
    covariance_used,
    design_of,
    group_index,
    require_gaussian,
)
from sparselmm.predict.predictor import Prediction, Predictor, linearised, population_mean
from sparselmm.predict.random_effects import MODEL_BASED, random_part
from sparselmm.predict.uncertainty import uncertainty_of

CallerNames = Mapping[str, Any] | None


def predict(
    fit: FittedModel, new: Any, random: Any, scale: str, confidence: float | None, context: CallerNames
) -> xr.Dataset:
    _require_in_memory(new)
    options, family = chosen_options(fit, confidence=confidence), fit.model.family
    require_choice("scale", scale, ("response", "link"))
    groups = _chosen_groups(fit, random)
    if random is True:
        _require_groups(fit, new)
    rows = encode_new_rows(fit.model.specification, new, Wanted(groups), context)
    if groups:
        found = _with_random_effects(fit, new, rows, options.confidence)
        columns, method = _columns(found.mean, np.sqrt(found.variance), found.margin, rows), MODEL_BASED
    else:
        chosen = chosen_options(fit)
        table = wald_inference(fit, chosen).table(rows.x, options.confidence)
        columns, method = _columns(table.estimate, table.std_error, table.upper - table.estimate, rows), chosen.record
    if isinstance(family, GeneralisedFamily):
        method = method | {"scale": scale, "link": family.link.name}
        if scale == "response":
            columns = _through_link(family.link, columns)
            columns["population_mean"] = _population_mean(fit, new, rows, context)
    return _labelled(columns, rows, method | covariance_used(fit), options.confidence)


def _with_random_effects(fit: FittedModel, new: Any, rows: Design, confidence: float) -> Prediction:
    if fit.rows is None:
        raise InputError(f"Pass random=False for the population's line. {NO_ROWS}")
    predictor = _predictor(fit, confidence)
    fit = fit.rows.around(fit, new)
    fitted, family = design_of(fit), fit.model.family
    joint = fit.model.observations(fitted, rows)
    if isinstance(family, GeneralisedFamily):
        eta = fitted.x @ beta_of(fit) + random_part(fit)
        joint, model = linearised(joint, fit.model.covariance, family, eta)
        predictor = replace(predictor, model=model)
    return predictor(joint, np.arange(len(joint)) < len(fitted), errors=False)


def _through_link(link: Link, columns: dict[str, Floats]) -> dict[str, Floats]:
    """The standard error is the delta method's."""
    slope = link.mean_slope(columns["estimate"])
    return {name: slope * values if name == "std_error" else link.mean(values) for name, values in columns.items()}


def _require_in_memory(*tables: Any) -> None:
    if any(map(is_lazy, tables)):
        raise InputError("New rows and histories must be in memory. Call .compute() on them; or see fitted().")


def forecast(
    fit: FittedModel, new: Any, history: Any, noise: bool, joint: bool, confidence: float | None, context: CallerNames
) -> xr.Dataset:
    require_switch("noise", noise)
    require_switch("joint", joint)
    require_gaussian(fit, "forecast")
    _require_in_memory(new, history)
    options, specification = chosen_options(fit, confidence=confidence), fit.model.specification
    rows, given = encode_new_rows(specification, new, Wanted.everything(specification, response=False), context), None
    if history is not None:
        given = encode_new_rows(specification, history, Wanted.everything(specification), context)
    pieces, kept = _observed(fit if fit.rows is None else fit.rows.around(fit, new), rows, given)
    together = fit.model.observations(*pieces, rows)
    if given is not None and len(given.x):
        _check_history(fit, given, together.take(np.arange(len(kept) - len(given.x), len(kept))))
    if not kept.all():
        together = together.take(np.flatnonzero(np.r_[kept, np.ones(len(rows.x), bool)]))
    predictor = _predictor(fit, options.confidence)
    found = predictor(together, np.arange(len(together)) < kept.sum(), errors=True, noise=noise, joint=joint)
    columns = _columns(found.mean, np.sqrt(found.variance), found.margin, rows)
    result = _labelled(columns, rows, MODEL_BASED | covariance_used(fit), options.confidence)
    if found.covariance is None:
        return result
    return result.assign(
        covariance=_square(np.where(rows.estimable & rows.estimable[:, None], found.covariance, np.nan), rows)
    )


def _predictor(fit: FittedModel, confidence: float) -> Predictor:
    return Predictor(
        model=fit.model.covariance,
        identified=fit.estimates.identified,
        coefficients=fit.estimates.coefficients,
        covariance=coefficient_covariance(fit),
        route=fit.model.route,
        uncertainty=uncertainty_of(fit),
        confidence=confidence,
    )


def _chosen_groups(fit: FittedModel, random: Any) -> list[int]:
    if isinstance(random, bool | np.bool_):
        return list(range(len(fit.model.metadata.groups))) if random else []
    if not isinstance(random, Collection):
        raise InputError(f"random must be True, False or a list of groups, not {random!r}.")
    return sorted({group_index(fit, str(name)) for name in ([random] if isinstance(random, str) else random)})


def _observed(fit: FittedModel, new: Design, history: Design | None) -> tuple[list[Design], NDArray[np.bool_]]:
    """The fitted rows and the history, and which of their rows count. Without the first, the second must be all."""
    advice = "Pass the subjects' earlier rows as history=."
    if history is not None and fit.rows is None:
        if not fit.estimates.derived["independent_subjects"]:
            advice = "A term of this model crosses subjects, or holds several, so a history alone is not enough."
        elif not len(unnamed := _unnamed(fit, new, history)):
            return [history], np.ones(len(history.x), bool)
        else:  # they may have been fitted, and would be taken for new
            advice = f"The history does not name {few(unnamed)}. Give a new subject one row there, with no response."
    if fit.rows is None:
        raise InputError(f"{advice} {NO_ROWS}")
    fitted = design_of(fit)
    if history is None:
        return [fitted], np.ones(len(fitted.x), bool)
    replaced = np.ones(len(fitted), bool) if fitted.subject is None else _named_in(history, fitted.subject)
    return [fitted, history], np.r_[~replaced, np.ones(len(history.x), bool)]


def _unnamed(fit: FittedModel, new: Design, history: Design) -> Collection[Any]:
    name = fit.model.specification.subject
    if name is None or not len(new.x):
        return ()
    if name not in new.rows.coordinates:
        raise InputError(f"The new rows need the column {name!r}, to say whose they are.")
    subjects = to_factor(new.rows.coordinates[name].take(new.rows.used).dropna(), name)
    return subjects.levels[np.unique(subjects.codes[~_named_in(history, subjects)])]


def _require_groups(fit: FittedModel, new: Any) -> None:
    specification, available = fit.model.specification, column_names(new)
    for name in (name for spec in specification.formula.random for variable in spec.group for name in variable.names):
        if name in specification.kinds and name not in available:
            raise InputError(f"{no_such_column(name, available)} To leave out random effects, pass random=False.")


def _named_in(history: Design, subjects: Factor) -> NDArray[np.bool_]:
    """The rows of the subjects that a history names, even with no response."""
    if subjects.name not in history.rows.coordinates:
        raise InputError(f"The history needs the column {subjects.name!r}, to say whose rows it holds.")
    own, named = align([subjects, to_factor(history.rows.coordinates[subjects.name].dropna(), subjects.name)])
    return np.isin(own, named)


def _check_history(fit: FittedModel, history: Design, rows: Observations) -> None:
    if len(unknown := np.flatnonzero(~history.estimable)):
        raise InputError(
            f"The fit has no estimate of the mean at the history's {history.rows.describe(unknown)}. Leave those out."
        )
    if fit.model.residual is not None:
        refuse_duplicate_coordinates(fit.model.covariance, rows, fit.model.residual, history.rows.describe)


def _population_mean(fit: FittedModel, new: Any, rows: Design, context: CallerNames) -> Floats:
    """The mean over all random effects, which needs their columns and none of their labels."""
    variance = np.zeros(len(rows.x))
    for effects, z in zip(
        fit.model.covariance.effects, random_matrices(fit.model.specification, new, rows.rows, context), strict=True
    ):
        z = z @ effects.standardiser
        variance += np.einsum("nq,nq->n", z @ effects.matrix, z)
    eta = rows.x @ beta_of(fit) + (0 if rows.offset is None else rows.offset)
    return np.where(rows.estimable, population_mean(fit.model.family.link, eta, variance.clip(0)), np.nan)


def _columns(mean: Floats, std_error: Floats, margin: Floats, rows: Design) -> dict[str, Floats]:
    estimate = mean + np.where(rows.estimable, 0 if rows.offset is None else rows.offset, np.nan)
    return {
        "estimate": estimate,
        "std_error": np.where(rows.estimable, std_error, np.nan),
        "lower": estimate - margin,
        "upper": estimate + margin,
    }


def _labelled(columns: Mapping[str, Floats], rows: Design, method: Mapping[str, Any], confidence: float) -> xr.Dataset:
    require_unused({*rows.rows.dimensions, *rows.rows.coordinates}, columns)
    stacked = rows.rows.label(np.column_stack(list(columns.values())), "", {"result column": list(columns)})
    return stacked.to_dataset("result column").assign_attrs(method, confidence=confidence)


def _square(covariance: Floats, rows: Design) -> xr.DataArray:
    """Over the rows' dimensions, and again over those with the suffix `_2`."""
    places = rows.rows.label(np.arange(len(covariance), dtype=float), "")
    index = places.fillna(-1).values.astype(int).ravel()
    values = np.pad(covariance, (0, 1), constant_values=np.nan)[np.ix_(index, index)].reshape(places.shape * 2)
    second = {f"{dim}_2": places[dim].values for dim in places.dims}
    return xr.DataArray(values, {**places.coords, **second}, (*places.dims, *second))
