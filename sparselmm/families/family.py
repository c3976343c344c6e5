"""Distributions of a response given its linear predictor η. Each is log-concave in η."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

from sparselmm.arrays import Floats
from sparselmm.covariance.kinds import Kind, Variance
from sparselmm.covariance.points import Context
from sparselmm.families.links import LARGEST, BinaryLink, Cloglog, Derivatives, Identity, Link, Log, Logit, Probit
from sparselmm.families.special import log_remainder, stirling_remainder

_LARGEST_SHAPE = 1e100  # stands in for an infinite shape, which is Poisson's limit
_STARTING_SHAPE = 2.0


@dataclass(frozen=True)
class Family(ABC):
    """The distribution of a response, given its linear predictor η."""

    link: Link

    name: ClassVar[str]
    outcome: ClassVar[Literal["measurements", "successes", "counts"]]
    links: ClassVar[tuple[Link, ...]]  # the default first
    parameters: ClassVar[
        Mapping[str, Kind]
    ] = {}  # its own, as attributes; derivatives are along their constrained form

    def at(self, constrained: Floats) -> Self:
        """The family at these constrained values of its parameters."""
        pairs = zip(self.parameters.items(), constrained, strict=True)
        return self.having(**{name: kind.reported(value) for (name, kind), value in pairs})

    def having(self, **parameters: Any) -> Self:
        """The family at these reported values of its parameters."""
        return replace(self, **parameters)

    @abstractmethod
    def draw(self, random: np.random.Generator, n: Floats, mean: Floats) -> Floats:
        """Responses with these means, out of n trials each."""

    def simpler(self) -> "GeneralisedFamily | None":
        """The family that this becomes where its unconstrained parameters are zero."""
        return None


@dataclass(frozen=True)
class GaussianFamily(Family):
    """Its errors have a covariance R, so they are part of V, and the random effects integrate out exactly."""

    name = "gaussian"
    outcome = "measurements"
    links = (Identity(),)

    def draw(self, random: np.random.Generator, n: Floats, mean: Floats) -> Floats:
        """The errors were drawn with the random effects, as the rest of V."""
        return mean


@dataclass(frozen=True)
class GeneralisedFamily(Family):
    """A family whose rows are independent given the random effects, which are integrated out numerically.

    Throughout, y is a count and n its number of trials, which is 1 where there are none.
    """

    @abstractmethod
    def log_density(self, y: Floats, n: Floats, eta: Floats) -> tuple[Floats, Floats]:
        """The terms of each row's log p(y | η) that depend on η, and their first derivative along it."""

    @abstractmethod
    def derivatives(self, y: Floats, n: Floats, eta: Floats) -> Derivatives:
        """The first three derivatives of `log_density` along η."""

    @abstractmethod
    def normaliser(self, y: Floats, n: Floats) -> tuple[float, Floats]:
        """The sum of the other terms, and its derivative along each of the family's parameters."""

    def parameter_derivatives(self, y: Floats, n: Floats, eta: Floats) -> list[Derivatives]:
        """Along each of the family's parameters, the derivatives of `log_density` and of its first two along η."""
        return []

    @abstractmethod
    def variance(self, n: Floats, mean: Floats) -> Floats:
        """The variance of y / n."""

    def latent_variance(self, mean: float) -> float:
        """A row's variance on the scale of η. For counts, that of a lognormal with the family's mean and variance."""
        return float(np.log1p(self.variance(np.ones(1), np.array([mean]))[0] / mean**2))

    def at_limits(self, y: Floats, n: Floats) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """The rows that are best explained by η = −∞, and those by η = +∞."""
        return y == 0, np.zeros(len(y), bool)


@dataclass(frozen=True)
class Binomial(GeneralisedFamily):
    """y successes in n trials. The link gives the density, so that its tails stay exact."""

    link: BinaryLink

    name = "binomial"
    outcome = "successes"
    links = (Logit(), Probit(), Cloglog())

    def log_density(self, y: Floats, n: Floats, eta: Floats) -> tuple[Floats, Floats]:
        return self.link.log_density(y, n, eta)

    def derivatives(self, y: Floats, n: Floats, eta: Floats) -> Derivatives:
        return self.link.derivatives(y, n, eta)

    def normaliser(self, y: Floats, n: Floats) -> tuple[float, Floats]:
        mixed = (y > 0) & (y < n)  # the other rows' binomial coefficients are one
        y, n = y[mixed], n[mixed]
        return -float((np.log1p(n) + special.betaln(y + 1, n - y + 1)).sum()), np.zeros(0)

    def variance(self, n: Floats, mean: Floats) -> Floats:
        return mean * (1 - mean) / n

    def latent_variance(self, mean: float) -> float:
        return self.link.latent_variance

    def draw(self, random: np.random.Generator, n: Floats, mean: Floats) -> Floats:
        return random.binomial(n.astype(np.int64), mean).astype(float)

    def at_limits(self, y: Floats, n: Floats) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        return y == 0, y == n


