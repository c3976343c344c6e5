"""What the reductions over partitions rest on."""

import gc
import weakref

import dask
import numpy as np
import pytest

from sparselmm.design.transforms import TRANSFORMS
from sparselmm.distributed.tasks import total
from sparselmm.errors import InputError


@pytest.mark.parametrize(
    ("name", "settings", "state"),
    [
        ("center", {}, {"center": 10.0}),
        ("scale", {}, {"center": 10.0, "scale": 4.0}),
        ("standardize", {}, {"center": 10.0, "scale": 4.0}),
        ("poly", {"degree": 1}, {"alpha": {0: 10.0}, "norms2": {0: 1.0, 1: 16.0}}),
        ("bs", {"df": 2, "degree": 1}, {"lower_bound": 0.0, "upper_bound": 20.0, "knots": [0, 0, 10, 20, 20]}),
    ],
)
def test_formulaic_reads_the_states_that_are_learnt_for_it(name, settings, state):
    """Under any other key, each partition would learn a centre of its own, and a saved fit would lose the fit's."""
    x = np.array([1.0, 2.0, 6.0])
    expected = {"center": x - 10, "bs": np.r_[x / 10, 0, 0, 0]}.get(name, (x - 10) / 4)
    found = TRANSFORMS[name](x, **settings, _state=dict(state))
    found = np.concatenate(list(found.values())) if isinstance(found, dict) else np.ravel(found)
    np.testing.assert_allclose(found, expected)


def test_a_refusal_does_not_keep_the_partitions():
    def refuse(piece):
        raise InputError("refused")

    def attempt():
        rows = np.zeros(3)
        try:
            total(refuse, [dask.delayed(rows)])
        except InputError:
            return weakref.ref(rows)

    attempt()  # Dask's first computation imports, and leaves cycles of its own
    gc.disable()
    try:
        assert attempt()() is None
    finally:
        gc.enable()
