"""The signs, at one maximum, that the likelihood may have another. They cost about one evaluation.

β is a weighted mean of the regressions in each stratum, such as those between subjects and within them, and the
strata's variances set the weights. Where the regressions disagree, one maximum can lie near each: with much variance
in the strata that it explains badly. How the residuals load on a stratum's part of X says what β could gain there.

The strata are those of the analysis of variance: what varies between a grouping's levels, as against within them. A
stratum's share B of the columns [X r] holds the levels' means or their own regressions on Z, as in Mundlak (1978).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from sparselmm.arrays import Floats, Ints
from sparselmm.codes import lies_within
from sparselmm.engine.chunks import Chunk
from sparselmm.engine.columns import PackedData, Packing
from sparselmm.engine.effects import DIAGONAL, CrossBlock, EffectBlock, EffectsPattern, ZMatrix, times_by_level
from sparselmm.engine.evaluators import ByStatistics, SufficientStatistics
from sparselmm.engine.factor import EffectsFactor
from sparselmm.engine.observations import GroupingFactor

_LOG_RATIOS = np.arange(0.5, 18.1, 0.5)  # of another variance in a stratum to the fitted one
_WEIGHTS = np.exp([_LOG_RATIOS, -_LOG_RATIOS])  # of the stratum's rows, under a smaller and under a larger variance
_RECOVERED = 0.25  # a higher maximum needs β to win back all that another variance loses; this leaves a wide margin
_LEAST_GAIN = 1.0  # in deviance; below it both the gain and the loss may be rounding error
_EXPLAINED = 0.2  # the share of some rows' squared residuals that another β must remove
_CLEAR = 3.0  # times its degrees of freedom and a few more, beyond which a chi-square is no accident
_FEW_MORE = 3  # those degrees of freedom
_OTHER_ROWS = 1e-4  # their weight beside the chosen ones, which settles what those leave open
EXCESS = 1.2  # of a stratum's mean square over the fitted one

ALIASED_SQUARE = 1e-9  # the share of its square below which a level's column of Z repeats the earlier ones
_SWEEPS = 4  # of backfitting over crossed groupings


class StratumSums(NamedTuple):
    """Sums over the rows for each stratum, so that those of several chunks add up. The first stratum is everything."""

    dimensions: Any  # (strata,)
    with_data: Floats  # (strata, p + 1, p + 1): BᵀV⁻¹[X r]
    with_itself: Floats  # (strata, p + 1, p + 1): BᵀV⁻¹B

    def times(self, matrix: Floats) -> "StratumSums":
        """Those of the columns times a matrix, which may take y to r."""
        return StratumSums(self.dimensions, matrix.T @ self.with_data @ matrix, matrix.T @ self.with_itself @ matrix)


class Rivals(NamedTuple):
    """What one maximum says of where to look for another."""

    betas: list[Floats]  # near which there may be another maximum
    # The levels vary more than the fit says. It heeds the large ones, and the small ones may have their own maximum.
    uneven: bool
    fitted: Floats  # the maximum's own β
    unrestricted_loglik: float  # there, to compare with the likelihood at any other β

    @classmethod
    def of(cls, strata: StratumSums, coefficients: Floats, unrestricted_loglik: float) -> "Rivals":
        """From the strata at a maximum that has these coefficients."""
        rows = strata.dimensions[0]
        proper = np.flatnonzero((strata.dimensions > 0) & (strata.dimensions < rows))
        betas: list[Floats] = []
        if len(coefficients):
            distinct = {strata.with_data[stratum].tobytes(): stratum for stratum in proper.tolist()}
            betas = [coefficients + shift for stratum in distinct.values() for shift in _shifts(strata, stratum)]
        residual_squares = strata.with_data[proper, -1, -1]
        uneven = np.any(residual_squares > EXCESS * strata.dimensions[proper])
        return cls(betas, bool(uneven), coefficients, unrestricted_loglik)


def subset_shifts(counts: Floats, squares: Floats) -> Iterator[Floats]:
    """The change of β that best suits each set of rows with its own variance, where that would much reduce it.

    `squares` is (sets, p + 1, p + 1): the cross-products of V⁻¹[X r] over each. The first set is all the rows.
    """
    return (one.shift for one in _regressions(counts, squares) if one.explained > _EXPLAINED)


def neighbour_shifts(counts: Floats, squares: Floats) -> Iterator[Floats]:
    """The change of β that best suits the differences between neighbours, where they clearly ask for one.

    They hold what varies fast. A smooth R can take up all that this β leaves of what varies slowly, at little cost.
    `squares` holds the cross-products of [X r], and then those of its differences under each of R's structures.
    """
    for regression in _regressions(counts, squares):
        beyond_chance = _CLEAR * (regression.rank + _FEW_MORE) / regression.rows
        if regression.explained > min(_EXPLAINED, beyond_chance):
            yield regression.shift


class _Regression(NamedTuple):
    shift: Floats
    explained: float  # the share of the squares, beyond what chance would give
    rank: float
    rows: float


def _regressions(counts: Floats, squares: Floats) -> Iterator[_Regression]:
    """The regression of r on X in each set but the first, which only settles what the others leave open."""
    everywhere = squares[0, :-1, :-1] / squares[0, :-1, :-1].trace()
    for count, own in zip(counts[1:], squares[1:], strict=True):
        information = own[:-1, :-1] + _OTHER_ROWS * own[:-1, :-1].trace() * everywhere
        *_, solution, failed = lapack.dposv(information, own[:-1])
        if not failed and own[-1, -1] > 0:
            shift = solution[:, -1]
            rank = solution[:, :-1].trace()
            explained = shift @ own[:-1, -1] / own[-1, -1] - rank / count
            yield _Regression(shift, explained, rank, count)


def _shifts(strata: StratumSums, stratum: int) -> Iterator[Floats]:
    """Scan a model with two variances, the stratum's and the rest's, and give the changes of β at its other peaks."""
    rows, dimension = strata.dimensions[0], strata.dimensions[stratum]
    whole, across = strata.with_data[0, :-1], strata.with_data[stratum, :-1]
    # The information on β inside the stratum, and outside it.
    inside = strata.with_itself[stratum, :-1, :-1]
    outside = whole[:, :-1] - across[:, :-1] - across[:, :-1].T + inside
    # Along these axes the two informations are diagonal, and add up to one.
    shares, axes, failed = lapack.dsygv(inside, inside + outside)
    if failed:
        return
    shares = shares.clip(0, 1)
    disagreement = across[:, -1] @ axes - shares * (whole[:, -1] @ axes)

    shortfall, suspect = scan_ratios(np.asarray(rows), np.asarray(dimension), shares, disagreement)
    steps = (_WEIGHTS[..., None] - 1) * disagreement / (1 - shares + _WEIGHTS[..., None] * shares)  # (sides, ratios, p)
    for side in np.flatnonzero(suspect.any(axis=1)):
        # The likelihood peaks where the shortfall turns upward. The furthest suspect ratio counts too.
        peaks = np.r_[False, np.diff(np.sign(np.diff(shortfall[side]))) > 0, False]
        peaks[np.flatnonzero(suspect[side])[-1]] = True
        yield from steps[side, peaks & suspect[side]] @ axes.T


def scan_ratios(
    rows: Floats, dimension: Floats, shares: Floats, disagreement: Floats, caution: float = 1
) -> tuple[Floats, NDArray[np.bool_]]:
    """At each other variance of a stratum: the deviance lost once β has followed, and whether that is suspect.

    `shares` and `disagreement` are (p, …), the others (…), and the results (sides, ratios, …). A `caution` below 1
    is the more suspicious.
    """
    weights = _WEIGHTS.reshape(*_WEIGHTS.shape, *[1] * rows.ndim)
    squares = rows - dimension + dimension * weights
    loss = rows * np.log(squares / rows) - dimension * np.log(weights)  # of deviance, if β stays
    changes = weights[:, :, None] - 1
    explained = np.sum(disagreement**2 / (1 + changes * shares), axis=2) * (weights - 1) ** 2 / squares
    gain = -rows * np.log(np.maximum(1 - explained, np.finfo(float).eps))  # of deviance, once β follows
    shortfall = loss - gain
    # One side loses far faster than the other, and a share of so large a loss would mean nothing.
    return shortfall, (gain > caution * _LEAST_GAIN) & (shortfall < (1 - caution * _RECOVERED) * loss.min(axis=0))


@dataclass(frozen=True, eq=False)
class _Between:
    """B and V⁻¹B over the rows; or for B = ZA, A and ZᵀV⁻¹B over the effects. Their product is the same."""

    grouping: int | None  # None for all together
    dimension: float
    columns: Floats
    solved: Floats


def strata_by_statistics(evaluator: ByStatistics) -> StratumSums:
    """One chunk's strata, from its sufficient statistics, with y in place of r."""
    statistics = evaluator.statistics
    _, gram = evaluator.moments()

    def between(grouping: int | None, dimension: float, coefficients: Floats, spans_z: bool) -> _Between:
        # What a regression on all of Z leaves is orthogonal to Z under V⁻¹ too.
        return _Between(
            grouping, dimension, coefficients, evaluator.scores if spans_z else evaluator.through(coefficients)
        )

    each, joint = _by_groupings(statistics, between)
    strata = _summed(list(chain(*each)), joint, statistics.effects, evaluator.scores, evaluator.packing)
    return _stacked([StratumSums(statistics.rows, gram, gram), *strata])


