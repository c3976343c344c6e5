"""The likelihood of the further families and their parts, from a log density alone. Nothing here calls sparselmm."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from benchmarks.studies.campaign import densities
from benchmarks.studies.campaign.blocks import Effects
from benchmarks.studies.campaign.generalised import VAST, DenseMixed
from benchmarks.studies.campaign.parameters import Parameter, Parameters, positive
from benchmarks.studies.campaign.search import Comparison, attempt, climb

# Each family's own parameter: its name, and an ordinary value.
OWN = {
    "beta_binomial": ("precision", 8.0),
    "negative_binomial": ("shape", 3.0),
    "negative_binomial_1": ("alpha", 1.0),
    "gamma": ("shape", 3.0),
    "beta": ("precision", 8.0),
    "censored": ("sigma", 1.0),
    "student": ("scale", 1.0),
}
_ALONG_ETA, _ALONG_OWN = 1e-3, 1e-5  # the steps of differences
_LIMIT = 25.0  # a logarithm or logit beyond which a parameter is on its limit, to rounding
_WIDEST_ETA = 200.0  # within which no density overflows
# The least curvature at a mode, where the prior's alone is 1: that may set a rule's width; that is sound for Laplace's
# approximation; and that can be inverted.
_NARROW, _FLAT, _SINGULAR = 0.5, 0.05, 1e-3
_POINTS = 49  # of the trapezoidal rule; twice as many where a level's integrand may have several peaks
_OUTER_NODES, _INNER_NODES = 5, 15  # of the nested integral
_PROPER_AT_ZERO = ("beta_binomial", "negative_binomial_1")  # given a positive count, as their mean goes to zero
_FURTHER_OUT = 5  # times β
_FINER = 3  # times as many points or nodes judge a fit


@dataclass(frozen=True)
class Law:
    """The distribution of a response, given η."""

    family: str
    link: str = "logit"  # of an ordinal response
    zeros: str = ""  # "zero_inflation" or "hurdle"
    zero_columns: tuple[str, ...] = ()
    dispersion_columns: tuple[str, ...] = ()

    @property
    def several_peaks(self) -> bool:
        """Whether the density is so far from log-concave that the effects may have several modes."""
        return self.family == "student" or self.zeros == "zero_inflation"


def _part(label: str, size: int, typical: float) -> Parameter:
    """The coefficients of a logit or a logarithm, which start near a typical constant."""
    origin = np.r_[typical, np.zeros(size - 1)]
    return Parameter(
        label,
        size,
        lambda free: origin + free,
        lambda values: np.nan_to_num(values, posinf=2 * _LIMIT, neginf=-2 * _LIMIT) - origin,
        lambda scores: 0.7 * scores,
    )


def _later_thresholds(count: int) -> Parameter:
    """Each one's distance from the first, whose place the intercept takes."""
    return Parameter(
        "threshold",
        count,
        lambda free: np.exp(free).cumsum(axis=1),
        lambda values: np.log(np.diff(values, prepend=0)),
        lambda scores: 0.3 * scores,
    )


def _own_parameters(law: Law, y: pd.Series) -> dict[str, Parameter]:
    own = {}
    if law.family == "ordinal":
        own["thresholds"] = _later_thresholds(y.nunique() - 2)
    elif law.dispersion_columns:
        own["dispersion"] = _part("dispersion", len(law.dispersion_columns), np.log(OWN[law.family][1]))
    elif law.family in OWN:
        name, typical = OWN[law.family]
        own["constant"] = positive(f".*: {name}$", typical, 0.7)
    if law.family == "student":
        own["df"] = positive(".*: df$", 5.0, 0.7)
    if law.zeros:
        own["zero"] = _part("zero", len(law.zero_columns), -1.0)
    return own


def _rough_link(law: Law, table: pd.DataFrame) -> pd.Series:
    y = table["y"]
    if law.family in ("binomial", "beta_binomial"):
        return np.log((y + 0.5) / (table["trials"] - y + 0.5))
    if law.family in ("poisson", "negative_binomial", "negative_binomial_1", "gamma"):
        return np.log(y + 0.5) - table["offset"]
    return special.logit(y.clip(0.02, 0.98)) if law.family == "beta" else y


