"""Refusals of a model that these rows cannot fit: one that is not identified, has no maximum, or is no covariance.

It is identified where θ ↦ V is locally one-to-one: where ∂V/∂θ has full rank at a generic θ.

A combination of the V′ that is not zero is almost surely not zero on a random vector, so a few such products decide
the rank, and no V′ is ever formed. The restricted likelihood sees V only off X's columns, and is tested there too.

The usual case is a change from baseline, which is zero at baseline, under a variance for each visit. If n rows are
fitted exactly by columns of rank r, and their variance v goes to zero, the log-likelihood grows as −n log(v) / 2, and
the restricted one as −(n − r) log(v) / 2. With n > r neither has a maximum. With n = r, as at a visit with one row,
the fit is exact whatever the response, and the search and the fallback chain deal with it as with any sparse visit.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.kernels import Kernel
from sparselmm.covariance.model import CovarianceModel
from sparselmm.covariance.parameters import Slot
from sparselmm.covariance.points import Batch, Coordinates
from sparselmm.covariance.structure import Residual, Sum, band_fault, fault
from sparselmm.design.columns import Factor
from sparselmm.design.encoding import Design
from sparselmm.design.rank import ALIASED, EXACT_FIT, ROUNDING, RFactor, independent_columns
from sparselmm.design.summary import DesignMetadata
from sparselmm.engine.chunks import Chunk, ChunkedData
from sparselmm.engine.observations import Observations
from sparselmm.errors import IdentifiabilityError, InputError
from sparselmm.messages import show
from sparselmm.model.binding import Model
from sparselmm.model.fitted import Data
from sparselmm.partitions import equal_blocks, meet, sorted_order

_DEPENDENT = 1e-12  # as a squared angle: far above rounding, and far below one informative row in a billion
_SCATTERED = 12  # points beside the starts. They stay clear of the limits, where rounding could pass for rank

_SPARE_ROWS = 16  # beyond one for each fixed column: enough for almost any response to show that it varies
_CLEARLY_INEXACT = 1e-6  # a residual above this share of the response is no rounding error
_VANISHED = 1e-12  # of a variance's starting value, or of a correlation's distance from 1
_FAR = 1e30  # stands for the end of a range that has none

_SMALLER_BLOCKS = (
    "Name a group with smaller blocks after the bar, or use a structure with a banded inverse, which costs no "
    "more than its rows: spatial_power, ar1, antedependence, brownian or one-dimensional exponential, alone."
)

_SOME_ROWS = 60  # of a block, and also how many blocks, on which a covariance is spot-checked
_BEYOND_BAND = 3  # earlier rows, past the declared bandwidth, of which each row is checked to be independent
_CAUSES = {
    "visit": "{residual} has a variance for each visit",
    "stratum": "{residual} has a variance for each stratum",
    "origin": "{residual} can give no variance to time zero",
    "dispersion": "dispersion= gives those rows a variance of their own",
}


def identified_parameters(chunks: ChunkedData, model: CovarianceModel, restricted: bool) -> NDArray[np.bool_]:
    """Which parameters V depends on at all. Raises if some of those trade off."""
    size = model.parameters.size
    if not size:
        return np.ones(0, bool)
    # Full rank on some rows, at some θ, settles it; only a model that fails pays for the thorough test.
    starts = model.parameters.starts()
    first = next(_tests(chunks.head(), model, starts, 1, restricted), None)
    if first is not None and first.rank == size:
        return first.identified
    # The rank can only be too low at a given θ, as at a range shorter than most gaps. So the highest counts.
    probes = min(size + 1, 32)
    scattered = starts[0] + np.random.default_rng(0).standard_normal((_SCATTERED, size))
    tests = _until_full_rank(_tests(chunks, model, [*starts, *scattered], probes, restricted))
    if not tests:
        return np.ones(size, bool)
    # A user's formula may be flat around a parameter's starts, so one that has had no effect yet crosses its range.
    flat = ~_informed_in_any(tests)
    scanned = [unconstrained for line in model.parameters.scans(starts[0], among=flat) for unconstrained in line]
    further = _tests(chunks, model, scanned, probes, restricted)
    tests += _until_full_rank(test for test in further if test.identified[flat].any())
    best = max(tests, key=lambda test: (test.rank, test.identified.sum()))
    if best.failure:
        raise IdentifiabilityError(best.failure)
    return _informed_in_any(tests)


class _Test(NamedTuple):
    identified: NDArray[np.bool_]
    rank: int
    failure: str | None


def _informed_in_any(tests: list[_Test]) -> NDArray[np.bool_]:
    return np.logical_or.reduce([test.identified for test in tests])


def _until_full_rank(tests: Iterable[_Test]) -> list[_Test]:
    done = []
    for test in tests:
        done.append(test)
        if test.rank == len(test.identified):
            break
    return done


def _tests(
    chunks: ChunkedData, model: CovarianceModel, places: list[Floats], probes: int, restricted: bool
) -> Iterator[_Test]:
    """One at a generic θ near each of these free forms, where V has derivatives."""
    for at in _generic_points(model, places):
        try:
            plain, projected = _grams(chunks, at, probes, restricted)
        except ArithmeticError:
            continue
        identified = plain.diagonal() > 1e-26 * plain.diagonal().max()
        test = _trade_off(plain, plain, identified, model, "")
        if not test.failure:
            test = _trade_off(projected, plain, identified, model, " once the fixed effects are estimated")
        yield test


def _generic_points(model: CovarianceModel, places: list[Floats]) -> Iterator[CovarianceModel]:
    random = np.random.default_rng(0)
    for unconstrained in places:
        yield model.at(model.parameters.constrained(unconstrained + random.uniform(-0.05, 0.05, len(unconstrained)))[0])


def _grams(chunks: ChunkedData, model: CovarianceModel, probes: int, restricted: bool) -> tuple[Floats, Floats]:
    """Inner products of the V′ times random vectors, on the parameters' own scales: plain, and off X's columns."""

    def noise(chunk: Chunk) -> Floats:
        return np.random.default_rng(chunk.rows[0]).random((probes, len(chunk.rows))) - 0.5

    def regression(chunk: Chunk) -> tuple[Floats, Floats]:
        x = chunk.data[:, :-1]
        return x.T @ x, noise(chunk) @ x

    xx, noise_x = chunks.sum(regression)
    inverse = np.linalg.pinv(xx, rtol=1e-13, hermitian=True) if restricted else np.zeros_like(xx)

    def products(chunk: Chunk) -> tuple[Floats, Floats, Floats]:
        x, marginal = chunk.data[:, :-1], chunk.marginal(model)
        (plain, projected), with_x = np.zeros((2, model.parameters.size, model.parameters.size)), []
        for vector, slopes in zip(noise(chunk), noise_x @ inverse, strict=True):
            moved = marginal.derivatives_times(vector)
            plain += moved.T @ moved
            moved = marginal.derivatives_times(vector - x @ slopes)
            projected += moved.T @ moved
            with_x.append(x.T @ moved)
        return plain, projected, np.array(with_x)

    plain, projected, with_x = chunks.sum(products)
    if not np.isfinite(plain.sum()):
        raise FloatingPointError
    assert model.constrained is not None
    below, above = model.parameters.neighbours(model.constrained)
    scales = np.outer(above - below, above - below)
    return plain * scales, (projected - (with_x.mT @ inverse @ with_x).sum(axis=0)) * scales


def _trade_off(gram: Floats, plain: Floats, identified: NDArray[np.bool_], model: CovarianceModel, when: str) -> _Test:
    lengths = np.sqrt(plain.diagonal()[identified])
    values, axes = np.linalg.eigh(gram[np.ix_(identified, identified)] / np.outer(lengths, lengths))
    involved = np.linalg.norm(axes[:, values < _DEPENDENT], axis=1) > 1e-4
    names = [model.parameters.labels[index] for index in np.flatnonzero(identified)[involved]]
    return _Test(identified, int(np.sum(values >= _DEPENDENT)), _refusal(names, when) if names else None)


def _refusal(names: list[str], when: str) -> str:
    listed = "; ".join(names[:12]) + (f"; and {len(names) - 12} more" if len(names) > 12 else "")
    if len(names) == 1:
        return (
            f"The data say nothing about {listed}{when}. Drop that random term or structure, or the fixed term "
            "that has the same levels."
        )
    return (
        f"These covariance parameters trade off exactly on this design{when}, so the data cannot tell them apart: "
        f"{listed}. Drop one of the terms that they belong to, choose a simpler structure, or hold one of them fixed. "
        "A structure that is meant for the errors themselves goes in residual=, not in the formula."
    )


@dataclass(frozen=True)
class Subset:
    """Rows that may have a variance of their own."""

    rows: Ints
    columns: tuple[str, ...]  # whose values are the same in all of them
    cause: Literal["visit", "stratum", "origin", "dispersion"]
    structure: int | None  # its place among those of the residual; None for the dispersion
    levels: tuple[Any, ...] = ()  # by which it is known in any partition

    @property
    def key(self) -> Hashable:
        return self.cause, self.structure, self.columns, self.levels


@dataclass(frozen=True)
class _SubsetFits:
    """The R factor of [X y] in each subset; None where a few rows already show that y varies about X. They add up."""

    factors: dict[Hashable, RFactor | None]

    @classmethod
    def of(cls, design: Design) -> "_SubsetFits":
        x, y = design.x, design.target
        noise = ROUNDING * max(y.max(), -y.min())  # what a subtraction may have left of a change of zero
        factors: dict[Hashable, RFactor | None] = {}
        for subset in subsets(design):
            # Whatever fits all the rows exactly fits a few of them too, so a residual among those settles the matter.
            few = subset.rows[: x.shape[1] + _SPARE_ROWS]
            residual = abs(RFactor.of(x[few], y[few]).upper[-1, -1])
            if residual > _CLEARLY_INEXACT * np.linalg.norm(y[few]) + noise * len(few):
                factors[subset.key] = None
                continue
            own = y[subset.rows]
            if np.ptp(own) <= noise:
                own = np.full_like(own, own[0] if abs(own[0]) > noise else 0)
            factors[subset.key] = RFactor.of(x[subset.rows], own)
        return cls(factors)

    def __add__(self, other: "_SubsetFits") -> "_SubsetFits":
        factors = self.factors | other.factors
        for key in self.factors.keys() & other.factors.keys():
            ours, theirs = self.factors[key], other.factors[key]
            factors[key] = ours and theirs and ours + theirs
        return _SubsetFits(factors)


def exactly_fitted(data: Data) -> list[Hashable]:
    """The keys of the subsets that the fixed terms fit exactly, though they have more rows than X has rank there."""
    if next(subsets(data.summary.design), None) is None and all(
        one.stationary for one in data.summary.metadata.specification.axis_requests
    ):
        return []
    keys = []
    for key, factor in data.total(_SubsetFits.of).factors.items():
        if factor is not None:
            tolerances = np.append(np.full(len(factor.upper) - 2, ALIASED), EXACT_FIT)
            independent, _ = independent_columns(factor.columns, tolerances)
            if not independent[-1] and factor.n_rows > independent.sum():
                keys.append(key)
    return keys


def refuse_constant_visits(model: Model, data: Data) -> None:
    """Refuse a model that can give a variance of zero to rows that its fixed terms fit exactly."""
    for key in exactly_fitted(data):
        verdicts = data.total(partial(_verdicts, model, key))
        if all(verdicts):
            raise InputError(verdicts[0])


def _verdicts(model: Model, key: Hashable, design: Design) -> list[str | None]:
    """For the subset with this key, if the design has it: the refusal, or None if its variance cannot vanish."""
    assert model.residual is not None
    rows = model.observations(design)
    return [
        _message(subset, design, model.residual)
        if _can_vanish(subset, design, model.residual, rows, model.covariance)
        else None
        for subset in subsets(design)
        if subset.key == key
    ]


def subsets(design: Design) -> Iterator[Subset]:
    """The strata, the visits, the rows at a process's origin, and the cells that the dispersion tells apart."""
    for index, (axis, spec) in enumerate(zip(design.axes, design.specification.axes, strict=True)):
        times = tuple(name for variable in spec.coordinates for name in variable.names)
        strata = tuple(name for variable in spec.by for name in variable.names)
        if axis.by:
            yield from (Subset(rows, strata, "stratum", index, at) for rows, at in _cells([axis.by]))
        if axis.visits and spec.request.needs_levels:
            yield from (Subset(rows, times, "visit", index, at) for rows, at in _cells([axis.visits]))
            if axis.by:
                cells = _cells([axis.visits, axis.by])
                yield from (Subset(rows, times + strata, "visit", index, at) for rows, at in cells)
        if not spec.request.stationary and len(rows := np.flatnonzero(~axis.coordinates.any(axis=1))):
            yield Subset(rows, times, "origin", index)
    yield from _dispersion_subsets(design)


