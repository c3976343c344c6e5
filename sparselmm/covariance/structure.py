"""The plug-in interface: a covariance structure, its registered name, and its statement as a term of R."""

import ast
import inspect
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, reduce
from importlib.metadata import entry_points
from operator import add, mul
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

import numpy as np
from scipy import sparse

from sparselmm.arrays import Floats, Ints
from sparselmm.covariance.kinds import Kind
from sparselmm.covariance.points import Points
from sparselmm.covariance.settings import Covariate, Setting, Withheld, is_plain
from sparselmm.errors import InputError, did_you_mean
from sparselmm.messages import advice_on_structure

Reads = Literal["nothing", "labels", "names", "lags", "distances"]

_KEYWORD = re.compile(r"(\w+)\s*=(?!=)\s*(.*)", re.DOTALL)

# Those that every structure takes, with their defaults.
OPTIONS = {"heterogeneous": False, "nugget": False, "by": None, "neighbours": None}
ENTRY_POINT_GROUP = "sparselmm.structures"

_Structure = TypeVar("_Structure", bound="CovarianceStructure")

_EXAMPLE = '"spatial_power(time | id)"'
_ROUNDING = 1e-9  # of a matrix's largest entry: the asymmetry or negative eigenvalue that a covariance may have
_DEPENDENT = 1e-6  # of the largest entry: a greater partial covariance contradicts a declared bandwidth
_ROWS_PAST_BAND = 7  # of a block, whose partial covariances are checked


# ---- Structures ------------------------------------------------------------------------------------------------------


class Entries(NamedTuple):
    """The derivative along an array of parameters when each covariance depends on just one of its elements."""

    element: Ints  # (blocks, k, k): which
    derivative: Floats | float  # (blocks, k, k): by how much


class CovarianceStructure(ABC):
    """A family of covariance matrices. Declare the parameters as class attributes and write `covariance`.

    An instance is an immutable set of values. Those given to the constructor are held fixed in a fit, and the rest
    are estimated. The constructor also takes the options `heterogeneous`, `nugget`, `by` and `neighbours`.
    """

    stationary: ClassVar[bool] = True
    """False where the covariance depends on the origin of time: dates and negative times are then refused."""

    positional: ClassVar[bool] = False
    """True where it depends on where the points lie, as on a latitude, and the coordinates may be any numbers."""

    bandwidth: ClassVar[int | None] = None
    """Along one coordinate, how many diagonals the inverse has on each side of the main one.

    0 is a diagonal matrix, 1 a Markov process. Declaring it makes a block of k rows cost O(k).
    """

    reads: ClassVar[Reads | None] = None
    """What `covariance` reads of the points: `"distances"` or coordinates, whole `"lags"`, the visits' `"labels"`,
    the `"names"` in `points.label`, or `"nothing"`. Left as None, that is found by watching it run.
    """

    basis_free: ClassVar[bool] = False
    """True where, as G, the family is unchanged by any linear recombination of the random effects."""

    def __init__(self, /, **values: Any) -> None:
        settings = declared(type(self), Setting)
        known = [*declared(type(self), Kind), *(one.keyword or name for name, one in settings.items()), *OPTIONS]
        for name, value in values.items():
            if name not in (*known, *settings):
                guess = did_you_mean(name, known)
                raise InputError(f"{type(self).__name__} has no keyword {name!r}; it takes {', '.join(known)}.{guess}")
            if name in declared(type(self), Kind):
                values[name] = _numbers(name, value)
        self.__dict__.update(_with_prepared_settings(type(self), values))

    @abstractmethod
    def covariance(self, points: Points) -> Floats:
        """The covariance matrix of each block: (blocks, k, k)."""

    def derivatives(self, points: Points) -> Mapping[str, Floats | Entries | list[Entries]]:
        """Exact derivatives of `covariance` by parameter name; any that are left out are taken by differences.

        Each is (blocks, k, k); for an array of parameters, (elements, blocks, k, k), or `Entries`, or a list of
        `Entries` to be added up.
        """
        return {}

    @property
    def labels(self) -> Sequence[Any] | None:
        """For a structure that reads `points.label`, all the labels that it knows. Those with no rows get effects too.

        By default they are those of its first setting that has `labels`, as a `LabelledMatrix` does.
        """
        settings = (getattr(self, name) for name in declared(type(self), Setting))
        return next((value.labels for value in settings if hasattr(type(value), "labels")), None)

    def blocks(self, labels: Sequence[Any]) -> Ints | None:
        """For such a structure, a number for each of these labels, where those with different ones are uncorrelated."""
        return None

    @property
    def has_precision(self) -> bool:
        """Whether it gives a sparse precision matrix, as a `PrecisionStructure` does."""
        return False

    def on(self, where: str, **values: Any) -> "ResidualTerm":
        """This structure as a residual covariance on `"coordinates | group"`."""
        if not isinstance(where, str):
            raise InputError(f'on() takes text such as "time | id", not {where!r}.')
        term = place(type(self), where, values)
        written = [attribute_of(type(self), found[1]) for found in map(_KEYWORD.fullmatch, _split(where, ",")) if found]
        if twice := sorted(given(self).keys() & written):
            raise InputError(f"{twice[0]} is given twice in {term.name}({where}). Give it once.")
        stated = [*written, *(attribute_of(type(self), keyword) for keyword in values)]
        structure = with_values(self, {name: vars(term.structure)[name] for name in stated})
        return ResidualTerm(structure, term.coordinates, term.group)

    def replace(self, **values: Any) -> Self:
        """A copy with other values."""
        return with_values(self, _with_prepared_settings(type(self), values))

    def __getstate__(self) -> dict[str, Any]:
        return given(self)  # what was worked out from the values may be a factor, which does not pickle

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A {type(self).__name__} is immutable; use .replace({name}=...) for a changed copy.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(keywords(self))})"


