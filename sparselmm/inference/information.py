"""How well the parameters are known, and how Φ = (XᵀV⁻¹X)⁻¹ moves with those of the covariance."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats
from sparselmm.engine.gaussian import GaussianPasses, GaussianPoint
from sparselmm.engine.generalised import GeneralisedPoint
from sparselmm.families.family import GaussianFamily
from sparselmm.model.fitted import FittedModel, maximum_of
from sparselmm.optimise.newton import Maximum, attempt, inverse_root, probes
from sparselmm.optimise.search import FEW_ROWS

# Along `probes` an ordinary information is 1e-6. Rounding, and a search that stops on a plateau, stay well within this.
_INDEFINITE = -1e-10
# A difference over fewer standard errors is rounding alone, as along a range at which no two rows are correlated.
_UNMOVED = 1e-12
STEP = 1e-6  # in standard errors, of a one-sided difference: its error is that share, and rounding's is no more

_HELD_STILL = 1e-6  # an error below this share of that of a step inside belongs to a parameter on its boundary


@dataclass(frozen=True)
class Sensitivity:
    directions: Floats  # (natural parameters, directions): a square root of their covariance
    slopes: Floats  # (directions, p, p): the derivative of Φ along each


def observed_sensitivity(point: GaussianPoint, curvature: Floats) -> Sensitivity:
    """In closed form where there is one, else from central differences of the exact gradient.

    Either is taken in the free form. There a parameter on its boundary has no effect to first order,
    so it counts as known, and the information of the rest is that of a maximum.
    """
    steps, size = probes(curvature), len(point.coefficients)
    if point.exact_curvature is not None and point.closed_form is not None:
        directions = point.jacobian @ steps @ observed_root(steps.T @ point.exact_curvature @ steps)
        return Sensitivity(directions, np.tensordot(directions.T, point.closed_form[1], 1))
    changes, slopes = np.empty_like(steps), np.empty((len(steps), size, size))
    for place, step in enumerate(steps.T):
        sides = [_at(point, sign * step) for sign in (-1, 1)]
        # Where V is all but singular, a step may leave it without a factor. The other side then has to do.
        (down, up), width = (side or point for side in sides), sum(side is not None for side in sides)
        changes[:, place] = (down.gradient - up.gradient) / width if width else curvature @ step
        slopes[place] = (up.coefficient_covariance - down.coefficient_covariance) / max(width, 1)
    mixture = observed_root(steps.T @ changes)
    return Sensitivity(point.jacobian @ steps @ mixture, np.tensordot(mixture.T, slopes, 1))


def _at(point: GaussianPoint, step: Floats) -> GaussianPoint | None:
    moved = attempt(point.likelihood, point.unconstrained + step)
    return moved if moved is not None and np.isfinite(moved.gradient).all() else None


def observed_root(information: Floats, shortening: float = 1) -> Floats:
    """`inverse_root`, for steps that are `probes` over `shortening`. It is NaN where the likelihood curves upward."""
    return inverse_root(information, lowest=_INDEFINITE / shortening**2)


def expected_sensitivity(point: GaussianPoint, identified: NDArray[np.bool_], singular: bool) -> Sensitivity:
    """From ½ tr(PV′ⱼPV′ₖ). Parameters on a boundary count like the rest."""
    if not len(identified):
        return Sensitivity(np.empty((0, 0)), np.empty((0, *point.coefficient_covariance.shape)))
    information, slopes = point.closed_form or _differenced_traces(point, singular)
    below, above = point.model.parameters.neighbours(point.constrained)
    moves = np.abs(above - below) * np.sqrt(np.abs(information.diagonal())) > _UNMOVED
    directions = identified_root(information, identified & moves)
    return Sensitivity(directions, np.tensordot(directions.T, slopes, 1))


def differenced_sensitivity(
    constrained: Floats, directions: Floats, covariance: Callable[[Floats], Floats]
) -> Sensitivity:
    """Along given directions, from Φ as a function of the parameters."""
    here = covariance(constrained)
    slopes = [(covariance(constrained + STEP * direction) - here) / STEP for direction in directions.T]
    return Sensitivity(directions, np.reshape(slopes, (len(slopes), *here.shape)))


def identified_root(information: Floats, identified: NDArray[np.bool_]) -> Floats:
    """A square root of the inverse of an information, which leaves still the parameters that nothing informs."""
    information = information[np.ix_(identified, identified)]
    scales = np.sqrt(np.abs(information.diagonal()).clip(np.finfo(float).tiny))
    directions = np.zeros((len(identified), len(scales)))
    directions[identified] = inverse_root(information / scales / scales[:, None]) / scales[:, None]
    return directions


def _differenced_traces(point: GaussianPoint, singular: bool) -> tuple[Floats, Floats]:
    """−½ ∂ₖ tr(PV′ⱼ) with V′ⱼ held fixed, and ∂ₖΦ."""
    likelihood, parameters, constrained = point.likelihood, point.model.parameters, point.constrained
    ends = np.array(parameters.neighbours(constrained)) - constrained
    with np.errstate(divide="ignore"):  # 3e-5 standard errors balances rounding against curvature
        shrink = np.minimum(3e-5 / np.sqrt(point.average_information.diagonal().clip(0)) / (ends[1] - ends[0]), 1)
    if singular and point.model.effects:  # a step to either side needs a little room inside the valid matrices
        own = slice(point.model.effects[-1].span.stop)
        constrained = constrained.copy()
        constrained[own] += (
            1e-5 * shrink[own].max() * (parameters.constrained(parameters.starts()[0])[0] - constrained)[own]
        )
    information, slopes = (
        np.empty((len(constrained),) * 2),
        np.empty((len(constrained), *point.coefficient_covariance.shape)),
    )
    for place, (unit, steps) in enumerate(zip(np.eye(len(constrained)), (shrink * ends).T, strict=True)):
        models = (point.model.moved(constrained + step * unit) for step in steps)
        (trace_down, down), (trace_up, up) = (GaussianPasses(likelihood, model).trace_gradient() for model in models)
        information[place], slopes[place] = (trace_up - trace_down) / np.ptp(steps), (up - down) / np.ptp(steps)
    return information, slopes


def coefficient_covariance(fit: FittedModel) -> Floats:
    """The model's (p, p) covariance of the coefficients on its basis."""

    def derive() -> Floats:
        if isinstance(fit.model.family, GaussianFamily):
            return maximum_of(fit).point.coefficient_covariance
        root = joint_root(fit)[len(fit.estimates.constrained) :]
        return root @ root.T

    return fit.estimates.once("covariance", derive)


