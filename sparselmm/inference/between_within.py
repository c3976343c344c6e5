"""Degrees of freedom by counting: a column of X belongs to the outermost level in whose units it is constant."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.grouping import lies_within
from sparselmm.errors import InputError


def column_df(x: Floats, groupings: Sequence[Ints]) -> Floats:
    """For each column: its level's units, less those of the level around it, less the columns at its level.

    The intercept is counted at the outermost level and tested at the innermost, as in nlme and mmrm.
    """
    nested = sorted(groupings, key=np.max)
    if not all(lies_within(inner, outer) for outer, inner in pairwise(nested)):
        raise InputError("df='between_within' needs nested groups, and these are crossed. Use df='satterthwaite'.")
    level = np.full(x.shape[1], len(nested))
    tolerance = 1e-10 * np.ptp(x, axis=0)
    for depth, codes in reversed(list(enumerate(nested))):
        member = np.empty(codes.max() + 1, np.intp)
        member[codes] = np.arange(len(codes))
        level[np.abs(x - x[member[codes]]).max(axis=0) <= tolerance] = depth
    df = np.diff([0, *(codes.max() + 1 for codes in nested), len(x)]) - np.bincount(level, minlength=len(nested) + 1)
    return np.where(df > 0, df, np.nan)[np.where(tolerance == 0, len(nested), level)]


def smallest_df(contrasts: Floats, df: Floats, sizes: Floats) -> Floats:
    """The least among the columns that a contrast involves. `sizes` are the columns' standard errors."""
    shares = np.abs(contrasts) * sizes
    return np.where(shares > 1e-10 * shares.max(axis=1, keepdims=True, initial=0), df, np.inf).min(
        axis=1, initial=np.inf
    )
