"""Gives the operators inside an expression the precedence and the meaning that they have in R.

In Python `a > 1 & b` is `a > (1 & b)`, and in NumPy the sum of two comparisons is their logical or.
"""

import ast
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from sparselmm.messages import few

STRING = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""

# Python's words for logic bind as R's signs do. The other three travel as a name between two `@`.
_STAND_INS = {
    "&": " and ",
    "&&": " and ",
    "|": " or ",
    "||": " or ",
    "!": " not ",
    "%%": " @ __modulo__ @ ",
    "%/%": " @ __quotient__ @ ",
    "%in%": " @ __among__ @ ",
}
_SPECIAL: dict[str, Callable[[ast.expr, ast.expr], ast.expr]] = {
    "__modulo__": lambda left, right: ast.BinOp(left, ast.Mod(), right),
    "__quotient__": lambda left, right: ast.BinOp(left, ast.FloorDiv(), right),
    "__among__": lambda left, right: ast.Compare(left, [ast.In()], [right]),
}


def parse_operators(text: str) -> ast.expr:
    """The tree that R would make of the text, with Python's `&`, `|`, `~`, `%`, `//` and `in` as its operators."""
    signs = rf"{STRING}|&&?|\|\|?|!(?!=)|%%|%/%|%in%"
    translated = re.sub(signs, lambda match: _STAND_INS.get(match[0], match[0]), text)
    tree = ast.parse(translated.strip(), mode="eval").body
    return tree if translated == text else _Restorer().visit(tree)


class _Restorer(ast.NodeTransformer):
    """Puts operators in place of their stand-ins."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        operator = ast.BitAnd if isinstance(node.op, ast.And) else ast.BitOr
        result, *others = map(self.visit, node.values)
        for operand in others:
            result = ast.BinOp(result, operator(), operand)
        return ast.copy_location(result, node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            node.op = ast.Invert()
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        match node.left:
            case ast.BinOp(left=left, op=ast.MatMult(), right=ast.Name(id=name)) if name in _SPECIAL:
                bracketed = left.col_offset > node.col_offset
                if isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mult | ast.Div) and not bracketed:
                    left.right = _SPECIAL[name](left.right, node.right)  # `2 * x %% 3` is `2 * (x %% 3)`
                    return left
                return ast.copy_location(_SPECIAL[name](left, node.right), node)
        return node


def as_number(value: Any) -> Any:
    """Truth values as 0 and 1, and anything else as it is."""
    return value * 1 if getattr(getattr(value, "dtype", None), "kind", None) == "b" else value


def _as_truth(value: Any) -> Any:
    """As in R, all but zero is true, and so is the share at which marginal means hold a boolean column.

    Numbers beyond 0 and 1 are refused: there a bar is likelier a misplaced group than a logical or.
    """
    values = np.asarray(value)
    is_share = values.dtype.kind == "f" and ((values >= 0) & (values <= 1)).all()
    if values.dtype.kind != "b" and not (is_share or np.isin(values, (0, 1)).all()):
        raise ValueError("&, | and ! take comparisons, or values that are true or false")
    return value.astype(bool) if isinstance(value, pd.Series) else values.astype(bool)


def _require_comparable(left: Any, right: Any) -> None:
    """R turns a number into text to compare it with text. Python would find the two unequal in every row."""
    if {_holds(left), _holds(right)} == {"text", "numbers"}:
        text = left if _holds(left) == "text" else right
        raise ValueError(f"it compares numbers with the text {few(pd.unique(np.ravel(text)))}; give both one type")


def _holds(value: Any) -> str:
    is_category = isinstance(getattr(value, "dtype", None), pd.CategoricalDtype)
    values = value.dtype.categories if is_category else value
    kind = pd.api.types.infer_dtype(values if isinstance(values, pd.Series | pd.Index) else np.ravel(values))
    return {"string": "text", "integer": "numbers", "floating": "numbers", "boolean": "numbers"}.get(kind, kind)


def _equal(left: Any, right: Any) -> Any:
    _require_comparable(left, right)
    return left == right


def _unequal(left: Any, right: Any) -> Any:
    _require_comparable(left, right)
    return left != right


def _among(values: Any, choices: Any) -> Any:
    if not np.ndim(values):  # one value, as in a lambda
        return values in choices
    choices = list(choices) if pd.api.types.is_list_like(choices) else [choices]
    _require_comparable(values, choices)
    return pd.Series(values).isin(choices)


_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {ast.Eq: _equal, ast.NotEq: _unequal, ast.In: _among}
HELPERS = {f"__{function.__name__}__": function for function in (as_number, _as_truth, *_COMPARISONS.values())}


class Coercer(ast.NodeTransformer):
    """Makes code convert its operands as R does. That code needs `HELPERS` in its namespace."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        convert = _as_truth if isinstance(node.op, ast.BitAnd | ast.BitOr) else as_number
        return ast.BinOp(self._call(convert, node.left), node.op, self._call(convert, node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        convert = _as_truth if isinstance(node.op, ast.Invert) else as_number
        return ast.UnaryOp(node.op, self._call(convert, node.operand))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        compare = _COMPARISONS.get(type(node.ops[0]))
        if compare and len(node.ops) == 1:
            return self._call(compare, node.left, *node.comparators)
        return self.generic_visit(node)

    def _call(self, function: Callable[..., Any], *operands: ast.expr) -> ast.expr:
        return ast.Call(ast.Name(f"__{function.__name__}__", ast.Load()), list(map(self.visit, operands)), [])
