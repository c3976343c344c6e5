"""Binary and counted responses that are predicted perfectly, so that some estimate would be infinite."""

from sparselmm.covariance.model import CovarianceModel
from sparselmm.design import Design
from sparselmm.design.model.groups import groups_of
from sparselmm.errors import InputError
from sparselmm.likelihood.generalised.families import Family
from sparselmm.likelihood.generalised.objective import GeneralisedPoint
from sparselmm.likelihood.generalised.separation import separated_at_modes, separated_by_levels
from sparselmm.likelihood.part import Source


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


def refuse_separating_effects(point: GeneralisedPoint, design: Design) -> None:
    """No rule is fine enough for an integrand that is becoming a step, and each has a false maximum on the way."""
    if separated_at_modes(point):
        raise InputError(
            f"The response {design.response_name!r} shows separation within {groups_of(design.random)[0].factor.name}: "
            "with each level's own effects every row is predicted perfectly, and the estimates do not settle as nodes "
            "are added. Use fewer random effects. If the response can only switch once, as after an event, keep the "
            "rows up to the switch and fit its hazard."
        )
