"""Splits a formula's text into response, fixed terms, offsets and random terms. Nothing here sees the data.

Formulaic's parser has rules of its own: `a %in% b` adds `b`, and `(x - 1)` keeps the intercept.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import mul

from formulaic import SimpleFormula
from formulaic.parser.types import Factor, Term

from sparselmm.covariance.structure import registered_names
from sparselmm.design.expressions import (
    Expression,
    as_call,
    decode,
    masked,
    parse_expression,
    split,
    summands,
    to_python,
)
from sparselmm.errors import InputError

Grouping = tuple[Expression, ...]  # the variables of `a:b`
# In these a bar is a logical or. Any other name before a bar is a covariance structure's.
_TAKE_CONDITIONS = ("I", "C", "factor", "center", "scale", "standardize", "ifelse")

EXAMPLE = '"y ~ time + (1 | id)"'
_INTERCEPT = Term([Factor("1", eval_method="literal")])
_NUMBER = re.compile(r"[0-9]+\.?[0-9]*|\.[0-9]+")
# In masked text: a name with any calls and subscripts, or code in braces.
_VARIABLE = re.compile(r"[\w.]+(\s*[(\[]_*[)\]](\.[\w.]+)?)*|\{_*\}")
_BRACKETS = re.compile(r"\(_*\)|\[_*\]")
# The operators that multiply terms, with the loosest binding first. Those of one pattern apply from the left.
_PRODUCTS = (r"(?<![*%])[*/](?![*%])", "%in%", ":")


@dataclass(frozen=True, eq=False)
class Terms:
    """A sum of products of variables. Formulaic knows each variable only by its label; `Table` evaluates it."""

    formula: SimpleFormula
    variables: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class TermsByStratum(Terms):
    """A random term's, with a copy of their columns for each stratum. The variables include the strata's."""

    within: Terms
    by: Grouping


@dataclass(frozen=True)
class RandomSpec:
    """A random term as it is written: `structure(terms | group, options)`."""

    terms: Terms
    group: Grouping  # empty where the levels are correlated
    structure: str
    options: str  # less any `by`
    k_text: str = ""  # their covariance, as in `ar1(day | id)`

    @property
    def by(self) -> Grouping:
        return self.terms.by if isinstance(self.terms, TermsByStratum) else ()


@dataclass(frozen=True)
class ModelFormula:
    """A parsed formula. Nested groups, as in `(1 | a/b)`, have become a random term each."""

    response: Expression
    fixed: Terms
    offsets: tuple[Expression, ...]
    random: tuple[RandomSpec, ...]

    @property
    def variables(self) -> tuple[Expression, ...]:
        random = (variable for spec in self.random for variable in (*spec.terms.variables, *spec.group))
        return (self.response, *self.fixed.variables, *self.offsets, *random)


def parse_formula(formula: str) -> ModelFormula:
    return _parse_formula(formula, registered_names())


@lru_cache(maxsize=256)
def _parse_formula(formula: str, structures: frozenset[str]) -> ModelFormula:
    """What stands after a bar is read by the names of the `structures`, so the cache must tell those apart."""
    sides = split(to_python(formula), "~")
    if len(sides) != 2 or not all(side.strip() for side in sides):
        raise InputError(f"The formula {formula!r} needs a response, one ~, and then its terms, as in {EXAMPLE}.")
    offsets: list[Expression] = []
    random: list[RandomSpec] = []
    fixed = _fixed_part(sides[1], offsets, random)
    return ModelFormula(parse_expression(sides[0]), parse_terms(fixed), tuple(offsets), tuple(random))


def _fixed_part(text: str, offsets: list[Expression], random: list[RandomSpec]) -> str:
    """The sum without its offsets and random terms, which are added to those lists."""
    fixed = ""
    for sign, summand in summands(text):
        name, inside = as_call(summand) or ("", "")
        if name == "offset":
            offsets.append(parse_expression(f"-({inside})" if sign == "-" else inside))
        elif "|" in masked(inside) and name not in _TAKE_CONDITIONS and "." not in name:
            if sign == "-":
                raise InputError(f"A random term cannot be subtracted, as {decode(summand)} is. Leave it out.")
            random += _parse_random(name, inside)
        elif inside.strip() and not name and sign == "+":  # brackets may hold random terms too
            if rest := _fixed_part(inside, offsets, random):
                fixed += f" + ({rest.removeprefix(' + ')})"
        else:
            fixed += f" {sign} {summand}"
    return fixed


def with_response(formula: str, name: str) -> str:
    """The same terms, for the response in another column."""
    return f"`{name}` ~{decode(split(to_python(formula), '~')[1])}"


@lru_cache(maxsize=256)
def parse_dispersion(formula: str) -> Terms:
    *response, terms = split(to_python(formula), "~")
    if "".join(response).strip() or not terms.strip():
        raise InputError(f'dispersion={formula!r} must be terms without a response, as in "~ arm + log(time)".')
    if "|" in masked(terms):
        raise InputError(f'dispersion={formula!r} takes no bar. For a variance in each arm write dispersion="~ arm".')
    parsed = parse_terms(terms)
    if not len(parsed.formula):
        raise InputError(f"dispersion={formula!r} cannot remove the errors' variance. Name its terms, or leave it out.")
    return parsed


@lru_cache(maxsize=256)
def parse_part(option: str, formula: str) -> Terms:
    """The terms of a family's further predictor, which the named option states."""
    *response, terms = split(to_python(formula), "~")
    if "".join(response).strip() or not terms.strip():
        raise InputError(f'{option}={formula!r} must be terms without a response, as in "~ 1" or "~ arm + log(time)".')
    offsets: list[Expression] = []
    random: list[RandomSpec] = []
    parsed = parse_terms(_fixed_part(terms, offsets, random))
    if offsets or random:
        raise InputError(
            f"{option}={formula!r} takes fixed terms only. Leave out random terms, and make an offset a term."
        )
    if not len(parsed.formula):
        raise InputError(f'{option}={formula!r} has no terms. Write "~ 1" for a constant, or leave it out.')
    return parsed


