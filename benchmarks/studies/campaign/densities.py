"""The log densities of the further families, each from its formula. Nothing here calls sparselmm.

Each takes the rows, η, and the family's `own` parameter.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

_STIRLING = 100.0  # from which two terms of Stirling's series are exact to 10⁻¹³


class Rows(NamedTuple):
    y: np.ndarray
    trials: np.ndarray
    side: np.ndarray  # of the censoring


def _log_rising(a, count):
    """log Γ(a + count) − log Γ(a), without the cancellation of a large a."""
    b = a + count
    if not np.any(a > _STIRLING):
        return special.gammaln(b) - special.gammaln(a)
    series = (a - 0.5) * np.log1p(count / a) + count * (np.log(b) - 1)
    series += (1 / b - 1 / a) / 12 - (1 / (b * b * b) - 1 / (a * a * a)) / 360
    return np.where(a > _STIRLING, series, special.gammaln(b) - special.gammaln(a))


def _log_ways(rows):
    return special.gammaln(rows.trials + 1) - special.gammaln(rows.y + 1) - special.gammaln(rows.trials - rows.y + 1)


def binomial(rows, eta, own):
    return _log_ways(rows) + rows.y * eta - rows.trials * np.logaddexp(0, eta)


def beta_binomial(rows, eta, precision):
    a, b = precision * special.expit(eta), precision * special.expit(-eta)
    if np.ndim(rows.y) == 0 and rows.y == 0:  # a hurdle divides by 1 − P(0), which a tiny mean must not round away
        return sum(
            np.log1p(-a / (precision + trial)) * (trial < rows.trials) for trial in range(int(rows.trials.max()))
        )
    misses = rows.trials - rows.y
    return _log_ways(rows) + _log_rising(a, rows.y) + _log_rising(b, misses) - _log_rising(precision, rows.trials)


def poisson(rows, eta, own):
    return rows.y * eta - np.exp(eta) - special.gammaln(rows.y + 1)


def _negative_binomial(y, size, odds):
    return _log_rising(size, y) - special.gammaln(y + 1) + y * np.log(odds) - (size + y) * np.log1p(odds)


def negative_binomial(rows, eta, shape):
    return _negative_binomial(rows.y, shape, np.exp(eta) / shape)


def negative_binomial_1(rows, eta, alpha):
    return _negative_binomial(rows.y, np.exp(eta) / alpha, alpha)


def gamma(rows, eta, shape):
    log_scaled = np.log(shape * rows.y) - eta
    return shape * log_scaled - np.exp(log_scaled) - np.log(rows.y) - special.gammaln(shape)


def beta(rows, eta, precision):
    a, b = precision * special.expit(eta), precision * special.expit(-eta)
    constant = special.gammaln(precision) - special.gammaln(a) - special.gammaln(b)
    return constant + (a - 1) * np.log(rows.y) + (b - 1) * np.log1p(-rows.y)


def censored(rows, eta, sigma):
    z = (rows.y - eta) / sigma
    return np.where(rows.side == 0, -(z**2) / 2 - np.log(sigma * np.sqrt(2 * np.pi)), special.log_ndtr(-rows.side * z))


def student(rows, eta, scale, df):
    constant = _log_rising(df / 2, 0.5) - np.log(scale * np.sqrt(np.pi * df))
    return constant - (df + 1) / 2 * np.log1p(((rows.y - eta) / scale) ** 2 / df)


DENSITIES = {
    one.__name__: one
    for one in (
        binomial,
        beta_binomial,
        poisson,
        negative_binomial,
        negative_binomial_1,
        gamma,
        beta,
        censored,
        student,
    )
}


def _log_complement(log_chance):
    return np.log(-np.expm1(log_chance))


def ordinal(link, lower, upper):
    """log(F(upper) − F(lower)), in a form that keeps its digits in both tails."""
    if link == "logit":
        return special.log_expit(upper) + special.log_expit(-lower) + _log_complement(lower - upper)
    if link == "cloglog":
        return -np.exp(lower) + _log_complement(np.exp(upper) * np.expm1(lower - upper))
    mirrored = lower + upper > 0
    larger = special.log_ndtr(np.where(mirrored, -lower, upper))
    return larger + _log_complement(special.log_ndtr(np.where(mirrored, -upper, lower)) - larger)


def zero_inflation(y, count, logit):
    """From the count's log density, and the logit of an extra zero."""
    return special.log_expit(-logit) + np.where(y == 0, np.logaddexp(logit, count), count)


def hurdle(y, count, count_at_zero, logit):
    """From the count's log density at y and at zero, and the logit of a zero."""
    return np.where(
        y == 0, special.log_expit(logit), special.log_expit(-logit) + count - _log_complement(count_at_zero)
    )
