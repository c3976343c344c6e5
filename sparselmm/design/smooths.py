"""Penalised smooths, `s(x, k=10, by=arm)`: natural cubic splines with the penalty ∫ f″².

A curve is a straight line, which is one column of X, plus k − 2 penalised columns whose coefficients are independent
random effects with one variance (Wood, 2017, Generalized Additive Models, sections 5.3.1 and 5.8). All of it is a
function of the standardised variable, so neither its units nor its origin matter.
"""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from formulaic import ModelSpec, SimpleFormula
from formulaic.parser.types import Factor, Term
from scipy.linalg import null_space

from sparselmm.arrays import Floats
from sparselmm.design.columns import is_labels
from sparselmm.design.expressions import Expression, as_written, calls_in, parse_expression
from sparselmm.design.formula import ModelFormula, Terms, parse_formula
from sparselmm.design.frame import Learnt, Table
from sparselmm.design.rank import RowSpace
from sparselmm.errors import InputError
from sparselmm.linalg.resources import require_memory

_DEFAULT_KNOTS = 10
_FEWEST_KNOTS = 3
_SAME_VALUE = 1e-10  # in standard deviations: values that are closer differ only by rounding
_BYTES_PER_ENTRY = 64.0  # of the penalised columns, in the copies that a fit makes
_EXAMPLE = "s(x, k=10, by=arm)"


@dataclass(frozen=True)
class SmoothTerm:
    """One `s(...)` as it is written."""

    text: str
    covariate: Expression
    n_knots: int
    by: Expression | None

    @property
    def label(self) -> str:
        return f"s({self.covariate.label})"

    @property
    def linear(self) -> Expression:
        """The standardised covariate, which stands for the smooth among the fixed terms."""
        code = self.covariate.label if self.covariate.code else f"`{self.covariate.label}`"
        return replace(parse_expression(f"linear_part({code})"), label=f"{self.label}[linear]")

    @property
    def variables(self) -> tuple[Expression, ...]:
        return (self.linear,) if self.by is None else (self.linear, self.by)

    @property
    def fixed_term(self) -> Term:
        return Term([Factor(variable.label, eval_method="lookup") for variable in self.variables])


@lru_cache(maxsize=256)
def parse_with_smooths(text: str) -> tuple[ModelFormula, tuple[SmoothTerm, ...]]:
    """The formula with each smooth's straight lines in its place, and the smooths."""
    formula = parse_formula(text)
    smooths = {one.label: _parse_smooth(one.label) for one in formula.fixed.variables if _is_smooth(one)}
    if not smooths:
        return formula, ()
    terms = []
    for term in formula.fixed.formula:
        own = [smooths[factor.expr] for factor in term.factors if factor.expr in smooths]
        if own and len(term.factors) > 1:
            raise InputError(
                f"The smooth {own[0].text} cannot be part of an interaction. For a curve in each level of a factor, "
                f"write arm + s({own[0].covariate.label}, by=arm)."
            )
        terms.append(own[0].fixed_term if own else term)
    _refuse_repeats(list(smooths.values()))
    variables: list[Expression] = []
    for variable in formula.fixed.variables:
        variables += smooths[variable.label].variables if variable.label in smooths else [variable]
    fixed = Terms(SimpleFormula(terms), tuple(dict.fromkeys(variables)))
    return replace(formula, fixed=fixed), tuple(smooths.values())


def _is_smooth(variable: Expression) -> bool:
    if "s" not in variable.functions:
        return False
    call = ast.parse(variable.code or "", mode="eval").body
    return isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id == "s"


@lru_cache(maxsize=256)
def _parse_smooth(text: str) -> SmoothTerm:
    call: Any = ast.parse(parse_expression(text).code or "", mode="eval").body
    if len(call.args) != 1:
        raise InputError(
            f"A smooth takes one variable, and {text} has {len(call.args)}. Add a smooth for each variable, and name "
            f"the options, as in {_EXAMPLE}."
        )
    options = {keyword.arg: as_written(ast.unparse(keyword.value)) for keyword in call.keywords}
    if unknown := [name for name in options if name not in ("k", "by")]:
        raise InputError(
            f"{text} has the option {unknown[0]}=, and a smooth takes only k= and by=. It is always a penalised "
            'natural cubic spline, as with mgcv\'s bs="cr". For a spline with no penalty write ns(x, 4), '
            "and for a random effect (1 | id)."
        )
    n_knots = options.get("k", str(_DEFAULT_KNOTS))
    if not n_knots.isdecimal() or int(n_knots) < _FEWEST_KNOTS:
        raise InputError(f"In {text}, k is the number of knots. Write it as a whole number from {_FEWEST_KNOTS} up.")
    by = parse_expression(options["by"]) if "by" in options else None
    return SmoothTerm(text, parse_expression(as_written(ast.unparse(call.args[0]))), int(n_knots), by)


