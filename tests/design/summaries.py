"""A table's summary for a formula, with no covariance structure and no fit."""

from dataclasses import replace

from sparselmm.covariance.structure import as_residual
from sparselmm.design.axes import parse_axis
from sparselmm.design.sources import column_names
from sparselmm.design.summary import Variables, summarise


def variables_of(formula, data, *, axes=(), outcome="measurements", context=None, **options):
    """`axes` are `AxisRequest`s, in place of a residual's. `options` are those of `fit` that name columns."""
    variables = Variables.of(formula, as_residual("independent()"), outcome, options, column_names(data), context)
    return replace(variables, residual=None, axes=tuple(map(parse_axis, axes)))


def summary_of(formula, data, **options):
    return summarise(variables_of(formula, data, **options), data)


def design_of(formula, data, **options):
    return summary_of(formula, data, **options).design


def metadata_of(formula, data, **options):
    return summary_of(formula, data, **options).metadata


def specification_of(formula, data, **options):
    return metadata_of(formula, data, **options).specification
