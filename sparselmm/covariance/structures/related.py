"""Structures over the user's labels: a known matrix, a pedigree, and a conditional autoregression on a map."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.kinds import Interval, Variance
from sparselmm.covariance.labelled import LabelledMatrix, Labels
from sparselmm.covariance.pedigrees import FamilyTree
from sparselmm.covariance.points import Points
from sparselmm.covariance.settings import Setting
from sparselmm.covariance.structure import CovarianceStructure, declared, name_of, register
from sparselmm.errors import InputError
from sparselmm.linalg.patterns import factorise
from sparselmm.linalg.solvers import Factorisation, NotPositiveDefinite, choose_solver
from sparselmm.messages import few

_SOLVED_ENTRIES = 2**22  # of the covariance's columns at a time
# A matrix whose correlations were rounded by this much may have a negative eigenvalue of √k times it.
_ROUNDED = 1e-6
_LARGEST_INFLATION = 1e12  # of a variance over its conditional one, beyond which a precision is singular
_INTRINSIC = 1 - 1e-6  # at ρ = 1 the precision is singular; this is as near as rounding allows


class PrecisionStructure(CovarianceStructure):
    """A structure that is defined by a sparse precision matrix. Write `precision`, and perhaps `labels`.

    A fit factorises that matrix and never inverts it, unless an option, a sum or a product asks for the covariance.
    """

    reads = "names"

    @property
    def has_precision(self) -> bool:
        return True

    @property
    def labels(self) -> Sequence[Any]:
        """Those of the precision's rows and columns, in order. By default they are a `LabelledMatrix` setting's."""
        labels = super().labels
        if labels is None:
            raise InputError(f"{type(self).__name__} needs its matrix, or a `labels` property that names its rows.")
        return labels

    @abstractmethod
    def precision(self) -> Any:
        """The inverse of the covariance over all the `labels`, as a SciPy sparse matrix."""

    def places(self, labels: Any) -> Ints:
        """Where each of an array of labels stands among `labels`. One that is not there is refused."""
        return Labels(self.labels, name_of(type(self))).places(labels)

    def covariance(self, points: Points) -> Floats:
        places = self.places(points.label)
        scale, factor, is_diagonal = self._factorised
        if places.shape[1] == 1:
            return scale * factor.inverse()[is_diagonal][places][..., None]
        size = len(self.labels)
        covariance = np.empty(points.shape)
        distinct, columns = np.unique(places, return_inverse=True)
        columns = columns.reshape(places.shape)
        step = max(_SOLVED_ENTRIES // size, 1)
        for first in range(0, len(distinct), step):
            solved = factor.solve(1.0 * (np.arange(size)[:, None] == distinct[first : first + step]))
            block, row = np.nonzero((columns >= first) & (columns < first + step))
            covariance[block, row] = solved[places[block], columns[block, row, None] - first]
        return scale * covariance

    def without_scale(self) -> tuple[float, Self]:
        """Its one variance, which may be zero, and the structure with a variance of 1."""
        variances = [name for name, kind in declared(type(self), Variance).items() if not kind.needs_levels]
        if len(variances) != 1:
            return 1.0, self
        return getattr(self, variances[0]), self.replace(**{variances[0]: 1.0})

    @cached_property
    def _factorised(self) -> tuple[float, Factorisation, Any]:
        """The scale; the factor of the precision without it; and which of its entries are on the diagonal."""
        scale, unscaled = self.without_scale()
        matrix = sparse.csr_array(unscaled.precision()).tocoo()
        return scale, factorise(matrix, choose_solver(None)), matrix.row == matrix.col


def _covariance_matrix(given: Any) -> LabelledMatrix:
    matrix = LabelledMatrix(given)
    diagonal = matrix.values.diagonal()
    slack = _ROUNDED * np.sqrt(len(diagonal)) * np.where(diagonal > 0, diagonal, _ROUNDED * diagonal.max())
    try:
        if sparse.issparse(matrix.values):
            factorise(matrix.values + sparse.diags_array(slack), choose_solver(None))
        else:
            np.linalg.cholesky(matrix.values + np.diag(slack))
    except (NotPositiveDefinite, np.linalg.LinAlgError):
        raise InputError(
            "The matrix is indefinite: it has a negative eigenvalue, which no covariance has. Check that it holds "
            "covariances and not distances. If its entries were rounded, add a little to its diagonal."
        ) from None
    return matrix


def _precision_matrix(given: Any) -> LabelledMatrix:
    matrix = LabelledMatrix(given)
    matrix.values = sparse.csr_array(matrix.values)
    diagonal = matrix.values.diagonal()
    try:
        factor = factorise(matrix.values, choose_solver(None))
        probe = np.sqrt(diagonal) * np.random.default_rng(0).uniform(0.5, 1.5, len(diagonal))
        if not np.abs(np.sqrt(diagonal) * factor.solve(probe[:, None])[:, 0]).max() < _LARGEST_INFLATION:
            raise NotPositiveDefinite
    except NotPositiveDefinite:
        raise InputError(
            "The matrix is indefinite or singular, and a precision must be positive definite. For neighbours on a "
            "map use car(label, adjacency=W). A singular covariance goes in covariance=."
        ) from None
    return matrix


@register("known")
class Known(PrecisionStructure):
    """cov(i, j) = variance * A[label of i, label of j], where `covariance=` gives A or `precision=` its inverse"""

    variance = Variance()
    matrix = Setting(prepare=_covariance_matrix, keyword="covariance")
    inverse = Setting(prepare=_precision_matrix, keyword="precision")

    @property
    def has_precision(self) -> bool:
        return self.inverse is not None

    @property
    def _given(self) -> LabelledMatrix:
        if (self.matrix is None) == (self.inverse is None):
            raise InputError("known takes either covariance= or precision=, as in known(line, covariance=K).")
        return self.inverse if self.has_precision else self.matrix

    @property
    def labels(self) -> Sequence[Any]:
        return self._given.labels

    def places(self, labels: Any) -> Ints:
        return self._given.places(labels)

    def blocks(self, labels: Sequence[Any]) -> Ints | None:
        return None if self.has_precision else self._given.blocks(labels)

    def precision(self) -> Any:
        return self._given.values / self.variance

    def covariance(self, points: Points) -> Floats:
        return super().covariance(points) if self.has_precision else self.variance * self._given.at(points.label)

    def derivatives(self, points: Points) -> dict[str, Floats]:
        return {"variance": self.replace(variance=1.0).covariance(points)}


@register("pedigree")
class Pedigree(PrecisionStructure):
    """cov(i, j) = variance * the additive relationship of i and j, with inbreeding"""

    variance = Variance()
    parents = Setting(prepare=FamilyTree)

    @property
    def note(self) -> str:
        return self._tree.note

    @property
    def _tree(self) -> FamilyTree:
        if self.parents is None:
            raise InputError("pedigree needs a table of individual, sire and dam, as in pedigree(id, parents=table).")
        return self.parents

    @property
    def labels(self) -> Sequence[Any]:
        return self._tree.labels.values  # type: ignore[return-value]

    def places(self, labels: Any) -> Ints:
        return self._tree.labels.places(labels)

    def precision(self) -> Any:
        return self._tree.precision / self.variance

    def covariance(self, points: Points) -> Floats:
        if points.shape[1] == 1:
            return self.variance * (1 + self._tree.inbreeding[self.places(points.label)])[..., None]
        return super().covariance(points)


def _adjacency_matrix(given: Any) -> LabelledMatrix:
    matrix = LabelledMatrix(given)
    matrix.values = weights = sparse.csr_array(matrix.values)
    labels = np.asarray(matrix.labels)
    if weights.min() < 0:
        raise InputError("The matrix has negative entries. Give 1, or a positive weight, for each pair of neighbours.")
    if weights.diagonal().any():
        raise InputError(f"{few(labels[weights.diagonal() > 0])} are their own neighbours. Set the diagonal to zero.")
    if len(islands := labels[weights.sum(axis=1) == 0]):
        raise InputError(
            f"The regions {few(islands)} have no neighbours, so car would give them infinite variance. "
            "Join each to its nearest region, or leave it out of the matrix and the data."
        )
    return matrix


@register("car")
class CAR(PrecisionStructure):
    """cov = variance * (D - rho W)⁻¹, for the adjacency W and its row sums D (Besag, 1974)"""

    variance = Variance()
    rho = Interval(-_INTRINSIC, _INTRINSIC, 0.8, -0.4)
    adjacency = Setting(prepare=_adjacency_matrix)

    @property
    def _map(self) -> LabelledMatrix:
        if self.adjacency is None:
            raise InputError("car needs the matrix of neighbours, as in car(region, adjacency=W).")
        return self.adjacency

    @property
    def labels(self) -> Sequence[Any]:
        return self._map.labels

    def places(self, labels: Any) -> Ints:
        return self._map.places(labels)

    def precision(self) -> Any:
        weights = self._map.values
        return (sparse.diags_array(weights.sum(axis=1)) - self.rho * weights) / self.variance
