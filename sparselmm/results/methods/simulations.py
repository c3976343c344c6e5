"""What a fit can draw: new responses, refits of them, and the visits that were missed."""

from collections.abc import Callable
from typing import Any, Self

import xarray as xr
from formulaic.utils.context import capture_context

from sparselmm.results.core import FitCore
from sparselmm.results.draws import Seed, on_rows
from sparselmm.results.rows import imputing, resampling


class Simulations(FitCore):
    def simulate(self, n: int = 1, seed: Seed = None) -> xr.DataArray:
        """New responses at the estimates, with new random effects: over `draw`, and then laid out as `fitted()` is.

        They are on the scale of the formula's left side, so those of `log(y) ~ ...` are logarithms. A binomial
        response is a count of successes.
        """
        return on_rows(resampling.new_responses(self, n, seed), n, self._design.rows, self._design.response_name)

    def bootstrap(self, statistic: Callable[[Self], Any], n: int, seed: Seed = None, *, progress: bool = True) -> Any:
        """The parametric bootstrap: `statistic` of a refit to each response of `simulate(n, seed)`, over `draw`.

        The statistic may give a number, an array, a DataArray, a Dataset or a dict. A refit that fails gives NaN; the
        coordinate `status` says why, and the attribute `n_failed` counts them.
        """
        return resampling.bootstrap(self, statistic, n, seed, progress)

    def impute(self, n: int, seed: Seed = None, delta: Any = 0, *, progress: bool = True) -> xr.DataArray:
        """The whole (subject, visit) grid over `draw`, with missed responses drawn as if they were missing at random.

        Each draw has its own covariance parameters and β. The coordinate `imputed` marks the cells that were drawn,
        and `delta` is added to those alone: a number, a list of numbers, which become the dimension `delta`, or a
        DataArray on the subject, the visit and dimensions of its own. The responses and `delta` are on the scale of
        the formula's left side, so those of `log(y) ~ ...` are logarithms.
        """
        return imputing.impute(self, n, seed, delta, progress, capture_context(1))
