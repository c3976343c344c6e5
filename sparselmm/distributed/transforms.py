"""The centres, scales, knots and origins that all the rows would give, found by reductions."""

import ast
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from sparselmm.arrays import Floats
from sparselmm.design.columns import Origin, is_dates
from sparselmm.design.expressions import Expression, calls_in, encode, find_constant, find_function, is_stateful, run
from sparselmm.design.summary import Variables
from sparselmm.design.transforms import TRANSFORMS
from sparselmm.distributed.column import Column
from sparselmm.distributed.inputs import Input
from sparselmm.distributed.sample import extremes
from sparselmm.distributed.tasks import Pieces, reduced
from sparselmm.errors import InputError

State = dict[str, Any]


def with_global_states(variables: Variables, data: Input) -> Variables:
    """The variables with every transform's state and every origin of dates learnt, so that no partition learns any."""
    frames = data.frames()
    variables = replace(variables, learnt=variables.learnt.copy())
    for variable in variables.uses:
        if not variable.code:
            continue
        dated = [name for name in variables.columns_of([variable]) if data.may_hold_dates(name)]
        if dated and not (variable.uses_calendar or variable.makes_labels):
            _learn_origin(variable, dated, variables, frames)
        for text, call in reversed(calls_in(ast.parse(variable.code))):  # the innermost first
            _learn_state(text, call, variable, variables, frames)
    return variables


def _learn_state(text: str, call: ast.Call, variable: Expression, variables: Variables, frames: Pieces) -> None:
    """Put the state of one call in `variables.learnt`, if it is a stateful transform's and is not yet there."""
    states = variables.learnt.transform_states
    function = _function(call, variable, variables)
    if not is_stateful(function) or text in states:
        return
    if function not in _LEARNERS or not call.args:
        raise _refusal(text)
    settings = _settings(text, call, function, variable, variables)
    argument = replace(variable, code=ast.unparse(call.args[0]), makes_labels=False)
    column = _argument(argument, variables, frames)
    states[text] = _LEARNERS[function](column, **settings) if column.count else {}


def _refusal(text: str) -> InputError:
    return InputError(
        f"{text} learns from all the rows at once. On Dask that is done for center, scale, standardize, poly, ns and "
        "bs, of one column and with constant settings. Use one of those, or precompute the column."
    )


def _function(call: ast.Call, variable: Expression, variables: Variables) -> Any:
    if isinstance(call.func, ast.Name):
        return find_function(call.func.id, variable, variables.context)
    return None


def _settings(text: str, call: ast.Call, function: Any, variable: Expression, variables: Variables) -> dict[str, Any]:
    """The call's arguments after the first, by name."""
    constants = [name for name in variable.names if name not in variables.available]
    namespace = {encode(name): find_constant(name, variables.context) for name in constants}
    namespace |= {name: find_function(name, variable, variables.context) for name in variable.functions}
    binding = ast.Call(ast.Name("__bind__"), [ast.Constant(None), *call.args[1:]], call.keywords)
    try:
        bound = run(ast.unparse(binding), namespace | {"__bind__": inspect.signature(function).bind}, {})
    except NameError:  # a column
        raise _refusal(text) from None
    except Exception as error:  # the user's own code may raise anything
        raise InputError(f"Cannot evaluate {text}: {error}.") from error
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


def _argument(variable: Expression, variables: Variables, frames: Pieces) -> Column:
    variables = replace(variables, learnt=variables.learnt.copy())  # as it stands now, should a partition be made again
    return Column.of(lambda frame: variables.table(frame).numbers(variable, "argument of"), frames)


def _learn_origin(variable: Expression, names: list[str], variables: Variables, frames: Pieces) -> None:
    def earliest_and_latest(dates: pd.DataFrame) -> pd.DataFrame:
        return dates.take([row for name in names for row in extremes(dates[name])])

    def of_frame(frame: pd.DataFrame) -> pd.DataFrame | None:
        table = variables.table(frame)
        return earliest_and_latest(pd.DataFrame({name: table.columns[name] for name in names})) if len(table) else None

    found = reduced(of_frame, frames, lambda some: earliest_and_latest(pd.concat(some)))
    if found is None:
        return
    dates = [found[name] for name in names if is_dates(found[name])]
    if dates:
        variables.learnt.origins[variable.label] = Origin.earliest(dates)


def _scale(column: Column, center: Any = True, scale: Any = False, ddof: float = 1, **others: Any) -> State:
    """Only what is learnt. The transform itself adds what it was given."""
    state = {"center": column.sum(np.sum) / column.count} if center is True else {}
    if others.get("rescale", scale) is True:
        middle = state.get("center", center or 0)
        state["scale"] = np.sqrt(column.sum(lambda x: np.square(x - middle).sum()) / np.float64(column.count - ddof))
    return state


def _poly(column: Column, degree: int, raw: bool, **others: Any) -> State:
    """The recurrence of the orthogonal polynomials, by Stieltjes' procedure, with one pass for each degree.

    pₖ₊₁ = (x − αₖ) pₖ − (nₖ / nₖ₋₁) pₖ₋₁, where nₖ = Σ pₖ² and αₖ = Σ x pₖ² / nₖ.
    """
    if raw:
        return {}
    alpha: dict[int, float] = {}
    norms: dict[int, float] = {}

    def moments(x: Floats) -> Floats:
        """Σ p² and Σ x p², for the first polynomial whose α is not yet known."""
        before, last = np.zeros(len(x)), np.ones(len(x))
        for k in alpha:
            ratio = norms[k] / norms[k - 1] if k else 0
            before, last = last, (x - alpha[k]) * last - ratio * before
        return np.array([last @ last, x @ last**2])

    for k in range(degree + 1):
        norms[k], weighted = column.sum(moments)
        alpha[k] = weighted / norms[k]
    return {"alpha": {k: alpha[k] for k in range(degree)}, "norms2": norms}


def _ns(column: Column, df: int | None, knots: Any, **others: Any) -> State:
    if (df is None) == (knots is None) or (df is not None and df < 1):
        return {}  # for the transform itself to refuse
    if df is not None:
        return {"knots": column.quantiles(np.arange(df + 1) / df)}
    low, high = column.quantiles(np.array([0.0, 1.0]))
    return {"knots": [low, *np.sort(np.ravel(knots)).astype(float).tolist(), high]}


def _bs(column: Column, df: int | None, knots: Any, degree: int, include_intercept: bool, **bounds: Any) -> State:
    low, high = bounds["lower_bound"], bounds["upper_bound"]
    inside = column.between(-np.inf if low is None else low, np.inf if high is None else high)
    least, greatest = column.quantiles(np.array([0.0, 1.0]))
    state = {"lower_bound": least if low is None else low, "upper_bound": greatest if high is None else high}
    if not df or knots is not None:
        return state
    n_inner = df - degree - include_intercept
    if n_inner >= 0:
        among = column if bounds["extrapolation"] == "extend" or not inside.count else inside
        inner = among.quantiles(np.linspace(0, 1, n_inner + 2)[1:-1])
        state["knots"] = np.pad([state["lower_bound"], *inner, state["upper_bound"]], degree, mode="edge").tolist()
    return state


_LEARNERS: Mapping[Any, Callable[..., State]] = {
    **{TRANSFORMS[name]: _scale for name in ("center", "scale", "standardize")},
    TRANSFORMS["poly"]: _poly,
    TRANSFORMS["ns"]: _ns,
    TRANSFORMS["bs"]: _bs,
}
