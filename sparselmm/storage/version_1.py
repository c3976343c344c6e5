"""Brings a file with a specification of version 1 up to date, with no change to the model that was fitted.

Its terms were expanded by formulaic's rules and not by R's. Each text that has come to mean something else is spelled
so that it gives the fitted columns, the labels follow, and a note in the summary tells the user.
"""

import ast
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor

from sparselmm.covariance.binding import needs
from sparselmm.covariance.structure import lookup, place
from sparselmm.design.axes import AxisLevels
from sparselmm.design.columns import is_blank
from sparselmm.design.encoding import ModelSpecification
from sparselmm.design.expressions import as_call, decode, masked, parse_expression, split, to_python
from sparselmm.design.formula import parse_terms
from sparselmm.design.frame import Learnt
from sparselmm.errors import InputError
from sparselmm.means.margins import Margins
from sparselmm.means.type3 import Coding
from sparselmm.storage.schema import read_margins, read_specification, write_margins, write_specification
from sparselmm.storage.statement import Plain, read_group
from sparselmm.storage.version_1_expressions import VERSION_1_FUNCTIONS, Rewriter, spelled, state_key
from sparselmm.storage.version_1_tables import known_levels, renamed_levels, with_declared

_THEN = "The release that saved this fit"
_REFIT = "Fit again if that is not the model you meant."


def migrated(arrays: xr.Dataset) -> xr.Dataset:
    """The group `/model` of a file, as this release would have written it."""
    specification = read_specification(arrays.attrs["recipe"])
    if json.loads(arrays.attrs["recipe"])["version"] > 1:
        return arrays
    margins = read_margins(arrays.attrs["margins"])
    description = json.loads(arrays.attrs["description"])
    migration = _Migration(specification, margins)
    try:
        specification = migration.respelled_specification()
        description = migration.description(description)
    except (FormulaicError, SyntaxError) as error:
        raise ValueError("its formula cannot be read") from error
    specification = migration.relabelled_specification(specification)
    margins = migration.relabelled_margins()
    labels = {
        name: levels for name in specification.column_types for levels in known_levels(name, specification, margins)
    }
    specification = with_declared(specification, labels)
    description["notes"] += dict.fromkeys([*migration.notes, *_notes_on_distances(specification, description)])
    coordinates = {
        name: np.array(list(map(migration.relabelled, arrays[name].values.tolist())), object)
        for name in ("term", "parameter")
    }
    attributes = {
        "description": json.dumps(description),
        "recipe": write_specification(specification),
        "margins": write_margins(margins),
    }
    return arrays.assign_coords(coordinates).assign_attrs(attributes)


