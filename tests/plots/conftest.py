import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def visits():
    """Shuffled rows of 25 subjects, with gaps, missing responses and serial correlation."""
    rng = np.random.default_rng(4)
    data = pd.DataFrame({"id": np.repeat(np.arange(25), 6), "week": np.tile(np.arange(6), 25)})
    data["time"] = data["week"] + rng.uniform(0, 0.8, 150)
    data["date"] = pd.Timestamp("2021-03-01") + pd.to_timedelta(7 * data["week"] + data["id"], "D")
    data["arm"] = np.where(data["id"] % 2, "active", "control")
    data["label"] = "week " + (4 * data["week"]).astype(str)
    data["rater"], data["weight"], data["east"] = rng.integers(0, 5, 150), *rng.uniform(0.5, 2, (2, 150))
    drift = rng.normal(size=(25, 6)).cumsum(axis=1).ravel()
    data["y"] = 2 * rng.normal(size=25)[data["id"]] + rng.normal(size=5)[data["rater"]] / 2 + drift + data["week"]
    data.loc[rng.choice(150, 8, replace=False), "y"] = np.nan
    return data.sample(frac=0.9, random_state=1)
