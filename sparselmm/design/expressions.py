"""One variable of a model as the user wrote it: a column's name, or Python code over columns.

Formulaic cannot take every backticked name inside Python code, so such a name travels as an identifier that spells
it in hexadecimal, and is spelled out again in labels and messages.

Formulaic's own evaluator pastes a call's text into new source code, where a quote in a literal can break out.
"""

import ast
import builtins
import keyword
import pickle
import re
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np

from sparselmm.covariance.structure import registered_names
from sparselmm.design.operators import HELPERS, STRING, Coercer, as_number, parse_operators
from sparselmm.design.transforms import FUNCTIONS, TRANSFORMS, require_modest_basis
from sparselmm.errors import InputError, did_you_mean
from sparselmm.messages import advice_on_structure

_ENCODED = re.compile(r"_quoted_([0-9a-f]+)_")
_SWITCHES = ("raw", "center", "scale", "include_intercept")  # the options for which R's users write T and F

_CALL = "__call_with_state__"  # the name under which compiled code finds the function that makes each call
_FOR_R_USERS = {
    "cbind": "Give the successes as the response, and name the column of their totals with trials=.",
    "ifelse": "Write np.where(condition, yes, no).",
    "pmin": "Write np.minimum(a, b).",
    "pmax": "Write np.maximum(a, b).",
    "ceiling": "Write np.ceil(x).",
    "sd": "Write scale(x) for x less its mean and divided by its standard deviation.",
    "cut": "Make the classes a column, with pandas.cut.",
    "interaction": "Write a:b for the combinations of a and b.",
    "ordered": "Write factor(x), or C(x, contr.poly) for polynomial contrasts.",
    "trials": "Give the successes as the response, and name the column of their totals with trials=.",
    "Error": "Write random terms: aov's Error(block/plot) is (1 | block/plot).",
    **dict.fromkeys(("te", "ti", "t2"), "A smooth takes one variable. Write s(x) + s(z), or s(x, by=arm)."),
    "relevel": "Write factor(arm, Treatment('B')) to make 'B' the reference.",
}


@dataclass(frozen=True)
class Expression:
    """A column, or a calculation from columns."""

    label: str
    names: tuple[str, ...]  # read as values: columns, or the caller's constants and modules
    code: str | None = None  # None for a plain column; otherwise each of `names` appears in it as `encode(name)`
    functions: tuple[str, ...] = ()  # called by name, so never columns: `center(age)` may sit beside a column `center`
    makes_labels: bool = False  # `factor(...)` or `C(...)`
    uses_logic: bool = False  # `&`, `|` or `~`
    uses_calendar: bool = False  # `.dt`
    is_sum: bool = False  # `a + b`, outside any function


def column(name: str) -> Expression:
    return Expression(name, (name,))


def encode(name: str) -> str:
    """An identifier that stands for this name in Python code."""
    return f"_quoted_{name.encode().hex()}_"


def decode(text: str, quote: str = "`") -> str:
    """The text with each encoded name spelled out between quotes."""
    return _ENCODED.sub(lambda match: quote + bytes.fromhex(match[1]).decode() + quote, text)


def as_written(code: str) -> str:
    """Code spelled as in a label: with backticks only where a name needs them."""

    def spell(match: re.Match[str]) -> str:
        name = decode(match[0], quote="")
        return name if _is_plain(name) else f"`{name}`"

    return _ENCODED.sub(spell, code)


