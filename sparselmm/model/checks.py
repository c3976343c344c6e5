"""Refusals of a covariance that is invalid on these rows, or can become singular. Each reason has a section.

1. Constant visits: a variance can vanish where the response is fitted exactly, so the likelihood has no maximum.
2. Faulty matrices: a structure does not give a usable covariance matrix on these rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from sparselmm.arrays import Floats, Ints, dense
from sparselmm.codes import equal_blocks, meet, run_edges, sorted_order
from sparselmm.covariance.kernels import Kernel
from sparselmm.covariance.markov import markov_part
from sparselmm.covariance.model import CovarianceModel
from sparselmm.covariance.parameters import Slot
from sparselmm.covariance.points import Batch, Places, sort_keys
from sparselmm.covariance.structure import Residual, Sum, band_fault, fault, is_built_in, precision_fault
from sparselmm.design.columns import Factor
from sparselmm.design.encoding import Design
from sparselmm.design.rank import ALIASED, EXACT_FIT, ROUNDING, RFactor, independent_columns
from sparselmm.design.summary import DesignMetadata
from sparselmm.engine.chunks import Chunk, ChunkedData
from sparselmm.engine.observations import Observations
from sparselmm.engine.operators.forms import BandedForm, DenseForm, OperatorForm, PrecisionForm, SeriesForm
from sparselmm.errors import InputError
from sparselmm.messages import show
from sparselmm.model.binding import Model
from sparselmm.model.fitted import Data

# Constant visits
_SPARE_ROWS = 16  # beyond one for each fixed column: enough for almost any response to show that it varies
_CLEARLY_INEXACT = 1e-6  # a residual above this share of the response is no rounding error
_VANISHED = 1e-12  # of a variance's starting value
_FAR = 1e30  # stands for the end of a range that has none
_CAUSES = {
    "visit": "{residual} has a variance for each visit",
    "stratum": "{residual} has a variance for each stratum",
    "origin": "{residual} can give no variance to time zero",
    "dispersion": "dispersion= gives those rows a variance of their own",
}

# Faulty matrices
_PERFECT = 1e-12  # a squared correlation this close to 1 is perfect
_ROUNDED_ENTRIES = 1e-4  # of the diagonal
_SOME_ROWS = 60  # of a block, on which R is spot-checked. The blocks checked hold about its square in entries
_BEYOND_BAND = 3  # earlier rows, past the declared bandwidth, of which each row is checked to be independent
_SMALLER_BLOCKS = (
    "Name a group with smaller blocks after the bar, or use a structure with a banded inverse, which costs no "
    "more than its rows: spatial_power, ar1, antedependence, brownian or one-dimensional exponential, alone. "
    "Or approximate a structure over distances with neighbours=20."
)


def check(model: Model, data: Data, observations: Observations) -> None:
    """Refuse what shows before any fitting. The observations are those of the summary's own design."""
    start = model.covariance.at(model.covariance.parameters.typical)
    if model.residual is not None:
        refuse_unusable_rows(model, data.summary.design, observations)
        if data.summary.design.has_response:
            refuse_constant_visits(model, data)
        found = _spot_check(start.residual, observations.places, observations.order, model.route.operator)
        _refuse_fault(str(model.residual), found, "at its starting values")
    _refuse_faulty_levels(start, observations, "at its starting values")
    refuse_faulty_effects(model.metadata, start, "at its starting values")


# ---- Constant visits -------------------------------------------------------------------------------------------------


def refuse_constant_visits(model: Model, data: Data) -> None:
    """Refuse a model that can give a variance of zero to rows that its fixed terms fit exactly.

    The usual case is a change from baseline, which is zero at baseline, under a variance for each visit. If n rows are
    fitted exactly by columns of rank r, and their variance v goes to zero, the log-likelihood grows as −n log(v) / 2,
    and the restricted one as −(n − r) log(v) / 2. With n > r neither has a maximum. With n = r, as at a visit with one
    row, the fit is exact whatever the response, and the search and the fallback chain treat it as any sparse visit.
    """
    for key in exactly_fitted(data):
        verdicts = data.total(partial(_verdicts, model, key))
        if all(verdicts):
            raise InputError(verdicts[0])


