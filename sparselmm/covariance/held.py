"""Holding some elements of an array, or a parameter in some strata, as in `variance={"T": 0.001}`."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.kinds import Elementwise, Kind
from sparselmm.covariance.points import Context
from sparselmm.covariance.structure import CovarianceStructure, declared, given, name_of, without
from sparselmm.errors import InputError
from sparselmm.messages import few

_LABELS_SHOWN = 12


class PartlyHeld(Kind):
    """An adapted array of which some elements are held. Its forms are those of the `whole`, at the other elements."""

    def __init__(self, whole: Elementwise, values: Mapping[int, float]) -> None:
        self.whole = whole
        self._values = dict(values)  # by place
        self._free = np.setdiff1d(np.arange(whole.size), list(values))
        self.is_variance, self.power, self.needs_levels = whole.is_variance, whole.power, whole.needs_levels
        self.shape, self.size, self.held = whole.shape, len(self._free), len(values)
        self.lower, self.upper = whole.lower, whole.upper
        # The whole needs some valid number at a held element, though nothing depends on which.
        self._start = whole.starts()[0]
        self._typical = whole.constrained(self._start)[0]

    @property
    def free(self) -> Ints:
        return self._free

    def _among(self, others: Floats, numbers: Floats) -> Floats:
        filled = others.copy()
        filled[self._free] = numbers
        return filled

    def _adapt(self, context: Context, structure: Any, variance: float | None) -> None:
        """The whole has been adapted."""

    def rescale(self, factor: float) -> None:
        self.whole = copy(self.whole)
        self.whole.rescale(factor)

    def starts(self) -> list[Floats]:
        return [start[self._free] for start in self.whole.starts()]

    def scan(self) -> list[Floats]:
        return [point[self._free] for point in self.whole.scan()]

    def constrained(self, unconstrained: Floats) -> tuple[Floats, Floats]:
        constrained, jacobian = self.whole.constrained(self._among(self._start, unconstrained))
        return constrained[self._free], jacobian[np.ix_(self._free, self._free)]

    def curvature(self, unconstrained: Floats, gradient: Floats) -> Floats:
        padded = self._among(np.zeros(self.whole.size), gradient)
        return self.whole.curvature(self._among(self._start, unconstrained), padded)[np.ix_(self._free, self._free)]

    def unconstrained(self, value: Any) -> Floats:
        return self.whole.unconstrained(value)[self._free]

    def neighbours(self, constrained: Floats) -> tuple[Floats, Floats]:
        below, above = self.whole.neighbours(self._among(self._typical, constrained))
        return below[self._free], above[self._free]

    def labels(self, name: str) -> list[str]:
        labels = self.whole.labels(name)
        return [labels[place] for place in self._free]

    def value(self, constrained: Floats) -> Floats:
        value = self.whole.value(self._among(self._typical, constrained))
        value[list(self._values)] = list(self._values.values())
        return value

    def elements(self, value: Any) -> Floats:
        return self.whole.elements(value)[self._free]

    def snapped(self, unconstrained: Floats) -> Floats:
        return self.whole.snapped(self._among(self._start, unconstrained))[self._free]


def element_keys(kind: Kind) -> list[str]:
    """The keys by which an adapted kind's elements can be held. There are none where the elements are tied together."""
    if isinstance(kind, PartlyHeld):
        return element_keys(kind.whole)
    return [suffix[1:-1] for suffix in kind.suffixes] if isinstance(kind, Elementwise) and kind.per else []


def partly_held(kind: Kind, name: str, values: Mapping[Any, Any]) -> PartlyHeld:
    """An adapted kind, with the elements that a user's mapping names held at its values."""
    keys = element_keys(kind)
    if not kind.shape:
        raise InputError(
            f"{name} is one number, so it has no element {few(list(values))}. Give a number; or add by= to have one "
            "for each stratum, or heterogeneous=True to have a variance for each level."
        )
    if not keys:
        instead = " To hold one level's variance, use diagonal, or compound_symmetry with heterogeneous=True."
        raise InputError(
            f"The elements of {name} constrain each other, so they cannot be held one at a time. Give all of them, "
            f"with the shape {kind.shape}, or none.{instead if kind.is_variance else ''}"
        )
    assert isinstance(kind, Elementwise)
    held = {}
    for place, value in _by_place(values, keys, f"{name} has no element").items():
        if not isinstance(value, float):
            raise InputError(f"{name} takes one number for {keys[place]!r}, not {value!r}.")
        held[place] = kind.checked(name, value)[place]
    return PartlyHeld(kind, held)


def in_strata(structure: CovarianceStructure, strata: Sequence[Any]) -> list[CovarianceStructure]:
    """The structure as each stratum has it. Under `by`, the keys of a mapping are strata."""
    parameters = {*declared(type(structure), Kind), "nugget"}
    mappings = {
        name: value for name, value in given(structure).items() if name in parameters and isinstance(value, Mapping)
    }
    if not (mappings and strata):
        return [structure] * max(len(strata), 1)
    shared = {"nugget": True} if "nugget" in mappings and not hasattr(type(structure), "nugget") else {}
    values: list[dict[str, Any]] = [dict(shared) for _ in strata]
    for name, mapping in mappings.items():
        refusal = f"Under by=, the keys of {name_of(type(structure))}'s {name} are strata, and there is no stratum"
        for place, value in _by_place(mapping, list(map(str, strata)), refusal).items():
            values[place][name] = value
    return [without(structure, list(mappings)).replace(**own) for own in values]


def _by_place(values: Mapping[Any, Any], labels: Sequence[str], refusal: str) -> dict[int, Any]:
    """The values by their keys' places among the labels."""
    found = {}
    for key, value in values.items():
        places = _matches(key, labels)
        if len(places) != 1:
            raise InputError(f"{refusal} {key!r}. Choose among {few(labels, _LABELS_SHOWN)}.")
        if places[0] in found:
            raise InputError(f"Two keys of {dict(values)} name {labels[places[0]]!r}. Give it once.")
        found[places[0]] = value
    return found


def _matches(key: Any, labels: Sequence[str]) -> list[int]:
    """The places of the labels that a key spells; failing that, of the columns, such as `trt[T]`, of that level."""
    spellings = {", ".join(map(str, key)) if isinstance(key, tuple) else str(key)}
    if isinstance(key, int | float) and float(key).is_integer():
        spellings |= {str(int(key)), str(float(key))}
    endings = tuple(f"[{spelling}]" for spelling in spellings)
    exact = [place for place, label in enumerate(labels) if label in spellings]
    return exact or [place for place, label in enumerate(labels) if label.endswith(endings)]


def is_nonzero(value: Any) -> bool:
    """Whether a held value, or some value of a mapping, is not zero."""
    return any(map(is_nonzero, value.values())) if isinstance(value, Mapping) else bool(np.any(value))
