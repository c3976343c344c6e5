"""Responses outside their range, categories and their order, separation in each part, and parts at their limits."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from laws import LAWS, estimates, fitted_law
from numpy.testing import assert_allclose
from textbook import study

import sparselmm
from sparselmm import InputError

LABELS = np.array(["none", "mild", "bad", "awful"])


def with_arm(name):
    law, data, _ = fitted_law(name)
    return law, data.assign(arm=np.where(data.id % 3, "a", "b"))


def fit(name, change, terms="arm + (1 | id)", **options):
    law, data = with_arm(name)
    return law.fit(change(data), terms, **options)


def at_first(value, column="y"):
    return lambda data: data.assign(**{column: data[column].astype(float).mask(data.index == 0, value)})


def in_b(value, column="y"):
    return lambda data: data.assign(**{column: data[column].mask(data.arm == "b", value)})


def same(data):
    return data


@pytest.mark.parametrize(
    ("name", "change", "options", "message"),
    [
        ("gamma", at_first(0), {}, "'y' must be above zero"),
        ("beta", at_first(1), {}, "strictly between 0 and 1"),
        ("negative binomial 1", at_first(0.5), {}, "fractional"),
        ("beta-binomial", at_first(99), {}, "exceed the trials"),
        ("beta-binomial", lambda data: data.assign(n=1, y=1 * (data.y > 3)), {}, "single trial"),
        ("beta-binomial", same, {"trials": None}, "trials="),
        ("ordinal logit", lambda data: data.assign(y=LABELS[data.y.astype(int) - 1]), {}, "no evident order"),
        ("ordinal logit", lambda data: data.assign(y=data.w), {}, "300 categories"),
        ("ordinal logit", same, {"terms": "0 + (1 | id)"}, "intercept's place"),
        ("ordinal logit", same, {"dispersion": "~ x"}, "dispersion does not apply"),
        ("censored", at_first(2, "side"), {}, "not -1, 0 or 1"),
        ("censored", lambda data: data.assign(side=data.side != 0), {}, "which side"),
        ("censored", lambda data: data.assign(y=data.y.where(data.side == 0)), {}, "Record the limit"),
        ("censored, dispersion", lambda data: data.assign(side=-data.side), {}, "below a limit as -1"),
        ("censored", same, {"method": "reml"}, "does not apply with censored="),
        ("censored", same, {"residual": "ar1(w | id)"}, "does not apply with censored="),
        ("gamma", same, {"censored": "n"}, "censored does not apply"),
        ("gamma", same, {"hurdle": "~ 1"}, "hurdle does not apply"),
        ("inflated Poisson", same, {"hurdle": "~ 1"}, "Choose one"),
        ("inflated Poisson", same, {"zero_inflation": "~ (1 | id)"}, "fixed terms only"),
        ("inflated Poisson", same, {"dispersion": "~ x"}, "negative_binomial"),
        # Separation
        ("ordinal logit", in_b(4), {}, r"separation by 'arm\[T.b\]'"),
        (
            "ordinal probit",
            lambda data: data.assign(y=np.where(data.arm == "b", data.y.clip(3), data.y.clip(1, 3))),
            {},
            r"separation by 'arm\[T.b\]'",
        ),
        ("ordinal logit", lambda data: data.assign(y=data.id % 4), {}, "separation by id"),
        ("censored", lambda data: in_b(0)(in_b(-1, "side")(data)), {}, r"separation by 'arm\[T.b\]'"),
        ("Poisson hurdle", in_b(0), {"hurdle": "~ arm"}, r"In hurdle=.*'arm\[T.b\]'"),
        ("Poisson hurdle", in_b(0), {}, r"Beyond the hurdle.*'arm\[T.b\]'"),
        ("Poisson hurdle", in_b(1), {}, r"separation by 'arm\[T.b\]'"),
        ("inflated Poisson", in_b(0), {"zero_inflation": "~ arm"}, r"In zero_inflation=.*'arm\[T.b\]'"),
        ("gamma", in_b(2.0), {"dispersion": "~ arm", "terms": "arm"}, r"In dispersion=, 'arm\[T.b\]'"),
    ],
)
def test_refusals(name, change, options, message):
    with pytest.raises(InputError, match=message):
        fit(name, change, **options)


@pytest.mark.parametrize(
    "relabelled",
    [
        lambda codes: 10 * codes - 15,
        lambda codes: np.char.add("grade ", (codes * 4).astype(str)),
        lambda codes: pd.Categorical.from_codes(codes, LABELS, ordered=True),
    ],
)
def test_only_the_order_of_the_categories_counts(relabelled):
    law, data, expected = fitted_law("ordinal logit")
    assert_allclose(estimates(law.fit(data.assign(y=relabelled(data.y.to_numpy(int) - 1)))), estimates(expected))


def test_a_category_that_nobody_has_is_dropped_and_named():
    law, data, expected = fitted_law("ordinal logit")
    scale = ["none", "faint", "mild", "bad", "awful", "fatal"]
    rows = pl.from_pandas(data).with_columns(y=pl.Series(LABELS[data.y.to_numpy(int) - 1], dtype=pl.Enum(scale)))
    found = law.fit(rows)
    assert_allclose(estimates(found), estimates(expected))
    assert found.thresholds().threshold.values.tolist() == ["none|mild", "mild|bad", "bad|awful"]
    assert "since no row has it: 'faint', 'fatal'" in str(found)


def test_two_categories_are_a_binary_fit():
    data = study("logit")
    ordinal, binary = (sparselmm.fit("y ~ x + (1 | id)", data, family=family) for family in ("ordinal", "binomial"))
    assert ordinal.loglik == pytest.approx(binary.loglik, abs=1e-7)
    assert_allclose([-ordinal.thresholds().estimate[0], ordinal.coef[0]], binary.coef, atol=1e-5)
    assert_allclose(ordinal.anova().p_value, binary.anova().p_value, rtol=1e-3)
    assert_allclose(ordinal.contrast([1.0]).std_error, binary.fixed_effects().std_error[1], rtol=1e-4)


@pytest.mark.parametrize("option", ["zero_inflation", "hurdle"])
@pytest.mark.parametrize("terms", ["~ 1", "~ x"])
def test_with_no_zeros_their_share_goes_to_nothing(option, terms):
    data = study("poisson", intercept=5, sd=0.3)
    plain = sparselmm.fit("y ~ x + (1 | id)", data, family="poisson")
    found = sparselmm.fit("y ~ x + (1 | id)", data, family="poisson", **{option: terms})
    assert found.loglik == pytest.approx(plain.loglik, abs=1e-5)
    xr.testing.assert_allclose(found.fixed_effects().std_error, plain.fixed_effects().std_error, rtol=1e-3)
    assert "goes to nothing" in " ".join(str(found).split())


def test_with_too_few_zeros_the_inflation_goes_to_nothing():
    data = study("poisson", subjects=60)
    data["y"] = data.y.mask((data.y == 0) & (data.index % 3 == 0), 1)
    plain = sparselmm.fit("y ~ x + (1 | id)", data, family="poisson")
    found = sparselmm.fit("y ~ x + (1 | id)", data, family="poisson", zero_inflation="~ 1")
    assert_allclose(found.coef, plain.coef, atol=1e-4)
    assert "goes to nothing" in " ".join(str(found).split())
    assert sparselmm.compare(plain, found).reference[1] == "½χ²(0) + ½χ²(1)"


@pytest.mark.parametrize(
    ("family", "simpler", "options", "limit"),
    [("beta_binomial", "binomial", {"trials": "n"}, np.inf), ("negative_binomial_1", "poisson", {}, 0)],
)
def test_too_little_variation_gives_the_simpler_family(family, simpler, options, limit):
    data = study("logit", trials=9).assign(y=lambda rows: 3 + rows.id % 3 + (rows.x > 0))
    found, plain = (sparselmm.fit("y ~ x + (1 | id)", data, family=one, **options) for one in (family, simpler))
    assert found.covariance_parameters().estimate[-1] == limit
    assert found.loglik == pytest.approx(plain.loglik, abs=1e-7)
    assert np.isfinite(found.residuals("quantile")).all()


def test_nothing_censored_is_the_gaussian_fit():
    data = LAWS["censored"].study(others=0.5).assign(side=0)
    formula = "y ~ x + (1 | id) + (1 | rater)"
    censored, plain = sparselmm.fit(formula, data, censored="side"), sparselmm.fit(formula, data, method="ml")
    assert censored.loglik == pytest.approx(plain.loglik, abs=1e-6)
    assert_allclose(censored.coef, plain.coef, atol=1e-5)


def test_compare_knows_which_parts_are_nested():
    law, data, _ = fitted_law("inflated negative binomial, dispersion")

    def reference(smaller, larger):
        blank = {"zero_inflation": None, "dispersion": None}
        return sparselmm.compare(*(law.fit(data, **blank | options) for options in (smaller, larger))).reference[1]

    assert reference({}, {"dispersion": "~ w"}) == "χ²(1)"
    assert reference({"hurdle": "~ x"}, {"hurdle": "~ x + w"}) == "χ²(1)"
    assert reference({"hurdle": "~ x"}, {"hurdle": "~ n + w"}) == "not nested"
    assert reference({}, {"hurdle": "~ 1"}) == "not nested"
    assert reference({"family": "negative_binomial_1"}, {"dispersion": "~ w"}) == "not nested"


@pytest.mark.parametrize("family", ["negative_binomial_1", "beta_binomial"])
def test_counts_beyond_a_hurdle_whose_mean_goes_to_zero(family):
    """Mostly ones and a long tail are fitted best by the logarithmic series, which is the limit at a mean of zero."""
    ordinary, skewed = [0, 0, 2, 3, 4, 5, 6, 7, 9, 12, 1, 16], [0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 2, 30]
    options = {"family": family, "hurdle": "~ 1"} | ({"trials": "n"} if family == "beta_binomial" else {})
    data = pd.DataFrame({"arm": np.repeat(["a", "b"], 36), "y": 3 * ordinary + 3 * skewed, "n": 40})
    with pytest.raises(InputError, match="fitted best as the mean of some rows goes to zero"):
        sparselmm.fit("y ~ arm", data, **options)
    assert sparselmm.fit("y ~ arm", data.assign(y=6 * ordinary), **options).coef[1] == pytest.approx(0, abs=1e-5)


def test_tiny_exposures_beyond_a_hurdle_are_no_runaway():
    """Only three ones at tiny exposures inform the slope. Each costs half its mean, so −e⁻ᵇ + eᵇ + 2e²ᵇ = 0."""
    data = {"y": [0, 1, 2, 3, 4, 2] * 5 + [1, 1, 1], "x": [0] * 30 + [-1, 1, 2], "e": [1] * 30 + [1e-6] * 3}
    fit = sparselmm.fit("y ~ x + offset(log(e))", data, family="poisson", hurdle="~ 1")
    assert np.polyval([2, 1, 0, -1], np.exp(fit.coef[1].item())) == pytest.approx(0, abs=1e-3)