class _SubsetKey(NamedTuple):
    """By which a `_Subset` is known in any partition."""

    cause: str
    term: int | None
    columns: tuple[str, ...]
    levels: tuple[Any, ...]


def exactly_fitted(data: Data) -> list[_SubsetKey]:
    """The keys of the subsets that the fixed terms fit exactly, though they have more rows than X has rank there."""
    has_subsets = next(_subsets(data.summary.design), None) is not None
    if not has_subsets and all(axis.stationary for axis in data.summary.metadata.specification.axis_requests):
        return []
    keys = []
    for key, factor in data.total(_SubsetFits.of).factors.items():
        if factor is None:
            continue
        tolerances = np.append(np.full(len(factor.upper) - 2, ALIASED), EXACT_FIT)  # for X's columns, then for y
        independent, _ = independent_columns(factor.columns, tolerances)
        response_varies = independent[-1]
        if not response_varies and factor.n_rows > independent.sum():
            keys.append(key)
    return [key for key in keys if key.cause != "dispersion" or _has_own_dispersion(key, data)]


def _has_own_dispersion(key: _SubsetKey, data: Data) -> bool:
    """Whether a cell's indicator is a combination of the dispersion's columns on all the rows, and not just on some."""

    def with_indicator(design: Design) -> RFactor:
        assert design.dispersion is not None
        matches = [design.columns[name] == level for name, level in zip(key.columns, key.levels, strict=True)]
        return RFactor.of(design.dispersion, np.all(matches, axis=0).astype(float))

    factor = data.total(with_indicator)
    indicator = len(factor.means) - 1
    return indicator not in factor.varying()


@dataclass(frozen=True)
class _Subset:
    """Rows that may have a variance of their own."""

    rows: Ints
    columns: tuple[str, ...]  # whose values are the same in all of them
    cause: Literal["visit", "stratum", "origin", "dispersion"]
    term: int | None  # the index of the residual term that gives that variance; None for the dispersion
    levels: tuple[Any, ...] = ()  # by which it is known in any partition

    @property
    def key(self) -> _SubsetKey:
        return _SubsetKey(self.cause, self.term, self.columns, self.levels)


@dataclass(frozen=True)
class _SubsetFits:
    """The R factor of [X y] in each subset; None where a few rows already show that y varies about X. They add up."""

    factors: dict[_SubsetKey, RFactor | None]

    @classmethod
    def of(cls, design: Design) -> "_SubsetFits":
        x, y = design.x, design.target
        noise = ROUNDING * max(y.max(), -y.min())  # what a subtraction may have left of a change of zero
        factors: dict[_SubsetKey, RFactor | None] = {}
        for subset in _subsets(design):
            # Whatever fits all the rows exactly fits a few of them too, so a residual among those settles the matter.
            few = subset.rows[: x.shape[1] + _SPARE_ROWS]
            residual = abs(RFactor.of(dense(x[few]), y[few]).upper[-1, -1])
            if residual > _CLEARLY_INEXACT * np.linalg.norm(y[few]) + noise * len(few):
                factors[subset.key] = None
                continue
            response = y[subset.rows]
            if np.ptp(response) <= noise:
                constant = response[0] if abs(response[0]) > noise else 0
                response = np.full_like(response, constant)
            factors[subset.key] = RFactor.of(x[subset.rows], response)
        return cls(factors)

    def __add__(self, other: "_SubsetFits") -> "_SubsetFits":
        factors = self.factors | other.factors
        for key in self.factors.keys() & other.factors.keys():
            ours, theirs = self.factors[key], other.factors[key]
            factors[key] = None if ours is None or theirs is None else ours + theirs
        return _SubsetFits(factors)


