"""The groups that a design has, and the clusters over which a sandwich is taken."""

import numpy as np

from sparselmm.arrays import Ints
from sparselmm.design.data.columns import find_missing, standardise
from sparselmm.design.model.build import Design, grouping_of
from sparselmm.design.model.original import column_at_fitted_rows, known_columns
from sparselmm.design.parts import Factor
from sparselmm.design.terms.table import Table, columns_used
from sparselmm.errors import InputError
from sparselmm.partitions import lies_within


def all_groups(design: Design) -> list[Factor]:
    """Those of the random terms and of the residual; failing those, the subject."""
    factors = [*(term.group for term in design.random), *(axis.group for axis in design.axes)]
    return list({one.name: one for one in factors if one}.values()) or ([design.subject] if design.subject else [])


def find_clusters(design: Design, name: str | None, components: Ints, least: int = 2) -> Factor:
    """The named clusters, or with no name each row. `components` are the rows that V joins."""
    if name is None:
        clusters = Factor("obs", np.arange(len(components)), design.table.index)
    else:
        clusters = next((group for group in all_groups(design) if group.name == name), None) or _named(design, name)
    if not lies_within(components, clusters.codes):
        raise InputError(
            f"A sandwich needs independent clusters, but a random term or the residual crosses those of "
            f"{clusters.name}. Name a cluster= that contains every group, or use covariance='model'."
        )
    if len(clusters.levels) < least:
        raise InputError(f"A sandwich needs several clusters, and {clusters.name} has one. Use covariance='model'.")
    return clusters


def _named(design: Design, name: str) -> Factor:
    available = known_columns(design)
    grouping, columns = grouping_of(name, available), {}
    for column in columns_used(grouping, available, {}):
        values = column_at_fitted_rows(design, column)
        if len(rows := np.flatnonzero(find_missing(values, column))):
            raise InputError(
                f"The cluster {column!r} is missing at {design.rows.describe(rows)}. Fill it in, or pass "
                "cluster= to fit(), which leaves those rows out."
            )
        columns[column] = standardise(values, column)
    return Table(columns, design.rows, {}).factor(grouping)
