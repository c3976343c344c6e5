"""X and the residuals r, split into their part B in a stratum that has its own variance, and the rest.

The strata are those of the analysis of variance: what varies between a grouping's levels, as against within them. So
B holds the levels' means or their own regressions on Z, as in Mundlak (1978).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, combinations
from typing import Any, NamedTuple

import numpy as np

from sparselmm.arrays import Floats, Ints
from sparselmm.likelihood.collapsed import Collapsed, CrossProducts
from sparselmm.likelihood.effects import Effects, EffectsFactor, Link, Term
from sparselmm.likelihood.incidence import DIAGONAL, Incidence
from sparselmm.likelihood.observations import Grouping
from sparselmm.likelihood.part import Part
from sparselmm.partitions import lies_within

_ALIASED = 1e-9  # the share of its square below which a level's column of Z repeats the earlier ones
_SWEEPS = 4  # of backfitting over crossed groupings


class Splits(NamedTuple):
    """Sums over the rows for each stratum, so that those of several parts add up. The first stratum is everything."""

    dimensions: Any  # (strata,)
    with_data: Floats  # (strata, p + 1, p + 1): BᵀV⁻¹[X r]
    with_itself: Floats  # (strata, p + 1, p + 1): BᵀV⁻¹B

    def times(self, matrix: Floats) -> "Splits":
        """Those of the columns times a matrix, which may take y to r."""
        return Splits(self.dimensions, matrix.T @ self.with_data @ matrix, matrix.T @ self.with_itself @ matrix)


@dataclass(frozen=True, eq=False)
class _Between:
    """B and V⁻¹B over the rows; or for B = ZA, A and ZᵀV⁻¹B over the effects. Their product is the same."""

    grouping: int | None  # None for all together
    dimension: float
    columns: Floats
    solved: Floats


def splits_by_products(state: Collapsed) -> Splits:
    """On one part, from its cross-products, with y in place of r."""
    products, gram = state.products, state.moments()[1]

    def between(grouping: int | None, dimension: float, coefficients: Floats, spans_z: bool) -> _Between:
        # What a regression on all of Z leaves is orthogonal to Z under V⁻¹ too.
        return _Between(grouping, dimension, coefficients, state.scores if spans_z else state.through(coefficients))

    each, joint = _by_groupings(products, between)
    strata = _summed(list(chain(*each)), joint, products.effects, state.scores)
    return _stacked([Splits(products.rows, gram, gram), *strata])


def splits_by_rows(
    part: Part,
    data: Floats,
    solved: Floats,
    solve: Callable[[Floats], Floats],
    variances: Floats,
    factor: EffectsFactor | None,
    groups: Sequence[Ints] = (),
) -> Splits:
    """On one part, given [X r], V⁻¹[X r], V⁻¹ as a function, and the rows' relative variances.

    R can hold a subject's level too, so its `groups` count as groupings. Where `factor` has every grouping among its
    effects, V⁻¹ is applied to those and not to the rows.
    """
    gram = data.T @ solved
    whole = Splits(len(data), gram, gram)
    groupings = list(part.observations.groupings)
    places = [_place(codes, groupings) for codes in groups]
    if not groupings:
        return _stacked([whole])
    incidence = Incidence(dict(enumerate(groupings)), DIAGONAL, part.solver)
    products = CrossProducts(data, incidence, variances)

    if factor is not None and factor.size < incidence.effects.size:
        factor = None

    def between(grouping: int | None, dimension: float, coefficients: Floats, spans_z: bool) -> _Between:
        if factor is not None:
            return _Between(grouping, dimension, coefficients, factor.through(coefficients))
        columns = incidence.z @ coefficients
        return _Between(grouping, dimension, columns, solve(columns))

    each, joint = _by_groupings(products, between)
    # Every part must give the same strata, whichever of its groups happen to coincide.
    strata = [*chain(*each[: len(part.observations.groupings)]), *(each[place][-1] for place in places)]
    scores = solved if factor is None else incidence.z_transposed @ solved
    return _stacked([whole, *_summed(strata, joint, incidence.effects, scores)])


def _stacked(strata: Sequence[Splits]) -> Splits:
    return Splits(*map(np.array, zip(*strata, strict=True)))


def _place(codes: Ints, groupings: list[Grouping]) -> int:
    """Where these groups have an intercept among the groupings, to which they are added if need be."""
    for place, grouping in enumerate(groupings):
        same = lies_within(codes, grouping.codes) and lies_within(grouping.codes, codes)
        if same and np.all(grouping.values[:, 0] == 1):
            return place
    groupings.append(Grouping(codes, np.ones((len(codes), 1)), np.eye(1)))
    return len(groupings) - 1


def _summed(strata: Sequence[_Between], joint: _Between, effects: Effects, solved: Floats) -> list[Splits]:
    """Each stratum, and what each has beyond one that it contains: slopes beyond means, subjects beyond their sites."""
    nested = {(link.column.grouping, link.row.grouping) for link in effects.links if _is_nested(link)}

    products: dict[tuple[int, int], Floats] = {}

    def product(left: _Between, right: Floats) -> Floats:
        """Each is formed once, since strata may share an array."""
        key = id(left.columns), id(right)
        if key not in products:
            products[key] = left.columns.T @ right
        return products[key]

    def of(one: _Between) -> Splits:
        return Splits(one.dimension, product(one, solved), product(one, one.solved))

    def beyond(larger: _Between, smaller: _Between) -> Splits:
        first, second = of(larger), of(smaller)
        if larger is smaller or (larger.grouping, smaller.grouping) not in nested:
            return Splits(0, *np.zeros((2, *first.with_data.shape)))
        across = product(smaller, larger.solved)
        with_itself = first.with_itself + second.with_itself - across - across.T
        return Splits(larger.dimension - smaller.dimension, first.with_data - second.with_data, with_itself)

    differences = [beyond(*sorted(pair, key=lambda one: -one.dimension)) for pair in combinations(strata, 2)]
    return [*map(of, strata), of(joint), *differences]


def _is_nested(link: Link) -> bool:
    """Whether each level of its column's grouping lies within one of its row's."""
    return len(link.row_levels) == len(link.column.levels)


def _by_groupings(
    products: CrossProducts, between: Callable[[int | None, float, Floats, bool], _Between]
) -> tuple[list[list[_Between]], _Between]:
    """The strata of each grouping, and that of all together.

    `between` makes one from the A of B = ZA, and is told whether B is the regression on all of Z.
    A grouping has one stratum for all its columns of Z, and if it has several, one for its levels' means alone. The
    joint one is for a covariate that varies between subjects and between raters, and hardly at all within both.
    """
    effects, loads = products.effects, products.zd
    inverses = [_generalised_inverses(link.of(products.entries)) for link in effects.links if link.row is link.column]

    def among_all(term: Term, regression: Floats) -> Floats:
        outside = term.span.start, len(loads) - term.span.stop
        return np.pad(regression, [outside, (0, 0)]) if any(outside) else regression

    found = {}
    for term, (rank, inverse) in zip(effects.terms, inverses, strict=True):
        regression = among_all(term, _by_level(inverse, loads[term.span]))
        found[term.grouping] = [between(term.grouping, rank, regression, len(effects.terms) == 1)]
        if term.width > 1:
            totals = products.z_totals[term.span].reshape(term.width, -1)
            constant = np.einsum("abl,bl->al", inverse, totals)  # the effects whose Zb is nearest to 1
            rank, inverse_square = _generalised_inverses(np.sum(constant * totals, axis=0)[None, None])
            means = _by_level(constant[:, None] * constant * inverse_square, loads[term.span])
            found[term.grouping].append(between(term.grouping, rank, among_all(term, means), False))

    joint = found[effects.terms[0].grouping][0]  # the grouping with most effects spans the intercepts around it
    if any(not _is_nested(link) or link.row.width > 1 for link in effects.links[1:]):
        coefficients = np.zeros(loads.shape)
        rows = [products.zz[term.span] for term in effects.terms]
        for _ in range(_SWEEPS):
            for term, (_, inverse), own_rows in zip(effects.terms, inverses, rows, strict=True):
                coefficients[term.span] += _by_level(inverse, loads[term.span] - own_rows @ coefficients)
        most = sum(own[0].dimension - 1 for own in found.values()) + 1  # nested groupings share more than the mean
        joint = between(None, most, coefficients, False)
    return [found[grouping] for grouping in sorted(found)], joint


def _by_level(matrices: Floats, columns: Floats) -> Floats:
    """Each level's matrix, of (q, q, levels), times its rows of some columns over one term's effects."""
    by_level = columns.reshape(len(matrices), matrices.shape[2], -1)
    return np.einsum("abl,blm->alm", matrices, by_level).reshape(columns.shape)


def _generalised_inverses(cross: Floats) -> tuple[float, Floats]:
    """Of each level's ZᵀZ, given as (q, q, levels): the sum of the ranks, and the inverses.

    It is Gauss-Jordan elimination on all levels at once, which passes over the columns that a level's rows alias.
    """
    matrix, rank = cross.copy(), 0
    solution = np.zeros_like(cross) + np.eye(len(cross))[:, :, None]
    for column in range(len(cross)):
        usable = matrix[column, column] > _ALIASED * cross[column, column]
        rank += int(usable.sum())
        inverse = np.divide(1, matrix[column, column], out=np.zeros(len(usable)), where=usable)
        solution[column] *= inverse
        matrix[column] *= inverse
        for other in range(len(cross)):
            if other != column:
                solution[other] -= matrix[other, column] * solution[column]
                matrix[other] -= matrix[other, column] * matrix[column]
    return rank, solution
