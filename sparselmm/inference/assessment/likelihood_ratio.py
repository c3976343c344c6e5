"""The likelihood-ratio test, against χ² or, on a boundary, against a mixture of two."""

from typing import NamedTuple

import numpy as np
from scipy import special

_ROUNDING = 1e-3  # by which a larger model's maximum may seem lower


class RatioTest(NamedTuple):
    statistic: float = np.nan
    df: float = np.nan
    p_value: float = np.nan
    reference: str = ""


NOT_NESTED = RatioTest(reference="not nested")


def ratio_test(gain: float, df: int, boundaries: int) -> RatioTest:
    """For a gain in log-likelihood from `df` more parameters, with the null hypothesis on so many of their limits.

    On one limit the estimate would fall outside half of the time, and is then held on it (Self and Liang).
    """
    if gain < -_ROUNDING:
        return RatioTest(reference="the larger model fits worse")
    statistic = 2 * gain if gain > 1e-8 else 0.0
    if boundaries != 1:
        caveat = ", ignoring boundaries" if boundaries > 1 else ""
        return RatioTest(statistic, df, _tail(df, statistic), f"χ²({df}){caveat}")
    return RatioTest(statistic, df, (_tail(df - 1, statistic) + _tail(df, statistic)) / 2, f"½χ²({df - 1}) + ½χ²({df})")


def _tail(df: int, statistic: float) -> float:
    return float(special.chdtrc(df, statistic) if df else statistic == 0)
