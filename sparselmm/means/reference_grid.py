"""The combinations of levels at which least-squares means are taken, and the averages of X over them.

X is a sum of terms that each read few columns, so each term is averaged over a grid of its own columns alone.
The grid of all factors at once, which grows with every nuisance factor, is never made. Nested factors and their outer
ones are weighed together, so that a mean runs over the combinations that occur.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from sparselmm.arrays import Floats, Ints
from sparselmm.design.columns import DAY
from sparselmm.design.encoding import ModelSpecification, Reader, Wanted, encode_new_rows, terms_matrix
from sparselmm.design.formula import Terms
from sparselmm.design.smooths import penalised_columns
from sparselmm.errors import InputError
from sparselmm.linalg.resources import require_memory
from sparselmm.means.margins import Covariate, Margins
from sparselmm.means.nesting import along_axes
from sparselmm.messages import few, nearest

_STEP = 2.0**-15  # of a covariate's spread; a power of two, so that a linear term's differences are exact
_STENCILS = ((-1, 1), (1, 2), (-1, -2))  # one-sided at the edge of a transform's range
_BYTES_PER_ENTRY = 32.0  # of the rows of X on the grids, in the copies that encoding and averaging make


@dataclass(frozen=True)
class ReferenceGrid:
    specification: ModelSpecification
    margins: Margins
    factors: list[str]  # the columns that are not averaged over
    values: Mapping[str, pd.Index]  # of every column that the fixed terms read

    @classmethod
    def of(
        cls, specification: ModelSpecification, margins: Margins, factors: Sequence[str], at: Mapping[str, Any]
    ) -> Self:
        values = dict(margins.levels)
        for name, covariate in margins.covariates.items():
            if name not in factors:
                values[name] = covariate.to_values(np.array([covariate.mean]))
        require_columns([*factors, *at], margins)
        values |= {name: _requested(name, given, margins) for name, given in at.items()}
        for name in factors:
            if name not in values:
                raise InputError(
                    f"{name!r} is a continuous covariate. Say where to take the means, as in "
                    f"at={{{name!r}: [...]}}, or ask for its trend with slope={name!r}."
                )
        return cls(specification, margins, list(factors), values)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(self.values[name]) for name in self.factors)

    @property
    def width(self) -> int:
        """That of [X offset]. Here X has all its columns, and then the smooths' penalised ones."""
        specification = self.specification
        return len(specification.row_space.columns) + sum(smooth.width for smooth in specification.smooths) + 1

    def counts(self) -> Ints:
        """The fitted rows behind each mean. A covariate narrows them only where it is set to its own few values."""
        kept = {name: self.values[name] for name, levels in self.margins.levels.items() if self._is_at(name, levels)}
        counts = self.margins.counts(kept, [name for name in self.factors if name in kept])
        return np.broadcast_to(np.expand_dims(counts, self._axes_outside(kept)), self.shape)

    def averages(self, proportional: bool, slope: str | None) -> Floats:
        """The mean rows of [X offset], or their derivatives along `slope`, as (*shape, all columns + 1)."""
        subgrids = self._subgrids()
        width = self.width
        sizes = [math.prod(len(self.values[name]) for name in names) for names in subgrids]
        need = _BYTES_PER_ENTRY * (sum(sizes) + math.prod(self.shape)) * width
        require_memory(need, f"A grid of {math.prod(self.shape):,} means", "Ask for fewer factors or fewer values.")
        frame = pd.concat(map(self._frame, subgrids), ignore_index=True)
        rows = self.encode(frame) if slope is None else self._derivatives(frame, slope)
        result = np.zeros((*self.shape, width))
        for (names, columns), own in zip(subgrids.items(), np.split(rows, np.cumsum(sizes)[:-1]), strict=True):
            result[..., columns] = self._averaged(names, own[:, columns], proportional)
        return result

    def average_of(self, terms: Terms, columns: tuple[str, ...], proportional: bool) -> Floats:
        """The mean row of some other terms, as (means, columns)."""
        read = [name for variable in terms.variables for name in variable.names]
        names = tuple(name for name in dict.fromkeys([*self.factors, *self.values]) if name in read)
        rows = self.matrix(terms, columns, self._frame(names))
        averages = np.broadcast_to(self._averaged(names, rows, proportional), (*self.shape, len(columns)))
        return averages.reshape(-1, len(columns))

    def matrix(self, terms: Terms, columns: tuple[str, ...], frame: pd.DataFrame) -> Floats:
        """The columns of a random term or of a part, at rows of this grid."""
        read = {name for variable in terms.variables for name in variable.names}
        if lacking := sorted(read & self.specification.column_types.keys() - self.values.keys()):
            raise InputError(f"This saved fit holds no mean of {lacking[0]!r}. Fit it again, or use predict().")
        return terms_matrix(self.specification, terms, columns, frame)

    def cells(self, proportional: bool) -> tuple[pd.DataFrame, Floats]:
        """Every combination of all the columns' values; and their weights, as (means, the cells of each in turn)."""
        others = [name for name in self.values if name not in self.factors]
        size = math.prod(map(len, self.values.values()))
        cure = "Keep fewer of the other factors' levels with at=, or average the population_mean of predict()."
        require_memory(_BYTES_PER_ENTRY * size * self.width, f"A mean over {size:,} combinations of levels", cure)
        weights = self._weights(others, proportional)
        weights = np.broadcast_to(weights, (*self.shape, weights.shape[-1]))
        return self._frame((*self.factors, *others)), weights.reshape(-1, weights.shape[-1])

    def _averaged(self, names: tuple[str, ...], rows: Floats, proportional: bool) -> Floats:
        """The means of rows over the `_frame` of these columns, with a length of 1 along the factors that it lacks."""
        weights = self._weights([name for name in names if name not in self.factors], proportional)
        shape = [size if name in names else 1 for name, size in zip(self.factors, self.shape, strict=True)]
        return (weights[..., None, :] @ rows.reshape(*shape, weights.shape[-1], rows.shape[1]))[..., 0, :]

    def _is_at(self, name: str, levels: pd.Index) -> bool:
        """Whether the grid holds this column at some of its levels. A mean that is a level by chance is not."""
        covariate = self.margins.covariates.get(name)
        if covariate is None:
            return True
        numbers = covariate.to_numbers(self.values[name])
        by_chance = name not in self.factors and numbers.tolist() == [covariate.mean]
        return not by_chance and bool(self.values[name].isin(levels).all())

    def _axes_outside(self, names: Iterable[str]) -> tuple[int, ...]:
        return tuple(axis for axis, name in enumerate(self.factors) if name not in names)

    def _subgrids(self) -> dict[tuple[str, ...], list[int]]:
        """For each set of the data's columns that some terms read, the places of those terms' columns in [X offset].

        Within a set, the `factors` come first.
        """
        formula = self.specification.formula
        coding = self.margins.coding
        known = {variable.label: variable for variable in formula.fixed.variables}
        terms = [([known[label] for label in labels], width) for labels, width in coding.widths()]
        terms += [(list(smooth.term.variables), smooth.width) for smooth in self.specification.smooths]
        terms.append((list(formula.offsets), 1))
        subgrids: dict[tuple[str, ...], list[int]] = {}
        start = 0
        for variables, width in terms:
            read = {name for variable in variables for name in variable.names}
            names = tuple(name for name in dict.fromkeys([*self.factors, *self.values]) if name in read)
            subgrids.setdefault(names, []).extend(range(start, start + width))
            start += width
        return subgrids

    def _frame(self, names: tuple[str, ...]) -> pd.DataFrame:
        """All combinations of these columns' values, the last varying fastest. Other columns hold their first."""
        shape = [len(self.values[name]) for name in names]
        size = math.prod(shape)
        places = dict(zip(names, np.indices(shape).reshape(len(names), size), strict=True))
        columns = {name: values[places.get(name, np.zeros(size, np.intp))] for name, values in self.values.items()}
        # Labels of mixed types would be read as text, were they not a category.
        mixed = {name: pd.Categorical(columns[name], own) for name, own in self.values.items() if own.dtype == object}
        return pd.DataFrame(columns | mixed, pd.RangeIndex(size))

    def _weights(self, names: list[str], proportional: bool) -> Floats:
        """(*factors, combinations of these columns), of length 1 along a factor on which they do not depend.

        A covariate's values always weigh the same. Where nested factors name a cell that does not occur, they are NaN.
        """
        nesting = self.margins.nesting
        axes = [*self.factors, *names]
        weights = np.ones([1] * len(self.factors) + [len(self.values[name]) for name in names])
        linked = [name for name in axes if name in nesting.levels]
        if proportional:
            kept = {name: values for name, values in self.values.items() if name not in self.margins.covariates}
            counted = [name for name in names if name in kept]
            # The named level of an outer factor selects its own inner levels, and must not reweigh a crossed factor.
            if any(name in nesting.levels for name in self.factors):
                counted_together = [linked, [name for name in counted if name not in linked]]
            else:
                counted_together = [counted]
            for some in counted_together:
                weights = weights * along_axes(self.margins.counts(kept, some), some, axes)
        elif nesting.levels:
            weights = weights * along_axes(nesting.at(self.values).shares(linked, self.factors), linked, axes)
        weights = weights.reshape(*weights.shape[: len(self.factors)], -1)
        totals = weights.sum(axis=-1, keepdims=True)
        return np.asarray(weights / np.where(totals > 0, totals, np.nan))

    def encode(self, frame: pd.DataFrame) -> Floats:
        """[X offset] at these rows."""
        offset = None
        if self.specification.formula.offsets:
            offset = encode_new_rows(self.specification, frame, Wanted()).offset
        x = terms_matrix(
            self.specification, self.specification.formula.fixed, self.specification.row_space.columns, frame
        )
        if smooths := self.specification.smooths:
            variables = [variable for smooth in smooths for variable in smooth.term.variables]
            table = Reader(self.specification, frame, variables, None).table(variables)
            x = np.hstack([x, penalised_columns(smooths, table)])
        return np.column_stack([x, np.zeros(len(frame)) if offset is None else offset])

    def _derivatives(self, frame: pd.DataFrame, name: str) -> Floats:
        """Those of [X offset] along one covariate, by differences."""
        covariate = self.margins.covariates[name]
        centre = self.encode(frame)
        numbers = covariate.to_numbers(pd.Index(frame[name]))
        spread = np.full(len(frame), np.sqrt(covariate.variance) or 1)
        if covariate.positive:  # a logarithm bends on the scale of the value itself
            spread = np.where(numbers > 0, np.minimum(spread, numbers), spread)
        steps = np.ldexp(_STEP, np.frexp(spread)[1])
        with suppress(InputError):  # some value lies at an edge, so each is taken on its own below
            return self._parabola(frame, name, centre, -steps, steps)
        result = np.empty_like(centre)
        for value in np.unique(numbers):
            rows = numbers == value
            result[rows] = self._at_edge(frame[rows], name, centre[rows], steps[rows])
        return result

    def _at_edge(self, frame: pd.DataFrame, name: str, centre: Floats, steps: Floats) -> Floats:
        for first, second in _STENCILS:
            with suppress(InputError):
                return self._parabola(frame, name, centre, first * steps, second * steps)
        raise InputError(f"The terms have no slope along {name!r} at {frame[name].iloc[0]}. Choose another with at=.")

    def _parabola(self, frame: pd.DataFrame, name: str, centre: Floats, first: Floats, second: Floats) -> Floats:
        """The slope at each row of the parabola through it and two steps from it."""
        chords = []
        for step in (first, second):
            unit = 1 if self.margins.covariates[name].dtype == "float64" else DAY
            moved = frame[name] + pd.Series(step, frame.index) * unit
            run = ((moved - frame[name]) / unit).to_numpy(float)[:, None]
            chords.append((self.encode(frame.assign(**{name: moved})) - centre) / run)
        return chords[0] + (chords[1] - chords[0]) * (first / (first - second))[:, None]


