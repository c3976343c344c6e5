"""A small trial with a response of each family."""

import numpy as np
import pandas as pd


def trial(seed=1, subjects=20, visits=4):
    random = np.random.default_rng(seed)
    who, t = np.divmod(np.arange(subjects * visits), visits)
    x, effect = random.normal(size=len(t)).round(2), random.normal(size=subjects)[who]
    return pd.DataFrame(
        {
            "id": who,
            "t": t,
            "x": x,
            "arm": np.where(who % 2, "B", "A"),
            "visit": [f"V{time}" for time in t],
            "date": pd.Timestamp("2020-01-10") + pd.to_timedelta(7 * t + who, "D"),
            "rater": random.integers(0, 5, len(t)),
            "w": random.integers(1, 4, len(t)),
            "y": (5 + effect + x + 0.3 * t + random.normal(size=len(t))).round(2),
            "count": random.poisson(np.exp(1 + effect / 2) * random.gamma(4, 1 / 4, len(t))),
            "event": random.binomial(1, 1 / (1 + np.exp(-effect))),
        }
    )


RESPONSES = {"gaussian": "y", "binomial": "event", "poisson": "count", "negative_binomial": "count"}
