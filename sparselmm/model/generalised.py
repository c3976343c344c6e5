"""The maximum for a binary or counted response, whose random effects are integrated out numerically."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats
from sparselmm.covariance.binding import Binder, Scale
from sparselmm.covariance.kinds import Real
from sparselmm.covariance.model import CovarianceModel
from sparselmm.covariance.parameters import Parameters, Slot
from sparselmm.covariance.points import Context
from sparselmm.covariance.structures.basic import Independent
from sparselmm.design.rank import r_factor_of
from sparselmm.design.summary import GroupMetadata
from sparselmm.design.terms import RandomTerm
from sparselmm.engine.chunks import Chunk, ChunkedData
from sparselmm.engine.generalised import GeneralisedLikelihood, GeneralisedPoint
from sparselmm.engine.laplace import outcomes
from sparselmm.engine.observations import Basis, Observations
from sparselmm.engine.quadrature import MOST_DIMENSIONS, MOST_NODES
from sparselmm.errors import IdentifiabilityError, InputError
from sparselmm.families.family import GeneralisedFamily
from sparselmm.model.binding import Model, Starts, bind_covariance, with_family
from sparselmm.model.checks import identified_parameters, refuse_faulty_effects
from sparselmm.model.fitted import Data, FittedRows, Found, Settings
from sparselmm.model.glm import fit_glm
from sparselmm.model.nodes import FIRST_NODES, add_nodes
from sparselmm.model.separation import (
    is_binary,
    ordered_share,
    refuse_constant_levels,
    refuse_crossed_separation,
    refuse_runaway_separation,
    refuse_separation,
    refuse_unsettled_separation,
    separating_columns,
)
from sparselmm.optimise.newton import Maximum
from sparselmm.optimise.search import search

_NEARLY_ALL = 0.95  # of the levels; an approximate fit may miss the order of a few close rows
_HIGHER = 1e-6  # by which a simpler family's maximum must lead, to be climbed from

# The log-likelihood's rounding error: a floor, and what each row and each unit of a count or of its trials adds.
_ROUNDING_FLOOR = 1e-11
_ROUNDING_PER_ROW = 1e-13
_ROUNDING_PER_COUNT = 2e-15


@dataclass(frozen=True)
class _Layout:
    """A model with its rows."""

    model: Model
    rows: FittedRows
    observations: Observations  # those that are in memory
    sample: ChunkedData | None = None  # on which to search first

    @classmethod
    def of(cls, model: Model, data: Data) -> "_Layout":
        observations = model.observations(data.summary.design)
        return cls(model, data.rows(model, observations), observations)


def maximise_generalised(model: Model, data: Data, nodes: int | None, settings: Settings) -> Found:
    """The maximum with `nodes` quadrature nodes for each effect; by default, enough that more change nothing."""
    family, metadata = model.family, model.metadata
    assert isinstance(family, GeneralisedFamily)
    if family.parameters and metadata.n_obs == len(metadata.columns):
        raise InputError(f"A {family.name} fit needs more rows than columns. Drop terms, or use family='poisson'.")
    first_nodes = _first_nodes(nodes, [len(group.columns) for group in metadata.groups])
    layout = _Layout.of(replace(model, covariance=_of_g_alone(model.covariance)), data)
    identified = np.r_[_identified_in_g(layout, family), np.ones(len(family.parameters), bool)]
    layout, beta = _start(layout, family, data)
    refuse_constant_levels(layout.rows.chunks, layout.model.covariance, family, metadata)

    maximum = _highest(layout, family, beta, first_nodes, settings)
    if maximum is None:
        raise InputError("The likelihood overflows at the starting values. Check that any offset is a logarithm.")
    quadrature_error = None
    if nodes is None and first_nodes > 1:
        maximum, quadrature_error = add_nodes(maximum, settings.tick)
        refuse_unsettled_separation(maximum.point, quadrature_error, metadata)
    else:
        _refuse_separation_within(maximum.point, layout.model, data, settings)
    point = maximum.point
    refuse_faulty_effects(metadata, point.model, "at the estimates")
    model = replace(layout.model, covariance=point.model, family=point.family)
    return Found(model, layout.rows, maximum, identified, point.likelihood.nodes, quadrature_error)


def _of_g_alone(covariance: CovarianceModel) -> CovarianceModel:
    """The covariance model without the family's parameters, which each family that is tried adds for itself."""
    size = covariance.effects[-1].span.stop if covariance.effects else 0
    slots = tuple(slot for slot in covariance.parameters.slots if slot.span.stop <= size)
    return replace(covariance, parameters=Parameters(slots))


