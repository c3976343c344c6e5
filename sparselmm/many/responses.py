"""Fits one response after another, building a design only for a new set of observed rows."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xarray as xr

from sparselmm.arrays import Floats
from sparselmm.design import Design
from sparselmm.design.formulas.formula import parse_formula
from sparselmm.fitter import Fitter
from sparselmm.results.fit import Fit

_REMEMBERED = 16  # sets of observed rows


@dataclass(frozen=True)
class Responses:
    fitter: Fitter
    shared: xr.Dataset  # the variables that are the same for every response
    varying: Mapping[str, tuple[Hashable, ...]]  # the others, with the dimensions that one response leaves them
    context: Mapping[str, Any]
    _known: dict[bytes, tuple[list[Design], Fit]] = field(default_factory=dict, init=False)

    def data(self, values: Sequence[Floats]) -> xr.Dataset:
        return self.shared.assign(
            {name: (dims, own) for (name, dims), own in zip(self.varying.items(), values, strict=True)}
        )

    def fit(self, values: Sequence[Floats], whole: bool) -> Fit:
        """For one value of each varying variable. Unless `whole`, the fit's table may hold an earlier response."""
        plan, response = self.fitter.plan, parse_formula(self.fitter.plan.formula).response
        if list(self.varying) != list(response.names[:1]) or values[0].dtype.kind not in "fiub":
            return self.fitter.fit(plan.designs(self.data(values), self.context))
        column = values[0].astype(float).ravel()
        designs, like = self._known.get(key := np.packbits(np.isnan(column)).tobytes(), (None, None))
        # A transform, a family's checks and an infinite value are all the design's business.
        if designs is None or response.code or plan.family or np.any(np.abs(column) > 1e100):
            designs = plan.designs(self.data(values), self.context)
        else:
            designs = [self._refilled(design, column[design.rows.used], whole) for design in designs]
        fit = self.fitter.fit(designs, like=like)
        if like is None and len(self._known) < _REMEMBERED:
            self._known[key] = designs, fit
        return fit

    def fresh(self) -> "Responses":
        """With nothing remembered, since what is cannot be shared between threads."""
        return replace(self)

    @staticmethod
    def _refilled(design: Design, response: Floats, whole: bool) -> Design:
        design = design.with_response(response)
        return replace(design, table=design.table.assign(**{design.response_name: response})) if whole else design
