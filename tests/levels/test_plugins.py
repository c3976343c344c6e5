"""Users' structures can do all that the built-in ones over labels do."""

import numpy as np
import pandas as pd
import pytest
from level_models import (
    ANIMALS,
    MODELS,
    TREE,
    A,
    Q,
    W,
    among,
    apart,
    derivatives,
    estimates,
    fitted,
    gls,
    labelled,
    same,
)
from scipy import sparse

import sparselmm
from sparselmm.covariance import (
    CAR,
    CovarianceStructure,
    Covariate,
    Interval,
    Known,
    LabelledMatrix,
    Length,
    Pedigree,
    PrecisionStructure,
    Real,
    Setting,
    Variance,
)


@sparselmm.register("test_kinship")
class Kinship(CovarianceStructure):
    variance = Variance()
    table = Setting()

    def covariance(self, points):
        return self.variance * np.array([self.table.loc[block, block].to_numpy() for block in points.label])


@sparselmm.register("test_pagel")
class Pagel(CovarianceStructure):
    variance = Variance()
    signal = Interval(0, 1)
    tree = Setting(prepare=LabelledMatrix)

    def covariance(self, points):
        return self.variance * self.tree.at(points.label) * np.where(points.identity, 1, self.signal)


@sparselmm.register("test_leroux")
class Leroux(PrecisionStructure):
    variance = Variance()
    share = Interval(0, 0.999)
    adjacency = Setting(prepare=LabelledMatrix)

    def precision(self):
        weights = sparse.csr_array(self.adjacency.values)
        return (
            sparse.diags_array(self.share * weights.sum(axis=1) + 1 - self.share) - self.share * weights
        ) / self.variance


@sparselmm.register("test_scaled")
class Scaled(CovarianceStructure):
    variance = Variance()
    range = Length()
    growth = Real()
    size = Covariate()

    def covariance(self, points):
        scales = np.exp(self.growth * points.covariates["size"])
        return self.variance * scales[:, :, None] * scales[:, None] * np.exp(-points.distance / self.range)


@sparselmm.register("test_globe")
class Globe(CovarianceStructure):
    variance = Variance()
    range = Length()
    positional = True

    def covariance(self, points):
        return self.variance * np.exp(-arcs(*np.moveaxis(points.coordinates, -1, 0)) / self.range)


def arcs(longitude, latitude):
    east, north = np.radians(longitude), np.radians(latitude)
    points = np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], axis=-1)
    return np.degrees(
        2 * np.arcsin((np.linalg.norm(points[..., None, :] - points[..., None, :, :], axis=-1) / 2).clip(max=1))
    )


def assert_is_the_maximum(fit, data, v):
    found = estimates(fit)
    assert fit.loglik == pytest.approx(gls(v(found), data)[0], abs=1e-7)
    gradient = derivatives(lambda p: gls(v(p), data)[0], found)
    assert np.abs(gradient * fit.covariance_parameters().std_error.values).max() < 1e-3


def test_a_plug_in_sees_the_users_labels():
    _, data, fit = fitted("pedigree")
    own = sparselmm.fit("y ~ x + (1 | test_kinship(animal, table=A))", data, context={"A": A.iloc[::-1]})
    assert own.loglik == pytest.approx(fit.loglik)
    assert own.icc().item() == pytest.approx(fit.icc().item(), rel=1e-4)


def test_a_plug_in_with_a_matrix_and_a_parameter():
    data = MODELS["pedigree"].data().drop_duplicates("animal")
    fit = sparselmm.fit("y ~ x", data, residual="test_pagel(animal, tree=A)", context={"A": A})
    assert_is_the_maximum(fit, data, lambda p: p[0] * among(A, data) * np.where(np.eye(len(data)), 1, p[1]))


def test_a_plug_in_gives_a_sparse_precision():
    data = MODELS["car"].data(1)
    fit = sparselmm.fit("y ~ x + (1 | test_leroux(animal, adjacency=W))", data, context={"W": W})

    def v(p):
        k = labelled(np.linalg.inv(p[1] * (np.diag(W.sum()) - W.values) + (1 - p[1]) * np.eye(40)))
        return p[0] * among(k, data) + p[2] * np.eye(len(data))

    assert_is_the_maximum(fit, data, v)
    assert sorted(fit.random_effects().animal.values) == ANIMALS


@pytest.mark.parametrize("as_k", [False, True])
def test_a_plug_in_reads_a_covariate_beside_a_time(as_k):
    data = MODELS["beside serial errors"].data().assign(week=np.arange(150) // 12, id=np.arange(150) % 12)
    data["dose"] = np.arange(150) % 5 / 4  # subjects with the same weeks have other doses
    data["y"] += 3 * np.sin(data.week / 2 + data.id) * np.exp(data.dose)
    structure = "test_scaled(week | id, size=dose)"
    call = (
        {"formula": f"y ~ x + (1 | {structure})"}
        if as_k
        else {"formula": "y ~ x", "residual": f"{structure} + independent(variance=1)"}
    )
    fit = sparselmm.fit(data=data, **call | ({"residual": "independent(variance=1)"} if as_k else {}))

    def v(p):
        scales = np.exp(p[2] * data.dose.values)
        return p[0] * np.outer(scales, scales) * same(data, "id") * np.exp(-apart(data, "week") / p[1]) + np.eye(150)

    assert_is_the_maximum(fit, data, v)


def test_a_plug_in_depends_on_position():
    data = MODELS["all neighbours"].data().eval("lon = 100 * east - 50").eval("lat = -80 * north")
    fit = sparselmm.fit("y ~ x + (1 | test_globe(lon, lat))", data)
    assert_is_the_maximum(
        fit, data, lambda p: p[0] * np.exp(-arcs(data.lon, data.lat) / p[1]) + p[2] * np.eye(len(data))
    )


def test_g_takes_a_matrix_over_its_effects(tmp_path):
    data = MODELS["pedigree"].data()
    context = {"S": pd.DataFrame([[3.0, 1], [1, 2]], ["B", "A"], ["B", "A"])}
    fit = sparselmm.fit("y ~ x + known(0 + arm | animal, covariance=S)", data, context=context)
    assert np.allclose(fit.random_covariance() / estimates(fit)[0], [[2, 1], [1, 3]])


@pytest.mark.parametrize(
    "structure",
    [
        Known(covariance=A),
        Known(precision=Q),
        Pedigree(parents=TREE),
        CAR(adjacency=W),
        Pagel(tree=A),
        Leroux(adjacency=W),
        Scaled,
    ],
    ids=str,
)
def test_check_structure_passes(structure):
    sparselmm.check_structure(structure)


def test_check_structure_finds_faults():
    class Lopsided(Leroux):
        def precision(self):
            return sparse.tril(super().precision())

    class Indefinite(Leroux):
        share = Interval(0, 3, 0.5)

    class Undeclared(Globe):
        positional = False

    sparselmm.check_structure(Globe, dimensions=2)
    faulty = {
        "not symmetric": Lopsided(adjacency=W),
        "not positive definite": Indefinite(adjacency=W),
        "`labels` property": Kinship(table=A),
        "positional = True": Undeclared(),
    }
    for message, structure in faulty.items():
        with pytest.raises(sparselmm.InputError, match=message):
            sparselmm.check_structure(structure, dimensions=2 if isinstance(structure, Globe) else 1)
