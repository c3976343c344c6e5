"""Parameters that a user states in place of estimates, checked against the design."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.linalg import block_diag

from sparselmm.arrays import Floats
from sparselmm.covariance.context import Context
from sparselmm.covariance.matrix import CovarianceMatrix
from sparselmm.covariance.parameters import Parameters
from sparselmm.covariance.points import Site
from sparselmm.design import Design, RandomTerm
from sparselmm.design.data.sources import OBS, column_names, read_columns
from sparselmm.design.model.groups import Group, find_group, groups_of
from sparselmm.errors import InputError
from sparselmm.likelihood.generalised.families import Family
from sparselmm.wording import few

PLACEHOLDER = "simulated_response"


def with_placeholder(data: Any) -> pd.DataFrame | xr.Dataset:
    """The data with noise as a response, so that a design can be built as for a fit. No result depends on it."""
    noise = np.random.default_rng(0).standard_normal
    if isinstance(data, xr.Dataset):
        return data.assign({PLACEHOLDER: (tuple(data.sizes), noise(tuple(data.sizes.values())))})
    if not isinstance(data, pd.DataFrame):
        columns, dimensions = read_columns(data, column_names(data))
        data = pd.DataFrame(columns).set_axis(dimensions[OBS])
    return data.assign(**{PLACEHOLDER: noise(len(data))})


def stated_family(family: Family | None, shape: Any) -> Family | None:
    if family is not None and "shape" in family.parameters:
        if not (isinstance(shape, Real) and float(shape) > 0):
            raise InputError(f"The negative binomial needs a positive shape=, as in shape=2, not {shape!r}.")
        return family.having(shape=float(shape))
    if shape is not None:
        raise InputError("shape applies only with family='negative_binomial'. Leave it out, or change the family.")
    return family


def fixed_part(design: Design, coefficients: Any) -> Floats:
    """Xβ with any offset."""
    fixed, terms = design.fixed, design.fixed.all_columns
    if isinstance(coefficients, xr.DataArray) and coefficients.dims == ("term",):
        coefficients = coefficients.to_series()
    if isinstance(coefficients, Mapping | pd.Series | None):
        given = {} if coefficients is None else dict(coefficients)
        if unknown := [term for term in given if term not in terms]:
            raise InputError(f"coefficients= has {few(unknown)}, but the model's terms are {few(terms, 30)}.")
        if lacking := [term for term in terms if term not in given]:
            raise InputError(f"coefficients= lacks {few(lacking, 30)}. Give each a value, or 0 for no effect.")
        coefficients = [given[term] for term in terms]
    beta = np.atleast_1d(_numbers(coefficients, "coefficients"))
    if beta.shape != (len(terms),):
        raise InputError(f"coefficients= needs one number for each of the {len(terms)} terms: {few(terms, 30)}.")
    # An aliased column's effect passes to the columns of which it is a combination.
    beta = beta - fixed.null_space @ beta[[terms.index(term) for term in fixed.aliased]]
    total = fixed.matrix @ beta[[terms.index(term) for term in fixed.columns]]
    return total if design.offset is None else total + design.offset


def with_g(design: Design, random: Any) -> Design:
    """The design in which each group of `random` has one term, with that G held fixed."""
    if not isinstance(random, Mapping | None):
        raise InputError('random= maps each group to its G, as in random={"id": [[4, 0.5], [0.5, 1]]}.')
    groups = groups_of(design.random)
    terms = [group.terms for group in groups]
    for name, value in (random or {}).items():
        group = groups[index := find_group([one.name for one in groups], name)]
        held = f"matrix={_checked_g(group, value).tolist()}"
        terms[index] = (RandomTerm(group.factor, group.columns, group.z, "unstructured", held, None),)
    return replace(design, random=tuple(term for own in terms for term in own))


def _checked_g(group: Group, value: Any) -> Floats:
    name, columns = f"G for {group.factor.name!r}", group.columns
    if any(term.options or term.structure not in ("unstructured", "diagonal") for term in group.terms):
        raise InputError(f"{name} has a structure or values in the formula. State all its values there, after a comma.")
    if isinstance(value, xr.DataArray) and all(dim in value.indexes for dim in value.dims):
        value = value.reindex({dim: list(columns) for dim in value.dims})
    matrix = _numbers(value, name)
    matrix = np.diag(matrix.ravel()) if matrix.ndim < 2 else matrix
    if matrix.shape != (len(columns),) * 2:
        raise InputError(f"{name} must be a matrix over {few(columns, 12)}, or their {len(columns)} variances.")
    free = (np.eye(len(term.columns)) + (term.structure == "unstructured") for term in group.terms)
    if matrix[block_diag(*free) == 0].any():
        raise InputError(f"{name} has covariances that the formula sets to zero. Use one term with a single bar.")
    return CovarianceMatrix().adapted(Context(Site(matrix), columns), None, 1.0).checked(name, matrix)


def _numbers(value: Any, name: str) -> Floats:
    try:
        numbers = np.asarray(value, float)
    except (TypeError, ValueError):
        numbers = np.array(np.nan)
    if not np.isfinite(numbers).all():
        raise InputError(f"{name} must hold a finite number for each term, not {value!r}.")
    return numbers


def require_stated(parameters: Parameters) -> None:
    if lacking := [f"{slot.owner}: {slot.attribute}" for slot in parameters.slots if slot.kind.size]:
        raise InputError(
            f'No value is stated for {few(lacking, 12)}. Give a group\'s G as in random={{"id": 4.0}}, and a '
            'structure\'s values inside it, as in residual="ar1(week | id, variance=4, rho=0.6)" or '
            'residual="independent(variance=1)".'
        )
