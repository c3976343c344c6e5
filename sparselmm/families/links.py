"""Links from a probability or a rate to the linear predictor η."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import special

from sparselmm.arrays import Floats

Derivatives = tuple[Floats, Floats, Floats]  # the first three derivatives along η
LARGEST = 300.0  # of an exponent, so that even a square stays finite
_LARGEST_PROBIT = 30  # of η in the normal hazard, so that erfcx stays finite


class Link(ABC):
    """A link function g, with η = g(μ). Its methods act on each element of an array."""

    name: str
    ratio: str | None = None  # what exp(β) is

    @abstractmethod
    def mean(self, eta: Floats) -> Floats:
        """μ = g⁻¹(η)."""

    @abstractmethod
    def mean_derivative(self, eta: Floats) -> Floats:
        """The derivative dμ/dη."""

    @abstractmethod
    def eta(self, mean: Floats) -> Floats:
        """η = g(μ)."""


class Identity(Link):
    name = "identity"

    def mean(self, eta: Floats) -> Floats:
        return eta

    def mean_derivative(self, eta: Floats) -> Floats:
        return np.ones_like(eta)

    def eta(self, mean: Floats) -> Floats:
        return mean


class Log(Link):
    name = "log"
    ratio = "rate ratio"

    def mean(self, eta: Floats) -> Floats:
        return np.exp(np.minimum(eta, LARGEST))

    mean_derivative = mean

    def eta(self, mean: Floats) -> Floats:
        return np.log(mean)


class BinaryLink(Link):
    """A distribution function F. It gives y log F + (n − y) log(1 − F) whole, which is how its tails stay exact.

    log F and log(1 − F) must be concave, so that the random effects have one mode and Newton's method finds it.
    """

    latent_variance: float  # F's own: a binary response is the sign of η plus an error that has this distribution

    @abstractmethod
    def log_density(self, y: Floats, n: Floats, eta: Floats) -> tuple[Floats, Floats]:
        """That sum, and its first derivative."""

    @abstractmethod
    def derivatives(self, y: Floats, n: Floats, eta: Floats) -> Derivatives:
        """That sum's first three derivatives along η."""

    @abstractmethod
    def log_tails(self, x: Floats) -> tuple[Floats, Floats]:
        """log F and log(1 − F)."""

    @abstractmethod
    def log_slope(self, x: Floats) -> Floats:
        """log F′."""

    @abstractmethod
    def log_slope_derivatives(self, x: Floats) -> tuple[Floats, Floats]:
        """The first two derivatives of log F′."""

    def interval(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats, Floats]:
        """log(F(upper) − F(lower)); and F′(lower) and F′(upper), each over that difference. An end may be infinite."""
        with np.errstate(all="ignore"):
            below_lower, above_lower = self.log_tails(lower)
            below_upper, above_upper = self.log_tails(upper)
            # The difference is taken in the smaller tail, where it does not cancel.
            in_upper_tail = above_lower < below_upper
            larger = np.where(in_upper_tail, above_lower, below_upper)
            smaller = np.where(in_upper_tail, above_upper, below_lower)
            value = larger + np.log(-np.expm1(smaller - larger))
            at_lower, at_upper = (np.where(np.isinf(x), 0, np.exp(self.log_slope(x) - value)) for x in (lower, upper))
        return value, at_lower, at_upper


class Logit(BinaryLink):
    """F is the logistic distribution function, 1 / (1 + exp(−η))."""

    name = "logit"
    ratio = "odds ratio"
    latent_variance = np.pi**2 / 3

    def mean(self, eta: Floats) -> Floats:
        return special.expit(eta)

    def mean_derivative(self, eta: Floats) -> Floats:
        return special.expit(eta) * special.expit(-eta)

    def eta(self, mean: Floats) -> Floats:
        return special.logit(mean)

    def log_density(self, y: Floats, n: Floats, eta: Floats) -> tuple[Floats, Floats]:
        # This is the inner loop of most fits, so it works in place, and guards against overflow only where it must.
        tame = eta.max() < LARGEST
        inverse = np.exp(eta if tame else np.minimum(eta, LARGEST))
        inverse += 1  # 1 / (1 − F)
        first = n / inverse
        first += y - n
        value = np.log(inverse, out=inverse) if tame else np.logaddexp(0, eta)
        if np.ndim(n) or n != 1:
            value *= n
        return np.subtract(y * eta, value, out=value), first

    def derivatives(self, y: Floats, n: Floats, eta: Floats) -> Derivatives:
        success = np.exp(np.minimum(eta, LARGEST))
        failure = 1 / (1 + success)
        success *= failure
        second = -n * success
        second *= failure
        first = (y - n) * success
        first += y * failure
        failure -= success
        return first, second, np.multiply(second, failure, out=failure)

    def log_tails(self, x: Floats) -> tuple[Floats, Floats]:
        return special.log_expit(x), special.log_expit(-x)

    def log_slope(self, x: Floats) -> Floats:
        return np.add(*self.log_tails(x))

    def log_slope_derivatives(self, x: Floats) -> tuple[Floats, Floats]:
        first = np.tanh(x / -2)
        return first, (first**2 - 1) / 2

    def interval(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats, Floats]:
        # The difference is the product F(upper) · (1 − F(lower)) · (1 − exp(lower − upper)).
        if max(lower.max(), -upper.min()) > LARGEST:
            return super().interval(lower, upper)
        odds_lower, odds_upper = np.exp(lower), np.exp(-upper)
        overlap = odds_lower * odds_upper
        kept = 1 - overlap
        overlap /= kept
        over_lower, over_upper = 1 + odds_lower, 1 + odds_upper
        value = np.log(kept / (over_lower * over_upper))
        return value, odds_lower / over_lower + overlap, odds_upper / over_upper + overlap

    def log_means(self, eta: Floats) -> list[tuple[Floats, Derivatives]]:
        """μ and then 1 − μ, each with the first three derivatives of its logarithm along η."""
        eta = eta.clip(-LARGEST, LARGEST)
        success, failure = special.expit(eta), special.expit(-eta)
        second = -success * failure
        third = second * (failure - success)
        return [(success, (failure, second, third)), (failure, (-success, second, third))]