def strata_by_rows(
    chunk: Chunk,
    data: PackedData,
    solved: Floats,
    solve: Callable[[Floats], Floats],
    variances: Floats,
    factor: EffectsFactor | None,
    groups: Sequence[Ints] = (),
) -> StratumSums:
    """One chunk's strata, given [X r], V⁻¹[X r], V⁻¹ as a function, and the rows' relative variances.

    R can hold a subject's level too, so its `groups` count as groupings. Where `factor` has every grouping among its
    effects, V⁻¹ is applied to those and not to the rows.
    """
    gram = data.packing.inner(data.values, solved)
    whole = StratumSums(len(solved), gram, gram)
    groupings = list(chunk.observations.given_curves().groupings)  # a curve has no levels to make strata of
    n_groups = len(groupings)
    if any(grouping.levels for grouping in groupings):  # strata know nothing of K, so they have another layout
        groupings, factor = [replace(grouping, levels=None) for grouping in groupings], None
    places = [_place(codes, groupings) for codes in groups]
    if not groupings:
        return _stacked([whole])
    z_matrix = ZMatrix(dict(enumerate(groupings)), DIAGONAL, chunk.route.solver)
    statistics = SufficientStatistics(data, z_matrix, variances)

    if factor is not None and (chunk.n_curves or factor.size < z_matrix.effects.size):
        factor = None

    def between(grouping: int | None, dimension: float, coefficients: Floats, spans_z: bool) -> _Between:
        if factor is not None:
            return _Between(grouping, dimension, coefficients, factor.through(coefficients))
        columns = z_matrix.z @ coefficients
        return _Between(grouping, dimension, columns, solve(columns))

    each, joint = _by_groupings(statistics, between)
    # Every chunk must give the same strata, whichever of its groups happen to coincide.
    strata = [*chain(*each[:n_groups]), *(each[place][-1] for place in places)]
    scores = solved if factor is None else z_matrix.z_transposed @ solved
    packing = data.packing if factor is None else statistics.packing
    return _stacked([whole, *_summed(strata, joint, z_matrix.effects, scores, packing)])


