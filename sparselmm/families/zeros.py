"""Any family of counts with zeros of its own: extra ones (Lambert, 1992), or a hurdle (Mullahy, 1986).

Both have a probability π with the logit ζ. With ℓ(y) the count's log density, the log density is log(1 − π), plus ℓ(y)
for a positive count, plus for some rows a function g of ℓ(0). So the count's derivatives and the chain rule give all.
"""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

from sparselmm.arrays import Floats, Ints
from sparselmm.errors import InputError
from sparselmm.families.family import ClosedForm, Family, Kernel
from sparselmm.families.links import Derivatives
from sparselmm.families.special import chain, chain_of_change

ZERO = "zero logit"  # the name of ζ among the derivatives; no declared parameter can have it
_ALL_BUT_CERTAIN = -1e-100  # the highest log P(0), which keeps the odds of a zero and their cube finite
_REJECTIONS = 20  # of zeros, after which a positive count is drawn by inversion
_MOST_COUNTS = 10**7  # that inversion walks through


class _Rows(NamedTuple):
    """Some rows, with the count's family and responses there."""

    places: Ints
    family: Family
    y: Floats


class WithZeros(ClosedForm):
    """A count's family on some rows, and each row's ζ."""

    mean_is_inverse_link = False
    count: Family
    logit: Floats

    def __init__(self, count: Family, logit: Floats) -> None:
        shared = {name: getattr(count, name) for name in ("outcome", "link", "trials", "unit")}
        self.__dict__.update(shared, count=count, logit=logit)

    def take(self, rows: Ints | slice) -> Self:
        return type(self)(self.count.take(rows), self.logit[rows])

    @abstractmethod
    def _has_g(self, y: Floats) -> NDArray[np.bool_]:
        """The rows whose density has g."""

    @abstractmethod
    def _g(self, log_zero: Floats, logit: Floats) -> tuple[Floats, Floats, Floats]:
        """g, and its derivatives along ℓ(0) and along ζ."""

    @abstractmethod
    def _g_derivatives(self, first: Floats) -> tuple[Derivatives, Derivatives | None]:
        """From g′: g′, g″ and g‴; and the derivatives along ζ of g, g′ and g″, or None where g is free of ζ."""

    @abstractmethod
    def _scale(self, eta: Floats) -> Floats:
        """The factor by which a positive count's probability is multiplied."""

    def _split(self, y: Floats) -> tuple[_Rows, _Rows]:
        """The positive counts; and the rows that have g, with responses of zero."""
        positive, with_g = np.flatnonzero(y), np.flatnonzero(self._has_g(y))
        at_zero = _Rows(with_g, self.count.take(with_g), np.zeros(len(with_g)))
        return _Rows(positive, self.count.take(positive), y[positive]), at_zero

    @cached_property
    def _normaliser_at_zero(self) -> tuple[Floats, dict[str, Floats]]:
        zeros = np.zeros(len(self.logit))
        value, scores = self.count.normaliser(zeros)
        return value + zeros, {name: score + zeros for name, score in scores.items()}

    def _at_zero(self, rows: _Rows, eta: Floats) -> Kernel:
        """The count's whole log density at zero, with its first derivatives."""
        value, first, scores = _kernel(rows, eta)
        constant, of_constant = self._normaliser_at_zero
        scores = {
            name: own + of_constant[name][rows.places] if name in of_constant else own for name, own in scores.items()
        }
        return Kernel(value + constant[rows.places], first, scores)

    def kernel(self, y: Floats, eta: Floats) -> Kernel:
        positive, zero = self._split(y)
        own = _kernel(positive, eta)
        at_zero = self._at_zero(zero, eta)
        g, along_zero, along_logit = self._g(at_zero.value, self.logit[zero.places])

        def total(of_positive: Any, of_g: Any) -> Floats:
            return _assembled(eta.shape, (positive, of_positive), (zero, of_g))

        names = {**own.scores, **at_zero.scores}
        scores = {name: total(own.scores.get(name, 0), along_zero * at_zero.scores.get(name, 0)) for name in names}
        scores[ZERO] = _assembled(eta.shape, (zero, along_logit))
        return Kernel(total(own.value, g), total(own.first, along_zero * at_zero.first), scores)

    def derivatives(self, y: Floats, eta: Floats) -> Derivatives:
        positive, zero = self._split(y)
        of_g, _ = self._g_derivatives(self._g(self._at_zero(zero, eta).value, self.logit[zero.places])[1])
        own = _derivatives(positive, eta)
        total = _assembled((3, *eta.shape), (positive, own), (zero, chain(of_g, _derivatives(zero, eta))))
        return total[0], total[1], total[2]

    def parameter_derivatives(self, y: Floats, eta: Floats) -> Mapping[str, Derivatives]:
        positive, zero = self._split(y)
        at_zero = self._at_zero(zero, eta)
        (g1, g2, g3), along_logit = self._g_derivatives(self._g(at_zero.value, self.logit[zero.places])[1])
        f1, f2, _ = inner = _derivatives(zero, eta)
        shape = (3, *eta.shape)
        results = {ZERO: _assembled(shape, (zero, 0 if along_logit is None else chain_of_change(along_logit, inner)))}
        own, of_zero = _parameter_derivatives(positive, eta), _parameter_derivatives(zero, eta)
        for name in {**own, **of_zero}:
            d0 = at_zero.scores.get(name, 0)
            _, d1, d2 = of_zero.get(name, (0, 0, 0))
            through_g = g1 * d0, g2 * d0 * f1 + g1 * d1, (g3 * f1**2 + g2 * f2) * d0 + 2 * g2 * f1 * d1 + g1 * d2
            results[name] = _assembled(shape, (positive, own.get(name, 0)), (zero, through_g))
        return {name: (total[0], total[1], total[2]) for name, total in results.items()}

    def normaliser(self, y: Floats) -> tuple[Floats, Mapping[str, Floats]]:
        value, scores = self.count.normaliser(y)
        plain_zero = (y == 0) & ~self._has_g(y)  # its probability is π itself
        value = np.where(y > 0, value, 0) + special.log_expit(np.where(plain_zero, self.logit, -self.logit))
        scores = {name: np.where(y > 0, score, 0) for name, score in scores.items()}
        return value, scores | {ZERO: plain_zero - special.expit(self.logit)}

    def _log_zero(self, eta: Floats) -> Floats:
        return np.minimum(self.count.log_density(np.zeros(len(self.logit)), eta), _ALL_BUT_CERTAIN)

    def mean(self, eta: Floats) -> Floats:
        return self._scale(eta) * self.count.mean(eta)

    def variance(self, eta: Floats) -> Floats:
        scale, mean = self._scale(eta), self.count.mean(eta)
        return scale * (self.count.variance(eta) + (1 - scale) * mean**2)

    def distribution(self, y: Floats, eta: Floats) -> Floats:
        return 1 - self._scale(eta) * (1 - self.count.distribution(y, eta))

    def latent_variance(self, mean: Floats) -> Floats:
        """The count's own, at its mean where π does not strike."""
        return self.count.latent_variance(mean / special.expit(-self.logit).mean())


