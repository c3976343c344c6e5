"""Splits a formula's text into response, fixed terms, offsets and random terms. Nothing here sees the data."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from formulaic import Formula, SimpleFormula
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Factor, Term, Token

from sparselmm.design.formulas.expressions import STRING, Expression, decode, parse_expression, to_python
from sparselmm.errors import InputError

Grouping = tuple[Expression, ...]  # the variables of `a:b`

_EXAMPLE = '"y ~ time + (1 | id)"'


@dataclass(frozen=True, eq=False)
class Terms:
    """A sum of products of variables. Formulaic knows each variable only by its label; `Table` evaluates it."""

    formula: SimpleFormula
    variables: tuple[Expression, ...]


@dataclass(frozen=True)
class RandomSpec:
    terms: Terms
    group: Grouping
    structure: str
    options: str


@dataclass(frozen=True)
class ModelFormula:
    response: Expression
    fixed: Terms
    offsets: tuple[Expression, ...]
    random: tuple[RandomSpec, ...]

    @property
    def variables(self) -> tuple[Expression, ...]:
        random = (variable for spec in self.random for variable in (*spec.terms.variables, *spec.group))
        return (self.response, *self.fixed.variables, *self.offsets, *random)


@lru_cache(maxsize=256)
def parse_formula(formula: str) -> ModelFormula:
    sides = _split(to_python(formula), "~")
    if len(sides) != 2 or not all(side.strip() for side in sides):
        raise InputError(f"The formula {formula!r} needs a response, one ~, and then its terms, as in {_EXAMPLE}.")
    fixed, offsets = "", []
    random: list[RandomSpec] = []
    for summand in _split(sides[1], "(?=[+-])"):
        call = re.fullmatch(r"\s*([+-]?)\s*(\w*)\s*\((_*)\)\s*", _outline(summand))
        sign, name, inside = (call[1], call[2], summand[slice(*call.span(3))]) if call else ("", "", "")
        if name == "offset":
            offsets.append(parse_expression(f"-({inside})" if sign == "-" else inside))
        elif "|" in _outline(inside) and name not in ("I", "C", "factor"):
            if sign == "-":
                raise InputError(f"A random term cannot be subtracted, as it is in {formula!r}. Leave it out.")
            random += _parse_random(name, inside)
        else:
            fixed += summand
    return ModelFormula(parse_expression(sides[0]), _parse_terms(fixed), tuple(offsets), tuple(random))


def with_response(formula: str, name: str) -> str:
    """The same terms, for the response in another column."""
    return f"`{name}` ~{decode(_split(to_python(formula), '~')[1])}"


@lru_cache(maxsize=256)
def parse_dispersion(formula: str) -> Terms:
    *response, terms = _split(to_python(formula), "~")
    if "".join(response).strip() or not terms.strip():
        raise InputError(f'dispersion={formula!r} must be terms without a response, as in "~ arm + log(time)".')
    return _parse_terms(terms)


@lru_cache(maxsize=256)
def parse_grouping(text: str) -> Grouping:
    """One partition of the rows. Of nested groups `a/b` that is the innermost."""
    groups = _parse_groups(to_python(text))
    if not all(set(group) <= set(groups[-1]) for group in groups):
        raise InputError(f"{text!r} names several groups where one is needed. Write a:b for their combinations.")
    return groups[-1]


def _parse_random(name: str, inside: str) -> list[RandomSpec]:
    written = decode(f"{name}({inside})")
    sides = _split(inside, r"\|\|?")
    if len(sides) != 2 or not sides[0].strip():
        raise InputError(f"The random term {written} needs its terms, one bar, and a group, as in (1 + time | id).")
    diagonal = "||" in _outline(inside)
    if name and diagonal:
        raise InputError(f"{written} gives G two structures, since || means diagonal. Use a single bar.")
    terms = _parse_terms(sides[0])
    if not len(terms.formula):
        raise InputError(f"The random term {written} has no columns. Write 1 for a random intercept.")
    groups, *options = _split(sides[1], ",")
    structure = name or ("diagonal" if diagonal else "unstructured")
    return [RandomSpec(terms, group, structure, decode(",".join(options)).strip()) for group in _parse_groups(groups)]


def _parse_groups(text: str) -> list[Grouping]:
    terms = _parse_terms(text)
    variables = {variable.label: variable for variable in terms.variables}
    groups = [[factor.expr for factor in term.factors] for term in terms.formula if term.degree]
    if not groups or not all(label in variables for group in groups for label in group):
        raise InputError(f"{decode(text).strip()!r} is not a group. Name a column, or write a:b or a/b.")
    return [tuple(variables[label] for label in group) for group in groups]


def _parse_terms(text: str) -> Terms:
    written = decode(text).strip()
    try:
        formula, tree = Formula(text), DefaultFormulaParser().get_ast(text)
    except Exception as error:  # formulaic lets Python's own errors through for some malformed text
        reason = decode(str(error)).partition("\n")[0]
        if "as.factor(" in text:
            reason = "write factor() for R's as.factor()."
        elif "The `.` operator" in reason:
            reason = "a dot does not stand for the other columns, so name them."
        raise InputError(f"Cannot read the terms {written!r}: {reason} A formula looks like {_EXAMPLE}.") from error
    if not isinstance(formula, SimpleFormula):
        raise InputError(f"Cannot read the terms {written!r}. A random term stands in brackets, as in {_EXAMPLE}.")
    _refuse_bare_powers(tree)
    variables: dict[str, Expression] = {}

    def by_label(factor: Factor) -> Factor:
        if factor.eval_method is Factor.EvalMethod.LITERAL:
            return factor
        variable = parse_expression(factor.expr)
        variables[variable.label] = variable
        return Factor(variable.label, eval_method="lookup")

    terms = dict.fromkeys(Term(map(by_label, term.factors)) for term in formula)
    return Terms(SimpleFormula(list(terms)), tuple(variables.values()))


def _refuse_bare_powers(node: Any) -> None:
    if not isinstance(node, ASTNode):
        return
    if node.operator.symbol == "**":
        base, power = node.args
        if isinstance(base, Token):
            raise InputError(
                decode(f"In a formula {base}^{power} means just {base}. For the power write I({base}**{power}).")
            )
    for argument in node.args:
        _refuse_bare_powers(argument)


def _outline(text: str) -> str:
    """The text with `_` in place of whatever stands inside strings or brackets."""
    outline, depth = [], 0
    for character in re.sub(STRING, lambda string: "_" * len(string[0]), text):
        depth -= character in ")]}"
        if depth < 0:
            break
        outline.append("_" if depth else character)
        depth += character in "([{"
    if depth:
        raise InputError(f"The brackets in {decode(text)!r} do not match.")
    return "".join(outline)


def _split(text: str, separator: str) -> list[str]:
    """Split where the pattern matches outside strings and brackets."""
    edges = [0, *(edge for match in re.finditer(separator, _outline(text)) for edge in match.span()), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
