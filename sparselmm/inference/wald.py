"""Wald tests and intervals: for contrasts of the fixed effects, and for the covariance parameters.

The fixed effects have a covariance and a method for degrees of freedom, and every table and test goes through those.
A contrast is a row L over the estimable columns of X. One that holds a NaN is not estimable, and gives NaN.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy import special

from sparselmm.arrays import Floats
from sparselmm.design.encoding import Design
from sparselmm.errors import InputError
from sparselmm.families.family import Family, GaussianFamily
from sparselmm.families.links import Link
from sparselmm.inference.between_within import Strata, smallest_df
from sparselmm.inference.information import coefficient_covariance, parameter_errors, sensitivity_of
from sparselmm.inference.kenward_roger import adjusted_covariance
from sparselmm.inference.profile import profile_limits
from sparselmm.inference.sandwich import POWERS, sandwich_of
from sparselmm.labels import square, table
from sparselmm.messages import require_choice
from sparselmm.model.fitted import FittedModel, Options, beta_of, covariance_used, maximum_of, rows_of

_LARGEST_QUANTILE = 1e99  # as df nears zero SciPy's quantile stalls, at 1e100 or more, far short of the true one


class WaldTable(NamedTuple):
    estimate: Floats
    std_error: Floats
    df: Floats
    statistic: Floats
    p_value: Floats
    lower: Floats
    upper: Floats


def _finite(df: Floats | float) -> Floats:
    return np.minimum(df, 1e18)  # where Student's distribution is the normal to the last digit


def t_quantile(df: Floats | float, confidence: float) -> Floats:
    """The standard errors on each side of an estimate that make its interval."""
    quantile = special.stdtrit(_finite(df), (1 + confidence) / 2)
    return np.where(quantile > _LARGEST_QUANTILE, np.inf, quantile)


def t_table(estimate: Floats, std_error: Floats, df: Floats, confidence: float, null: Floats | float = 0) -> WaldTable:
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = (estimate - null) / std_error
    margin = t_quantile(df, confidence) * std_error
    p_value = 2 * special.stdtr(_finite(df), -np.abs(statistic))
    return WaldTable(estimate, std_error, df, statistic, p_value, estimate - margin, estimate + margin)


def through_link(link: Link, found: WaldTable) -> WaldTable:
    """The standard error is the delta method's. The test stays that of the link scale, as the interval does."""
    return found._replace(
        estimate=link.mean(found.estimate),
        std_error=link.mean_slope(found.estimate) * found.std_error,
        lower=link.mean(found.lower),
        upper=link.mean(found.upper),
    )


def bounded_table(estimate: Floats, std_error: Floats, lower: Floats, upper: Floats, confidence: float) -> WaldTable:
    """Wald intervals on a scale that stretches each range over the whole line: a logarithm or a logit.

    On a limit, where that scale fails, the plain interval is cut at the limit. Where zero is a limit, the test of
    zero is one-sided.
    """
    plain = t_table(estimate, std_error, np.full(len(estimate), np.inf), confidence)
    margin = np.array([plain.lower, plain.upper]) - estimate
    with np.errstate(all="ignore"):
        above, below = estimate - lower, upper - estimate
        logit = lower + (upper - lower) * special.expit(np.log(above / below) + margin * (1 / above + 1 / below))
        stretched = np.where(np.isfinite(upper), logit, lower + above * np.exp(margin / above))
        inside = np.isfinite(lower) & (above > 0) & (below > 0)
        limits = np.where(inside, stretched, np.clip(estimate + margin, lower, upper))
    return plain._replace(p_value=plain.p_value / np.where(lower == 0, 2, 1), lower=limits[0], upper=limits[1])


class JointTest(NamedTuple):
    num_df: float
    den_df: float
    statistic: float  # F; times num_df it is χ², where den_df is infinite
    p_value: float