def _subsets(design: Design) -> Iterator[_Subset]:
    """The strata, the visits, the rows at a process's origin, and the cells that the dispersion tells apart."""
    for term, (axis, specification) in enumerate(zip(design.axes, design.specification.axes, strict=True)):
        times = tuple(name for variable in specification.coordinates for name in variable.names)
        strata = tuple(name for variable in specification.by for name in variable.names)
        if axis.by:
            for rows, levels in _cells([axis.by]):
                yield _Subset(rows, strata, "stratum", term, levels)
        if axis.visits and specification.request.needs_levels:
            for rows, levels in _cells([axis.visits]):
                yield _Subset(rows, times, "visit", term, levels)
            if axis.by:
                for rows, levels in _cells([axis.visits, axis.by]):
                    yield _Subset(rows, times + strata, "visit", term, levels)
        if not specification.request.stationary:
            at_origin = np.flatnonzero(~axis.coordinates.any(axis=1))
            if len(at_origin):
                yield _Subset(at_origin, times, "origin", term)
    yield from _dispersion_subsets(design)


def _cells(factors: Sequence[Factor]) -> list[tuple[Ints, tuple[int, ...]]]:
    """The rows of each combination of levels that occurs, and those levels' codes."""
    codes = reduce(meet, [factor.codes for factor in factors])
    order = np.argsort(codes.astype(np.min_scalar_type(codes.max())), kind="stable")  # narrow codes sort in one pass
    cells = [rows for rows in np.split(order, np.cumsum(np.bincount(codes))) if len(rows)]
    return [(rows, tuple(int(factor.codes[rows[0]]) for factor in factors)) for rows in cells]


def _dispersion_subsets(design: Design) -> Iterator[_Subset]:
    """The cells of each term whose indicator is a combination of the dispersion's columns and a constant."""
    terms, matrix = design.specification.dispersion, design.dispersion
    if terms is None or matrix is None:
        return
    basis = np.linalg.qr(np.column_stack([np.ones(len(matrix)), matrix - matrix.mean(axis=0)])).Q
    names = {one.label: [name for name in one.names if name in design.table] for one in terms.variables}
    read_by_term = [[name for factor in term.factors for name in names.get(factor.expr, ())] for term in terms.formula]
    column_sets = [tuple(dict.fromkeys(read)) for read in read_by_term if read]
    for columns in dict.fromkeys(column_sets):
        codes = reduce(meet, [pd.factorize(design.table[name])[0] for name in columns])
        # An indicator lies in the span if its projection keeps its squared length, which is the cell's size.
        projected = sum(np.bincount(codes, vector) ** 2 for vector in basis.T)
        for code in np.flatnonzero(projected > (1 - ALIASED) * np.bincount(codes)):
            rows = np.flatnonzero(codes == code)
            levels = tuple(design.table[name].iloc[rows[0]] for name in columns)
            yield _Subset(rows, columns, "dispersion", None, levels)


def _verdicts(model: Model, key: _SubsetKey, design: Design) -> list[str | None]:
    """For the subset with this key, if the design has it: the refusal, or None if its variance cannot vanish."""
    assert model.residual is not None
    rows = model.observations(design)
    verdicts = []
    for subset in _subsets(design):
        if subset.key == key:
            vanishes = _can_vanish(subset, design, model.residual, rows, model.covariance)
            verdicts.append(_constant_message(subset, design, model.residual) if vanishes else None)
    return verdicts


