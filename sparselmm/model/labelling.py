"""Gives a fit's results the attributes and the coordinates of its data. Data that have none give results with none."""

import re
from collections.abc import Hashable, Iterable
from contextlib import suppress

import xarray as xr

from sparselmm.design.columns import Factor
from sparselmm.design.expressions import Expression, column
from sparselmm.design.factors import to_factor
from sparselmm.design.later_columns import column_at_fitted_rows
from sparselmm.design.quantities import (
    COVARIANCE_UNITS,
    PARAMETER_UNITS,
    UNITS,
    Labelled,
    Quantity,
    per,
    product,
    with_attributes,
)
from sparselmm.design.summary import DesignMetadata
from sparselmm.errors import InputError
from sparselmm.model.binding import Model
from sparselmm.model.fitted import FittedModel, RowsInMemory

# The columns of a table that are in the units of its estimates, and what each is called.
_IN_THE_SAME_UNITS = {
    "estimate": "{}",
    "std_error": "standard error of {}",
    "conditional_sd": "conditional standard deviation of {}",
    "lower": "lower limit of {}",
    "upper": "upper limit of {}",
    "monte_carlo_error": "Monte Carlo error of {}",
    "population_mean": "population mean of {}",
}
_IN_DAYS = ("dates", "dates with a time zone", "durations")


def quantity_of(model: Model, name: str) -> Quantity:
    """A column of the data; or by its label, a variable of the model such as `log(dose)`."""
    variables = (one for one in model.specification.variables if one.label == name)
    return Quantity.of(next(variables, column(name)), model.attributes)


def response_of(model: Model) -> Quantity:
    """The formula's left side."""
    return Quantity.of(model.specification.formula.response, model.attributes)


def mean_of(model: Model, scale: str = "response") -> Quantity:
    """What the model's mean is on the `"response"` or the `"link"` scale."""
    response, family = response_of(model), model.family
    if scale == "link" and family.link.name != "identity":
        return response.derived(f"{response.name} ({family.link.name} scale)", units="")
    if trials := model.specification.trials:
        return response.derived(f"{response.name} / {quantity_of(model, trials).name}", units="")
    is_coded = model.specification.outcome in ("successes", "categories")  # a probability, or a position
    return response.derived(response.name, units="") if is_coded else response


def step_of(metadata: DesignMetadata, variable: Expression) -> str:
    """What a slope along this variable is per: its units, or failing those its name."""
    types = metadata.specification.column_types
    if variable.code is None and variable.label in types and types[variable.label].holds in _IN_DAYS:
        return "day"
    return Quantity.of(variable, metadata.attributes).units or variable.label


def units_of_terms(metadata: DesignMetadata, units: str, terms: Iterable[str]) -> list[str]:
    """Those of each term's effect on a mean in `units`, such as "mmHg/week". A column of a spline's basis has none."""
    specification = metadata.specification
    lines = {smooth.term.linear.label for smooth in specification.smooths}
    variables = {one.label: one for one in specification.variables if one.label not in lines}
    labels = "|".join(map(re.escape, sorted(variables, key=len, reverse=True)))
    piece = re.compile(rf"({labels})(\[.*?\])?(?::(?={labels})|$)")

    def of_term(term: str) -> str:
        steps = []
        start = len(term) if term == "Intercept" else 0
        while start < len(term):
            match = piece.match(term, start)
            if match is None or (match[2] and match[1] not in specification.learnt.levels):
                return ""
            if not match[2]:
                steps.append(step_of(metadata, variables[match[1]]))
            start = match.end()
        return per(units, steps)

    return [of_term(term) for term in terms]


def described(table: xr.Dataset, quantity: Quantity) -> xr.Dataset:
    """A table whose estimates are of this quantity."""
    if not quantity.is_described:
        return table
    table = table.copy()
    for name, text in _IN_THE_SAME_UNITS.items():
        if name in table.data_vars:
            own = quantity if name == "estimate" else quantity.derived(text.format(quantity.name))
            table.variables[name].attrs = own.attributes
    return table


def as_coefficients(model: Model, result: Labelled, what: str = "effect") -> Labelled:
    """A result over the terms of the model's mean."""
    return as_effects_on(mean_of(model, "link"), model.metadata, result, what)


