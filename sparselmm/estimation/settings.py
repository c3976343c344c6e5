"""How a maximum is searched for, whatever the model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sparselmm.arrays import Floats
from sparselmm.covariance.model import CovarianceModel
from sparselmm.covariance.parameters import Parameters
from sparselmm.likelihood.observations import Observations
from sparselmm.likelihood.part import Source


@dataclass(frozen=True)
class Settings:
    solver: str
    start: Mapping[tuple[str, str], Any] | None  # an earlier fit's parameters
    tick: Callable[[], object]  # called at each evaluation
    # Where the design holds only a pilot of the rows, this gives all of them, laid out as the pilot's are.
    source: Callable[[Observations, CovarianceModel, str], Source] = Source.of

    def given(self, parameters: Parameters) -> Floats | None:
        return None if self.start is None else parameters.start_from(self.start)
