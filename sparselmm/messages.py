"""What users are told: the words of errors, advice on other packages' spellings, and progress bars."""

import re
import sys
from collections.abc import Collection, Iterable
from itertools import islice
from typing import Any

import numpy as np
from tqdm import tqdm

from sparselmm.errors import InputError, closest, did_you_mean

FEW = 4  # labels that a message lists
_MOST_NAMES = 12  # that a message offers as the ones to choose from
_BAR_DELAY = 2  # seconds of work before a progress bar appears

_IN_THE_FORMULA = 'Random effects are terms of the formula, as in "y ~ time + (1 + time | id)".'
# For other packages' options: what to write here.
_OPTIONS = {
    ("reml",): 'Write method="reml" or method="ml".',
    ("random", "groups", "re_formula", "vc_formula"): _IN_THE_FORMULA,
    ("correlation", "repeated", "type", "corstr", "cov_struct"): (
        'The errors\' covariance goes in residual=, as in residual="ar1(visit | id)".'
    ),
    ("nagq", "qpoints"): "Write nodes=, where nodes=1 is Laplace's approximation.",
    ("ziformula", "zi", "zi_fixed", "exog_infl"): 'Write zero_inflation="~ 1" for extra zeros, or hurdle="~ 1".',
    ("nominal", "threshold"): "An ordinal model has free thresholds, and the same coefficients at each of them.",
    ("cens", "censoring", "lod", "lloq"): "Name a column of -1, 0 and 1 with censored=, and record the limit there.",
    ("dispformula",): 'Write dispersion=, as in dispersion="~ arm".',
    ("ddf", "ddfm"): 'Write df=, as in df="kenward_roger".',
    ("vcov", "empirical"): 'Write covariance="empirical" for a sandwich, or df="kenward_roger" for that adjustment.',
    ("offset", "exposure"): "An offset is a term of the formula, as in offset(log(years)).",
    ("contrasts",): "Code each factor in the formula, as in C(arm, contr.sum).",
    ("subset",): "Select the rows before the fit, as in data[data.age > 18].",
    ("na_action", "na.action", "missing"): "Rows with a missing value in a column of the model are always left out.",
    ("control", "optimizer"): "The optimiser has no settings.",
}
# For other packages' names of a family: what to write here.
_FAMILIES = {
    ("nbinom2", "nb", "negbin", "negbinomial", "negative.binomial"): 'family="negative_binomial"',
    ("nbinom1",): 'family="negative_binomial_1"',
    ("betabinomial",): 'family="beta_binomial"',
    ("beta_family", "betar"): 'family="beta"',
    ("cumulative", "clmm", "polr", "ocat", "multinomial"): 'family="ordinal", for categories that have an order',
    ("bernoulli", "binary", "logistic"): 'family="binomial"',
    ("normal",): 'family="gaussian"',
    ("lognormal",): "log(y) as the response of a Gaussian fit",
    ("tobit", "censored", "censored.normal"): 'censored="column", with the Gaussian family',
    ("zip", "zi.poisson", "zero_inflated_poisson"): 'family="poisson" with zero_inflation="~ 1"',
    ("zinb", "zero_inflated_negbinomial"): 'family="negative_binomial" with zero_inflation="~ 1"',
    ("truncated_poisson", "hurdle_poisson"): 'family="poisson" with hurdle="~ 1"',
    ("truncated_nbinom2", "hurdle_negbinomial"): 'family="negative_binomial" with hurdle="~ 1"',
}
_EACH_VARIANCE = ", heterogeneous=True"
# For other packages' names of a structure: its name here, and the options that it needs.
_STRUCTURES = {
    ("us", "un", "corsymm"): ("unstructured", ""),
    ("cs", "homcs", "corcompsymm"): ("compound_symmetry", ""),
    ("csh",): ("compound_symmetry", _EACH_VARIANCE),
    ("ar", "corar1"): ("ar1", ""),
    ("ar1h", "arh", "hetar1"): ("ar1", _EACH_VARIANCE),
    ("toep", "homtoep"): ("toeplitz", ""),
    ("toeph",): ("toeplitz", _EACH_VARIANCE),
    ("ad",): ("antedependence", ""),
    ("adh", "ante"): ("antedependence", _EACH_VARIANCE),
    ("corarma",): ("arma", ", p=1, q=1"),
    ("diag", "varident"): ("diagonal", ""),
    ("vc", "homdiag"): ("independent", ""),
    ("sp", "corcar1"): ("spatial_power", ""),
    ("sp_exp", "exp", "ou", "corexp"): ("exponential", ""),
    ("sp_gau", "gau", "corgaus"): ("gaussian", ""),
    ("corspher",): ("spherical", ""),
    ("corratio",): ("rational_quadratic", ""),
    ("mat",): ("matern", ""),
}
# Under these names lme4 or glmmTMB gives each effect a variance, where mmrm and SAS give all visits one.
_TWO_MEANINGS = ("cs", "toep")