def _can_vanish(
    subset: _Subset, design: Design, residual: Residual, rows: Observations, model: CovarianceModel
) -> bool:
    """Whether V can go to zero at the subset, and stay positive definite at the other rows."""
    own, partners = _slots_of(subset, residual, model)
    start = model.parameters.typical
    constrained = start.copy()

    def variances(at: Floats) -> Floats:
        return rows.covariance(model.at(at), subset.rows[:, None]).ravel()

    def total_variance(at: Floats) -> float:
        return np.nan_to_num(variances(at).sum(), nan=np.inf)

    # The random effects and the other terms of a sum must vanish there too, which they can only do at all rows.
    for slot in model.parameters.slots:
        if slot.kind.is_variance and slot.owner not in partners:
            constrained[slot.span] = 0
    if _is_singular_elsewhere(subset, design, rows, model.at(constrained)):
        return False
    if any(slot.kind.held for slot in own):  # the first visit's variance is that of another factor of a product
        own = [slot for slot in model.parameters.slots if slot in own or slot.kind.is_variance]

    # Each parameter in turn stays, or goes to zero or to an end of its range: whichever leaves the least variance.
    for slot in own:
        extremes = (0,) if slot.kind.is_variance else (0, -_FAR, _FAR)
        trials = [constrained]
        for extreme in extremes:
            trial = constrained.copy()
            trial[slot.span] = np.clip(extreme, slot.kind.lower, slot.kind.upper)
            trials.append(trial)
        constrained = min(trials, key=total_variance)
    return bool(np.all(np.abs(variances(constrained)) <= _VANISHED * variances(start)))


def _slots_of(subset: _Subset, residual: Residual, model: CovarianceModel) -> tuple[list[Slot], set[str]]:
    """The estimated parameters that set the subset's own variance, and the owners of all those in its summand of R."""
    if subset.term is None:  # the dispersion multiplies all of R, whose scale must then be free
        return [], set()
    owners = [set(by_stratum.values()) for by_stratum in model.owners]
    centring = model.parameters.centring

    def sets_variance(slot: Slot) -> bool:
        if not slot.kind.size or (centring and slot is centring.coefficients):
            return False
        if subset.cause == "visit":
            return slot.kind.needs_levels
        return subset.cause == "stratum" and slot.kind.is_variance

    own = [slot for slot in model.parameters.slots if slot.owner in owners[subset.term] and sets_variance(slot)]

    terms = list(residual.terms())
    parts = residual.parts if isinstance(residual, Sum) else [residual]
    summands = [list(part.terms()) for part in parts]
    summand = next(summand for summand in summands if terms[subset.term] in summand)
    partners = {owner for term in summand for owner in owners[terms.index(term)]}
    return own, partners


def _is_singular_elsewhere(subset: _Subset, design: Design, rows: Observations, model: CovarianceModel) -> bool:
    """Whether other rows are perfectly correlated, as replicates at one visit are without measurement error."""
    if subset.term is None:
        return False
    axis = design.axes[subset.term]
    group = np.zeros(len(rows), np.intp) if axis.group is None else axis.group.codes
    order = sorted_order([group, *axis.coordinates.T])
    order = order[~np.isin(order, subset.rows)]
    if len(order) < 2:
        return False
    neighbours = np.column_stack([order[:-1], order[1:]])
    return bool(_perfectly_correlated(rows.covariance(model, neighbours)).any())


def _constant_message(subset: _Subset, design: Design, residual: Residual) -> str:
    columns = [name for name in dict.fromkeys(subset.columns) if name in design.table]
    where = ", ".join(f"{name}={show(design.table[name].iloc[subset.rows[0]])}" for name in columns)
    values = design.response[subset.rows]
    if np.ptp(values) == 0:
        fact = f": it has the same value, {values[0]:g}, in all those rows"
    else:
        fact = " about its fixed terms, which fit it exactly there, as when the baseline is a covariate and a response"
    return (
        f"The response {design.response_name!r} does not vary at {where}{fact}. Since "
        f"{_CAUSES[subset.cause].format(residual=residual)}, the likelihood has no maximum. Leave those rows out: "
        "a baseline can be a covariate instead. Or use only covariances under which they share a variance with others."
    )


# ---- Faulty matrices -------------------------------------------------------------------------------------------------


