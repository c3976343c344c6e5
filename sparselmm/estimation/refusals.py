"""Binary and counted responses that are predicted perfectly, so that some estimate would be infinite."""

from itertools import combinations

from sparselmm.covariance.model import CovarianceModel
from sparselmm.design import Design
from sparselmm.design.model.groups import groups_of
from sparselmm.errors import InputError
from sparselmm.likelihood.generalised.families import Family
from sparselmm.likelihood.generalised.nodes import Stillness
from sparselmm.likelihood.generalised.objective import GeneralisedPoint
from sparselmm.likelihood.generalised.separation import loss_further_out, separated_at_modes, separated_by_levels
from sparselmm.likelihood.part import Source
from sparselmm.partitions import lies_within

_ADRIFT = 0.02  # standard errors, by which the largest rule still moves the estimates
_PLATEAU = 2e-3  # a fall in log-likelihood that would give the scale of η a standard error of three times itself
_DWARFS = 20  # times the variance of the link's own error: a latent intraclass correlation of 0.95


def refuse_separation(design: Design, columns: list[int]) -> None:
    names = [design.fixed.columns[index] for index in columns]
    named = " and ".join(repr(name) for name in names if name != "Intercept" or len(names) == 1)
    raise InputError(
        f"The response {design.response_name!r} shows complete or quasi-complete separation by {named}: some rows are "
        "predicted perfectly, so the estimate would be infinite. Drop that term, or merge the level that has only one "
        "outcome with another."
    )


def refuse_constant_levels(source: Source, model: CovarianceModel, family: Family, design: Design) -> None:
    for index, (group, effects) in enumerate(zip(groups_of(design.random), model.effects, strict=True)):
        if effects.span.stop > effects.span.start and separated_by_levels(source, family, index):
            raise InputError(
                f"The response {design.response_name!r} shows complete separation by {group.factor.name}: it never "
                "changes within a level, so that variance would be infinite. Fit one row for each level instead."
            )


def refuse_unsettled_separation(point: GeneralisedPoint, stillness: Stillness | None, design: Design) -> None:
    """No rule is fine enough for an integrand that is becoming a step, and each has a false maximum on the way."""
    if not separated_at_modes(point):
        return
    if stillness is not None and stillness.enough:  # a probit's tails are so thin that it may settle on the plateau
        adrift = _latent_icc_is_extreme(point) and loss_further_out(point) < _PLATEAU
    else:  # far out, the estimates can move a long way in a small part of a standard error
        adrift = stillness is None or stillness.estimates > _ADRIFT or _latent_icc_is_extreme(point)
    if adrift:
        raise InputError(
            f"The response {design.response_name!r} shows separation within {groups_of(design.random)[0].factor.name}: "
            "with each level's own effects every row is predicted perfectly, and the estimates do not settle as nodes "
            "are added. Use fewer random effects. If the response can only switch once, as after an event, keep the "
            "rows up to the switch and fit its hazard."
        )


def refuse_runaway_separation(point: GeneralisedPoint, grouping: str, design: Design) -> None:
    """For more effects than quadrature can take. Laplace's false maximum then lies far out, and that has to show it."""
    if _latent_icc_is_extreme(point) and separated_at_modes(point):
        raise InputError(
            f"The response {design.response_name!r} shows separation within {grouping}: with each level's own effects "
            "every row is predicted perfectly, so their variances would be infinite. Use fewer random effects."
        )


def refuse_crossed_separation(point: GeneralisedPoint, design: Design) -> None:
    """As on a perfect scale, where whoever passes an item passes all easier ones. Neither grouping shows it alone."""
    for first, second in combinations((group.factor for group in groups_of(design.random)), 2):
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
