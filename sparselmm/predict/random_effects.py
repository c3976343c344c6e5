"""The random effects given the data: best linear unbiased predictions and their errors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import xarray as xr

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.model import CovarianceModel
from sparselmm.engine.chunks import Chunk
from sparselmm.engine.dense import Dense
from sparselmm.engine.generalised import Conditions
from sparselmm.families.family import GeneralisedFamily
from sparselmm.inference.information import coefficient_covariance
from sparselmm.inference.wald import chosen_options
from sparselmm.labels import table
from sparselmm.messages import require_unused
from sparselmm.model.fitted import (
    FittedModel,
    beta_of,
    covariance_used,
    design_of,
    estimated_g,
    group_index,
    rows_in_memory,
    rows_of,
)
from sparselmm.partitions import renumber
from sparselmm.predict.uncertainty import uncertainty_of

# What is predicted through V rests on V being right, so a sandwich and its degrees of freedom do not apply.
MODEL_BASED = {"df_method": "satterthwaite", "covariance": "model"}
_COLUMNS = ("term", "estimate", "std_error", "conditional_sd", "lower", "upper")  # no group may have their names


@dataclass(frozen=True)
class Posterior:
    """One grouping's effects, for the engine's Z."""

    mean: Floats  # (levels, q)
    covariance: Floats  # (levels, q, q), at a known β
    slopes: Floats  # (levels, q, p): the derivative of the mean along the working coefficients

    @classmethod
    def gathered(cls, pieces: Iterable[tuple[Ints, Floats, Floats]], residual: Floats) -> "Posterior":
        """From each part's levels, their regressions on [X y] and their covariances; r = [X y] · residual."""
        levels, regressions, covariances = map(np.concatenate, zip(*pieces, strict=True))
        order = np.argsort(levels)
        return cls(regressions[order] @ residual, covariances[order], -regressions[order, :, :-1])

    def transformed(self, matrix: Floats) -> "Posterior":
        """Other effects, which are NaN only where they depend on one that is."""
        mean = np.where(np.isnan(self.mean) @ np.abs(matrix.T) > 0, np.nan, np.nan_to_num(self.mean) @ matrix.T)
        return Posterior(mean, matrix @ self.covariance @ matrix.T, matrix @ self.slopes)

    @property
    def conditional_sd(self) -> Floats:
        return np.where(np.isnan(self.mean), np.nan, np.sqrt(np.einsum("lqq->lq", self.covariance).clip(0)))

    def std_error(self, coefficient_covariance: Floats, fixed: Floats | float = 0.0) -> Floats:
        """Of predicting `fixed` · coefficients + effects, with the coefficients' own uncertainty."""
        slopes = self.slopes + fixed
        return np.sqrt(self.conditional_sd**2 + np.einsum("lqp,lqp->lq", slopes @ coefficient_covariance, slopes))


def random_effects(fit: FittedModel, group: str | None, confidence: float | None) -> xr.Dataset:
    return _per_level(fit, group, confidence, _random_effects)


def level_coefficients(fit: FittedModel, group: str | None, confidence: float | None) -> xr.Dataset:
    return _per_level(fit, group, confidence, _level_coefficients)


def _per_level(
    fit: FittedModel, group: str | None, confidence: float | None, function: Callable[..., xr.Dataset]
) -> xr.Dataset:
    confidence = chosen_options(fit, confidence=confidence).confidence
    index = group_index(fit, group)
    require_unused([fit.model.metadata.groups[index].name], _COLUMNS)
    rows = rows_of(fit)
    uncertainty_of(fit)  # it takes all the rows, and so must be known before they are taken a partition at a time
    return rows.per_level(fit, partial(function, index=index, confidence=confidence))


def _random_effects(fit: FittedModel, index: int, confidence: float) -> xr.Dataset:
    terms, posterior = fit.model.metadata.groups[index].columns, _user_posterior(fit, index)
    errors, margins = _errors_and_margins(fit, index, np.eye(len(terms)), 0.0, confidence)
    columns = {"estimate": posterior.mean, "std_error": errors, "conditional_sd": posterior.conditional_sd}
    return _level_table(fit, index, columns, margins, terms, confidence)


def _level_coefficients(fit: FittedModel, index: int, confidence: float) -> xr.Dataset:
    """β + b for each level, over the fixed terms and any that are only random."""
    metadata, posterior = fit.model.metadata, _user_posterior(fit, index)
    terms = list(dict.fromkeys([*metadata.columns, *metadata.groups[index].columns]))
    fixed = np.eye(len(terms))[:, [terms.index(term) for term in metadata.columns]]
    random = np.eye(len(terms))[:, [terms.index(term) for term in metadata.groups[index].columns]]
    working = fixed @ fit.model.basis.matrix

    def shared(constrained: Floats, covariance: Floats) -> tuple[Floats, Floats]:
        return fixed @ beta_of(fit), np.einsum("tp,tp->t", working @ covariance, working)

    # A term with no random effect is the same at every level, so only the others are worked out by level.
    varies, each_level = random.any(axis=1), (len(posterior.mean), 1)
    beta, variances = shared(fit.estimates.constrained, coefficient_covariance(fit))
    estimates = np.tile(beta, each_level)
    errors = np.tile(np.sqrt(variances), each_level)
    margins = np.tile(uncertainty_of(fit).margin(shared, variances, confidence), each_level)
    estimates[:, varies] += posterior.transformed(random[varies]).mean
    errors[:, varies], margins[:, varies] = _errors_and_margins(fit, index, random[varies], working[varies], confidence)
    return _level_table(fit, index, {"estimate": estimates, "std_error": errors}, margins, terms, confidence)