def _cells(factors: Sequence[Factor]) -> list[tuple[Ints, tuple[int, ...]]]:
    """The rows of each combination of levels that occurs, and those levels' codes."""
    codes = reduce(meet, [factor.codes for factor in factors])
    order = np.argsort(codes.astype(np.min_scalar_type(codes.max())), kind="stable")  # narrow codes sort in one pass
    cells = [rows for rows in np.split(order, np.cumsum(np.bincount(codes))) if len(rows)]
    return [(rows, tuple(int(factor.codes[rows[0]]) for factor in factors)) for rows in cells]


def _dispersion_subsets(design: Design) -> Iterator[Subset]:
    """The cells of each term whose indicator is a combination of the dispersion's columns and a constant."""
    terms = design.specification.dispersion
    if terms is None or design.dispersion is None:
        return
    matrix = design.dispersion
    basis = np.linalg.qr(np.column_stack([np.ones(len(matrix)), matrix - matrix.mean(axis=0)])).Q
    names = {one.label: [name for name in one.names if name in design.table] for one in terms.variables}
    read = [[name for factor in term.factors for name in names.get(factor.expr, ())] for term in terms.formula]
    for columns in dict.fromkeys(tuple(dict.fromkeys(some)) for some in read if some):
        codes = reduce(meet, [pd.factorize(design.table[name])[0] for name in columns])
        spanned = sum(np.bincount(codes, vector) ** 2 for vector in basis.T)
        for code in np.flatnonzero(spanned > (1 - ALIASED) * np.bincount(codes)):
            rows = np.flatnonzero(codes == code)
            yield Subset(rows, columns, "dispersion", None, tuple(design.table[name].iloc[rows[0]] for name in columns))


