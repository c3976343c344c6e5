"""The bias and coverage of a treatment effect at the last visit, under three mechanisms of dropout."""

import argparse

import numpy as np
import xarray as xr
from scipy.special import stdtrit

import sparselmm
from sparselmm.missing import MAR, MCAR, MNAR, remove

SUBJECTS, IMPUTATIONS, EFFECT = 120, 10, -1.0
VISITS = np.arange(3)
DEVIATIONS = 1 + 0.2 * VISITS
COVARIANCE = np.outer(DEVIATIONS, DEVIATIONS) * (0.3 + 0.7 * 0.5 ** np.abs(VISITS[:, None] - VISITS))
MECHANISMS = {"MCAR": MCAR(0.2), "MAR": MAR(0.17, slope=1.5), "MNAR": MNAR(0.17, slope=1.5)}
ANALYSES = ("completers", "likelihood", "imputation")
ACTIVE = np.arange(SUBJECTS) % 2


def trial(random: np.random.Generator) -> xr.Dataset:
    """High responses are bad, and the active arm's fall to `EFFECT`."""
    y = random.multivariate_normal(0 * VISITS, COVARIANCE, SUBJECTS, method="cholesky")
    y += np.outer(ACTIVE, EFFECT * (VISITS + 1) / len(VISITS))
    return xr.Dataset({"y": (("id", "visit"), y), "active": ("id", ACTIVE)}, {"visit": VISITS})


def t_test(y: np.ndarray) -> xr.Dataset:
    """The two-sample comparison of each row of (draws, subjects), over the subjects that have a value."""
    arms = y[:, ACTIVE == 1], y[:, ACTIVE == 0]
    sizes = np.isfinite(arms).sum(axis=2)
    df = sizes.sum(axis=0) - 2
    variance = (sizes * np.nanvar(arms, axis=2)).sum(axis=0) / df * (1 / sizes).sum(axis=0)
    columns = {"estimate": np.subtract(*np.nanmean(arms, axis=2)), "std_error": np.sqrt(variance), "df": df}
    return xr.Dataset({name: ("draw", values) for name, values in columns.items()})


def analyses(data: xr.Dataset, random: np.random.Generator) -> list[list[float]]:
    """By analysis: the estimate, its standard error and its degrees of freedom."""
    formula = "y ~ 0 + factor(visit) + factor(visit):active"
    fit = sparselmm.fit(formula, data, residual="unstructured(visit | id)", progress=False)
    completed = fit.impute(IMPUTATIONS, seed=random, progress=False)
    tables = (
        t_test(data.y.values[None, :, -1]),
        fit.fixed_effects().isel(term=-1),
        sparselmm.pool(t_test(completed.values[..., -1])),
    )
    return [[table[name].item() for name in ("estimate", "std_error", "df")] for table in tables]


def with_error(values: np.ndarray, digits: int) -> str:
    return f"{values.mean():.{digits}f} ± {values.std(ddof=1) / np.sqrt(len(values)):.{digits}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400, help="for each mechanism")
    trials = parser.parse_args().trials
    columns = ["mechanism", "dropout", "analysis", "bias", "less likelihood", "SD", "mean SE", "coverage (%)"]
    print("|", " | ".join(columns), "|\n" + "| --- " * len(columns) + "|")
    for seed, (name, mechanism) in enumerate(MECHANISMS.items()):
        random, found, lost = np.random.default_rng(seed), [], []
        for _ in range(trials):
            data = remove(trial(random), mechanism, "y", dropout=True, seed=random)
            found.append(analyses(data, random))
            lost.append(np.isnan(data.y.values[:, -1]).mean())
        by_analysis = dict(zip(ANALYSES, np.moveaxis(found, 0, -1), strict=True))
        for analysis, (estimate, error, df) in by_analysis.items():
            covered = np.abs(estimate - EFFECT) < stdtrit(df, 0.975) * error
            gap = "" if analysis == "likelihood" else with_error(estimate - by_analysis["likelihood"][0], 3)
            cells = [name, f"{np.mean(lost):.0%}", analysis, with_error(estimate - EFFECT, 3), gap]
            cells += [f"{estimate.std(ddof=1):.3f}", f"{error.mean():.3f}", with_error(100 * covered, 1)]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
