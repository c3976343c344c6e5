"""Families for counts."""

from collections.abc import Mapping

import numpy as np
from scipy import special

from sparselmm.arrays import Floats
from sparselmm.covariance.kinds import Kind
from sparselmm.covariance.points import Context
from sparselmm.families.family import ClosedForm, Kernel, ResponseSummary
from sparselmm.families.kinds import Excess, InverseExcess
from sparselmm.families.links import LARGEST, Derivatives
from sparselmm.families.special import log_remainder, rising_sums, stirling_remainder

_LARGEST_SHAPE = 1e100  # stands in for an infinite shape, which is Poisson's limit
_AS_POISSON = 1e12  # times the mean: a shape from which the distribution function is Poisson's
_STARTING_SHAPE = 2.0
_STARTING_ALPHA = 1.0
_ALPHA_PER_COUNT = 0.25  # for large counts: a coefficient of variation of one half


class Poisson(ClosedForm):
    """The variance is μ. The kernel is relative to that at μ = y, so that large counts cause no cancellation."""

    outcome = "counts"
    links = ("log",)
    log_concave = True

    def kernel(self, y: Floats, eta: Floats) -> Kernel:
        if not y.any():  # a hurdle needs log P(0) to full relative precision
            return Kernel(-self.link.mean(eta), -self.link.mean(eta), {})
        near = np.maximum(y, 1)
        distance = eta - np.log(near)
        excess = near * np.expm1(np.minimum(distance, LARGEST)) + (near - y)  # μ − y
        return Kernel(y * distance - excess, -excess, {})

    def derivatives(self, y: Floats, eta: Floats) -> Derivatives:
        mean = self.link.mean(eta)
        return y - mean, -mean, -mean

    def normaliser(self, y: Floats) -> tuple[Floats, Mapping[str, Floats]]:
        counts, places = np.unique(np.maximum(y, 1), return_inverse=True)
        logs = -np.log(2 * np.pi * counts) / 2 - stirling_remainder(1 / counts)[0]
        return np.where(y > 0, logs[places], 0), {}

    def draw(self, random: np.random.Generator, eta: Floats) -> Floats:
        return random.poisson(self.link.mean(eta)).astype(float)

    def variance(self, eta: Floats) -> Floats:
        return self.link.mean(eta)

    def distribution(self, y: Floats, eta: Floats) -> Floats:
        return special.gammaincc(y + 1, self.link.mean(eta))


class NegativeBinomial(ClosedForm):
    """The variance is μ + μ² / `shape`. Derivatives are along 1 / shape, the variance of a gamma frailty."""

    outcome = "counts"
    links = ("log",)
    log_concave = True
    reduces_to = Poisson
    shape = InverseExcess(_STARTING_SHAPE)

    def kinds(self, response: ResponseSummary) -> dict[str, Kind]:
        # A frailty begins to show where its variance is one over the count.
        scale = 1 / (2 + np.sqrt(response.mean_square))
        return super().kinds(response) | {"shape": InverseExcess(_STARTING_SHAPE).adapted(Context(), self, scale)}

    def kernel(self, y: Floats, eta: Floats) -> Kernel:
        shape = np.minimum(self.shape, _LARGEST_SHAPE)
        mean = self.link.mean(eta)
        kept = shape / (shape + mean)
        first = (y - mean) * kept
        score = first**2 * log_remainder((1 + y / shape) * kept)
        if not y.any():  # a hurdle needs log P(0) to full relative precision
            return Kernel(-shape * np.log1p(mean / shape), first, {"shape": score})
        # As Poisson's, it is relative to that at μ = y. It is symmetric in y and the shape, with η reversed.
        # Led by the smaller of them, its terms stay small.
        sign = np.where(y <= shape, 1, -1)
        smaller = np.minimum(y, shape)
        is_zero = y == 0  # such a row is measured from μ = 1
        distance = sign * (eta - np.log(y + is_zero))
        excess = (smaller + is_zero) * np.expm1(np.minimum(distance, LARGEST)) + is_zero
        return Kernel(smaller * distance - (y + shape) * np.log1p(excess / (y + shape)), first, {"shape": score})

    def derivatives(self, y: Floats, eta: Floats) -> Derivatives:
        mean = self.link.mean(eta)
        kept = 1 / (1 + mean / self.shape)
        second = -(1 + y / self.shape) * mean * kept**2
        return (y - mean) * kept, second, second * (2 * kept - 1)

    def parameter_derivatives(self, y: Floats, eta: Floats) -> Mapping[str, Derivatives]:
        mean = self.link.mean(eta)
        kept = 1 / (1 + mean / self.shape)
        first = (y - mean) * kept
        ratio = (1 + y / self.shape) * kept  # (shape + y) / (shape + μ)
        damped = mean * kept
        of_density = first**2 * log_remainder(ratio)
        of_first = -first * damped
        of_second = damped * (2 * damped * ratio - y * kept)
        return {"shape": (of_density, of_first, of_second)}

    def normaliser(self, y: Floats) -> tuple[Floats, Mapping[str, Floats]]:
        counts, places = np.maximum(y, 1), np.arange(len(y))
        if not np.ndim(self.shape):  # counts repeat
            counts, places = np.unique(counts, return_inverse=True)
        kept = 1 / (1 + counts / self.shape)
        # What Stirling's formula leaves of log Γ(y + shape), log Γ(shape) and log Γ(y).
        of_sum, sum_derivative = stirling_remainder(kept / self.shape)
        of_shape, shape_derivative = stirling_remainder(1 / np.asarray(self.shape))
        of_y, _ = stirling_remainder(1 / counts)
        value = np.log(kept / (2 * np.pi * counts)) / 2 + of_sum - of_shape - of_y
        derivative = sum_derivative * kept**2 - shape_derivative - counts * kept / 2
        return np.where(y > 0, value[places], 0), {"shape": np.where(y > 0, derivative[places], 0)}

    def draw(self, random: np.random.Generator, eta: Floats) -> Floats:
        return _draw(random, self.link.mean(eta), self.shape)

    def variance(self, eta: Floats) -> Floats:
        mean = self.link.mean(eta)
        return mean + mean**2 / self.shape

    def distribution(self, y: Floats, eta: Floats) -> Floats:
        return _distribution(y, self.link.mean(eta), self.shape)


