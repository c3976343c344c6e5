"""Where a response is predicted perfectly, by fixed terms or by random ones, so that some estimate is infinite."""

from itertools import combinations

import numpy as np

from sparselmm.arrays import Floats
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
from sparselmm.partitions import lies_within, renumber

_ADRIFT = 0.02  # standard errors, by which the largest rule still moves the estimates
_PLATEAU = 2e-3  # a fall in log-likelihood that would give the scale of η a standard error of three times itself
_DWARFS = 20  # times the variance of the link's own error: a latent intraclass correlation of 0.95


def separating_columns(chunks: ChunkedData, family: GeneralisedFamily, r_factor: Floats) -> list[int]:
    """Columns of the user's X, which is the engine's times `r_factor`, that show separation with none to spare."""
    if (direction := _escape(chunks, family, np.eye(len(r_factor)))) is None:
        return []
    shares = np.abs(np.linalg.solve(r_factor, direction)) * np.linalg.norm(r_factor, axis=0)
    needed = [int(index) for index in np.argsort(shares) if shares[index] > 1e-6 * shares.max()]
    for index in list(needed):
        fewer = [other for other in needed if other != index]
        if fewer and _escape(chunks, family, np.linalg.qr(r_factor[:, fewer])[0]) is not None:
            needed = fewer
    return sorted(needed)


def _escape(chunks: ChunkedData, family: GeneralisedFamily, basis: Floats) -> Floats | None:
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
        along_beta, along_step = np.where(side == 0.5, -np.abs(changes), (2 * side - 1) * changes)
        # A row far out moves a long way under any step. It is no evidence, since it has nothing left to gain.
        return along_beta.min(), along_step.min(), -along_step[np.abs(eta) < 90].max(initial=0)

    # Under complete separation β itself leads away. Under quasi-complete, Newton's last step does.
    margin, worst, best = np.min(list(chunks.map(extremes)), axis=0) * [1, 1, -1]
    return found.step if best > 1e-3 and worst > -1e-7 * best else found.beta if margin > 1e-6 else None


def is_binary(chunks: ChunkedData, family: GeneralisedFamily) -> bool:
    """Whether each row is one trial with two outcomes."""

    def binary(chunk: Chunk) -> bool:
        y, trials = outcomes(chunk)
        return bool(np.logical_or(*family.at_limits(y, trials)).all() and trials.max() == 1)

    return all(chunks.map(binary))


def separated_by_levels(chunks: ChunkedData, family: GeneralisedFamily, grouping: int) -> bool:
    """Whether each level's rows are all at one limit, to which one of its effects can take them together."""

    def exceptions(chunk: Chunk) -> tuple[int, Floats, Floats]:
        own = chunk.observations.groupings[grouping]
        sizes, low, high = (np.bincount(own.codes, weights) for weights in (None, *family.at_limits(*outcomes(chunk))))
        return int(np.sum((low < sizes) & (high < sizes))), (own.values < 0).sum(axis=0), (own.values > 0).sum(axis=0)

    mixed, negative, positive = chunks.sum(exceptions)
    return not mixed and bool(np.any((negative == 0) != (positive == 0)))


def ordered_share(point: GeneralisedPoint, grouping: int) -> float:
    """Of a grouping's levels with several outcomes, the share in which the fitted η puts all failures first."""
    conditions = point.conditions

    def counts(chunk: Chunk) -> tuple[int, int]:
        mode, codes = conditions.mode(chunk), renumber(chunk.observations.groupings[grouping].codes)[1]
        low, high = conditions.family.at_limits(mode.y, mode.trials)
        last_failure, first_success = np.full(codes.max() + 1, -np.inf), np.full(codes.max() + 1, np.inf)
        np.maximum.at(last_failure, codes[~high], mode.eta[~high])
        np.minimum.at(first_success, codes[~low], mode.eta[~low])
        mixed = np.isfinite(last_failure) & np.isfinite(first_success)
        return int(np.sum(mixed & (last_failure < first_success))), int(mixed.sum())

    ordered, mixed = point.likelihood.chunks.sum(counts)
    return float(ordered / mixed) if mixed else 1.0


