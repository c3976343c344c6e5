"""The cumulative model for ordered categories (McCullagh, 1980)."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats
from sparselmm.covariance.kinds import Kind
from sparselmm.covariance.points import Context
from sparselmm.families.family import ClosedForm, Kernel, ResponseSummary
from sparselmm.families.kinds import Spread
from sparselmm.families.links import BinaryLink, Derivatives, Logit


class Ordinal(ClosedForm):
    """P(y ≤ j) = F(thresholdⱼ − η), where y is a category's position, from 1.

    Inside a fit the first threshold is zero and X keeps its intercept, so that the thresholds are as well conditioned
    as X is. The parameters are the `gaps` between the thresholds. A row's probability depends only on the two
    thresholds beside its category, so its derivatives are along those: `"lower"` and `"upper"`.
    """

    outcome = "categories"
    links = ("logit", "probit", "cloglog")
    log_concave = True
    mean_is_inverse_link = False
    link: BinaryLink
    categories: tuple[str, ...] = ()
    gaps: tuple[float, ...] = ()

    def kinds(self, response: ResponseSummary) -> dict[str, Kind]:
        starts = np.ones(len(self.categories) - 2)
        if response.frequencies is not None:
            starts = np.diff(self.link.eta(np.cumsum(response.frequencies)[:-1] / response.frequencies.sum()))
        return {"gaps": Spread(starts, per="level").adapted(Context(levels=self.categories[1:-1]), self, 1.0)}

    @property
    def thresholds(self) -> Floats:
        return np.cumsum([0, *self.gaps])

    def _ends(self, y: Floats, eta: Floats) -> tuple[Floats, Floats]:
        """The range of the latent error that gives each row its category."""
        cuts = np.r_[-np.inf, self.thresholds, np.inf]
        position = y.astype(np.intp)
        return cuts[position - 1] - eta, cuts[position] - eta

    def _relative_derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats]:
        """Along the lower and along the upper threshold: the derivatives of p, p′ and p″, each over p."""
        lower, upper = self._ends(y, eta)
        _, at_lower, at_upper = self.link.interval(lower, upper)

        def along(end: Floats, density: Floats) -> Floats:
            first, second = self.link.log_slope_derivatives(np.where(density != 0, end, 0))
            return np.array([density, -density * first, density * (first**2 + second)])

        return along(lower, -at_lower), along(upper, at_upper)

    def kernel(self, y: Floats, eta: Floats) -> Kernel:
        value, at_lower, at_upper = self.link.interval(*self._ends(y, eta))
        return Kernel(value, at_lower - at_upper, {"lower": -at_lower, "upper": at_upper})

    def derivatives(self, y: Floats, eta: Floats) -> Derivatives:
        p1, p2, p3 = -np.add(*self._relative_derivatives(y, eta))  # a rise of η is a fall of both thresholds
        second = np.minimum(p2 - p1**2, 0)
        return p1, second, p3 - p1 * (3 * second + p1**2)

    def parameter_derivatives(self, y: Floats, eta: Floats) -> Mapping[str, Derivatives]:
        lower, upper = self._relative_derivatives(y, eta)
        p1, p2, _ = -(lower + upper)

        def of_logarithm(changes: Floats) -> Derivatives:
            of_first = changes[1] - p1 * changes[0]
            return changes[0], of_first, changes[2] - p2 * changes[0] - 2 * p1 * of_first

        return {"lower": of_logarithm(lower), "upper": of_logarithm(upper)}

    def along_parameters(self, y: Floats, along: Mapping[str, Floats]) -> Mapping[str, Floats]:
        """A gap is the width of one inner category. It moves every threshold from that category's upper one on."""
        inner = np.arange(2, len(self.categories))
        return {
            "gaps": along["upper"][:, None] * (y[:, None] >= inner) + along["lower"][:, None] * (y[:, None] > inner)
        }

    def probabilities(self, eta: Floats) -> Floats:
        """Those of all the categories, as (categories, rows)."""
        positions = range(1, len(self.categories) + 1)
        return np.exp([self.log_density(np.full(len(eta), float(position)), eta) for position in positions])

    def draw(self, random: np.random.Generator, eta: Floats) -> Floats:
        latent = eta + self.link.eta(random.random(eta.shape))
        return 1.0 + np.searchsorted(self.thresholds, latent)

    def mean(self, eta: Floats) -> Floats:
        """The expected position."""
        return len(self.categories) - self.link.mean(self.thresholds - eta[..., None]).sum(axis=-1)

    def variance(self, eta: Floats) -> Floats:
        distances = np.arange(1, len(self.categories) + 1)[:, None] - self.mean(eta)
        return (self.probabilities(eta) * distances**2).sum(axis=0)

    def distribution(self, y: Floats, eta: Floats) -> Floats:
        return self.link.mean(self._ends(y, eta)[1])

    def at_limits(self, y: Floats) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        return y == 1, y == len(self.categories)

    @property
    def ratio(self) -> str | None:
        return "odds ratio" if isinstance(self.link, Logit) else None
