"""Least-squares means, their slopes and their differences; and the table of type III tests."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from sparselmm.arrays import Floats, Ints
from sparselmm.errors import InputError
from sparselmm.families.links import Identity, Link, Log
from sparselmm.families.means import mean_range
from sparselmm.families.response import GeneralisedFamily, ModelFamily
from sparselmm.inference.contrasts import estimable_contrasts, penalised_terms, refuse_confidence
from sparselmm.inference.wald import (
    JointTest,
    WaldInference,
    WaldTable,
    chosen_options,
    extended_inference,
    stretched_limits,
    t_table,
    through_link,
    wald_inference,
)
from sparselmm.labels import table
from sparselmm.means.margins import margins_of
from sparselmm.means.multiplicity import ADJUSTMENTS, adjusted_table
from sparselmm.means.reference_grid import ReferenceGrid, require_columns
from sparselmm.means.response_scale import conditional_means, population_means
from sparselmm.means.type3 import type3_contrasts
from sparselmm.messages import few, require_choice, require_switch, require_unused, show
from sparselmm.model.fitted import FittedModel, Options, Overrides, covariance_used, reported_terms, without_thresholds

_CHOICES = {"weights": ("equal", "proportional"), "adjust": (None, *ADJUSTMENTS), "scale": ("link", "response")}


def marginal_means(
    fit: FittedModel,
    factors: str | Sequence[str] = (),
    *,
    at: Mapping[str, Any] | None = None,
    weights: str = "equal",
    difference: str | None = None,
    reference: Any = None,
    slope: str | None = None,
    adjust: str | None = None,
    scale: str | None = None,
    population: bool = False,
    **overrides: Any,
) -> xr.Dataset:
    """Least-squares means (Searle, Speed and Milliken, 1980). See `Fit.marginal_means` for the arguments."""
    require_switch("population", population)
    family = fit.model.family
    if population and scale == "link":
        raise InputError("A population's means are on the response's scale. Leave out scale.")
    # Where the mean is η itself, the means are the population's already.
    population = population and not (isinstance(family.link, Identity) and family.mean_is_inverse_link)
    if scale is None:
        scale = "response" if population else "link"
    request = MeansRequest(
        factors, {} if at is None else at, weights, difference, reference, slope, adjust, scale, population, family
    )
    return _means_table(fit, chosen_options(fit, **overrides), request).assign_attrs(covariance_used(fit))


def anova(fit: FittedModel, overrides: Overrides) -> xr.Dataset:
    """A type III F test of each term. See `Fit.anova`."""
    refuse_confidence(overrides)
    chosen = chosen_options(fit, **overrides)
    coding = margins_of(fit).coding
    space = fit.model.specification.row_space
    inference = wald_inference(fit, chosen).for_terms()
    tests = {name: inference.joint(estimable_contrasts(space, rows)) for name, rows in type3_contrasts(coding, space)}
    # A test of a smooth's straight line is not one of its curve.
    smooths = fit.model.specification.smooths
    lines = {smooth.term.linear.label for smooth in smooths}
    tests = {name: test for name, test in tests.items() if lines.isdisjoint(coding.terms[name])}
    left_out = {"not_tested": ", ".join(smooth.text for smooth in smooths)} if smooths else {}
    values = np.array(list(tests.values()), dtype=float).reshape(-1, len(JointTest._fields))
    columns = dict(zip(JointTest._fields, values.T, strict=True))
    return table(columns, {"effect": list(tests)}, **chosen.record, **covariance_used(fit), **left_out)


@dataclass(frozen=True)
class MeansRequest:
    """The arguments of `Fit.marginal_means`, checked against each other."""

    named: str | Sequence[str]
    at: Mapping[str, Any]
    weights: str
    difference: str | None
    reference: Any
    slope: str | None
    adjust: str | None
    scale: str
    population: bool
    family: ModelFamily

    @property
    def link(self) -> Link | None:
        return self.family.link if isinstance(self.family, GeneralisedFamily) else None

    @property
    def ratio(self) -> str | None:
        """What the differences become on the response's scale; None where they stay differences."""
        if self.difference is None or self.scale != "response" or self.population:
            return None
        return self.family.ratio if self.is_contrast else "mean ratio"

    @property
    def is_contrast(self) -> bool:
        """Whether each result is a contrast of β, or a transform of one. Odds ratios of ordered categories are."""
        if self.scale == "link" or self.population:
            return not self.population
        return self.family.mean_is_inverse_link or (bool(self.family.categories) and self.difference is not None)

    @property
    def factors(self) -> list[str]:
        """The result's dimensions: the named columns, and the one whose levels are compared."""
        named = [self.named] if isinstance(self.named, str) else list(self.named)
        if self.difference is None or self.difference in named:
            return named
        return [*named, str(self.difference)]

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            require_choice(name, getattr(self, name), choices)
        if not (isinstance(self.named, Sequence) and all(isinstance(name, str) for name in self.named)):
            raise InputError(f'factors takes a column or a list, as in ["arm", "visit"], not {self.named!r}.')
        if not (isinstance(self.difference, str | None) and isinstance(self.slope, str | None)):
            raise InputError("difference and slope each take the name of one column.")
        if not isinstance(self.at, Mapping):
            raise InputError('at maps columns to values, as in at={"age": [40, 60]}.')
        if len(set(self.factors)) < len(self.factors):
            raise InputError(f"factors names a column twice: {few(self.factors, 12)}.")
        require_unused(self.factors, {*WaldTable._fields, "n", "L", "term"})
        if self.difference is None and self.reference is not None:
            raise InputError("reference is a level of the factor in difference=. Name that factor, or leave it out.")
        if self.adjust == "tukey" and (self.difference is None or self.reference is not None):
            raise InputError("Tukey's adjustment is for all pairs: give difference= without reference=, or use Holm's.")
        if self.adjust == "dunnett" and self.reference is None:
            raise InputError("Dunnett's adjustment is for a control: give difference= and reference=, or use Holm's.")
        if self.scale == "response":
            self._require_response_scale()

    def _require_response_scale(self) -> None:
        if self.link is None:
            raise InputError("A Gaussian fit has no link, and its response is never transformed back. Leave out scale.")
        if self.slope is not None:
            raise InputError("Slopes are given on the link scale only. Leave out scale and population.")
        if self.difference is not None and not self.population and self.ratio is None:
            raise InputError(
                f"Under the {self.link.name} link a difference is no ratio. Leave out scale, or pass population=True."
            )


