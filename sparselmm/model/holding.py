"""How to hold enough of the parameters that trade off, in the words that a user would write."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.held import PartlyHeld, element_keys
from sparselmm.covariance.parameters import Slot
from sparselmm.covariance.structure import Combination, Residual, ResidualTerm, given, spelled
from sparselmm.model.binding import Model, stated_terms

_SMALL = 1e-3  # of its start: a held variance that leaves nearly all to the parameters with which it trades off
_SETTLES = 1e-3  # the least part that a parameter must have in what is left of the trade-offs, for holding it to help
_MOST_HELD = 4  # with more, a simpler model is the better cure


class _Hold(NamedTuple):
    """One parameter, held."""

    preference: int  # the lowest is offered first
    place: int  # among the parameters
    term: ResidualTerm | str  # R's or K's, or the name of G's
    name: str
    keys: tuple[str, ...]  # the stratum's and the element's, of those that it has
    value: Any


def holding_advice(model: Model, null_space: Floats) -> str:
    """A sentence with the spelling that settles these trade-offs, (parameters, trade-offs); empty if there is none."""
    chosen: list[_Hold] = []
    left = null_space
    for hold in sorted(_holds(model), key=lambda hold: hold[:2]):
        part = left[hold.place]
        if np.linalg.norm(part) > _SETTLES:
            chosen.append(hold)
            left = left - np.outer(left @ part, part) / (part @ part)
    centring = model.covariance.parameters.centring  # which a held variance would move, and so undo the advice
    if centring is not None or len(chosen) != null_space.shape[1] or len(chosen) > _MOST_HELD:
        return ""

    steps = []
    for covariance, _ in _of_rows_and_levels(model):
        if any(hold.term is term for hold in chosen for term in covariance.terms()):
            text = str(_with_holds(covariance, chosen))
            steps.append(
                f"write residual={text!r}" if covariance is model.residual else f"write `{text}` after the bar"
            )
    stated = {term.name: term.stated for group in model.metadata.groups for term in stated_terms(group)}
    for term in dict.fromkeys(hold.term for hold in chosen if isinstance(hold.term, str)):
        values = _merged(given(stated[term]), [hold for hold in chosen if hold.term == term])
        options = ", ".join(f"{name}={spelled(value)}" for name, value in values.items())
        steps.append(f"write `{options}` after a comma at the end of the random term of {term}")
    how_many = "one" if len(chosen) == 1 else "enough of them"
    return f" To hold {how_many}, {' and '.join(steps)}. Another value may restrict the model, and change its results."


def _of_rows_and_levels(model: Model) -> Iterator[tuple[Residual, Sequence[Mapping[Any, str]]]]:
    """R and each K as they were stated, with the owners of their structures' parameters."""
    if model.residual is not None:
        yield model.residual, model.covariance.owners
    yield from ((one.k.stated, one.k.owners) for one in model.covariance.effects if one.k is not None)


def _holds(model: Model) -> Iterator[_Hold]:
    """Each of G's, K's and R's parameters that can be held alone."""
    owners: dict[str, tuple[ResidualTerm | str, Any]] = {}
    for group in model.metadata.groups:
        owners |= {term.owner: (term.name, term.stratum) for term in stated_terms(group)}
    for covariance, of_terms in _of_rows_and_levels(model):
        for term, by_stratum in zip(covariance.terms(), of_terms, strict=True):
            owners |= {owner: (term, stratum) for stratum, owner in by_stratum.items()}

    parameters = model.covariance.parameters
    typical = parameters.reported(parameters.typical)
    for slot in parameters.slots:
        kind = slot.kind
        keys = element_keys(kind)
        is_dispersion = parameters.centring is not None and slot is parameters.centring.coefficients
        is_single = np.prod(kind.shape) == 1
        has_unit_scale = kind.held and not isinstance(kind, PartlyHeld)  # which a held element would only replace
        if slot.owner not in owners or is_dispersion or has_unit_scale or not (keys or is_single):
            continue
        own_term, stratum = owners[slot.owner]
        for place, element in enumerate(kind.free, slot.span.start):
            path = (*(() if stratum is None else (str(stratum),)), *keys[element : element + 1])
            preference, value = _offer(slot, typical[place], own_term)
            shaped = value if keys or not kind.shape else np.full(kind.shape, value)
            yield _Hold(preference, place, own_term, slot.attribute, path, shaped)


def _offer(slot: Slot, typical: float, term: ResidualTerm | str) -> tuple[int, float]:
    """A preference and a value, such that the parameters left are the likeliest to reach the same V."""
    kind = slot.kind
    if slot.attribute == "nugget" and np.all(kind.lower == 0):
        return 0, 0.0
    if not kind.is_variance:  # a correlation of zero could leave two variances to trade off
        return 4, float(f"{typical:.2g}")
    small = float(10 ** np.floor(np.log10(_SMALL ** (kind.power / 2) * abs(typical))))
    if not isinstance(term, ResidualTerm):
        return 2, small
    if term.structure.bandwidth == 0:  # pure noise, which a covariance that it trades off with can take over
        return 1, small
    return (3, small) if kind.shape else (5, float(f"{typical:.2g}"))


def _with_holds(residual: Residual, holds: list[_Hold]) -> Residual:
    if isinstance(residual, Combination):
        return type(residual)(tuple(_with_holds(part, holds) for part in residual.parts))
    assert isinstance(residual, ResidualTerm)
    values = _merged(given(residual.structure), [hold for hold in holds if hold.term is residual])
    return replace(residual, structure=residual.structure.replace(**values))


def _merged(stated: Mapping[str, Any], holds: list[_Hold]) -> dict[str, Any]:
    """The values of the keywords that these holds set, with any elements that were held already."""

    def put(earlier: Any, keys: tuple[str, ...], value: Any) -> Any:
        if not keys:
            return value
        others = earlier if isinstance(earlier, Mapping) else {}
        key = next((own for own in others if str(own) == keys[0]), keys[0])
        return {**others, key: put(others.get(key), keys[1:], value)}

    values: dict[str, Any] = {}
    for hold in holds:
        values[hold.name] = put(values.get(hold.name, stated.get(hold.name)), hold.keys, hold.value)
    return values
