"""Distributions of a response given its linear predictor η. Each is log-concave in η."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

from sparselmm.arrays import Floats
from sparselmm.covariance.kinds import Kind, Positive
from sparselmm.likelihood.generalised.links import BinaryLink, Cloglog, Link, Log, Logit, Probit, Slopes


@dataclass(frozen=True)
class Family(ABC):
    """Throughout, y is a count and n its number of trials, which is 1 where there are none."""

    link: Link

    name: ClassVar[str]
    outcome: ClassVar[Literal["successes", "counts"]]
    links: ClassVar[tuple[Link, ...]]  # the default first
    parameters: ClassVar[Mapping[str, Kind]] = {}  # of its own, as attributes

    def at(self, values: Floats) -> Self:
        return replace(self, **dict(zip(self.parameters, values, strict=True)))

    @abstractmethod
    def log_density(self, y: Floats, n: Floats, eta: Floats) -> tuple[Floats, Floats]:
        """The terms that depend on η, and their first derivative."""

    @abstractmethod
    def slopes(self, y: Floats, n: Floats, eta: Floats) -> Slopes: ...

    @abstractmethod
    def normaliser(self, y: Floats, n: Floats) -> tuple[float, Floats]:
        """The sum of the other terms, and its derivative along each of the family's parameters."""

    def parameter_slopes(self, y: Floats, n: Floats, eta: Floats) -> list[Slopes]:
        """Along each of the family's parameters, the derivatives of `log_density` and of its first two slopes."""
        return []

    @abstractmethod
    def variance(self, n: Floats, mean: Floats) -> Floats:
        """Of y / n."""

    @abstractmethod
    def draw(self, random: np.random.Generator, n: Floats, mean: Floats) -> Floats: ...

    def at_limits(self, y: Floats, n: Floats) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """The rows that are best explained by η = −∞, and those by η = +∞."""
        return y == 0, np.zeros(len(y), bool)


@dataclass(frozen=True)
class Binomial(Family):
    link: BinaryLink
    name, outcome, links = "binomial", "successes", (Logit(), Probit(), Cloglog())

    def log_density(self, y: Floats, n: Floats, eta: Floats) -> tuple[Floats, Floats]:
        return self.link.log_density(y, n, eta)

    def slopes(self, y: Floats, n: Floats, eta: Floats) -> Slopes:
        return self.link.slopes(y, n, eta)

    def normaliser(self, y: Floats, n: Floats) -> tuple[float, Floats]:
        y, n = y[mixed := (y > 0) & (y < n)], n[mixed]
        return -float((np.log1p(n) + special.betaln(y + 1, n - y + 1)).sum()), np.zeros(0)

    def variance(self, n: Floats, mean: Floats) -> Floats:
        return mean * (1 - mean) / n

    def draw(self, random: np.random.Generator, n: Floats, mean: Floats) -> Floats:
        return random.binomial(n.astype(np.int64), mean).astype(float)

    def at_limits(self, y: Floats, n: Floats) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        return y == 0, y == n


@dataclass(frozen=True)
class Poisson(Family):
    name, outcome, links = "poisson", "counts", (Log(),)

    def log_density(self, y: Floats, n: Floats, eta: Floats) -> tuple[Floats, Floats]:
        mean = self.link.mean(eta)
        return y * eta - mean, y - mean

    def slopes(self, y: Floats, n: Floats, eta: Floats) -> Slopes:
        mean = self.link.mean(eta)
        return y - mean, -mean, -mean

    def normaliser(self, y: Floats, n: Floats) -> tuple[float, Floats]:
        return -float(special.gammaln(y + 1).sum()), np.zeros(0)

    def variance(self, n: Floats, mean: Floats) -> Floats:
        return mean

    def draw(self, random: np.random.Generator, n: Floats, mean: Floats) -> Floats:
        return random.poisson(mean).astype(float)


class _Shape(Positive):
    def scan(self) -> list[Floats]:
        return []  # it has one maximum, perhaps at infinity


@dataclass(frozen=True)
class NegativeBinomial(Family):
    """The variance is μ + μ² / shape. The density is written so that it tends to Poisson's without cancellation."""

    shape: float = 2.0
    name, outcome, links = "negative_binomial", "counts", (Log(),)
    parameters: ClassVar[Mapping[str, Kind]] = {"shape": _Shape(2.0)}

    def log_density(self, y: Floats, n: Floats, eta: Floats) -> tuple[Floats, Floats]:
        mean = self.link.mean(eta)
        excess = mean / self.shape
        return y * eta - (y + self.shape) * np.log1p(excess), (y - mean) / (1 + excess)

    def slopes(self, y: Floats, n: Floats, eta: Floats) -> Slopes:
        mean = self.link.mean(eta)
        kept = self.shape / (self.shape + mean)
        second = -(1 + y / self.shape) * mean * kept**2
        return (y - mean) * kept, second, second * (2 * kept - 1)

    def normaliser(self, y: Floats, n: Floats) -> tuple[float, Floats]:
        # log Γ(y + shape) − log Γ(shape) − y log shape is Σ log(1 + j / shape) over j < y: exact while that is short.
        shape, most = self.shape, int(min(y.max(), 10_000))
        steps, above = np.arange(most), len(y) - np.cumsum(np.bincount(np.minimum(y, most).astype(int)))[:most]
        value, slope = above @ np.log1p(steps / shape), -above @ (steps / (shape + steps)) / shape
        rest = y[y > most] - most
        value += (special.gammaln(rest) - special.betaln(rest, most + shape) - rest * np.log(shape)).sum()
        slope += (special.digamma(rest + most + shape) - special.digamma(most + shape) - rest / shape).sum()
        return float(value - special.gammaln(y + 1).sum()), np.array([slope])

    def parameter_slopes(self, y: Floats, n: Floats, eta: Floats) -> list[Slopes]:
        mean, shape = self.link.mean(eta), self.shape
        lost = mean / (shape + mean)
        value = lost * (1 + y / shape) - np.log1p(mean / shape)
        second = lost * (y * shape - y * mean - 2 * shape * mean) / (shape + mean) ** 2
        return [(value, lost * (y - mean) / (shape + mean), second)]

    def variance(self, n: Floats, mean: Floats) -> Floats:
        return mean + mean**2 / self.shape

    def draw(self, random: np.random.Generator, n: Floats, mean: Floats) -> Floats:
        return random.poisson(random.gamma(self.shape, mean / self.shape)).astype(float)


FAMILIES: Mapping[str, type[Family]] = {family.name: family for family in (Binomial, Poisson, NegativeBinomial)}
