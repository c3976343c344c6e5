"""`check_structure`: tries a covariance structure as fits would use it, and names what is wrong."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product

import numpy as np

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.binding import Binder, Needs, Scale, needs
from sparselmm.covariance.kernels import Leaf
from sparselmm.covariance.kinds import Kind
from sparselmm.covariance.parameters import Parameters
from sparselmm.covariance.points import Batch, Context, Coordinates
from sparselmm.covariance.structure import CovarianceStructure, Setting, band_fault, declared, fault, keywords, place
from sparselmm.errors import InputError

_ROUNDING = 1e-7  # relative to a matrix's largest entry


def check_structure(structure: type[CovarianceStructure] | CovarianceStructure, *, dimensions: int = 1) -> None:
    """Raise an `InputError` that names the fault, unless this structure is fit for use.

    On several designs and scales, and across its parameters' ranges with their limits, the covariance must have the
    right shape and be finite, symmetric and positive semidefinite. It must not depend on the order of the rows or on
    which others are present. `derivatives`, `stationary`, `bandwidth` and `basis_free` must agree with it.

    Args:
        structure: A class; or an instance, whose settings and single numbers are then held as given.
        dimensions: How many coordinates a structure over distances is meant for.
    """
    stated = _stated(structure)
    if not (isinstance(dimensions, int) and dimensions > 0):
        raise InputError(f"dimensions must be a whole number from 1 up, not {dimensions!r}.")
    try:
        with np.errstate(all="ignore"):
            for trial in _trials(stated, dimensions):
                trial.run()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{type(stated).__name__} raises {type(error).__name__}: {error}") from error


def _stated(structure: type[CovarianceStructure] | CovarianceStructure) -> CovarianceStructure:
    if isinstance(structure, type) and issubclass(structure, CovarianceStructure):
        return place(structure, "", {}).structure
    if not isinstance(structure, CovarianceStructure):
        raise InputError(f"check_structure takes a subclass of CovarianceStructure or an instance, not {structure!r}.")
    # An array's length belongs to the user's design, and the options are no part of the class.
    settings, parameters = (declared(type(structure), what) for what in (Setting, Kind))
    given = vars(structure).items()
    return type(structure)(**{k: v for k, v in given if k in settings or (k in parameters and not np.ndim(v))})


def _designs(wants: Needs, dimensions: int) -> Iterator[tuple[str, Floats, Ints]]:
    """A description, the place of each visit, and the visits of each block in order."""
    random = np.random.default_rng(0)

    def some(visits: int, size: int) -> Ints:
        return np.sort(random.permuted(np.tile(np.arange(visits), (4, 1)), axis=1)[:, :size])

    # A formula that holds only on a line shows its fault in the plane on no fewer than dozens of points.
    count = 12 if dimensions == 1 or wants.levels else 100
    side = int(np.ceil(count ** (1 / dimensions)))
    lattice = np.array(list(islice(product(range(side), repeat=dimensions), count)), float)
    yield "evenly spaced visits", lattice, np.tile(np.arange(len(lattice)), (2, 1))
    yield "visits with gaps", 3 * lattice + 2, some(len(lattice), 6)
    yield "pairs of visits", lattice[:2] + 1, some(2, 2).repeat(2, axis=0)
    yield "repeated visits", lattice[:4] + 1, np.array([[0, 0, 1, 3, 3], [1, 2, 2, 2, 3]])
    if wants.reads == "distances":
        visits = 10 if wants.levels else 40
        for unit in (1.0, 2.0**-12, 2.0**20):
            # Binary fractions, so that moving the origin changes no distance by rounding.
            places = np.unique(random.integers(1, 2**12, (visits, dimensions)), axis=0) * unit / 2**9
            yield f"irregular times up to {8 * unit:.1g}", places, some(len(places), visits * 3 // 4)


def _trials(structure: CovarianceStructure, dimensions: int) -> list["_Trial"]:
    wants, trials, refusals = needs(structure, dimensions), [], []
    for name, places, visits in _designs(wants, dimensions if wants.reads == "distances" else 1):
        attended, level = np.unique(visits.ravel(), return_inverse=True)
        rows = np.arange(visits.size).reshape(visits.shape)
        coordinates, binder = Coordinates(places[visits.ravel()], level), Binder()
        grouped = Coordinates(coordinates.values, level, rows.ravel() // visits.shape[1])
        try:
            leaf = binder.leaf(structure, 0, Context(grouped, tuple(map(str, attended))), "", Scale(1.7))
        except InputError as refusal:  # a held value may suit some designs only, as a negative rho suits whole lags
            refusals.append(refusal)
        else:
            trials.append(_Trial(name, leaf, Parameters(tuple(binder.slots)), coordinates, rows))
    if not trials:
        raise refusals[0]
    return trials


@dataclass(frozen=True)
class _Trial:
    """A structure on one design."""

    design: str
    leaf: Leaf
    parameters: Parameters
    coordinates: Coordinates
    rows: Ints

    def run(self) -> None:
        random = np.random.default_rng(0)
        for start in self.parameters.starts():
            probe = _Probe(self, start + random.uniform(-0.3, 0.3, len(start)))
            probe.refuse(
                probe.invalid() or probe.order() or probe.batching() or probe.origin() or probe.band() or probe.slopes()
            )
            probe.refuse(probe.basis())
        for unconstrained in self._sweep(random):
            probe = _Probe(self, unconstrained)
            probe.refuse(probe.invalid())

    def _sweep(self, random: np.random.Generator) -> Iterator[Floats]:
        """Each parameter across its range, then all at once. Free numbers of 0 and ±π/2 are the ranges' limits."""
        starts = self.parameters.starts()
        limits = [np.full(self.parameters.size, limit) for limit in (0, -np.pi / 2, np.pi / 2)]
        scanned = [unconstrained for line in self.parameters.scans(starts[0]) for unconstrained in line]
        yield from (*starts, *scanned, *limits)
        scattered = starts[0] + random.normal(0, 2.5, (6, self.parameters.size))
        pool = np.array([*limits, *limits, *scattered, *scanned[:: len(scanned) // 8 + 1]])
        for _ in range(40):
            yield pool[random.integers(len(pool), size=self.parameters.size), np.arange(self.parameters.size)]


@dataclass(frozen=True)
class _Probe:
    """A trial at one value of the parameters. Each check gives its fault, or None."""

    trial: _Trial
    unconstrained: Floats

    def refuse(self, found: str | None) -> None:
        if found:
            values = ", ".join(keywords(self._leaf.structure))
            raise InputError(f"{self._family.__name__} gives {found}. Seen on {self.trial.design}, at {values}.")

    @property
    def _family(self) -> type[CovarianceStructure]:
        return type(self.trial.leaf.structure)

    @cached_property
    def _leaf(self) -> Leaf:
        return self.trial.leaf.at(self.trial.parameters.constrained(self.unconstrained)[0])

    @cached_property
    def _batch(self) -> Batch:
        return Batch([self.trial.coordinates], self.trial.rows)

    @cached_property
    def _matrices(self) -> Floats:
        return self._leaf.covariance(self._batch)

    def _on(self, rows: Ints) -> Floats:
        return self._leaf.covariance(Batch([self.trial.coordinates], rows))

    def _differs(self, found: Floats, expected: Floats) -> bool:
        return not np.abs(found - expected).max() <= _ROUNDING * np.abs(self._matrices).max()

    def _derivatives(self, batch: Batch) -> Floats:
        """(parameters, blocks, k, k), along the natural form."""
        shape = batch.at(0)[0].shape
        total = np.zeros((self.trial.parameters.size, *shape))
        for index, values in self._leaf.derivatives(batch):
            total[(index, *np.indices(shape))] += values
        return total

    def invalid(self) -> str | None:
        slack = _ROUNDING * np.abs(self._matrices).max() * np.eye(self.trial.rows.shape[1])
        if found := fault(self._matrices + slack):
            return found
        finite = all(np.isfinite(values).all() for _, values in self._leaf.derivatives(self._batch))
        return None if finite else "NaN or infinite derivatives"

    def order(self) -> str | None:
        order = np.random.default_rng(0).permutation(self.trial.rows.shape[1])
        differs = self._differs(self._on(self.trial.rows[:, order]), self._matrices[:, order][:, :, order])
        return "covariances that depend on the order of the rows" if differs else None

    def batching(self) -> str | None:
        rows, matrices = self.trial.rows, self._matrices
        if any(self._differs(self._on(block[None]), matrix) for block, matrix in zip(rows, matrices, strict=True)):
            return "covariances that depend on the other blocks in the batch"
        if any(self._differs(self._on(rows[:, some]), matrices[:, some, some]) for some in np.s_[1::2, :2, -1:]):
            return "covariances of two rows that depend on the other rows in their block"
        return None

    def origin(self) -> str | None:
        coordinates = self.trial.coordinates
        later = Batch(
            [Coordinates(coordinates.values + 3 * coordinates.values.max(), coordinates.level)], self.trial.rows
        )
        if self._family.stationary and self._differs(self._leaf.covariance(later), self._matrices):
            return "covariances that depend on the origin of time, so it must declare stationary = False"
        return None

    def band(self) -> str | None:
        bandwidth, coordinates = self._family.bandwidth, self.trial.coordinates
        assert coordinates.level is not None
        repeats = np.any(np.diff(coordinates.level[self.trial.rows]) == 0)
        if bandwidth is None or repeats or (bandwidth and coordinates.values.shape[1] > 1):
            return None
        return band_fault(self._matrices, bandwidth)

    def slopes(self) -> str | None:
        parameters, offered = self.trial.parameters, self._leaf.structure.derivatives(self._batch.at(0)[0])
        if unknown := sorted(offered.keys() - declared(self._family, Kind).keys()):
            return f"derivatives for {', '.join(unknown)}, which it does not declare as a parameter"
        exact = np.tensordot(parameters.constrained(self.unconstrained)[1].T, self._derivatives(self._batch), 1)
        for slot in (slot for slot in parameters.slots if slot.attribute in offered):
            for step, found in zip(1e-6 * np.eye(parameters.size)[slot.span], exact[slot.span], strict=True):
                above, below = (_Probe(self.trial, self.unconstrained + sign * step)._matrices for sign in (1, -1))
                allowed = 1e-4 * np.abs(found).max() + _ROUNDING * np.abs(self._matrices).max()
                if not np.abs((above - below) / 2e-6 - found).max() <= allowed:
                    return f"derivatives for {slot.attribute} that disagree with differences of covariance()"
        return None

    def basis(self) -> str | None:
        """Recombining the effects by I + εA moves G along AG + GAᵀ, which the parameters must be able to follow."""
        if not self._family.basis_free or len(self.trial.parameters.slots) < len(declared(self._family, Kind)):
            return None
        assert self.trial.coordinates.level is not None
        levels = Batch([self.trial.coordinates], np.unique(self.trial.coordinates.level, return_index=True)[1][None])
        matrix = self._leaf.covariance(levels)[0]
        half = np.random.default_rng(0).normal(size=matrix.shape) @ matrix
        wanted, offered = (half + half.T).ravel(), self._derivatives(levels).reshape(-1, matrix.size).T
        missed = wanted - offered @ np.linalg.lstsq(offered, wanted)[0]
        if np.abs(missed).max() > 1e-4 * np.abs(wanted).max():
            return "a family that changes when the effects are recombined, so it must not declare basis_free"
        return None