class NegativeBinomial1(ClosedForm):
    """The variance is μ(1 + `alpha`). The probability is Π(μ + iα) / y! over i < y, times (1 + α)^(−y − μ/α)."""

    outcome = "counts"
    links = ("log",)
    reduces_to = Poisson
    alpha = Excess(_STARTING_ALPHA)

    def kinds(self, response: ResponseSummary) -> dict[str, Kind]:
        start = max(_STARTING_ALPHA, _ALPHA_PER_COUNT * response.mean)
        return super().kinds(response) | {"alpha": Excess(start).adapted(Context(), self, _STARTING_ALPHA)}

    def _zero_rate(self) -> tuple[Floats, Floats]:
        """log(1 + α) / α, which is −log P(0) / μ, and its derivative along α."""
        remainder = log_remainder(1 + np.asarray(self.alpha))
        return 1 - self.alpha * remainder, remainder - 1 / (1 + self.alpha)

    def _positive_mean(self, eta: Floats) -> Floats:
        return self.link.mean(np.maximum(eta, -LARGEST))

    def kernel(self, y: Floats, eta: Floats) -> Kernel:
        mean = self._positive_mean(eta)
        rate, of_rate = self._zero_rate()
        z = self.alpha / mean
        logs, t1 = rising_sums(y, z, 1)
        value = y * eta + logs - rate * mean
        return Kernel(value, y - z * t1 - rate * mean, {"alpha": t1 / mean - of_rate * mean})

    def derivatives(self, y: Floats, eta: Floats) -> Derivatives:
        mean = self._positive_mean(eta)
        z = self.alpha / mean
        _, t1, t2, t3 = rising_sums(y, z, 3)
        of_zero = -self._zero_rate()[0] * mean
        return y - z * t1 + of_zero, z * t2 + of_zero, z * (t2 - 2 * t3) + of_zero

    def parameter_derivatives(self, y: Floats, eta: Floats) -> Mapping[str, Derivatives]:
        mean = self._positive_mean(eta)
        _, t1, t2, t3 = rising_sums(y, self.alpha / mean, 3)
        of_zero = -self._zero_rate()[1] * mean
        return {"alpha": (t1 / mean + of_zero, of_zero - t2 / mean, (2 * t3 - t2) / mean + of_zero)}

    def normaliser(self, y: Floats) -> tuple[Floats, Mapping[str, Floats]]:
        return -special.gammaln(y + 1) - y * np.log1p(self.alpha), {"alpha": -y / (1 + self.alpha)}

    def _shape(self, mean: Floats) -> Floats:
        with np.errstate(divide="ignore"):
            return mean / self.alpha

    def draw(self, random: np.random.Generator, eta: Floats) -> Floats:
        mean = self._positive_mean(eta)
        return _draw(random, mean, self._shape(mean))

    def variance(self, eta: Floats) -> Floats:
        return self.link.mean(eta) * (1 + self.alpha)

    def distribution(self, y: Floats, eta: Floats) -> Floats:
        mean = self._positive_mean(eta)
        return _distribution(y, mean, self._shape(mean))


def _draw(random: np.random.Generator, mean: Floats, shape: Floats) -> Floats:
    """Poisson counts whose rates have gamma distributions."""
    rate = random.gamma(shape, mean / shape) if np.isfinite(shape).all() else mean
    return random.poisson(rate).astype(float)


def _distribution(y: Floats, mean: Floats, shape: Floats) -> Floats:
    finite = np.minimum(shape, _AS_POISSON * (1 + mean))
    return special.betaincc(y + 1, finite, mean / (mean + finite))