class ZeroInflated(WithZeros):
    """With probability π the response is zero, and otherwise it is the count. At a zero, g = log(exp ζ + exp ℓ(0))."""

    def _has_g(self, y: Floats) -> NDArray[np.bool_]:
        return y == 0

    def _g(self, log_zero: Floats, logit: Floats) -> tuple[Floats, Floats, Floats]:
        from_count = special.expit(log_zero - logit)  # the chance that a zero is the count's
        return np.logaddexp(logit, log_zero), from_count, special.expit(logit - log_zero)

    def _g_derivatives(self, first: Floats) -> tuple[Derivatives, Derivatives | None]:
        second = first * (1 - first)
        third = second * (1 - 2 * first)
        return (first, second, third), (1 - first, -second, -third)

    def _scale(self, eta: Floats) -> Floats:
        return special.expit(-self.logit)

    def draw(self, random: np.random.Generator, eta: Floats) -> Floats:
        return np.where(random.random(eta.shape) < special.expit(self.logit), 0.0, self.count.draw(random, eta))

    def at_limits(self, y: Floats) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        return self.count.at_limits(y)


class Hurdle(WithZeros):
    """With probability π the response is zero, and otherwise a positive count. There g = −log(1 − exp ℓ(0))."""

    def _has_g(self, y: Floats) -> NDArray[np.bool_]:
        return y > 0

    def _g(self, log_zero: Floats, logit: Floats) -> tuple[Floats, Floats, Floats]:
        positive = -np.expm1(np.minimum(log_zero, _ALL_BUT_CERTAIN))
        return -np.log(positive), np.exp(log_zero) / positive, np.zeros(log_zero.shape)

    def _g_derivatives(self, first: Floats) -> tuple[Derivatives, Derivatives | None]:
        second = first * (1 + first)
        return (first, second, second * (1 + 2 * first)), None

    def _scale(self, eta: Floats) -> Floats:
        return special.expit(-self.logit) / -np.expm1(self._log_zero(eta))

    def draw(self, random: np.random.Generator, eta: Floats) -> Floats:
        y = np.zeros(len(eta))
        waiting = np.flatnonzero(random.random(len(eta)) >= special.expit(self.logit))
        for _ in range(_REJECTIONS):
            y[waiting] = self.count.take(waiting).draw(random, eta[waiting])
            waiting = waiting[y[waiting] == 0]
        # Where zeros are likely the counts are small, so a walk up from 1 is short.
        left = random.random(len(waiting)) * -np.expm1(self._log_zero(eta)[waiting])
        for count in range(1, _MOST_COUNTS):
            if not len(waiting):
                return y
            y[waiting] = count
            probability = np.exp(self.count.take(waiting).log_density(y[waiting], eta[waiting]))
            left = left - probability
            goes_on = (left > 0) & (probability > 0)
            waiting, left = waiting[goes_on], left[goes_on]
        raise InputError("The counts beyond the hurdle have too long a tail to be drawn. Use another family.")

    def at_limits(self, y: Floats) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """A zero says nothing of η, so it is at both limits."""
        return y <= 1, self.count.at_limits(y)[1] | (y == 0)


def _kernel(rows: _Rows, eta: Floats) -> Kernel:
    own = eta[..., rows.places]
    return rows.family.kernel(rows.y, own) if own.size else Kernel(own, own, {})


def _derivatives(rows: _Rows, eta: Floats) -> Derivatives:
    own = eta[..., rows.places]
    return rows.family.derivatives(rows.y, own) if own.size else (own, own, own)


def _parameter_derivatives(rows: _Rows, eta: Floats) -> Mapping[str, Derivatives]:
    return rows.family.parameter_derivatives(rows.y, eta[..., rows.places]) if len(rows.y) else {}


def _assembled(shape: tuple[int, ...], *pieces: tuple[_Rows, Any]) -> Floats:
    """The sum of pieces that each lie on some of the rows."""
    total = np.zeros(shape)
    (rows, values), *others = pieces
    total[..., rows.places] = values
    for rows, values in others:
        total[..., rows.places] += values
    return total
