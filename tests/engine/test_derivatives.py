"""The exact gradient and the average information, away from the optimum."""

import pytest
from models import MODELS, assert_derivatives, fitted


@pytest.mark.parametrize("name", MODELS)
def test_restricted(name):
    assert_derivatives(*fitted(name))


@pytest.mark.parametrize(
    "name", [name for name in MODELS if name.endswith((", slope", "exchangeable, none", "power, crossed"))]
)
def test_unrestricted(name):
    assert_derivatives(*fitted(name, "ml"))
