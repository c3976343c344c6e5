"""Holding one element of an array, or one stratum's value."""

import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import sparselmm
from sparselmm import IdentifiabilityError, InputError

REPLICATE = "y ~ sequence + factor(period) + trt + (0 + trt | id)"


@pytest.fixture(scope="module")
def partial():
    """A partial replicate design."""
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"id": np.repeat(range(36), 3), "period": np.tile(range(3), 36)})
    rows["sequence"] = np.array(["TRR", "RTR", "RRT"])[rows.id % 3]
    rows["trt"] = np.where(rows.period == rows.id % 3, "T", "R")
    noise = np.where(rows.trt == "T", 0.4, 0.25) * random.normal(size=len(rows))
    return rows.assign(y=0.5 * random.normal(size=36)[rows.id] + noise)


@pytest.mark.parametrize(
    ("residual", "name", "place", "whole"),
    [
        ("diagonal(age, {})", "variance", 1, "variance={10: %r}"),
        ("ar1(factor(age) | Subject, heterogeneous=True, {})", "variance", 0, 'variance={"8": %r}'),
        ("antedependence(age | Subject, {})", "rho", 1, 'rho={"10, 12": %r}'),
        ("factor_analytic(age | Subject, {})", "variance", 2, "variance={12.0: %r}"),
    ],
)
def test_holding_at_a_profile_limit_loses_the_cut(teeth, residual, name, place, whole):
    free = sparselmm.fit("distance ~ age", teeth, residual=residual.format(""))
    table = free.covariance_parameters(interval="profile")
    label = [label for label in table["parameter"].values if f": {name}[" in label][place]
    limit = table["upper"].sel(parameter=label).item()
    held = sparselmm.fit("distance ~ age", teeth, residual=residual.format(whole % limit))
    assert 2 * (free.loglik - held.loglik) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=2e-3)
    assert held.n_covariance_parameters == free.n_covariance_parameters - 1
    assert getattr(held.residual_structure, name)[place] == limit
    assert label not in held.covariance_parameters()["parameter"]
    assert sparselmm.compare(held, free)["p_value"].values[-1] == pytest.approx(0.05, abs=1e-3)


def test_the_others_have_their_own_estimates_and_profiles(teeth, tmp_path):
    """With a mean and a variance for each age, the ages do not bear on each other."""
    free, held = (
        sparselmm.fit("distance ~ factor(age)", teeth, residual=f"diagonal(age{values})")
        for values in ("", ", variance={10: 1}")
    )
    expected = teeth.groupby("age").distance.var().where(lambda variances: variances.index != 10, 1)
    assert_allclose(held.residual_structure.variance, expected, rtol=1e-6)
    profiles = [fit.covariance_parameters(interval="profile")[["lower", "upper"]] for fit in (free, held)]
    xr.testing.assert_allclose(profiles[0].isel(parameter=[0, 2, 3]), profiles[1], rtol=1e-4)
    held.save(tmp_path / "fit.nc")
    loaded = sparselmm.load(tmp_path / "fit.nc", data=teeth)
    assert "diagonal(age, variance={10: 1})" in repr(loaded)
    assert_allclose(loaded.residual_structure.variance, expected, rtol=1e-6)


def test_strata_and_their_elements(teeth):
    residual = 'diagonal(age, by=Sex, variance={"Female": {8: 1}})'
    fit = sparselmm.fit("distance ~ factor(age) * Sex", teeth, residual=residual)
    expected = teeth.groupby(["Sex", "age"]).distance.var()
    assert_allclose(fit.residual_structure["Male"].variance, expected["Male"], rtol=1e-5)
    assert_allclose(fit.residual_structure["Female"].variance, [1, *expected["Female"].iloc[1:]], rtol=1e-5)


@pytest.mark.parametrize("key", ["T", "trt[T]"])
def test_one_of_g(partial, key):
    fit = sparselmm.fit(f'y ~ trt + diagonal(0 + trt | id, variance={{"{key}": 0.125}})', partial)
    assert fit.random_covariance().sel(term="trt[T]", term_2="trt[T]") == pytest.approx(0.125)
    assert fit.n_covariance_parameters == 2