def _refuse_repeats(terms: Sequence[SmoothTerm]) -> None:
    first_of: dict[Expression, SmoothTerm] = {}
    for term in terms:
        first = first_of.setdefault(term.covariate, term)
        if first is not term:
            raise InputError(
                f"{first.text} and {term.text} hold the same straight line, so their curves cannot be told apart. "
                "Keep one. With by=, each level has a whole curve, and marginal_means() gives their differences."
            )


class Curve(NamedTuple):
    """A smooth, or with `by` one level of it."""

    name: str
    smooth: "Smooth"
    linear_column: str  # of X
    span: slice  # among the penalised columns of all the curves

    @property
    def width(self) -> int:
        return self.span.stop - self.span.start

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(f"{self.name}[{number}]" for number in range(1, self.width + 1))


@dataclass(frozen=True, eq=False)
class Smooth:
    """One `s(...)` with what it has learnt from a fit's rows. Its curves share their knots and their columns."""

    text: str
    knots: Floats  # (k,), in the standardised variable
    at_knots: Floats  # (k, k − 2): each penalised column's values there
    names: tuple[str, ...]  # of its curves
    linear_columns: tuple[str, ...]  # each curve's column of X

    @property
    def term(self) -> SmoothTerm:
        return _parse_smooth(self.text)

    @property
    def width(self) -> int:
        """The number of penalised columns in all its curves."""
        return len(self.names) * self.at_knots.shape[1]

    def basis(self, standardised: Floats) -> Floats:
        """One curve's penalised columns, as (values, k − 2)."""
        return _natural_spline(self.knots, self.at_knots, standardised)

    def encode(self, table: Table) -> Floats:
        """The penalised columns of its curves, side by side. Each is zero outside its own level."""
        term = self.term
        basis = self.basis(table.numbers(term.linear, "predictor"))
        if term.by is None:
            return basis
        in_level = table.coded(term.by).codes[:, None] == np.arange(len(self.names))
        return (in_level[:, :, None] * basis[:, None, :]).reshape(len(table), -1)

    def in_own_units(self, standardised: Floats, learnt: Learnt) -> Floats:
        """Values of the covariate. Dates and durations are in days."""
        (call, _), *_ = calls_in(ast.parse(self.term.linear.code or ""))
        state = learnt.transform_states[call]
        return state["mean"] + state["deviation"] * standardised


def curves_of(smooths: Sequence[Smooth]) -> Iterator[Curve]:
    start = 0
    for smooth in smooths:
        for name, column in zip(smooth.names, smooth.linear_columns, strict=True):
            stop = start + smooth.at_knots.shape[1]
            yield Curve(name, smooth, column, slice(start, stop))
            start = stop


def penalised_columns(smooths: Sequence[Smooth], table: Table) -> Floats:
    """Those of all the curves, as (rows, columns)."""
    if not len(table):
        return np.empty((len(table), sum(smooth.width for smooth in smooths)))
    return np.hstack([smooth.encode(table) for smooth in smooths])


def check_variables(term: SmoothTerm, table: Table) -> None:
    """Refuse labels where a smooth needs numbers, and numbers where it needs labels."""
    if term.covariate.makes_labels or is_labels(table.series(term.covariate)):
        raise InputError(
            f"{term.text} needs numbers, and {term.covariate.label!r} holds labels. Convert it with pandas.to_numeric, "
            f"or for an effect of each label write (1 | {term.covariate.label})."
        )
    if term.by is not None and not (term.by.makes_labels or is_labels(table.series(term.by))):
        raise InputError(
            f"In {term.text}, by= takes a factor, and {term.by.label!r} holds no labels. For a curve at each of its "
            f"values write by=factor({term.by.label}). There are no varying coefficients."
        )


