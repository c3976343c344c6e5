"""Spells an expression of a version 1 specification so that it has the values that were fitted.

Then the operators had Python's precedence and NumPy's meaning, and the transforms were formulaic's. Where a formula
cannot say what was computed, or the file does not tell whether a value was true or false, it calls one of
`VERSION_1_FUNCTIONS`.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, Literal

import numpy as np
from formulaic.transforms import basis_spline, stateful_transform

from sparselmm.design import transforms
from sparselmm.design.columns import SAS_ZERO
from sparselmm.design.encoding import ModelSpecification
from sparselmm.design.expressions import as_written, decode, is_own_function, parse_expression
from sparselmm.means.margins import Margins
from sparselmm.storage.version_1_tables import known_levels, renamed_levels

# "either" may be truth values or numbers. "binary" is the numbers 0 and 1.
Holds = Literal["truth", "either", "binary", "numbers", "text", "other"]

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.USub: "neg",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.Invert: "invert",
}
# Of truth values, NumPy computes these with three digits.
_HALF_PRECISION = (
    *("exp", "expm1", "exp2", "log1p", "sqrt", "cbrt", "hypot"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh"),
)
_KEEP_TRUTH = ("I", "abs", "absolute", "minimum", "maximum", "clip", "floor", "ceil")
_STEEP_AT_ZERO = ("log", "log2", "log10", "sign", "ceil", "reciprocal")


@stateful_transform
def _bs(*arguments: Any, _state: Any = None, **keywords: Any) -> Any:
    """With the knots as they stand in the state, which is out of order."""
    return basis_spline(*arguments, _state=_state, **keywords)


VERSION_1_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "version_1_bs": _bs,
    **{f"version_1_{name}": getattr(operator, f"__{name}__") for name in _OPERATORS.values()},
    **{f"version_1_{name}": partial(getattr(np, name)) for name in _HALF_PRECISION},
}


def with_functions(context: Mapping[str, Any] | None) -> dict[str, Any]:
    """The caller's context and `VERSION_1_FUNCTIONS`. A fit takes from it only the names that it borrowed.

    So a library's namesake of a transform is meant here, though in the namespace of a new fit it is not.
    """
    given = dict(context or {})
    namesakes = [name for name in given if name in transforms.FUNCTIONS and callable(given[name])]
    return (
        VERSION_1_FUNCTIONS
        | given
        | {name: partial(given[name]) for name in namesakes if not is_own_function(name, given)}
    )


def spelled(tree: ast.expr) -> str:
    """Text that gives this tree under R's precedence too."""
    return ast.unparse(_Brackets().visit(deepcopy(tree)))


