"""A tree to and from a netCDF file or a Zarr store, which is known to be a saved fit and to be whole."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from sparselmm.errors import InputError
from sparselmm.messages import few
from sparselmm.storage.atomic import replacing

FORMAT = "sparselmm fit"
VERSION = 1

Location = str | os.PathLike[str]
_Opened = TypeVar("_Opened")

_PACKAGES = {".nc": ("h5netcdf", "h5py"), ".zarr": ("zarr",)}
_ZARR: dict[str, Any] = {"zarr_format": 3, "consolidated": False}
_CODECS = {"bytes", "vlen-utf8", "zstd", "gzip", "blosc", "crc32c"}  # Zarr can be told to use others, even pickle
_PART_OF_A_NODE = re.compile(r"(.*)/zarr\.json|(/[^/]+/[^/]+)/c(?:/\d+)*")  # metadata, or a chunk of /group/array

# What a file may hold that does not list its own entries, as the earliest do not: each group's arrays and attributes.
_TABLE = "/estimate /std_error /df /statistic /p_value /lower /upper @confidence @information"
_FIRST_GROUPS = {
    "/": "@format @format_version @written_by @checksum @formula @residual @family @link @method @nodes @solver "
    "@loglik @aic @bic @n_obs @n_covariance_parameters @converged @singular",
    "/fixed_effects": f"{_TABLE} /covariance /term /term_2 @cluster @covariance @df_method",
    "/covariance_parameters": f"{_TABLE} /parameter @interval",
    "/model": "@description @recipe @margins /parameter /term /shown /natural /informed /triangles /coefficients "
    "/covariance /coefficient_root /between_within_df /observed_errors /observed_root /observed_slopes "
    "/observed_kenward_roger /expected_errors /expected_root /expected_slopes /expected_kenward_roger "
    "/sandwich_covariance /sandwich_term_df /sandwich_whitening /sandwich_quadratic /sandwich_quartic",
}
_FIRST_ENTRIES = {group + name for group, names in _FIRST_GROUPS.items() for name in ("", *names.split())}


def checked_path(path: Location) -> Path:
    """The absolute path, if it is a local one whose suffix names a format with its packages installed."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix not in _PACKAGES:
        raise InputError(
            f"A saved fit's path ends in .nc for a netCDF file or .zarr for a Zarr store, unlike {path!r}."
        )
    if "://" in str(path):
        raise InputError(f"A saved fit's path is a local one, unlike {path!r}. Copy the file to or from there.")
    if lacking := [name for name in _PACKAGES[Path(path).suffix] if not find_spec(name)]:
        raise InputError(f"Saved fits need {' and '.join(lacking)} here. Install sparselmm with its `io` extra.")
    return Path(os.path.expanduser(path)).absolute()  # which leaves a name such as ~draft.nc alone


def write(tree: xr.DataTree, model: xr.Dataset, path: Path) -> None:
    """`tree` is for readers without sparselmm, and `model` is all that `read` gives back."""
    stamp = {"format": FORMAT, "format_version": VERSION, "written_by": f"sparselmm {version('sparselmm')}"}
    nodes = {node.path: _with_plain_text(node.to_dataset()) for node in tree.subtree} | {"/model": model}
    nodes["/"].attrs = stamp | {"checksum": checksum(model), "entries": ""} | tree.attrs
    nodes["/"].attrs["entries"] = json.dumps(sorted(_entries(nodes)))
    with replacing(path.resolve()) as draft:
        if path.suffix == ".nc":
            xr.DataTree.from_dict(nodes).to_netcdf(draft, engine="h5netcdf")
        else:
            xr.DataTree.from_dict(nodes).to_zarr(_store(draft), **_ZARR)
        require_replaceable(path)  # much time may have passed since it was first asked


def require_replaceable(path: Path) -> None:
    """Only nothing, an empty file or directory, or a saved fit with nothing added to it may be replaced."""
    if not path.parent.is_dir():
        raise InputError(f"There is no directory {path.parent}. Make it first.")
    if not os.path.lexists(path) or _is_empty(path):
        return
    try:
        stamp = _open(path, xr.load_dataset).attrs if path.is_file() or path.is_dir() else {}
    except InputError:
        stamp = {}
    refusal = f"{path} holds something other than a saved fit, and was left as it is"
    if stamp.get("format") != FORMAT:
        raise InputError(f"{refusal}. Choose another path.")
    own = set(json.loads(stamp["entries"])) if "entries" in stamp else _FIRST_ENTRIES
    added = sorted(_foreign_files(path, own))
    if not added:
        added = sorted(_entries(_open(path, _all_nodes)) - own)
    if added:
        raise InputError(f"{refusal}: {few(added)} would be lost. Choose another path.")


