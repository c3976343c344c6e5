"""Plain arrays become xarray objects."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from sparselmm.arrays import Floats


def labelled(values: Floats, name: str | None, coordinates: Mapping[str, Any]) -> xr.DataArray:
    """A copy of the values, over one dimension for each of the coordinates."""
    coords = {dim: np.array(labels) for dim, labels in coordinates.items()}
    return xr.DataArray(np.array(values), coords, tuple(coords), name)


def square(values: Floats, name: str | None, dim: str, labels: Any) -> xr.DataArray:
    return labelled(values, name, {dim: labels, f"{dim}_2": labels})


def table(columns: Mapping[str, Floats], coordinates: Mapping[str, Any], **attributes: Any) -> xr.Dataset:
    dims = tuple(coordinates)
    coords = {dim: np.array(labels) for dim, labels in coordinates.items()}
    return xr.Dataset({name: (dims, np.array(values)) for name, values in columns.items()}, coords, attributes)