def _stacked(strata: Sequence[StratumSums]) -> StratumSums:
    return StratumSums(*map(np.array, zip(*strata, strict=True)))


def _place(codes: Ints, groupings: list[GroupingFactor]) -> int:
    """Where these groups have an intercept among the groupings, to which they are added if need be."""
    for place, grouping in enumerate(groupings):
        same = lies_within(codes, grouping.codes) and lies_within(grouping.codes, codes)
        if same and np.all(grouping.values[:, 0] == 1):
            return place
    groupings.append(GroupingFactor(codes, np.ones((len(codes), 1)), np.eye(1)))
    return len(groupings) - 1


def _summed(
    strata: Sequence[_Between], joint: _Between, effects: EffectsPattern, solved: Floats, packing: Packing
) -> list[StratumSums]:
    """Each stratum, and what each has beyond one that it contains: slopes beyond means, subjects beyond their sites."""
    nested = {(block.column.grouping, block.row.grouping) for block in effects.cross_blocks if _is_nested(block)}

    products: dict[tuple[int, int], Floats] = {}

    def product(left: _Between, right: Floats) -> Floats:
        """Each is formed once, since strata may share an array."""
        key = id(left.columns), id(right)
        if key not in products:
            products[key] = packing.inner(left.columns, right)
        return products[key]

    def of(one: _Between) -> StratumSums:
        return StratumSums(one.dimension, product(one, solved), product(one, one.solved))

    def beyond(larger: _Between, smaller: _Between) -> StratumSums:
        first, second = of(larger), of(smaller)
        if larger is smaller or (larger.grouping, smaller.grouping) not in nested:
            return StratumSums(0, *np.zeros((2, *first.with_data.shape)))
        across = product(smaller, larger.solved)
        with_itself = first.with_itself + second.with_itself - across - across.T
        return StratumSums(larger.dimension - smaller.dimension, first.with_data - second.with_data, with_itself)

    differences = [beyond(*sorted(pair, key=lambda one: -one.dimension)) for pair in combinations(strata, 2)]
    return [*map(of, strata), of(joint), *differences]


