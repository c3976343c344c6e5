"""The result of a fit."""

from dataclasses import dataclass
from typing import Unpack

from sparselmm.inference.options import Overrides
from sparselmm.results.display.report import Summary
from sparselmm.results.display.summary import summarise
from sparselmm.results.methods.diagnostics import Diagnostics
from sparselmm.results.methods.saving import Saving
from sparselmm.results.methods.simulations import Simulations


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Saving, Diagnostics, Simulations):
    """A fitted mixed model. It is immutable, and computes each result on first use.

    `print(fit)` gives the summary. Arrays are xarray objects; the second axis of a square matrix ends in `_2`.
    """

    def summary(self, **options: Unpack[Overrides]) -> Summary:
        """The summary, which prints as text and shows as a table in a notebook."""
        return summarise(self, self._chosen(options))

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