class _Migration:
    """Respells texts, and collects the labels that change with them. A text that means the same stays as it is."""

    def __init__(self, specification: ModelSpecification, margins: Margins) -> None:
        self.specification, self.margins = specification, margins
        self.labels: dict[str, str] = {}  # of every calculated variable, then and now
        self.calls: dict[str, str] = {}  # the keys of the transforms' states
        self.powers: set[str] = set()  # the labels whose columns were numbered from 0
        self.levels = {
            old: new
            for name in specification.column_types
            for old, new in renamed_levels(name, specification, margins).items()
        }
        self.notes = [
            f"{_THEN} had a level {old!r}, which is {'missing' if is_blank(old) else 'zero'} in new rows. "
            f"Write {new!r} for that level."
            for old, new in self.levels.items()
        ]

    def respelled_specification(self) -> ModelSpecification:
        specification = self.specification
        formula = self._respelled(specification.formula_text, self._formula)
        dispersion = specification.dispersion_text and self._respelled(specification.dispersion_text, self._dispersion)
        requests = tuple(
            replace(one, coordinates=self._times(one.coordinates), group=self._group(one.group), by=self._group(one.by))
            for one in specification.axis_requests
        )
        return replace(specification, formula_text=formula, dispersion_text=dispersion, axis_requests=requests)

    def description(self, saved: Plain) -> dict[str, Any]:
        cluster = saved["defaults"]["cluster"]
        clusters = {} if cluster in self.specification.column_types else {cluster: self._group(cluster)}
        new: dict[str, Any] = dict(saved, residual=saved["residual"] and self._residual(saved["residual"]))
        for entry in (new["defaults"], *new.get("sandwiches", ())):
            entry["cluster"] = clusters.get(entry["cluster"], entry["cluster"])
        for group in new["groups"]:
            group["name"] = self.relabelled(group["name"])
            for term in group["terms"]:
                term["columns"] = list(map(self.relabelled, term["columns"]))
        new["rows"]["levels"] = {self.relabelled(name): count for name, count in new["rows"]["levels"].items()}
        return new

    def relabelled_specification(self, specification: ModelSpecification) -> ModelSpecification:
        def all_of(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(map(self.relabelled, names))

        learnt = Learnt(
            {self.calls.get(call, call): state for call, state in specification.learnt.transform_states.items()},
            {self.labels.get(label, label): origin for label, origin in specification.learnt.origins.items()},
            {self.labels.get(label, label): self._levels(own) for label, own in specification.learnt.levels.items()},
        )
        called = [
            name for variable in specification.variables for name in variable.functions if name in VERSION_1_FUNCTIONS
        ]
        return replace(
            specification,
            subject=specification.subject and self.relabelled(specification.subject),
            column_types={
                name: replace(kind, declared=self._levels(kind.declared))
                for name, kind in specification.column_types.items()
            },
            learnt=learnt,
            axis_levels=tuple(
                AxisLevels(*map(self._levels, vars(axis).values())) for axis in specification.axis_levels
            ),
            row_space=replace(specification.row_space, columns=all_of(specification.row_space.columns)),
            random_columns=tuple(map(all_of, specification.random_columns)),
            dispersion_columns=all_of(specification.dispersion_columns),
            borrowed=replace(
                specification.borrowed, names=tuple(dict.fromkeys([*specification.borrowed.names, *called]))
            ),
        )

    def relabelled_margins(self) -> Margins:
        def new(label: str) -> str:
            return self.labels.get(label, label)

        old = self.margins.term_coding
        coding = Coding(
            {self.relabelled(name): list(map(new, labels)) for name, labels in old.terms.items()},
            {new(label): matrices for label, matrices in old.matrices.items()},
            [[scale, *([new(label), which] for label, which in parts)] for scale, *parts in old.products],
        )
        levels = {name: self._levels(own) for name, own in self.margins.levels.items()}
        return replace(self.margins, levels=levels, term_coding=coding)

    def relabelled(self, name: str) -> str:
        """The name of a column, a term, a group or a parameter. A level stands in brackets, as in a[T.b] or var(b)."""
        levels = {str(old): str(new) for old, new in self.levels.items()}

        def new(match: re.Match[str]) -> str:
            if (label := match["variable"]) is None:
                return levels[match[0]]
            if not match["column"]:
                return self.labels[label]
            column = int(match["column"])
            if label in self.powers:
                column += 1
            return f"{self.labels[label]}[{column}]"

        opening = r"(?:(?<=[\[(])|(?<=\[[A-Z]\.)|(?<=, ))"
        variable = rf"(?P<variable>{_any_of(self.labels)})(?:\[(?P<column>0|[1-9]\d*)\])?"
        return re.sub(rf"{variable}|{opening}(?:{_any_of(levels)})(?=[\]),])", new, name)

    def _levels(self, levels: pd.Index | None) -> Any:
        if levels is None or not self.levels.keys() & set(levels):
            return levels
        return pd.Index([self.levels.get(level, level) for level in levels])

    def _respelled(self, text: str, respell: Callable[[str], str]) -> str:
        python = to_python(text)
        new = respell(python)
        if new == python:
            return text
        new = decode(new)
        meaning = ""
        if any(name in new for name in VERSION_1_FUNCTIONS):
            meaning = " Functions named version_1 compute as that release did."
        self.notes.append(f"{_THEN} read {text} as {new}.{meaning} {_REFIT}")
        return new

    def _times(self, texts: Any) -> tuple[str, ...]:
        return tuple(self._respelled(text, self._expression) for text in texts)

    def _group(self, text: str | None) -> str | None:
        """Of nested groups the innermost counted."""
        return text and self._respelled(text, lambda python: self._groups(python)[-1])

    def _residual(self, saved: Plain) -> Plain:
        if "operation" in saved:
            return {**saved, "parts": list(map(self._residual, saved["parts"]))}
        keywords = {name: self._group(value) if name == "by" else value for name, value in saved["keywords"].items()}
        places = {"coordinates": self._times(saved["coordinates"]), "group": self._group(saved["group"])}
        return {**saved, **places, "keywords": keywords}

    def _formula(self, text: str) -> str:
        response, right = split(text, "~")
        fixed, old, new = "", [], []
        for summand in split(right, "(?=[+-])"):
            sign, term = summand.strip()[:1], summand.strip().lstrip("+-").strip()
            name, inside = as_call(term) or ("", "")
            if name == "offset":
                old.append(f"offset({inside})" if sign != "-" else f"offset(-({inside}))")
                new.append(f"offset({self._expression(old[-1].removeprefix('offset(')[:-1])})")
            elif "|" in masked(inside) and name not in ("I", "C", "factor") and "." not in name:
                old.append(term)
                new.append(self._random(name, inside) or term)
            else:
                fixed += summand
        old, new = [response, fixed, *old], [self._expression(response), self._terms(fixed), *new]
        if new == old:
            return text
        return f"{new[0].strip()} ~ {' + '.join(filter(None, (part.strip().lstrip('+ ') for part in new[1:])))}"

    def _dispersion(self, text: str) -> str:
        terms = split(text, "~")[-1]
        new = self._terms(terms) if self._expanded(terms) else "1"
        return text if new == terms else f"~ {new}"

    def _random(self, name: str, inside: str) -> str | None:
        terms, rest = split(inside, r"\|\|?")
        group, *options = split(rest, ",")
        new_terms, groups = self._terms(terms), self._groups(group)
        if (new_terms, groups) == (terms, [group]):
            return None
        bar = "||" if "||" in masked(inside) else "|"
        return " + ".join(f"{name}({new_terms.strip()} {bar} {','.join([one.strip(), *options])})" for one in groups)

    def _groups(self, text: str) -> list[str]:
        terms = self._expanded(text)
        return [text] if _means(text, terms) else [":".join(term) for term in terms if term != ["1"]]

    def _terms(self, text: str) -> str:
        terms = self._expanded(text)
        if _means(text, terms):
            return text
        summands = [":".join(term) for term in terms]
        return " + ".join(summands if ["1"] in terms else ["0", *summands])

    def _expanded(self, text: str) -> list[list[str]]:
        """Each term's factors, in the fitted order."""
        terms: dict[frozenset[str], list[str]] = {}
        for term in Formula(text):
            numbers = [one.expr for one in term.factors if one.eval_method is Factor.EvalMethod.LITERAL]
            factors = [one.expr if one.expr in numbers else self._variable(one.expr) for one in term.factors]
            if len(numbers) > 1 or any(float(number) == 1 for number in numbers):
                scale = math.prod(map(float, numbers))
                factors = [one for one in factors if one not in numbers]
                if scale != 1:
                    factors.insert(0, np.format_float_positional(scale, trim="-"))
                factors = factors or ["1"]
            terms.setdefault(frozenset(factors), list(dict.fromkeys(factors)))
        return list(terms.values())

    def _variable(self, text: str) -> str:
        """In braces, where it would pass for several terms or for a random one."""
        new = self._expression(text)
        name, inside = as_call(new) or ("", "")
        is_plain = re.fullmatch(r"[\w.]+", new) or (name and ("|" not in masked(inside) or name in ("I", "factor")))
        return new if is_plain else f"{{{new}}}"

    def _expression(self, text: str) -> str:
        if re.fullmatch(r"[\w.]+", text.strip()):
            return text
        tree = ast.parse(text.strip(), mode="eval").body
        rewriter = Rewriter(tree, self.specification, self.margins)
        label, new = decode(ast.unparse(tree)), spelled(rewriter.tree)
        if not isinstance(tree, ast.Name):
            self.labels[label] = parse_expression(new).label
        self.calls |= rewriter.calls
        self._find_raw_powers(label)
        return text if new == ast.unparse(tree) else new

    def _find_raw_powers(self, label: str) -> None:
        specification = self.specification
        if re.match(r"(I\()*poly\(", label) and "poly" not in specification.borrowed.names:
            call = ast.parse(to_python(label), mode="eval").body
            while isinstance(call, ast.Call) and ast.unparse(call.func) == "I":
                call = call.args[0]
            # Orthogonal polynomials learn their basis, and raw ones learn nothing.
            learnt = specification.learnt.transform_states.get(state_key(call))
            if isinstance(call, ast.Call) and not learnt:
                self.powers.add(label)
                self.notes.append(f"{_THEN} numbered the columns of {label} from 0. Here column k is the power k.")


def _any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of them, which matches nothing if there are none."""
    return "|".join([*map(re.escape, sorted(texts, key=len, reverse=True)), "(?!)"])


def _means(text: str, terms: list[list[str]]) -> bool:
    """Whether the text gives just these terms, in this order."""
    with suppress(InputError):
        parsed = parse_terms(text)
        variables = {variable.label: variable for variable in parsed.variables}
        found = [
            [variables.get(one.expr) or parse_expression(one.expr) for one in term.factors] for term in parsed.formula
        ]
        return found == [[parse_expression(one[1:-1] if one[0] == "{" else one) for one in term] for term in terms]
    return False


def _notes_on_distances(specification: ModelSpecification, description: Plain) -> Iterator[str]:
    """The file keeps the positions of G's effects, which were their places in a factor whatever the structure."""
    for term in (term for group in description["groups"] for term in read_group(group, {}).terms):
        structure = place(lookup(term.structure), term.options, {}).structure
        factors = [label for label in specification.learnt.levels if term.columns[0].startswith(f"{label}[")]
        if needs(structure, 1).reads != "distances" or not factors or term.positions is None:
            continue
        levels = specification.learnt.levels[factors[0]]
        if levels.dtype.kind in "if" and len(levels) == len(term.positions):
            shifts = levels.to_numpy() - term.positions
            if not np.any(shifts - shifts[0] if structure.stationary else shifts):
                continue
        yield f"{_THEN} counted steps along {factors[0]} under {term.structure}, and not distances. {_REFIT}"
