"""Files and data that cannot be used, and saves that fail."""

import json
import os
import shutil
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import xarray as xr
from storage.saved import trial

import sparselmm
from sparselmm import CovarianceStructure, InputError, load, register
from sparselmm.covariance import Interval, Length, Variance, structure
from sparselmm.storage import atomic, files

DATA = trial()


@pytest.fixture(scope="module")
def fit():
    return sparselmm.fit("y ~ arm + years + (1 | id)", DATA)


@pytest.fixture(scope="module")
def originals(fit, tmp_path_factory):
    directory = tmp_path_factory.mktemp("originals")
    fit.save(directory / "fit.nc")
    fit.save(directory / "fit.zarr")
    return directory


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "copies")


def contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def rewrite(path, change):
    """Edit the text in a file, and mend its checksum."""
    model = files.read(path)
    model.attrs = {name: change(text) for name, text in model.attrs.items()}
    files.write(xr.DataTree(), model, path)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file(folder, share):
    content = (path := folder / "fit.nc").read_bytes()
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(InputError, match="truncated"):
        load(path)


@pytest.mark.parametrize("lost", ["model/natural/c", "model/observed_slopes", "model"])
def test_a_store_that_lost_a_part(folder, lost):
    shutil.rmtree(folder / "fit.zarr" / lost)
    with pytest.raises(InputError, match="truncated"):
        load(folder / "fit.zarr")


def test_a_store_that_asks_for_another_codec(folder):
    metadata = json.loads((path := folder / "fit.zarr/model/natural/zarr.json").read_text())
    path.write_text(json.dumps(metadata | {"codecs": [{"name": "numcodecs.zlib", "configuration": {"id": "pickle"}}]}))
    with pytest.raises(InputError, match="asks for the codec numcodecs"):
        load(folder / "fit.zarr")


def test_a_foreign_file_is_neither_loaded_nor_replaced(fit, tmp_path, suffix):
    data, path = xr.Dataset({"y": ("obs", [1.0])}), tmp_path / f"data{suffix}"
    data.to_netcdf(path, engine="h5netcdf") if suffix == ".nc" else data.to_zarr(path, consolidated=False)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="is not a saved fit"):
        load(path)
    with pytest.raises(InputError, match="other than a saved fit"):
        fit.save(path)
    assert contents(tmp_path) == before


