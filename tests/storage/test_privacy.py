"""No subject's label or value reaches a file."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from storage.saved import assert_alike, reloaded, trial

import sparselmm

DATA = trial().assign(id=lambda data: pd.Categorical(data.id), sample=lambda data: "tube" + data.index.astype(str))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ arm + age + years + (1 + years | site:id)", {"covariance": "jackknife", "dispersion": "~ w"}),
        ("y ~ center(age) + (1 | id)", {"residual": ["compound_symmetry(1 | id)", "spatial_power(years | id)"]}),
        ("y ~ arm", {"residual": "compound_symmetry(years | id)", "weights": "w"}),
        ("y ~ arm", {"residual": "compound_symmetry(sample | id)"}),
        ("count ~ years + offset(log(w)) + (1 | id)", {"family": "poisson"}),
    ],
)
def test_the_bytes_and_the_arrays_show_no_subject(formula, options, tmp_path):
    fit = sparselmm.fit(formula, DATA, **options)
    loaded, path = reloaded(fit, tmp_path), tmp_path / "fit.nc"
    content, values = path.read_bytes(), DATA[["y", "years", "age", "w"]].values.ravel()
    assert b"patient" not in content and b"tube" not in content
    assert not [value for value in values if value.tobytes() in content or str(value)[:11].encode() in content]
    with xr.open_datatree(path, engine="h5netcdf") as tree:
        arrays = [array.values for node in tree.subtree for array in node.variables.values()]
    assert not {len(DATA), DATA.id.nunique()} & {size for array in arrays for size in array.shape}
    numbers = np.concatenate([array.ravel() for array in arrays if array.dtype.kind == "f"])
    assert not np.isclose(numbers[:, None], values, rtol=1e-10, atol=0).any()
    # The intervals take differences over a millionth of a standard error, which magnifies rounding.
    assert_alike(loaded, fit, lambda fit: fit.forecast(DATA[DATA.week == 4], DATA[DATA.week < 4]), rtol=1e-5)


@pytest.mark.parametrize(
    ("formula", "residual"),
    [
        ("y ~ id + years", "spatial_power(years | id)"),
        ("y ~ years + (1 | id)", "independent(by=id)"),
        ("y ~ years + (1 | id)", "diagonal(factor(id))"),
    ],
)
def test_a_model_with_a_parameter_for_each_subject_is_refused(formula, residual, tmp_path):
    fit = sparselmm.fit(formula, DATA[:15], residual=residual)
    with pytest.raises(sparselmm.InputError, match="taken to be the subjects, and a saved fit holds no subject"):
        fit.save(tmp_path / "fit.nc")
    assert not list(tmp_path.iterdir())


def people():
    """Twelve subjects in three sites, each seen four times, and columns that say who they are in other ways."""
    random, who, visit = np.random.default_rng(0), *np.divmod(np.arange(48), 4)
    names = np.array(["Ada", "Bo", "Cy", "Di", "Ed", "Flo", "Gus", "Hal", "Io", "Jo", "Kim", "Lu"])[who]
    data = pd.DataFrame({"id": [f"PAT{n:03}" for n in who], "number": 1000 + who, "name": names, "t": visit})
    return data.assign(
        y=random.normal(size=12)[who] + random.normal(size=48),
        x=random.normal(size=48),
        site=np.array(["north", "south", "west"])[who // 4],
        bed=np.array(list("pqrs"))[who % 4],
        eye=np.array(["left", "right"])[visit % 2],
        eye_id=2 * who + visit % 2,
        item=np.arange(48) % 16,
        row=np.arange(48),
        count=random.poisson(5, 48),
        namesakes=np.where(who == 1, "Ada", names),
        some_names=np.where(who < 5, names, "unknown"),
        flagged=np.where(who == 7, "see pat007", "rest"),
        rare=np.select([who == 0, who == 1], ["other", "unknown"], "usual"),
        tube=pd.Categorical(names + visit.astype(str), ordered=True),
    )


PEOPLE = people()
IDENTIFYING = [
    ("y ~ t + (1 | site/id)", {"dispersion": "~ id"}, "id"),
    ("y ~ name + (0 + t | id)", {}, "name"),
    ("y ~ namesakes + (0 + t | id)", {}, "namesakes"),
    ("y ~ some_names + (1 | id)", {}, "some_names"),
    ("y ~ flagged + (1 | id)", {}, "flagged"),
    ("y ~ factor(number) + (0 + t | id)", {}, "number"),
    ("y ~ I(name == 'Ada') + (1 | id)", {}, "name"),
    ("y ~ t + (1 | id)", {"dispersion": "~ I(name == 'Ada')"}, "name"),
    ("y ~ I(number == 1007) + (1 | number)", {}, "number"),
    ("y ~ 0 + site:bed + (0 + t | id)", {}, "site:bed"),
    ("y ~ t + (1 | id)", {"residual": "independent(by=name)"}, "name"),
    ("y ~ t", {"residual": "ar1(tube | id)"}, "tube"),
    ("y ~ t + (1 | id/eye)", {"dispersion": "~ name"}, "name"),
    ("y ~ t + (1 | id) + (1 | eye_id)", {"dispersion": "~ name"}, "name"),
    ("y ~ t + (1 | id) + (1 | eye_id)", {"dispersion": "~ id"}, "id"),
    ("y ~ name + (0 + t | id) + (1 | eye_id)", {}, "name"),
    ("y ~ t + (1 | id) + (1 | item)", {"dispersion": "~ name"}, "name"),
    ("count ~ name + (0 + t | id) + (1 | row)", {"family": "poisson"}, "name"),
    ("y ~ t + id", {"subject": "id"}, "id"),
    ("y ~ name + t", {"cluster": "id", "covariance": "empirical"}, "name"),
]


@pytest.mark.parametrize(("formula", "options", "column"), IDENTIFYING)
def test_labels_that_identify_subjects_are_refused_in_any_column(formula, options, column, tmp_path):
    fit = sparselmm.fit(formula, PEOPLE, **options)
    with pytest.raises(sparselmm.InputError, match=f"would name the levels of {column},"):
        fit.save(tmp_path / "fit.nc")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ rare + I(t == 0) + I(number > 1005) + (1 | number)", {}),
        ("y ~ t + (1 | site/id)", {"dispersion": "~ site"}),
        ("y ~ site + (1 | site:id)", {}),
        ("y ~ t + (1 | id) + (1 | site)", {"residual": "independent(by=site)"}),
        ("y ~ t + (1 | id) + (1 | bed)", {"dispersion": "~ bed", "subject": "id"}),
    ],
)
def test_rare_levels_and_sites_are_saved(formula, options, tmp_path):
    fit = sparselmm.fit(formula, PEOPLE, **options)
    assert str(reloaded(fit, tmp_path)) == str(fit)
    assert b"PAT0" not in (tmp_path / "fit.nc").read_bytes()


def test_another_column_with_a_label_for_each_outer_level_needs_the_subjects_named(tmp_path):
    """Four teeth of each patient look like four patients of each site."""
    data, formula = PEOPLE.assign(town=PEOPLE.site.str.upper()), "y ~ t + (1 | site) + (1 | id)"
    with pytest.raises(sparselmm.InputError, match=r"levels of town,.*subject="):
        sparselmm.fit(formula, data, dispersion="~ town").save(tmp_path / "fit.nc")
    assert reloaded(sparselmm.fit(formula, data, dispersion="~ town", subject="id"), tmp_path).n_obs == len(data)


def test_a_meta_analysis_is_saved_once_its_subjects_are_named(tmp_path):
    formula = "y ~ t + factor(number) + (0 + t | number)"
    with pytest.raises(sparselmm.InputError, match=r"levels of number, which are taken to be the subjects.*subject="):
        sparselmm.fit(formula, PEOPLE).save(tmp_path / "fit.nc")
    assert reloaded(sparselmm.fit(formula, PEOPLE, subject="row"), tmp_path).n_obs == len(PEOPLE)


def test_a_series_of_one_subject_is_saved(tmp_path):
    fit = sparselmm.fit("y ~ eye", PEOPLE.assign(id="PAT000"), residual="ar1(row | id)")
    assert reloaded(fit, tmp_path).loglik == fit.loglik


def test_the_reason_for_a_fallback_loses_labels_that_the_model_has_not(tmp_path):
    chain = ["compound_symmetry(1 | id, by=name)", "independent()"]
    fit = sparselmm.fit("y ~ t + (1 | id)", PEOPLE, residual=chain)
    assert "Ada" in fit.attempts[0].reason
    assert reloaded(fit, tmp_path).attempts[0].outcome == "not identified"
    assert b"[Ada]" not in (tmp_path / "fit.nc").read_bytes()


def test_the_levels_of_a_fit_to_dask_data_are_judged_over_all_partitions(tmp_path):
    dask = pytest.importorskip("dask.dataframe")
    lazy = dask.from_pandas(PEOPLE.drop(columns="tube"), npartitions=3)
    with pytest.raises(sparselmm.InputError, match="would name the levels of name,"):
        sparselmm.fit("y ~ name + (0 + t | id)", lazy).save(tmp_path / "fit.nc")
    # Within a partition each bed has one subject.
    assert reloaded(sparselmm.fit("y ~ bed + (1 | id)", lazy, method="ml"), tmp_path).n_obs == len(PEOPLE)
