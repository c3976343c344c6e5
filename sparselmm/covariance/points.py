"""Where a structure is evaluated: the rows' coordinates, gathered into batches of blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats, Ints

_Array = TypeVar("_Array", bound=np.ndarray)


def _read_only(array: _Array) -> _Array:
    """Points are shared by every evaluation, so a structure that wrote to them would corrupt the fit."""
    view = array.view()
    view.flags.writeable = False
    return view


class Points:
    """A batch of blocks of k rows each. Every array is computed once, and is read-only.

    `Points(coordinates, level)` takes arrays of shape (blocks, k, d) and (blocks, k).
    """

    def __init__(self, coordinates: Floats, level: Ints | None = None) -> None:
        self._coordinates = np.asarray(coordinates, float)
        self._level = level
        blocks, k, _ = self._coordinates.shape
        self.shape = (blocks, k, k)
        """The shape of a covariance on these points."""

    @cached_property
    def coordinates(self) -> Floats:
        """(blocks, k, d): times or places, in the user's units."""
        return _read_only(self._coordinates)

    @cached_property
    def level(self) -> Ints:
        """(blocks, k): each row's visit, counted from 0 among the visits that were attended."""
        if self._level is None:
            raise AttributeError("These points have no levels.")
        return _read_only(np.asarray(self._level))

    @cached_property
    def distance(self) -> Floats:
        """(blocks, k, k): Euclidean distances."""
        return _read_only(self._distance())

    @cached_property
    def lag(self) -> Ints:
        """(blocks, k, k): the whole number of steps between two rows, never negative."""
        return _read_only(np.rint(self._distance()).astype(np.int64))

    @cached_property
    def identity(self) -> Floats:
        """(blocks, k, k): 1 between a row and itself, else 0, even for two rows at one time."""
        return np.broadcast_to(np.eye(self.shape[1]), self.shape)

    def _distance(self) -> Floats:
        steps = [axis[:, :, None] - axis[:, None, :] for axis in np.moveaxis(self._coordinates, -1, 0)]
        return np.abs(steps[0]) if len(steps) == 1 else np.sqrt(sum(step**2 for step in steps))


@dataclass(frozen=True)
class Site:
    """What one structure knows of each row. Rows of different groups are uncorrelated."""

    coordinates: Floats
    level: Ints | None = None
    group: Ints | None = None

    def take(self, rows: Ints | slice) -> "Site":
        level, group = (None if column is None else column[rows] for column in (self.level, self.group))
        return Site(self.coordinates[rows], level, group)


@dataclass(frozen=True)
class Batch:
    """Blocks of one size, as (blocks, k) row numbers into every site."""

    sites: Sequence[Site]
    rows: Ints
    _points: dict[int, tuple[Points, Any]] = field(default_factory=dict)

    def at(self, site: int) -> tuple[Points, NDArray[np.bool_] | None]:
        """A site's points, and which pairs of them share a group; None where all do."""
        if site not in self._points:
            here = self.sites[site].take(self.rows)
            together = None if here.group is None else here.group[:, :, None] == here.group[:, None, :]
            self._points[site] = Points(here.coordinates, here.level), together
        return self._points[site]