def test_a_store_with_other_files_in_it_is_not_replaced(fit, folder):
    (folder / "fit.zarr/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="other than a saved fit"):
        fit.save(folder / "fit.zarr")


@pytest.mark.parametrize(
    ("group", "mine", "named"),
    [
        ("mine", xr.Dataset({"a": ("x", [1.0, 2])}), "/mine"),
        ("fixed_effects", xr.Dataset({"adjusted": ("x", [1.0, 2])}), "/fixed_effects/adjusted"),
        ("model/c", xr.Dataset(), "/model/c"),
    ],
)
def test_a_saved_fit_with_the_users_additions_is_not_replaced(fit, folder, suffix, group, mine, named):
    path = folder / f"fit{suffix}"
    if suffix == ".nc":
        mine.to_netcdf(path, group=group, mode="a", engine="h5netcdf")
    else:
        mine.to_zarr(path, group=group, mode="a", consolidated=False)
    before = contents(folder)
    with pytest.raises(InputError, match=f"'{named}'.*would be lost"):
        fit.save(path)
    assert contents(folder) == before


def test_nor_is_one_with_the_users_attribute_or_files_named_like_zarrs(fit, folder):
    xr.Dataset(attrs={"approved": "yes"}).to_netcdf(folder / "fit.nc", mode="a", engine="h5netcdf")
    (folder / "fit.zarr/runs/c").mkdir(parents=True)
    (folder / "fit.zarr/runs/c/1").write_text("mine")
    for name, named in [("fit.nc", "approved"), ("fit.zarr", "runs")]:
        with pytest.raises(InputError, match=f"{named}.*would be lost"):
            fit.save(folder / name)


def test_the_earliest_files_are_replaced(fit, tmp_path):
    frozen = Path(__file__).parent / "version_1"
    with ZipFile(frozen / "counts.zarr.zip") as archive:
        archive.extractall(tmp_path)
    for path in (tmp_path / "counts.zarr", shutil.copy(frozen / "cohort.nc", tmp_path)):
        assert " on " not in str(load(path)).splitlines()[0]  # they do not say which factorisation ran
        fit.save(path)
        assert load(path).formula == fit.formula


@pytest.mark.skipif(os.name != "posix", reason="other systems have no such names")
def test_a_path_is_only_a_path(fit, tmp_path, suffix):
    (tmp_path / "run").mkdir()
    (odd := tmp_path / "run::[1]*?#%d\\{a}").mkdir()
    for _ in range(2):
        fit.save(odd / f"a::b{suffix}")
    assert load(odd / f"a::b{suffix}").loglik == fit.loglik
    assert {*tmp_path.glob("*"), *tmp_path.glob("*/*")} == {tmp_path / "run", odd, odd / f"a::b{suffix}"}


@pytest.mark.skipif(os.name != "posix", reason="other systems have no such files")
def test_a_link_is_followed_only_to_a_saved_fit(fit, folder):
    (folder / "notes.txt").touch()
    os.mkfifo(folder / "pipe.nc")
    for name, target in [("empty.nc", "notes.txt"), ("dangling.nc", "gone"), ("latest.nc", "fit.nc")]:
        (folder / name).symlink_to(target)
    before = contents(folder)
    for name in ("empty.nc", "dangling.nc", "pipe.nc"):
        with pytest.raises(InputError, match="other than a saved fit"):
            fit.save(folder / name)
    assert contents(folder) == before
    sparselmm.fit("y ~ 1", DATA).save(folder / "latest.nc")
    assert (folder / "latest.nc").is_symlink() and load(folder / "fit.nc").formula == "y ~ 1"


def test_paths(fit, tmp_path):
    for path, message in [("fit.pkl", r"\.nc.*\.zarr"), ("absent/fit.nc", "no directory")]:
        with pytest.raises(InputError, match=message):
            fit.save(tmp_path / path)
    with pytest.raises(InputError, match="no saved fit"):
        load(tmp_path / "fit.nc")
    (tmp_path / "empty.nc").touch()
    fit.save(str(tmp_path / "empty.nc"))


def test_a_newer_format(fit, tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(files, "VERSION", files.VERSION + 1)
        fit.save(tmp_path / "fit.nc")
    with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
        load(tmp_path / "fit.nc")


def test_the_missing_extra(fit, originals, monkeypatch, suffix):
    monkeypatch.setattr(files, "find_spec", lambda name: None)
    for action in (fit.save, load):
        with pytest.raises(InputError, match=r"`io` extra"):
            action(originals / f"fit{suffix}")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DATA[1:], "usable rows"),
        (DATA.assign(y=np.nextafter(DATA.y, DATA.y + (DATA.index == 5))), "some value of"),
        (DATA.assign(id=np.roll(DATA.id, 1)), "some value of"),
        (DATA.assign(y=DATA.years, years=DATA.y), "some value of"),
        (DATA.drop(columns="arm"), "cannot be laid over these data.*arm"),
    ],
)
def test_other_data(originals, data, message):
    with pytest.raises(InputError, match=message):
        load(originals / "fit.nc", data)


