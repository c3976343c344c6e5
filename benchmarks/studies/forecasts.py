"""How often 95% forecast intervals hold the next response, under random lines and serial correlation."""

import argparse

import numpy as np
import pandas as pd

import sparselmm

SUBJECTS = (50, 200)
NEWCOMERS = 100
VISITS = 6
G = np.array([[1.5, 0.1], [0.1, 0.1]])
CASES = ("fitted subject", "new subject with a history", "new subject without one")


def cohort(subjects: int, random: np.random.Generator) -> pd.DataFrame:
    """Two to six visits at irregular times, drawn from the dense V. Each subject's last is to be forecast."""
    time = np.arange(VISITS) + random.uniform(0, 0.8, (subjects, VISITS))
    z = np.stack([np.ones_like(time), time], axis=-1)
    covariance = z @ G @ z.mT + 0.5 ** np.abs(time[:, :, None] - time[:, None])
    y = (np.linalg.cholesky(covariance) @ random.normal(size=(subjects, VISITS, 1)))[..., 0]
    last = random.integers(1, VISITS, subjects)
    subject, visit = np.nonzero(np.arange(VISITS) <= last[:, None])
    rows = pd.DataFrame({"id": subject, "arm": subject % 2, "time": time[subject, visit]})
    return rows.assign(y=2 + (0.5 - 0.2 * rows.arm) * rows.time + y[subject, visit], next=visit == last[subject])


def coverage(subjects: int, random: np.random.Generator) -> list[float]:
    """In one cohort, by case."""
    data = cohort(subjects + NEWCOMERS, random)
    fitted, past = data.id < subjects, ~data.next
    fit = sparselmm.fit(
        "y ~ time * arm + (1 + time | id)", data[fitted & past], residual="spatial_power(time | id)", progress=False
    )
    cases = [(data[fitted & ~past], None), (data[~fitted & ~past], data[~fitted & past]), (data[~fitted & ~past], None)]
    found = [(rows.y.to_numpy(), fit.forecast(rows, history)) for rows, history in cases]
    return [np.mean((forecast.lower.values <= y) & (y <= forecast.upper.values)) for y, forecast in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=250, help="for each number of subjects")
    cohorts = parser.parse_args().cohorts
    print("| fitted subjects | failed fits |", " | ".join(CASES), "|\n" + "| --- " * 5 + "|")
    for subjects in SUBJECTS:
        random, found = np.random.default_rng(subjects), []
        for _ in range(cohorts):
            try:
                found.append(coverage(subjects, random))
            except sparselmm.ConvergenceError:
                continue
        # Forecasts from one fit share its errors, so the Monte Carlo error is taken over cohorts.
        means, errors = 100 * np.mean(found, axis=0), 100 * np.std(found, axis=0, ddof=1) / np.sqrt(len(found))
        cells = (f"{mean:.1f} ± {error:.1f}" for mean, error in zip(means, errors, strict=True))
        print(f"| {subjects} | {cohorts - len(found)} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