@lru_cache(maxsize=256)
def parse_grouping(text: str) -> Grouping:
    """One partition of the rows. Of nested groups `a/b` that is the innermost."""
    groups = _parse_groups(to_python(text))
    if not all(set(group) <= set(groups[-1]) for group in groups):
        raise InputError(f"{text!r} names several groups where one is needed. Write a:b for their combinations.")
    return groups[-1]


def grouping_name(grouping: Grouping) -> str:
    return ":".join(variable.label for variable in grouping)


def outer_groups(text: str) -> str:
    """Of nested groups `a/b/c`, all but the innermost, as "a:b". Empty where nothing is nested."""
    *outer, _ = _parse_groups(to_python(text))
    return ":".join(variable.label for variable in outer[-1]) if outer else ""


def _parse_random(name: str, inside: str) -> list[RandomSpec]:
    written = decode(f"{name}({inside})")
    sides = split(inside, r"\|\|?")
    if len(sides) != 2 or not sides[0].strip():
        raise InputError(f"The random term {written} needs its terms, one bar, and a group, as in (1 + time | id).")
    diagonal = "||" in masked(inside)
    if name and diagonal:
        raise InputError(f"{written} gives G two structures, since || means diagonal. Use a single bar.")
    terms = parse_terms(sides[0])
    if not len(terms.formula):
        raise InputError(f"The random term {written} has no columns. Write 1 for a random intercept.")
    groups, *options = split(sides[1], ",")
    terms, options = _with_strata(terms, options, written)
    structure = name or ("diagonal" if diagonal else "unstructured")
    keywords = decode(",".join(options)).strip()
    if _names_structure(groups):
        return [RandomSpec(terms, (), structure, keywords, k_text=" ".join(decode(groups).split()))]
    return [RandomSpec(terms, group, structure, keywords) for group in _parse_groups(groups)]


def _names_structure(text: str) -> bool:
    """Whether what follows a bar is a covariance, or a sum or a product of them. It is if it has a bar of its own."""
    for piece in split(text, "[+*:/]"):
        name, inside = as_call(piece) or ("", "")
        if name in registered_names() or (name not in ("", *_TAKE_CONDITIONS) and "|" in masked(inside)):
            return True
        if inside and not name and _names_structure(inside):
            return True
    return False


def _with_strata(terms: Terms, options: list[str], written: str) -> tuple[Terms, list[str]]:
    """A random term's terms under its option `by`, if it has that; and its other options."""
    stated = [option for option in options if re.match(r"\s*by\s*=(?!=)", option)]
    if len(stated) > 1:
        raise InputError(f"by is given twice in {written}. For the combinations of two columns write by=a:b.")
    others = [option for option in options if option not in stated]
    text = decode(stated[0].partition("=")[2]).strip().strip("'\"") if stated else "None"
    if text == "None":
        return terms, others
    by = parse_grouping(text)
    return TermsByStratum(terms.formula, tuple(dict.fromkeys((*terms.variables, *by))), terms, by), others


def _parse_groups(text: str) -> list[Grouping]:
    terms = parse_terms(text)
    variables = {variable.label: variable for variable in terms.variables}
    groups = [[factor.expr for factor in term.factors] for term in terms.formula if term.degree]
    if not groups or not all(label in variables for group in groups for label in group):
        raise InputError(f"{decode(text).strip()!r} is not a group. Name a column, or write a:b or a/b.")
    return [tuple(variables[label] for label in group) for group in groups]


def parse_terms(text: str) -> Terms:
    """The terms of a sum, with an intercept unless the text removes it."""
    parser = _Parser(text)
    expansion = parser.sum(text) if text.strip() else _Expansion([])
    if expansion.intercept is False and not _removes_intercept(text):
        raise parser.unreadable(
            "R takes a 0 or a - 1 inside brackets to remove the intercept, and other packages do not. "
            "Write 0 + before the terms, outside any brackets."
        )
    formula = SimpleFormula(expansion.terms if expansion.intercept is False else [_INTERCEPT, *expansion.terms])
    labels = dict.fromkeys(factor.expr for term in formula for factor in term.factors)
    return Terms(formula, tuple(parser.variables[label] for label in labels if label in parser.variables))


