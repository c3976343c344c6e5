"""The random terms gathered by their grouping factor, and the look-up of groups and subjects by name."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparselmm.arrays import Floats, Ints
from sparselmm.design.model.build import Design
from sparselmm.design.parts import Factor, RandomTerm
from sparselmm.errors import InputError
from sparselmm.wording import FEW, listing, show


@dataclass(frozen=True)
class Group:
    """The random terms on one grouping factor, side by side."""

    factor: Factor
    terms: tuple[RandomTerm, ...]

    @property
    def name(self) -> str:
        return self.factor.name

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(column for term in self.terms for column in term.columns)

    @property
    def z(self) -> Floats:
        return self.terms[0].values if len(self.terms) == 1 else np.hstack([term.values for term in self.terms])


def groups_of(terms: Sequence[RandomTerm]) -> tuple[Group, ...]:
    factors = {term.group.name: term.group for term in terms}
    return tuple(Group(factor, tuple(t for t in terms if t.group.name == name)) for name, factor in factors.items())


def find_group(groups: Sequence[str], name: str | None) -> int:
    """A group's place, by its name with the factors in any order. With one group, None will do."""
    if not groups:
        raise InputError("This model has no random effects. Add a term such as (1 | id) to its formula.")
    for index, group in enumerate(groups):
        if _factors(group) == _factors(name) or (name is None and len(groups) == 1):
            return index
    known = ", ".join(map(repr, groups))
    raise InputError(f"Name one of this model's groups, {known}" + ("." if name is None else f", not {name!r}."))


def _factors(name: str | None) -> list[str]:
    return sorted(factor.strip(" `") for factor in str(name).split(":"))


def subject_rows(design: Design, label: Any) -> Ints:
    """The used rows of one subject, whose label may also be given as text."""
    subject = design.subject
    if subject is None:
        raise InputError("This fit has no subjects. Name their column with subject= in fit().")
    if not isinstance(label, Hashable):
        raise InputError(f"Give one subject's label, not a {type(label).__name__}.")
    for levels, wanted in ((subject.levels, label), (subject.levels.astype(str), str(label))):
        if (code := levels.get_indexer([wanted])[0]) >= 0:
            return np.flatnonzero(subject.codes == code)
    some = listing(map(show, subject.levels[:FEW]), len(subject.levels))
    raise InputError(f"No fitted row has {subject.name}={label!r}. The fitted subjects are {some}.")
