"""A fit's values for rows: those that it was fitted to, and new ones."""

import xarray as xr

from sparselmm.results.core import FitCore


class Predictions(FitCore):
    def fitted(self) -> xr.DataArray:
        """Xβ + Zb with any offset, through the inverse link, on `obs` or on the grid; NaN at the rows left out."""
        observed = self._design.response / (1 if self._design.trials is None else self._design.trials)
        return self._design.rows.label(observed - self._solution.residuals("response"), "fitted")

    def residuals(self, kind: str = "response") -> xr.DataArray:
        """Residuals, laid out as `fitted()` is.

        `"response"` is y − Xβ − Zb, and `"marginal"` y − Xβ. `"pearson"` divides the first by R's standard deviations,
        and `"normalized"` by R's Cholesky factor, with each block's rows in the order of their visits.
        """
        return self._design.rows.label(self._solution.residuals(kind), "residuals")
