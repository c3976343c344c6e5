"""Matrices and pedigrees as users have them, and what is refused."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from level_models import ANIMALS, MODELS, TREE, A, W, family_tree, fitted, labelled, relationships
from numpy.testing import assert_allclose
from scipy import sparse

import sparselmm
from sparselmm.covariance import Known, Pedigree, Points
from sparselmm.linalg import resources

DATA = MODELS["pedigree"].data()
NUMBERS = {name: number + 1 for number, name in enumerate(ANIMALS)}


def loglik(term, data=DATA, **context):
    return sparselmm.fit(f"y ~ x + (1 | {term})", data, context=context).loglik


def implied(tree, labels):
    points = Points(np.zeros((1, len(labels), 1)), np.arange(len(labels))[None], np.array(labels, object))
    return Pedigree(parents=tree, variance=1).covariance(points)[0]


@pytest.mark.parametrize("seed", range(4))
def test_a_pedigree_gives_the_tabular_relationships(seed):
    tree = family_tree(90, 3 + seed, seed)
    expected = relationships(tree)
    assert expected.values.diagonal().max() > 1.3
    assert_allclose(implied(tree.sample(frac=1, random_state=seed), list(tree.animal)), expected, atol=1e-10)


@pytest.mark.parametrize(
    "tree",
    [
        TREE[6:],  # a parent with no row is a founder
        pd.concat([TREE, TREE[10:20]]),
        TREE.fillna("0"),
        TREE.fillna(""),
        TREE.fillna("NA")[6:],
        TREE.astype("category"),
        pl.DataFrame({name: [None if pd.isna(one) else one for one in column] for name, column in TREE.items()}),
    ],
)
def test_ways_to_write_a_pedigree(tree):
    assert_allclose(implied(tree, ANIMALS[6:]), A.values[6:, 6:], atol=1e-12)


def test_labels_match_whatever_their_type():
    expected, numbered = fitted("pedigree")[2].loglik, DATA.assign(animal=DATA.animal.map(NUMBERS))
    tree = TREE.apply(lambda column: column.map(NUMBERS))  # floats where a parent is missing
    from_file = A.rename(index=NUMBERS, columns=lambda name: str(NUMBERS[name]))
    fit = sparselmm.fit("y ~ x + (1 | pedigree(animal, parents=tree))", numbered, context={"tree": tree})
    assert fit.loglik == pytest.approx(expected)
    assert sorted(fit.random_effects().animal.values) == list(range(1, 41))
    assert loglik("pedigree(animal, parents=T)", numbered, T=tree.fillna(0)) == pytest.approx(expected)
    assert loglik("known(animal, covariance=K)", numbered, K=from_file) == pytest.approx(expected)
    for matrix in (xr.DataArray(A.values, {"one": ANIMALS, "other": ANIMALS}), (sparse.coo_matrix(A.values), ANIMALS)):
        assert loglik("known(animal, covariance=K)", K=matrix) == pytest.approx(expected)


def test_names_come_from_the_context_and_then_from_the_caller():
    kinship = A.copy()
    fit = sparselmm.fit("y ~ x + (1 | known(animal, covariance=kinship))", DATA)
    assert fit.loglik == pytest.approx(fitted("pedigree")[2].loglik)
    pd.testing.assert_frame_equal(kinship, A)
    kinship.iloc[:] = np.eye(40)  # the fit has its own copy
    assert_allclose(fit.predict(DATA).estimate, fitted("pedigree")[2].fitted(), atol=1e-5)
    overridden = sparselmm.fit("y ~ x + (1 | known(animal, covariance=kinship))", DATA, context={"kinship": A})
    assert overridden.loglik == pytest.approx(fit.loglik)


def test_a_structure_with_its_matrix_can_be_an_object():
    data = DATA.drop_duplicates("animal")
    by_text = sparselmm.fit("y ~ x", data, residual="known(animal, covariance=A)")
    assert sparselmm.fit("y ~ x", data, residual=Known(covariance=A).on("animal")).loglik == by_text.loglik
    assert "known(animal, covariance=A)" in str(by_text)


def test_times_that_differ_by_rounding_are_one_level():
    data = MODELS["ar1 with slopes"].data()
    rounded = data.assign(day=np.where(data.index % 2, data.day * 0.1, data.day / 10))
    assert loglik("spatial_power(day | id)", rounded) == pytest.approx(loglik("spatial_power(day | id)", data))


def changed(table, row, column, value):
    table = table.copy()
    table.loc[row, column] = value
    return table


def island():
    return labelled(W.values * np.outer(np.arange(40) != 7, np.arange(40) != 7))


@pytest.mark.parametrize(
    ("term", "given", "message"),
    [
        ("known(animal, covariance=M)", A.iloc[:30, :30], "labels 'a30'.*which the matrix lacks"),
        ("known(animal, precision=M)", A.iloc[:30, :30], "which the matrix lacks"),
        ("known(animal, covariance=M)", A.rename(index={"a01": "a00"}), "'a00' are repeated"),
        ("known(animal, covariance=M)", A.rename(index={"a01": "b"}), "only one side"),
        ("known(animal, covariance=M)", A.values, "ndarray has no labels"),
        ("known(animal, covariance=M)", sparse.csr_array(A.values), "has no labels"),
        ("known(animal, covariance=M)", pd.DataFrame(A.values), "has no labels"),
        ("known(animal, covariance=M)", xr.DataArray(A.values), "has no labels"),
        ("known(animal, covariance=M)", changed(A, "a03", "a09", 0.77), r"not symmetric.*a03, a09"),
        ("known(animal, covariance=M)", changed(A, "a03", "a03", np.nan), "missing or infinite"),
        ("known(animal, covariance=M)", W + np.eye(40), "indefinite"),
        ("known(animal, covariance=M)", (sparse.csr_array(W + np.eye(40)), ANIMALS), "indefinite"),
        ("known(animal, precision=M)", np.diag(W.sum()) - W, "indefinite or singular"),
        ("known(animal, covariance=M, precision=M)", A, "either covariance= or precision="),
        ("known(animal, covariance=misspelt)", A, "no variable named 'misspelt'"),
        ("known(animal, covariance=M, heterogeneous=True)", A, "cannot have a parameter for each"),
        ("known(animal, covariance=M, neighbours=5)", A, "no distances"),
        ("known(covariance=M)", A, "column of labels"),
        ("pedigree(animal)", TREE, "needs a table"),
        ("pedigree(animal, parents=M)", TREE[:30], "which the pedigree lacks"),
        ("pedigree(animal, parents=M)", changed(TREE, 2, "sire", "a39"), "has a loop.*'a02'"),
        ("pedigree(animal, parents=M)", changed(TREE, 20, "dam", "a20"), "has a loop: each of 'a20' is"),
        ("pedigree(animal, parents=M)", pd.concat([TREE, TREE[9:10].assign(dam=None)]), "'a09' twice"),
        ("pedigree(animal, parents=M)", TREE.assign(sex="F"), "just three"),
        ("pedigree(animal, parents=M)", TREE[6:].fillna("0"), "parent 0 has no row"),
        ("pedigree(animal, parents=M)", changed(TREE, 20, "dam", "A12"), "parents 'A12' have no rows"),
        ("pedigree(animal, M)", TREE, r"write pedigree\(animal, parents=M\)"),
        ("pedigre(animal)", None, "Did you mean 'pedigree'"),
        ("exp(east, north)", None, "too many arguments.*exponential"),
        ("ar1(day), by=arm", None, "correlated across strata|changes inside"),
        ("car(animal, adjacency=M)", island(), "'a07' have no neighbours"),
        ("car(animal, adjacency=M)", W + np.eye(40), "their own neighbours"),
        ("car(animal, adjacency=M)", -W, "negative entries"),
        ("car(animal, adjacency=M)", W / W.sum(), "not symmetric"),
        ("exponential(east, north, neighbours=0)", None, "whole number from 1"),
        ("exponential(east, neighbours=3) + ar1(day)", None, "would not hold"),
        ("ar2(day | id)", None, "No covariance structure is named 'ar2'"),
        ("independent()", None, "columns that make its levels"),
    ],
)
def test_refusals(term, given, message):
    with pytest.raises(sparselmm.InputError, match=message):
        loglik(term, M=given)


def test_a_new_label_that_the_matrix_lacks_is_refused():
    for name in ("pedigree", "known with slopes"):
        with pytest.raises(sparselmm.InputError, match="'stray', which"):
            fitted(name)[2].predict(DATA.head(1).assign(animal="stray"))


def test_a_factor_that_is_too_large_is_refused_before_it_is_made(monkeypatch):
    monkeypatch.setattr(resources, "memory_limit", lambda: 2**28)
    east, north, y = np.random.default_rng(0).random((3, 20_000))
    with pytest.raises(sparselmm.InputError, match=r"20,000 correlated levels.*GiB.*neighbours=20"):
        sparselmm.fit("y ~ 1 + (1 | exponential(east, north))", {"east": east, "north": north, "y": y})


def test_a_setting_is_prepared_once_and_by_replace_too():
    assert_allclose(Known(covariance=A).replace(covariance=2 * A).matrix.values, 2 * A)

    @sparselmm.register("test_halved")
    class Halved(sparselmm.covariance.AR1):
        scale = sparselmm.covariance.Setting(prepare=lambda given: given / 2)

        def covariance(self, points):
            return self.scale * super().covariance(points)

    data = DATA.drop_duplicates(["id", "day"])
    held = 'day | id, by=arm, rho=0.3, variance={"A": 2, "B": 3}'
    own, plain = (
        sparselmm.fit("y ~ x", data, residual=one) for one in (f"test_halved({held}, scale=2)", f"ar1({held})")
    )
    assert own.loglik == pytest.approx(plain.loglik)


def test_the_advice_holds_a_parameter_of_k():
    data = MODELS["a nugget"].data().drop_duplicates(["id", "day"])
    with pytest.raises(sparselmm.IdentifiabilityError, match=r"write `ar1\(day \| id, nugget=0\)` after the bar"):
        loglik("ar1(day | id, nugget=True)", data)
    assert loglik("ar1(day | id, nugget=0)", data) == pytest.approx(loglik("ar1(day | id)", data), abs=1e-6)


def test_a_g_for_each_stratum_is_a_k_for_each_with_one_correlation():
    data = MODELS["ar1 by arm"].data()
    assert loglik("ar1(day | id, rho=0.5), by=arm", data) == pytest.approx(
        loglik("ar1(day | id, rho=0.5, by=arm)", data)
    )


def test_few_relatives_are_enough_to_tell_a_pedigree_from_independent_levels():
    tree = pd.DataFrame({"animal": np.arange(1, 4001), "sire": np.arange(4000) // 2 + 5000, "dam": None})
    random = np.random.default_rng(0)
    data = pd.DataFrame({"animal": np.repeat(tree.animal, 2), "x": random.normal(size=8000)}).reset_index(drop=True)
    data["animal"] = random.permutation(tree.animal)[data.animal - 1]
    data["y"] = random.normal(size=8000) + random.normal(size=4001)[data.animal]
    plain = sparselmm.fit("y ~ 1 + (1 | animal)", data, method="ml")
    related = sparselmm.fit("y ~ x + (1 | pedigree(animal, parents=tree))", data, method="ml")
    assert np.isnan(sparselmm.compare(plain, related).p_value[1])
