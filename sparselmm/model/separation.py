"""Separation: a response that fixed or random terms predict perfectly, so that some estimate is infinite.

Complete and quasi-complete separation are meant as in Albert and Anderson (1984). A row is at a limit if its outcome
is the least or the greatest possible, such as a count of zero.
"""

from itertools import combinations

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.codes import lies_within, renumber
from sparselmm.covariance.model import CovarianceModel
from sparselmm.design.encoding import Design
from sparselmm.design.summary import DesignMetadata
from sparselmm.engine.chunks import Chunk, ChunkedData
from sparselmm.engine.generalised import GeneralisedPoint
from sparselmm.engine.laplace import outcomes
from sparselmm.errors import InputError
from sparselmm.families.family import GeneralisedFamily
from sparselmm.families.links import Logit
from sparselmm.model.fitted import QuadratureError
from sparselmm.model.glm import newton
from sparselmm.optimise.newton import attempt

_ADRIFT = 0.02  # standard errors, by which the largest rule still moves the estimates
_PLATEAU = 2e-3  # a fall in log-likelihood that would give the scale of η a standard error of three times itself
_DWARFS = 20  # times the variance of the link's own error: a latent intraclass correlation of 0.95
_FURTHER_OUT = 1.2  # the factor on η at which that fall is measured

_LEAST_SHARE = 1e-6  # of the largest column's contribution to a separating direction; a smaller one is ignored
_FAR_OUT = 90  # a row with a larger |η| is fitted perfectly already
_LEAST_GAIN = 1e-3  # by which a step must take some row's η towards its limit, to show quasi-complete separation
_LOSS_PER_GAIN = 1e-7  # and the share of that by which any other row may move the wrong way
_LEAST_MARGIN = 1e-6  # by which every η must be on its own side of zero, to show complete separation


def separating_columns(chunks: ChunkedData, family: GeneralisedFamily, r_factor: Floats) -> list[int]:
    """A minimal set of the user's columns that shows separation. The user's X is the engine's times `r_factor`."""
    direction = _separating_direction(chunks, family, np.eye(len(r_factor)))
    if direction is None:
        return []
    shares = np.abs(np.linalg.solve(r_factor, direction)) * np.linalg.norm(r_factor, axis=0)
    needed = [int(index) for index in np.argsort(shares) if shares[index] > _LEAST_SHARE * shares.max()]
    for index in list(needed):
        fewer = [other for other in needed if other != index]
        if fewer and _separating_direction(chunks, family, np.linalg.qr(r_factor[:, fewer]).Q) is not None:
            needed = fewer
    return sorted(needed)


def _separating_direction(chunks: ChunkedData, family: GeneralisedFamily, basis: Floats) -> Floats | None:
    """A direction in the span of `basis` along which no row's likelihood falls, and some rise for ever.

    That depends only on which rows are at which limit. So it is sought by a logistic regression of 0, ½ and 1, in
    which no large count or offset can hide it.
    """

    def sides(chunk: Chunk, beta: Floats) -> tuple[Floats, Floats, Floats]:
        low, high = family.at_limits(*outcomes(chunk))
        return (1.0 + high - low) / 2, np.ones(len(low)), chunk.data[:, :-1] @ beta

    found = newton(chunks, Logit(), sides, np.zeros(len(basis)), basis)

    def extremes(chunk: Chunk) -> tuple[float, float, float]:
        side, _, eta = sides(chunk, found.beta)
        changes = np.array([eta, chunk.data[:, :-1] @ found.step])
        # Positive towards a row's limit. A row at neither limit loses by any change.
        along_beta, along_step = np.where(side == 0.5, -np.abs(changes), (2 * side - 1) * changes)
        # A row far out moves a long way under any step. It is no evidence, since it has nothing left to gain.
        return along_beta.min(), along_step.min(), along_step[np.abs(eta) < _FAR_OUT].max(initial=0)

    margins, least_gains, greatest_gains = np.transpose(list(chunks.map(extremes)))
    gain = greatest_gains.max()
    if gain > _LEAST_GAIN and least_gains.min() > -_LOSS_PER_GAIN * gain:
        return found.step  # quasi-complete separation: Newton's last step leads away
    if margins.min() > _LEAST_MARGIN:
        return found.beta  # complete separation: β itself does
    return None


def is_binary(chunks: ChunkedData, family: GeneralisedFamily) -> bool:
    """Whether each row is one trial with two outcomes."""

    def binary(chunk: Chunk) -> bool:
        y, trials = outcomes(chunk)
        return bool(np.logical_or(*family.at_limits(y, trials)).all() and trials.max() == 1)

    return all(chunks.map(binary))


def _separated_by_levels(chunks: ChunkedData, family: GeneralisedFamily, grouping: int) -> bool:
    """Whether each level's rows are all at one limit, to which one of its effects can take them together."""

    def exceptions(chunk: Chunk) -> tuple[int, Floats, Floats]:
        own = chunk.observations.groupings[grouping]
        low, high = family.at_limits(*outcomes(chunk))
        sizes = np.bincount(own.codes)
        mixed = (np.bincount(own.codes, low) < sizes) & (np.bincount(own.codes, high) < sizes)
        return int(mixed.sum()), (own.values < 0).sum(axis=0), (own.values > 0).sum(axis=0)

    mixed, negative, positive = chunks.sum(exceptions)
    has_one_sign = (negative == 0) != (positive == 0)  # for each column of Z
    return not mixed and bool(has_one_sign.any())


