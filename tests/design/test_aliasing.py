import numpy as np
import pytest
from design.summaries import metadata_of, summary_of
from numpy.testing import assert_allclose

from sparselmm.errors import InputError


def test_the_r_factor_is_the_cholesky_factor_of_the_cross_products():
    x, z, y = np.random.default_rng(0).normal(3, 1, size=(3, 30_000))  # several chunks
    metadata = metadata_of("y ~ x + I(2 * x) + z + offset(z)", {"x": x, "z": z, "y": y})
    stacked = np.column_stack([np.ones_like(x), x, z, y - z])
    assert_allclose(metadata.r_factor, np.linalg.cholesky(stacked.T @ stacked).T, rtol=1e-9)


def test_the_later_column_is_dropped_and_named(cohort):
    data = cohort.assign(zero=0.0, same=0.1, hours=24 * cohort.x + 5)
    metadata = metadata_of("y ~ zero + x + same + hours + week", data)
    assert metadata.columns == ("Intercept", "x", "week")
    assert metadata.aliased == ("zero", "same", "hours")
    assert metadata.specification.row_space.columns == ("Intercept", "zero", "x", "same", "hours", "week")
    relations = [[0, 1, 0, 0, 0, 0], [-0.1, 0, 0, 1, 0, 0], [-5, 0, -24, 0, 1, 0]]
    assert_allclose(metadata.specification.row_space.null_space.T, relations, atol=1e-12)


def test_an_empty_cell_is_aliased(cohort):
    assert metadata_of("y ~ arm * visit", cohort.query("arm == 'A' or visit != 'V3'")).aliased == (
        "arm[T.B]:visit[T.V3]",
    )


@pytest.mark.parametrize("constant", ["1", "0 + arm"])
def test_far_origins_survive_and_their_rounded_copies_do_not(cohort, constant):
    seconds = 63_000_000_000 + 60 * cohort.x
    data = cohort.assign(seconds=seconds, days=seconds / 86_400, since=seconds / 7 - 9e9, year=2019 + cohort.id % 3)
    metadata = metadata_of(f"y ~ {constant} + seconds + days + since + year + I(year**2)", data)
    assert metadata.aliased == ("days", "since")


@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1e8, 0), (1, 1e9)])
def test_the_responses_units_do_not_matter(cohort, scale, shift):
    residuals = cohort.y - np.polyval(np.polyfit(cohort.x, cohort.y, 1), cohort.x)
    metadata = metadata_of("y ~ x", cohort.assign(y=scale * cohort.y + shift))
    assert_allclose(metadata.r_factor[-1, -1], scale * np.linalg.norm(residuals), rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.assign(y=0.1), "constant"),
        (lambda d: d.assign(y=d.x / 3 - d.week), "exactly"),
        (lambda d: d.assign(y=d.x / 3 + 1e9), "exactly"),
        (lambda d: d[:3], "more rows than columns"),
        (lambda d: d[:1], "more rows than columns"),
    ],
)
def test_nothing_left_to_fit(cohort, change, message):
    with pytest.raises(InputError, match=message):
        summary_of("y ~ x + week", change(cohort))
