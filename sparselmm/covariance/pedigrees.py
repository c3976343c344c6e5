"""A table of parents becomes the inverse of the additive relationship matrix, by Henderson's (1976) rules.

An individual's effect is the mean of its parents' plus its own Mendelian sampling, whose variance d is smaller where
the parents are inbred (Quaas, 1976). So A⁻¹ = LᵀD⁻¹L, where L has 1 on its diagonal and −½ at each known parent.
"""

from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from scipy import sparse

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.labelled import Labels, spellings, unknown_name
from sparselmm.errors import InputError
from sparselmm.messages import few

UNKNOWN = -1  # in place of a parent
# What files have for an unknown parent.
_MARKS = ("0", "-1", "NA", "N/A", "na", "nan", "NaN", "None", "NULL", "unknown", "Unknown", ".", "*", "-", "?")
_LEAST_SAMPLING_VARIANCE = 1e-10  # after some thirty generations of selfing there is none left


class FamilyTree:
    """A checked pedigree. Its individuals stand in the order of their labels' spelling, whatever that of the rows."""

    def __init__(self, table: Any) -> None:
        if isinstance(table, FamilyTree):
            vars(self).update(vars(table))
            return
        labels, sires, dams, listed = _read(table)
        self.labels = Labels(labels, "the pedigree")
        self.note = _description(sires, dams, listed)
        generations = _generations(sires, dams, self.labels)

        from sparselmm.covariance.inbreeding import inbreeding  # loads Numba, which takes a second

        self.inbreeding, sampling = inbreeding(sires, dams, generations)
        self.precision = _henderson(sires, dams, np.maximum(sampling, _LEAST_SAMPLING_VARIANCE))

    def __repr__(self) -> str:
        return f"<a pedigree of {len(self.inbreeding):,}>"


def _columns(table: Any) -> list[pd.Series]:
    if isinstance(table, str):
        raise unknown_name(table)
    if not isinstance(table, pd.DataFrame | dict):
        try:
            table = nw.from_native(table, eager_only=True).to_dict(as_series=False)
        except TypeError:
            raise InputError(f"Give a table of individual, sire and dam, not a {type(table).__name__}.") from None
    frame = pd.DataFrame(table)
    if frame.shape[1] != 3:
        raise InputError(
            f"The table has the columns {few(frame.columns)}, and needs just three: individual, sire and dam, in "
            "that order. Select them, after .reset_index() if the individuals are the index."
        )
    return [frame.iloc[:, place] for place in range(3)]


def _read(table: Any) -> tuple[list[Any], Ints, Ints, int]:
    """All the individuals, mere parents among them; the places of their sires and dams; and how many have rows."""
    factorised = [pd.factorize(column) for column in _columns(table)]
    distinct = [pd.Index(np.asarray(values)) for _, values in factorised]
    places, names = pd.factorize(np.concatenate([spellings(values) for values in distinct]), sort=True)
    by_column = np.split(places, np.cumsum([len(values) for values in distinct])[:-1])
    texts = names.astype(str)
    is_blank = np.r_[np.strings.strip(texts) == "", True]
    own, sire, dam = (np.r_[place, UNKNOWN][codes] for place, (codes, _) in zip(by_column, factorised, strict=True))
    if is_blank[own].any():
        raise InputError("A row of the pedigree names no individual. Leave it out.")

    is_individual = ~is_blank
    for mark in np.setdiff1d(np.flatnonzero(np.isin(texts, _MARKS)), own):
        if names[mark] != "0" or np.any((sire == mark) & (dam == mark)):
            is_individual[mark] = False
        elif not is_blank[np.r_[sire, dam]].any():  # which would show how an unknown parent is written
            raise InputError(
                "The parent 0 has no row, and may only mark a parent that is unknown. If it does, make those entries "
                "missing; if it is an individual, give it a row."
            )
    numbers = np.where(is_individual, np.cumsum(is_individual) - 1, UNKNOWN)
    own, sire, dam = numbers[own], numbers[sire], numbers[dam]

    labels = np.empty(len(names), object)
    for place, values in reversed(list(zip(by_column, distinct, strict=True))):  # the first column's spelling stays
        is_whole = values.dtype.kind == "f" and distinct[0].dtype.kind in "iu"  # a missing parent made floats of them
        labels[place] = values.astype(np.int64) if is_whole else values
    labels = labels[is_individual[:-1]]

    sires, dams = np.full((2, len(labels)), UNKNOWN)
    sires[own], dams[own] = sire, dam
    differs = (sires[own] != sire) | (dams[own] != dam)
    if differs.any():
        raise InputError(
            f"The pedigree lists {few(labels[np.unique(own[differs])])} twice, with different parents. Keep one row."
        )
    is_listed = np.isin(np.arange(len(labels)), own)
    _refuse_misspelt_parents(texts[is_individual[:-1]], is_listed)
    return labels.tolist(), sires, dams, int(is_listed.sum())


def _refuse_misspelt_parents(texts: Any, is_listed: Any) -> None:
    """A parent with no row is a founder, unless it is another spelling of an individual that has one."""
    if is_listed.all():
        return
    keys = pd.Series(texts).str.strip().str.casefold().str.replace(r"^0+(?=\d)|\.0$", "", regex=True)
    misspelt = texts[~is_listed & keys.duplicated(keep=False).to_numpy()]
    if len(misspelt):
        raise InputError(
            f"The parents {few(misspelt.tolist())} have no rows, and differ from other individuals only in case, "
            "spaces or zeros. Spell them alike; or if they are others, give them rows."
        )


def _description(sires: Ints, dams: Ints, listed: int) -> str:
    """For the summary, where a mistake in the table may show."""
    text = f"The pedigree has {len(sires):,} individuals, of whom {len(sires) - listed:,} appear only as parents"
    both = np.intersect1d(sires[sires != UNKNOWN], dams)
    return f"{text}, and {len(both):,} as both a sire and a dam" if len(both) else text


def _generations(sires: Ints, dams: Ints, labels: Labels) -> Ints:
    """For each individual, the length of its longest line of known ancestors."""
    generations = np.r_[np.full(len(sires), -1), 0]  # −1 until it is known. The last stands for an unknown parent
    waiting = np.arange(len(sires))
    generation = 0
    while len(waiting):
        is_ready = (generations[sires[waiting]] >= 0) & (generations[dams[waiting]] >= 0)
        if not is_ready.any():
            loop = _loop(waiting[0], np.where(generations[sires] < 0, sires, dams))
            raise InputError(
                f"The pedigree has a loop: each of {few(labels.values[loop])} is its own ancestor. Correct their "
                "parents, and check that the columns are individual, sire and dam, in that order."
            )
        generations[waiting[is_ready]] = generation
        waiting = waiting[~is_ready]
        generation += 1
    return generations[:-1]


def _loop(start: int, parent: Ints) -> list[int]:
    """The individuals in the loop that going from parent to parent leads into."""
    steps: dict[int, int] = {}
    while start not in steps:
        steps[start] = len(steps)
        start = parent[start]
    return list(steps)[steps[start] :]


def _henderson(sires: Ints, dams: Ints, sampling: Floats) -> sparse.csr_array:
    size = len(sires)
    children, parents = np.tile(np.arange(size), 2), np.r_[sires, dams]
    is_known = parents != UNKNOWN
    halves = sparse.csr_array((np.full(is_known.sum(), 0.5), (children[is_known], parents[is_known])), (size, size))
    lower = sparse.eye_array(size) - halves
    return sparse.csr_array(lower.T @ sparse.diags_array(1 / sampling) @ lower)
