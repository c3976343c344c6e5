"""Distributions of the response: the plug-in interface, the kinds of parameter, and the built-in families."""

from sparselmm.covariance.kinds import Interval, Positive, Real, Variance
from sparselmm.families.binomial import BetaBinomial, Binomial
from sparselmm.families.check import check_family
from sparselmm.families.continuous import Beta, CensoredGaussian, Gamma
from sparselmm.families.counts import NegativeBinomial, NegativeBinomial1, Poisson
from sparselmm.families.family import ClosedForm, Family, Kernel
from sparselmm.families.kinds import Excess, InverseExcess
from sparselmm.families.ordinal import Ordinal

__all__ = [
    "Beta",
    "BetaBinomial",
    "Binomial",
    "CensoredGaussian",
    "ClosedForm",
    "Excess",
    "Family",
    "Gamma",
    "Interval",
    "InverseExcess",
    "Kernel",
    "NegativeBinomial",
    "NegativeBinomial1",
    "Ordinal",
    "Poisson",
    "Positive",
    "Real",
    "Variance",
    "check_family",
]