class _Brackets(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        node.left, *node.comparators = (
            ast.Name(f"({ast.unparse(side)})") if _is_logic(side) else side for side in (node.left, *node.comparators)
        )
        return node

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        if isinstance(node.value, ast.Name) and node.value.id in ("T", "F"):  # the caller's constants, and not R's
            node.value = _call("Q", ast.Constant(node.value.id))
        return self.generic_visit(node)


class Rewriter:
    """Rewrites one expression. `tree` is the result, and `calls` gives the new key of each transform's state."""

    def __init__(self, tree: ast.expr, specification: ModelSpecification, margins: Margins) -> None:
        self.specification, self.margins = specification, margins
        self.variable = parse_expression(spelled(tree))
        self.calls: dict[str, str] = {}
        self.levels = {
            old: new
            for name in self.variable.names
            for old, new in renamed_levels(name, specification, margins).items()
        }
        self.tells_zero_apart = self._tells_zero_apart(tree)
        # Outside a factor numbers became floats, which could stand only on the right of a logical operator.
        firsts = [vars(node).get("left") or vars(node)["operand"] for node in ast.walk(tree) if _is_logic(node)]
        self.truths = set() if self.variable.makes_labels else set(map(_name, firsts))
        levels = specification.learnt.levels.get(decode(ast.unparse(tree)))
        gave_numbers = self.variable.makes_labels and levels is not None and levels.dtype.kind in "if"
        self.numeric = getattr(tree, "args", [])[:1] if gave_numbers else []

        self.spell_out = False
        self.tree = self._visit(tree)[0]
        if VERSION_1_FUNCTIONS.keys() & set(parse_expression(spelled(self.tree)).functions):
            # Beside such a function constants are not saved, and without logic a boolean column arrives as floats.
            self.spell_out = True
            self.tree = self._visit(tree)[0]

    def _visit(self, node: ast.expr) -> tuple[ast.expr, Holds]:
        """The new node, and what the old one held."""
        if (name := _name(node)) is not None:
            return self._column(node, name) if name in self.specification.column_types else self._constant(node, name)
        match node:
            case ast.Constant(value=value):
                return ast.Constant(self.levels.get(value, value)), _holds(value)
            case ast.BinOp():
                return self._binary(node)
            case ast.UnaryOp():
                return self._unary(node)
            case ast.Compare(left=left, ops=operators, comparators=others):
                sides, held = zip(*map(self._visit, (left, *others)), strict=True)
                is_mixed = "text" in held and not {*held} <= {"text", "other"}
                if is_mixed and type(operators[0]) in _OPERATORS:
                    return _as_then(operators[0], *sides), "truth"
                return ast.Compare(sides[0], operators, list(sides[1:])), "truth"
            case ast.Call():
                new, holds = self._call(node)
                self.calls[state_key(node)] = state_key(new)
                return new, holds
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return type(node)([self._visit(item)[0] for item in items], ast.Load()), "other"
        return node, "other"

    def _column(self, node: ast.expr, name: str) -> tuple[ast.expr, Holds]:
        holds = self._column_holds(name)
        if holds == "truth" and self.spell_out and not self.variable.makes_labels:
            return ast.Compare(node, [ast.Eq()], [ast.Constant(1)]), holds
        if self.tells_zero_apart and SAS_ZERO in renamed_levels(name, self.specification, self.margins):
            is_zero = ast.Compare(node, [ast.Eq()], [ast.Constant(0)])
            return _call("np.where", is_zero, ast.Constant(SAS_ZERO), node), holds
        return node, holds

    def _column_holds(self, name: str) -> Holds:
        kind, levels = (
            self.specification.column_types[name],
            next(known_levels(name, self.specification, self.margins), None),
        )
        if kind.holds != "numbers":
            return (
                "text" if kind.holds == "labels" and (levels is None or levels.inferred_type == "string") else "other"
            )
        if not (self.variable.uses_logic or self.variable.makes_labels):  # boolean columns became floats
            return "numbers"
        if name in self.truths or (levels is not None and levels.inferred_type == "boolean"):
            return "truth"
        if levels is not None:
            return "binary" if levels.isin([0, 1]).all() else "numbers"
        moments = self.margins.covariates.get(name)
        return "either" if not moments or np.isclose(moments.variance, moments.mean * (1 - moments.mean)) else "numbers"

    def _constant(self, node: ast.expr, name: str) -> tuple[ast.expr, Holds]:
        if name not in self.specification.borrowed.values:
            return node, "other"
        value = self.specification.borrowed.values[name]
        plain = value.tolist() if isinstance(value, np.ndarray) else value
        if self.spell_out:
            with suppress(ValueError, SyntaxError):  # a date has no literal
                ast.literal_eval(repr(plain))
                node = ast.parse(repr(plain), mode="eval").body
        return node, _holds(value)

    def _binary(self, node: ast.BinOp) -> tuple[ast.expr, Holds]:
        (left, right), held = zip(*map(self._visit, (node.left, node.right)), strict=True)
        same, holds = ast.BinOp(left, node.op, right), "numbers" if node in self.numeric else _together(held)
        if _is_logic(node):
            is_floats = _name(node.right) in self.specification.column_types and not self.variable.makes_labels
            if is_floats and held[0] == "truth" and held[1] != "truth":  # any number but zero was true
                is_true = right if held[1] == "binary" else ast.Compare(right, [ast.NotEq()], [ast.Constant(0)])
                return ast.BinOp(left, node.op, is_true), "truth"
            # The result of a caller's function is taken to be true or false. If it is not, rows are refused.
            sides = zip((node.left, node.right), held, strict=True)
            if any(own == "numbers" or (own == "either" and _name(side)) for side, own in sides):
                return _as_then(node.op, left, right), "either"
            return same, "either" if "binary" in held else holds
        if isinstance(node.op, ast.Add) and holds in ("truth", "either"):
            return _call("np.logical_or", left, right) if holds == "truth" else _as_then(node.op, left, right), holds
        return same, holds if isinstance(node.op, ast.Mult | ast.Add) else "numbers"

    def _unary(self, node: ast.UnaryOp) -> tuple[ast.expr, Holds]:
        operand, holds = self._visit(node.operand)
        if isinstance(node.op, ast.Invert) and holds != "truth":
            return _as_then(node.op, operand), _together([holds])
        if isinstance(node.op, ast.USub) and holds in ("truth", "either") and node not in self.numeric:
            return _call("np.logical_not", operand) if holds == "truth" else _as_then(node.op, operand), holds
        return ast.UnaryOp(node.op, operand), _together([holds])

    def _call(self, node: ast.Call) -> tuple[ast.expr, Holds]:
        visited = list(map(self._visit, node.args))
        arguments, held = [new for new, _ in visited], [holds for _, holds in visited]
        keywords = [ast.keyword(one.arg, self._visit(one.value)[0]) for one in node.keywords]
        function, holds = ast.unparse(node.func), _together(held)
        name = function.rpartition(".")[2]
        if function in self.specification.borrowed.names:
            return ast.Call(node.func, arguments, keywords), "either"
        if function == "exp10":
            return _call("np.power", *arguments, ast.Constant(10)), "numbers"
        knots = self.specification.learnt.transform_states.get(state_key(node), {}).get("knots", [])
        if (function == "bs" and knots != sorted(knots)) or (name in _HALF_PRECISION and holds == "truth"):
            function = f"version_1_{name}"
        elif function == "factor" and len(node.args) == 2 and self._is_vector(node.args[1]):
            function = "C"  # the list was one contrast, and not the levels
        if name == "where":
            holds = _together(held[1:])
        elif name.startswith("logical_"):
            holds = "truth"
        elif name not in _KEEP_TRUTH:
            holds = "numbers"
        return ast.Call(ast.Name(function), arguments, keywords), holds

    def _is_vector(self, node: ast.expr) -> bool:
        if isinstance(node, ast.List | ast.Tuple):
            return not any(isinstance(item, ast.List | ast.Tuple) for item in node.elts)
        return np.ndim(self.specification.borrowed.values.get(str(_name(node)), 0)) == 1

    def _tells_zero_apart(self, tree: ast.expr) -> bool:
        """Whether it matters that a zero of a SAS transport file was a tiny positive number."""
        for node in ast.walk(tree):
            match node:
                case ast.Compare(left=ast.Constant(value=0)) | ast.Compare(comparators=[ast.Constant(value=0)]):
                    return True
                case ast.BinOp(op=ast.Div(), right=operand) if _name(operand) in self.specification.column_types:
                    return True
                case ast.Call(func=function, args=[operand, *_]):
                    name = ast.unparse(function).rpartition(".")[2]
                    if name in _STEEP_AT_ZERO and _name(operand):
                        return True
                    if name in ("factor", "C") and isinstance(operand, ast.BinOp):
                        return True
        return False


def _name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=spelling):
            return decode(spelling, quote="")
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
            return name
    return None


def _is_logic(node: ast.AST) -> bool:
    return isinstance(getattr(node, "op", None), ast.BitAnd | ast.BitOr | ast.Invert)


def _holds(value: Any) -> Holds:
    if isinstance(value, bool | str):
        return "truth" if isinstance(value, bool) else "text"
    if isinstance(value, int | float):
        return "binary" if value in (0, 1) else "numbers"
    return "other"


def _together(held: Any) -> Holds:
    """What comes of an operation that keeps its operands' type."""
    kinds = set(held)
    if kinds and kinds <= {"truth", "either"}:
        return "either" if "either" in kinds else "truth"
    if kinds == {"text"}:
        return "text"
    return "other" if kinds & {"text", "other"} else "numbers"


def _call(function: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(function), list(arguments), [])


def _as_then(sign: ast.AST, *operands: ast.expr) -> ast.expr:
    """A call that applies the operator with the meaning that it had in version 1."""
    return _call(f"version_1_{_OPERATORS[type(sign)]}", *operands)


def state_key(call: ast.expr) -> str:
    """The text under which a transform's state is kept."""
    return as_written(parse_expression(spelled(call)).code or "")
