"""A law for each case of the further families, and responses that follow it more or less."""

import numpy as np
import pandas as pd
from scipy import special

import sparselmm
from benchmarks.studies.campaign.laws import OWN, Law
from benchmarks.studies.campaign.tables import choose
from sparselmm.families import Positive

_FAMILIES = {"ordinal": 0.2, "gamma": 0.09, "beta": 0.09, "censored": 0.11, "student": 0.08}
_COUNTS = {"beta_binomial": 0.11, "negative_binomial_1": 0.13, "negative_binomial": 0.08, "poisson": 0.08}
_COUNTS |= {"binomial": 0.03}
_WITHOUT_PARTS = {"beta_binomial": 1.5, "negative_binomial_1": 1.5}  # the other counts have cases without parts already
_COLUMNS = {("one",): 0.45, ("one", "treated"): 0.25, ("one", "dose"): 0.3}
_TRUE_OWN = {"precision": (2, 60), "shape": (0.7, 20), "alpha": (0.2, 5), "sigma": (0.3, 2), "scale": (0.3, 2)}
_ON_LIMIT = 0.2  # the chance that the data have no extra zeros; no overdispersion; or normal tails
_EDGE = 1e-9  # how near to its limits a continuous response may come
_FEWEST = 3  # rows of each kind in each arm, so that no estimate is infinite for want of them


class Student(sparselmm.Family):
    """A family as a user would write it."""

    scale = Positive()
    df = Positive(5)

    def log_density(self, y, eta):
        constant = -special.betaln(self.df / 2, 0.5) - np.log(self.scale * np.sqrt(self.df))
        return constant - (self.df + 1) / 2 * np.log1p(((y - eta) / self.scale) ** 2 / self.df)

    def draw(self, random, eta):
        return eta + self.scale * random.standard_t(self.df, eta.shape)


def draw_law(random: np.random.Generator) -> Law:
    family = choose(random, _FAMILIES | _COUNTS)
    if family == "ordinal":
        return Law(family, choose(random, {"logit": 1, "probit": 1, "cloglog": 1}))
    dispersed = family in OWN and family != "student" and random.random() < 0.35
    dispersion = choose(random, _COLUMNS | {("one",): 0.05}) if dispersed else ()
    shares = {"": _WITHOUT_PARTS.get(family, 2.0 * dispersed), "zero_inflation": 1.2, "hurdle": 1}
    zeros = choose(random, shares) if family in _COUNTS else ""
    return Law(family, "logit", zeros, choose(random, _COLUMNS) if zeros else (), dispersion)


def options_of(law: Law) -> dict:
    special_cases = {
        "ordinal": {"family": "ordinal", "link": law.link},
        "censored": {"censored": "side"},
        "student": {"family": Student()},
    }
    options = special_cases.get(law.family, {"family": law.family})
    if law.family in ("binomial", "beta_binomial"):
        options["trials"] = "trials"
    for name, columns in ((law.zeros, law.zero_columns), ("dispersion", law.dispersion_columns)):
        if columns:
            options[name] = "~ " + (" + ".join(columns[1:]) or "1")
    return options


def add_response(random: np.random.Generator, table: pd.DataFrame, law: Law, eta: np.ndarray) -> list[str]:
    """Returns the limits on which the true parameters lie."""
    table["trials"], table["offset"], table["side"] = 1, 0.0, 0
    if law.family == "ordinal":
        table["y"] = _categories(random, law.link, eta)
        return []
    own = None
    if law.family in OWN:
        own = np.exp(random.uniform(*np.log(_TRUE_OWN[OWN[law.family][0]])) + _trend(random, table))
    if law.family not in _COUNTS:
        return _add_continuous(random, table, law.family, eta, own)

    limits = ["no overdispersion"] * (own is not None and random.random() < _ON_LIMIT)
    y = _counts(random, table, law.family, eta, None if limits else own)
    if law.zeros == "zero_inflation" and random.random() < _ON_LIMIT:
        limits.append("no extra zeros")
    elif law.zeros:
        if law.zeros == "hurdle" and random.random() < 0.5:  # fewer zeros than the count would give
            y = np.maximum(y, 1)
        y = y * (random.random(len(y)) > special.expit(random.uniform(-2, 0) + _trend(random, table)))
    table["y"] = y
    return limits