def loss_further_out(point: GeneralisedPoint) -> float:
    """By how much the log-likelihood falls when β and all the random effects grow by one factor, a fifth."""
    parameters, factor = point.likelihood.parameters, 1.2
    values = parameters.values(parameters.constrained(point.unconstrained)[0])
    for slot in parameters.slots:
        power = 2 if slot.kind.is_variance else 1 if slot is parameters.slots[-1] else 0
        values[slot.key] = values[slot.key] * factor**power
    further = attempt(point.likelihood, parameters.start_from(values))
    return np.inf if further is None else point.value - further.value


def separated_at_modes(point: GeneralisedPoint) -> bool:
    """Whether the fixed and the random effects together put every row on the side of its own limit."""
    conditions = point.conditions

    def separated(chunk: Chunk) -> bool:
        mode = conditions.mode(chunk)
        low, high = conditions.family.at_limits(mode.y, mode.trials)
        return bool(np.all(low | high) and mode.eta[low].max(initial=-np.inf) < mode.eta[high].min(initial=np.inf))

    return all(point.likelihood.chunks.map(separated))


def refuse_separation(metadata: DesignMetadata, columns: list[int]) -> None:
    names = [metadata.columns[index] for index in columns]
    named = " and ".join(repr(name) for name in names if name != "Intercept" or len(names) == 1)
    raise InputError(
        f"The response {metadata.response_name!r} shows complete or quasi-complete separation by {named}: some rows are "
        "predicted perfectly, so the estimate would be infinite. Drop that term, or merge the level that has only one "
        "outcome with another."
    )


def refuse_constant_levels(
    chunks: ChunkedData, model: CovarianceModel, family: GeneralisedFamily, metadata: DesignMetadata
) -> None:
    for index, (group, effects) in enumerate(zip(metadata.groups, model.effects, strict=True)):
        if effects.span.stop > effects.span.start and separated_by_levels(chunks, family, index):
            raise InputError(
                f"The response {metadata.response_name!r} shows complete separation by {group.name}: it never "
                "changes within a level, so that variance would be infinite. Fit one row for each level instead."
            )


def refuse_unsettled_separation(
    point: GeneralisedPoint, quadrature_error: QuadratureError | None, metadata: DesignMetadata
) -> None:
    """No rule is fine enough for an integrand that is becoming a step, and each has a false maximum on the way."""
    if not separated_at_modes(point):
        return
    if (
        quadrature_error is not None and quadrature_error.enough
    ):  # a probit's tails are so thin that it may settle on the plateau
        adrift = _latent_icc_is_extreme(point) and loss_further_out(point) < _PLATEAU
    else:  # far out, the estimates can move a long way in a small part of a standard error
        adrift = quadrature_error is None or quadrature_error.estimates > _ADRIFT or _latent_icc_is_extreme(point)
    if adrift:
        raise InputError(
            f"The response {metadata.response_name!r} shows separation within {metadata.groups[0].name}: "
            "with each level's own effects every row is predicted perfectly, and the estimates do not settle as nodes "
            "are added. Use fewer random effects. If the response can only switch once, as after an event, keep the "
            "rows up to the switch and fit its hazard."
        )


def refuse_runaway_separation(point: GeneralisedPoint, grouping: str, metadata: DesignMetadata) -> None:
    """For more effects than quadrature can take. Laplace's false maximum then lies far out, and that has to show it."""
    if _latent_icc_is_extreme(point) and separated_at_modes(point):
        raise InputError(
            f"The response {metadata.response_name!r} shows separation within {grouping}: with each level's own effects "
            "every row is predicted perfectly, so their variances would be infinite. Use fewer random effects."
        )


def refuse_crossed_separation(point: GeneralisedPoint, design: Design) -> None:
    """As on a perfect scale, where whoever passes an item passes all easier ones. Neither grouping shows it alone."""
    for first, second in combinations((group.factor for group in design.groups.values()), 2):
        nested = lies_within(first.codes, second.codes) or lies_within(second.codes, first.codes)
        if not nested and _latent_icc_is_extreme(point) and separated_at_modes(point):
            raise InputError(
                f"The response {design.response_name!r} shows separation by {first.name} and {second.name} together: "
                "with their effects every row is predicted perfectly, so their variances would be infinite. "
                "Use fewer random effects."
            )


def _latent_icc_is_extreme(point: GeneralisedPoint) -> bool:
    """Whether the random effects are so large that a response is all but the sign of η."""
    variance = sum(effects.matrix.trace() for effects in point.model.effects)
    return bool(variance > _DWARFS * point.family.latent_variance(1.0))
