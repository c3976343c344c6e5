"""What a file must not hold: code, and terms that could not be evaluated again."""

import numpy as np

from sparselmm.design.encoding import ModelSpecification
from sparselmm.design.expressions import Expression
from sparselmm.design.summary import grouping_of
from sparselmm.design.vetting import unknown_part
from sparselmm.errors import InputError


def refuse_code(specification: ModelSpecification, cluster: str | None, action: str) -> None:
    """Refuse a model whose text could run code. `action` is "saved" or "loaded", for the message.

    The caller's own functions and constants pass, since only `load(context=...)` can supply them.
    """
    names, values = specification.borrowed.names, specification.borrowed.values
    for variable in specification.variables:
        # Stand-ins for what is yet to be supplied. Every variable is vetted again, with the real ones, when it is used.
        supplied = {name: abs if name in variable.functions else values.get(name, np) for name in names}
        if part := unknown_part(variable, specification.column_types, supplied):
            raise _runs_code(action, part, variable)
    if not cluster:
        return
    for variable in grouping_of(cluster, specification.column_types):
        if part := unknown_part(variable, specification.column_types, {}):
            raise _runs_code(action, part, variable)


def refuse_unrepeatable(specification: ModelSpecification) -> None:
    if specification.not_row_wise:
        label = next(iter(specification.not_row_wise))
        raise InputError(
            f"This fit cannot be saved: {label} at one row depends on the other rows, so it could not be evaluated "
            "again. Refit with center() or scale(), which remember the fit's values, or a precomputed column."
        )


def _runs_code(action: str, part: str, variable: Expression) -> InputError:
    return InputError(
        f"This fit cannot be {action}: a saved fit runs no code of its own, so it cannot evaluate {part} in "
        f"{variable.label}. Refit with that as a precomputed column, or as a function to pass in load(context=...)."
    )
