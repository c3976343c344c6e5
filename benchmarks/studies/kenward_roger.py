"""How often nominal 5% tests reject a true null hypothesis, in small two-arm trials with dropout."""

import argparse
from collections import Counter

import numpy as np
import pandas as pd

import sparselmm

SUBJECTS = (12, 30)
METHODS = ("kenward_roger", "satterthwaite", "asymptotic")
TESTS = ("last visit (t)", "all visits (F)")
VISITS = np.arange(3)
DEVIATIONS = 1 + 0.2 * VISITS
COVARIANCE = np.outer(DEVIATIONS, DEVIATIONS) * (0.3 + 0.7 * 0.5 ** np.abs(VISITS[:, None] - VISITS))


def trial(subjects: int, random: np.random.Generator) -> pd.DataFrame:
    """The arms do not differ. A high response makes a subject likelier to leave, so values are missing at random."""
    y = random.multivariate_normal(np.zeros(len(VISITS)), COVARIANCE, subjects, method="cholesky")
    stays = random.random((subjects, len(VISITS) - 1)) > 1 / (1 + np.exp(2 - 0.6 * y[:, :-1]))
    subject, visit = np.nonzero(np.c_[np.ones(subjects), stays.cumprod(axis=1)])
    return pd.DataFrame(
        {"id": subject, "visit": pd.Categorical(visit), "active": subject % 2, "y": y[subject, visit]},
    )


def p_values(data: pd.DataFrame) -> np.ndarray:
    """By test and method."""
    fit = sparselmm.fit("y ~ 0 + visit + visit:active", data, residual="unstructured(visit | id)", progress=False)
    if fit.coef.size < 2 * len(VISITS):
        raise sparselmm.InputError("An arm has nobody left at the last visit.")
    differences = np.eye(fit.coef.size)[len(VISITS) :]
    return np.array(
        [
            [fit.fixed_effects(df=method).p_value[-1] for method in METHODS],
            [fit.contrast(differences, joint=True, df=method).p_value for method in METHODS],
        ]
    )


def level(p: np.ndarray) -> str:
    """The percentage rejected with its Monte Carlo standard error, and how many fits gave no p-value."""
    given = p[~np.isnan(p)]
    share, missing = np.mean(given < 0.05), len(p) - len(given)
    error = np.sqrt(share * (1 - share) / len(given))
    return f"{100 * share:.1f} ± {100 * error:.1f}" + f" ({missing} without p)" * (missing > 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=800, help="for each number of subjects")
    trials = parser.parse_args().trials
    print("| subjects | dropout | failed fits | test |", " | ".join(METHODS), "|\n" + "| --- " * 7 + "|")
    for subjects in SUBJECTS:
        random, found, failures, completers = np.random.default_rng(subjects), [], Counter[str](), 0
        for _ in range(trials):
            data = trial(subjects, random)
            completers += (data.visit == VISITS[-1]).sum()
            try:
                found.append(p_values(data))
            except sparselmm.SparseLMMError as error:
                failures[type(error).__name__] += 1
        failed = ", ".join(f"{count} {name}" for name, count in failures.items()) or "0"
        for test, by_method in zip(TESTS, np.moveaxis(found, 0, -1), strict=True):
            cells = [str(subjects), f"{1 - completers / subjects / trials:.0%}", failed, test, *map(level, by_method)]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
