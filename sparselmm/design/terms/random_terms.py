"""The columns and the group of each random term."""

import numpy as np
from formulaic import ModelSpec

from sparselmm.arrays import Ints
from sparselmm.design.data.levels import find_schedule
from sparselmm.design.formulas.formula import RandomSpec, Terms
from sparselmm.design.parts import RandomTerm
from sparselmm.design.terms.encoding import encode_terms
from sparselmm.design.terms.table import Table
from sparselmm.errors import InputError
from sparselmm.wording import few


def random_term(spec: RandomSpec, table: Table) -> RandomTerm:
    values, model_spec = encode_terms(spec.terms, table)
    group, columns = table.factor(spec.group), tuple(model_spec.column_names)
    if len(group.levels) == 1 and "Intercept" in columns:
        raise InputError(
            f"The group {group.name!r} has one level in the used rows, {few(group.levels)}, "
            "so the variance between its levels cannot be estimated. Drop its random term."
        )
    positions = _positions(spec.terms, model_spec, table)
    return RandomTerm(group, columns, values, spec.structure, spec.options, positions)


def _positions(terms: Terms, model_spec: ModelSpec, table: Table) -> Ints | None:
    """Where the columns stand in their factor's schedule, if they are the levels of one factor."""
    if len(terms.formula) == len(terms.variables) == 1:
        variable = terms.variables[0]
        if "categories" in model_spec.encoder_state[variable.label][1]:
            levels = table.factor((variable,)).levels
            schedule = find_schedule(table.series(variable), levels)
            return None if schedule is None else schedule.get_indexer(levels)
    return np.arange(len(model_spec.column_names))