def _can_vanish(subset: Subset, design: Design, residual: Residual, rows: Observations, model: CovarianceModel) -> bool:
    """Whether V can go to zero at the subset, and stay positive definite at the other rows."""
    own, partners = _slots_of(subset, residual, model)
    start = model.parameters.typical
    constrained = start.copy()

    def variances(at: Floats) -> Floats:
        return rows.covariance(model.at(at), subset.rows[:, None]).ravel()

    # The random effects and the other terms of a sum must vanish there too, which they can only do at all rows.
    for slot in model.parameters.slots:
        if slot.kind.is_variance and slot.owner not in partners:
            constrained[slot.span] = 0
    if _is_singular_elsewhere(subset, design, rows, model.at(constrained)):
        return False
    if any(slot.kind.held for slot in own):  # the first visit's variance is that of another factor of a product
        own = [slot for slot in model.parameters.slots if slot in own or slot.kind.is_variance]
    for slot in own:
        trials = np.tile(constrained, (4, 1))
        for trial, end in zip(trials[1:], (0, 0, 0) if slot.kind.is_variance else (0, -_FAR, _FAR), strict=True):
            trial[slot.span] = np.clip(end, slot.kind.lower, slot.kind.upper)
        constrained = min(trials, key=lambda trial: np.nan_to_num(variances(trial).sum(), nan=np.inf))
    return bool(np.all(np.abs(variances(constrained)) <= _VANISHED * variances(start)))


