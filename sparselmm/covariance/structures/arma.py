"""The autoregressive moving average."""

from numbers import Integral
from typing import Any

import numpy as np

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.kinds import Variance
from sparselmm.covariance.partials import slopes, to_coefficients
from sparselmm.covariance.points import Points
from sparselmm.covariance.polynomial import LagPolynomial, partials_of
from sparselmm.covariance.registry import register
from sparselmm.covariance.structure import CovarianceStructure, Setting
from sparselmm.errors import InputError

HIGHEST_ORDER = 30


@register("arma")
class ARMA(CovarianceStructure):
    """cov(i, j) = variance * the autocorrelation of x[t] = Σ phi[a] x[t - a] + e[t] + Σ theta[b] e[t - b]

    `p` and `q` count the phi and the theta. One that is left out is 0; with both left out, each is 1.
    """

    p = Setting(1)
    q = Setting(1)
    variance = Variance()
    phi = LagPolynomial("p", 1, 0.5, -0.5, 0.95)
    theta = LagPolynomial("q", -1, -0.2, 0.7, -0.8)

    def __init__(self, /, **values: Any) -> None:
        orders = {name: values.get(name, 0 if values.keys() & {"p", "q"} else 1) for name in ("p", "q")}
        for name, order in orders.items():
            if isinstance(order, bool) or not isinstance(order, Integral) or not 0 <= int(order) <= HIGHEST_ORDER:
                raise InputError(f"arma's {name} must be a whole number from 0 to {HIGHEST_ORDER}, not {order!r}.")
        super().__init__(**orders | values)

    @property
    def _partials(self) -> Floats:
        return np.r_[partials_of(self.phi, 1) if self.p else [], partials_of(self.theta, -1) if self.q else []]

    def covariance(self, points: Points) -> Floats:
        lags, places = _distinct(points.lag)
        return self.variance * _autocorrelations(self._partials, self.p, lags)[places]

    def derivatives(self, points: Points) -> dict[str, Floats]:
        lags, places = _distinct(points.lag)
        moved = self.variance * slopes(lambda partials: _autocorrelations(partials, self.p, lags), self._partials)
        return {
            "variance": _autocorrelations(self._partials, self.p, lags)[places],
            "phi": moved[: self.p, places],
            "theta": moved[self.p :, places],
        }


def _distinct(lag: Ints) -> tuple[Ints, Ints]:
    """Some lags, and where each entry lies among them."""
    if lag.max() < lag.size:
        return np.arange(lag.max() + 1), lag
    lags, places = np.unique(lag, return_inverse=True)
    return lags, places.reshape(lag.shape)


def _autocorrelations(partials: Any, p: int, lags: Ints) -> Any:
    """cᵀ Aˡᵃᵍ c / cᵀc, for x = cᵀs and a state s of uncorrelated unit variables that A carries one step on.

    A never lengthens a vector, so this is a valid correlation however near the roots come to the unit circle, where
    the Yule-Walker equations are singular. Repeated squaring makes a lag cost its logarithm.
    """
    theta = -to_coefficients(partials[..., p:])
    transition = _lattice(partials[..., :p], max(p, theta.shape[-1] + 1))
    loading = earlier = np.zeros_like(transition[..., :1]) + np.eye(transition.shape[-1], 1)
    for order in range(theta.shape[-1]):
        earlier = transition @ earlier
        loading = loading + theta[..., order, None, None] * earlier
    moved = np.repeat(loading, len(lags), axis=-1)
    for bit in range(int(lags.max()).bit_length()):
        moved = np.where(lags >> bit & 1, transition @ moved, moved)
        transition = transition @ transition
    return np.sum(loading * moved, axis=-2) / np.sum(loading**2, axis=-2)


def _lattice(partials: Any, size: int) -> Any:
    """The transition of an autoregression's standardised backward prediction errors: one rotation per order."""
    batch, order = partials.shape[:-1], partials.shape[-1]
    sines = np.concatenate([partials, np.zeros((*batch, size - order))], axis=-1)[..., None]
    cosines = np.sqrt((1 - sines) * (1 + sines))
    forward, rows = np.zeros((*batch, size)), []
    for stage, backward in reversed(list(enumerate(np.eye(size)))):
        sine, cosine = sines[..., stage, :], cosines[..., stage, :]
        rows.append(cosine * backward - sine * forward)
        forward = sine * backward + cosine * forward
    return np.stack([forward, *rows[:0:-1]], axis=-2)