@dataclass(frozen=True)
class WaldInference:
    coefficients: Floats  # β
    basis: Floats  # a contrast L is L · basis on the working coefficients, where no origin costs digits
    covariance: Floats  # of the working coefficients
    df: Callable[[Floats], Floats]  # of each row of L

    def contrast_covariance(self, contrasts: Floats) -> Floats:
        working = contrasts @ self.basis
        return working @ self.covariance @ working.T

    def variances(self, contrasts: Floats) -> Floats:
        working = contrasts @ self.basis
        return np.einsum("lp,lp->l", working @ self.covariance, working)

    def table(self, contrasts: Floats, confidence: float, null: Floats | float = 0) -> WaldTable:
        """A t test and an interval for each row."""
        known = ~np.isnan(contrasts).any(axis=1)
        df = np.full(len(contrasts), np.nan)
        with np.errstate(divide="ignore", invalid="ignore"):
            df[known] = self.df(contrasts[known])
        return t_table(contrasts @ self.coefficients, np.sqrt(self.variances(contrasts)), df, confidence, null)

    def joint(self, contrasts: Floats, null: Floats | float = 0) -> JointTest:
        """An F test that all rows hold at once. Rows that follow from the others do not count."""
        if np.isnan(contrasts).any() or not contrasts.any():
            return JointTest(*[np.nan if np.isnan(contrasts).any() else 0, np.nan, np.nan, np.nan])
        null, working = np.broadcast_to(null, len(contrasts)), contrasts @ self.basis
        lengths = np.linalg.norm(working, axis=1)
        lengths[lengths == 0] = 1
        left, values, _ = np.linalg.svd(working / lengths[:, None], full_matrices=False)
        rank = int((values > 1e-9 * values[0]).sum())
        scaled = null / lengths
        if np.abs(scaled - left[:, :rank] @ (scaled @ left[:, :rank])).max() > 1e-8 * np.abs(scaled).max():
            raise InputError("The contrasts depend on each other and their values do not, so no β satisfies them all.")
        mixture = (left[:, :rank] / values[:rank]).T / lengths  # to orthonormal rows, for a well-posed solve
        covariance = self.contrast_covariance(mixture @ contrasts)
        if np.isnan(covariance).any():  # from an indefinite information
            return JointTest(rank, np.nan, np.nan, np.nan)
        if np.linalg.eigvalsh(covariance)[0] <= 1e-14 * np.trace(covariance):  # a sandwich on too few clusters
            return JointTest(rank, np.nan, np.nan, np.nan)
        gap = mixture @ (contrasts @ self.coefficients - null)
        with np.errstate(divide="ignore", invalid="ignore"):
            scale, df = self._joint_reference(contrasts, mixture @ contrasts)
        statistic = float(scale * gap @ np.linalg.solve(covariance, gap) / rank)
        p_value = special.chdtrc(rank, rank * statistic) if df > 1e12 else special.fdtrc(rank, df, statistic)
        return JointTest(rank, df, statistic, float(p_value))

    def for_terms(self) -> "WaldInference":
        """For the joint tests of whole terms, where nobody has chosen the rows that state them."""
        return self

    def _joint_reference(self, contrasts: Floats, independent: Floats) -> tuple[float, float]:
        """A factor for F, and its denominator's degrees of freedom."""
        return 1, float(self.df(contrasts[contrasts.any(axis=1)]).min())


@dataclass(frozen=True)
class Satterthwaite(WaldInference):
    slopes: Floats | None = None  # of the model's covariance along a square root of Cov(θ̂); a sandwich has none

    def _joint_reference(self, contrasts: Floats, independent: Floats) -> tuple[float, float]:
        """Fai and Cornelius: F is a mean of independent squared t's, and is given the F that has the same mean.

        The t's are the principal axes of the rows as they are stated.
        """
        values, axes = np.linalg.eigh(self.covariance)
        axes = np.linalg.svd(contrasts @ self.basis @ (axes * np.sqrt(values.clip(0))), full_matrices=False)[0]
        df = self.df(axes[:, : len(independent)].T @ contrasts)
        if df.min() <= 2:  # no mean exists
            return 1, float(df.min() if np.ptp(df) < 1e-5 else 2)
        return 1, float(2 + len(df) / np.sum(1 / (df - 2)))

    def for_terms(self) -> WaldInference:
        """A sandwich has no slopes. Its t's stay the principal axes, for which the rows must be orthonormal."""
        if self.slopes is None:
            return self
        return _AllDirections(self.coefficients, self.basis, self.covariance, self.df, self.slopes)


@dataclass(frozen=True)
class _AllDirections(WaldInference):
    slopes: Floats

    def _joint_reference(self, contrasts: Floats, independent: Floats) -> tuple[float, float]:
        """Any basis that is orthonormal under the estimates' covariance gives independent t's, and each has other df.

        So 1 / df is averaged over all directions. For the unit vector u it is ½ Σ (uᵀSu)², over the relative slopes S.
        """
        working, rank = independent @ self.basis, len(independent)
        relative = np.linalg.solve(working @ self.covariance @ working.T, working @ self.slopes @ working.T)
        traces = np.einsum("dll->d", relative)
        mean_square = (traces @ traces + 2 * np.einsum("dlm,dml->", relative, relative)) / (rank * (rank + 2))
        return 1, float(2 / mean_square)


