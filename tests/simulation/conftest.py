import numpy as np
import pytest
import xarray as xr


@pytest.fixture(scope="session")
def complete():
    """A two-arm trial on a grid, with an AR(1) over four visits."""
    random, visits = np.random.default_rng(1), np.arange(4)
    arm = np.arange(60) % 2
    y = random.multivariate_normal(visits / 2, 4 * 0.6 ** np.abs(visits[:, None] - visits), 60) + np.outer(arm, visits)
    variables = {
        "y": (("id", "week"), 20 + y),
        "arm": ("id", np.array(["A", "B"])[arm]),
        "age": ("id", random.normal(size=60)),
        "dose": ("week", [0.0, 1.0, 4.0, 2.0]),
        "x": (("id", "week"), random.normal(size=y.shape)),
    }
    return xr.Dataset(variables, {"id": 100 + np.arange(60), "week": visits})


@pytest.fixture(scope="session")
def trial(complete):
    """The same with a fifth of the responses missing, and all of the first subject's."""
    seen = np.random.default_rng(2).random(complete.y.shape) > 0.2
    seen[0] = False
    return complete.assign(y=complete.y.where(seen))