def _means_table(fit: FittedModel, chosen: Options, request: MeansRequest) -> xr.Dataset:
    """Average the rows of X over the reference grid, take any differences, and test each."""
    specification, margins = fit.model.specification, margins_of(fit)
    factors, difference, slope = request.factors, request.difference, request.slope
    if slope is not None and slope not in margins.covariates:
        require_columns([slope], margins)
        raise InputError(f"{slope!r} is a factor, and has no slope. Compare its levels with difference={slope!r}.")
    grid = ReferenceGrid.of(specification, margins, factors, request.at)
    means = grid.averages(request.weights == "proportional", slope)  # (*grid, all columns + 1), with the offset last
    means = means.reshape(-1, means.shape[-1])
    counts = grid.counts()
    coords: dict[str, Any] = {name: np.array(grid.values[name]) for name in factors}
    sets = np.arange(counts.size).reshape(1, -1)  # (sets, members): the comparisons that are adjusted together
    pairs = None
    if difference is not None:
        axis = factors.index(difference)
        levels = grid.values[difference]
        first, second = _pairs(levels, request)
        places = np.arange(counts.size).reshape(counts.shape)
        pairs = places.take(first, axis).ravel(), places.take(second, axis).ravel()
        counts = counts.take(first, axis) + counts.take(second, axis)
        sign = "/" if request.ratio else "-"
        coords[difference] = [f"{levels[one]} {sign} {levels[other]}" for one, other in zip(first, second, strict=True)]
        numbers = np.arange(counts.size).reshape(counts.shape)
        sets = np.moveaxis(numbers, axis, -1).reshape(-1, len(first))

    def compared(values: Floats) -> Floats:
        return values if pairs is None else values[pairs[0]] - values[pairs[1]]

    inference = extended_inference(fit, chosen)
    rows = compared(means)  # before estimability is judged: a difference may be estimable where its means are not
    contrasts = without_thresholds(fit, estimable_contrasts(specification.row_space, rows[:, :-1]))
    if request.is_contrast:
        found = _tests(inference, contrasts, rows[:, -1], sets, chosen.confidence, request.adjust)
        if request.link is not None and request.scale == "response":
            found = through_link(request.link if difference is None else Log(), found)
        if request.family.categories and difference is None and slope is None:  # with no threshold, η has no origin
            found = _untested(found)
    else:
        found = _response_tests(fit, grid, means, compared, sets, chosen, request)
    terms = [*reported_terms(fit)[0], *penalised_terms(fit)]
    shown = contrasts[:, contrasts.shape[1] - len(terms) :]  # without an ordinal model's intercept
    columns = {name: (factors, column.reshape(counts.shape)) for name, column in found._asdict().items()}
    columns["n"] = (factors, np.array(counts))
    columns["L"] = ([*factors, "term"], shown.reshape(*counts.shape, len(terms)))
    return xr.Dataset(columns, coords | {"term": terms}, chosen.record | _record(request, grid))