def _slots_of(subset: Subset, residual: Residual, model: CovarianceModel) -> tuple[list[Slot], set[str]]:
    """The estimated parameters that set the subset's own variance, and the owners of all those in its summand of R."""
    if subset.structure is None:  # the dispersion multiplies all of R, whose scale must then be free
        return [], set()
    terms = list(residual.terms())
    summands = [list(part.terms()) for part in (residual.parts if isinstance(residual, Sum) else [residual])]
    summand = next(summand for summand in summands if terms[subset.structure] in summand)
    owners = [set(by_stratum.values()) for by_stratum in model.owners]
    centring = model.parameters.centring
    own = [
        slot
        for slot in model.parameters.slots
        if slot.owner in owners[subset.structure]
        and slot.kind.size
        and not (centring and slot is centring.coefficients)
        if {"visit": slot.kind.needs_levels, "stratum": slot.kind.is_variance}.get(subset.cause)
    ]
    return own, set().union(*(owners[terms.index(term)] for term in summand))


def _is_singular_elsewhere(subset: Subset, design: Design, rows: Observations, model: CovarianceModel) -> bool:
    """Whether other rows are perfectly correlated, as replicates at one visit are without measurement error."""
    if subset.structure is None:
        return False
    axis = design.axes[subset.structure]
    group = np.zeros(len(rows), np.intp) if axis.group is None else axis.group.codes
    order = sorted_order([group, *axis.coordinates.T])
    order = order[~np.isin(order, subset.rows)]
    if len(order) < 2:
        return False
    pairs = rows.covariance(model, np.column_stack([order[:-1], order[1:]]))
    return bool(np.any(pairs[:, 0, 1] ** 2 >= (1 - _VANISHED) * pairs[:, 0, 0] * pairs[:, 1, 1]))


