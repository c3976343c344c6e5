"""A model of a binary or counted response: its design becomes the engine's arrays, and those a solution."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats
from sparselmm.covariance import Independent, Real
from sparselmm.covariance.binding import Binder, Scale
from sparselmm.covariance.context import Context
from sparselmm.covariance.model import CovarianceModel
from sparselmm.covariance.parameters import Parameters, Slot
from sparselmm.covariance.points import Site
from sparselmm.design import Design, RandomTerm
from sparselmm.design.model.groups import Group, groups_of
from sparselmm.errors import IdentifiabilityError, InputError
from sparselmm.estimation.generalised_model import generalised_model
from sparselmm.estimation.groups import bind_groups, refuse_faulty_effects
from sparselmm.estimation.refusals import (
    refuse_constant_levels,
    refuse_crossed_separation,
    refuse_runaway_separation,
    refuse_separation,
    refuse_unsettled_separation,
)
from sparselmm.estimation.settings import Settings
from sparselmm.inference.basis import Basis
from sparselmm.inference.solutions.generalised import GeneralisedSolution
from sparselmm.likelihood.generalised.families import FAMILIES, Family
from sparselmm.likelihood.generalised.mode import outcomes
from sparselmm.likelihood.generalised.nodes import FIRST_NODES, add_nodes
from sparselmm.likelihood.generalised.objective import GeneralisedLikelihood, GeneralisedPoint
from sparselmm.likelihood.generalised.plain import plain_fit
from sparselmm.likelihood.generalised.quadrature import MOST_DIMENSIONS, MOST_NODES
from sparselmm.likelihood.generalised.separation import is_binary, ordered_share, separating_columns
from sparselmm.likelihood.identifiability import informed_parameters
from sparselmm.likelihood.maximise import Maximum
from sparselmm.likelihood.observations import Observations
from sparselmm.likelihood.part import Part, Source
from sparselmm.likelihood.search import search
from sparselmm.wording import require_choice

_NEARLY_ALL = 0.95  # of the levels; an approximate fit may miss the order of a few close rows


def choose_family(name: Any, link: Any) -> Family | None:
    """None for the Gaussian."""
    require_choice("family", name, ("gaussian", *FAMILIES))
    links = {"identity": None} if name == "gaussian" else {one.name: one for one in FAMILIES[name].links}
    if link is not None:
        require_choice(f"With family={name!r}, link", link, links)
    chosen = links[link or next(iter(links))]
    return None if chosen is None else FAMILIES[name](chosen)


def solve_generalised(design: Design, family: Family, nodes: int | None, settings: Settings) -> GeneralisedSolution:
    if family.parameters and len(design.response) == len(design.fixed.columns):
        raise InputError(f"A {family.name} fit needs more rows than columns. Drop terms, or use family='poisson'.")
    first_nodes = _first_nodes(nodes, [len(group.columns) for group in groups_of(design.random)])
    layout = _lay_out(design, settings)
    informed = np.r_[_informed(layout, family), np.ones(len(family.parameters), bool)]
    layout, beta = _start(layout, family, design, settings)
    refuse_constant_levels(layout.source, layout.model, family, design)
    maximum, stillness = _highest(layout, family, beta, first_nodes, settings), None
    if maximum is None:
        raise InputError("The likelihood overflows at the starting values. Check that any offset is a logarithm.")
    if nodes is None and first_nodes > 1:
        maximum, stillness = add_nodes(maximum, settings.tick)
        refuse_unsettled_separation(maximum.point, stillness, design)
    else:
        _refuse_separation_within(maximum.point, design, settings)
    refuse_faulty_effects(design, maximum.point.model, "at the estimates")
    return GeneralisedSolution(maximum, layout.rows, layout.basis, informed, stillness)


def _refuse_separation_within(point: GeneralisedPoint, design: Design, settings: Settings) -> None:
    """Under separation any fixed rule has a false maximum, Laplace's too. Only adding nodes shows that it is false.

    So where the fit all but orders the responses within a grouping's levels, that grouping is fitted alone.
    """
    family, alone = point.likelihood.family, Settings(settings.solver, None, settings.tick)
    for index, group in enumerate(groups_of(design.random)):
        if ordered_share(point, index) < _NEARLY_ALL:
            continue
        if len(group.columns) > MOST_DIMENSIONS:
            refuse_runaway_separation(point, group.factor.name, design)
        for terms in _within_reach_of_quadrature(group):
            with suppress(IdentifiabilityError):  # then those effects alone show nothing
                solve_generalised(replace(design, random=terms), family, None, alone)
    refuse_crossed_separation(point, design)


def _within_reach_of_quadrature(group: Group) -> Iterator[tuple[RandomTerm, ...]]:
    """All of a grouping's effects. Of too many: the first, usually the intercept, alone and beside each other one."""
    if len(group.columns) <= MOST_DIMENSIONS:
        yield group.terms
        return
    for some in [[0], *([0, other] for other in range(1, len(group.columns)))]:
        columns = tuple(group.columns[index] for index in some)
        yield (RandomTerm(group.factor, columns, group.z[:, some], "unstructured", "", np.arange(len(some))),)


@dataclass(frozen=True)
class _Layout:
    """The rows and G as the engine sees them."""

    rows: Observations
    basis: Basis
    model: CovarianceModel
    source: Source
    sample: Source | None = None  # on which to search first