def attribute_of(structure: type[CovarianceStructure], keyword: str) -> str:
    return next((name for name, one in declared(structure, Setting).items() if one.keyword == keyword), keyword)


def keyword_of(structure: CovarianceStructure, attribute: str) -> str:
    setting = declared(type(structure), Setting).get(attribute)
    return setting.keyword or attribute if setting else attribute


def _with_prepared_settings(structure: type[CovarianceStructure], values: Mapping[str, Any]) -> Mapping[str, Any]:
    """A user's keywords as the structure's attributes."""
    settings = declared(structure, Setting)
    if not settings:
        return values
    attributes = {attribute_of(structure, keyword): value for keyword, value in values.items()}
    for name, value in attributes.items():
        if name in settings and not isinstance(value, Withheld | None):
            try:
                attributes[name] = settings[name].prepare(value)
            except InputError as error:
                raise InputError(f"In {name_of(structure)}'s {settings[name].keyword or name}=: {error}") from None
    return attributes


def _numbers(name: str, value: Any) -> Any:
    if isinstance(value, float):
        return value
    if isinstance(value, Mapping):  # of some elements, or of some strata
        return {_plain(key): _numbers(name, one) for key, one in value.items()}
    try:
        array = np.asarray(value)
    except ValueError:  # lists of different lengths
        array = np.asarray(None)
    if array.dtype.kind not in "iuf":
        raise InputError(f"{name} must be a number, to hold it fixed, not {value!r}. Leave it out to estimate it.")
    return array.astype(float)[()]


def _plain(key: Any) -> Any:
    """A key as text can spell it."""
    key = key.item() if isinstance(key, np.number | np.bool_ | np.str_) else key
    if isinstance(key, tuple):
        return ", ".join(map(str, key))
    return key if isinstance(key, str | int | float) else str(key)


@cache
def declared(structure: type, what: type) -> dict[str, Any]:
    """A class's parameters or settings by name, in the order written, with those that it inherits first."""
    attributes = {name: value for base in reversed(structure.__mro__) for name, value in vars(base).items()}
    return {name: value for name, value in attributes.items() if isinstance(value, what)}


def given(structure: CovarianceStructure) -> dict[str, Any]:
    """Its values, without what a `cached_property` has worked out from them and would be stale for others."""
    cached = declared(type(structure), cached_property)
    return {name: value for name, value in vars(structure).items() if name not in cached}


def with_values(structure: _Structure, values: Mapping[str, Any]) -> _Structure:
    """A copy with these attributes just as they are, since a setting must be prepared only once."""
    other = object.__new__(type(structure))
    vars(other).update({**given(structure), **values})
    return other


def without(structure: CovarianceStructure, names: Sequence[str]) -> CovarianceStructure:
    """A copy in which these values are not given."""
    other = object.__new__(type(structure))
    vars(other).update({name: value for name, value in given(structure).items() if name not in names})
    return other


