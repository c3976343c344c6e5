"""R: a stated residual covariance laid over the rows, as one kernel and the blocks that it forms."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import count
from typing import Any

import numpy as np

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.binding import UNIT, Binder, Scale, variances
from sparselmm.covariance.context import Context
from sparselmm.covariance.kernels import Added, Kernel, Leaf, Multiplied, product
from sparselmm.covariance.options import Dispersion, KnownScale
from sparselmm.covariance.parameters import Centring
from sparselmm.covariance.points import Site
from sparselmm.covariance.residual import Combination, Placement, Product, Residual
from sparselmm.covariance.structure import option
from sparselmm.partitions import join, lies_within, meet


@dataclass(frozen=True)
class Ground:
    """The rows under one placement."""

    site: Site
    levels: tuple[str, ...]
    stratum: Ints | None
    strata: tuple[Any, ...]


@dataclass(frozen=True)
class ResidualCovariance:
    kernel: Kernel
    bandwidth: int | None  # of R⁻¹, where it is known
    owners: tuple[Mapping[Any, str], ...]  # of each placement's parameters, by stratum
    centring: Centring | None


def residual_rows(
    residual: Residual, grounds: Sequence[Ground], weights: Floats | None, dispersion: Floats | None
) -> tuple[tuple[Site, ...], Ints | None]:
    """R's sites, and its blocks unless it is diagonal.

    The sites are those of each placement, of each stratum of each, of the weights, and of the centred dispersion.
    """
    blocks = _blocks(residual, iter(grounds))
    sites = [replace(ground.site, group=_finer(ground.site.group, blocks)) for ground in grounds]
    members = [ground.stratum == code for ground in grounds for code in range(len(ground.strata))]
    sites += [Site(np.array(rows, float)[:, None]) for rows in members] + (
        [] if weights is None else [Site(weights[:, None] ** -0.5)]
    )
    return (*sites, *([] if dispersion is None else [Site(dispersion)])), blocks


def bind_residual(
    binder: Binder,
    residual: Residual,
    grounds: Sequence[Ground],
    contexts: Sequence[Context],
    weights: Floats | None,
    dispersion: tuple[tuple[str, ...], Floats] | None,
    variance: float,
) -> ResidualCovariance:
    """R over the sites of `residual_rows`, to start with about this `variance`."""
    placements, sites = list(residual.placements()), [replace(ground.site, group=None) for ground in grounds]
    some_rows = np.arange(0, len(sites[0].coordinates), len(sites[0].coordinates) // 500 + 1)
    owners, first_sites, later_sites = _owners(placements, grounds), count(), count(len(grounds))

    def place(scale: Scale) -> Kernel:
        index = next(first_sites)
        kernels = [
            binder.calibrated(
                placements[index].structure,
                index,
                contexts[index],
                owner,
                scale,
                lambda kernel: float(variances(kernel, sites, some_rows).mean()),
            )
            for owner in owners[index].values()
        ]
        if grounds[index].stratum is None:
            return kernels[0]
        return Added([Multiplied([kernel, Leaf(KnownScale(), next(later_sites), ())]) for kernel in kernels])

    binder.carriers, binder.scalable = [], True
    factors, centring = [_combine(residual, place, Scale(variance))], None
    if weights is not None:
        factors.append(Leaf(KnownScale(), next(later_sites), ()))
    if dispersion is not None:
        names, columns = dispersion
        factors.append(binder.leaf(Dispersion(), next(later_sites), Context(Site(columns), names), "residual", UNIT))
        # Uncentred, a calendar year's coefficient and the variance would lie along a ridge.
        centring = Centring(binder.slots[-1], columns.mean(axis=0) * binder.scalable, tuple(binder.carriers))
    return ResidualCovariance(product(factors), _bandwidth(residual), owners, centring)


def _combine(residual: Residual, place: Callable[[Scale], Kernel], scale: Scale) -> Kernel:
    """A sum shares out its variance, and a product gives all of it to its first factor."""
    if not isinstance(residual, Combination):
        return place(scale)
    first, *later = residual.parts
    if isinstance(residual, Product):
        return Multiplied([_combine(first, place, scale), *(_combine(part, place, UNIT) for part in later)])
    share = Scale((scale.variance or len(residual.parts)) / len(residual.parts), scale.relative)
    scales = [share if scale.variance else scale, *[share] * len(later)]
    return Added([_combine(part, place, own) for part, own in zip(residual.parts, scales, strict=True)])


def _bandwidth(residual: Residual) -> int | None:
    """Of R⁻¹, where it is known."""
    if isinstance(residual, Combination):
        diagonal = [_bandwidth(part) == 0 for part in residual.parts]
        return 0 if (any if isinstance(residual, Product) else all)(diagonal) else None
    assert isinstance(residual, Placement)
    structure = residual.structure
    banded = len(residual.coordinates) == 1 and option(structure, "nugget") is False
    return structure.bandwidth if banded or structure.bandwidth == 0 else None


def _blocks(residual: Residual, grounds: Iterator[Ground]) -> Ints | None:
    if isinstance(residual, Combination):
        found = [blocks for part in residual.parts if (blocks := _blocks(part, grounds)) is not None]
        return None if _bandwidth(residual) == 0 else reduce(meet if isinstance(residual, Product) else join, found)
    site = next(grounds).site
    if _bandwidth(residual) == 0:
        return None
    return np.zeros(len(site.coordinates), np.intp) if site.group is None else site.group


def _finer(group: Ints | None, blocks: Ints | None) -> Ints | None:
    """A structure's own groups matter only where they divide a block."""
    return None if group is None or blocks is None or lies_within(blocks, group) else group


def _owners(placements: Sequence[Placement], grounds: Sequence[Ground]) -> tuple[dict[Any, str], ...]:
    names, seen = [], Counter[str]()
    for placement in placements:
        seen[placement.name] += 1
        suffix = f" {seen[placement.name]}" if seen[placement.name] > 1 else ""
        names.append(f"residual {placement.name}{suffix}" if len(placements) > 1 else "residual")
    return tuple(
        {None: name} if ground.stratum is None else {label: f"{name}[{label}]" for label in ground.strata}
        for name, ground in zip(names, grounds, strict=True)
    )