def _errors_and_margins(
    fit: FittedModel, index: int, random: Floats, fixed: Floats | float, confidence: float
) -> tuple[Floats, Floats]:
    """The standard errors of `fixed` · coefficients + `random` · effects, and half the widths of its intervals."""
    covariance = fit.model.covariance
    from_engine = random @ covariance.effects[index].standardiser

    def predict(constrained: Floats, of_coefficients: Floats) -> tuple[Floats, Floats]:
        posterior = _posterior_under(fit, covariance.at(constrained), index).transformed(from_engine)
        return posterior.mean, posterior.std_error(of_coefficients, fixed) ** 2

    errors = _user_posterior(fit, index).transformed(random).std_error(coefficient_covariance(fit), fixed)
    return errors, uncertainty_of(fit).margin(predict, errors**2, confidence)


def _level_table(
    fit: FittedModel, index: int, columns: dict[str, Floats], margins: Floats, terms: Sequence[str], confidence: float
) -> xr.Dataset:
    factor = design_of(fit).groups[index].factor
    limits = {"lower": columns["estimate"] - margins, "upper": columns["estimate"] + margins}
    coordinates = {factor.name: factor.levels, "term": terms}
    return table(columns | limits, coordinates, **MODEL_BASED, **covariance_used(fit), confidence=confidence)


def random_part(fit: FittedModel) -> Floats:
    """Zb at the fitted rows."""
    observations = rows_in_memory(fit).observations
    total = np.zeros(len(observations))
    for index, grouping in enumerate(observations.groupings):
        total += np.einsum("nq,nq->n", grouping.z, _posterior(fit, index).mean[grouping.codes])
    return total


def _user_posterior(fit: FittedModel, index: int) -> Posterior:
    """For Z as the user stated it. An effect that could only be known through an unknown covariance is NaN."""
    found = _posterior(fit, index).transformed(fit.model.covariance.effects[index].standardiser)
    unknown = np.isnan(estimated_g(fit, index))
    if not unknown.any():
        return found
    grouping = rows_in_memory(fit).observations.groupings[index]
    seen = np.array([np.bincount(grouping.codes, column != 0) for column in grouping.values.T]).T
    return replace(found, mean=np.where(seen @ unknown + unknown.diagonal() > 0, np.nan, found.mean))


def _posterior(fit: FittedModel, index: int) -> Posterior:
    derived = rows_in_memory(fit).derived
    if (key := ("posterior", index)) not in derived:
        with np.errstate(all="ignore"):
            derived[key] = _posterior_under(fit, fit.model.covariance, index)
    return derived[key]


def _posterior_under(fit: FittedModel, model: CovarianceModel, index: int) -> Posterior:
    """Under these covariance parameters, and the fit's β."""
    chunks, family, coefficients = rows_in_memory(fit).chunks, fit.model.family, fit.estimates.coefficients
    if isinstance(family, GeneralisedFamily):
        conditions = Conditions(family, model.effects, coefficients)

        def at_modes(chunk: Chunk) -> tuple[Ints, Floats, Floats]:
            mode = conditions.mode(chunk)
            return mode.factor.posterior(index, np.hstack([mode.x_spherical, mode.spherical]))

        return Posterior.gathered(chunks.map(at_modes), np.r_[np.zeros(len(coefficients)), 1])

    def exactly(chunk: Chunk) -> tuple[Ints, Floats, Floats]:
        if index not in model.low_rank:
            return _absorbed(chunk, model, index)
        evaluator = chunk.at(model)
        return evaluator.factor.posterior(index, evaluator.spherical)

    return Posterior.gathered(chunks.map(exactly), np.r_[-coefficients, 1])


def _absorbed(chunk: Chunk, model: CovarianceModel, grouping: int) -> tuple[Ints, Floats, Floats]:
    """GZᵀV⁻¹[X y] and G − GZᵀV⁻¹ZG for each level, where the levels are W's blocks."""
    marginal, own = chunk.marginal(model), chunk.observations.groupings[grouping]
    assert isinstance(marginal.w, Dense)
    levels, codes = renumber(own.codes)
    matrix = model.effects[grouping].matrix
    solved = marginal.w.solve(own.z)
    if (shared := marginal.shared()) is not None:  # V⁻¹Z within each block, for V⁻¹ = W⁻¹ − W⁻¹UC⁻¹UᵀW⁻¹
        solved -= marginal.w.solve(marginal.w.times(shared, solved))
    products = np.zeros((len(levels), len(matrix), marginal.data.solved.shape[1] + len(matrix)))
    np.add.at(products, codes, (own.z @ matrix)[:, :, None] * np.hstack([marginal.data.solved, solved])[:, None])
    explained = products[..., -len(matrix) :] @ matrix
    return levels, products[..., : -len(matrix)], matrix - (explained + explained.mT) / 2
