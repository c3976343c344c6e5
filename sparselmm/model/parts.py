"""The parts of a generalised model, for zeros and for dispersion: separation in them, and their limits."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import special

from sparselmm.arrays import Floats, dense
from sparselmm.design.rank import ALIASED, independent_columns, r_factor_of
from sparselmm.design.summary import DesignMetadata
from sparselmm.engine.chunks import Chunk, ChunkedData
from sparselmm.engine.generalised import GeneralisedPoint
from sparselmm.errors import InputError
from sparselmm.families.response import DISPERSION, GeneralisedFamily
from sparselmm.model.binding import Model
from sparselmm.model.separation import separating_columns, separation_error
from sparselmm.optimise.newton import Maximum
from sparselmm.outcomes import DISCRETE

AT_ITS_LIMIT = "At its limit"

_NO_SHARE = 1e-5  # of zeros, at a maximum that lies on the way to none
_FAR = 12  # on the logarithmic scale: a dispersion this far from that of other rows has run to a limit
_NO_INFORMATION = 1e-4  # about a working coefficient, whose standard error is then a hundred
_VANISHED_ETA = -12  # a mean of a few in a million
_LEVEL = 1e-4  # a row's log density with smaller derivatives along η no longer depends on it


def refuse_separation_in_parts(chunks: ChunkedData, family: GeneralisedFamily, model: Model) -> None:
    """Refuse terms that separate the zeros from the other rows. With no zeros at all, their share is merely nothing."""
    name = family.zeros
    if name is None:
        return
    part = family.parts[name]

    def sides(chunk: Chunk) -> tuple[Floats, Floats]:
        return chunk.observations.parts[name] @ part.basis, (chunk.observations.y == 0).astype(float)

    (zeros,) = chunks.sum(lambda chunk: (np.sum(chunk.observations.y == 0),))
    if zeros and (columns := separating_columns(chunks, sides, np.linalg.inv(part.basis))):
        what = f"In {name}=, whether {model.metadata.response_name!r} is zero"
        raise separation_error(what, [part.columns[index] for index in columns])
    # Beyond a hurdle only the positive rows inform β.
    if name == "hurdle" and (names := _undetermined(chunks, model.metadata, lambda chunk: chunk.observations.y > 0)):
        raise separation_error(f"Beyond the hurdle, the response {model.metadata.response_name!r}", names)


def refuse_vanishing_counts(point: GeneralisedPoint, metadata: DesignMetadata) -> None:
    """Refuse a β that runs away beyond a hurdle.

    An overdispersed count that is known to be positive may keep a proper distribution as its mean goes to zero. The
    likelihood can then be highest with some rows at that limit, where they say nothing more of β.
    """
    if point.family.zeros != "hurdle":
        return
    conditions = point.conditions

    def has_vanished(chunk: Chunk) -> NDArray[np.bool_]:
        mode = conditions.mode(chunk)
        first, second = mode.derivatives[:2]
        return (mode.eta < _VANISHED_ETA) & (np.abs(first) + np.abs(second) < _LEVEL)

    def is_informative(chunk: Chunk) -> NDArray[np.bool_]:
        return (chunk.observations.y > 0) & ~has_vanished(chunk)

    # Under any family a tiny exposure leaves a count of one as the only positive one, and that is no runaway.
    chunks = point.likelihood.chunks
    is_at_limit = any(chunks.map(lambda chunk: np.any(has_vanished(chunk) & (chunk.observations.y > 1))))
    if is_at_limit and _undetermined(chunks, metadata, is_informative):
        raise InputError(
            f"Beyond the hurdle, the positive values of {metadata.response_name!r} are fitted best as the mean of some "
            "rows goes to zero, so the fixed effects have no finite estimates. Use fewer terms, a family with less "
            "overdispersion, or zero_inflation= in place of hurdle=."
        )


def _undetermined(
    chunks: ChunkedData, metadata: DesignMetadata, chosen: Callable[[Chunk], NDArray[np.bool_]]
) -> list[str]:
    """The columns of X that are aliased on the chosen rows."""

    def factor(chunk: Chunk) -> Floats:
        indicator = chosen(chunk).astype(float)
        x = dense(chunk.observations.x) * indicator[:, None]
        return r_factor_of(indicator, x)  # `independent_columns` needs a constant

    reduced = r_factor_of(np.vstack(list(chunks.map(factor))))[:, 1:]
    kept, _ = independent_columns(reduced, np.full(reduced.shape[1], ALIASED))
    return [name for name, is_kept in zip(metadata.columns, kept, strict=True) if not is_kept]


def _extremes(point: GeneralisedPoint, name: str) -> tuple[float, float]:
    """The least and the greatest value of a part's predictor."""
    family = point.family

    def of_chunk(chunk: Chunk) -> tuple[float, float]:
        predictor = family.predictor(name, chunk.observations.for_family)
        return predictor.min(), predictor.max()

    least, greatest = np.transpose(list(point.likelihood.chunks.map(of_chunk)))
    return float(least.min()), float(greatest.max())


def refuse_vanishing_dispersion(found: Maximum[GeneralisedPoint], metadata: DesignMetadata) -> None:
    """Refuse terms that give a spread of their own to rows that are fitted exactly. That likelihood has no maximum."""
    family = found.point.family
    if DISPERSION not in family.parts or family.outcome in DISCRETE:
        return
    least, greatest = _extremes(found.point, DISPERSION)
    if greatest - least > _FAR and (found.stalled or not found.converged):
        part = family.parts[DISPERSION]
        coefficients = part.basis @ family.value((DISPERSION, "working"))
        column_lengths = np.linalg.norm(np.linalg.inv(part.basis), axis=0)
        shares = np.abs(coefficients) * column_lengths
        shares[[name == "Intercept" for name in part.columns]] = 0
        raise InputError(
            f"In dispersion=, {part.columns[shares.argmax()]!r} shows separation: it sets apart rows in which "
            f"{metadata.response_name!r} is fitted exactly, so their {family.dispersion_parameter} has no finite "
            "estimate. Drop that term, or merge that level with another."
        )


def notes_on_parts(point: GeneralisedPoint) -> tuple[str, ...]:
    """What the summary says of a part that has run to a limit, where the fit is that of a simpler model."""
    family = point.family
    notes = []
    merely = "so its coefficients are merely where the search stopped"
    if family.zeros is not None:
        least, greatest = special.expit(_extremes(point, family.zeros))
        if least < _NO_SHARE and _has_flat_direction(point, family.zeros):
            where = "" if greatest < _NO_SHARE else " in some rows"
            notes.append(f"{AT_ITS_LIMIT}: under {family.zeros}= the share of zeros goes to nothing{where}, {merely}.")
    if DISPERSION in family.parts and _has_flat_direction(point, DISPERSION):
        name = family.dispersion_parameter
        notes.append(f"{AT_ITS_LIMIT}: under dispersion= the {name} goes to zero or infinity in some rows, {merely}.")
    return tuple(notes)


def _has_flat_direction(point: GeneralisedPoint, name: str) -> bool:
    """Whether some combination of the part's working coefficients has a standard error beyond all use."""
    span = point.family.spans[name, "working"]
    places = np.arange(span.start, span.stop) + point.conditions.g_size
    return bool(np.linalg.eigvalsh(point.average_information[np.ix_(places, places)])[0] < _NO_INFORMATION)