def option(structure: CovarianceStructure, name: str) -> Any:
    """An option's value. A parameter or setting that has the same name takes precedence over the option."""
    return OPTIONS[name] if hasattr(type(structure), name) else vars(structure).get(name, OPTIONS[name])


def keywords(structure: CovarianceStructure, borrowed: Mapping[str, str] | None = None) -> list[str]:
    """The values given, as a user would write them. A matrix or a table shows as the name that it was `borrowed` by."""

    def shown(name: str, value: Any) -> Any:
        if needs_context(structure, name, borrowed or {}):
            return (borrowed or {}).get(name, "...")
        return spelled(value)

    return [f"{keyword_of(structure, name)}={shown(name, value)}" for name, value in given(structure).items()]


def needs_context(structure: CovarianceStructure, name: str, borrowed: Collection[str] = ()) -> bool:
    """Whether this value is a matrix or a table, which is neither shown nor saved. A `borrowed` tuple may be."""
    value = vars(structure)[name]
    is_small = is_plain(value) and not (name in borrowed and isinstance(value, tuple))
    return name in declared(type(structure), Setting) and not is_small


def spelled(value: Any) -> str:
    """One value, as a user would write it."""
    if isinstance(value, Mapping):
        keys = (json.dumps(key, ensure_ascii=False) if isinstance(key, str) else key for key in value)
        return "{" + ", ".join(f"{key}: {spelled(one)}" for key, one in zip(keys, value.values(), strict=True)) + "}"
    return f"{value:.6g}" if isinstance(value, float) else f"{np.asarray(value).tolist()}"


# ---- Registered names ------------------------------------------------------------------------------------------------

_Class = TypeVar("_Class", bound=type[CovarianceStructure])

_registered: dict[str, type[CovarianceStructure]] = {}


def register(name: str) -> Callable[[_Class], _Class]:
    """Let `residual=` and random terms refer to the decorated class by `name`.

    Registering a name again replaces the earlier class, as when a notebook's cell is run twice, unless it is built in.
    """
    if not (isinstance(name, str) and name.isidentifier()):
        raise InputError(f'register takes a name of letters, digits and underscores, as in @register("stable"): {name}')

    def decorate(structure: _Class) -> _Class:
        if not (isinstance(structure, type) and issubclass(structure, CovarianceStructure)):
            raise InputError(f"Only a subclass of CovarianceStructure can be registered as {name!r}, not {structure}.")
        earlier = _registered.get(name, structure)
        if earlier is not structure and is_built_in(earlier):
            raise InputError(f"{name!r} is a built-in structure. Register {structure.__name__} under another name.")
        _registered[name] = structure
        return structure

    return decorate


def lookup(name: str) -> type[CovarianceStructure]:
    """The class registered as `name`, here or by an installed package."""
    if name not in _registered:
        offered = entry_points(group=ENTRY_POINT_GROUP)
        if name not in offered.names:
            known = sorted({*_registered, *offered.names})
            guess = advice_on_structure(name) or did_you_mean(name, known)
            raise InputError(f"No covariance structure is named {name!r}.{guess} There are: {', '.join(known)}.")
        register(name)(offered[name].load())
    return _registered[name]


def registered_names() -> frozenset[str]:
    """All that `lookup` would find."""
    return frozenset((*_registered, *_offered_names()))


@cache
def _offered_names() -> frozenset[str]:
    return frozenset(entry_points(group=ENTRY_POINT_GROUP).names)


def name_of(structure: type[CovarianceStructure]) -> str:
    """The registered name, or else the class's own."""
    return next((name for name, known in _registered.items() if known is structure), structure.__name__)


# ---- R as the user states it, in objects or in text ------------------------------------------------------------------


class Residual:
    """A stated residual covariance. `a + b` adds two, and `a * b` multiplies them entry by entry."""

    def terms(self) -> Iterator["ResidualTerm"]:
        raise NotImplementedError

    def __add__(self, other: "Residual | str") -> "Residual":
        return Sum.of(self, as_residual(other))

    def __mul__(self, other: "Residual | str") -> "Residual":
        return Product.of(self, as_residual(other))


