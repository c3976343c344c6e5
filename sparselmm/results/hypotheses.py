"""A fit's tables and tests of the fixed effects."""

from typing import Unpack

import numpy as np
import xarray as xr

from sparselmm.errors import InputError
from sparselmm.inference.gaussian import GaussianSolution
from sparselmm.inference.options import Overrides
from sparselmm.results.core import FitCore
from sparselmm.results.labels import table


class Hypotheses(FitCore):
    def fixed_effects(self, **options: Unpack[Overrides]) -> xr.Dataset:
        """`estimate`, `std_error`, `df`, `statistic`, `p_value`, `lower` and `upper`, over `term`.

        Like every table and test, it takes `df`, `information`, `covariance`, `cluster` and `confidence` as `fit` does,
        and records them in its `attrs`.
        """
        chosen = self._chosen(options)
        found = self._sampling(chosen).table(np.eye(len(self._terms)), chosen.confidence)
        return table(found._asdict(), {"term": self._terms}, **chosen.record)

    def ratios(self, *, confidence: float | None = None) -> xr.Dataset:
        """exp(β) as `estimate`, with `lower`, `upper` and `p_value`: odds, hazard or rate ratios, by the link."""
        link = None if isinstance(self._solution, GaussianSolution) else self._solution.family.link
        if link is None or link.ratio is None:
            raise InputError("exp(β) is a ratio only under a logit, cloglog or log link. Use fixed_effects().")
        found = self.fixed_effects(confidence=confidence)
        with np.errstate(over="ignore"):
            ratios = found[["estimate", "lower", "upper"]].map(np.exp)
        return ratios.assign(p_value=found["p_value"]).assign_attrs(found.attrs, kind=link.ratio)