def _response_tests(
    fit: FittedModel,
    grid: ReferenceGrid,
    means: Floats,
    compared: Callable[[Floats], Floats],
    sets: Ints,
    chosen: Options,
    request: MeansRequest,
) -> WaldTable:
    """Mean responses, their differences or their ratios, by the delta method. `means` are the rows of [X offset]."""
    assert isinstance(request.family, GeneralisedFamily)
    proportional = request.weights == "proportional"
    linear = (
        population_means(fit, grid, proportional)
        if request.population
        else conditional_means(fit, grid, means, proportional)
    )
    divisor = linear.estimate[:, None] if request.ratio else 1
    estimates = compared(np.log(linear.estimate) if request.ratio else linear.estimate)
    along_beta, rest = compared(linear.along_beta / divisor), compared(linear.rest / divisor)

    inference = extended_inference(fit, chosen)
    of_beta = inference.table(along_beta @ np.linalg.inv(inference.basis), chosen.confidence)
    errors = np.sqrt(of_beta.std_error**2 + np.square(rest).sum(axis=1))
    columns = np.array(t_table(estimates, errors, of_beta.df, chosen.confidence))
    if request.adjust is not None:
        for members in sets:
            covariance = (
                along_beta[members] @ inference.covariance @ along_beta[members].T + rest[members] @ rest[members].T
            )
            plain = WaldTable(*columns[:, members])
            columns[:, members] = adjusted_table(plain, covariance, chosen.confidence, request.adjust)
    found = WaldTable(*columns)
    if request.difference is not None:
        return through_link(Log(), found) if request.ratio else found
    lower, upper = stretched_limits(estimates, found.upper - estimates, *mean_range(request.family))
    return _untested(found)._replace(lower=lower, upper=upper)


def _untested(found: WaldTable) -> WaldTable:
    """For means of which zero is no hypothesis."""
    nothing = np.full(len(found.estimate), np.nan)
    return found._replace(statistic=nothing, p_value=nothing)


def _pairs(levels: Any, request: MeansRequest) -> tuple[Ints, Ints]:
    """Each level less the reference, or else each less every later one."""
    if len(levels) < 2:
        raise InputError(f"A difference needs two levels of {request.difference!r}, and has only {few(levels)}.")
    if request.reference is None:
        first, second = np.triu_indices(len(levels), 1)
        return first, second
    chosen = np.array([np.ndim(request.reference) == 0 and level == request.reference for level in levels])
    if not chosen.any():
        raise InputError(f"reference must be one of {few(levels, 12)}, not {show(request.reference)}.")
    return np.flatnonzero(~chosen), np.full(len(levels) - 1, chosen.argmax())


def _tests(
    inference: WaldInference, contrasts: Floats, offsets: Floats, sets: Ints, confidence: float, adjust: str | None
) -> WaldTable:
    """Tests that Lβ + offset is zero."""
    columns = np.array(inference.table(contrasts, confidence, -offsets))
    if adjust is not None:
        for members in sets:
            plain = WaldTable(*columns[:, members])
            covariance = inference.contrast_covariance(contrasts[members])
            columns[:, members] = adjusted_table(plain, covariance, confidence, adjust)
    found = WaldTable(*columns)
    return found._replace(estimate=found.estimate + offsets, lower=found.lower + offsets, upper=found.upper + offsets)


def _record(request: MeansRequest, grid: ReferenceGrid) -> dict[str, str]:
    """The result's attributes. They are text only, which any file can hold."""
    held = [name for name in grid.values if name in request.at or name in grid.margins.covariates]
    at = [f"{name} = {', '.join(map(str, grid.values[name]))}" for name in held if name not in request.factors]
    others = [name for name in request.factors if name != request.difference]
    family = "all rows of the table"
    if request.difference is not None:
        family = f"the differences in {request.difference}"
        if others:
            family += f" within each {' and '.join(others)}"
    record = {
        "weights": request.weights,
        "at": "; ".join(at),
        "difference": request.difference,
        "slope": request.slope,
        "scale": "position"
        if request.family.categories and not request.is_contrast
        else request.link and request.scale,
        "link": request.link and request.link.name,
        "kind": request.ratio,
        "population": request.population and "averaged over the random effects",
        "adjust": request.adjust or "none",
        "family": request.adjust and family,
        "intervals": "bonferroni" if request.adjust == "holm" else request.adjust,
    }
    return {name: str(value) for name, value in record.items() if value}