@dataclass(frozen=True)
class Poisson(GeneralisedFamily):
    """The density is taken relative to that at μ = y, so that large counts cause no cancellation."""

    name = "poisson"
    outcome = "counts"
    links = (Log(),)

    def log_density(self, y: Floats, n: Floats, eta: Floats) -> tuple[Floats, Floats]:
        near = np.maximum(y, 1)
        distance = eta - np.log(near)
        excess = near * np.expm1(np.minimum(distance, LARGEST)) + (near - y)  # μ − y
        return y * distance - excess, -excess

    def derivatives(self, y: Floats, n: Floats, eta: Floats) -> Derivatives:
        mean = self.link.mean(eta)
        return y - mean, -mean, -mean

    def normaliser(self, y: Floats, n: Floats) -> tuple[float, Floats]:
        y = y[y > 0]
        return -float((np.log(2 * np.pi * y) / 2 + stirling_remainder(1 / y)[0]).sum()), np.zeros(0)

    def variance(self, n: Floats, mean: Floats) -> Floats:
        return mean

    def draw(self, random: np.random.Generator, n: Floats, mean: Floats) -> Floats:
        return random.poisson(mean).astype(float)


class _Shape(Variance):
    """Its constrained form is 1 / shape, the variance of a gamma frailty. So Poisson's limit is a boundary like any."""

    def _adapt(self, context: Context, structure: Any, variance: float | None) -> None:
        assert variance is not None
        # `variance` is the counts' mean square. A frailty begins to show where its variance is one over the count.
        super()._adapt(context, structure, 1 / (2 + np.sqrt(variance)))

    def starts(self) -> list[Floats]:
        return [self.unconstrained(_STARTING_SHAPE)]

    def reported(self, value: Any) -> Any:
        return 1 / value if value else np.inf

    def unconstrained(self, value: Any) -> Floats:
        return super().unconstrained(1 / value)


@dataclass(frozen=True)
class NegativeBinomial(GeneralisedFamily):
    """The variance is μ + μ² / shape. As for Poisson's, the density is taken relative to that at μ = y."""

    shape: float = _STARTING_SHAPE

    name = "negative_binomial"
    outcome = "counts"
    links = (Log(),)
    parameters: ClassVar[Mapping[str, Kind]] = {"shape": _Shape()}

    def simpler(self) -> GeneralisedFamily:
        return Poisson(self.link)

    def log_density(self, y: Floats, n: Floats, eta: Floats) -> tuple[Floats, Floats]:
        # It is symmetric in y and the shape, with η reversed. Led by the smaller of them, its terms stay small.
        shape = min(self.shape, _LARGEST_SHAPE)
        sign = np.where(y <= shape, 1, -1)
        smaller = np.minimum(y, shape)
        is_zero = y == 0  # as in Poisson's, such a row is measured from μ = 1
        distance = sign * (eta - np.log(y + is_zero))
        excess = (smaller + is_zero) * np.expm1(np.minimum(distance, LARGEST)) + is_zero
        share = excess / (y + shape)
        derivative = (excess - smaller * share) / (1 + share)
        return smaller * distance - (y + shape) * np.log1p(share), -sign * derivative

    def derivatives(self, y: Floats, n: Floats, eta: Floats) -> Derivatives:
        mean = self.link.mean(eta)
        kept = 1 / (1 + mean / self.shape)
        second = -(1 + y / self.shape) * mean * kept**2
        return (y - mean) * kept, second, second * (2 * kept - 1)

    def normaliser(self, y: Floats, n: Floats) -> tuple[float, Floats]:
        y, repeats = np.unique(y[y > 0], return_counts=True)
        kept = 1 / (1 + y / self.shape)
        # What Stirling's formula leaves of log Γ(y + shape), log Γ(shape) and log Γ(y).
        of_sum, sum_derivative = stirling_remainder(kept / self.shape)
        of_shape, shape_derivative = stirling_remainder(np.array([1 / self.shape]))
        of_y, _ = stirling_remainder(1 / y)
        value = np.log(kept / (2 * np.pi * y)) / 2 + of_sum - of_shape - of_y
        derivative = sum_derivative * kept**2 - shape_derivative - y * kept / 2
        return float(repeats @ value), np.array([repeats @ derivative])

    def parameter_derivatives(self, y: Floats, n: Floats, eta: Floats) -> list[Derivatives]:
        mean = self.link.mean(eta)
        kept = 1 / (1 + mean / self.shape)
        first = (y - mean) * kept
        ratio = (1 + y / self.shape) * kept  # (shape + y) / (shape + μ)
        damped = mean * kept
        of_density = first**2 * log_remainder(ratio)
        of_first = -first * damped
        of_second = damped * (2 * damped * ratio - y * kept)
        return [(of_density, of_first, of_second)]

    def variance(self, n: Floats, mean: Floats) -> Floats:
        return mean + mean**2 / self.shape

    def draw(self, random: np.random.Generator, n: Floats, mean: Floats) -> Floats:
        rate = random.gamma(self.shape, mean / self.shape) if np.isfinite(self.shape) else mean
        return random.poisson(rate).astype(float)


FAMILIES: Mapping[str, type[Family]] = {
    family.name: family for family in (GaussianFamily, Binomial, Poisson, NegativeBinomial)
}