@dataclass(frozen=True)
class KenwardRoger(WaldInference):
    unadjusted: Floats
    slopes: Floats

    def _joint_reference(self, contrasts: Floats, independent: Floats) -> tuple[float, float]:
        working, rank = independent @ self.basis, len(independent)
        relative = np.linalg.solve(working @ self.unadjusted @ working.T, working @ self.slopes @ working.T)
        a1, a2 = np.square(np.einsum("dll->d", relative)).sum(), np.einsum("dlm,dml->", relative, relative)
        # The general form is built to give two exact tests, but is 0/0 where they have 2 degrees of freedom.
        if rank * a2 - a1 <= 1e-10 * a1:  # analysis of variance: one variance scales all the contrasts
            return 1, float(2 * rank / a2)
        if abs((rank + 1) * a1 - 2 * a2) <= 1e-6 * a2 and (df := 2 * rank / a1 - rank + 1) > 0:  # Hotelling's T²
            return float(df / (df + rank - 1)), float(df)
        b = (a1 + 6 * a2) / (2 * rank)
        g = ((rank + 1) * a1 - (rank + 4) * a2) / ((rank + 2) * a2)
        c1, c2, c3 = np.array([g, rank - g, rank + 2 - g]) / (3 * rank + 2 * (1 - g))
        mean = 1 / (1 - a2 / rank)
        variance = 2 / rank * (1 + c1 * b) / ((1 - c2 * b) ** 2 * (1 - c3 * b))
        df = 4 + (rank + 2) / (rank * variance / (2 * mean**2) - 1)
        scale = df / (mean * (df - 2))
        return (float(scale), float(df)) if df > 0 and scale > 0 else (np.nan, np.nan)  # no F has these moments


def satterthwaite_df(contrasts: Floats, basis: Floats, covariance: Floats, slopes: Floats) -> Floats:
    """2v² / Var(v), for v = LΦLᵀ and Φ's slopes along a square root of the parameters' covariance."""
    working = contrasts @ basis
    variances, squares = np.einsum("lp,lp->l", working @ covariance, working), np.zeros(len(working))
    for slope in slopes:
        squares += (np.einsum("lp,lp->l", working @ slope, working) / variances) ** 2
    return 2 / squares


def constant_df(contrasts: Floats, df: float) -> Floats:
    return np.full(len(contrasts), df)


# Each method takes a fit, its options, and the asymptotic inference, whose covariance is the model's or a sandwich.
DfMethod = Callable[[FittedModel, Options, WaldInference], WaldInference]


def _satterthwaite(fit: FittedModel, options: Options, asymptotic: WaldInference) -> WaldInference:
    beta, basis, covariance = asymptotic.coefficients, asymptotic.basis, asymptotic.covariance
    if options.covariance != "model" and len(beta):
        return Satterthwaite(beta, basis, covariance, sandwich_of(fit, options).df)
    slopes = sensitivity_of(fit, options.information).slopes
    df = partial(satterthwaite_df, basis=basis, covariance=covariance, slopes=slopes)
    return Satterthwaite(beta, basis, covariance, df, slopes)


def _kenward_roger(fit: FittedModel, options: Options, asymptotic: WaldInference) -> WaldInference:
    sensitivity = sensitivity_of(fit, options.information)
    key = "adjusted", options.information
    adjusted = fit.estimates.once(key, lambda: adjusted_covariance(maximum_of(fit).point, sensitivity))
    df = _satterthwaite(fit, options, asymptotic).df
    return KenwardRoger(
        asymptotic.coefficients, asymptotic.basis, adjusted, df, asymptotic.covariance, sensitivity.slopes
    )


def _between_within(fit: FittedModel, options: Options, asymptotic: WaldInference) -> WaldInference:
    def strata(design: Design) -> Strata:
        return Strata.of(design.x, [group.codes for group in design.all_groups])

    counted = fit.estimates.once("between_within", lambda: rows_of(fit).total(strata).df)
    errors = np.sqrt(np.einsum("pq,pq->p", asymptotic.basis @ coefficient_covariance(fit), asymptotic.basis))
    return replace(asymptotic, df=partial(smallest_df, df=counted, sizes=errors))


def _residual(fit: FittedModel, options: Options, asymptotic: WaldInference) -> WaldInference:
    return replace(asymptotic, df=partial(constant_df, df=fit.model.metadata.n_obs - len(asymptotic.coefficients)))


DF_METHODS: Mapping[str, DfMethod] = {
    "satterthwaite": _satterthwaite,
    "kenward_roger": _kenward_roger,
    "between_within": _between_within,
    "residual": _residual,
    "asymptotic": lambda fit, options, asymptotic: asymptotic,
}


def wald_inference(fit: FittedModel, options: Options) -> WaldInference:
    """For options that `chosen_options` gave."""

    def derive() -> WaldInference:
        beta = beta_of(fit)
        plain = options.covariance == "model" or not len(beta)
        covariance = coefficient_covariance(fit) if plain else sandwich_of(fit, options).covariance
        asymptotic = WaldInference(beta, fit.model.basis.matrix, covariance, partial(constant_df, df=np.inf))
        return DF_METHODS[options.df](fit, options, asymptotic)

    return fit.estimates.once(("wald", options.df, options.information, options.covariance, options.cluster), derive)