def refuse_unusable_rows(model: Model, design: Design, rows: Observations) -> None:
    """Refuse two rows that R cannot tell apart, and blocks that are too large for the memory."""
    if model.residual is not None and rows.blocks is not None:
        start = model.covariance.at(model.covariance.parameters.typical)
        refuse_duplicate_coordinates(start, rows, model.residual, design.rows.describe)
        form = model.route.operator
        form.require_memory(rows.places, str(model.residual), _SMALLER_BLOCKS)
        if isinstance(form, SeriesForm):
            groupings = [grouping.codes for grouping in rows.groupings_in_u(model.covariance).values()]
            form.require_memory_beside(rows.places, groupings, str(model.residual))


def refuse_duplicate_coordinates(
    model: CovarianceModel, rows: Observations, residual: Residual, describe: Callable[[Ints], str]
) -> None:
    """Refuse two rows at one point of a block, unless R can tell them apart."""
    term_coordinates = rows.coordinate_sets[: len(list(residual.terms()))]
    if rows.blocks is None or not any(coordinates.values.shape[1] for coordinates in term_coordinates):
        return
    keys = [rows.blocks, *sort_keys(term_coordinates)]
    order = rows.order  # in which duplicates are neighbours
    agrees_with_next = np.logical_and.reduce([np.diff(key[order]) == 0 for key in keys])
    duplicates = np.flatnonzero(agrees_with_next)
    if not len(duplicates):
        return
    pairs = np.column_stack([order[duplicates], order[duplicates + 1]])
    matrices = model.residual.covariance(Batch(rows.coordinate_sets, pairs))
    same = _perfectly_correlated(matrices) & (matrices[:, 0, 1] != 0)
    if same.any():
        culprits = np.array(list(dict.fromkeys(pairs[same].ravel().tolist())))
        raise InputError(
            f"{residual} finds two rows at one visit or time in a block, at {describe(culprits)}, and would have to "
            "give them equal errors. Remove the duplicates, or allow them with nugget=True or `+ independent()`."
        )


def _perfectly_correlated(matrices: Floats) -> NDArray[np.bool_]:
    """Which of these covariance matrices, (pairs, 2, 2), are singular."""
    return matrices[:, 0, 1] ** 2 >= (1 - _PERFECT) * matrices[:, 0, 0] * matrices[:, 1, 1]


def refuse_faulty_effects(metadata: DesignMetadata, covariance: CovarianceModel, when: str) -> None:
    """Refuse a G that is not a covariance matrix."""
    for group, effects in zip(metadata.groups, covariance.effects, strict=False):  # a curve's G has no faults
        if effects.constant_derivatives is None:  # nor has a built-in linear one
            _refuse_fault(f"The random effects' structure for {group.name}", fault(effects.matrix[None]), when)


def _refuse_fault(name: str, found: str | None, when: str) -> None:
    """Refuse a structure that does not give a covariance, even where V as a whole would hide it."""
    if found:
        raise InputError(
            f"{name} gives {found} {when}. Mend its formula, or narrow the ranges of its parameters; "
            "sparselmm.check_structure shows where it goes wrong."
        )


def _refuse_faulty_levels(covariance: CovarianceModel, rows: Observations, when: str) -> None:
    """Refuse a K that is not a covariance matrix, or that lacks some of the data's labels."""
    for effects, grouping in zip(covariance.effects, rows.groupings, strict=True):
        if effects.k is not None and grouping.levels is not None:
            places, form = grouping.levels.places, grouping.levels.form
            found = _spot_check(effects.k.kernel, places, places.in_order(np.arange(len(places))), form)
            _refuse_fault(str(effects.k.stated), found, when)


def refuse_faulty_estimates(model: Model, chunks: ChunkedData) -> None:
    """Refuse a Gaussian fit's R or G at the estimates."""
    assert model.residual is not None
    kernel, form = model.covariance.residual, model.route.operator

    def fault_in(chunk: Chunk) -> str | None:
        return _fault_anywhere(kernel, chunk.observations.places, form)

    _refuse_fault_in_any_chunk(model.residual, fault_in, chunks)
    refuse_faulty_effects(model.metadata, model.covariance, "at the estimates")