def _is_plain(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def to_python(text: str) -> str:
    """Replace backticked names by identifiers, and R's `^` by `**`. Strings stay as they are."""

    def translate(match: re.Match[str]) -> str:
        name = match[1]
        if name is None:
            return {"^": "**", "\n": " "}.get(match[0], match[0])
        return name if _is_plain(name) else encode(name)

    translated = re.sub(rf"`([^`]+)`|{STRING}|\^|\n", translate, text)
    if "`" in re.sub(STRING, "", translated):
        raise InputError(f"A backtick in {text!r} is not closed, or encloses no name.")
    return translated.strip()


@lru_cache(maxsize=1024)
def parse_expression(text: str) -> Expression:
    text = to_python(text)
    if re.fullmatch(r"[\w.]+", text):
        return column(decode(text, quote=""))
    try:
        tree = parse_operators(text)
    except SyntaxError as error:
        raise InputError(f"Cannot read {decode(text)!r}: {error.msg}. {_cure_for_syntax(text)}") from error
    if isinstance(tree, ast.Name):
        return parse_expression(tree.id)
    label = decode(ast.unparse(tree))
    nodes = list(ast.walk(tree))
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    encoder = _NameEncoder(bound)
    code = ast.unparse(encoder.visit(tree))
    return Expression(
        label,
        tuple(dict.fromkeys(encoder.names)),
        code,
        tuple(dict.fromkeys(encoder.functions)),
        makes_labels=isinstance(tree, ast.Call) and ast.unparse(tree.func) in ("factor", "C"),
        uses_logic=any(isinstance(node, ast.BitAnd | ast.BitOr | ast.Invert) for node in nodes),
        uses_calendar=any(isinstance(node, ast.Attribute) and node.attr == "dt" for node in nodes),
        is_sum=isinstance(tree, ast.BinOp) and isinstance(tree.op, ast.Add),
    )


def _cure_for_syntax(text: str) -> str:
    if "as.factor(" in text:
        return "For R's as.factor() write factor()."
    if "as.numeric(" in text or "as.integer(" in text:
        return "Leave out R's as.numeric(): comparisons count as 0 and 1 already, and text needs pandas.to_numeric."
    if "is.na(" in text:
        return "Rows with a missing value are left out before any term is computed, so make is.na() a column."
    if "Boundary.knots" in text:
        return "For R's Boundary.knots, bs() takes lower_bound= and upper_bound=. Those of ns() are the data's range."
    if re.search(r"[0-9]\s*:\s*[0-9]", text):
        return "Write out R's 1:3 as c(1, 2, 3)."
    return "Put a column's name in backticks if it holds spaces or signs."


class _NameEncoder(ast.NodeTransformer):
    """Collects the names that some code reads and calls, and encodes those that it reads."""

    def __init__(self, bound: set[str]) -> None:
        self.bound = bound  # by a lambda or a comprehension
        self.names: list[str] = []
        self.functions: list[str] = []

    def visit_Name(self, node: ast.Name) -> ast.Name:
        if node.id in self.bound:
            return node
        self.names.append(decode(node.id, quote=""))
        return ast.Name(encode(self.names[-1]))

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        # Elsewhere T is likelier a misspelt column than a truth value.
        if node.arg in _SWITCHES and isinstance(node.value, ast.Name) and node.value.id in ("T", "F"):
            return ast.keyword(node.arg, ast.Constant(node.value.id == "T"))
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):  # patsy's way to quote
                return self.visit_Name(ast.Name(encode(name)))
            case ast.Call(func=ast.Name(id=name)):
                self.functions.append(name)
                return ast.Call(node.func, list(map(self.visit, node.args)), list(map(self.visit, node.keywords)))
        return self.generic_visit(node)


def masked(text: str) -> str:
    """The text with `_` in place of whatever stands inside strings or brackets. Every character keeps its place."""
    characters = []
    depth = 0
    for character in re.sub(STRING, lambda string: "_" * len(string[0]), text):
        if character in ")]}":
            depth -= 1
        if depth < 0:
            break
        characters.append("_" if depth else character)
        if character in "([{":
            depth += 1
    if depth:
        raise InputError(f"The brackets in {decode(text)!r} do not match.")
    return "".join(characters)


def split(text: str, separator: str) -> list[str]:
    """Split where the pattern matches outside strings and brackets."""
    pieces = []
    start = 0
    for match in re.finditer(separator, masked(text)):
        pieces.append(text[start : match.start()])
        start = match.end()
    return [*pieces, text[start:]]


def summands(text: str) -> list[tuple[str, str]]:
    """The sign and the text of each summand. A run of signs counts as one, as in `x + -1`."""
    found = []
    for match in re.finditer(r"(?=.)([\s+-]*)([^+-]*)", masked(text), re.DOTALL):
        sign = "-" if match[1].count("-") % 2 else "+"
        found.append((sign, text[slice(*match.span(2))].strip()))
    return found


def as_call(text: str) -> tuple[str, str] | None:
    """The name and the inside of `name(inside)`. Plain brackets have an empty name."""
    call = re.fullmatch(r"\s*([\w.]*)\s*\((_*)\)\s*", masked(text))
    return (call[1], text[slice(*call.span(2))]) if call else None


