"""The random terms of a design become each grouping's G and Z."""

from collections.abc import Iterator, Sequence

import numpy as np

from sparselmm.covariance.binding import Binder
from sparselmm.covariance.faults import fault, refuse
from sparselmm.covariance.model import CovarianceModel
from sparselmm.covariance.needs import needs
from sparselmm.covariance.random import RandomCovariance, Term, bind_random
from sparselmm.covariance.registry import lookup
from sparselmm.covariance.residual import place
from sparselmm.design import Design, RandomTerm
from sparselmm.design.model.groups import Group, groups_of
from sparselmm.design.model.outline import GroupOutline, TermOutline
from sparselmm.errors import InputError
from sparselmm.likelihood.observations import Grouping
from sparselmm.linalg.triangle import triangle
from sparselmm.wording import few


def bind_groups(
    binder: Binder, groups: Sequence[Group], shares: Sequence[float], total: float
) -> tuple[tuple[RandomCovariance, ...], tuple[Grouping, ...]]:
    """Each group's G, to start by explaining its share of the `total` variance, and its standardised Z."""
    effects, groupings = [], []
    for group, share in zip(groups, shares, strict=True):
        z = group.z
        effects.append(bind_random(binder, list(stated_terms(group)), triangle(z) / np.sqrt(len(z)), share, total))
        groupings.append(Grouping(group.factor.codes, z, effects[-1].standardiser))
    return tuple(effects), tuple(groupings)


def stated_terms(group: Group | GroupOutline) -> Iterator[Term]:
    terms: Sequence[RandomTerm | TermOutline] = group.terms
    for number, term in enumerate(terms, 1):
        stated = place(lookup(term.structure), term.options, {})
        if stated.coordinates or stated.group:
            raise InputError(f"After the group of a random term come only options such as rho=0.3: {term.options}")
        structure, ordered = stated.structure, needs(stated.structure, 1).reads in ("lags", "distances")
        contrasts = any("[T." in column for column in term.columns) and not structure.basis_free
        if "Intercept" in term.columns and (ordered or (contrasts and structure.bandwidth != 0)):
            raise InputError(
                f"In the formula, {term.structure} is the covariance of the random effects {few(term.columns)}, and "
                f'an intercept is no visit. For correlated errors pass residual="{term.structure}(visit | '
                f'{group.name})"; for an effect at each visit write {term.structure}(0 + factor(visit) | {group.name}).'
            )
        if term.positions is None and ordered:
            raise InputError(
                f"{term.structure} needs the effects {', '.join(term.columns[:4])} in order, and their labels show "
                "none. Make that column an ordered category."
            )
        positions = np.arange(len(term.columns)) if term.positions is None else term.positions
        yield Term(stated.structure, group.name + f" (term {number})" * (number > 1), term.columns, positions)


def refuse_faulty_effects(design: Design, model: CovarianceModel, when: str) -> None:
    for group, effects in zip(groups_of(design.random), model.effects, strict=True):
        refuse(f"The random effects' structure for {group.factor.name}", fault(effects.matrix[None]), when)