def require_columns(names: Iterable[Any], margins: Margins) -> None:
    known = list(dict.fromkeys([*margins.levels, *margins.covariates]))
    for name in names:
        if name not in known:
            raise InputError(f"The fixed terms read no column {name!r}. {nearest(name, known)}")


def _requested(name: str, given: Any, margins: Margins) -> pd.Index:
    """The values that `at` gives for one column."""
    given = given.values if hasattr(given, "dims") else given
    given = given[()] if isinstance(given, np.ndarray) else given
    values = pd.Index(list(given) if pd.api.types.is_list_like(given) else [given])
    if values.empty or not values.is_unique:
        raise InputError(f"at= needs one or more distinct values for {name!r}, not {given!r}.")
    covariate = margins.covariates.get(name)
    if covariate is not None:
        values = _measurements(name, values, covariate)
        own = margins.levels.get(name, values)  # where they are its levels, as the data have them: True, not 1
        places = pd.Index(covariate.to_numbers(own)).get_indexer(covariate.to_numbers(values))
        return values if (places < 0).any() else own[places]
    levels = margins.levels[name]
    places = levels.get_indexer(values)
    if (places < 0).any():
        raise InputError(f"The fitted rows have no {name} {few(values[places < 0])}. They have {few(levels, 12)}.")
    return levels[places]


def _measurements(name: str, values: pd.Index, covariate: Covariate) -> pd.Index:
    if (covariate.dtype == "float64") == (values.dtype.kind in "fiub"):
        with suppress(TypeError, ValueError):
            values = values if covariate.dtype == "float64" else values.astype(covariate.dtype)
            if np.isfinite(covariate.to_numbers(values)).all():
                return values
    kind = "finite numbers" if covariate.dtype == "float64" else f"values of the type {covariate.dtype}"
    raise InputError(f"at= needs {kind} for {name!r}, not {few(values)}.")
