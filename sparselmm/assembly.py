"""From a design and a stated covariance to the engine's plain arrays and its model of V."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.binding import Binder, variances
from sparselmm.covariance.composition import Ground, bind_residual
from sparselmm.covariance.faults import fault, refuse_duplicates, refuse_large_blocks, spot_check
from sparselmm.covariance.grouping import lies_within
from sparselmm.covariance.kinds import Variance
from sparselmm.covariance.model import CovarianceModel
from sparselmm.covariance.needs import needs
from sparselmm.covariance.parameters import Parameters
from sparselmm.covariance.points import Site
from sparselmm.covariance.random import RandomCovariance, Term, bind_random
from sparselmm.covariance.registry import lookup
from sparselmm.covariance.residual import Placement, Residual, place
from sparselmm.covariance.structure import option
from sparselmm.design import Axis, AxisRequest, Design
from sparselmm.design.groups import Group, groups_of
from sparselmm.errors import InputError
from sparselmm.inference.basis import Basis
from sparselmm.likelihood.observations import Grouping, Observations


@dataclass(frozen=True)
class Assembly:
    observations: Observations
    model: CovarianceModel
    basis: Basis


def axis_request(placement: Placement) -> AxisRequest:
    structure = placement.structure
    wants, by = needs(structure, len(placement.coordinates)), option(structure, "by")
    if not isinstance(by, str | None):
        raise InputError(f"by= takes the name of a column, as in by=arm, not {by!r}.")
    correlated = structure.bandwidth != 0
    if by and correlated and not placement.group:
        raise InputError(f"{placement} is one block, inside which {by} changes. Name a group after a bar.")
    # Even where a structure ignores the visits, they put each block's rows in an order that is not the table's.
    reads = "labels" if wants.reads == "nothing" and placement.coordinates and correlated else wants.reads
    return AxisRequest(
        placement.name, placement.coordinates, placement.group, by, reads, wants.levels, structure.stationary
    )


def assemble(design: Design, residual: Residual) -> Assembly:
    basis = Basis(design.fixed.triangle)
    x, y = design.fixed.matrix, design.response if design.offset is None else design.response - design.offset
    residuals, binder, groups = y + x @ basis.transform[:-1, -1], Binder(), groups_of(design.random)
    *shares, left = _variance_shares(groups, residuals)
    effects, groupings = bind_groups(binder, groups, shares, left + sum(shares))
    grounds = [_ground(axis) for axis in design.axes]
    covariance, rows = bind_residual(binder, residual, grounds, design.weights, design.dispersion, residuals, left)
    parameters = Parameters(tuple(binder.slots), covariance.centring)
    model = CovarianceModel(parameters, effects, covariance.kernel, covariance.owners, covariance.bandwidth)
    observations = Observations(x, y, basis.transform, groupings, rows.sites, rows.blocks)
    start = model.at(parameters.natural(parameters.starts()[0])[0])
    if rows.blocks is not None:
        placed = rows.sites[: len(grounds)]
        keys = [
            rows.blocks,
            *(s.group for s in placed if s.group is not None),
            *(c for s in placed for c in s.coordinates.T),
        ]
        if any(site.coordinates.size for site in placed):
            refuse_duplicates(start.residual, rows.sites, keys, observations.order, str(residual), design.rows.describe)
    refuse_faults(start, observations, design, residual, "at its starting values")
    return Assembly(*_with_savings(observations, model, start, design, residual), basis)


def bind_groups(
    binder: Binder, groups: Sequence[Group], shares: Sequence[float], total: float
) -> tuple[tuple[RandomCovariance, ...], tuple[Grouping, ...]]:
    """Each group's G, to start by explaining its share of the `total` variance, and its standardised Z."""
    effects, groupings = [], []
    for group, share in zip(groups, shares, strict=True):
        z = group.z
        effects.append(bind_random(binder, list(_terms(group)), z, share, total))
        groupings.append(Grouping(group.factor.codes, z, effects[-1].standardiser))
    return tuple(effects), tuple(groupings)


def _terms(group: Group) -> Iterator[Term]:
    for number, term in enumerate(group.terms, 1):
        stated = place(lookup(term.structure), term.options, {})
        if stated.coordinates or stated.group:
            raise InputError(f"After the group of a random term come only options such as rho=0.3: {term.options}")
        if term.positions is None and needs(stated.structure, 1).reads in ("lags", "distances"):
            raise InputError(
                f"{term.structure} needs the effects {', '.join(term.columns[:4])} in order, and their labels show "
                "none. Make that column an ordered category."
            )
        positions = np.arange(len(term.columns)) if term.positions is None else term.positions
        yield Term(stated.structure, group.factor.name + f" (term {number})" * (number > 1), term.columns, positions)


