"""The maximum for a generalised family, whose random effects are integrated out numerically."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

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
from sparselmm.engine.integrals.rules import MOST_DIMENSIONS
from sparselmm.engine.observations import Basis, Observations
from sparselmm.errors import IdentifiabilityError, InputError
from sparselmm.families.family import ResponseSummary
from sparselmm.families.ordinal import Ordinal
from sparselmm.families.response import GeneralisedFamily
from sparselmm.model.binding import Model, Starts, bind_covariance, with_family
from sparselmm.model.checks import identified_parameters, refuse_faulty_effects
from sparselmm.model.fitted import Data, FittedRows, Found, QuadratureError, Settings
from sparselmm.model.glm import fit_glm
from sparselmm.model.integral import (
    FIRST_NODES,
    GOOD_LAPLACE,
    add_nodes,
    allows_quadrature,
    first_nodes,
    laplace_error,
    refuse_bad_integral,
)
from sparselmm.model.parts import notes_on_parts, refuse_separation_in_parts, refuse_vanishing_dispersion
from sparselmm.model.separation import (
    has_latent_error,
    ordered_share,
    refuse_constant_levels,
    refuse_crossed_separation,
    refuse_fixed_separation,
    refuse_runaway_separation,
    refuse_unsettled_separation,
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
    """The maximum with `nodes` quadrature nodes for each effect; by default, with an integral found to be accurate."""
    layout, maximum, identified = _first_maximum(model, data, nodes, settings)
    quadrature_error = None
    if nodes is not None or len(model.metadata.groups) > 1 or not allows_quadrature(model):
        _refuse_separation_within(maximum.point, layout.model, data, settings)
    if nodes is None and model.metadata.groups:
        maximum, quadrature_error = _with_accurate_integral(layout.model, maximum, settings)
    point = maximum.point
    refuse_faulty_effects(model.metadata, point.model, "at the estimates")
    refuse_vanishing_dispersion(maximum, model.metadata)
    model = replace(layout.model, covariance=point.model, family=point.family)
    notes = notes_on_parts(point)
    return Found(model, layout.rows, maximum, identified, point.likelihood.nodes, quadrature_error, notes)


def _first_maximum(
    model: Model, data: Data, nodes: int | None, settings: Settings
) -> tuple[_Layout, Maximum[GeneralisedPoint], NDArray[np.bool_]]:
    """The rows laid out, the maximum under the first rule, and which parameters are identified."""
    family, metadata = model.family, model.metadata
    assert isinstance(family, GeneralisedFamily)
    if family.size and metadata.n_obs == len(metadata.columns):
        raise InputError(f"A {family.name} fit needs more rows than columns. Drop terms, or use family='poisson'.")
    first = first_nodes(nodes, model)
    layout = _Layout.of(replace(model, covariance=_of_g_alone(model.covariance, family)), data)
    family = with_response(family, layout.rows.chunks)
    identified = np.r_[_identified_in_g(layout, family), np.ones(family.size, bool)]
    refuse_separation_in_parts(layout.rows.chunks, family, layout.model)
    layout, beta = _start(layout, family, data)
    refuse_constant_levels(layout.rows.chunks, layout.model.covariance, family, metadata)

    maximum = _highest(layout, family, beta, first, settings)
    if maximum is None:
        raise InputError(
            "The likelihood is not finite at the starting values. Check that any offset is a logarithm, and a family "
            "of your own with sparselmm.check_family."
        )
    return layout, maximum, identified


def _with_accurate_integral(
    model: Model, maximum: Maximum[GeneralisedPoint], settings: Settings
) -> tuple[Maximum[GeneralisedPoint], QuadratureError | None]:
    """The maximum under a rule that is large enough, with its measured error. A bad one is refused."""
    metadata = model.metadata
    likelihood = maximum.point.likelihood
    if likelihood.nodes == 1 and maximum.converged:
        error = laplace_error(model, maximum, QuadratureError())
        if not allows_quadrature(model) or (error.laplace_estimates or 0) < GOOD_LAPLACE:
            refuse_bad_integral(model, maximum, error)
            return maximum, error
    if not allows_quadrature(model):
        return maximum, None
    if likelihood.nodes == 1:
        maximum = (
            search(likelihood.with_nodes(FIRST_NODES), None, maximum.point.unconstrained, settings.tick) or maximum
        )
    maximum, of_rule = add_nodes(model, maximum, settings.tick)
    if len(metadata.groups) == 1:
        refuse_unsettled_separation(maximum.point, of_rule, metadata)
    if of_rule is None:
        return maximum, None
    error = laplace_error(model, maximum, of_rule) if len(metadata.groups) > 1 else of_rule
    refuse_bad_integral(model, maximum, error)
    return maximum, error


def with_response(family: GeneralisedFamily, chunks: ChunkedData) -> GeneralisedFamily:
    """The family with starts that suit the response."""
    categories = family.stated.categories if isinstance(family.stated, Ordinal) else ()

    def sums(chunk: Chunk) -> tuple[float, float, Floats]:
        y, trials = chunk.observations.y, chunk.observations.trials
        frequencies = np.bincount(y.astype(np.intp) - 1, minlength=len(categories)) if categories else np.zeros(0)
        return (y if trials is None else y / trials).sum(), float(y @ y), frequencies.astype(float)

    total, squares, frequencies = chunks.sum(sums)
    if not frequencies.all():  # as in a bootstrap's draw
        raise InputError(f"No row has the category {categories[frequencies.argmin()]}, so it has no thresholds.")
    summary = ResponseSummary(family.response.unit, total / chunks.rows, squares / chunks.rows, frequencies)
    return replace(family, response=summary, constrained=None)


def _of_g_alone(covariance: CovarianceModel, family: GeneralisedFamily) -> CovarianceModel:
    """The covariance model without the family's parameters, which each family that is tried adds for itself."""
    slots = covariance.parameters.slots
    slots = slots[: len(slots) - len(family.kinds)]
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
            variance = point.family.response.unit**2
            covariance, _ = bind_covariance(one_group, model.family, None, Starts([variance], 1.0, variance))
            smaller = replace(model, metadata=one_group, covariance=covariance)
            with suppress(IdentifiabilityError):  # then those effects alone show nothing
                _, maximum, _ = _first_maximum(smaller, data, None, replace(settings, start=None))
                maximum, error = add_nodes(smaller, maximum, settings.tick)
                refuse_unsettled_separation(maximum.point, error, one_group)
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
    whole = _likelihood(layout.rows.chunks, layout.model.covariance, family, beta, nodes)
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
    start = np.insert(simpler_maximum.point.unconstrained, after_g, np.zeros(family.size - simpler.size))
    return search(whole, None, start, settings.tick)


