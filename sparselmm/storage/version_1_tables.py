"""The fitted data of a specification of version 1, whose tables were read by other rules.

A zero of a SAS transport file was a tiny number, empty bytes and invisible characters were labels, and text such as
"NA" needed no declaring. A fit that is saved again keeps its fingerprint, so `as_fitted` serves files of any version.
"""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd
import xarray as xr

from sparselmm.design.columns import (
    SAS_ZERO,
    decoded,
    is_blank,
    is_category,
    is_labels,
    refuse_false_labels,
    standardise,
)
from sparselmm.design.encoding import ModelSpecification
from sparselmm.design.expressions import Expression, encode, parse_expression
from sparselmm.design.factors import to_factor
from sparselmm.design.sources import Columns, flatten, read_columns
from sparselmm.errors import InputError
from sparselmm.means.margins import Margins

_BESIDE_SAS_ZERO = np.nextafter(SAS_ZERO, 1)  # gives the same results, and is not taken for a zero


class AsFitted(NamedTuple):
    specification: ModelSpecification
    data: Any  # of which the specification makes the rows that were fitted
    columns: Columns  # as they were read then, over all rows

    def table(self, used: Any) -> pd.DataFrame:
        """What the fingerprint was taken of."""
        return pd.DataFrame({name: standardise(values.take(used), name) for name, values in self.columns.items()})


def as_fitted(data: Any, specification: ModelSpecification, margins: Margins) -> AsFitted:
    """Only the fingerprint can tell whether this is the right way to read the data."""
    names = list(specification.column_types)
    if isinstance(data, Mapping) and not isinstance(data, xr.Dataset):
        data = pd.DataFrame(
            {name: data[name] for name in (*names, specification.subject, specification.visit) if name in data}
        )
    elif not isinstance(data, pd.DataFrame | xr.Dataset):
        frame = nw.from_native(data, eager_only=True)
        data = frame.to_pandas().assign(**{name: frame[name].to_pandas() for name in names})
    response = [name for name in specification.formula.response.names if name in names]
    columns = {name: _as_read(values) for name, values in read_columns(data, names, response)[0].items()}
    for name, values in columns.items():
        has_zero = any(0 in levels for levels in known_levels(name, specification, margins))
        if isinstance(data, xr.Dataset):
            variable = data[name].variable.to_base_variable()
            cells = np.asarray(_kept(_as_read(flatten(data[name])), has_zero)).reshape(variable.shape)
            data = data.assign({name: (variable.dims, cells, variable.attrs)})
        else:
            data = data.assign(**{name: _kept(values, has_zero).array})
    labels = {name: pd.Index(values.dropna().unique()) for name, values in columns.items() if is_labels(values)}
    return AsFitted(with_declared(specification, labels), data, columns)


def known_levels(name: str, specification: ModelSpecification, margins: Margins) -> Iterator[pd.Index]:
    """Each list of the column's own values that a file has."""
    if name in margins.levels:
        yield margins.levels[name]
    if name in specification.column_types and (declared := specification.column_types[name].declared) is not None:
        yield declared
    yield from (levels for label, levels in specification.learnt.levels.items() if _is_column(label, name))
    for request, axis in zip(specification.axis_requests, specification.axis_levels, strict=True):
        visits = axis.visits if axis.schedule is None and request.needs_levels else axis.schedule
        for text, levels in ((", ".join(request.coordinates), visits), (request.by, axis.by)):
            if levels is not None and _is_column(str(text), name):
                yield levels


def renamed_levels(name: str, specification: ModelSpecification, margins: Margins) -> dict[Any, Any]:
    """The column's levels that no rows can have, with those that take their place."""
    levels = {level for own in known_levels(name, specification, margins) for level in own}
    zero = {SAS_ZERO: 0.0} if SAS_ZERO in levels and 0 not in levels else {}
    return zero | {level: _quoted(level) for level in levels if is_blank(level)}


def with_declared(specification: ModelSpecification, labels: Mapping[str, pd.Index]) -> ModelSpecification:
    """With each column a category whose labels would be refused as plain text, unless only a function reads it."""
    plain = [one for one in specification.variables if not set(one.functions) & set(specification.borrowed.names)]
    read = {specification.subject, *(name for variable in plain for name in variable.names)}
    kinds = dict(specification.column_types)
    for name in labels.keys() & read:
        if kinds[name].holds == "labels" and _is_refused(labels[name], name):
            kinds[name] = replace(kinds[name], category=True, only_groups=False)
    return replace(specification, column_types=kinds)


def _is_refused(labels: pd.Index, name: str) -> bool:
    try:
        refuse_false_labels(to_factor(pd.Series([str(label) for label in labels if not is_blank(label)]), name))
    except InputError:
        return True
    return False


def _is_column(text: str, name: str) -> bool:
    """Whether this is the column itself, or its factor."""
    if text.strip("` ") == name:
        return True
    variable: Expression | None = parse_expression(text) if text.startswith(("factor(", "C(")) else None
    call = variable and ast.parse(str(variable.code), mode="eval").body
    return isinstance(call, ast.Call) and [ast.unparse(one) for one in call.args[:1]] == [encode(name)]


def _as_read(values: pd.Series) -> pd.Series:
    """Bytes become text, and blank text is missing, but blank bytes are not."""
    if isinstance(values.dtype, pd.ArrowDtype):
        values = values.array.__arrow_array__().to_pandas()
    if not is_labels(values):
        return values
    values = values.mask(values.isin([one for one in values.unique() if isinstance(one, str) and not one.strip()]))
    holds = "category" if is_category(values) else pd.api.types.infer_dtype(values.dropna())
    if holds in ("bytes", "mixed"):
        return values.map(decoded if holds == "bytes" else str, na_action="ignore")
    return values


def _kept(values: pd.Series, has_zero: bool) -> pd.Series:
    """With stand-ins for the values that would be taken as missing, or as zero. `has_zero` means a level of 0."""
    distinct = values.dropna().unique().tolist() if is_labels(values) else values[values.isin([SAS_ZERO])].tolist()
    new: dict[Any, Any] = {label: _quoted(label) for label in distinct if is_blank(label)}
    if SAS_ZERO in distinct and not has_zero:
        new[SAS_ZERO] = _BESIDE_SAS_ZERO
    return values.cat.rename_categories(new) if is_category(values) else values.replace(new)


def _quoted(blank: str | bytes) -> str | bytes:
    text = ascii(decoded(blank))
    return text.encode() if isinstance(blank, bytes) else text
