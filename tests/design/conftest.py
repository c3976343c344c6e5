import numpy as np
import pandas as pd
import pytest
from design.summaries import summary_of

from sparselmm.design.axes import AxisRequest


@pytest.fixture
def cohort():
    """Six subjects at four visits, in subject order."""
    rng = np.random.default_rng(1)
    return pd.DataFrame(
        {
            "id": np.repeat([11, 12, 13, 14, 15, 16], 4),
            "visit": np.tile(["V1", "V2", "V3", "V10"], 6),
            "week": np.tile([0, 4, 12, 100], 6),
            "arm": np.repeat(["A", "B"], 12),
            "x": rng.integers(1, 200, 24) / 8,
            "y": rng.normal(size=24),
        }
    )


@pytest.fixture
def on_axis():
    """Summarises `y ~ 1` with one residual structure."""

    def summarise(data, *coordinates, reads, group="id", by=None, needs_levels=False, stationary=True):
        request = AxisRequest("shape", coordinates, group, by, reads, needs_levels, stationary)
        return summary_of("y ~ 1", data, axes=[request])

    return summarise
