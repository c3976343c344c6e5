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
from sparselmm.families.response import GeneralisedFamily
from sparselmm.model.binding import Model, Starts, bind_covariance, with_family
from sparselmm.model.censoring import censoring_notes
from sparselmm.model.checks import refuse_faulty_effects
from sparselmm.model.fitted import Data, FittedRows, Found, Settings
from sparselmm.model.glm import fit_glm
from sparselmm.model.identifiability import identified_parameters
from sparselmm.model.integral import (
    accurate_maximum,
    first_nodes,
    found_or_refused,
    settled_maximum,
)
from sparselmm.model.parts import (
    notes_on_parts,
    refuse_separation_in_parts,
    refuse_vanishing_counts,
    refuse_vanishing_dispersion,
)
from sparselmm.model.separation import (
    has_latent_error,
    ordered_share,
    refuse_constant_levels,
    refuse_crossed_separation,
    refuse_fixed_separation,
    refuse_runaway_separation,
    refuse_separation_by_curves,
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
    first = first_nodes(nodes, model)
    problem = _Problem.of(model, data, settings)
    model, metadata = problem.layout.model, model.metadata
    notes = censoring_notes(problem.layout.rows.chunks, metadata)
    quadrature_error = None
    if nodes is None and metadata.groups:
        maximum, quadrature_error = accurate_maximum(model, problem, first)
    else:
        maximum = found_or_refused(problem.highest(first))
        problem.refuse_separation(maximum.point)
    point = maximum.point
    refuse_faulty_effects(metadata, point.model, "at the estimates")
    refuse_vanishing_dispersion(maximum, metadata)
    refuse_vanishing_counts(point, metadata)
    return Found(
        replace(model, covariance=point.model, family=point.family),
        problem.layout.rows,
        maximum,
        problem.identified,
        point.likelihood.nodes,
        quadrature_error,
        point.likelihood.both_levels,
        notes + notes_on_parts(point),
    )


@dataclass(frozen=True)
class _Problem:
    """A model that has passed its checks, ready to be maximised under any rule."""

    layout: _Layout
    family: GeneralisedFamily  # with starts that suit the response
    beta: Floats  # at which to start
    identified: NDArray[np.bool_]
    data: Data
    settings: Settings

    @classmethod
    def of(cls, model: Model, data: Data, settings: Settings) -> "_Problem":
        family, metadata = model.family, model.metadata
        assert isinstance(family, GeneralisedFamily)
        if family.size and metadata.n_obs == len(metadata.columns):
            raise InputError(f"A {family.name} fit needs more rows than columns. Drop terms, or use family='poisson'.")
        layout = _Layout.of(replace(model, covariance=_of_g_alone(model.covariance, family)), data)
        family = _with_starts(family, layout.rows.chunks)
        if (
            family.outcome == "successes"
            and (family.dispersion_parameter or family.zeros)
            and has_latent_error(layout.rows.chunks, family)
        ):
            raise InputError(
                "Every row is a single trial, which says nothing of overdispersion or of extra zeros. "
                "Use family='binomial' without them."
            )
        identified = np.r_[_identified_in_g(layout, family), np.ones(family.size, bool)]
        refuse_separation_in_parts(layout.rows.chunks, family, layout.model)
        layout, beta = _start(layout, family, data)
        refuse_constant_levels(layout.rows.chunks, layout.model.covariance, family, metadata)
        return cls(layout, family, beta, identified, data, settings)

    @property
    def chunks(self) -> ChunkedData:
        return self.layout.rows.chunks

    def tick(self) -> None:
        self.settings.tick()

    def highest(self, nodes: int, both_levels: bool = False) -> Maximum[GeneralisedPoint] | None:
        """The highest maximum found under one rule; None if the likelihood has no value at any start."""
        of_g, sample = self.layout.model.covariance, self.layout.sample
        whole = replace(_likelihood(self.chunks, of_g, self.family, self.beta, nodes), both_levels=both_levels)
        on_sample = None if sample is None else replace(whole, chunks=sample)
        found = search(whole, on_sample, self.settings.given(whole.parameters), self.tick)
        simpler = self.family.simpler()
        if found is None or simpler is None:
            return found
        # A family's own dispersion competes with the random effects, so there may be a higher maximum without it.
        without = replace(self, family=simpler).highest(nodes, both_levels)
        if without is None or without.point.value < found.point.value + _HIGHER:
            return found
        start = np.insert(without.point.unconstrained, of_g.parameters.size, np.zeros(self.family.size - simpler.size))
        from_simpler = search(whole, None, start, self.tick)
        return from_simpler if from_simpler and from_simpler.point.value > found.point.value else found

    def refuse_separation(self, point: GeneralisedPoint) -> None:
        """Under separation any fixed rule has a false maximum, Laplace's too. Only adding nodes shows that it is false.

        So where the fit all but orders the responses within a grouping's levels, that grouping is fitted alone.
        """
        model, variance = self.layout.model, self.family.response.unit**2
        refuse_separation_by_curves(point, model.metadata)
        for index, group in enumerate(model.metadata.groups):
            if group.stated_k is not None or ordered_share(point, index) < _NEARLY_ALL:
                continue
            if group.dimensions > MOST_DIMENSIONS:
                refuse_runaway_separation(point, group.name, model.metadata)
            for alone in _within_reach_of_quadrature(group):
                metadata = replace(model.metadata, groups=(alone,))
                covariance, _ = bind_covariance(metadata, model.family, None, Starts([variance], 1.0, variance))
                smaller = replace(model, metadata=metadata, covariance=covariance)
                with suppress(IdentifiabilityError):  # then those effects alone show nothing
                    problem = _Problem.of(smaller, self.data, replace(self.settings, start=None))
                    settled_maximum(smaller, problem)
        refuse_crossed_separation(point, self.data.summary.design)


def _with_starts(family: GeneralisedFamily, chunks: ChunkedData) -> GeneralisedFamily:
    """The family with starts that suit the response."""
    categories = family.categories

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


def _within_reach_of_quadrature(group: GroupMetadata) -> Iterator[GroupMetadata]:
    """The grouping itself; or if it has too many effects, the first (usually the intercept), alone and in each pair."""
    if group.dimensions <= MOST_DIMENSIONS:
        yield group
        return
    pairs = [[0, other] for other in range(1, len(group.columns))]
    for some in [[0], *pairs]:
        columns = tuple(group.columns[index] for index in some)
        term = RandomTerm("unstructured", "", columns, np.arange(len(some)))
        r_factor = r_factor_of(group.r_factor[:, some])
        yield GroupMetadata(group.name, (term,), r_factor)


def generalised_likelihood(model: Model, chunks: ChunkedData, beta: Floats, nodes: int) -> GeneralisedLikelihood:
    """A bound model's likelihood on these rows."""
    family = model.family
    assert isinstance(family, GeneralisedFamily)
    return _likelihood(chunks, _of_g_alone(model.covariance, family), _with_starts(family, chunks), beta, nodes)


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
    return identified_parameters(chunks, covariance, restricted=False, stated=layout.model)[:size]


def _start(layout: _Layout, family: GeneralisedFamily, data: Data) -> tuple[_Layout, Floats]:
    """The layout in which to search, and β from the model without its random effects. It refuses separation."""
    model, chunks = layout.model, layout.rows.chunks
    size = len(model.metadata.columns)
    if family.categories:  # with the thresholds held, the fit below would miss some separation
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