def generalised_likelihood(model: Model, chunks: ChunkedData, beta: Floats, nodes: int) -> GeneralisedLikelihood:
    """A bound model's likelihood on these rows."""
    family = model.family
    assert isinstance(family, GeneralisedFamily)
    return _likelihood(chunks, _of_g_alone(model.covariance, family), with_response(family, chunks), beta, nodes)


def _likelihood(
    chunks: ChunkedData, of_g: CovarianceModel, family: GeneralisedFamily, beta: Floats, nodes: int
) -> GeneralisedLikelihood:
    """The likelihood whose parameters are G's, then the family's, then β, which starts at `beta`."""

    def size(chunk: Chunk) -> tuple[float]:
        y, trials = chunk.observations.y, chunk.observations.trials
        counts = len(y) if trials is None else trials.sum()
        return (counts + (0 if family.outcome == "positive" else np.abs(y).sum() / family.response.unit),)

    (counts,) = chunks.sum(size)
    model = with_family(of_g.parameters.slots, of_g.effects, family)
    rounding = _ROUNDING_FLOOR + _ROUNDING_PER_ROW * chunks.rows + _ROUNDING_PER_COUNT * counts
    return GeneralisedLikelihood(chunks, model, family, _with_coefficients(model.parameters, beta), nodes, rounding)


def _with_coefficients(parameters: Parameters, start: Floats) -> Parameters:
    context = Context(levels=tuple(map(str, range(len(start)))))
    kind = Real(start, per="level").adapted(context, None, 1.0)
    span = slice(parameters.size, parameters.size + kind.size)
    return Parameters((*parameters.slots, Slot("fixed", "coefficients", kind, span)))


def _identified_in_g(layout: _Layout, family: GeneralisedFamily) -> NDArray[np.bool_]:
    """Which of G's parameters are identified, which they are where ZGZᵀ is.

    Where a row is η plus a latent error, ZGZᵀ is tested beside an unknown σ²I.
    """
    covariance, chunks = layout.model.covariance, layout.rows.chunks
    size = covariance.parameters.size
    if has_latent_error(chunks, family):
        binder = Binder()
        binder.slots.extend(covariance.parameters.slots)
        noise = binder.leaf(
            Independent(), 0, Context(), f"the {family.name} response's own", Scale(family.response.unit**2)
        )
        covariance = replace(covariance, parameters=Parameters(tuple(binder.slots)), residual=noise)
    return identified_parameters(chunks, covariance, restricted=False)[:size]


def _start(layout: _Layout, family: GeneralisedFamily, data: Data) -> tuple[_Layout, Floats]:
    """The layout in which to search, and β from the model without its random effects. It refuses separation."""
    model, chunks = layout.model, layout.rows.chunks
    size = len(model.metadata.columns)
    if family.outcome == "categories":  # with the thresholds held, the fit below would miss some separation
        refuse_fixed_separation(chunks, family, model.basis.r_factor[:-1, :-1], model.metadata)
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
    refuse_fixed_separation(chunks, family, r_factor[:-1, :-1], model.metadata)

    # Outlying rows that are fitted perfectly have set X's scale. It should be that of the rows that inform β.
    axes, std_errors, _ = np.linalg.svd(found.covariance_root)
    rescaling = np.linalg.qr((axes / np.maximum(std_errors, 1)).T).R
    r_factor[:-1] = rescaling @ r_factor[:-1]
    return _Layout.of(replace(model, basis=Basis(r_factor)), data), rescaling @ found.beta
