"""Fits to data that Dask holds. Only the modules of this package import Dask, and this one does not."""

from typing import Any

import xarray as xr


def is_lazy(data: Any) -> bool:
    """Whether this is a Dask DataFrame, or a Dataset with a variable that Dask backs."""
    if isinstance(data, xr.Dataset):
        return data.__dask_graph__() is not None
    return hasattr(type(data), "map_partitions") and hasattr(type(data), "columns")