def test_a_held_variance_sets_the_scale_of_a_later_factor(teeth):
    plain, held = (
        sparselmm.fit("distance ~ age", teeth, residual=f"independent() * diagonal(age{values})")
        for values in ("", ", variance={12: 2}")
    )
    assert held.loglik == pytest.approx(plain.loglik)


def test_a_partial_replicate_design(partial, tmp_path):
    with pytest.raises(IdentifiabilityError, match=r'variance=\{"T": ') as refusal:
        sparselmm.fit(REPLICATE, partial, residual="independent(by=trt)")
    fit = sparselmm.fit(REPLICATE, partial, residual=re.search(r"residual='(.*)'", str(refusal.value))[1])
    other = sparselmm.fit(REPLICATE, partial, residual='diagonal(trt, variance={"T": 0.01})')
    assert other.loglik == pytest.approx(fit.loglik, abs=1e-7)

    # The classical analysis of each subject's T less the mean of R is exact, on 33 degrees of freedom.
    means = partial.pivot_table("y", ["sequence", "id"], "trt")
    differences = (means["T"] - means["R"]).groupby("sequence")
    for df in ("satterthwaite", "kenward_roger"):
        row = fit.fixed_effects(df=df).sel(term="trt[T.T]")
        assert row["estimate"] == pytest.approx(differences.mean().mean(), rel=1e-6)
        assert row["std_error"] == pytest.approx(np.sqrt(differences.var().mean() / 36), rel=0.03)
        assert 32 < row["df"] < 36
    fit.save(tmp_path / "fit.nc")
    assert sparselmm.load(tmp_path / "fit.nc").residual_structure["T"].variance == fit.residual_structure["T"].variance


@pytest.mark.parametrize(
    ("term", "residual"),
    [
        ("(1 | Subject{})", "compound_symmetry(1 | Subject)"),
        ("(0 + age | Subject{})", "compound_symmetry(1 | Subject) + independent()"),
        ("(0 + age | Subject{})", "toeplitz(age | Subject, nugget=True)"),
        ("(1 | Subject{})", "unstructured(age | Subject)"),
        ("(1 | Subject{})", "compound_symmetry(1 | Subject, by=Sex) + independent(by=Sex)"),
        ("(1 | Subject, by=Sex{})", "toeplitz(age | Subject, by=Sex)"),
        ("(0 + factor(age) | Subject{})", "diagonal(age, variance={8: 0.01})"),
    ],
)
def test_the_spelling_in_an_error_gives_a_fit(teeth, term, residual):
    with pytest.raises(IdentifiabilityError) as refusal:
        sparselmm.fit(f"distance ~ age + {term.format('')}", teeth, residual=residual)
    of_r, of_g = (re.search(pattern, str(refusal.value)) for pattern in (r"residual='(.*?)'", r"`(.*?)`"))
    formula = f"distance ~ age + {term.format(f', {of_g[1]}' if of_g else '')}"
    assert sparselmm.fit(formula, teeth, residual=of_r[1] if of_r else residual).converged


@pytest.mark.parametrize(
    ("residual", "message"),
    [
        ("diagonal(age, variance={9: 1})", "no element 9.*'8', '10'"),
        ('diagonal(age, variance={8: 1, "8": 2})', "Give it once"),
        ("diagonal(age, variance={8: -1})", "outside its range"),
        ("diagonal(age, variance={8: [1, 2]})", "one number"),
        ('diagonal(age, variance={8: "a"})', "must be a number"),
        ('independent(by=Sex, variance={"Boy": 1})', "no stratum 'Boy'"),
        ('independent(variance={"Male": 1})', "add by="),
        ("unstructured(age | Subject, matrix={8: 1})", "heterogeneous=True"),
        ("toeplitz(age | Subject, rho={2: 0.5})", "Give all of them"),
    ],
)
def test_refusals(teeth, residual, message):
    with pytest.raises(InputError, match=message):
        sparselmm.fit("distance ~ age", teeth, residual=residual)