@dataclass(frozen=True, eq=False, repr=False)
class ResidualTerm(Residual):
    """One structure, on coordinates, within groups."""

    structure: CovarianceStructure
    coordinates: tuple[str, ...]
    group: str | None
    borrowed: Mapping[str, str] = field(default_factory=dict)  # the caller's name for a value, by its attribute

    @property
    def name(self) -> str:
        return name_of(type(self.structure))

    def terms(self) -> Iterator["ResidualTerm"]:
        yield self

    @property
    def where(self) -> str:
        coordinates = ", ".join(self.coordinates)
        return f"{coordinates or 1} | {self.group}" if self.group else coordinates

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(filter(None, [self.where, *keywords(self.structure, self.borrowed)]))})"


@dataclass(frozen=True, eq=False, repr=False)
class Combination(Residual):
    """A sum or a product."""

    parts: tuple[Any, ...]  # residuals; in a fit's result, their fitted structures

    @classmethod
    def of(cls, *parts: Residual) -> Residual:
        """The combination of these parts, with any of its own type flattened into it."""
        flat: list[Residual] = []
        for part in parts:
            flat.extend(part.parts if isinstance(part, cls) else [part])
        return cls(tuple(flat))

    def terms(self) -> Iterator[ResidualTerm]:
        for part in self.parts:
            yield from part.terms()


class Sum(Combination):
    """The sum of the covariances in `parts`."""

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))


class Product(Combination):
    """The entry-by-entry product of the covariances in `parts`. The later ones have variance 1."""

    def __repr__(self) -> str:
        return " * ".join(f"({part})" if isinstance(part, Sum) else repr(part) for part in self.parts)


def as_residual(residual: Any, context: Mapping[str, Any] | None = None) -> Residual:
    """The covariance that text or an object states. `context` holds the caller's names, to which text may refer."""
    if isinstance(residual, Residual) and not (isinstance(residual, Combination) and _is_fitted(residual)):
        return residual
    if isinstance(residual, str):
        products = ([_factor(text, context) for text in _split(summand, "*")] for summand in _split(residual, "+"))
        return reduce(add, (reduce(mul, factors) for factors in products))
    raise InputError(
        f"residual takes text such as {_EXAMPLE}, or a structure with its columns such as "
        f'SpatialPower().on("time | id"), not {residual!r}.'
    )


def _is_fitted(combination: Combination) -> bool:
    return any(not isinstance(part, Residual) for part in combination.parts)


def _factor(text: str, context: Mapping[str, Any] | None) -> Residual:
    """Read one factor of a product: `name(...)`, or any residual covariance in brackets."""
    call = re.fullmatch(r"(\w*)\s*\((.*)\)", text, re.DOTALL)
    if not call:
        raise InputError(f"Cannot read {text!r} as a covariance. Write name(coordinates | group), as in {_EXAMPLE}.")
    name, inside = call.groups()
    return place(lookup(name), inside, {}, context) if name else as_residual(inside, context)


def place(
    structure: type[CovarianceStructure], text: str, values: Mapping[str, Any], context: Mapping[str, Any] | None = None
) -> ResidualTerm:
    """A structure as a residual term, from the text `coordinates | group, keyword=value, ...` and other `values`."""
    if inspect.isabstract(structure):
        raise InputError(f"{structure.__name__} needs a method covariance(self, points).")
    values = dict(values)
    where = []
    borrowed = {}
    for item in _split(text, ","):
        if keyword := _KEYWORD.fullmatch(item):
            if keyword[1] in values:
                raise InputError(f"{keyword[1]} is given twice in {name_of(structure)}({text}). Give it once.")
            name, text_of_value = keyword.groups()
            values[name] = _value(name, text_of_value)
            setting = declared(structure, Setting).get(attribute_of(structure, name))
            takes_object = setting is not None and setting.default is None  # a matrix may be called T or F
            is_bare_word = values[name] == text_of_value or (takes_object and text_of_value in ("T", "F"))
            if is_bare_word and context is not None and text_of_value in context and _may_borrow(structure, name):
                values[name] = context[text_of_value]
                borrowed[attribute_of(structure, name)] = text_of_value
        elif item:
            where.append(item)
    coordinates, *groups = _split(", ".join(where), "|")
    unstated = [one.keyword or name for name, one in declared(structure, Setting).items() if one.default is None]
    if structure.reads == "names" and len(where) > 1 and unstated and values.keys().isdisjoint(unstated):
        name = name_of(structure)
        raise InputError(
            f"{name} takes one column, and then keywords: write {name}({where[0]}, {unstated[0]}={where[1]})."
        )
    if len(groups) > 1 or (groups and (not groups[0] or len(_split(groups[0], ",")) > 1)):
        raise InputError(f"{name_of(structure)}({text}) needs one group after one bar; for pairs of labels write a:b.")
    columns = tuple(column for column in _split(coordinates, ",") if column not in ("", "1"))
    return ResidualTerm(structure(**values), columns, groups[0] if groups else None, borrowed)


