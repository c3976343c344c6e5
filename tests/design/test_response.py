import pandas as pd
import pytest
from design.summaries import summary_of

from sparselmm import InputError


def summarise(y, outcome, n=None):
    data = {"y": y} if n is None else {"y": y, "n": n}
    return summary_of("y ~ 1", data, outcome=outcome, trials=None if n is None else "n")


@pytest.mark.parametrize(
    ("y", "event"),
    [
        ([0, 1, 1], "1"),
        ([False, True, True], "True"),
        (["no", "yes", "yes"], "'yes'"),
        (pd.Categorical(["well", "ill", "ill"], ["well", "ill"]), "'ill'"),
    ],
)
def test_the_event_is_the_later_label(y, event):
    summary = summarise(y, "successes")
    assert summary.design.response.tolist() == [0, 1, 1]
    assert f"The event is y = {event}," in summary.metadata.notes[0]


def test_no_trials_is_no_row():
    design = summarise([1, 0, 2.0000000000001], "successes", [3, 0, 4]).design
    assert (design.response.tolist(), design.trials.tolist()) == ([1, 2], [3, 4])
    assert design.rows.left_out == {"no trials": 1}


@pytest.mark.parametrize(
    ("y", "outcome", "n", "message"),
    [
        ([1, -1, 2], "counts", None, "'y' is negative at row 1"),
        ([1, 2, 0.5], "counts", None, "'y' is fractional at row 2.*offset"),
        (["1", "2", "3"], "counts", None, "'y' must be numbers"),
        ([2, 2, 2], "counts", None, "'y' is constant"),
        ([1, 2, 1], "successes", None, "neither 0 nor 1 at row 1.*trials="),
        (["no", "yes", "?"], "successes", None, "'y' has 3 labels.*name the event"),
        (["no", "no", "no"], "successes", None, "'y' is constant"),
        ([1, 5, 1], "successes", [4, 4, 4], "'y' exceed the trials 'n' at row 1"),
        ([1, 2, 1], "successes", [4, 4, 0], "'y' exceed the trials 'n' at row 2"),
        ([0.2, 0.5, 1], "successes", [4, 4, 4], "'y' is fractional at rows 0, 1"),
        ([1, 2, 1], "successes", [4, 2.5, 4], "trials 'n' is fractional"),
        ([0, 2, 1], "successes", [-4, 4, 4], "trials 'n' is negative"),
        ([1, 2, 3], "successes", [2, 4, 6], "'y' is constant"),
    ],
)
def test_refusals(y, outcome, n, message):
    with pytest.raises(InputError, match=message):
        summarise(y, outcome, n)