def ordered_share(point: GeneralisedPoint, grouping: int) -> float:
    """Of a grouping's levels with several outcomes, the share in which the fitted η puts all failures first."""
    conditions = point.conditions

    def counts(chunk: Chunk) -> tuple[int, int]:
        mode = conditions.mode(chunk)
        _, codes = renumber(chunk.observations.groupings[grouping].codes)
        low, high = conditions.family.at_limits(mode.y, mode.trials)
        last_failure, first_success = np.full(codes.max() + 1, -np.inf), np.full(codes.max() + 1, np.inf)
        np.maximum.at(last_failure, codes[~high], mode.eta[~high])
        np.minimum.at(first_success, codes[~low], mode.eta[~low])
        mixed = np.isfinite(last_failure) & np.isfinite(first_success)
        return int(np.sum(mixed & (last_failure < first_success))), int(mixed.sum())

    ordered, mixed = point.likelihood.chunks.sum(counts)
    return float(ordered / mixed) if mixed else 1.0


def _loss_further_out(point: GeneralisedPoint) -> float:
    """By how much the log-likelihood falls when β and all the random effects grow by one factor."""
    parameters = point.likelihood.parameters
    values = parameters.values(parameters.constrained(point.unconstrained)[0])
    for slot in parameters.slots:
        if slot.kind.is_variance:
            values[slot.key] = values[slot.key] * _FURTHER_OUT**2
        elif slot is parameters.slots[-1]:  # β
            values[slot.key] = values[slot.key] * _FURTHER_OUT
    further = attempt(point.likelihood, parameters.start_from(values))
    return np.inf if further is None else point.value - further.value


def _separated_at_modes(point: GeneralisedPoint) -> bool:
    """Whether the fixed and the random effects together put every row on the side of its own limit."""
    conditions = point.conditions

    def separated(chunk: Chunk) -> bool:
        mode = conditions.mode(chunk)
        low, high = conditions.family.at_limits(mode.y, mode.trials)
        return bool(np.all(low | high) and mode.eta[low].max(initial=-np.inf) < mode.eta[high].min(initial=np.inf))

    return all(point.likelihood.chunks.map(separated))


def refuse_separation(metadata: DesignMetadata, columns: list[int]) -> None:
    """Refuse a response that these columns of X separate."""
    names = [metadata.columns[index] for index in columns]
    named = " and ".join(repr(name) for name in names if name != "Intercept" or len(names) == 1)
    raise InputError(
        f"The response {metadata.response_name!r} shows complete or quasi-complete separation by {named}: some rows "
        "are predicted perfectly, so the estimate would be infinite. Drop that term, or merge the level that has only "
        "one outcome with another."
    )


def refuse_constant_levels(
    chunks: ChunkedData, model: CovarianceModel, family: GeneralisedFamily, metadata: DesignMetadata
) -> None:
    """Refuse a response that is all at one limit within each level of a grouping whose variance is estimated."""
    for index, (group, effects) in enumerate(zip(metadata.groups, model.effects, strict=True)):
        if effects.span.stop > effects.span.start and _separated_by_levels(chunks, family, index):
            raise InputError(
                f"The response {metadata.response_name!r} shows complete separation by {group.name}: it never "
                "changes within a level, so that variance would be infinite. Fit one row for each level instead."
            )


def refuse_unsettled_separation(
    point: GeneralisedPoint, quadrature_error: QuadratureError | None, metadata: DesignMetadata
) -> None:
    """Refuse separation within a grouping's levels, where adding quadrature nodes has shown it.

    No rule is fine enough for an integrand that is becoming a step, and each has a false maximum on the way.
    """
    if not _separated_at_modes(point):
        return
    if quadrature_error is not None and quadrature_error.enough:
        # A probit's tails are so thin that it may settle on the plateau.
        adrift = _latent_icc_is_extreme(point) and _loss_further_out(point) < _PLATEAU
    else:
        # Far out, the estimates can move a long way in a small part of a standard error.
        adrift = quadrature_error is None or quadrature_error.estimates > _ADRIFT or _latent_icc_is_extreme(point)
    if adrift:
        raise InputError(
            f"The response {metadata.response_name!r} shows separation within {metadata.groups[0].name}: "
            "with each level's own effects every row is predicted perfectly, and the estimates do not settle as nodes "
            "are added. Use fewer random effects. If the response can only switch once, as after an event, keep the "
            "rows up to the switch and fit its hazard."
        )


def refuse_runaway_separation(point: GeneralisedPoint, grouping: str, metadata: DesignMetadata) -> None:
    """Refuse separation by more effects than quadrature can take, where Laplace's false maximum lies far out."""
    if _latent_icc_is_extreme(point) and _separated_at_modes(point):
        raise InputError(
            f"The response {metadata.response_name!r} shows separation within {grouping}: with each level's own "
            "effects every row is predicted perfectly, so their variances would be infinite. Use fewer random effects."
        )


def refuse_crossed_separation(point: GeneralisedPoint, design: Design) -> None:
    """Refuse separation by two crossed groupings together, which neither shows alone.

    An example is a perfect scale, on which whoever passes an item passes all easier ones.
    """
    for first, second in combinations((group.factor for group in design.groups.values()), 2):
        nested = lies_within(first.codes, second.codes) or lies_within(second.codes, first.codes)
        if not nested and _latent_icc_is_extreme(point) and _separated_at_modes(point):
            raise InputError(
                f"The response {design.response_name!r} shows separation by {first.name} and {second.name} together: "
                "with their effects every row is predicted perfectly, so their variances would be infinite. "
                "Use fewer random effects."
            )


def _latent_icc_is_extreme(point: GeneralisedPoint) -> bool:
    """Whether the random effects are so large that a response is all but the sign of η."""
    variance = sum(effects.matrix.trace() for effects in point.model.effects)
    return bool(variance > _DWARFS * point.family.latent_variance(1.0))