def is_informative(table: pd.DataFrame, law: Law) -> bool:
    """Whether each arm has responses away from their limits, and zeros for a hurdle."""
    y = table["y"]
    kinds = [table["side"] == 0]
    if law.family == "ordinal":
        kinds.append(y.between(1, y.max() - 1))
    elif law.family in _COUNTS:
        kinds.append((y > 1) & (y != table["trials"]))
    if law.zeros == "hurdle":
        kinds.append(y == 0)
    return all(kind.groupby(table["treated"]).sum().min() >= _FEWEST for kind in kinds)


def _trend(random: np.random.Generator, table: pd.DataFrame) -> np.ndarray:
    """Of a part's predictor, over a column that the model's part may well lack."""
    column = table[choose(random, {"one": 0.5, "treated": 0.25, "dose": 0.25})].to_numpy()
    return random.normal(0, 0.5) * (column - column.mean())


def _categories(random: np.random.Generator, link: str, eta: np.ndarray) -> np.ndarray:
    """From 0 upwards, with none empty."""
    errors = {"logit": random.logistic, "probit": random.normal, "cloglog": lambda size: -random.gumbel(size=size)}
    latent = eta + errors[link if random.random() < 0.8 else "logit"](size=len(eta))
    cuts = np.quantile(latent, random.dirichlet([2] * random.integers(3, 8)).cumsum()[:-1])
    return np.unique(np.searchsorted(cuts, latent), return_inverse=True)[1]


def _add_continuous(random: np.random.Generator, table: pd.DataFrame, family: str, eta: np.ndarray, own) -> list[str]:
    if family == "gamma":
        table["y"] = np.maximum(random.gamma(own, np.exp(eta + random.uniform(-1, 4)) / own), _EDGE)
    elif family == "beta":
        mean = special.expit(eta.clip(-5, 5) + random.uniform(-1, 1))
        table["y"] = random.beta(mean * own, (1 - mean) * own).clip(_EDGE, 1 - _EDGE)
    elif family == "censored":
        y = 5 * random.normal() + eta + own * random.normal(size=len(eta))
        lowest, highest = np.quantile(y, [random.uniform(0, 0.45), min(random.uniform(0.7, 1.3), 1)])
        table["y"], table["side"] = y.clip(lowest, highest), 1 * (y > highest) - (y < lowest)
    else:
        normal = random.random() < _ON_LIMIT
        errors = random.normal(size=len(eta)) if normal else random.standard_t(random.uniform(2, 8), len(eta))
        table["y"] = 5 * random.normal() + eta + own * errors
        return ["normal tails"] * normal
    return []


def _counts(random: np.random.Generator, table: pd.DataFrame, family: str, eta: np.ndarray, own) -> np.ndarray:
    """Binomial or Poisson where `own` is None."""
    if family in ("binomial", "beta_binomial"):
        table["trials"] = random.integers(3, choose(random, {8: 1, 30: 1, 100: 0.5}), len(table))
        chance = special.expit(eta.clip(-8, 8) + random.uniform(-1.5, 0.5))
        return random.binomial(
            table["trials"], chance if own is None else random.beta(chance * own, (1 - chance) * own)
        )
    table["offset"] = (random.random() < 0.3) * np.log(table["w"]) / 2
    mean = np.exp(np.minimum(eta + random.uniform(0, 3), 7) + table["offset"].to_numpy())
    if own is None:
        return random.poisson(mean)
    size = own if family == "negative_binomial" else mean / own
    return random.poisson(random.gamma(size, mean / size))