class Probit(BinaryLink):
    """F is the standard normal distribution function."""

    name = "probit"
    latent_variance = 1.0

    def mean(self, eta: Floats) -> Floats:
        return special.ndtr(eta)

    def mean_derivative(self, eta: Floats) -> Floats:
        return np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi)

    def eta(self, mean: Floats) -> Floats:
        return special.ndtri(mean)

    def log_tails(self, x: Floats) -> tuple[Floats, Floats]:
        return special.log_ndtr(x), special.log_ndtr(-x)

    def log_slope(self, x: Floats) -> Floats:
        return -(x**2 + np.log(2 * np.pi)) / 2

    def log_slope_derivatives(self, x: Floats) -> tuple[Floats, Floats]:
        return -x, np.full(x.shape, -1.0)

    @staticmethod
    def hazard(eta: Floats) -> Floats:
        """F′(η) / F(η), the inverse Mills ratio."""
        return np.sqrt(2 / np.pi) / special.erfcx(-np.minimum(eta, _LARGEST_PROBIT) / np.sqrt(2))

    @classmethod
    def log_distribution_derivatives(cls, eta: Floats) -> Derivatives:
        """The first three of log F."""
        first = cls.hazard(eta)
        second = -first * (eta + first)
        return first, second, -(second * (eta + 2 * first) + first)

    def log_density(self, y: Floats, n: Floats, eta: Floats) -> tuple[Floats, Floats]:
        value = y * special.log_ndtr(eta) + (n - y) * special.log_ndtr(-eta)
        return value, y * self.hazard(eta) - (n - y) * self.hazard(-eta)

    def derivatives(self, y: Floats, n: Floats, eta: Floats) -> Derivatives:
        total = np.zeros((3, *eta.shape))
        for count, sign in ((y, 1), (n - y, -1)):
            first, second, third = self.log_distribution_derivatives(sign * eta)
            total += count * np.array([sign * first, second, sign * third])
        return total[0], total[1], total[2]


class Cloglog(BinaryLink):
    """The complementary log-log link: F = 1 − exp(−exp η)."""

    name = "cloglog"
    ratio = "hazard ratio"
    latent_variance = np.pi**2 / 6

    def mean(self, eta: Floats) -> Floats:
        return -np.expm1(-self._rate(eta))

    def mean_derivative(self, eta: Floats) -> Floats:
        return np.exp(eta - self._rate(eta))

    def eta(self, mean: Floats) -> Floats:
        return np.log(-np.log1p(-mean))

    def log_tails(self, x: Floats) -> tuple[Floats, Floats]:
        rate = self._rate(x)
        return np.log(-np.expm1(-rate)) + np.minimum(x + LARGEST, 0), np.where(x < np.inf, -rate, -np.inf)

    def log_slope(self, x: Floats) -> Floats:
        return x - self._rate(x)

    def log_slope_derivatives(self, x: Floats) -> tuple[Floats, Floats]:
        rate = self._rate(x)
        return 1 - rate, -rate

    @staticmethod
    def _rate(eta: Floats) -> Floats:
        return np.exp(np.clip(eta, -LARGEST, LARGEST))

    def log_density(self, y: Floats, n: Floats, eta: Floats) -> tuple[Floats, Floats]:
        rate = self._rate(eta)
        # Where the rate is clipped from below, log F goes on falling as η does.
        log_success = np.log(-np.expm1(-rate)) + np.minimum(eta + LARGEST, 0)
        return y * log_success - (n - y) * rate, y / special.exprel(rate) - (n - y) * rate

    def derivatives(self, y: Floats, n: Floats, eta: Floats) -> Derivatives:
        rate = self._rate(eta)
        failures = (n - y) * rate  # minus their log-density, and minus each of its derivatives
        first = 1 / special.exprel(rate)
        second = np.minimum(first * (1 - rate - first), 0)
        third = second * (1 - rate - 2 * first) - first * rate
        return y * first - failures, y * second - failures, y * third - failures


LINKS: dict[str, Link] = {link.name: link for link in (Identity(), Log(), Logit(), Probit(), Cloglog())}
