"""Identifiability: which covariance parameters V depends on, and the refusal of those that trade off exactly."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparselmm.arrays import Floats, Matrix, dense
from sparselmm.covariance.model import CovarianceModel
from sparselmm.engine.chunks import Chunk, ChunkedData
from sparselmm.errors import IdentifiabilityError
from sparselmm.model.binding import Model
from sparselmm.model.holding import holding_advice

_DEPENDENT = 1e-12  # as a squared angle: far above rounding, and far below one informative row in a billion
_NO_EFFECT = 1e-26  # of the largest squared derivative of V: a parameter with a smaller one does not move V
_INVOLVED = 1e-4  # a parameter with a longer projection on the null space takes part in a trade-off
_SCATTERED = 12  # points beside the starts. They stay clear of the limits, where rounding could pass for rank
_JITTER = 0.05  # the most by which each unconstrained number is moved at random, to make a point generic
_MOST_PROBES = 32  # random vectors by which the derivatives of V are multiplied
_PSEUDOINVERSE_CUTOFF = 1e-13  # of the largest eigenvalue of XᵀX
_MOST_NAMED = 12  # parameters in one message


def identified_parameters(
    chunks: ChunkedData, model: CovarianceModel, restricted: bool, stated: Model
) -> NDArray[np.bool_]:
    """Which of the k parameters V depends on at all, as (k,). Raises if some of those trade off.

    The model is identified where θ ↦ V is locally one-to-one, which is where ∂V/∂θ has full rank at a generic θ.
    A combination of the derivatives that is not zero is almost surely not zero on a random vector. So a few such
    products decide the rank, and no derivative is formed as a matrix. The restricted likelihood sees V only off X's
    columns, so under REML the rank is tested there too.
    """
    size = model.parameters.size
    if not size:
        return np.ones(0, bool)

    # Full rank on some rows, at some θ, settles it; only a model that fails pays for the thorough test.
    starts = model.parameters.starts()
    first = next(_rank_tests(chunks.head(), model, starts, 1, restricted), None)
    if first is not None and first.rank == size:
        return first.identified

    # The rank can only be too low at a given θ, as at a range shorter than most gaps. So the highest counts.
    probes = min(size + 1, _MOST_PROBES)
    scattered = starts[0] + np.random.default_rng(0).standard_normal((_SCATTERED, size))
    tests = _until_full_rank(_rank_tests(chunks, model, [*starts, *scattered], probes, restricted))
    if not tests:
        return np.ones(size, bool)

    # A user's formula may be flat around a parameter's starts, so one that has had no effect yet crosses its range.
    flat = ~_identified_in_any(tests)
    scanned = [point for line in model.parameters.scans(starts[0], among=flat) for point in line]
    further = _rank_tests(chunks, model, scanned, probes, restricted)
    tests += _until_full_rank(test for test in further if test.identified[flat].any())

    best = max(tests, key=lambda test: (test.rank, test.identified.sum()))
    if best.failure:
        raise IdentifiabilityError(best.failure + holding_advice(stated, best.null_space))
    return _identified_in_any(tests)


class _RankTest(NamedTuple):
    """What ∂V/∂θ shows at one θ."""

    identified: NDArray[np.bool_]  # (k,): the parameters that move V
    rank: int
    failure: str | None  # the message, if some of them trade off
    null_space: Floats  # (k, trade-offs)


def _identified_in_any(tests: list[_RankTest]) -> NDArray[np.bool_]:
    return np.logical_or.reduce([test.identified for test in tests])


def _until_full_rank(tests: Iterable[_RankTest]) -> list[_RankTest]:
    done = []
    for test in tests:
        done.append(test)
        if test.rank == len(test.identified):
            break
    return done


def _rank_tests(
    chunks: ChunkedData, model: CovarianceModel, points: list[Floats], probes: int, restricted: bool
) -> Iterator[_RankTest]:
    """A test at a generic θ near each of these unconstrained points, unless V has no derivatives there."""
    random = np.random.default_rng(0)
    for point in points:
        generic = point + random.uniform(-_JITTER, _JITTER, len(point))
        there = model.at(model.parameters.constrained(generic)[0])
        try:
            plain, projected = _gram_matrices(chunks, there, probes, restricted)
        except ArithmeticError:
            continue
        identified = plain.diagonal() > _NO_EFFECT * plain.diagonal().max()
        test = _rank_test(projected, plain, identified, model, " once the fixed effects are estimated")
        if test.failure:  # the message should blame the fixed effects only if V alone is identified
            of_v = _rank_test(plain, plain, identified, model, "")
            test = of_v if of_v.failure else test
        yield test


def _gram_matrices(chunks: ChunkedData, model: CovarianceModel, probes: int, restricted: bool) -> tuple[Floats, Floats]:
    """The inner products of the Vᵢu, and those of the MVᵢMu, each (k, k) and summed over `probes` random vectors u.

    Vᵢ is ∂V/∂θᵢ on the parameter's own scale. M = I − X(XᵀX)⁻Xᵀ under REML, and otherwise M = I.
    """
    size = model.parameters.size

    def random_vectors(chunk: Chunk) -> Floats:
        return np.random.default_rng(chunk.rows[0]).random((probes, len(chunk.rows))) - 0.5

    def x_of(chunk: Chunk) -> Matrix:
        return chunk.packed.packing.unpacked(chunk.packed.values)[:, :-1]

    def regression(chunk: Chunk) -> tuple[Floats, Floats]:
        x = x_of(chunk)
        return dense(x.T @ x), random_vectors(chunk) @ x

    xx, ux = chunks.sum(regression)
    inverse = np.linalg.pinv(xx, rtol=_PSEUDOINVERSE_CUTOFF, hermitian=True) if restricted else np.zeros_like(xx)

    def products(chunk: Chunk) -> tuple[Floats, Floats, Floats]:
        x = x_of(chunk)
        marginal = chunk.by_rows(model)
        plain, projected = np.zeros((2, size, size))
        with_x = []
        for vector, coefficients in zip(random_vectors(chunk), ux @ inverse, strict=True):
            moved = marginal.derivatives_times(vector)
            plain += moved.T @ moved
            moved = marginal.derivatives_times(vector - x @ coefficients)
            projected += moved.T @ moved
            with_x.append(x.T @ moved)
        return plain, projected, np.array(with_x)

    plain, projected, with_x = chunks.sum(products)
    if not np.isfinite(plain.sum()):
        raise FloatingPointError
    along_x = (with_x.mT @ inverse @ with_x).sum(axis=0)
    assert model.constrained is not None
    below, above = model.parameters.neighbours(model.constrained)
    scales = np.outer(above - below, above - below)
    return plain * scales, (projected - along_x) * scales


def _rank_test(
    gram: Floats, plain: Floats, identified: NDArray[np.bool_], model: CovarianceModel, when: str
) -> _RankTest:
    """The rank of `gram` among the identified parameters, each scaled to unit length in `plain`."""
    lengths = np.sqrt(plain.diagonal()[identified])
    values, axes = np.linalg.eigh(gram[np.ix_(identified, identified)] / np.outer(lengths, lengths))
    null_space = axes[:, values < _DEPENDENT]
    involved = np.linalg.norm(null_space, axis=1) > _INVOLVED
    names = [model.parameters.labels[index] for index in np.flatnonzero(identified)[involved]]
    rank = int(np.sum(values >= _DEPENDENT))
    trade_offs = np.eye(len(identified))[:, identified] @ null_space
    return _RankTest(identified, rank, _trade_off_message(names, when) if names else None, trade_offs)


def _trade_off_message(names: list[str], when: str) -> str:
    listed = "; ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        listed += f"; and {len(names) - _MOST_NAMED} more"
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
