"""A model of a binary or counted response: its design becomes the engine's arrays, and those a solution."""

from dataclasses import replace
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
from sparselmm.design import Design
from sparselmm.design.groups import groups_of
from sparselmm.errors import InputError
from sparselmm.estimation.groups import bind_groups, refuse_faulty_effects
from sparselmm.estimation.settings import Settings
from sparselmm.inference.basis import Basis
from sparselmm.inference.generalised import GeneralisedSolution
from sparselmm.likelihood.generalised.families import FAMILIES, Family
from sparselmm.likelihood.generalised.nodes import FIRST_NODES, add_nodes
from sparselmm.likelihood.generalised.objective import GeneralisedLikelihood
from sparselmm.likelihood.generalised.quadrature import MOST_DIMENSIONS, MOST_NODES
from sparselmm.likelihood.generalised.separation import plain_fit
from sparselmm.likelihood.identifiability import informed_parameters
from sparselmm.likelihood.observations import Observations
from sparselmm.likelihood.part import Source
from sparselmm.likelihood.search import search


def choose_family(name: Any, link: Any) -> Family | None:
    """None for the Gaussian."""
    if name != "gaussian" and not (isinstance(name, str) and name in FAMILIES):
        raise InputError(f"family must be one of 'gaussian', {', '.join(map(repr, FAMILIES))}, not {name!r}.")
    links = {"identity": None} if name == "gaussian" else {one.name: one for one in FAMILIES[name].links}
    if link not in (None, *links):
        raise InputError(f"With family={name!r}, link must be {' or '.join(map(repr, links))}, not {link!r}.")
    chosen = links[link or next(iter(links))]
    return None if chosen is None else FAMILIES[name](chosen)


def solve_generalised(design: Design, family: Family, nodes: int | None, settings: Settings) -> GeneralisedSolution:
    groups, binder, count = groups_of(design.random), Binder(), len(design.response)
    first_nodes = _first_nodes(nodes, [len(group.columns) for group in groups])
    # On the scale of the link, a variance or a coefficient of a column with unit mean square is of order one.
    effects, groupings = bind_groups(binder, groups, [1 / len(groups)] * len(groups) if groups else [], 1.0)
    basis = Basis(design.fixed.triangle / np.sqrt(count))
    site, trials = Site(np.empty((count, 0))), np.ones(count) if design.trials is None else design.trials
    rows = Observations(
        design.fixed.matrix, design.response, basis.transform, groupings, (site,), None, design.offset, trials
    )
    noise = Binder().leaf(Independent(variance=1.0), 0, Context(site), "", Scale(1.0))
    model = CovarianceModel(Parameters(tuple(binder.slots)), effects, noise, (), bandwidth=0)
    refuse_faulty_effects(design, model.at(model.parameters.natural(model.parameters.starts()[0])[0]), "at its start")
    source = Source.of(rows, model, settings.solver)
    informed = np.r_[_informed(source, model, binder, family, rows), [True] * len(family.parameters)].astype(bool)
    beta = _start(source, family, design, basis)
    _refuse_constant_levels(family, rows, design)

    own = [(family.name, name, kind, Context(site)) for name, kind in family.parameters.items()]
    fixed = ("fixed", "coefficients", Real(beta, per="level"), Context(site, design.fixed.columns))
    slots, size = list(model.parameters.slots), model.parameters.size
    for owner, name, kind, context in [*own, fixed]:
        kind = kind.adapted(context, family, 1.0)
        slots.append(Slot(owner, name, kind, slice(size, size := size + kind.size)))
    model = replace(model, parameters=Parameters(tuple(slots[:-1])))

    def likelihood(rows: Observations, source: Source) -> GeneralisedLikelihood:
        rounding = 1e-11 + 1e-13 * len(rows) + 1e-14 * float(rows.y.sum())
        return GeneralisedLikelihood(source, model, family, Parameters(tuple(slots)), first_nodes, rounding)

    whole = likelihood(rows, source)
    some = rows.sample(whole.parameters)
    sample = None if some is None else likelihood(some, Source.of(some, model, settings.solver))
    if sample and plain_fit(sample.source, family, np.eye(len(beta))).escape is not None:
        sample = None
    maximum = search(whole, sample, settings.given(whole.parameters), settings.tick)
    if maximum is None:
        raise InputError("The likelihood overflows at the starting values. Check that any offset is a logarithm.")
    stillness = None
    if nodes is None and first_nodes > 1 and maximum.converged:
        maximum, stillness = add_nodes(maximum, settings.tick)
    refuse_faulty_effects(design, maximum.point.model, "at the estimates")
    return GeneralisedSolution(maximum, rows, basis, informed, stillness)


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


def _informed(
    source: Source, model: CovarianceModel, binder: Binder, family: Family, rows: Observations
) -> NDArray[np.bool_]:
    """G is identified where ZGZᵀ is. A row with two outcomes shows no variance, so it must be beside a free one."""
    assert rows.trials is not None
    size = model.parameters.size
    if np.logical_or(*family.at_limits(rows.y, rows.trials)).all() and rows.trials.max() == 1:
        noise = binder.leaf(Independent(), 0, Context(rows.sites[0]), "the binary response's own", Scale(1.0))
        model = replace(model, parameters=Parameters(tuple(binder.slots)), residual=noise)
    return informed_parameters(source, model, restricted=False)[:size]


def _start(source: Source, family: Family, design: Design, basis: Basis) -> Floats:
    """β without the random effects; or the refusal of separation, naming as few columns as show it."""
    columns = design.fixed.columns
    found = plain_fit(source, family, np.eye(len(columns)))
    if found.escape is None:
        return found.beta
    triangle = basis.triangle[:-1, :-1]
    shares = np.abs(basis.matrix @ found.escape) * np.linalg.norm(triangle, axis=0)
    needed = [int(index) for index in np.argsort(shares) if shares[index] > 1e-6 * shares.max()]
    for index in list(needed):
        fewer = [other for other in needed if other != index]
        if fewer and plain_fit(source, family, np.linalg.qr(triangle[:, fewer])[0]).escape is not None:
            needed = fewer
    names = [columns[index] for index in sorted(needed)]
    named = " and ".join(repr(name) for name in names if name != "Intercept" or len(names) == 1)
    raise InputError(
        f"The response {design.response_name!r} shows complete or quasi-complete separation by {named}: some rows are "
        "predicted perfectly, so the estimate would be infinite. Drop that term, or merge the level that has only one "
        "outcome with another."
    )


def _refuse_constant_levels(family: Family, rows: Observations, design: Design) -> None:
    assert rows.trials is not None
    limits = family.at_limits(rows.y, rows.trials)
    for group in groups_of(design.random):
        sizes, low, high = (np.bincount(group.factor.codes, weights) for weights in (None, *limits))
        if np.all((low == sizes) | (high == sizes)):
            raise InputError(
                f"The response {design.response_name!r} shows complete separation by {group.factor.name}: it never "
                "changes within a level, so that variance would be infinite. Fit one row for each level instead."
            )
