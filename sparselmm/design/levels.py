"""The levels of a random term with a covariance after its bar: each distinct point at which that covariance is read."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sparselmm.arrays import Ints
from sparselmm.covariance.binding import ResidualData
from sparselmm.covariance.structure import Combination, Residual, ResidualTerm, Sum, as_residual
from sparselmm.design.axes import Axis, AxisLevels, AxisRequest, AxisSpec, axis_request, parse_axis, residual_data
from sparselmm.design.columns import Factor
from sparselmm.design.expressions import Expression
from sparselmm.design.factors import representatives
from sparselmm.design.formula import ModelFormula
from sparselmm.design.frame import Table
from sparselmm.errors import InputError

_DIGITS = 14  # to which two times or places agree if they are one, as 0.1 + 0.2 and 0.3 are


@dataclass(frozen=True)
class CorrelatedTerm:
    """A random term's K, as the formula states it."""

    term: int  # its place among the random terms
    name: str  # of its group
    stated: Residual
    axes: tuple[AxisSpec, ...]


@dataclass(frozen=True)
class LevelSpecification:
    """What is needed to find such a term's levels in any rows. It holds no matrix."""

    term: int
    name: str
    axis_requests: tuple[AxisRequest, ...]
    axis_levels: tuple[AxisLevels, ...]

    @property
    def axes(self) -> tuple[AxisSpec, ...]:
        return tuple(map(parse_axis, self.axis_requests))


def correlated_terms(formula: ModelFormula, context: Mapping[str, Any]) -> tuple[CorrelatedTerm, ...]:
    """Each has a K of its own. Its group is named by its structures and their columns, and by more only if need be."""
    stated = {index: as_residual(spec.k_text, context) for index, spec in enumerate(formula.random) if spec.k_text}
    short_names = Counter(map(_short_name, stated.values()))
    seen = Counter[str]()
    found = []
    for index, covariance in stated.items():
        name = _short_name(covariance)
        if short_names[name] > 1:
            name = str(covariance)
        seen[name] += 1
        axes = tuple(parse_axis(axis_request(term)) for term in covariance.terms())
        if not any(axis.coordinates or axis.group for axis in axes):
            raise InputError(f"After a bar, {covariance} needs the columns that make its levels, as in ar1(day | id).")
        found.append(CorrelatedTerm(index, f"{name} {seen[name]}" if seen[name] > 1 else name, covariance, axes))
    return tuple(found)


def _short_name(stated: Residual) -> str:
    if isinstance(stated, ResidualTerm):
        return f"{stated.name}({stated.where})"
    assert isinstance(stated, Combination)
    if isinstance(stated, Sum):
        return " + ".join(map(_short_name, stated.parts))
    return " * ".join(f"({_short_name(part)})" if isinstance(part, Sum) else _short_name(part) for part in stated.parts)


def level_columns(axes: Sequence[AxisSpec], table: Table) -> list[Factor]:
    """The factors whose combinations are the levels: the groups, and then the coordinates."""
    measured = {
        variable for axis in axes if axis.request.reads in ("lags", "distances") for variable in axis.coordinates
    }
    measured |= {variable for axis in axes for variable in axis.covariates.values()}
    variables = [variable for axis in axes for variable in axis.group]
    variables += [variable for axis in axes for variable in (*axis.coordinates, *axis.covariates.values())]
    variables += [variable for axis in axes if not axis.group for variable in axis.by]
    return [_points(one, table) if one in measured else table.factor((one,)) for one in dict.fromkeys(variables)]


def _points(variable: Expression, table: Table) -> Factor:
    values = table.series(variable)
    if variable.makes_labels or values.dtype.kind != "f":
        return table.factor((variable,))
    codes, distinct = pd.factorize(values)
    rounded, levels = pd.factorize(np.array([float(f"{value:.{_DIGITS}g}") for value in distinct]), sort=True)
    return Factor(variable.label, rounded[codes], pd.Index(levels))


def level_data(axes_by_table: Sequence[Sequence[Axis]], codes: Ints) -> list[ResidualData]:
    """For each structure of a K, its data with a row for each level. `codes` are the levels of the tables' rows."""
    rows = representatives(codes[::-1], int(codes.max(initial=-1)) + 1)
    return [residual_data(axes).take(len(codes) - 1 - rows) for axes in zip(*axes_by_table, strict=True)]
