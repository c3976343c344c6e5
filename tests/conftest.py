from importlib.util import find_spec

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=["cholmod", "superlu"], scope="session")
def solver(request):
    if request.param == "cholmod" and not find_spec("sksparse"):
        pytest.skip("scikit-sparse is not installed")
    return request.param
