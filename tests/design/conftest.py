import numpy as np
import pandas as pd
import pytest

from sparselmm.design.axes import AxisRequest
from sparselmm.design.encoding import build_design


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
    """Builds `y ~ 1` with one residual structure."""

    def build(data, *coordinates, reads, group="id", by=None, needs_levels=False, stationary=True):
        request = AxisRequest("shape", coordinates, group, by, reads, needs_levels, stationary)
        return build_design("y ~ 1", data, axes=[request])

    return build