def _ground(axis: Axis) -> Ground:
    level, group, stratum = (None if factor is None else factor.codes for factor in (axis.visits, axis.group, axis.by))
    levels = () if axis.visits is None else tuple(map(str, axis.visits.levels))
    return Ground(
        Site(axis.coordinates, level, group), levels, stratum, () if axis.by is None else tuple(axis.by.levels)
    )


def _variance_shares(groups: Sequence[Group], residuals: Floats) -> list[float]:
    """Moment estimates of the variance that each group explains, and last of what is left."""
    total, within, shares = float(residuals @ residuals) / len(residuals), [], []
    for group in groups:
        counts, sums = np.bincount(group.factor.codes), np.bincount(group.factor.codes, residuals)
        within.append((sums @ sums / total - len(residuals)) / max(counts @ (counts - 1), 1))
    for group, correlation in zip(groups, within, strict=True):
        # The correlation within a level includes that of any level around it.
        around = [
            theirs
            for other, theirs in zip(groups, within, strict=True)
            if other is not group and lies_within(group.factor.codes, other.factor.codes)
        ]
        least = 0.02 if len(group.columns) == 1 else 0.3
        shares.append(float(np.clip(correlation - max(around, default=0), least, 0.9)))
    shrink = min(0.9 / max(sum(shares), 0.1), 1)
    return [total * share * shrink for share in shares] + [total * (1 - sum(shares) * shrink)]


def refuse_faults(model: CovarianceModel, rows: Observations, design: Design, residual: Residual, when: str) -> None:
    """Refuse a structure that does not give a covariance, even where V as a whole would hide it."""
    faults = {str(residual): spot_check(model.residual, rows.sites, rows.blocks, rows.order, model.bandwidth)}
    for group, effects in zip(groups_of(design.random), model.effects, strict=True):
        faults[f"The random effects' structure for {group.factor.name}"] = fault(effects.matrix[None])
    for name, found in faults.items():
        if found:
            raise InputError(
                f"{name} gives {found} {when}. Mend its formula, or narrow the ranges of its parameters; "
                "sparselmm.check_structure shows where it goes wrong."
            )


def _with_savings(
    rows: Observations, model: CovarianceModel, start: CovarianceModel, design: Design, residual: Residual
) -> tuple[Observations, CovarianceModel]:
    """Choose the form of W from the structure and the data."""
    blocks = rows.blocks
    alike = [
        index
        for index, grouping in enumerate(rows.groupings)
        if blocks is not None and lies_within(blocks, grouping.codes) and lies_within(grouping.codes, blocks)
    ]
    if not all(placement.structure.stationary for placement in residual.placements()):
        silent = np.flatnonzero(variances(start.residual, rows.sites, np.arange(len(rows))) == 0)
        if len(silent) and not alike:
            raise InputError(
                f"{residual} gives no variance to {design.rows.describe(silent)}. "
                "Add measurement error with `+ independent()`, or leave out the rows at time zero."
            )
        model = replace(model, bandwidth=None) if len(silent) else model
    if model.bandwidth == 0:
        return rows, replace(model, proportional=_is_proportional(model, start, rows))
    if model.bandwidth is None and blocks is not None:
        refuse_large_blocks(blocks, str(residual))
        if alike:
            model = replace(model, absorbed=(alike[0], len(rows.sites)))
            rows = replace(rows, sites=(*rows.sites, Site(np.ascontiguousarray(rows.groupings[alike[0]].z))))
    return rows, model


def _is_proportional(model: CovarianceModel, start: CovarianceModel, rows: Observations) -> bool:
    own = model.block_parameters
    kinds = [slot.kind for slot in model.parameters.slots if slot.span == own]
    if own.stop - own.start != 1 or not isinstance(kinds[0], Variance):
        return False
    assert start.natural is not None
    some = np.arange(0, len(rows), len(rows) // 1000 + 1)
    once, thrice = (variances(model.residual.at(times * start.natural), rows.sites, some) for times in (1, 3))
    return bool(np.all(np.abs(thrice - 3 * once) <= 1e-14 * thrice))