def _refuse_separation_within(point: GeneralisedPoint, model: Model, data: Data, settings: Settings) -> None:
    """Under separation any fixed rule has a false maximum, Laplace's too. Only adding nodes shows that it is false.

    So where the fit all but orders the responses within a grouping's levels, that grouping is fitted alone.
    """
    metadata = model.metadata
    for index, group in enumerate(metadata.groups):
        if ordered_share(point, index) < _NEARLY_ALL:
            continue
        if len(group.columns) > MOST_DIMENSIONS:
            refuse_runaway_separation(point, group.name, metadata)
        for alone in _within_reach_of_quadrature(group):
            one_group = replace(metadata, groups=(alone,))
            covariance, _ = bind_covariance(
                one_group, model.family, None, Starts(groups=[1.0], residual=1.0, total=1.0)
            )
            smaller = replace(model, metadata=one_group, covariance=covariance)
            with suppress(IdentifiabilityError):  # then those effects alone show nothing
                maximise_generalised(smaller, data, None, replace(settings, start=None))
    refuse_crossed_separation(point, data.summary.design)


def _within_reach_of_quadrature(group: GroupMetadata) -> Iterator[GroupMetadata]:
    """The grouping itself; or if it has too many effects, the first (usually the intercept), alone and in each pair."""
    if len(group.columns) <= MOST_DIMENSIONS:
        yield group
        return
    pairs = [[0, other] for other in range(1, len(group.columns))]
    for some in [[0], *pairs]:
        columns = tuple(group.columns[index] for index in some)
        term = RandomTerm("unstructured", "", columns, np.arange(len(some)))
        r_factor = r_factor_of(group.r_factor[:, some])
        yield GroupMetadata(group.name, (term,), r_factor)


def _highest(
    layout: _Layout, family: GeneralisedFamily, beta: Floats, nodes: int, settings: Settings
) -> Maximum[GeneralisedPoint] | None:
    """The highest maximum found under one rule; None if the likelihood overflows at every start."""
    whole = generalised_likelihood(layout.rows.chunks, layout.model.covariance, family, beta, nodes)
    sample = None if layout.sample is None else replace(whole, chunks=layout.sample)
    found = search(whole, sample, settings.given(whole.parameters), settings.tick)
    simpler = family.simpler()
    if found is None or simpler is None:
        return found
    # A family's own dispersion competes with the random effects, so there may be a higher maximum without it.
    simpler_maximum = _highest(layout, simpler, beta, nodes, settings)
    if simpler_maximum is None or simpler_maximum.point.value < found.point.value + _HIGHER:
        return found
    after_g = layout.model.covariance.parameters.size
    start = np.insert(simpler_maximum.point.unconstrained, after_g, np.zeros(len(family.parameters)))
    return search(whole, None, start, settings.tick)


def generalised_likelihood(
    chunks: ChunkedData, covariance: CovarianceModel, family: GeneralisedFamily, beta: Floats, nodes: int
) -> GeneralisedLikelihood:
    """The likelihood whose parameters are G's, then the family's, then β, which starts at `beta`."""

    def sums(chunk: Chunk) -> tuple[float, float]:
        y, trials = outcomes(chunk)
        return float(y @ y), y.sum() + trials.sum()

    squares, counts = chunks.sum(sums)
    slots = _of_g_alone(covariance).parameters.slots
    model = with_family(slots, covariance.effects, family, squares / chunks.rows)
    rounding = _ROUNDING_FLOOR + _ROUNDING_PER_ROW * chunks.rows + _ROUNDING_PER_COUNT * counts
    return GeneralisedLikelihood(chunks, model, family, _with_coefficients(model.parameters, beta), nodes, rounding)


