"""Fits side by side: information criteria and likelihood-ratio tests."""

from itertools import pairwise

import numpy as np
import xarray as xr

from sparselmm.absent import Absent
from sparselmm.errors import InputError
from sparselmm.inference.assessment.likelihood_ratio import NOT_NESTED, RatioTest, ratio_test
from sparselmm.inference.assessment.nesting import boundaries, spans
from sparselmm.inference.solutions.generalised import GeneralisedSolution
from sparselmm.results.fit import Fit


def compare(*fits: Fit) -> xr.Dataset:
    """Information criteria over `model`, and a likelihood-ratio test of each fit against the one before it.

    Either of the two may be the larger. `reference` names the distribution that gave `p_value`, or says why there is
    none. REML fits may code the same fixed effects differently; their figures are then those of the first's coding.
    Fits without their rows, from a file or on Dask, get criteria and no test, and must read the same columns.

    Raises:
        InputError: The likelihoods are not comparable.
    """
    _refuse_incomparable(fits)
    first = fits[0]._solution
    shifts = np.array([first.restricted * (fit._solution.basis.logdet - first.basis.logdet) for fit in fits])
    logliks = shifts + [fit.loglik for fit in fits]
    tests = [RatioTest(), *(_test(*pair, gain) for pair, gain in zip(pairwise(fits), np.diff(logliks), strict=True))]
    columns = {
        "n_parameters": [fit._n_parameters for fit in fits],
        "n_covariance_parameters": [fit.n_covariance_parameters for fit in fits],
        "loglik": logliks,
        "aic": [fit.aic for fit in fits] - 2 * shifts,
        "bic": [fit.bic for fit in fits] - 2 * shifts,
        **dict(zip(RatioTest._fields, zip(*tests, strict=True), strict=True)),
    }
    labels = {
        "model": np.arange(len(fits)),
        "formula": ("model", [fit.formula for fit in fits]),
        "residual": ("model", [str(fit._residual or fit.family) for fit in fits]),
    }
    variables = {name: ("model", np.array(values)) for name, values in columns.items()}
    return xr.Dataset(variables, labels, {"method": fits[0].method, "n_obs": fits[0].n_obs})


def _test(smaller: Fit, larger: Fit, gain: float) -> RatioTest:
    if _lack_rows(smaller, larger):
        return RatioTest(reference="a test needs the rows")
    if smaller._n_parameters > larger._n_parameters:
        smaller, larger, gain = larger, smaller, -gain
    df = larger._n_parameters - smaller._n_parameters
    if not df or type(smaller._solution.link) is not type(larger._solution.link) or _is_limit_of(larger, smaller):
        return NOT_NESTED
    with np.errstate(all="ignore"):
        limits = boundaries(smaller._solution, larger._solution) if _mean_within(smaller, larger) else None
    if limits is None:
        return NOT_NESTED
    return ratio_test(gain, df, limits + 1 if _is_limit_of(smaller, larger) else limits)


def _is_limit_of(fit: Fit, other: Fit) -> bool:
    """Whether the other's family becomes this one's at the limit of its own parameter."""
    family = other._solution.family
    simpler = None if family is None else family.simpler()
    return simpler is not None and simpler.name == fit.family


def _mean_within(smaller: Fit, larger: Fit) -> bool:
    ours, theirs = (np.zeros(f.n_obs) if f._design.offset is None else f._design.offset for f in (smaller, larger))
    columns = smaller._design.fixed.matrix @ smaller._solution.basis.matrix
    return spans(larger._solution, np.column_stack([columns, ours - theirs]))


def _refuse_incomparable(fits: tuple[Fit, ...]) -> None:
    if len(fits) < 2 or not all(isinstance(fit, Fit) for fit in fits):
        raise InputError("compare takes two or more fits, as in compare(smaller, larger) or compare(*fits).")
    for number, fit in enumerate(fits):
        if not fit.converged:
            raise InputError(f"Fit {number} did not converge, so its likelihood is no maximum. Leave it out.")
        if number and (fault := _difference(fits[0], fit)):
            raise InputError(f"Fits 0 and {number} {fault}")
    integrals = [fit._solution for fit in fits if fit.nodes and isinstance(fit._solution, GeneralisedSolution)]
    nodes = sorted({solution.nodes for solution in integrals})
    # Rules that were each chosen to be accurate agree. Others differ by their errors.
    if len(nodes) > 1 and not all(solution.stillness for solution in integrals):
        raise InputError(
            f"These likelihoods are different approximations, with nodes={' and '.join(map(str, nodes))} (1 is "
            f"Laplace's), so their difference includes their errors. Refit them all with nodes={nodes[0]}."
        )


def _lack_rows(*fits: Fit) -> bool:
    return any(isinstance(fit._design, Absent) for fit in fits)


def _recorded_alike(first: Fit, other: Fit) -> bool:
    """Whether what two fits have recorded of their rows shows that their likelihoods are of the same data."""
    ours, theirs = first._outline.recipe, other._outline.recipe
    response = ours.formula.response
    if response.label != theirs.formula.response.label or ours.trials != theirs.trials:
        return False
    # The caller's function or constant may have differed between the fits, and no fingerprint would show it.
    if {*response.names, *response.functions} & {*ours.borrowed.names, *theirs.borrowed.names}:
        return False
    if first.method == "reml" and not _same_fixed_design(first, other):
        return False
    return first._fingerprint == other._fingerprint


def _same_fixed_design(first: Fit, other: Fit) -> bool:
    """By the names of X's columns and the offsets, and by the cross-products of X and y."""
    if first._terms != other._terms or first._outline.recipe.formula.offsets != other._outline.recipe.formula.offsets:
        return False
    ours, theirs = first._outline.triangle, other._outline.triangle
    return bool(np.all(np.abs(ours - theirs) <= 1e-8 * np.linalg.norm(ours, axis=0)))


def _difference(first: Fit, other: Fit) -> str | None:
    """What keeps two likelihoods from being of the same data, with its cure."""
    if first.family != other.family and not (_is_limit_of(first, other) or _is_limit_of(other, first)):
        return f"are of different families, {first.family} and {other.family}. Compare fits within one family."
    if first.method != other.method:
        return "mix REML and ML, which are likelihoods of different things. Refit with method='ml'."
    if _lack_rows(first, other) and _recorded_alike(first, other):
        return None
    ours, theirs = first._design, other._design  # a fit without rows now says how to get them
    same_table = ours.rows.shape == theirs.rows.shape
    if first.n_obs != other.n_obs or (same_table and not np.array_equal(ours.rows.used, theirs.rows.used)):
        return (
            f"use different rows, {first.n_obs:,} and {other.n_obs:,} of them. Drop the rows that have a missing "
            "value in any of the models' columns, and refit."
        )
    trials = [np.ones(first.n_obs) if design.trials is None else design.trials for design in (ours, theirs)]
    if not np.array_equal(ours.response, theirs.response) or np.any(trials[0] != trials[1]):
        return (
            f"have different responses or rows: the values of {ours.response_name!r} and {theirs.response_name!r}, "
            "or their trials, differ. Fit one response, from one table in one order."
        )
    if first.method == "reml" and not (_mean_within(first, other) and _mean_within(other, first)):
        return (
            "have different fixed designs, so their REML likelihoods are of different contrasts. "
            "Refit with method='ml', or test the terms with anova() or contrast()."
        )
    return None