def _is_nested(block: CrossBlock) -> bool:
    """Whether each level of its column's grouping lies within one of its row's."""
    return len(block.row_levels) == len(block.column.levels)


def _by_groupings(
    statistics: SufficientStatistics, between: Callable[[int | None, float, Floats, bool], _Between]
) -> tuple[list[list[_Between]], _Between]:
    """The strata of each grouping, and that of all together.

    `between` makes one from the A of B = ZA, and is told whether B is the regression on all of Z.
    A grouping has one stratum for all its columns of Z, and if it has several, one for its levels' means alone. The
    joint one is for a covariate that varies between subjects and between raters, and hardly at all within both.
    """
    effects = statistics.effects
    loads = statistics.z_data
    diagonal_blocks = [block for block in effects.cross_blocks if block.row is block.column]
    inverses = [_generalised_inverses(block.of(statistics.entries)) for block in diagonal_blocks]

    def among_all(term: EffectBlock, regression: Floats) -> Floats:
        """Coefficients on one term's effects, with zeros on the others."""
        outside = term.span.start, len(loads) - term.span.stop
        return np.pad(regression, [outside, (0, 0)]) if any(outside) else regression

    found = {}
    for term, (rank, inverse) in zip(effects.terms, inverses, strict=True):
        regression = among_all(term, times_by_level(inverse, loads[term.span]))
        found[term.grouping] = [between(term.grouping, rank, regression, len(effects.terms) == 1)]
        if term.width > 1:
            totals = statistics.z_totals[term.span].reshape(term.width, -1)
            constant = np.einsum("abl,bl->al", inverse, totals)  # the effects whose Zb is nearest to 1
            rank, inverse_square = _generalised_inverses(np.sum(constant * totals, axis=0)[None, None])
            means = times_by_level(constant[:, None] * constant * inverse_square, loads[term.span])
            found[term.grouping].append(between(term.grouping, rank, among_all(term, means), False))

    joint = found[effects.terms[0].grouping][0]  # the grouping with most effects spans the intercepts around it
    if any(not _is_nested(block) or block.row.width > 1 for block in effects.cross_blocks[1:]):
        coefficients = _backfit(statistics, [inverse for _, inverse in inverses])
        most = sum(own[0].dimension - 1 for own in found.values()) + 1  # nested groupings share more than the mean
        joint = between(None, most, coefficients, False)
    return [found[grouping] for grouping in sorted(found)], joint


def _backfit(statistics: SufficientStatistics, inverses: list[Floats]) -> Floats:
    """Roughly the regression of the data on all of Z, by a few sweeps over the terms, given their levels' (ZᵀZ)⁻."""
    terms = statistics.effects.terms
    rows_of_terms = [statistics.zz[term.span] for term in terms]
    coefficients = np.zeros(statistics.z_data.shape)
    for _ in range(_SWEEPS):
        for term, inverse, rows in zip(terms, inverses, rows_of_terms, strict=True):
            coefficients[term.span] += times_by_level(inverse, statistics.z_data[term.span] - rows @ coefficients)
    return coefficients


def _generalised_inverses(cross: Floats) -> tuple[float, Floats]:
    """The sum of the ranks of the levels' ZᵀZ, given as (q, q, levels), and their generalised inverses.

    It is Gauss-Jordan elimination on all levels at once, which passes over the columns that a level's rows alias.
    """
    matrix = cross.copy()
    rank = 0
    solution = np.zeros_like(cross) + np.eye(len(cross))[:, :, None]
    for column in range(len(cross)):
        usable = matrix[column, column] > ALIASED_SQUARE * cross[column, column]
        rank += int(usable.sum())
        inverse = np.divide(1, matrix[column, column], out=np.zeros(len(usable)), where=usable)
        solution[column] *= inverse
        matrix[column] *= inverse
        for other in range(len(cross)):
            if other != column:
                solution[other] -= matrix[other, column] * solution[column]
                matrix[other] -= matrix[other, column] * matrix[column]
    return rank, solution
