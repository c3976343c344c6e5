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
from sparselmm.families.links import LARGEST, LINKS, Identity, Link
from sparselmm.families.ordinal import Ordinal
from sparselmm.families.registry import CENSORED, GAUSSIAN, family_name, lookup_family
from sparselmm.families.zeros import ZERO, Hurdle, WithZeros, ZeroInflated
from sparselmm.messages import require_choice
from sparselmm.outcomes import Outcome

ZEROS: Mapping[str, type[WithZeros]] = {"zero_inflation": ZeroInflated, "hurdle": Hurdle}
DISPERSION = "dispersion"
PARTS = (*ZEROS, DISPERSION)  # by the names of their options

_STARTING_LOGIT = -1.5  # of a zero

# Where a user's family is tried, to see whether its mean is the inverse link. No symmetry must hide a difference.
_TRIED_ETAS = np.array([-2.1, -0.6, 0.3, 1.9])
_TRIED_SHIFT = 0.3  # of the unconstrained parameters from their starts
_TRIED_TRIALS = 7.0
_SAME_MEAN = 1e-6  # relative: the error of its integral


@dataclass(frozen=True)
class GaussianFamily:
    """Its errors have a covariance R, so they are part of V, and the random effects integrate out exactly."""

    name: ClassVar[str] = GAUSSIAN
    link: ClassVar[Link] = LINKS["identity"]
    outcome: ClassVar[Outcome] = "measurements"
    ratio: ClassVar[None] = None
    categories: ClassVar[tuple[str, ...]] = ()
    mean_is_inverse_link: ClassVar[bool] = True
    n_coefficients: ClassVar[int] = 0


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
        """The parameter to which `dispersion=` applies: the first that is declared, if it is positive and not held."""
        for name, kind in declared(type(self.stated), Kind).items():
            is_positive = kind.lower == 0 and kind.upper == np.inf
            return name if is_positive and name not in held_values(self.stated) else None
        return None

    @property
    def categories(self) -> tuple[str, ...]:
        """Those of an ordinal response, and otherwise none."""
        return self.stated.categories if isinstance(self.stated, Ordinal) else ()

    @property
    def mean_is_inverse_link(self) -> bool:
        return self.zeros is None and self.count_follows_link

    @cached_property
    def count_follows_link(self) -> bool:
        """Whether the mean before any zeros is the inverse link. A user's family need not say."""
        if self.stated.mean_is_inverse_link is not None:
            return self.stated.mean_is_inverse_link
        values = {name: _reported(kind, kind.starts()[0] + _TRIED_SHIFT) for name, kind in self._own_kinds.items()}
        trials = _TRIED_TRIALS if self.outcome == "successes" else 1.0
        family = self.stated.replace(**values, trials=trials)
        unit = self.response.unit
        inverse = self.link.mean(_TRIED_ETAS * unit)
        allowed = _SAME_MEAN * (unit if isinstance(self.link, Identity) else inverse)
        return bool(np.all(np.abs(family.mean(_TRIED_ETAS * unit) - inverse) <= allowed))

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
        return float(_reported(kind, kind.starts()[0]))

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
        for name in declared(GeneralisedFamily, cached_property):  # none depends on the values
            vars(other)[name] = getattr(self, name)
        return other

    def value(self, key: tuple[str, str]) -> Any:
        kind = self.kinds[key]
        if self.constrained is None:
            return _reported(kind, kind.starts()[0])
        return kind.reported(kind.value(self.constrained[self.spans[key]]))

    def predictor(self, name: str, rows: RowData) -> Floats:
        """One part's linear predictor at the rows."""
        part = self.parts[name]
        columns = rows.parts.get(name, np.broadcast_to(part.means, (rows.size, len(part.means))))
        return columns @ part.basis @ self.value((name, "working"))

    def on(self, rows: RowData) -> Family:
        """The family of these rows, with the value that each parameter has there."""
        values = {name: self.value((owner, name)) for owner, name in self.kinds if name in self._own_kinds}
        values = {name: tuple(value) if np.ndim(value) else value for name, value in values.items()}
        if DISPERSION in self.parts:
            assert self.dispersion_parameter is not None
            values[self.dispersion_parameter] = np.exp(self.predictor(DISPERSION, rows).clip(-LARGEST, LARGEST))
        given = {"trials": rows.trials, "censored": rows.censored}
        values |= {name: column for name, column in given.items() if column is not None}
        known = {
            "unit": self.response.unit,
            "estimated": self._own_kinds,
            "mean_is_inverse_link": self.count_follows_link,
        }
        family = self.stated.replace(**values, **known)
        return family if self.zeros is None else ZEROS[self.zeros](family, self.predictor(self.zeros, rows))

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
        limit = self.stated.reduces_to
        if limit is None or DISPERSION in self.parts or self.dispersion_parameter is None:
            return None
        return GeneralisedFamily(family_name(limit) or limit.__name__, limit(self.link.name), self.parts, self.response)


def _reported(kind: Kind, unconstrained: Floats) -> Any:
    return kind.reported(kind.value(kind.constrained(unconstrained)[0]))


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
    if stated.outcome == "categories" and not isinstance(stated, Ordinal):
        raise InputError("A family over categories needs their thresholds. Derive it from sparselmm.families.Ordinal.")
    if not hasattr(stated, "link"):
        raise InputError(f"{type(stated).__name__}.__init__ must call super().__init__(). Most families need none.")
    name = family if isinstance(family, str) else family_name(type(stated)) or type(stated).__name__
    if link is not None:
        require_choice(f"With family={name!r}, link", link, stated.links)
        stated = stated.replace(link=LINKS[link])
    return GeneralisedFamily(name, stated)