def refuse_duplicates(
    kernel: Kernel,
    coordinate_sets: Sequence[Coordinates],
    keys: Sequence[Ints | Floats],
    order: Ints,
    name: str,
    describe: Callable[[Ints], str],
) -> None:
    """Two rows that agree in all `keys` may be one and the same to R. The rows are sorted by those in `order`."""
    duplicates = np.flatnonzero(np.logical_and.reduce([np.diff(key[order]) == 0 for key in keys]))
    if not len(duplicates):
        return
    pairs = np.column_stack([order[duplicates], order[duplicates + 1]])
    pair = kernel.covariance(Batch(coordinate_sets, pairs))
    same = (pair[:, 0, 1] ** 2 >= (1 - 1e-12) * pair[:, 0, 0] * pair[:, 1, 1]) & (pair[:, 0, 1] != 0)
    if same.any():
        rows = np.array(list(dict.fromkeys(pairs[same].ravel().tolist())))
        raise InputError(
            f"{name} finds two rows at one visit or time in a block, at {describe(rows)}, and would have to give "
            "them equal errors. Remove the duplicates, or allow them with nugget=True or `+ independent()`."
        )


def refuse(name: str, found: str | None, when: str) -> None:
    """Refuse a structure that does not give a covariance, even where V as a whole would hide it."""
    if found:
        raise InputError(
            f"{name} gives {found} {when}. Mend its formula, or narrow the ranges of its parameters; "
            "sparselmm.check_structure shows where it goes wrong."
        )


