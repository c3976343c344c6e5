"""Families for measurements that are positive, that are proportions, or that are censored."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from scipy import special

from sparselmm.arrays import Floats
from sparselmm.covariance.kinds import Kind
from sparselmm.covariance.points import Context
from sparselmm.families.family import ClosedForm, Kernel, ResponseSummary
from sparselmm.families.kinds import Spread
from sparselmm.families.links import LARGEST, Derivatives, Logit, Probit
from sparselmm.families.special import chain, chain_of_change, stirling_remainder

_STARTING_SIGMA = 0.7  # of the response's spread


class Gamma(ClosedForm):
    """The variance is μ² / `shape`."""

    outcome = "positive"
    links = ("log",)
    log_concave = True
    shape = Spread(2.0)

    @staticmethod
    def _log_ratio(y: Floats, eta: Floats) -> Floats:
        return np.minimum(np.log(y) - eta, LARGEST)

    def kernel(self, y: Floats, eta: Floats) -> Kernel:
        log_ratio = self._log_ratio(y, eta)
        excess = np.expm1(log_ratio)  # y / μ − 1
        score = log_ratio - excess
        return Kernel(self.shape * score, self.shape * excess, {"shape": score})

    def derivatives(self, y: Floats, eta: Floats) -> Derivatives:
        log_ratio = self._log_ratio(y, eta)
        weight = self.shape * np.exp(log_ratio)
        return self.shape * np.expm1(log_ratio), -weight, weight

    def parameter_derivatives(self, y: Floats, eta: Floats) -> Mapping[str, Derivatives]:
        log_ratio = self._log_ratio(y, eta)
        excess = np.expm1(log_ratio)
        return {"shape": (log_ratio - excess, excess, -np.exp(log_ratio))}

    def normaliser(self, y: Floats) -> tuple[Floats, Mapping[str, Floats]]:
        remainder, derivative = stirling_remainder(1 / np.asarray(self.shape))
        value = np.log(self.shape / (2 * np.pi)) / 2 - remainder - np.log(y)
        return value, {"shape": (0.5 + derivative / self.shape) / self.shape}

    def draw(self, random: np.random.Generator, eta: Floats) -> Floats:
        return np.maximum(random.gamma(self.shape, self.link.mean(eta) / self.shape), np.finfo(float).tiny)

    def variance(self, eta: Floats) -> Floats:
        return self.link.mean(eta) ** 2 / self.shape

    def distribution(self, y: Floats, eta: Floats) -> Floats:
        return special.gammainc(self.shape, self.shape * y / self.link.mean(eta))


class Beta(ClosedForm):
    """The variance is μ(1 − μ) / (1 + `precision`).

    The kernel is a log y − log Γ(a) for a = μ · precision, and the same for 1 − y and 1 − μ.
    """

    outcome = "proportions"
    links = ("logit",)
    link: Logit
    precision = Spread(5.0)

    def _sides(self, y: Floats, eta: Floats) -> list[tuple[Floats, Floats, Derivatives]]:
        """For y and then for 1 − y: its logarithm, its a, and the derivatives of log a along η."""
        sides = zip((np.log(y), np.log1p(-y)), self.link.log_means(eta), strict=True)
        return [(log_y, mean * self.precision, of_log_mean) for log_y, (mean, of_log_mean) in sides]

    @staticmethod
    def _along_log_a(log_y: Floats, a: Floats) -> Derivatives:
        # By way of a + 1, so that a tiny a does not overflow.
        first = a * (log_y - special.digamma(a + 1))
        bend = a**2 * special.zeta(2, a + 1)
        return first + 1, first - bend, first - 3 * bend + 2 * a**3 * special.zeta(3, a + 1)

    def kernel(self, y: Floats, eta: Floats) -> Kernel:
        value, first, score = np.zeros((3, *eta.shape))
        for log_y, a, (of_log_a, _, _) in self._sides(y, eta):
            along_log_a = a * (log_y - special.digamma(a))
            value += a * log_y - special.gammaln(a)
            first += along_log_a * of_log_a
            score += along_log_a
        return Kernel(value, first, {"precision": score / self.precision})

    def derivatives(self, y: Floats, eta: Floats) -> Derivatives:
        total = np.sum([chain(self._along_log_a(log_y, a), inner) for log_y, a, inner in self._sides(y, eta)], axis=0)
        return total[0], total[1], total[2]

    def parameter_derivatives(self, y: Floats, eta: Floats) -> Mapping[str, Derivatives]:
        sides = [chain_of_change(self._along_log_a(log_y, a), inner) for log_y, a, inner in self._sides(y, eta)]
        total = np.sum(sides, axis=0) / self.precision
        return {"precision": (total[0], total[1], total[2])}

    def normaliser(self, y: Floats) -> tuple[Floats, Mapping[str, Floats]]:
        value = special.gammaln(self.precision) - np.log(y) - np.log1p(-y)
        return value, {"precision": special.digamma(self.precision)}

    def draw(self, random: np.random.Generator, eta: Floats) -> Floats:
        (success, _), (failure, _) = self.link.log_means(eta)
        drawn = random.beta(success * self.precision, failure * self.precision)
        return drawn.clip(np.finfo(float).tiny, np.nextafter(1, 0))  # rounding must not take it out of its range

    def variance(self, eta: Floats) -> Floats:
        return self.link.mean_derivative(eta) / (1 + self.precision)

    def distribution(self, y: Floats, eta: Floats) -> Floats:
        (success, _), (failure, _) = self.link.log_means(eta)
        return special.betainc(success * self.precision, failure * self.precision, y)


class CensoredGaussian(ClosedForm):
    """A normal response with the standard deviation `sigma`, of which some rows give only a limit.

    `censored` is −1 where the truth is at most y, and 1 where it is at least y. Each row's kernel is a function of
    t = ±(η − y) / σ: it is −t²/2, or for a censored row log Φ(t). Means and draws are those of the truth.
    """

    log_concave = True
    censors = True
    sigma = Spread()

    def kinds(self, response: ResponseSummary) -> dict[str, Kind]:
        return super().kinds(response) | {
            "sigma": Spread(_STARTING_SIGMA * response.unit).adapted(Context(), self, 1.0)
        }

    def _standardised(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, NDArray[np.intp]]:
        """t, its derivative along η, and the censored rows."""
        censored = np.broadcast_to(self.censored, len(y))
        slope = np.where(censored < 0, -1, 1) / self.sigma
        return slope * (eta - y), slope, np.flatnonzero(censored)

    @staticmethod
    def _along_t(t: Floats, rows: NDArray[np.intp]) -> Derivatives:
        first, second, third = -t, np.full(t.shape, -1.0), np.zeros(t.shape)
        first[..., rows], second[..., rows], third[..., rows] = Probit.log_distribution_derivatives(t[..., rows])
        return first, second, third

    def kernel(self, y: Floats, eta: Floats) -> Kernel:
        t, slope, rows = self._standardised(y, eta)
        value, first = t * t / -2, -t
        value[..., rows] = special.log_ndtr(t[..., rows])
        first[..., rows] = Probit.hazard(t[..., rows])
        return Kernel(value, first * slope, {"sigma": t * first / -self.sigma})

    def derivatives(self, y: Floats, eta: Floats) -> Derivatives:
        t, slope, rows = self._standardised(y, eta)
        first, second, third = self._along_t(t, rows)
        return first * slope, second * slope**2, third * slope**3

    def parameter_derivatives(self, y: Floats, eta: Floats) -> Mapping[str, Derivatives]:
        t, slope, rows = self._standardised(y, eta)
        first, second, third = (derivative / -self.sigma for derivative in self._along_t(t, rows))
        return {"sigma": (t * first, (first + t * second) * slope, (2 * second + t * third) * slope**2)}

    def normaliser(self, y: Floats) -> tuple[Floats, Mapping[str, Floats]]:
        measured = np.broadcast_to(self.censored, len(y)) == 0
        return measured * -np.log(np.sqrt(2 * np.pi) * self.sigma), {"sigma": measured / -self.sigma}

    def draw(self, random: np.random.Generator, eta: Floats) -> Floats:
        return random.normal(eta, self.sigma)

    def variance(self, eta: Floats) -> Floats:
        return np.broadcast_to(self.sigma**2, eta.shape)

    def distribution(self, y: Floats, eta: Floats) -> Floats:
        return special.ndtr((y - eta) / self.sigma)

    def probability_range(self, y: Floats, eta: Floats) -> tuple[Floats, Floats]:
        at_y = self.distribution(y, eta)
        return np.where(self.censored < 0, 0, at_y), np.where(self.censored > 0, 1, at_y)

    def at_limits(self, y: Floats) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        censored = np.broadcast_to(self.censored, len(y))
        return censored < 0, censored > 0
