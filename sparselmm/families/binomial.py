"""Families for successes out of a number of trials."""

from collections.abc import Mapping

import numpy as np
from scipy import special

from sparselmm.arrays import Floats
from sparselmm.covariance.kinds import Kind
from sparselmm.covariance.points import Context
from sparselmm.families.family import ClosedForm, Kernel, ResponseSummary
from sparselmm.families.kinds import InverseExcess
from sparselmm.families.links import BinaryLink, Derivatives, Logit
from sparselmm.families.special import chain, chain_of_change, rising_sums

_STARTING_PRECISION = 10.0
_TINY_MEAN = 1e-5  # below it two terms of a series give log P(0), which is otherwise lost to cancellation


class Binomial(ClosedForm):
    """The variance of the share of successes is μ(1 − μ) / trials."""

    outcome = "successes"
    links = ("logit", "probit", "cloglog")
    log_concave = True
    link: BinaryLink  # it gives the density, so that its tails stay exact

    def kernel(self, y: Floats, eta: Floats) -> Kernel:
        return Kernel(*self.link.log_density(y, self.trials, eta), {})

    def derivatives(self, y: Floats, eta: Floats) -> Derivatives:
        return self.link.derivatives(y, self.trials, eta)

    def normaliser(self, y: Floats) -> tuple[Floats, Mapping[str, Floats]]:
        return _log_choose(self.trials, y), {}

    def draw(self, random: np.random.Generator, eta: Floats) -> Floats:
        return random.binomial(np.asarray(self.trials, np.int64), self.link.mean(eta)).astype(float)

    def variance(self, eta: Floats) -> Floats:
        mean = self.link.mean(eta)
        return mean * (1 - mean) / self.trials

    def distribution(self, y: Floats, eta: Floats) -> Floats:
        return np.where(
            y < self.trials, special.betaincc(y + 1, np.maximum(self.trials - y, 1), self.link.mean(eta)), 1
        )


class BetaBinomial(ClosedForm):
    """A binomial whose probability has a beta distribution, with the mean μ and a `precision`.

    With a = 1 / precision, its probability is a binomial coefficient times Π(μ + ia) over the successes and
    Π(1 − μ + ia) over the failures, divided by Π(1 + ia) over the trials. Derivatives are along a.
    """

    outcome = "successes"
    links = ("logit",)
    reduces_to = Binomial
    link: Logit
    precision = InverseExcess(_STARTING_PRECISION)

    def kinds(self, response: ResponseSummary) -> dict[str, Kind]:
        precision = InverseExcess(_STARTING_PRECISION).adapted(Context(), self, 1 / _STARTING_PRECISION)
        return super().kinds(response) | {"precision": precision}

    def kernel(self, y: Floats, eta: Floats) -> Kernel:
        value, first, score = np.zeros((3, *eta.shape))
        for count, (mean, (of_log_mean, _, _)) in zip((y, self.trials - y), self.link.log_means(eta), strict=True):
            z = 1 / (self.precision * mean)
            logs, t1 = rising_sums(count, z, 1)
            value += count * np.log(mean) + logs
            first += (count - z * t1) * of_log_mean
            score += t1 / mean
        a = 1 / np.asarray(self.precision)
        logs, t1 = rising_sums(np.asarray(self.trials), a, 1)
        value -= logs
        score -= t1
        mean = self.link.mean(eta)
        if not y.any() and mean.min() < _TINY_MEAN:  # a hurdle needs log P(0) = Σ log(1 − μ / (1 + ia)) in full
            _, t1, t2, t3 = rising_sums(np.asarray(self.trials), a, 3)
            first_sum = self.trials - a * t1
            value = np.where(mean < _TINY_MEAN, -mean * (first_sum + mean * (first_sum - a * t2) / 2), value)
            score = np.where(mean < _TINY_MEAN, mean * (t2 + mean * t3), score)
        return Kernel(value, first, {"precision": score})

    def derivatives(self, y: Floats, eta: Floats) -> Derivatives:
        total = np.zeros((3, *eta.shape))
        for count, (mean, of_log_mean) in zip((y, self.trials - y), self.link.log_means(eta), strict=True):
            z = 1 / (self.precision * mean)
            _, t1, t2, t3 = rising_sums(count, z, 3)
            total += chain((count - z * t1, z * t2, z * (t2 - 2 * t3)), of_log_mean)
        return total[0], total[1], total[2]

    def parameter_derivatives(self, y: Floats, eta: Floats) -> Mapping[str, Derivatives]:
        total = np.zeros((3, *eta.shape))
        for count, (mean, of_log_mean) in zip((y, self.trials - y), self.link.log_means(eta), strict=True):
            _, t1, t2, t3 = rising_sums(count, 1 / (self.precision * mean), 3)
            total += chain_of_change((t1 / mean, -t2 / mean, (2 * t3 - t2) / mean), of_log_mean)
        _, of_trials = rising_sums(np.asarray(self.trials), 1 / np.asarray(self.precision), 1)
        return {"precision": (total[0] - of_trials, total[1], total[2])}

    def normaliser(self, y: Floats) -> tuple[Floats, Mapping[str, Floats]]:
        return _log_choose(self.trials, y), {}

    def draw(self, random: np.random.Generator, eta: Floats) -> Floats:
        (success, _), (failure, _) = self.link.log_means(eta)
        if np.isfinite(self.precision).all():
            success = random.beta(success * self.precision, failure * self.precision)
        return random.binomial(np.asarray(self.trials, np.int64), success).astype(float)

    def variance(self, eta: Floats) -> Floats:
        mean = self.link.mean(eta)
        return mean * (1 - mean) / self.trials * (1 + (self.trials - 1) / (1 + self.precision))

    def latent_variance(self, mean: Floats) -> Floats:
        """The link's, and that of the beta distribution's logit."""
        of_logit = special.zeta(2, mean * self.precision) + special.zeta(2, (1 - mean) * self.precision)
        return self.link.latent_variance + np.nan_to_num(of_logit)


def _log_choose(trials: Floats | float, y: Floats) -> Floats:
    logs = np.zeros(len(y))
    mixed = (y > 0) & (y < trials)  # the other rows' coefficients are one
    if mixed.any():
        y, n = y[mixed], np.broadcast_to(trials, len(y))[mixed]
        logs[mixed] = -np.log1p(n) - special.betaln(y + 1, n - y + 1)
    return logs
