"""A quick part of the campaign in benchmarks/studies/campaign: small cases against their dense likelihoods."""

import numpy as np
import pytest

from benchmarks.studies.campaign.cases import draw
from benchmarks.studies.campaign.search import maximum
from benchmarks.studies.campaign.verdicts import RIGHT, judge

ORDINARY = [0, 2, 3, 6, 9, 10, 11, 16, 17, 18, 20, 21, 22, 23, 24, 25, 26]
SEVERAL_MAXIMA = [54, 113, 152, 193, 264, 369, 386, 392, 476, 834, 874, 1191, 1341, 1373, 1626, 2219]
FURTHER_FAMILIES = [10108, 10120, 10147, 10180, 10181, 10185, 10186, 10196]


@pytest.mark.parametrize("seed", ORDINARY + SEVERAL_MAXIMA + FURTHER_FAMILIES)
def test_the_fit_is_the_dense_maximum(seed):
    case = draw(seed)
    with np.errstate(all="ignore"):
        dense = maximum(case.likelihood(), case.truth, effort=1)
    verdict = judge(case, dense)
    assert verdict.name == RIGHT, f"{verdict.detail}: {case}"