def test_a_structure_is_found_by_its_name_and_must_be_the_same(tmp_path, monkeypatch):
    def covariance(self, points):
        return self.variance * np.exp(-points.distance / self.reach)

    def fading(**parameters):
        return type("Fading", (CovarianceStructure,), parameters | {"covariance": covariance})

    monkeypatch.setattr(structure, "_registered", dict(structure._registered))
    fit = sparselmm.fit("y ~ years", DATA, residual=fading(variance=Variance(), reach=Length())().on("years | id"))
    fit.save(path := tmp_path / "fit.nc")
    with pytest.raises(InputError, match=r"'Fading', which is not registered.*@register\('Fading'\)"):
        load(path)
    register("Fading")(fading(variance=Variance(), reach=Length(), shape=Interval(0, 2)))
    with pytest.raises(InputError, match=r"has changed.*it has 'residual: shape'"):
        load(path)
    register("Fading")(fading(variance=Variance(), reach=Interval(0, 0.01)))
    with pytest.raises(InputError, match=r"has changed.*range of 'residual: reach'"):
        load(path)
    register("Fading")(fading(reach=Length(), variance=Variance()))  # their order does not matter
    for loaded in (load(path), load(path, DATA)):
        xr.testing.assert_allclose(loaded.covariance_parameters().isel(parameter=[1, 0]), fit.covariance_parameters())


@pytest.mark.parametrize("term", ["I(years - years.mean())", "date.dt.month", "I(years.round())"])
def test_a_formula_that_could_not_be_loaded_is_not_saved(term, tmp_path):
    with pytest.raises(InputError, match=r"cannot be saved.*precomputed column"):
        sparselmm.fit(f"y ~ I({term})", DATA).save(tmp_path / "fit.nc")


@pytest.mark.parametrize("place", ["formula", "cluster"])
def test_code_in_a_file_is_not_evaluated(folder, place):
    code = f"I(years + open('{(folder / 'written').as_posix()}', 'w').fileno())"
    old, new = ("+ years +", f"+ {code} +") if place == "formula" else ('"cluster": null', f'"cluster": "{code}"')
    rewrite(folder / "fit.nc", lambda text: text.replace(old, new))
    with pytest.raises(InputError, match="runs no code"):
        load(folder / "fit.nc", DATA)
    assert not (folder / "written").exists()


def test_a_file_cannot_call_the_functions_of_whoever_uses_it(folder):
    def note(values):
        pytest.fail("it was called")

    def change(text):
        borrowing = text.replace('"names": {"tuple": []}', '"names": {"tuple": ["note"]}')
        return borrowing.replace("+ years +", "+ note(years) +")

    rewrite(folder / "fit.nc", change)
    with pytest.raises(InputError, match="uses 'note'"):
        load(folder / "fit.nc").predict(DATA, random=False)


def test_a_description_that_makes_no_sense(folder):
    rewrite(folder / "fit.nc", lambda text: text.replace('"defaults"', '"other"'))
    with pytest.raises(InputError, match="damaged"):
        load(folder / "fit.nc")


def test_a_write_that_fails_leaves_no_trace(fit, folder, monkeypatch, suffix):
    def fill_the_disk(tree, path, **options):
        (path if suffix == ".nc" else path.root).write_bytes(b"half")
        raise OSError("no space left")

    before = contents(folder)
    monkeypatch.setattr(xr.DataTree, "to_netcdf" if suffix == ".nc" else "to_zarr", fill_the_disk)
    for name in ("fit", "new"):
        with pytest.raises(OSError, match="no space"):
            fit.save(folder / f"{name}{suffix}")
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["fit.nc", "fit.zarr"])
def test_a_saved_fit_is_replaced_whole(folder, name):
    sparselmm.fit("count ~ years", DATA, family="poisson").save(folder / name)
    assert load(folder / name).family == "poisson"
    assert {path.name for path in folder.iterdir()} == {"fit.nc", "fit.zarr"}


def test_an_old_store_is_put_back_if_the_new_one_cannot_move_in(folder, monkeypatch):
    def rename(source, target, real=Path.rename):
        if source.parent != folder:
            raise OSError("refused")
        return real(source, target)

    before = contents(folder)
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(OSError, match="refused"), atomic.replacing(folder / "fit.zarr") as draft:
        draft.mkdir()
    assert contents(folder) == before
