"""Type III hypotheses: each term's sum-to-zero coefficients, as contrasts on the columns that the fit used.

A term spans pieces: its covariates times the pure interaction of any subset of its factors. It is tested on the
pieces that only it and the terms that contain it span. That needs no rows, and no order of the terms.

A nested factor brings its outer factors into every piece that it is in, and means run over the cells that occur.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Self

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from scipy.linalg import helmert, null_space

from sparselmm.arrays import Floats, Ints
from sparselmm.design.factors import find_schedule
from sparselmm.design.rank import RowSpace
from sparselmm.means.nesting import Nesting

Labels = frozenset[str]


@dataclass(frozen=True)
class Coding:
    """How the columns of X were made from the variables, in plain values that JSON can hold."""

    terms: Mapping[str, list[str]]  # the variables of each
    # (levels, columns) on its own and, for a factor, beside an intercept. The levels of a covariate are its columns.
    matrices: Mapping[str, list[list[list[float]]]]
    products: list[list[Any]]  # in the columns' order: a constant, then a [variable, which matrix] for each factor
    nesting: Nesting = field(default_factory=Nesting)  # by variable, with the levels in the order of `matrices`

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        known = spec.encoder_state
        products = [
            [float(product.scale), *([part.factor.expr, int(part.reduced)] for part in product.factors)]
            for entry in spec.structure
            for product in entry.scoped_terms
        ]
        return cls(
            {str(term): [factor.expr for factor in term.factors if factor.expr in known] for term in spec.terms},
            {label: [matrix.tolist() for matrix in _matrices(label, spec, products)] for label in known},
            products,
        )

    def nested(self, by_column: Nesting) -> Self:
        """With the nesting of the data's columns, for those that are variables as they stand or through `factor`."""
        factors = [label for label, each in self.matrices.items() if len(each) > 1]
        labels = {name: label for name in by_column.levels for label in factors if _is_factor_of(label, name)}
        levels = {name: by_column.levels[name][_sorted_places(by_column.levels[name])] for name in labels}
        return replace(self, nesting=by_column.at(levels).renamed(labels))

    def widths(self) -> Iterator[tuple[list[str], int]]:
        """Each product's variables, and its number of columns."""
        for _, *variables in self.products:
            labels = [label for label, _ in variables]
            yield labels, math.prod(len(self.matrices[label][which][0]) for label, which in variables)


def type3_contrasts(coding: Coding, space: RowSpace) -> Iterator[tuple[str, Floats]]:
    """Each term but the intercept, with its contrasts over all columns.

    A term that no other contains gives what is estimable of it, which is the test of dropping it. Part of any other
    term would be a different hypothesis under the same name, so it stays whole.
    """
    nesting = coding.nesting
    terms = {name: nesting.with_outer(labels) for name, labels in coding.terms.items()}
    matrices = {label: [np.array(matrix) for matrix in each] for label, each in coding.matrices.items()}
    factors = frozenset(label for label, each in matrices.items() if len(each) > 1)
    linked = frozenset(nesting.levels)
    cells, shares = nesting.cells()
    for name, term in terms.items():
        if not term:
            continue
        # A competitor has the same covariates and does not contain the term. What it spans is not the term's.
        competitors = [other for other in terms.values() if other - factors == term - factors and not other >= term]
        spanned = [(term - factors) | subset for subset in _subsets(term & factors)]
        spanned = [piece for piece in spanned if nesting.with_outer(piece) == piece]
        pieces = [piece for piece in spanned if not any(piece <= competitor for competitor in competitors)]
        sizes = {label: len(matrices[label][0]) for label in sorted(term - linked)}
        # A sandwich's joint df depend on the basis. An orthonormal one singles out no level.
        along = {label: helmert(size) if label in factors else np.eye(size) for label, size in sizes.items()}
        rows = []
        for piece in pieces:
            own = {label: weights for label, weights in along.items() if label in piece}
            length = math.prod(sizes[label] for label in term - piece - linked) ** 0.5
            blocks = [_block(own, cells, product, matrices, factors) for product in coding.products]
            over_cells = _cell_contrasts(piece & linked, nesting, cells, shares)
            by_cell = np.concatenate(blocks, axis=-1)  # (cells, contrasts, all columns)
            combined = np.tensordot(over_cells, by_cell, 1)
            rows.append(length * np.vstack(list(combined)))
        contrasts = np.vstack(rows)
        contained = any(term < other for other in terms.values())
        yield name, contrasts if contained else _estimable_part(contrasts, space)


