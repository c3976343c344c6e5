"""Tells expressions that are plain arithmetic and known transforms from those that could do anything."""

import ast
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from sparselmm.design.expressions import Expression, as_written, decode, find_constant, is_own_function, is_stateful
from sparselmm.design.transforms import FUNCTIONS, TRANSFORMS
from sparselmm.errors import InputError

# Listed by name, so that whatever formulaic adds stays out. `Q` looks up text, and `lag` reads other rows.
_TRANSFORMS = {
    *("I", "C", "factor", "hashed", "center", "scale", "standardize", "poly", "bs", "ns", "cc", "cr", "cs"),
    *("log", "log2", "log10", "exp", "exp2", "exp10", "sqrt", "Treatment", "Sum", "Helmert", "Diff", "Poly"),
    *("linear_part", "c", "TRUE", "FALSE", "pi"),
}
_CONTRASTS = {"treatment", "SAS", "sum", "helmert", "diff", "poly", "custom"}
_NUMPY = {
    *("log", "log2", "log10", "log1p", "exp", "exp2", "expm1", "sqrt", "cbrt", "square", "power", "reciprocal"),
    *("abs", "absolute", "sign", "floor", "ceil", "round", "minimum", "maximum", "clip", "where", "mod", "hypot"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh", "arctanh"),
    *("logical_and", "logical_or", "logical_not", "pi", "e", "inf"),
}
_SYNTAX = (ast.Constant, ast.List, ast.Tuple, ast.Dict, ast.BinOp, ast.UnaryOp, ast.Compare, ast.keyword)
_MARKS = (ast.operator, ast.unaryop, ast.cmpop, ast.expr_context)


def unknown_part(variable: Expression, columns: Collection[str], context: Mapping[str, Any]) -> str | None:
    """The first piece of code that is no column, literal, operator, known transform or name in `context`."""

    def names_column(node: ast.AST) -> bool:
        return any(isinstance(part, ast.Name) and decode(part.id, quote="") in columns for part in ast.walk(node))

    def is_known(node: ast.AST) -> bool:
        match node:
            case ast.Name(id=spelling):
                name = decode(spelling, quote="")
                return name in columns or name in context or name in _TRANSFORMS
            case ast.Attribute(value=ast.Name(id=spelling), attr=attribute) if not names_column(node):
                owner = find_constant(decode(spelling, quote=""), context)
                if owner is np:
                    return attribute in _NUMPY
                return owner is TRANSFORMS["contr"] and attribute in _CONTRASTS
            case ast.Call(func=ast.Name(id=name)) if is_own_function(name, context):
                return True
            case ast.Call(func=ast.Name(id=name)) if name in _TRANSFORMS:
                # A column given as a centre or as knots would become part of the state.
                settings = [*node.args[1:], *node.keywords] if is_stateful(FUNCTIONS[name]) else []
                return not any(map(names_column, settings))
            case ast.Call(func=ast.Attribute() as function):
                return is_known(function)
            case ast.keyword(arg=name):
                return name is not None and not name.startswith("_") and name != "out"
            case ast.BinOp(op=ast.MatMult()):
                return False
            case ast.Compare(ops=[ast.In()], comparators=[choices]):
                return not names_column(choices)
            case ast.Compare(ops=operators):
                return not any(isinstance(operator, ast.In | ast.NotIn) for operator in operators)
        return isinstance(node, _SYNTAX + _MARKS)

    if variable.code is None:
        return None
    pending: list[ast.AST] = [ast.parse(variable.code, mode="eval").body]
    for node in pending:  # which grows as it is walked
        if not is_known(node):
            return as_written(ast.unparse(node))
        if isinstance(node, ast.Call):
            pending += [*node.args, *node.keywords]
        elif not isinstance(node, ast.Attribute):
            pending += ast.iter_child_nodes(node)
    return None


def require_known(variable: Expression, columns: Collection[str], context: Mapping[str, Any]) -> None:
    if part := unknown_part(variable, columns, context):
        raise InputError(
            f"A saved fit runs no code of its own, so it cannot evaluate {part} in {variable.label}. Write that as a "
            "function and pass it in context=, or precompute the column; a changed formula needs a refit."
        )