def show(label: Any) -> str:
    """Text in quotes, so that stray spaces can be seen; anything else as it prints."""
    if isinstance(label, tuple):
        return f"({', '.join(map(show, label))})"
    return repr(str(label)) if isinstance(label, str) else str(label)


def listing(words: Iterable[str], total: int, limit: int = FEW) -> str:
    """The first few of `total` words, and how many are not shown."""
    return ", ".join(islice(words, limit)) + (f" and {total - limit:,} more" if total > limit else "")


def few(labels: Collection[Any], limit: int = FEW) -> str:
    """The first few labels, and how many are not shown."""
    return listing(map(show, labels), len(labels), limit)


def nearest(name: Any, known: Collection[str]) -> str:
    """Advice for a name that is not among the known ones."""
    related = [label for label in known if label in str(name) or str(name) in label]
    guess = did_you_mean(name, known) or (did_you_mean(related[0], known) if related else "")
    return guess.strip() or f"There are: {few(known, _MOST_NAMES) or 'none'}."


def no_such_column(name: Any, available: Collection[str]) -> InputError:
    """The error for a column that the data lack, with the likeliest cause."""
    # In Python code `log(body.mass)` asks for `body`.
    match = next((column for column in available if column.startswith(f"{name}.")), closest(name, available))
    if any(str(name) in re.split(r'[;,|\t"]', column) for column in available):
        advice = f"It is part of a longer name, in {few(available)}: read the file again with its own separator."
    elif match is None:
        advice = f"Their named columns are: {few(available, _MOST_NAMES) or 'none'}."
    elif match != match.strip():
        advice = f"Did you mean {match!r}? Strip the spaces from the columns' names."
    else:
        advice = f"Did you mean {match!r}?" + ("" if match.isidentifier() else f" Write it in backticks: `{match}`.")
    return InputError(f"The data have no column {name!r}. {advice}")


def require_unused(names: Iterable[Any], own: Collection[Any]) -> None:
    """Refuse a name of the user's that a result needs for one of its `own` variables or dimensions."""
    if taken := [name for name in names if name in own]:
        raise InputError(f"The result has its own {few(taken)}, so nothing else can go by that name. Rename yours.")


def require_choice(name: str, value: Any, choices: Collection[str | None]) -> None:
    """Refuse anything but one of these words. An array is refused before it is compared."""
    if not isinstance(value, str | None) or value not in choices:
        *others, last = map(repr, choices)
        allowed = f"one of {', '.join(others)}, {last}" if len(others) > 1 else " or ".join([*others, last])
        raise InputError(f"{name} must be {allowed}, not {value!r}.")


def require_switch(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {value!r}.")


def advice_on_option(name: str) -> str:
    """Sentences to append to a message; empty for a name that is not known from another package."""
    return next((f" {advice}" for names, advice in _OPTIONS.items() if name.lower() in names), "")


def advice_on_family(name: str) -> str:
    """A sentence to append to a message; empty for a name that is not known from another package."""
    return next((f" Write {ours}." for names, ours in _FAMILIES.items() if name.lower() in names), "")


def advice_on_structure(name: str) -> str:
    """Sentences to append to a message; empty for a name that is not known from another package."""
    for names, (structure, options) in _STRUCTURES.items():
        if name.lower() in names:
            effects = _EACH_VARIANCE if name in _TWO_MEANINGS else options
            return (
                f' For the errors, as in mmrm or nlme, write residual="{structure}(visit | id{options})", and by=arm '
                "in its brackets for a covariance in each arm. For random effects, as in glmmTMB, write "
                f"{structure}(0 + factor(visit) | id{effects}) in the formula."
            )
    return ""


def progress_bar(
    doing: str, unit: str, wanted: bool, items: Iterable[Any] | None = None, total: int | None = None
) -> "tqdm[Any]":
    """A bar that appears after a delay, on a terminal or in a notebook. A file or a pipe gets none."""
    return tqdm(
        items, doing, total, unit=f" {unit}", delay=_BAR_DELAY, leave=False, disable=not (wanted and _is_watched())
    )


def _is_watched() -> bool:
    """A notebook's stream draws a bar as a terminal does, yet says that it is no terminal."""
    in_notebook = any(kind.__module__.startswith("ipykernel.") for kind in type(sys.stderr).__mro__)
    return in_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())