class DenseLaw(DenseMixed):
    """The unconstrained parameters are β, the entries of each Λ, and the law's own. Derivatives are differences.

    `integral` is "laplace"; "scalar", for one random intercept; or "nested", for subjects' within sites'.
    """

    def __init__(
        self, table: pd.DataFrame, fixed: Sequence[str], terms: Sequence[Effects], block: str, law: Law, integral: str
    ) -> None:
        super().__init__(table, fixed, terms, block, integral != "scalar", _rough_link(law, table))
        self.law, self.integral = law, integral
        self.own = _own_parameters(law, table["y"])
        self.own_parameters = Parameters(list(self.own.values()))
        self.parameters = Parameters([self.beta, *(term.parameter for term in terms), *self.own.values()])
        self.responses = densities.Rows(*(self._padded([name]) for name in ("y", "trials", "side")))
        self.zero_design, self.dispersion_design = self._padded(law.zero_columns), self._padded(law.dispersion_columns)

    def _padded(self, columns: Sequence[str]) -> np.ndarray:
        return self.table[list(columns)].to_numpy(float)[self.places]

    def _own(self, free: np.ndarray) -> np.ndarray:
        return free[len(free) - self.own_parameters.size :]

    def _values(self, eta: np.ndarray, own: np.ndarray) -> np.ndarray:
        constrained = self.own_parameters.constrain(own[None])
        values = {name: constrained[one][0] for name, one in self.own.items()}
        return self._log_density(eta.clip(-_WIDEST_ETA, _WIDEST_ETA), values) * self.present[..., None]

    def _log_density(self, eta: np.ndarray, values: dict) -> np.ndarray:
        law, rows = self.law, self.responses
        if law.family == "ordinal":
            cuts, category = np.r_[-np.inf, 0, values["thresholds"], np.inf], rows.y.astype(int)
            return densities.ordinal(law.link, cuts[category] - eta, cuts[category + 1] - eta)
        density, own = densities.DENSITIES[law.family], values.get("constant")
        if law.dispersion_columns:
            own = np.exp((self.dispersion_design @ values["dispersion"]).clip(-_LIMIT, _LIMIT))[..., None]
        if law.family == "student":
            return density(rows, eta, own, values["df"])
        if not law.zeros:
            return density(rows, eta, own)
        logit = (self.zero_design @ values["zero"])[..., None]
        if law.zeros == "zero_inflation":
            return densities.zero_inflation(rows.y, density(rows, eta, own), logit)
        return densities.hurdle(rows.y, density(rows, eta, own), density(rows._replace(y=0.0), eta, own), logit)

    def _rows(self, eta: np.ndarray, own: np.ndarray) -> list[np.ndarray]:
        below, value, above = self._values(np.stack([eta - _ALONG_ETA, eta, eta + _ALONG_ETA]), own)
        return [value, (above - below) / (2 * _ALONG_ETA), (2 * value - above - below) / _ALONG_ETA**2]

    def _curvature(self, U: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Where the integrand is not concave, the rows that make it so are left out, so that a step still climbs."""
        exact = super()._curvature(U, weight)
        concave = np.linalg.eigvalsh(exact)[:, :1, None] > (_NARROW if self.integral == "scalar" else _SINGULAR)
        return exact if concave.all() else np.where(concave, exact, super()._curvature(U, weight.clip(0)))

    def __call__(self, free: np.ndarray, finer: int = 1) -> tuple[float, np.ndarray]:
        own, (fixed, U) = self._own(free), self._predictor(free)
        at_mode = (fixed, U, own, *self._mode(fixed, U, own))
        if self.integral == "laplace":
            value, along_eta, along_U, along_own = self._laplace(*at_mode)
        elif self.integral == "nested":
            value, along_eta, along_U, along_own = self._nested(*at_mode, finer)
        else:
            grid = np.linspace(-1, 1, _POINTS * finer * (1 + self.law.several_peaks))
            value, along_eta, along_U, along_own = self._quadrature(*at_mode, grid)
        here = along_own(own)
        slopes = [(along_own(own + step) - here) / _ALONG_OWN for step in _ALONG_OWN * np.eye(len(own))]
        return value, np.concatenate([*self._gradient(free, along_eta, along_U), slopes])

    def _nested(self, fixed, U, own, mode, curvature, finer):
        """Gauss and Hermite's rule over a site's effect v, and at each of its nodes over each subject's effect u.

        The normal approximation at the mode places the nodes. The axes are (sites, subjects, v's nodes, u's nodes).
        """
        outer, outer_masses = _hermite(_OUTER_NODES * finer)
        inner, inner_masses = _hermite(_INNER_NODES * finer)
        v_width = np.sqrt(np.linalg.inv(curvature)[:, -1:, -1:, None])
        v_shift = v_width * outer[:, None]
        precision = np.diagonal(curvature, axis1=1, axis2=2)[:, :-1, None, None]
        u = mode[:, :-1, :, None] - curvature[:, :-1, -1:, None] / precision * v_shift + inner / np.sqrt(precision)
        v = mode[:, -1:, :, None] + v_shift
        effects = np.concatenate([u, v + 0 * inner], axis=1).reshape(*mode.shape[:2], -1)
        eta, of_subject = fixed + U @ effects, self.z[0][..., 0]
        value, slope, _ = self._rows(eta, own)

        by_u = (of_subject.mT @ value).reshape(u.shape) - u**2 / 2 + inner_masses - np.log(precision) / 2
        subjects = special.logsumexp(by_u, axis=3, keepdims=True)
        by_v = subjects.sum(axis=1, keepdims=True) - v**2 / 2 + outer_masses[:, None] + np.log(v_width)
        sites = special.logsumexp(by_v, axis=2, keepdims=True)
        posterior = of_subject @ np.exp(by_u - subjects + by_v - sites).reshape(*u.shape[:2], -1)
        scores = slope * posterior
        return (
            sites.sum(),
            scores.sum(axis=2),
            scores @ effects.mT,
            lambda other: (self._values(eta, other) * posterior).sum(),
        )

    def degenerate(self, free: np.ndarray) -> bool:
        """Where a density is not log-concave, a mode can flatten, and Laplace's −log|H|/2 then grows without bound."""
        if self._largest_deviation(free) > VAST:
            return True
        if self.integral != "laplace":
            return False
        own, (fixed, U) = self._own(free), self._predictor(free)
        try:
            mode, _ = self._mode(fixed, U, own)
        except np.linalg.LinAlgError:  # too flat for Newton's steps to settle
            return True
        weight = self._rows(fixed + U @ mode, own)[2]
        return bool(np.linalg.eigvalsh(super()._curvature(U, weight)).min() < _FLAT)

    def separated(self, peak: np.ndarray) -> bool:
        """Whether a term of the zero part sets the zeros apart, or β runs away. The cases seldom separate otherwise."""
        zero = self.table["y"] == 0
        columns = [self.table[name] for name in self.law.zero_columns[1:]]
        apart = any(x[zero].max() <= x[~zero].min() or x[~zero].max() <= x[zero].min() for x in columns)
        return apart or self._counts_vanish(peak)

    def _counts_vanish(self, peak: np.ndarray) -> bool:
        """Whether the likelihood is higher far out, where some positive counts beyond a hurdle have a mean of zero."""
        if self.law.zeros != "hurdle" or self.law.family not in _PROPER_AT_ZERO:
            return False
        value, free = climb(self, peak * np.where(np.arange(len(peak)) < self.beta.size, _FURTHER_OUT, 1))
        return value > attempt(self, peak)[0] and self._predictor(free)[0][self.responses.y > 0].min() < -_LIMIT

    def compare(self, coefficients: np.ndarray, estimates: pd.Series) -> Comparison:
        if self.law.family == "ordinal":
            thresholds = estimates[estimates.index.str.match("threshold")]
            coefficients = np.r_[-thresholds.iloc[0], coefficients[1:]]
            estimates = pd.concat([estimates.drop(thresholds.index), thresholds.iloc[1:] - thresholds.iloc[0]])
        free = self._free(coefficients, estimates)
        loglik = self(free, _FINER)[0]
        return Comparison(loglik, abs(loglik - self(free)[0]), 0.0, free)


def _hermite(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes, and the log masses of a rule for ∫ f(x) dx / √(2π)."""
    nodes, weights = special.roots_hermitenorm(count)
    return nodes, np.log(weights / np.sqrt(2 * np.pi)) + nodes**2 / 2
