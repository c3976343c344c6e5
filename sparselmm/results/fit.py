"""The result of a fit."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from sparselmm.covariance.residual import Residual
from sparselmm.design import Design
from sparselmm.design.groups import Group, find_group, groups_of, subject_rows
from sparselmm.inference.contrasts import Options, contrast_table
from sparselmm.inference.posterior import Posterior
from sparselmm.inference.solution import GaussianSolution
from sparselmm.inference.tables import bounded_table
from sparselmm.results.labels import labelled, square, table
from sparselmm.results.matrix_model import MatrixModel, fitted_matrices
from sparselmm.results.report import Summary
from sparselmm.results.structures import fitted_structure
from sparselmm.results.summary import summarise


class Attempt(NamedTuple):
    """One residual covariance that was tried, and how that ended."""

    residual: str
    outcome: str  # "converged", "not identified" or "not converged"
    reason: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A fitted mixed model. It is immutable, and computes each result on first use.

    `print(fit)` gives the summary. Arrays are xarray objects; the second axis of a square matrix ends in `_2`.
    """

    _design: Design
    _residual: Residual
    _solution: GaussianSolution
    _options: Options
    solver: str
    """`"cholmod"` or `"superlu"`."""
    attempts: tuple[Attempt, ...] = field(default=())
    """The residual covariances that were tried, in order. The last is this fit's."""

    @property
    def formula(self) -> str:
        return self._design.formula

    @property
    def method(self) -> str:
        """`"reml"` or `"ml"`."""
        return "reml" if self._solution.restricted else "ml"

    @property
    def loglik(self) -> float:
        """The maximised log-likelihood, restricted under REML, with all its constants."""
        return self._solution.loglik

    @property
    def aic(self) -> float:
        """−2 loglik + 2k, where k counts the fixed effects and the covariance parameters."""
        return 2 * self._n_parameters - 2 * self.loglik

    @property
    def bic(self) -> float:
        """−2 loglik + k log(n_obs)."""
        return float(np.log(self.n_obs) * self._n_parameters - 2 * self.loglik)

    @property
    def n_obs(self) -> int:
        """The rows used."""
        return len(self._design.response)

    @property
    def n_covariance_parameters(self) -> int:
        """Those of G and R that were estimated: not held fixed, and informed by some pair of rows."""
        return int(self._solution.informed.sum())

    @property
    def converged(self) -> bool:
        """False only for the last iterate that a `ConvergenceError` holds."""
        return self._solution.maximum.converged

    @property
    def singular(self) -> bool:
        """Whether some G has lost rank: a variance is zero, or a correlation is ±1."""
        return self._solution.singular

    @property
    def coef(self) -> xr.DataArray:
        """The fixed effects, over `term`."""
        values = self._solution.basis.coefficients(self._solution.point.coefficients)
        return labelled(values, "coef", {"term": self._terms})

    @property
    def coef_covariance(self) -> xr.DataArray:
        """(XᵀV⁻¹X)⁻¹, over `term` and `term_2`."""
        basis = self._solution.basis.matrix
        return square(
            basis @ self._solution.point.coefficient_covariance @ basis.T, "coef_covariance", "term", self._terms
        )

    def fixed_effects(self, *, df: str | None = None, confidence: float | None = None) -> xr.Dataset:
        """`estimate`, `std_error`, `df`, `statistic`, `p_value`, `lower` and `upper`, over `term`."""
        options = self._options.overridden(df=df, confidence=confidence)
        found = contrast_table(self._solution, np.eye(len(self._terms)), options)
        return table(found._asdict(), {"term": self._terms}, df_method=options.df, confidence=options.confidence)

    def covariance_parameters(self, *, confidence: float | None = None) -> xr.Dataset:
        """The same table for the parameters of G and R, over `parameter`. Each interval stays in its range."""
        options, parameters = self._options.overridden(confidence=confidence), self._solution.model.parameters
        estimates = parameters.shown(self._solution.natural)
        errors = np.where(np.isnan(estimates), np.nan, self._solution.parameter_errors)
        found = bounded_table(estimates, errors, *parameters.limits, options.confidence)
        return table(found._asdict(), {"parameter": parameters.labels}, confidence=options.confidence)

    @property
    def residual_structure(self) -> Any:
        """R's structure, with the estimates as its attributes.

        With `by` it is a dict of structures by stratum. A sum or a product has them as its `parts`.
        """
        return fitted_structure(self._residual, self._design.axes, self._solution.model.owners, self._values)

    def random_covariance(self, group: str | None = None) -> xr.DataArray:
        """G, over `term` and `term_2`. The group may be left out where there is only one."""
        index, found = self._group(group)
        matrix = self._solution.model.effects[index].at(self._solution.natural).user_matrix
        return square(matrix, "random_covariance", "term", found.columns)

    def marginal_covariance(self, label: Any) -> xr.DataArray:
        """V over the fitted rows of the subject with this label."""
        rows = subject_rows(self._design, label)
        return square(
            self._solution.marginal_covariance(rows), "marginal_covariance", *self._design.rows.visit_labels(rows)
        )

    def random_effects(self, group: str | None = None) -> xr.Dataset:
        """The BLUPs, over the group and `term`.

        `std_error` is that of the prediction error, which includes β's; `conditional_sd` takes β as known.
        """
        found, posterior = self._posterior(group)
        errors = posterior.std_error(self._solution.point.coefficient_covariance)
        columns = {"estimate": posterior.mean, "std_error": errors, "conditional_sd": posterior.conditional_sd}
        return table(columns, {found.factor.name: found.factor.levels, "term": found.columns})

    def coefficients(self, group: str | None = None) -> xr.Dataset:
        """Each level's own line β + b, as `estimate` and `std_error` over the group and `term`."""
        found, posterior = self._posterior(group)
        terms = list(dict.fromkeys([*self._terms, *found.columns]))
        fixed, random = (np.eye(len(terms))[:, [terms.index(t) for t in own]] for own in (self._terms, found.columns))
        posterior = posterior.transformed(random)
        errors = posterior.std_error(self._solution.point.coefficient_covariance, fixed @ self._solution.basis.matrix)
        columns = {"estimate": posterior.mean + fixed @ self.coef.values, "std_error": errors}
        return table(columns, {found.factor.name: found.factor.levels, "term": terms})

    def fitted(self) -> xr.DataArray:
        """Xβ + Zb with any offset, on `obs` or on the grid, with NaN at the rows left out."""
        return self._design.rows.label(self._design.response - self._solution.residuals("response"), "fitted")

    def residuals(self, kind: str = "response") -> xr.DataArray:
        """Residuals, laid out as `fitted()` is.

        `"response"` is y − Xβ − Zb, and `"marginal"` y − Xβ. `"pearson"` divides the first by R's standard deviations,
        and `"normalized"` by R's Cholesky factor, with each block's rows in the order of their visits.
        """
        return self._design.rows.label(self._solution.residuals(kind), "residuals")

    def matrices(self) -> MatrixModel:
        """The model with X, Z, G and R at the estimates, over the fitted rows and in the data's units."""
        return fitted_matrices(self._design, self._solution, self.solver)

    def summary(self, *, df: str | None = None, confidence: float | None = None) -> Summary:
        """The summary, which prints as text and shows as a table in a notebook."""
        return summarise(self, self._options.overridden(df=df, confidence=confidence))

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @property
    def _terms(self) -> tuple[str, ...]:
        return self._design.fixed.columns

    @property
    def _n_parameters(self) -> int:
        return len(self._terms) + self.n_covariance_parameters

    @property
    def _values(self) -> dict[tuple[str, str], Any]:
        return self._solution.model.parameters.values(self._solution.natural)

    def _group(self, name: str | None) -> tuple[int, Group]:
        return find_group(groups_of(self._design.random), name)

    def _posterior(self, name: str | None) -> tuple[Group, Posterior]:
        index, group = self._group(name)
        return group, self._solution.posterior(index).transformed(self._solution.model.effects[index].standardiser)