def default_options(family: Family, restricted: bool, given: Mapping[str, Any]) -> Options:
    """A fit's own, from those that were given to `fit`."""
    df = "satterthwaite" if isinstance(family, GaussianFamily) else "asymptotic"
    options = replace(Options(df), **{name: value for name, value in given.items() if value is not None})
    _check(options, family, restricted)
    return options


def chosen_options(fit: FittedModel, **overrides: Any) -> Options:
    """The options for one result, with a sandwich's cluster named."""
    known = [field.name for field in fields(Options)]
    if unknown := sorted(overrides.keys() - known):
        raise InputError(f"There is no option {unknown[0]!r}. Tests and intervals take {', '.join(known)}.")
    options = replace(fit.options, **{name: value for name, value in overrides.items() if value is not None})
    _check(options, fit.model.family, fit.model.restricted)
    if overrides.get("cluster") and options.covariance == "model":
        raise InputError("cluster applies only to a sandwich. Add covariance='empirical', or leave it out.")
    counts = fit.model.metadata.level_counts
    if options.covariance == "model" or options.cluster or not counts:
        return options
    return replace(options, cluster=min(counts, key=counts.__getitem__))


def _check(options: Options, family: Family, restricted: bool) -> None:
    gaussian = isinstance(family, GaussianFamily)
    choices = {"df": DF_METHODS, "information": ("observed", "expected"), "covariance": ("model", *POWERS)}
    for name, allowed in choices.items():
        require_choice(name, value := getattr(options, name), allowed)
        if not gaussian and value != getattr(Options("asymptotic"), name):
            raise InputError(f"{name}={value!r} applies only to Gaussian fits; others get Wald tests. Leave it out.")
    require_confidence(options.confidence)
    if options.cluster is not None and not (gaussian and isinstance(options.cluster, str)):
        raise InputError("cluster takes the name of a column, and applies only to Gaussian fits.")
    if options.df == "kenward_roger" and not restricted:
        raise InputError("Kenward and Roger's method is for REML. Refit with method='reml', or choose another df.")
    if options.df == "kenward_roger" and options.covariance != "model":
        raise InputError(
            f"df='kenward_roger' adjusts the model's covariance, so it does not go with {options.covariance!r}. "
            "Use df='satterthwaite' with a sandwich."
        )


def require_confidence(confidence: Any) -> None:
    if not (isinstance(confidence, Real) and 0 < float(confidence) < 1):
        raise InputError(f"confidence must lie between 0 and 1, as in 0.95, not {confidence!r}.")


def fixed_effects(fit: FittedModel, **overrides: Any) -> xr.Dataset:
    options, terms = chosen_options(fit, **overrides), fit.model.metadata.columns
    found = wald_inference(fit, options).table(np.eye(len(terms)), options.confidence)
    return table(found._asdict(), {"term": terms}, **options.record, **covariance_used(fit))


def fixed_covariance(fit: FittedModel) -> xr.DataArray:
    """Of β: the model's, or the sandwich or Kenward and Roger's form if that is the fit's default."""
    plain = fit.options.covariance == "model" and fit.options.df != "kenward_roger"
    working = coefficient_covariance(fit) if plain else wald_inference(fit, chosen_options(fit)).covariance
    basis = fit.model.basis.matrix
    return square(basis @ working @ basis.T, "coef_covariance", "term", fit.model.metadata.columns)


def ratios(fit: FittedModel, confidence: float | None) -> xr.Dataset:
    link = fit.model.family.link
    if link.ratio is None:
        raise InputError("exp(β) is a ratio only under a logit, cloglog or log link. Use fixed_effects().")
    found = fixed_effects(fit, confidence=confidence)
    with np.errstate(over="ignore"):
        result = found[["estimate", "lower", "upper"]].map(np.exp)
    result["p_value"] = found["p_value"]
    return result.assign_attrs(found.attrs, scale="response", link=link.name, kind=link.ratio)


def covariance_parameters(
    fit: FittedModel, interval: str, information: str | None, confidence: float | None
) -> xr.Dataset:
    require_choice("interval", interval, ("wald", "profile"))
    options = chosen_options(fit, information=information, confidence=confidence)
    parameters = fit.model.covariance.parameters
    estimates = parameters.reported(fit.estimates.known)
    errors = np.where(np.isnan(estimates), np.nan, parameter_errors(fit, options.information))
    found = bounded_table(estimates, errors, *parameters.limits, options.confidence)
    if interval == "profile":
        lower, upper = profile_limits(fit, errors, options.confidence)
        found = found._replace(lower=lower, upper=upper)
    attributes = {"interval": interval, "information": options.information, "confidence": options.confidence}
    return table(found._asdict(), {"parameter": parameters.labels}, **attributes, **covariance_used(fit))