def run(code: str, namespace: dict[str, Any], states: dict[str, Any]) -> Any:
    """The code's value. Each stateful transform reads and writes the entry of `states` that bears its call's text."""

    def call(text: str, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if is_stateful(function):
            keywords |= {"_state": states.setdefault(text, {}), "_context": namespace}
            require_modest_basis(text, function, arguments, keywords)
        elif isinstance(function, np.ufunc) and len(arguments) > function.nin:  # NumPy would write its result there
            raise InputError(f"{text} has too many arguments.{advice_on_structure(function.__name__)}")
        elif isinstance(function, np.ufunc) and function is not np.invert:
            arguments = tuple(map(as_number, arguments))  # of truth values NumPy's exp has only three digits
        return function(*arguments, **keywords)

    return eval(_compile(code), namespace | HELPERS | {_CALL: call})


def is_stateful(function: Any) -> bool:
    return getattr(function, "__is_stateful_transform__", False) is True


def calls_in(tree: ast.AST) -> list[tuple[str, ast.Call]]:
    """Each call, with the text under which its state is kept."""
    return [(as_written(ast.unparse(node)), node) for node in ast.walk(tree) if isinstance(node, ast.Call)]


def find_constant(name: str, context: Mapping[str, Any]) -> Any:
    """The value of a name that is no column: the caller's, a transform or a built-in. None if it is unknown."""
    return context[name] if name in context else TRANSFORMS.get(name, getattr(builtins, name, None))


def is_own_function(name: str, context: Mapping[str, Any]) -> bool:
    """Whether a call of this name goes to the caller's function.

    A caller's `scale = 2` or `from math import log` was not meant for the formula, nor was a library's namesake of a
    transform, such as NumPy's `poly`.
    """
    value = context.get(name)
    library = "numpy" if isinstance(value, np.ufunc) else str(getattr(value, "__module__", "")).partition(".")[0]
    is_namesake = name in FUNCTIONS and library in ("numpy", "patsy", "formulaic")
    return callable(value) and library != "math" and not is_namesake


def find_function(name: str, variable: Expression, context: Mapping[str, Any]) -> Any:
    if is_own_function(name, context):
        return context[name]
    if callable(function := FUNCTIONS.get(name, getattr(builtins, name, None))):
        return function
    if name == "s":
        raise InputError(
            f"{variable.label}: a smooth must be a term of its own among the fixed terms of the mean. Inside a random "
            "term, another function, a dispersion or a zero part, write ns(x, 4) for a spline with no penalty."
        )
    if name in registered_names():
        raise InputError(f"{name} is a covariance, which stands after a bar. Write (1 | {variable.label}).")
    if name not in _FOR_R_USERS and not hasattr(np, name) and (guess := did_you_mean(name, registered_names())):
        raise InputError(f"{variable.label} calls {name!r}, which is not a known function or covariance.{guess}")
    example = name if hasattr(np, name) else "tanh"
    cure = _FOR_R_USERS.get(name, f"Define it before the fit, or use NumPy's functions, as in np.{example}(x).")
    raise InputError(f"{variable.label} calls {name!r}, which is not a known function. {cure}")


@lru_cache(maxsize=1024)
def _compile(code: str) -> CodeType:
    """The code with each call `f(x)` turned into `_CALL("f(x)", f, x)`, and its operands converted as in R."""
    tree = ast.parse(code, mode="eval")
    for text, node in calls_in(tree):
        node.args[:0] = [ast.Constant(text), node.func]
        node.func = ast.Name(_CALL, ast.Load())
    return compile(ast.fix_missing_locations(Coercer().visit(tree)), "<formula>", "eval")


@dataclass(frozen=True)
class Borrowed:
    """The caller's names that a model uses. A pickle or a saved fit may have had to leave some values behind."""

    names: tuple[str, ...]
    values: Mapping[str, Any]

    def completed(self, context: Mapping[str, Any] | None) -> "Borrowed":
        """With what was left behind taken from `context`. What the fit itself saw comes first."""
        given = {name: context[name] for name in self.names if context is not None and name in context}
        return Borrowed(self.names, given | dict(self.values))

    def require(self, variable: Expression, columns: Collection[str]) -> None:
        """Refuse a name that is gone, lest a transform of the same name be taken for it."""
        constants = [name for name in variable.names if name not in columns]
        for name in (*constants, *variable.functions):
            if name in self.names and name not in self.values:
                raise InputError(
                    f"{variable.label} uses {name!r}, which could not be stored with the fit. "
                    f"Pass it to load() as context={{{name!r}: {name}}}, or precompute the column and refit."
                )

    def refuse_columns(self, n_rows: int) -> None:
        for name, value in self.values.items():
            if getattr(value, "shape", None) == (n_rows,):
                raise InputError(f"{name!r} has a value for each row but is not in the data. Make it a column.")

    def __reduce__(self) -> tuple[Any, ...]:
        pickles = {}
        for name, value in self.values.items():
            with suppress(Exception):  # lambdas and modules, and whatever a user's own class raises
                pickles[name] = pickle.dumps(value)
        return _unpickle, (self.names, pickles)


def with_callers(context: Any, callers: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """The names that a model may use: those in `context=`, and then the caller's own."""
    if not isinstance(context, Mapping | None):
        raise InputError('context= maps the names in the model to their values, as in context={"K": K}.')
    return ChainMap(dict(context or {}), callers or {})  # type: ignore[arg-type]


def borrow(variables: Iterable[Expression], columns: Collection[str], context: Mapping[str, Any]) -> Borrowed:
    """Those names in the caller's `context` that the variables use."""
    values: dict[str, Any] = {}
    for variable in variables:
        values |= {name: context[name] for name in variable.functions if is_own_function(name, context)}
        values |= {name: context[name] for name in variable.names if name not in columns and name in context}
    own = {
        name: _snapshot(value)
        for name, value in values.items()
        if name not in TRANSFORMS or value is not TRANSFORMS[name]
    }
    return Borrowed(tuple(own), own)


def _snapshot(value: Any) -> Any:
    """A copy of a container, such as a list of knots, that the caller may go on to change."""
    with suppress(Exception):  # it may hold anything
        return deepcopy(value) if isinstance(value, list | dict | set | np.ndarray) else value
    return value


def _unpickle(names: tuple[str, ...], pickles: Mapping[str, bytes]) -> Borrowed:
    values = {}
    for name, pickled in pickles.items():
        with suppress(Exception):  # a function of a script or a notebook is unknown in another process
            values[name] = pickle.loads(pickled)
    return Borrowed(names, values)
