import numpy as np
import pandas as pd
import pytest

from sparselmm import InputError
from sparselmm.design.columns import Factor
from sparselmm.design.factors import align


def aligned(*labels):
    factors = [Factor("id", np.arange(len(one)), pd.Index(one)) for one in labels]
    return [codes.tolist() for codes in align(factors)]


@pytest.mark.parametrize("again", [[7, 308], [7.0, 308.0], pd.Categorical([7, 308]), ["7", "308"]])
def test_a_subject_is_one_in_any_type(again):
    assert aligned([309, 308], again, [8, 7, 309]) == [[0, 1], [2, 1], [3, 2, 0]]


def test_new_labels_follow_the_known_ones():
    assert aligned(["1.1", "b"], ["1.10", "b"], [], [5]) == [[0, 1], [2, 1], [], [3]]
    days = pd.to_datetime(["2020-01-01", "2020-01-02"], utc=True)
    assert aligned(days, days[::-1].tz_convert("Asia/Tokyo").as_unit("s")) == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("known", "new"),
    [
        (["A01"], ["a01 "]),
        (["A01:x"], ["A01 :x"]),
        ([308], ["0308"]),
        (["308.0"], [308]),
        (pd.to_datetime(["2020-01-01"], utc=True), pd.to_datetime(["2020-01-01"])),
    ],
)
def test_a_lookalike_is_never_a_new_subject(known, new):
    with pytest.raises(InputError, match="'id' has labels that differ from known ones only in"):
        aligned(known, new)