def refuse_faulty_levels_anywhere(covariance: CovarianceModel, chunks: ChunkedData) -> None:
    """Refuse a fit's K at the estimates."""

    def fault_in(index: int, kernel: Kernel, chunk: Chunk) -> str | None:
        grouping = chunk.observations.groupings[index]
        assert grouping.levels is not None
        places = grouping.levels.places
        return _fault_anywhere(kernel, places.take(places.in_order(np.unique(grouping.codes))), grouping.levels.form)

    for index, effects in enumerate(covariance.effects):
        if effects.k is not None:
            _refuse_fault_in_any_chunk(effects.k.stated, partial(fault_in, index, effects.k.kernel), chunks)


def _refuse_fault_in_any_chunk(stated: Residual, fault_in: Callable[[Chunk], str | None], chunks: ChunkedData) -> None:
    """A user's formula may fail on just a few rows, as a bandwidth does across a gap. So every row is checked."""
    if not all(is_built_in(type(term.structure)) for term in stated.terms()):
        first_fault = next(filter(None, chunks.map(fault_in)), None)
        _refuse_fault(str(stated), first_fault, "at the estimates")


def _spot_check(kernel: Kernel, places: Places, order: Ints, form: OperatorForm) -> str | None:
    """The fault of R or K on the first rows of its largest blocks, which finds most before any time goes into a fit."""
    if isinstance(form, PrecisionForm):
        return _precision_fault(form)
    if isinstance(form, SeriesForm):
        kernel, form = markov_part(kernel), BandedForm(1)
    entries = _SOME_ROWS**2
    if places.blocks is None:
        spaced = order[:: len(order) // entries + 1]
        return fault(kernel.covariance(Batch(places.coordinate_sets, spaced[:, None])))
    edges = run_edges(places.blocks[order])
    starts = edges[:-1]
    sizes = np.diff(edges).clip(max=_SOME_ROWS)
    size = sizes.max()
    chosen = starts[sizes == size][: entries // size**2 + 1]
    blocks = order[chosen[:, None] + np.arange(size)]
    return _fault_of(kernel, Batch(places.coordinate_sets, blocks), form.bandwidth)


def _precision_fault(form: PrecisionForm) -> str | None:
    """Whether it is positive definite shows in its factorisation, which reads only one of its halves."""
    return None if is_built_in(type(form.start)) else precision_fault(form.start.precision())


def _fault_anywhere(kernel: Kernel, places: Places, form: OperatorForm) -> str | None:
    """The fault of R or K on any of these rows, which are in order within their blocks.

    The solvers would not notice it: they read only half of each matrix, and see only V.
    """
    if isinstance(form, SeriesForm):
        kernel, form = markov_part(kernel), BandedForm(1)
    bandwidth = form.bandwidth
    if bandwidth is None and not isinstance(form, DenseForm):  # its blocks are too large, and were never formed
        return _spot_check(kernel, places, np.arange(len(places)), form)
    for blocks in equal_blocks(np.arange(len(places)) if places.blocks is None else places.blocks):
        if bandwidth is not None:
            size = min(bandwidth + _BEYOND_BAND + 1, blocks.shape[1])
            blocks = np.lib.stride_tricks.sliding_window_view(blocks, size, axis=1).reshape(-1, size)
        if found := _fault_of(kernel, Batch(places.coordinate_sets, blocks), bandwidth):
            return found
    return None


def _fault_of(kernel: Kernel, batch: Batch, bandwidth: int | None) -> str | None:
    matrices = kernel.covariance(batch)
    # A user's matrix has been checked as a whole, with room for the rounding of its entries.
    has_labels = any(coordinates.labels is not None for coordinates in batch.coordinate_sets)
    found = fault(matrices + _ROUNDED_ENTRIES * matrices * np.eye(matrices.shape[1]) if has_labels else matrices)
    if found or bandwidth is None:
        return found
    return band_fault(matrices, bandwidth)
