"""The arrays that a fit with smooths adds to `/model`. Every name in quotes here belongs to the format."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import xarray as xr

from sparselmm.engine.curves import CurvePosterior
from sparselmm.inference.extended import CurveSensitivity, curve_posterior, curve_sensitivity
from sparselmm.inference.small_sample import WorkingSensitivity
from sparselmm.model.fitted import Derived, FittedModel

_SQUARE = ("extended", "extended_2")  # the working coefficients, and then the penalised columns


def write_curves(fit: FittedModel) -> dict[str, Any]:
    if not fit.model.curves:
        return {}
    posterior, sensitivity = curve_posterior(fit), curve_sensitivity(fit)
    arrays = {
        "curve_effects": ("penalised", posterior.mean),
        "curve_covariance": (("penalised", "penalised_2"), posterior.covariance),
        "curve_slopes": (("penalised", "working"), posterior.derivatives),
        "curve_effective_df": ("curve", sensitivity.effective_df),
        "extended_slopes": (("parameter", *_SQUARE), sensitivity.jacobian),
    }
    if working := sensitivity.small_sample:
        arrays["extended_small_sample_covariance"] = _SQUARE, working.covariance
        arrays["extended_small_sample_slopes"] = ("small_sample_direction", *_SQUARE), working.derivatives
    return arrays


def read_curves(arrays: xr.Dataset, of_beta: WorkingSensitivity | None) -> dict[Hashable, Any]:
    """Under their keys in `Estimates.derived`. `of_beta` is a generalised fit's small-sample sensitivity."""
    if "curve_effects" not in arrays:
        return {}
    working = None
    if of_beta is not None:
        covariance = arrays["extended_small_sample_covariance"].values
        working = replace(of_beta, covariance=covariance, derivatives=arrays["extended_small_sample_slopes"].values)
    posterior = CurvePosterior(*(arrays[f"curve_{name}"].values for name in ("effects", "covariance", "slopes")))
    sensitivity = CurveSensitivity(arrays["curve_effective_df"].values, arrays["extended_slopes"].values, working)
    return {Derived.CURVES: posterior, Derived.CURVE_SENSITIVITY: sensitivity}
