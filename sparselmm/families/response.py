"""A model's distribution of the response: the Gaussian, or a `Family` with the parts that the model adds to it.

A part is a linear predictor besides η, in fixed terms: the logit of a zero, or the logarithm of the dispersion.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from sparselmm.arrays import Floats
from sparselmm.covariance.kinds import Kind, Real
from sparselmm.covariance.points import Context
from sparselmm.covariance.structure import declared
from sparselmm.errors import InputError
from sparselmm.families.family import Family, ResponseSummary, held_values
from sparselmm.families.kinds import InverseExcess
from sparselmm.families.links import LARGEST, LINKS, Link
from sparselmm.families.ordinal import Ordinal
from sparselmm.families.registry import CENSORED, GAUSSIAN, family_name, lookup_family
from sparselmm.families.zeros import ZERO, Hurdle, WithZeros, ZeroInflated
from sparselmm.messages import require_choice
from sparselmm.outcomes import Outcome

ZEROS: Mapping[str, type[WithZeros]] = {"zero_inflation": ZeroInflated, "hurdle": Hurdle}
DISPERSION = "dispersion"
PARTS = (*ZEROS, DISPERSION)  # by the names of their options

_STARTING_LOGIT = -1.5  # of a zero


@dataclass(frozen=True)
class GaussianFamily:
    """Its errors have a covariance R, so they are part of V, and the random effects integrate out exactly."""

    name: ClassVar[str] = GAUSSIAN
    link: ClassVar[Link] = LINKS["identity"]
    outcome: ClassVar[Outcome] = "measurements"
    ratio: ClassVar[None] = None


class Part(NamedTuple):
    """The q columns of one part. Its working coefficients are those of an orthonormal basis of them."""

    columns: tuple[str, ...]
    basis: Floats  # (q, q): takes the working coefficients to the columns' own
    means: Floats  # (q,): of the columns


class RowData(NamedTuple):
    """What a family reads of n rows besides the response."""

    size: int
    trials: Floats | None = None
    censored: Floats | None = None
    parts: Mapping[str, Floats] = {}  # each part's columns, (n, q). One that is lacking is taken at its means


@dataclass(frozen=True)
class GeneralisedFamily:
    """A family whose rows are independent given the random effects, which are integrated out numerically.

    Its parameters are the family's own; then, where they exist, the ordinal gaps and the parts' coefficients.
    """

    name: str
    stated: Family  # with its link, and any values that are held
    parts: Mapping[str, Part] = field(default_factory=dict)
    response: ResponseSummary = field(default_factory=ResponseSummary)
    constrained: Floats | None = None  # None stands for the starts

    @property
    def link(self) -> Link:
        return self.stated.link

    @property
    def outcome(self) -> Outcome:
        return self.stated.outcome

    @property
    def ratio(self) -> str | None:
        return self.stated.ratio

    @property
    def zeros(self) -> str | None:
        """The name of the part for zeros, if there is one."""
        return next((name for name in self.parts if name in ZEROS), None)

    @property
    def log_concave(self) -> bool:
        return self.stated.log_concave and self.zeros is None

    @property
    def dispersion_parameter(self) -> str | None:
        """The parameter to which `dispersion=` applies: the first that is declared, unless it is held."""
        first = next(iter(declared(type(self.stated), Kind)), None)
        return None if first in held_values(self.stated) else first

    @cached_property
    def _own_kinds(self) -> dict[str, Kind]:
        held = held_values(self.stated)
        kinds = {name: kind for name, kind in self.stated.kinds(self.response).items() if name not in held}
        if any(kind.shape for kind in kinds.values()) and not isinstance(self.stated, Ordinal):
            raise InputError(f"Each parameter of the family {self.name} must be a single number. Leave out per=.")
        return kinds

    @cached_property
    def kinds(self) -> dict[tuple[str, str], Kind]:
        """The parameters in their order, by owner and attribute."""
        modelled = self.dispersion_parameter if DISPERSION in self.parts else None
        kinds = {(self.name, name): kind for name, kind in self._own_kinds.items() if name != modelled}
        for name, part in self.parts.items():
            level = _STARTING_LOGIT if modelled is None or name != DISPERSION else np.log(self._start(modelled))
            constant = part.means @ part.basis  # the working coefficients that come nearest to a predictor of 1
            context = Context(levels=tuple(map(str, range(len(constant)))))
            kinds[name, "working"] = Real(level * constant, per="level").adapted(context, None, 1.0)
        return kinds

    def _start(self, name: str) -> float:
        kind = self._own_kinds[name]
        return float(kind.reported(kind.value(kind.constrained(kind.starts()[0])[0])))

    @cached_property
    def spans(self) -> dict[tuple[str, str], slice]:
        """Each parameter's place among them all."""
        stops = np.cumsum([kind.size for kind in self.kinds.values()], dtype=int).tolist()
        return {key: slice(stop - kind.size, stop) for (key, kind), stop in zip(self.kinds.items(), stops, strict=True)}

    @property
    def size(self) -> int:
        return sum(kind.size for kind in self.kinds.values())

    @property
    def n_coefficients(self) -> int:
        """How many of the last parameters are reported as thresholds or in a part's table."""
        return sum(kind.size for kind in self.kinds.values() if kind.shape)

    def at(self, constrained: Floats) -> Self:
        """The family at these constrained values of all the covariance parameters, of which its own come last."""
        other = replace(self, constrained=constrained[len(constrained) - self.size :])
        vars(other).update(_own_kinds=self._own_kinds, kinds=self.kinds, spans=self.spans)  # they do not change
        return other

    def value(self, key: tuple[str, str]) -> Any:
        kind = self.kinds[key]
        own = kind.constrained(kind.starts()[0])[0] if self.constrained is None else self.constrained[self.spans[key]]
        return kind.reported(kind.value(own))

    def predictor(self, name: str, rows: RowData) -> Floats:
        """One part's linear predictor at the rows."""
        part = self.parts[name]
        columns = rows.parts.get(name, np.broadcast_to(part.means, (rows.size, len(part.means))))
        return columns @ part.basis @ self.value((name, "working"))

    def on(self, rows: RowData) -> Family:
        """The family of these rows, with the value that each parameter has there."""
        family = self.without_zeros(rows)
        return family if self.zeros is None else ZEROS[self.zeros](family, self.predictor(self.zeros, rows))

    def without_zeros(self, rows: RowData) -> Family:
        values = {name: self.value((owner, name)) for owner, name in self.kinds if name in self._own_kinds}
        values = {name: tuple(value) if np.ndim(value) else value for name, value in values.items()}
        if DISPERSION in self.parts:
            assert self.dispersion_parameter is not None
            values[self.dispersion_parameter] = np.exp(self.predictor(DISPERSION, rows).clip(-LARGEST, LARGEST))
        given = {"trials": rows.trials, "censored": rows.censored}
        values |= {name: column for name, column in given.items() if column is not None}
        return self.stated.replace(**values, unit=self.response.unit, estimated=self._own_kinds)

    def scores(self, rows: RowData, family: Family, y: Floats, along: Mapping[str, Floats]) -> Floats:
        """Each row's derivatives along all the parameters, (n, size), from those of `family` by its own names."""
        own = family.count if isinstance(family, WithZeros) else family
        along = own.along_parameters(y, along)
        if lacking := [name for name in self._own_kinds if name not in along]:
            raise InputError(f"The family {self.name} gives no derivative along {lacking[0]}. Give all, or none.")
        scores = np.empty((rows.size, self.size))
        for (owner, name), span in self.spans.items():
            if name in self._own_kinds:
                scores[:, span] = along[name].reshape(rows.size, span.stop - span.start)
                continue
            along_predictor = along[ZERO] if owner in ZEROS else self._along_log_dispersion(own, along)
            scores[:, span] = along_predictor[:, None] * (rows.parts[owner] @ self.parts[owner].basis)
        return scores

    def _along_log_dispersion(self, family: Family, along: Mapping[str, Floats]) -> Floats:
        name = self.dispersion_parameter
        assert name is not None
        value = getattr(family, name)
        return along[name] * (-1 / value if isinstance(self._own_kinds[name], InverseExcess) else value)

    def simpler(self) -> "GeneralisedFamily | None":
        """The family that this becomes where its own parameter's unconstrained form is zero."""
        limit = self.stated.limit
        if limit is None or DISPERSION in self.parts or self.dispersion_parameter is None:
            return None
        return GeneralisedFamily(family_name(limit) or limit.__name__, limit(self.link.name), self.parts, self.response)


ModelFamily = GaussianFamily | GeneralisedFamily


def choose_family(family: Any, link: Any, censored: bool = False) -> ModelFamily:
    """The family that a name or an instance states, with the named link or else its own."""
    if isinstance(family, type) and issubclass(family, Family):
        raise InputError(f"family takes an instance: write {family.__name__}(), with brackets.")
    if isinstance(family, str) and family == GAUSSIAN:
        if link is not None:
            require_choice(f"With family={GAUSSIAN!r}, link", link, ["identity"])
        return GeneralisedFamily(CENSORED, lookup_family(CENSORED)()) if censored else GaussianFamily()
    stated = family if isinstance(family, Family) else lookup_family(family)()
    name = family if isinstance(family, str) else family_name(type(stated)) or type(stated).__name__
    if link is not None:
        require_choice(f"With family={name!r}, link", link, stated.links)
        stated = stated.replace(link=LINKS[link])
    return GeneralisedFamily(name, stated)