def learn_smooth(term: SmoothTerm, table: Table, fixed: ModelSpec) -> Smooth:
    """The knots are at equally spaced quantiles of the distinct values, and each curve sums to zero over all rows."""
    values = table.numbers(term.linear, "predictor")
    distinct = np.unique(values)
    distinct = distinct[np.r_[True, np.diff(distinct) > _SAME_VALUE]]
    if len(distinct) < term.n_knots:
        cure = f"Write k={len(distinct)} or less" if len(distinct) >= _FEWEST_KNOTS else "Make it an ordinary term"
        raise InputError(
            f"{term.text} has k={term.n_knots} knots, and needs as many distinct values, but "
            f"{term.covariate.label!r} has {len(distinct)}. {cure}."
        )
    names = [term.label]
    if term.by is not None:
        names = [f"{term.label}:{term.by.label}[{level}]" for level in table.coded(term.by).levels]
    width = len(names) * term.n_knots
    need = _BYTES_PER_ENTRY * width * (len(table) + width)
    require_memory(need, f"{term.text}, with {width:,} dense columns,", "Use fewer knots or fewer levels.")

    knots = np.quantile(distinct, np.linspace(0, 1, term.n_knots))
    columns = next(entry.columns for entry in fixed.structure or () if entry.term == term.fixed_term)
    return Smooth(term.text, knots, _penalised_at_knots(knots, values), tuple(names), tuple(columns))


def _penalised_at_knots(knots: Floats, values: Floats) -> Floats:
    """The splines that sum to zero over the values, and for which the penalty is a plain sum of squares.

    They are the penalty's eigenvectors, in the parametrisation by values at the knots. Their common scale makes a
    row's sum of squares 1 on average, so that their variance is in the squared units of the response.
    """
    from scipy.interpolate import CubicSpline  # slow to import, and most models have no spline

    cardinal = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
    on_rows = cardinal(values)
    centred = null_space(on_rows.mean(axis=0)[None])
    # f″ is linear between knots. So its square's integral there is the gap times mean² + (change)² / 12.
    second = cardinal(knots, nu=2) @ centred
    root_gaps = np.sqrt(np.diff(knots))[:, None]
    means, changes = (second[1:] + second[:-1]) / 2, np.diff(second, axis=0)
    penalty_root = np.vstack([root_gaps * means, root_gaps * changes / np.sqrt(12)])
    _, sizes, axes = np.linalg.svd(penalty_root, full_matrices=False)
    at_knots = centred @ axes[:-1].T / sizes[:-1]  # the last axis is the straight line
    return at_knots / np.sqrt(np.square(on_rows @ at_knots).sum() / len(values))


def _natural_spline(knots: Floats, at_knots: Floats, values: Floats) -> Floats:
    """The natural cubic splines through the columns of `at_knots`. Beyond the end knots they are straight."""
    from scipy.interpolate import CubicSpline

    spline = CubicSpline(knots, at_knots, bc_type="natural")
    inside = values.clip(knots[0], knots[-1])
    return spline(inside) + (values - inside)[:, None] * spline(inside, nu=1)


def refuse_aliased_lines(smooth: Smooth, space: RowSpace) -> None:
    """A curve whose straight line other terms hold too has no estimate of its own."""
    lines = np.array([[name == own for name in space.columns] for own in smooth.linear_columns], float)
    if len(lines) < len(smooth.names) or not space.contains(lines).all():
        name = smooth.term.covariate.label
        raise InputError(
            f"{smooth.text} includes a straight line in {name}, which is aliased with other terms. Leave out any "
            f"other term in {name} that holds that line. With by=, {name} must vary within each level."
        )


def smooth_notes(term: SmoothTerm, fixed: Terms) -> Iterator[str]:
    """Curves that each sum to zero cannot differ in height, which is seldom meant."""
    main_effects = [one.factors[0].expr for one in fixed.formula if len(one.factors) == 1]
    read = {name for variable in fixed.variables if variable.label in main_effects for name in variable.names}
    if term.by is not None and not read.issuperset(term.by.names):
        yield f"Each curve of {term.text} sums to zero. For them to differ in height, add the term {term.by.label}"
