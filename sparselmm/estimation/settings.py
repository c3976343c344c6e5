"""How a maximum is searched for, whatever the model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sparselmm.arrays import Floats
from sparselmm.covariance.parameters import Parameters


@dataclass(frozen=True)
class Settings:
    solver: str
    start: Mapping[tuple[str, str], Any] | None  # an earlier fit's parameters
    tick: Callable[[], object]  # called at each evaluation

    def given(self, parameters: Parameters) -> Floats | None:
        return None if self.start is None else parameters.start_from(self.start)
