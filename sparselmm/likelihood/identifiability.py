"""Whether θ ↦ V is locally one-to-one on the observed design: the rank of ∂V/∂θ at a generic θ.

A combination of the V′ that is not zero is almost surely not zero on a random vector, so a few such products decide
the rank, and no V′ is ever formed. The restricted likelihood sees V only off X's columns, and is tested there too.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats
from sparselmm.covariance.model import CovarianceModel
from sparselmm.errors import IdentifiabilityError
from sparselmm.likelihood.part import Part, Source

_DEPENDENT = 1e-12  # as a squared angle: far above rounding, and far below one informative row in a billion
_SCATTERED = 12  # points beside the starts. They stay clear of the limits, where rounding could pass for rank


def informed_parameters(source: Source, model: CovarianceModel, restricted: bool) -> NDArray[np.bool_]:
    """Which parameters V depends on at all. Raises if some of those trade off."""
    size = model.parameters.size
    if not size:
        return np.ones(0, bool)
    # Full rank on some rows, at some θ, settles it; only a model that fails pays for the thorough test.
    starts = model.parameters.starts()
    first = next(_tests(source.head(), model, starts, 1, restricted), None)
    if first is not None and first.rank == size:
        return first.informed
    # The rank can only be too low at a given θ, as at a range shorter than most gaps. So the highest counts.
    probes = min(size + 1, 32)
    scattered = starts[0] + np.random.default_rng(0).standard_normal((_SCATTERED, size))
    tests = _until_full_rank(_tests(source, model, [*starts, *scattered], probes, restricted))
    if not tests:
        return np.ones(size, bool)
    # A user's formula may be flat around a parameter's starts, so one that has had no effect yet crosses its range.
    flat = ~_informed_in_any(tests)
    scanned = [free for line in model.parameters.scans(starts[0], among=flat) for free in line]
    further = _tests(source, model, scanned, probes, restricted)
    tests += _until_full_rank(test for test in further if test.informed[flat].any())
    best = max(tests, key=lambda test: (test.rank, test.informed.sum()))
    if best.failure:
        raise IdentifiabilityError(best.failure)
    return _informed_in_any(tests)


class _Test(NamedTuple):
    informed: NDArray[np.bool_]
    rank: int
    failure: str | None


def _informed_in_any(tests: list[_Test]) -> NDArray[np.bool_]:
    return np.logical_or.reduce([test.informed for test in tests])


def _until_full_rank(tests: Iterable[_Test]) -> list[_Test]:
    done = []
    for test in tests:
        done.append(test)
        if test.rank == len(test.informed):
            break
    return done


def _tests(
    source: Source, model: CovarianceModel, places: list[Floats], probes: int, restricted: bool
) -> Iterator[_Test]:
    """One at a generic θ near each of these free forms, where V has derivatives."""
    for at in _generic_points(model, places):
        try:
            plain, projected = _grams(source, at, probes, restricted)
        except ArithmeticError:
            continue
        informed = plain.diagonal() > 1e-26 * plain.diagonal().max()
        test = _trade_off(plain, plain, informed, model, "")
        if not test.failure:
            test = _trade_off(projected, plain, informed, model, " once the fixed effects are estimated")
        yield test


def _generic_points(model: CovarianceModel, places: list[Floats]) -> Iterator[CovarianceModel]:
    random = np.random.default_rng(0)
    for free in places:
        yield model.at(model.parameters.natural(free + random.uniform(-0.05, 0.05, len(free)))[0])


def _grams(source: Source, model: CovarianceModel, probes: int, restricted: bool) -> tuple[Floats, Floats]:
    """Inner products of the V′ times random vectors, on the parameters' own scales: plain, and off X's columns."""

    def noise(part: Part) -> Floats:
        return np.random.default_rng(part.rows[0]).random((probes, len(part.rows))) - 0.5

    def regression(part: Part) -> tuple[Floats, Floats]:
        x = part.data[:, :-1]
        return x.T @ x, noise(part) @ x

    xx, noise_x = source.sum(regression)
    inverse = np.linalg.pinv(xx, rtol=1e-13, hermitian=True) if restricted else np.zeros_like(xx)

    def products(part: Part) -> tuple[Floats, Floats, Floats]:
        x, marginal = part.data[:, :-1], part.marginal(model)
        (plain, projected), with_x = np.zeros((2, model.parameters.size, model.parameters.size)), []
        for vector, slopes in zip(noise(part), noise_x @ inverse, strict=True):
            moved = marginal.derivatives_times(vector)
            plain += moved.T @ moved
            moved = marginal.derivatives_times(vector - x @ slopes)
            projected += moved.T @ moved
            with_x.append(x.T @ moved)
        return plain, projected, np.array(with_x)

    plain, projected, with_x = source.sum(products)
    if not np.isfinite(plain.sum()):
        raise FloatingPointError
    assert model.natural is not None
    below, above = model.parameters.neighbours(model.natural)
    scales = np.outer(above - below, above - below)
    return plain * scales, (projected - (with_x.mT @ inverse @ with_x).sum(axis=0)) * scales


def _trade_off(gram: Floats, plain: Floats, informed: NDArray[np.bool_], model: CovarianceModel, when: str) -> _Test:
    lengths = np.sqrt(plain.diagonal()[informed])
    values, axes = np.linalg.eigh(gram[np.ix_(informed, informed)] / np.outer(lengths, lengths))
    involved = np.linalg.norm(axes[:, values < _DEPENDENT], axis=1) > 1e-4
    names = [model.parameters.labels[index] for index in np.flatnonzero(informed)[involved]]
    return _Test(informed, int(np.sum(values >= _DEPENDENT)), _refusal(names, when) if names else None)


def _refusal(names: list[str], when: str) -> str:
    listed = "; ".join(names[:12]) + (f"; and {len(names) - 12} more" if len(names) > 12 else "")
    if len(names) == 1:
        return (
            f"The data say nothing about {listed}{when}. Drop that random term or structure, or the fixed term "
            "that has the same levels."
        )
    return (
        f"These covariance parameters trade off exactly on this design{when}, so the data cannot tell them apart: "
        f"{listed}. Drop one of the terms that they belong to, choose a simpler structure, or hold one of them fixed. "
        "A structure that is meant for the errors themselves goes in residual=, not in the formula."
    )
