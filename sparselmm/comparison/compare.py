"""Fits side by side: information criteria and likelihood-ratio tests."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import special

from sparselmm.comparison.nesting import boundaries, family_boundaries, spans
from sparselmm.errors import InputError
from sparselmm.model.fitted import (
    FittedModel,
    RowsInMemory,
    count_parameters,
    criteria_of,
    design_of,
    fingerprint_of,
    loglik_of,
    n_covariance_parameters,
)
from sparselmm.outcomes import DISCRETE

_ROUNDING = 1e-3  # by which a larger model's maximum may seem lower
_MOST_INTEGRAL_ERROR = 0.25  # by which the errors of two kinds of integral may differ, in their log-likelihoods
_NO_GAIN = 1e-8  # a gain in log-likelihood up to this counts as zero
_SAME_COLUMN = 1e-8  # the share of its length by which a column of two R factors may differ


def compare(*fits: FittedModel) -> xr.Dataset:
    """Information criteria over `model`, and a likelihood-ratio test of each fit against the one before it.

    Either of the two may be the larger. `reference` names the distribution that gave `p_value`, or says why there is
    none. REML fits may code the same fixed effects differently; their figures are then those of the first's coding.
    Fits without their rows, from a file or on Dask, get criteria and no test, and must read the same columns.

    Raises:
        InputError: The likelihoods are not comparable.
    """
    _refuse_incomparable(fits)
    first = fits[0].model
    # A restricted likelihood depends on how X is coded, by a constant. These shifts lead to the first fit's coding.
    shifts = np.array([first.restricted * (fit.model.basis.logdet - first.basis.logdet) for fit in fits])
    logliks = shifts + [loglik_of(fit) for fit in fits]
    tests = [RatioTest()]  # the first fit has none before it
    for (earlier, later), gain in zip(pairwise(fits), np.diff(logliks), strict=True):
        tests.append(_test(earlier, later, gain))
    columns = {
        "n_parameters": [count_parameters(fit) for fit in fits],
        "n_covariance_parameters": [n_covariance_parameters(fit) for fit in fits],
        "loglik": logliks,
        "aic": [criteria_of(fit)[0] for fit in fits] - 2 * shifts,
        "bic": [criteria_of(fit)[1] for fit in fits] - 2 * shifts,
        **dict(zip(RatioTest._fields, zip(*tests, strict=True), strict=True)),
    }
    labels = {
        "model": np.arange(len(fits)),
        "formula": ("model", [fit.model.specification.formula_text for fit in fits]),
        "residual": ("model", [str(fit.model.residual or _family_with_parts(fit)) for fit in fits]),
    }
    variables = {name: ("model", np.array(values)) for name, values in columns.items()}
    return xr.Dataset(variables, labels, {"method": first.method, "n_obs": first.metadata.n_obs})


def _family_with_parts(fit: FittedModel) -> str:
    parts = (f"{part.name}={part.text!r}" for part in fit.model.specification.parts)
    return ", ".join([fit.model.family.name, *parts])


class RatioTest(NamedTuple):
    statistic: float = np.nan
    df: float = np.nan
    p_value: float = np.nan
    reference: str = ""


NOT_NESTED = RatioTest(reference="not nested")


def _test(smaller: FittedModel, larger: FittedModel, gain: float) -> RatioTest:
    if _lack_rows(smaller, larger):
        return RatioTest(reference="a test needs the rows")
    if count_parameters(smaller) > count_parameters(larger):
        smaller, larger, gain = larger, smaller, -gain
    df = count_parameters(larger) - count_parameters(smaller)
    of_family = family_boundaries(smaller, larger)
    if not df or of_family is None:
        return NOT_NESTED
    with np.errstate(all="ignore"):
        limits = boundaries(smaller, larger) if _mean_within(smaller, larger) else None
    if limits is None:
        return NOT_NESTED
    return ratio_test(gain, df, limits + of_family)


def _mean_within(smaller: FittedModel, larger: FittedModel) -> bool:
    """Whether every mean of the smaller model, offset included, is one of the larger's."""
    designs = design_of(smaller), design_of(larger)
    ours, theirs = (np.zeros(len(design)) if design.offset is None else design.offset for design in designs)
    columns = designs[0].x @ smaller.model.basis.matrix
    return spans(larger, np.column_stack([columns, ours - theirs]))


def _refuse_incomparable(fits: tuple[FittedModel, ...]) -> None:
    if len(fits) < 2 or not all(isinstance(fit, FittedModel) for fit in fits):
        raise InputError("compare takes two or more fits, as in compare(smaller, larger) or compare(*fits).")
    for number, fit in enumerate(fits):
        if not fit.estimates.converged:
            raise InputError(f"Fit {number} did not converge, so its likelihood is no maximum. Leave it out.")
        fault = _difference(fits[0], fit) if number else None
        if fault:
            raise InputError(f"Fits 0 and {number} {fault}")
    integrals = [fit.estimates for fit in fits if fit.model.metadata.groups and fit.estimates.nodes]
    nodes = sorted({estimates.nodes or 0 for estimates in integrals})
    # Integrals that were each found to be accurate agree. Others differ by their errors.
    errors = [estimates.quadrature_error for estimates in integrals]
    measured = [error.laplace_loglik or 0 for error in errors if error]
    if len(nodes) > 1 and (len(measured) < len(errors) or np.ptp(measured) > _MOST_INTEGRAL_ERROR):
        raise InputError(
            f"These likelihoods are different approximations, with nodes={' and '.join(map(str, nodes))} (1 is "
            f"Laplace's), so their difference includes their errors. Refit them all with nodes={nodes[0]}."
        )