def spot_check(
    kernel: Kernel, coordinate_sets: Sequence[Coordinates], blocks: Ints | None, order: Ints, bandwidth: int | None
) -> str | None:
    """The fault of R on the first rows of its largest blocks, which finds most before any time goes into a fit."""
    if blocks is None:
        return fault(kernel.covariance(Batch(coordinate_sets, order[:: len(order) // _SOME_ROWS**2 + 1, None])))
    starts = np.flatnonzero(np.r_[True, np.diff(blocks[order]) != 0])
    sizes = np.diff(np.r_[starts, len(order)]).clip(max=_SOME_ROWS)
    rows = order[starts[sizes == sizes.max()][: _SOME_ROWS**2 // sizes.max() ** 2 + 1, None] + np.arange(sizes.max())]
    matrices = kernel.covariance(Batch(coordinate_sets, rows))
    return fault(matrices) or (None if bandwidth is None else band_fault(matrices, bandwidth))


def fault_anywhere(
    kernel: Kernel, coordinate_sets: Sequence[Coordinates], blocks: Ints | None, bandwidth: int | None
) -> str | None:
    """The fault of R on rows that are in order within their blocks. The solvers read one triangle, and see only V."""
    for rows in equal_blocks(np.arange(len(coordinate_sets[0].values)) if blocks is None else blocks):
        if bandwidth is not None:
            size = min(bandwidth + _BEYOND_BAND + 1, rows.shape[1])
            rows = np.lib.stride_tricks.sliding_window_view(rows, size, axis=1).reshape(-1, size)
        matrices = kernel.covariance(Batch(coordinate_sets, rows))
        if found := fault(matrices) or (None if bandwidth is None else band_fault(matrices, bandwidth)):
            return found
    return None


def _message(subset: Subset, design: Design, residual: Residual) -> str:
    columns = [name for name in dict.fromkeys(subset.columns) if name in design.table]
    where = ", ".join(f"{name}={show(design.table[name].iloc[subset.rows[0]])}" for name in columns)
    values = design.response[subset.rows]
    fact = (
        f": it has the same value, {values[0]:g}, in all those rows"
        if np.ptp(values) == 0
        else " about its fixed terms, which fit it exactly there, as when the baseline is a covariate and a response"
    )
    return (
        f"The response {design.response_name!r} does not vary at {where}{fact}. Since "
        f"{_CAUSES[subset.cause].format(residual=residual)}, the likelihood has no maximum. Leave those rows out: "
        "a baseline can be a covariate instead. Or use only covariances under which they share a variance with others."
    )


def refuse_duplicate_coordinates(
    model: CovarianceModel, rows: Observations, residual: Residual, describe: Callable[[Ints], str]
) -> None:
    """Refuse two rows at one point of a block, unless R can tell them apart."""
    placed = rows.coordinate_sets[: len(list(residual.terms()))]
    if rows.blocks is not None and (columns := [column for coordinates in placed for column in coordinates.values.T]):
        keys = [rows.blocks, *(coordinates.group for coordinates in placed if coordinates.group is not None), *columns]
        refuse_duplicates(model.residual, rows.coordinate_sets, keys, rows.order, str(residual), describe)


def refuse_faulty_effects(metadata: DesignMetadata, covariance: CovarianceModel, when: str) -> None:
    for group, effects in zip(metadata.groups, covariance.effects, strict=True):
        refuse(f"The random effects' structure for {group.name}", fault(effects.matrix[None]), when)


def refuse_unusable_rows(model: Model, design: Design, rows: Observations) -> None:
    """Two rows that R cannot tell apart, and blocks that are too large."""
    if model.residual is not None and rows.blocks is not None:
        start = model.covariance.at(model.covariance.parameters.typical)
        refuse_duplicate_coordinates(start, rows, model.residual, design.rows.describe)
        model.route.operator.require_memory(rows, str(model.residual), _SMALLER_BLOCKS)
