"""Fit one case with sparselmm, and judge that fit by the dense likelihood."""

import time
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

import sparselmm
from benchmarks.studies.campaign.cases import Case
from benchmarks.studies.campaign.search import Maximum, climb

RIGHT, LOW, WRONG_VALUE, REFUSED = "right", "LOW", "WRONG VALUE", "REFUSED"
NO_MAXIMUM_REFUSED, NO_MAXIMUM_FITTED = "no maximum, refused", "no maximum, fitted"
FAILURES = (LOW, WRONG_VALUE, REFUSED)

_BELOW = 0.01  # how far a fit may lie below the dense maximum
_APART = 1e-3  # how far the two log-likelihoods may differ at one point, beyond the dense one's rounding
_SHIFTED = 0.01  # how far the coefficients may differ there, in standard errors


class Estimates(NamedTuple):
    loglik: float
    coefficients: pd.Series
    others: pd.Series  # the covariance parameters, and the family's


class Verdict(NamedTuple):
    name: str
    detail: str
    seconds: float  # of CPU, in sparselmm
    lead: float = 0.0  # over the dense search's own maximum


def _fit(case: Case) -> Estimates:
    data = case.table
    if case.entry == "fit_many":
        # The case's response comes second, so that it meets whatever the first leaves behind.
        y = data["y"].to_numpy()
        first = np.roll(y, 7) if "trials" not in case.options else data["trials"].to_numpy() - y
        if "censored" in case.options:  # the sides belong to the rows
            first = 2 * y + 1
        dataset = xr.Dataset({name: ("row", data[name].to_numpy()) for name in data})
        dataset["y"] = ("response", "row"), [first, y]
        found = sparselmm.fit_many(case.formula, dataset, "response", progress=False, **case.options).isel(response=1)
        if (status := found["status"].item()) != "ok":
            raise sparselmm.SparseLMMError(status)
        others = found["covariance_parameters"].to_series()
        if parts := _parts(case.options):  # which fit_many does not report, so a single fit supplies them
            single = _estimates(case, data).others
            others = pd.concat([others, single[single.index.str.startswith(tuple(parts))]])
        return Estimates(found["loglik"].item(), found["estimate"].to_series(), others)
    if case.entry == "dask":
        import dask.dataframe  # slow to import

        with dask.config.set(scheduler="synchronous"):
            return _estimates(case, dask.dataframe.from_pandas(data, npartitions=3))
    return _estimates(case, data)


def _parts(options: dict) -> list[str]:
    """The estimates that have a table of their own."""
    stated = {
        "threshold": options.get("family") == "ordinal",
        "zero": "zero_inflation" in options or "hurdle" in options,
        "dispersion": "dispersion" in options and ("family" in options or "censored" in options),
    }
    return [part for part in stated if stated[part]]


def _estimates(case: Case, data) -> Estimates:
    fit = sparselmm.fit(case.formula, data, progress=False, **case.options)
    tables = {"": fit.covariance_parameters()}
    for part in _parts(case.options):
        tables[f"{part}: "] = fit.thresholds() if part == "threshold" else fit.fixed_effects(part=part)
    others = pd.concat([table["estimate"].to_series().add_prefix(prefix) for prefix, table in tables.items()])
    return Estimates(fit.loglik, fit.coef.to_series(), others)


def judge(case: Case, dense: Maximum) -> Verdict:
    started = time.process_time()
    try:
        ours = _fit(case)
    except Exception as error:
        message = " ".join(f"{type(error).__name__}: {error}".split())[:160]
        return Verdict(REFUSED if dense.exists else NO_MAXIMUM_REFUSED, message, time.process_time() - started)
    seconds = time.process_time() - started
    if not dense.exists:
        return Verdict(NO_MAXIMUM_FITTED, f"{ours.loglik - dense.loglik:+.3f} from the best regular peak", seconds)
    with np.errstate(all="ignore"):
        return Verdict(*_compare(case, ours, dense), seconds, ours.loglik - dense.loglik)


def _compare(case: Case, ours: Estimates, dense: Maximum) -> tuple[str, str]:
    if dense.loglik - ours.loglik > _BELOW + case.allowance:
        return LOW, f"by {dense.loglik - ours.loglik:.3f}"
    likelihood = case.likelihood()
    coefficients = np.r_[
        ours.coefficients.get("Intercept", np.nan), ours.coefficients[case.fixed[1:]]
    ]  # ordinal has none
    try:
        there = likelihood.compare(coefficients, ours.others)
    except np.linalg.LinAlgError:  # only the heights can be compared
        if ours.loglik - dense.loglik < _BELOW:
            return RIGHT, ""
        return WRONG_VALUE, f"{ours.loglik - dense.loglik:.3f} above the dense maximum, where V is singular to rounding"
    if not abs(ours.loglik - there.loglik) <= _APART + there.rounding + case.allowance:
        return WRONG_VALUE, f"loglik {ours.loglik - there.loglik:+.4f} from the dense one at the same estimates"
    if not there.shift <= _SHIFTED + there.rounding:
        return WRONG_VALUE, f"coefficients {there.shift:.3f} standard errors from the dense ones"
    polished, free = climb(likelihood, there.free)
    if polished - ours.loglik > _BELOW + there.rounding + case.allowance and not likelihood.degenerate(free):
        return LOW, f"by {polished - ours.loglik:.3f}, climbing on from the estimates"
    return RIGHT, ""