def _may_borrow(structure: type[CovarianceStructure], keyword: str) -> bool:
    """Whether a bare word may be one of the caller's names. It is not where it names a column, or is just text."""
    setting = declared(structure, Setting).get(attribute_of(structure, keyword))
    if setting is None:
        return keyword != "by"
    return not (isinstance(setting, Covariate) or isinstance(setting.default, str))


def _value(name: str, text: str) -> Any:
    """A Python literal, R's spelling of a truth value or a vector, or else a column's name."""
    truths = {"TRUE": "True", "FALSE": "False"}
    if name != "by":  # which names a column
        truths |= {"T": "True", "F": "False"}
    literal = re.sub(r"^c\s*\((.*)\)$", r"[\1]", truths.get(text, text), flags=re.DOTALL)
    try:
        return ast.literal_eval(literal)
    except (ValueError, SyntaxError, TypeError):
        return text


def _split(text: str, separator: str) -> list[str]:
    """Split at a character, except inside brackets, quotes or backticks."""
    pieces = [""]
    depth = 0
    for token in re.findall(r"`[^`]*`|'[^']*'|\"[^\"]*\"|.", text, re.DOTALL):
        if token in "([{":
            depth += 1
        elif token in ")]}":
            depth -= 1
        if depth < 0:
            break
        if token == separator and not depth:
            pieces.append("")
        else:
            pieces[-1] += token
    if depth:
        raise InputError(f"The brackets in {text!r} do not match.")
    return [piece.strip() for piece in pieces]


# ---- Faults in what a structure gives --------------------------------------------------------------------------------


def fault(blocks: Floats) -> str | None:
    """Why some of these matrices, (blocks, k, k), are not covariances; None if all are."""
    if not np.isfinite(blocks).all():
        return "NaN or infinite values"
    sizes = np.abs(blocks).max(axis=(1, 2), keepdims=True)
    if np.any(np.abs(blocks - blocks.mT) > _ROUNDING * sizes):
        return "a matrix that is not symmetric"
    try:
        np.linalg.cholesky(blocks + (_ROUNDING * sizes + np.finfo(float).tiny) * np.eye(blocks.shape[1]))
    except np.linalg.LinAlgError:
        return "an indefinite matrix, with a negative eigenvalue"
    return None


def precision_fault(matrix: Any) -> str | None:
    """Why a sparse matrix is no precision, as far as shows without its factor."""
    matrix = sparse.csr_array(matrix)
    if not np.isfinite(matrix.data).all():
        return "a precision with NaN or infinite values"
    is_symmetric = matrix.shape[0] == matrix.shape[1] and abs(matrix - matrix.T).max() <= _ROUNDING * abs(matrix).max()
    return None if is_symmetric else "a precision that is not symmetric"


def band_fault(blocks: Floats, bandwidth: int) -> str | None:
    """The fault, if rows further apart than the bandwidth are dependent given the rows in between."""
    for last in range(bandwidth + 1, min(blocks.shape[1], bandwidth + 1 + _ROWS_PAST_BAND)):
        window, earlier = slice(last - bandwidth, last), slice(last - bandwidth)
        regression = np.linalg.pinv(blocks[:, window, window], hermitian=True) @ blocks[:, window, last, None]
        partial_covariances = blocks[:, earlier, last, None] - blocks[:, earlier, window] @ regression
        if np.abs(partial_covariances).max() > _DEPENDENT * np.abs(blocks).max():
            return f"a matrix whose inverse does not have the declared bandwidth of {bandwidth}"
    return None


def is_built_in(structure: type[CovarianceStructure]) -> bool:
    """Whether it comes with this package. A user's subclass of such a structure does not."""
    return structure.__module__.startswith("sparselmm.")
