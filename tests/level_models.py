"""Small data sets with correlated levels, and each model's V written out from the definitions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from scipy import sparse

import sparselmm

ANIMALS = [f"a{number:02d}" for number in range(40)]


def family_tree(size=40, founders=6, seed=0):
    """Small enough to be inbred. Some have one known parent."""
    random = np.random.default_rng(seed)
    names = [f"a{number:02d}" for number in range(size)]
    rows = [(name, None, None) for name in names[:founders]]
    for child in range(founders, size):
        sire, dam = random.choice(names[max(child - 9, 0) : child], 2)
        rows.append((names[child], sire, None if child % 7 == 0 else dam))
    return pd.DataFrame(rows, columns=["animal", "sire", "dam"])


def relationships(tree):
    """The tabular method, for parents that are listed before their children."""
    place = {name: number for number, name in enumerate(tree.iloc[:, 0])}
    matrix = np.zeros((len(tree), len(tree)))
    for child, (_, *parents) in enumerate(tree.values):
        known = [place[parent] for parent in parents if not pd.isna(parent)]
        matrix[child, :child] = matrix[:child, child] = matrix[known, :child].sum(axis=0) / 2
        matrix[child, child] = 1 + (matrix[known[0], known[1]] / 2 if len(known) == 2 else 0)
    return pd.DataFrame(matrix, list(place), list(place))


def labelled(matrix):
    return pd.DataFrame(matrix, ANIMALS, ANIMALS)


TREE = family_tree()
A = relationships(TREE)
_CELLS = np.array(np.divmod(np.arange(40), 8)).T
W = labelled(1.0 * (np.abs(_CELLS[:, None] - _CELLS).sum(axis=2) == 1))
Q = labelled(np.diag(W.sum() + 0.5) - W.values)
_MARKERS = np.random.default_rng(1).normal(size=(40, 12))
SINGULAR = labelled(_MARKERS @ _MARKERS.T / 12)
FAMILIES = labelled(np.where(np.arange(40)[:, None] // 4 == np.arange(40) // 4, A, 0))
CONTEXT = {
    "tree": TREE,
    "A": A,
    "W": W,
    "Q": Q,
    "S": SINGULAR,
    "F": FAMILIES,
    "P": (sparse.csr_array(Q.values), ANIMALS),
}


def rows(seed=0, size=150):
    """The first five animals have no rows, and some levels have several."""
    random = np.random.default_rng(seed)
    place = random.integers(0, 30, size)
    columns = {
        "animal": random.choice(ANIMALS[5:], size),
        "id": random.integers(0, 12, size),
        "day": random.choice([0, 1, 2, 3, 5, 6, 9], size),
        "rater": random.integers(0, 7, size),
        "east": np.random.default_rng(0).random(30)[place] + 0.01 * seed,
        "north": np.random.default_rng(1).random(30)[place],
        "x": random.normal(size=size),
        "t": random.uniform(0, 2, size),
    }
    return pd.DataFrame(columns).assign(arm=lambda rows: np.where(rows.id % 2, "B", "A"))


def same(rows, *names):
    return np.all([rows[name].to_numpy()[:, None] == rows[name].to_numpy() for name in names], axis=0)


def apart(rows, *names):
    return np.sqrt(sum((rows[name].values[:, None] - rows[name].values) ** 2 for name in names))


def among(matrix, rows):
    return matrix.loc[rows.animal, rows.animal].values


def car(rho):
    return labelled(np.linalg.inv(np.diag(W.sum()) - rho * W.values))


def lines(rows, a, b, c):
    z = np.column_stack([np.ones(len(rows)), rows.t])
    return z @ np.array([[a, b], [b, c]]) @ z.T


@dataclass(frozen=True)
class Model:
    """`random` and `errors` give ZGZᵀ and R on any rows, from the parameters in their reported order."""

    terms: str
    truth: tuple
    random: Callable
    residual: str | None = None
    errors: Callable = lambda rows, p: p[-1] * np.eye(len(rows))

    def v(self, rows, p):
        return self.random(rows, p) + self.errors(rows, p)

    def data(self, seed=0):
        table = rows(seed)
        draw = np.random.default_rng(seed).normal(size=len(table))
        return table.assign(y=1 + 0.5 * table.x + np.linalg.cholesky(self.v(table, self.truth)) @ draw)

    def fit(self, data, **options):
        options = {"residual": self.residual, "context": CONTEXT} | options
        return sparselmm.fit(f"y ~ x + {self.terms}", data, **options)


def serial(rows, rho):
    return same(rows, "id") * rho ** apart(rows, "day").astype(int)


MODELS = {
    "pedigree": Model("(1 | pedigree(animal, parents=tree))", (2, 1), lambda r, p: p[0] * among(A, r)),
    "pedigree with slopes": Model(
        "(1 + t | pedigree(animal, parents=tree)) + (1 | rater)",
        (2, 0.3, 1, 1, 1),
        lambda r, p: lines(r, *p[:3]) * among(A, r) + p[3] * same(r, "rater"),
    ),
    "known with slopes": Model(
        "(1 + t | known(animal, covariance=A)) + (1 | rater)",
        (2, 0.3, 1, 1, 1),
        lambda r, p: lines(r, *p[:3]) * among(A, r) + p[3] * same(r, "rater"),
    ),
    "singular and families": Model(
        "(1 | known(animal, covariance=S)) + (0 + t | known(animal, covariance=F))",
        (2, 1, 1),
        lambda r, p: p[0] * among(SINGULAR, r) + p[1] * np.outer(r.t, r.t) * among(FAMILIES, r),
    ),
    "precision in groups": Model(
        "(1 | known(animal | arm, precision=P))",
        (6, 1),
        lambda r, p: p[0] * among(labelled(np.linalg.inv(Q)), r) * same(r, "arm"),
    ),
    "car": Model("(1 | car(animal, adjacency=W))", (6, 0.6, 1), lambda r, p: p[0] * among(car(p[1]), r)),
    "ar1 with slopes": Model(
        "(1 + t | ar1(day | id))", (2, 0.3, 1, 0.6, 0.3), lambda r, p: lines(r, *p[:3]) * serial(r, p[3])
    ),
    "ar1 by arm": Model(
        "(1 | ar1(day | id, by=arm))",
        (2, 0.7, 2, 0.5, 0.3),
        lambda r, p: p[0] * np.where((r.arm == "A").values, serial(r, p[1]), p[2] * serial(r, p[3])),
    ),
    "brownian": Model(
        "(1 | brownian(day | id)) + (1 | id)",
        (1, 2, 1),
        lambda r, p: same(r, "id") * (p[0] * np.minimum.outer(r.day.values, r.day.values) + p[1]),
    ),
    "gaussian field": Model(
        "(1 | gaussian(east, north)) + (1 | rater)",
        (3, 0.6, 1, 0.5),
        lambda r, p: p[0] * np.exp(-((apart(r, "east", "north") / p[1]) ** 2)) + p[2] * same(r, "rater"),
    ),
    "all neighbours": Model(
        "(1 | exponential(east, north, neighbours=80))",
        (3, 0.4, 0.5),
        lambda r, p: p[0] * np.exp(-apart(r, "east", "north") / p[1]),
    ),
    "a nugget": Model(
        "(1 | ar1(day | id, nugget=True))",
        (4, 0.85, 0.3, 0.2),
        lambda r, p: p[0] * np.where(same(r, "id", "day"), 1, (1 - p[2]) * serial(r, p[1])),
    ),
    "a product": Model(
        "(1 | known(animal, covariance=A) * ar1(day))",
        (3, 0.7, 0.3),
        lambda r, p: p[0] * among(A, r) * p[1] ** apart(r, "day").astype(int),
    ),
    "beside serial errors": Model(
        "(1 | pedigree(animal, parents=tree)) + (1 | exponential(east, north))",
        (1, 2, 0.3, 1, 0.4),
        lambda r, p: p[0] * among(A, r) + p[1] * np.exp(-apart(r, "east", "north") / p[2]),
        "spatial_power(t | id)",
        lambda r, p: p[3] * same(r, "id") * p[4] ** apart(r, "t"),
    ),
}


@cache
def fitted(name, **options):
    data = MODELS[name].data()
    return MODELS[name], data, MODELS[name].fit(data, **options)


def estimates(fit):
    return fit.covariance_parameters().estimate.values


def design(rows):
    return np.column_stack([np.ones(len(rows)), rows.x])


def gls(v, rows):
    """The restricted log-likelihood, β and its covariance."""
    x, y = design(rows), rows.y.values
    inverse = np.linalg.inv(v)
    covariance = np.linalg.inv(x.T @ inverse @ x)
    beta = covariance @ x.T @ inverse @ y
    r = y - x @ beta
    logdets = np.linalg.slogdet(v)[1] - np.linalg.slogdet(covariance)[1]
    return -((len(y) - 2) * np.log(2 * np.pi) + logdets + r @ inverse @ r) / 2, beta, covariance


def kriged(v, rows, across, own, x):
    """Universal kriging of targets with the covariances `across` to the rows and `own`: the mean and its errors'."""
    _, beta, covariance = gls(v, rows)
    weights = np.linalg.solve(v, across.T).T
    left = x - weights @ design(rows)
    return x @ beta + weights @ (
        rows.y.values - design(rows) @ beta
    ), own - weights @ across.T + left @ covariance @ left.T


def derivatives(function, point, step=1e-5):
    steps = np.diag(step * np.maximum(np.abs(point), 0.01))
    return np.array([(function(point + one) - function(point - one)) / (2 * one.sum()) for one in steps])