def _lack_rows(*fits: FittedModel) -> bool:
    return not all(isinstance(fit.rows, RowsInMemory) for fit in fits)


def _recorded_alike(first: FittedModel, other: FittedModel) -> bool:
    """Whether what two fits have recorded of their rows shows that their likelihoods are of the same data."""
    ours, theirs = first.model.specification, other.model.specification
    response = ours.formula.response
    if response.label != theirs.formula.response.label or (ours.trials, ours.censored) != (
        theirs.trials,
        theirs.censored,
    ):
        return False
    # The caller's function or constant may have differed between the fits, and no fingerprint would show it.
    if {*response.names, *response.functions} & {*ours.borrowed.names, *theirs.borrowed.names}:
        return False
    if first.model.restricted and not _same_fixed_design(first, other):
        return False
    return fingerprint_of(first) == fingerprint_of(other)


def _same_fixed_design(first: FittedModel, other: FittedModel) -> bool:
    """By the names of X's columns and the offsets, and by the cross-products of X and y."""
    if (
        first.model.metadata.columns != other.model.metadata.columns
        or first.model.specification.formula.offsets != other.model.specification.formula.offsets
    ):
        return False
    ours, theirs = first.model.metadata.r_factor, other.model.metadata.r_factor
    return bool(np.all(np.abs(ours - theirs) <= _SAME_COLUMN * np.linalg.norm(ours, axis=0)))


def _difference(first: FittedModel, other: FittedModel) -> str | None:
    """What keeps two likelihoods from being of the same data, with its cure."""
    family, other_family = first.model.family, other.model.family
    both_continuous = family.outcome not in DISCRETE and other_family.outcome not in DISCRETE
    if family.outcome != other_family.outcome and not both_continuous:
        return f"are of different families, {family.name} and {other_family.name}. Keep to one kind of response."
    if first.model.method != other.model.method:
        return "mix REML and ML, which are likelihoods of different things. Refit with method='ml'."
    if _lack_rows(first, other) and _recorded_alike(first, other):
        return None
    ours, theirs = design_of(first), design_of(other)  # a fit without rows now says how to get them
    same_table = ours.rows.shape == theirs.rows.shape
    if len(ours) != len(theirs) or (same_table and not np.array_equal(ours.rows.used, theirs.rows.used)):
        return (
            f"use different rows, {len(ours):,} and {len(theirs):,} of them. Drop the rows that have a missing "
            "value in any of the models' columns, and refit."
        )
    trials = [np.ones(len(design)) if design.trials is None else design.trials for design in (ours, theirs)]
    if not np.array_equal(ours.response, theirs.response) or np.any(trials[0] != trials[1]):
        return (
            f"have different responses or rows: the values of {ours.response_name!r} and {theirs.response_name!r}, "
            "or their trials, differ. Fit one response, from one table in one order."
        )
    censored = [np.zeros(len(design)) if design.censored is None else design.censored for design in (ours, theirs)]
    if np.any(censored[0] != censored[1]):
        return "censor different rows, so their likelihoods are of different things. Give both the same censored=."
    if first.model.restricted and not (_mean_within(first, other) and _mean_within(other, first)):
        return (
            "have different fixed designs, so their REML likelihoods are of different contrasts. "
            "Refit with method='ml', or test the terms with anova() or contrast()."
        )
    return None


def ratio_test(gain: float, df: int, boundaries: int) -> RatioTest:
    """For a gain in log-likelihood from `df` more parameters, with the null hypothesis on so many of their limits.

    On one limit the estimate would fall outside half of the time, and is then held on it (Self and Liang, 1987).
    """
    if gain < -_ROUNDING:
        return RatioTest(reference="the larger model fits worse")
    statistic = 2 * gain if gain > _NO_GAIN else 0.0
    if boundaries != 1:
        caveat = ", ignoring boundaries" if boundaries > 1 else ""
        return RatioTest(statistic, df, _tail(df, statistic), f"χ²({df}){caveat}")
    p_value = (_tail(df - 1, statistic) + _tail(df, statistic)) / 2
    return RatioTest(statistic, df, p_value, f"½χ²({df - 1}) + ½χ²({df})")


def _tail(df: int, statistic: float) -> float:
    if not df:  # χ²(0) is a point mass at zero
        return 1.0 if statistic == 0 else 0.0
    return float(special.chdtrc(df, statistic))
