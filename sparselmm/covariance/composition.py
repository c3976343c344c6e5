"""R: a stated residual covariance laid over the rows, as one kernel and the blocks that it forms."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.binding import UNIT, Binder, Scale, variances
from sparselmm.covariance.context import Context
from sparselmm.covariance.grouping import join, lies_within, meet
from sparselmm.covariance.kernels import Added, Kernel, Leaf, Multiplied, product
from sparselmm.covariance.options import Dispersion, KnownScale
from sparselmm.covariance.parameters import Centring
from sparselmm.covariance.points import Site
from sparselmm.covariance.residual import Combination, Placement, Product, Residual
from sparselmm.covariance.structure import option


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


@dataclass(frozen=True)
class ResidualRows:
    sites: tuple[Site, ...]  # the placements' come first
    blocks: Ints | None  # None where R is diagonal


def bind_residual(
    binder: Binder,
    residual: Residual,
    grounds: Sequence[Ground],
    weights: Floats | None,
    dispersion: tuple[tuple[str, ...], Floats] | None,
    residuals: Floats,
    variance: float,
) -> tuple[ResidualCovariance, ResidualRows]:
    """R, to start with about this `variance`. The `residuals` are those of least squares."""
    placements = list(residual.placements())
    blocks, bandwidth = _shape(residual, iter(grounds), len(residuals))
    sites = [replace(ground.site, group=_finer(ground.site.group, blocks)) for ground in grounds]
    some_rows = np.arange(0, len(residuals), len(residuals) // 500 + 1)
    owners = _owners(placements, grounds)

    def scaled_by(column: Floats) -> Leaf:
        sites.append(Site(column[:, None]))
        return Leaf(KnownScale(), len(sites) - 1, ())

    def place(index: int, scale: Scale) -> Kernel:
        ground, structure = grounds[index], placements[index].structure
        context = Context(ground.site, ground.levels, residuals)

        def stratum(owner: str) -> Kernel:
            return binder.calibrated(
                lambda into, scale: into.with_options(structure, index, context, owner, scale),
                scale,
                lambda kernel: float(variances(kernel, sites, some_rows).mean()),
            )

        kernels = [stratum(owner) for owner in owners[index].values()]
        if ground.stratum is None:
            return kernels[0]
        return Added([Multiplied([one, scaled_by(1.0 * (ground.stratum == code))]) for code, one in enumerate(kernels)])

    binder.carriers, binder.scalable = [], True
    counter = iter(range(len(placements)))
    variance = variance if weights is None else variance * float(np.average(weights, weights=residuals**2))
    factors, centring = [_combine(residual, lambda scale: place(next(counter), scale), Scale(variance))], None
    if weights is not None:
        factors.append(scaled_by(weights**-0.5))
    if dispersion is not None:
        names, columns = dispersion
        # Uncentred, a calendar year's coefficient and the variance would lie along a ridge.
        means = columns.mean(axis=0) * binder.scalable
        sites.append(Site(columns - means))
        factors.append(binder.leaf(Dispersion(), len(sites) - 1, Context(sites[-1], names), "residual", UNIT))
        centring = Centring(binder.slots[-1], means, tuple(binder.carriers))
    return ResidualCovariance(product(factors), bandwidth, owners, centring), ResidualRows(tuple(sites), blocks)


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


def _shape(residual: Residual, grounds: Any, rows: int) -> tuple[Ints | None, int | None]:
    """The blocks of R, and the bandwidth of its inverse."""
    if isinstance(residual, Combination):
        shapes = [_shape(part, grounds, rows)[0] for part in residual.parts]
        blocks = [shape for shape in shapes if shape is not None]
        if not blocks or (isinstance(residual, Product) and len(blocks) < len(shapes)):
            return None, 0
        return reduce(meet if isinstance(residual, Product) else join, blocks), None
    assert isinstance(residual, Placement)
    site, structure = next(grounds).site, residual.structure
    if structure.bandwidth == 0:
        return None, 0
    banded = site.coordinates.shape[1] == 1 and option(structure, "nugget") is False
    return np.zeros(rows, np.intp) if site.group is None else site.group, structure.bandwidth if banded else None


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
