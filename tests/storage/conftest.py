import pytest

for package in ("h5netcdf", "h5py", "zarr"):
    pytest.importorskip(package)


@pytest.fixture(params=[".nc", ".zarr"])
def suffix(request):
    return request.param
