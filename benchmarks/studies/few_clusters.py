"""How often a nominal 5% test rejects a true null hypothesis, in trials that randomise 8 to 12 clusters."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

import sparselmm

CLUSTERS = (8, 10, 12)
# The family, and the clusters' standard deviation on the scale of its link.
SETTINGS = (("binomial", 0.3), ("binomial", 0.7), ("poisson", 0.4), ("negative_binomial", 0.4), ("ordinal", 0.6))
METHODS = {
    "small_sample": {},
    "between_within": {"df": "between_within"},
    "asymptotic": {"df": "asymptotic"},
    "CR2": {"covariance": "bias_reduced"},
    "CR2, no random term": None,
}
SIZES = (15, 46)  # of a cluster, drawn uniformly


def trial(family: str, deviation: float, clusters: int, seed: int) -> pd.DataFrame:
    random = np.random.default_rng([seed, clusters, SETTINGS.index((family, deviation))])
    cluster = np.repeat(np.arange(clusters), random.integers(*SIZES, clusters))
    rows = pd.DataFrame({"cluster": cluster, "active": cluster % 2, "x": random.normal(size=len(cluster))})
    eta = 0.3 * rows.x.to_numpy() + random.normal(0, deviation, clusters)[cluster]
    if family in ("binomial", "ordinal"):
        thresholds = [0.7] if family == "binomial" else [-1, 0.2, 1.5]
        return rows.assign(y=np.searchsorted(thresholds, eta + random.logistic(size=len(eta))))
    rate = np.exp(0.5 + eta)
    return rows.assign(y=random.poisson(rate if family == "poisson" else random.gamma(2, rate / 2)))


def p_values(family: str, deviation: float, clusters: int, seed: int) -> list[float]:
    """By method; NaN where the fit fails."""
    fit = partial(sparselmm.fit, data=trial(family, deviation, clusters, seed), family=family, progress=False)
    try:
        mixed = fit("y ~ active + x + (1 | cluster)")
        plain = fit("y ~ active + x", covariance="bias_reduced", cluster="cluster")
    except sparselmm.SparseLMMError:
        return [np.nan] * len(METHODS)
    tables = (plain.fixed_effects() if one is None else mixed.fixed_effects(**one) for one in METHODS.values())
    return [table.p_value.sel(term="active").item() for table in tables]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000, help="for each setting and number of clusters")
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    print("| family | clusters' SD | clusters | failed |", " | ".join(METHODS), "|")
    print("| --- " * (4 + len(METHODS)) + "|")
    with ProcessPoolExecutor(arguments.workers) as pool:
        for setting, clusters in product(SETTINGS, CLUSTERS):
            p = np.array(list(pool.map(partial(p_values, *setting, clusters), range(arguments.trials), chunksize=20)))
            failed = np.isnan(p).any(axis=1)
            levels = [f"{100 * share:.1f}" for share in np.mean(p[~failed] < 0.05, axis=0)]
            print("|", " | ".join(map(str, [*setting, clusters, failed.sum(), *levels])), "|", flush=True)


if __name__ == "__main__":
    main()