def joint_root(fit: FittedModel) -> Floats:
    """Where β is maximised along with the rest: a square root of the covariance of all, with β's rows last."""
    return fit.estimates.once("joint_root", lambda: _differenced_root(maximum_of(fit)))


def _differenced_root(maximum: Maximum[GeneralisedPoint]) -> Floats:
    """Of the inverse of minus the Hessian, by differences of the gradient."""
    point = maximum.point
    # On many rows the likelihood is so nearly quadratic over these steps that one side is enough.
    central = point.likelihood.rows <= FEW_ROWS
    shortening = 1 if central else 10
    steps = probes(maximum.curvature) / shortening
    up = np.array([point.likelihood(point.unconstrained + step).gradient for step in steps.T])
    down = (
        np.array([point.likelihood(point.unconstrained - step).gradient for step in steps.T])
        if central
        else point.gradient
    )
    changes = (down - up).reshape(steps.shape) / (2 if central else 1)
    return point.jacobian @ steps @ observed_root(changes @ steps, shortening)


def sensitivity_of(fit: FittedModel, information: str) -> Sensitivity:
    """Of a Gaussian fit, from the observed or the expected information."""

    def derive() -> Sensitivity:
        maximum = maximum_of(fit)
        if information == "observed":
            return observed_sensitivity(maximum.point, maximum.curvature)
        return expected_sensitivity(_in_dense_blocks(maximum.point), fit.estimates.identified, fit.estimates.singular)

    return fit.estimates.once(("sensitivity", information), derive)


def _in_dense_blocks(point: GaussianPoint) -> GaussianPoint:
    """A band's V′ cannot be held still while V moves."""
    chunks = point.likelihood.chunks
    if not chunks.route.operator.bandwidth:
        return point
    return replace(point.likelihood, chunks=chunks.in_dense_blocks(point.model))(point.unconstrained)


def parameter_root(fit: FittedModel, information: str) -> Floats:
    """A square root of the covariance of the covariance parameters, in their natural form."""
    if isinstance(fit.model.family, GaussianFamily):
        return sensitivity_of(fit, information).directions
    return joint_root(fit)[: len(fit.estimates.constrained)]


def parameter_errors(fit: FittedModel, information: str) -> Floats:
    """Standard errors of the covariance parameters as they are shown."""

    def derive() -> Floats:
        jacobian = fit.model.covariance.parameters.reported_jacobian(fit.estimates.constrained)
        errors = np.linalg.norm(jacobian @ parameter_root(fit, information), axis=1)
        # The observed information holds a parameter on its boundary still. Its error is that of a step inside.
        average = maximum_of(fit).point.average_information[: len(errors), : len(errors)]
        scales = np.sqrt(average.diagonal().clip(np.finfo(float).tiny))
        inverse = np.linalg.pinv(average / scales / scales[:, None], hermitian=True)
        inside = np.sqrt(np.einsum("ij,ij->i", jacobian / scales @ inverse, jacobian / scales).clip(0))
        return np.where(errors < _HELD_STILL * inside, inside, errors)

    return fit.estimates.once(("errors", information), derive)