def read(path: Path) -> xr.Dataset:
    """The group `/model` of a saved fit, once its format, its version and its checksum are found to be right."""
    if not path.exists():
        raise InputError(f"There is no saved fit at {path}: nothing has that path.")
    stamp = _open(path, xr.load_dataset).attrs
    if stamp.get("format") != FORMAT or not isinstance(stamp.get("format_version"), int | np.integer):
        raise InputError(f"{path} is not a saved fit. load() opens what Fit.save() wrote; xarray opens other files.")
    if stamp["format_version"] > VERSION:
        raise InputError(
            f"{path} has format version {stamp['format_version']}, from {stamp.get('written_by')}, and this release "
            f"reads up to version {VERSION}. Upgrade sparselmm."
        )
    model = _open(path, xr.load_dataset, group="model")
    if checksum(model) != stamp.get("checksum"):  # Zarr would fill a lost chunk with NaN
        raise damaged(path, "its checksum does not match")
    return model


def checksum(model: xr.Dataset) -> str:
    """SHA-256 of the attributes and the arrays. It does not depend on the numbers' type or on the bits of a NaN."""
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


def _open(path: Path, opener: Callable[..., _Opened], **options: Any) -> _Opened:
    if path.suffix == ".nc":
        options |= {"engine": "h5netcdf", "phony_dims": "sort"}
    else:
        options |= {"engine": "zarr"} | _ZARR
    try:
        _require_known_codecs(path)
        source = path.resolve() if path.suffix == ".nc" else _store(path, read_only=True)
        return opener(source, decode_times=False, decode_timedelta=False, **options)
    except PermissionError:
        raise
    except Exception as error:  # each library has its own ways to fail on a broken file
        raise damaged(path, error) from error


def _require_known_codecs(store: Path) -> None:
    for metadata in store.rglob("zarr.json"):
        codecs = {codec["name"] for codec in json.loads(metadata.read_bytes()).get("codecs", ())}
        if foreign := codecs - _CODECS:
            raise ValueError(f"it asks for the codec {min(foreign)}")


def _store(path: Path, read_only: bool = False) -> Any:
    """Given a plain path, Zarr would read a `::` in it as a chain of URLs, and go elsewhere."""
    from zarr.storage import LocalStore  # Zarr is optional

    return LocalStore(path, read_only=read_only)


def _all_nodes(source: Any, **options: Any) -> dict[str, xr.Dataset]:
    """For their names alone: no array is read."""
    nodes = xr.open_groups(source, **options)
    for node in nodes.values():
        node.close()
    return nodes


def _entries(nodes: Mapping[str, xr.Dataset]) -> set[str]:
    """The path of each group and array, and of each of their attributes after an `@`."""
    holders: dict[str, Any] = dict(nodes)
    for path, node in nodes.items():
        holders |= {f"{path.rstrip('/')}/{name}": variable for name, variable in node.variables.items()}
    return {*holders, *(f"{path}@{name}" for path, holder in holders.items() for name in holder.attrs)}


def _is_empty(path: Path) -> bool:
    """A link is not: it would lead the save to a file of another name. Nor is a device or a pipe."""
    if path.is_symlink():
        return False
    if path.is_dir():
        return not any(path.iterdir())
    return path.is_file() and path.stat().st_size == 0


def _foreign_files(store: Path, own: Collection[str]) -> Iterator[str]:
    """Whatever in a store is not one of its `own` nodes, their metadata or their chunks."""
    for file in store.rglob("*"):
        name = f"/{file.relative_to(store).as_posix()}"
        node = name
        if match := _PART_OF_A_NODE.fullmatch(name):
            node = match[1] or match[2] or "/"
        if file.is_symlink() or (node not in own and file.name != ".DS_Store"):  # a file browser's own may go
            yield name


def _with_plain_text(dataset: xr.Dataset) -> xr.Dataset:
    """Zarr has no settled form for text of a fixed width."""
    return dataset.assign_coords({name: own.astype(object) for name, own in dataset.coords.items()})
