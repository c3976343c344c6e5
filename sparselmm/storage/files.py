"""A tree to and from a netCDF file or a Zarr store, which is known to be a saved fit and to be whole."""

import hashlib
import json
import os
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from sparselmm.errors import InputError
from sparselmm.storage.atomic import replacing

FORMAT, VERSION = "sparselmm fit", 1

Location = str | os.PathLike[str]

_PACKAGES = {".nc": ("h5netcdf", "h5py"), ".zarr": ("zarr",)}
_ZARR: dict[str, Any] = {"zarr_format": 3, "consolidated": False}
_CODECS = {"bytes", "vlen-utf8", "zstd", "gzip", "blosc", "crc32c"}  # Zarr can be told to use others, even pickle


def checked_path(path: Location) -> Path:
    if not isinstance(path, str | os.PathLike) or Path(path).suffix not in _PACKAGES:
        raise InputError(
            f"A saved fit's path ends in .nc for a netCDF file or .zarr for a Zarr store, unlike {path!r}."
        )
    if "://" in str(path):
        raise InputError(f"A saved fit's path is a local one, unlike {path!r}. Copy the file to or from there.")
    if lacking := [name for name in _PACKAGES[Path(path).suffix] if not find_spec(name)]:
        raise InputError(f"Saved fits need {' and '.join(lacking)} here. Install sparselmm with its `io` extra.")
    return Path(path).expanduser().absolute()


def write(tree: xr.DataTree, model: xr.Dataset, path: Path) -> None:
    """`tree` is for readers without sparselmm, and `model` is all that `read` gives back."""
    stamp = {"format": FORMAT, "format_version": VERSION, "written_by": f"sparselmm {version('sparselmm')}"}
    nodes = {node.path: _with_plain_text(node.to_dataset()) for node in tree.subtree} | {"/model": model}
    nodes["/"].attrs = stamp | {"checksum": checksum(model)} | tree.attrs
    with replacing(path.resolve()) as draft:
        if path.suffix == ".nc":
            xr.DataTree.from_dict(nodes).to_netcdf(draft, engine="h5netcdf")
        else:
            xr.DataTree.from_dict(nodes).to_zarr(draft, **_ZARR)


def require_replaceable(path: Path) -> None:
    if not path.parent.is_dir():
        raise InputError(f"There is no directory {path.parent}. Make it first.")
    if not path.exists() or (not any(path.iterdir()) if path.is_dir() else not path.stat().st_size):
        return
    try:
        ours = all(map(_belongs, _files(path))) and _open(path).attrs.get("format") == FORMAT
    except InputError:
        ours = False
    if not ours:
        raise InputError(f"{path} holds something other than a saved fit, and was left as it is. Choose another path.")


def read(path: Path) -> xr.Dataset:
    if not path.exists():
        raise InputError(f"There is no saved fit at {path}: nothing has that path.")
    stamp = _open(path).attrs
    if stamp.get("format") != FORMAT or not isinstance(stamp.get("format_version"), int | np.integer):
        raise InputError(f"{path} is not a saved fit. load() opens what Fit.save() wrote; xarray opens other files.")
    if stamp["format_version"] > VERSION:
        raise InputError(
            f"{path} has format version {stamp['format_version']}, from {stamp.get('written_by')}, and this release "
            f"reads up to version {VERSION}. Upgrade sparselmm."
        )
    model = _open(path, "model")
    if checksum(model) != stamp.get("checksum"):  # Zarr would fill a lost chunk with NaN
        raise damaged(path, "its checksum does not match")
    return model


def checksum(model: xr.Dataset) -> str:
    digest = hashlib.sha256(json.dumps(model.attrs, sort_keys=True, default=str).encode())
    for name, variable in sorted(model.variables.items()):
        digest.update(json.dumps([name, variable.dims, variable.shape]).encode())
        if variable.dtype.kind in "fiu":
            digest.update(np.where(np.isnan(variable.values), np.nan, variable.values).astype("<f8").tobytes())
        elif variable.size:
            digest.update(json.dumps(variable.values.tolist(), default=str).encode())
    return digest.hexdigest()


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is truncated, damaged or not a saved fit ({cause}). Copy it or save it again.")


def _open(path: Path, group: str | None = None) -> xr.Dataset:
    engine = {"engine": "h5netcdf", "phony_dims": "sort"} if path.suffix == ".nc" else {"engine": "zarr"} | _ZARR
    try:
        for metadata in path.rglob("zarr.json"):
            if foreign := {codec["name"] for codec in json.loads(metadata.read_bytes()).get("codecs", ())} - _CODECS:
                raise ValueError(f"it asks for the codec {min(foreign)}")
        return xr.load_dataset(path, group=group, decode_times=False, decode_timedelta=False, **engine)
    except PermissionError:
        raise
    except Exception as error:  # each library has its own ways to fail on a broken file
        raise damaged(path, error) from error


def _files(store: Path) -> list[Path]:
    return [file.relative_to(store) for file in store.rglob("*") if file.is_file()]


def _belongs(file: Path) -> bool:
    """Whether a file in a store is Zarr's: a node's metadata, or a chunk. A file browser's hidden ones may go too."""
    return file.name in ("zarr.json", ".DS_Store") or (
        "c" in file.parts[1:] and (file.name + "0").lstrip("c").isdigit()
    )


def _with_plain_text(dataset: xr.Dataset) -> xr.Dataset:
    """Zarr has no settled form for text of a fixed width."""
    return dataset.assign_coords({name: own.astype(object) for name, own in dataset.coords.items()})