def as_effects_on(mean: Quantity, metadata: DesignMetadata, result: Labelled, what: str = "effect") -> Labelled:
    """A result over `term`. Each term has units of its own, so they are a coordinate."""
    effect = mean.derived(f"{what} on {mean.name}", units="")
    if mean.units and UNITS not in result.coords:
        units = units_of_terms(metadata, mean.units, result["term"].values.tolist())
        result = result.assign_coords({UNITS: ("term", units)})
    return described(result, effect) if isinstance(result, xr.Dataset) else result.assign_attrs(effect.attributes)


def as_covariances(model: Model, matrix: xr.DataArray) -> xr.DataArray:
    """The covariances of some coefficients, over `term` and `term_2`."""
    mean = mean_of(model, "link")
    if mean.units:
        units = units_of_terms(model.metadata, mean.units, matrix["term"].values.tolist())
        products = [[product(first, second) for second in units] for first in units]
        matrix = matrix.assign_coords({COVARIANCE_UNITS: (("term", "term_2"), products)})
    return matrix.assign_attrs(mean.derived(f"covariance of effects on {mean.name}", units="").attributes)


def as_covariance_parameters(model: Model, table: xr.Dataset) -> xr.Dataset:
    """With the units of the variances and covariances. They are empty for other parameters, and where in doubt."""
    mean, specification = mean_of(model, "link"), model.specification
    table = described(table, mean.derived(f"covariance parameter of {mean.name}", units=""))
    if not mean.units:
        return table
    of_g: dict[str, str] = {}
    for group in model.metadata.groups:
        units = dict(zip(group.effects, units_of_terms(model.metadata, mean.units, group.effects), strict=True))
        for first, own in units.items():
            of_g |= dict.fromkeys([f"var({first})", f"variance[{first}]"], product(own, own))
            of_g |= {f"cov({first}, {second})": product(own, other) for second, other in units.items()}
    # A process that starts from zero, or is scaled by a covariate or by weights, has a variance per unit of those.
    axes = (*specification.axes, *specification.level_axes)
    is_scaled = specification.weights or any(axis.covariates or not axis.request.stationary for axis in axes)
    is_multiplier = any(axis.request.reads == "names" for axis in specification.axes)  # of a user's matrix
    of_r = {} if is_multiplier else {2: product(mean.units, mean.units), 1: mean.units}

    def of_parameter(label: str, power: int) -> str:
        owner, _, name = label.partition(": ")
        if is_scaled:
            return ""
        return of_r.get(power, "") if re.match(r"residual\b", owner) else of_g.get(name, "")

    labels, powers = table["parameter"].values.tolist(), model.covariance.parameters.powers.astype(int).tolist()
    return table.assign_coords({PARAMETER_UNITS: ("parameter", list(map(of_parameter, labels, powers)))})


def with_coordinates(fit: FittedModel, result: Labelled, factors: Iterable[Factor | str]) -> Labelled:
    """A result over the levels of some factors, with the Dataset's coordinates that are constant within those.

    A factor is one of the fitted rows, or the name of a column or a dimension.
    """
    source = None if fit.rows is None else fit.rows.of_dataset
    for factor in factors if source and source.auxiliary else ():
        assert source is not None
        name = factor if isinstance(factor, str) else factor.name
        found: dict[Hashable, xr.Variable] = {}
        if name in source.sizes:
            found = source.along_dimension(result[name])
        elif isinstance(fit.rows, RowsInMemory):  # on Dask this would take a pass over the rows
            design = fit.rows.design
            with suppress(InputError):  # a column that only labels the rows may lack values
                own = to_factor(column_at_fitted_rows(design, name), name) if isinstance(factor, str) else factor
                known = own.codes >= 0
                found = source.along_levels(design.rows.used[known], own.codes[known], own.levels, result[name])
        taken = {*result.dims, *result.coords, *(result.data_vars if isinstance(result, xr.Dataset) else [result.name])}
        result = result.assign_coords({key: values for key, values in found.items() if key not in taken})
    return with_attributes(fit.model.attributes, result)