def _subsets(labels: Labels) -> Iterator[Labels]:
    for size in range(len(labels) + 1):
        yield from map(frozenset, combinations(sorted(labels), size))


def _cell_contrasts(piece: Labels, nesting: Nesting, cells: Mapping[str, Ints], shares: Floats) -> Floats:
    """(contrasts, cells): the pure interaction of some nested or outer factors, among the means of their levels."""

    def membership(labels: Labels) -> Floats:
        """(combinations of these factors, cells): 1 where the cell belongs to the combination."""
        positions = np.column_stack([np.zeros(len(shares)), *(cells[label] for label in sorted(labels))])
        distinct, own = np.unique(positions, axis=0, return_inverse=True)
        return np.equal.outer(np.arange(len(distinct)), own.ravel()).astype(float)

    if not piece:
        return shares[None] / shares.sum()
    members = membership(piece)
    means = members * shares / (members @ shares)[:, None]
    lower = [piece - {label} for label in sorted(piece) if label not in nesting.with_outer(piece - {label})]
    margins = np.vstack([membership(labels) for labels in lower]) @ members.T > 0
    return np.asarray(null_space(margins.astype(float)).T @ means)


def _block(
    along: Mapping[str, Floats],
    cells: Mapping[str, Ints],
    product: list[Any],
    matrices: Mapping[str, list[Floats]],
    factors: Labels,
) -> Floats:
    """(cells, contrasts, one product's columns): along a piece's variables, and averaged over other crossed factors."""
    piece = along.keys()
    codings = {label: matrices[label][which] for label, which in product[1:]}
    n_cells = max(map(len, cells.values()), default=1)
    n_contrasts = math.prod(map(len, along.values()))
    n_columns = math.prod(coding.shape[1] for coding in codings.values())
    shape = n_cells, n_contrasts, n_columns
    bears_on_piece = piece <= codings.keys() and codings.keys() - piece <= factors
    if not (bears_on_piece and all(shape)):
        return np.zeros(shape)
    block = np.full((n_cells, *(1,) * (len(along) + 2)), product[0])
    for label, coding in codings.items():
        if label in cells:
            weights = coding[cells[label]]
        elif label in piece:
            weights = along[label] @ coding
        else:
            weights = coding.mean(axis=0)
        axes = [len(rows) if other == label else 1 for other, rows in along.items()]
        block = block * weights.reshape(n_cells if label in cells else 1, *axes, -1, 1)
        block = block.reshape(*block.shape[:-2], 1, -1)  # the columns of an earlier variable vary faster
    return block.reshape(shape)


def _estimable_part(contrasts: Floats, space: RowSpace) -> Floats:
    """Orthonormal combinations of the rows; or the rows themselves, if all or nothing of them is estimable."""
    if space.contains(contrasts).all():
        return contrasts
    departures = contrasts @ space.null_space / space.slack / (np.abs(contrasts) / space.scales).max()
    axes, sizes, _ = np.linalg.svd(departures)
    rank = int((sizes > 1).sum())
    return contrasts if rank == len(contrasts) else axes[:, rank:].T @ contrasts


def _is_factor_of(label: str, column: str) -> bool:
    return label == column or bool(re.fullmatch(rf"(C|factor)\(`?{re.escape(column)}`?(,.*)?\)", label))


def _matrices(label: str, spec: ModelSpec, products: Sequence[list[Any]]) -> list[Floats]:
    """One variable's entry in `Coding.matrices`."""
    contrasts = spec.encoder_state[label][1].get("contrasts")
    if contrasts:
        order = _sorted_places(pd.Index(contrasts.levels))
        return [np.asarray(contrasts.get_coding_matrix(reduced), dtype=float)[order] for reduced in (False, True)]
    keys = {key for name in spec.column_names for key in re.findall(rf"(?:^|:){re.escape(label)}\[(.*?)\]", name)}
    reduced = [which for _, *parts in products for name, which in parts if name == label]
    if not any(reduced):
        return [np.eye(len(keys) or 1)]
    full = np.eye(len(keys) + all(reduced))  # a spline basis that sums to one is coded like a factor
    return [full, full[:, 1:]]


def _sorted_places(levels: pd.Index) -> Ints:
    """The order in which a saved fit holds a factor's coding, whatever order was declared."""
    ordered = pd.factorize(levels, sort=True)[1]
    by_number = find_schedule(pd.Series(ordered), ordered) if ordered.inferred_type == "string" else None
    return np.asarray(levels.get_indexer(ordered if by_number is None else by_number))