def _lay_out(design: Design, settings: Settings) -> _Layout:
    groups, binder, count = groups_of(design.random), Binder(), len(design.response)
    # On the scale of the link, a variance or a coefficient of a column with unit mean square is of order one.
    effects, groupings = bind_groups(binder, groups, [1 / len(groups) for _ in groups], 1.0)
    basis = Basis(design.fixed.triangle / np.sqrt(count))
    site, trials = Site(np.empty((count, 0))), np.ones(count) if design.trials is None else design.trials
    rows = Observations(
        design.fixed.matrix, design.response, basis.transform, groupings, (site,), None, design.offset, trials
    )
    model = generalised_model(binder.slots, effects, family=None)
    refuse_faulty_effects(design, model.at(model.parameters.typical), "at its start")
    return _Layout(rows, basis, model, settings.source(rows, model, settings.solver))


def _highest(
    layout: _Layout, family: Family, beta: Floats, nodes: int, settings: Settings
) -> Maximum[GeneralisedPoint] | None:
    whole, sample = _likelihoods(layout, family, beta, nodes)
    found = search(whole, sample, settings.given(whole.parameters), settings.tick)
    if found is None or (simpler := family.simpler()) is None:
        return found
    # A family's own dispersion competes with the random effects, so there may be a higher maximum without it.
    rival = _highest(layout, simpler, beta, nodes, settings)
    if rival is None or rival.point.value < found.point.value + 1e-6:
        return found
    start = np.insert(rival.point.free, layout.model.parameters.size, np.zeros(len(family.parameters)))
    return search(whole, None, start, settings.tick)


def _likelihoods(
    layout: _Layout, family: Family, beta: Floats, nodes: int
) -> tuple[GeneralisedLikelihood, GeneralisedLikelihood | None]:
    """Of all the rows, and of their sample. Their parameters are G's, then the family's, then β."""

    def sums(part: Part) -> tuple[float, float]:
        y, trials = outcomes(part)
        return float(y @ y), y.sum() + trials.sum()

    source = layout.source
    squares, counts = source.sum(sums)
    model = generalised_model(layout.model.parameters.slots, layout.model.effects, family, squares / source.rows)
    rounding = 1e-11 + 1e-13 * source.rows + 2e-15 * counts
    whole = GeneralisedLikelihood(source, model, family, _with_coefficients(model.parameters, beta), nodes, rounding)
    return whole, None if layout.sample is None else replace(whole, source=layout.sample)


def likelihood_over(
    rows: Observations, basis: Basis, model: CovarianceModel, family: Family, beta: Floats, nodes: int, solver: str
) -> GeneralisedLikelihood:
    """For a model of G that is bound already."""
    return _likelihoods(_Layout(rows, basis, model, Source.of(rows, model, solver)), family, beta, nodes)[0]


def _with_coefficients(parameters: Parameters, start: Floats) -> Parameters:
    context = Context(Site(np.empty((0, 0))), tuple(map(str, range(len(start)))))
    kind = Real(start, per="level").adapted(context, None, 1.0)
    span = slice(parameters.size, parameters.size + kind.size)
    return Parameters((*parameters.slots, Slot("fixed", "coefficients", kind, span)))


def _first_nodes(nodes: Any, widths: list[int]) -> int:
    possible = len(widths) == 1 and widths[0] <= MOST_DIMENSIONS
    if nodes is None:
        return FIRST_NODES if possible else 1
    if not widths:
        raise InputError("nodes does not apply: with no random term there is no integral. Leave it out.")
    most = MOST_NODES[widths[0] - 1] if possible else 1
    if not isinstance(nodes, Integral) or isinstance(nodes, bool) or not 1 <= int(nodes) <= most:
        raise InputError(
            f"nodes must be a whole number from 1 to {most} for this model, not {nodes!r}."
            if possible
            else f"Quadrature needs one grouping factor with at most {MOST_DIMENSIONS} effects for each level, so "
            f"nodes={nodes!r} does not apply. Leave it out, for the Laplace approximation."
        )
    return int(nodes)


def _informed(layout: _Layout, family: Family) -> NDArray[np.bool_]:
    """G is identified where ZGZᵀ is. A row with two outcomes shows no variance, so it must be beside a free one."""
    model = layout.model
    if is_binary(layout.source, family):
        binder = Binder()
        binder.slots.extend(model.parameters.slots)
        noise = binder.leaf(Independent(), 0, Context(layout.rows.sites[0]), "the binary response's own", Scale(1.0))
        model = replace(model, parameters=Parameters(tuple(binder.slots)), residual=noise)
    return informed_parameters(layout.source, model, restricted=False)[: layout.model.parameters.size]


def _start(layout: _Layout, family: Family, design: Design, settings: Settings) -> tuple[_Layout, Floats]:
    """β without the random effects, and the layout in which to go on from it."""
    rows, model, solver, size = layout.rows, layout.model, layout.source.solver, len(design.fixed.columns)
    if (some := rows.sample(_with_coefficients(model.parameters, np.zeros(size)), layout.source.rows)) is not None:
        sample = Source.of(some, model, solver)
        # More rows cannot bring separation to those that pin β down.
        if (found := plain_fit(sample, family, size)).sharp:
            return replace(layout, sample=sample), found.beta
    if (found := plain_fit(layout.source, family, size)).sharp:
        return layout, found.beta
    triangle = layout.basis.triangle.copy()
    if columns := separating_columns(layout.source, family, triangle[:-1, :-1]):
        refuse_separation(design, columns)
    # Outlying rows that are fitted perfectly have set X's scale. It should be that of the rows that inform β.
    axes, errors, _ = np.linalg.svd(found.root)
    squeeze = np.linalg.qr((axes / np.maximum(errors, 1)).T)[1]
    triangle[:-1] = squeeze @ triangle[:-1]
    rows = replace(rows, transform=(basis := Basis(triangle)).transform)
    return _Layout(rows, basis, model, settings.source(rows, model, settings.solver)), squeeze @ found.beta
