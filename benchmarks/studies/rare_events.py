"""How often 95% intervals cover the truth, for rare events in 400 subjects × 3 visits under nested or crossed terms."""

import argparse
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd

import sparselmm

SUBJECTS, VISITS, OTHERS = 400, 3, 20
TRUTH = {"Intercept": -4.0, "active": 1.0}
SUBJECT_SD, OTHER_SD = 2.5, 0.5
DESIGNS = {"nested": "(1 | site/id)", "crossed": "(1 | id) + (1 | rater)"}
INTEGRALS = {"default": None, "nodes=1": 1}


def trial(design: str, seed: int) -> pd.DataFrame:
    """Subjects lie in 20 sites, or each visit is seen by one of 20 raters."""
    random = np.random.default_rng([seed, list(DESIGNS).index(design)])
    subject = np.repeat(np.arange(SUBJECTS), VISITS)
    rows = pd.DataFrame({"id": subject, "site": subject * OTHERS // SUBJECTS, "active": subject % 2})
    rows["rater"] = random.integers(0, OTHERS, len(rows))
    logit = TRUTH["Intercept"] + TRUTH["active"] * rows.active + random.normal(0, SUBJECT_SD, SUBJECTS)[subject]
    logit += random.normal(0, OTHER_SD, OTHERS)[rows.site if design == "nested" else rows.rater]
    return rows.assign(y=1 * (random.logistic(size=len(rows)) < logit))


def outcome(design: str, nodes: int | None, seed: int) -> list[float] | str:
    """Whether each interval covers, the intercept, and the subjects' variance; or the name of the error."""
    formula = f"y ~ active + {DESIGNS[design]}"
    try:
        fit = sparselmm.fit(formula, trial(design, seed), family="binomial", nodes=nodes, progress=False)
    except sparselmm.SparseLMMError as error:
        return type(error).__name__
    table, truth = fit.fixed_effects(), list(TRUTH.values())
    covers = (table.lower.values < truth) & (table.upper.values > truth)
    return [*covers, fit.coef[0].item(), fit.random_covariance("site:id" if design == "nested" else "id").item()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000, help="for each design")
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    print("| terms | integral | failed | intercept covered | treatment covered | median intercept | median variance |")
    print("| --- " * 7 + "|")
    with ProcessPoolExecutor(arguments.workers) as pool:
        for design in DESIGNS:
            for name, nodes in INTEGRALS.items():
                results = list(pool.map(partial(outcome, design, nodes), range(arguments.trials), chunksize=10))
                failures = Counter(one for one in results if isinstance(one, str))
                found = np.array([one for one in results if not isinstance(one, str)], float)
                cells = [design, name, ", ".join(f"{count} {error}" for error, count in failures.items()) or "0"]
                cells += [f"{share:.1%}" for share in found[:, :2].mean(axis=0)]
                cells += [f"{median:.2f}" for median in np.median(found[:, 2:], axis=0)]
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