def _removes_intercept(text: str) -> bool:
    """Whether the sum's last word on the intercept, outside any brackets, is `+ 0` or `- 1`."""
    words = [(sign, summand) for sign, summand in summands(text) if summand in ("0", "1")]
    return bool(words) and words[-1] in (("+", "0"), ("-", "1"))


@dataclass(frozen=True)
class _Expansion:
    """The terms that a piece of a formula expands to."""

    terms: list[Term]
    intercept: bool | None = None  # the last word on it, inside brackets or not; None where nothing is said


class _Parser:
    """A recursive-descent parser, with a method for each level of precedence. It collects the variables by label."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.variables: dict[str, Expression] = {}

    def sum(self, text: str) -> _Expansion:
        terms: list[Term] = []
        intercept = None
        for sign, summand in summands(text):
            part = self.product(summand)
            if sign == "+":
                terms = _distinct([*terms, *part.terms])
            else:
                terms = [term for term in terms if term not in part.terms]
            if part.intercept is not None:
                intercept = part.intercept if sign == "+" else not part.intercept
        return _Expansion(terms, intercept)

    def product(self, text: str) -> _Expansion:
        for pattern in _PRODUCTS:
            if operators := list(re.finditer(pattern, masked(text))):
                last = operators[-1]
                return self.combine(text[: last.start()].strip(), last[0], text[last.end() :].strip())
        return self.power(text)

    def combine(self, left_text: str, operator: str, right_text: str) -> _Expansion:
        written = decode(f"{left_text} {operator} {right_text}")
        left, right = (self.operand(text, operator) for text in (left_text, right_text))
        if not (left.terms and right.terms and any(term.degree for term in left.terms + right.terms)):
            raise self.unreadable(f"{written} needs terms on both sides. Arithmetic goes inside I().")
        if operator in (":", "%in%") and (left.intercept or right.intercept):
            raise self.unreadable(f"R ignores the 1 in {written}, and other packages do not. Write out each term.")
        match operator:
            case ":":
                terms = _products(left.terms, right.terms)
            case "*":
                terms = [*left.terms, *right.terms, *_products(left.terms, right.terms)]
            case "/":
                terms = [*left.terms, *_products([reduce(mul, left.terms)], right.terms)]
            case _:
                terms = _products([reduce(mul, right.terms)], left.terms)
        return _Expansion(_distinct(terms), left.intercept if right.intercept is None else right.intercept)

    def operand(self, text: str, operator: str) -> _Expansion:
        if operator == ":" and _NUMBER.fullmatch(text) and float(text) not in (0, 1):  # `2:x` is twice x
            return _Expansion([Term([Factor(text, eval_method="literal")])])
        return self.product(text)

    def power(self, text: str) -> _Expansion:
        base, *exponents = (part.strip() for part in split(text, r"\*\*"))
        expansion = self.atom(base)
        if not exponents:
            return expansion
        exponent = "**".join(exponents)
        if len(expansion.terms) < 2:
            raise InputError(
                decode(f"In a formula {base}^{exponent} means just {base}. For the power write I({base}**{exponent}).")
            )
        order = exponent.strip("() ")
        if not (order.isdecimal() and int(order)):
            raise self.unreadable("after ^ comes the highest order of interaction, as in (a + b + c)^2.")
        copies = [expansion.terms] * min(int(order), len(expansion.terms))
        return _Expansion(reduce(_products, copies), expansion.intercept)

    def atom(self, text: str) -> _Expansion:
        shape = masked(text)
        if text in ("0", "1"):
            return _Expansion([], text == "1")
        if _BRACKETS.fullmatch(shape) and text[1:-1].strip():
            return self.sum(text[1:-1])
        if text == "." or _NUMBER.fullmatch(text) or not _VARIABLE.fullmatch(shape):
            raise self.unreadable(_why_no_term(text))
        variable = parse_expression(text[1:-1] if text.startswith("{") else text)
        self.variables[variable.label] = variable
        return _Expansion([Term([Factor(variable.label, eval_method="lookup")])])

    def unreadable(self, reason: str) -> InputError:
        written = decode(self.text).strip(" +")
        return InputError(f"Cannot read the terms {written!r}: {reason} A formula looks like {EXAMPLE}.")


def _why_no_term(text: str) -> str:
    if not text:
        return "a sign has no term beside it."
    if text == ".":
        return "a dot does not stand for the other columns, so name them."
    if "|" in masked(text):
        return "a random term stands in brackets, and is added to the other terms."
    if _NUMBER.fullmatch(text) or re.search("[<>=!&%]", masked(text)):
        return f"{decode(text)} is no term. Arithmetic and comparisons go inside I(), as in I(x / 2) or I(x > 2)."
    return f"{decode(text)} is no term. Join terms with +, and put a name with spaces or signs in backticks."


def _products(left: list[Term], right: list[Term]) -> list[Term]:
    return _distinct(one * other for one in left for other in right)


def _distinct(terms: Iterable[Term]) -> list[Term]:
    """Of `a:b` and `b:a` the first stays."""
    return list(dict.fromkeys(terms))