def _with_coefficients(parameters: Parameters, start: Floats) -> Parameters:
    context = Context(levels=tuple(map(str, range(len(start)))))
    kind = Real(start, per="level").adapted(context, None, 1.0)
    span = slice(parameters.size, parameters.size + kind.size)
    return Parameters((*parameters.slots, Slot("fixed", "coefficients", kind, span)))


def _first_nodes(nodes: Any, widths: list[int]) -> int:
    """The nodes for each effect in the first rule, where 1 is Laplace. `widths` counts each grouping's effects."""
    possible = len(widths) == 1 and widths[0] <= MOST_DIMENSIONS
    if nodes is None:
        return FIRST_NODES if possible else 1
    if not widths:
        raise InputError("nodes does not apply: with no random term there is no integral. Leave it out.")
    most = MOST_NODES[widths[0] - 1] if possible else 1
    if not isinstance(nodes, Integral) or isinstance(nodes, bool) or not 1 <= int(nodes) <= most:
        if possible:
            raise InputError(f"nodes must be a whole number from 1 to {most} for this model, not {nodes!r}.")
        raise InputError(
            f"Quadrature needs one grouping factor with at most {MOST_DIMENSIONS} effects for each level, so "
            f"nodes={nodes!r} does not apply. Leave it out, for the Laplace approximation."
        )
    return int(nodes)


def _identified_in_g(layout: _Layout, family: GeneralisedFamily) -> NDArray[np.bool_]:
    """Which of G's parameters are identified, which they are where ZGZᵀ is.

    A row with two outcomes shows nothing of its own variance, so there ZGZᵀ is tested beside an unknown σ²I.
    """
    covariance, chunks = layout.model.covariance, layout.rows.chunks
    size = covariance.parameters.size
    if is_binary(chunks, family):
        binder = Binder()
        binder.slots.extend(covariance.parameters.slots)
        noise = binder.leaf(Independent(), 0, Context(), "the binary response's own", Scale(1.0))
        covariance = replace(covariance, parameters=Parameters(tuple(binder.slots)), residual=noise)
    return identified_parameters(chunks, covariance, restricted=False)[:size]


def _start(layout: _Layout, family: GeneralisedFamily, data: Data) -> tuple[_Layout, Floats]:
    """The layout in which to search, and β from the model without its random effects. It refuses separation."""
    model, chunks = layout.model, layout.rows.chunks
    size = len(model.metadata.columns)
    parameters = _with_coefficients(model.covariance.parameters, np.zeros(size))
    some = layout.observations.sample(parameters, chunks.rows)
    if some is not None:
        sample = model.chunks(some)
        found = fit_glm(sample, family, size)
        if found.well_determined:  # more rows cannot bring separation to those that pin β down
            return replace(layout, sample=sample), found.beta

    found = fit_glm(chunks, family, size)
    if found.well_determined:
        return layout, found.beta
    r_factor = model.basis.r_factor.copy()
    if columns := separating_columns(chunks, family, r_factor[:-1, :-1]):
        refuse_separation(model.metadata, columns)

    # Outlying rows that are fitted perfectly have set X's scale. It should be that of the rows that inform β.
    axes, std_errors, _ = np.linalg.svd(found.covariance_root)
    rescaling = np.linalg.qr((axes / np.maximum(std_errors, 1)).T).R
    r_factor[:-1] = rescaling @ r_factor[:-1]
    return _Layout.of(replace(model, basis=Basis(r_factor)), data), rescaling @ found.beta
