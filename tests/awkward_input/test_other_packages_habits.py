import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import sparselmm
from sparselmm.errors import InputError

rng, subject = np.random.default_rng(0), np.repeat(np.arange(20), 3)
DATA = pd.DataFrame({"id": subject, "arm": subject % 2, "v": np.tile([1, 2, 3], 20), "y": rng.normal(size=60), "n": 4})
DATA["p"] = rng.integers(0, 5, 60) / 4


@pytest.mark.parametrize(
    ("formula", "options", "spelling"),
    [
        ("y ~ us(v | id)", {}, 'residual="unstructured(visit | id)"'),
        ("y ~ cs(v | arm / id)", {}, "by=arm"),
        ("y ~ toep(0 + factor(v) | id)", {}, "toeplitz(0 + factor(visit) | id, heterogeneous=True)"),
        ("y ~ 1", {"residual": "ar1h(v | id)"}, 'residual="ar1(visit | id, heterogeneous=True)"'),
        ("y ~ 1", {"residual": "corCompSymm(form = ~ 1 | id)"}, "compound_symmetry(visit | id)"),
        ("y ~ 1", {"REML": False}, 'method="ml"'),
        ("y ~ 1", {"random": "~ 1 | id"}, "(1 + time | id)"),
        ("y ~ 1", {"correlation": "corAR1()"}, "residual="),
        ("y ~ 1", {"method": "Kenward-Roger"}, "df="),
        ("y ~ 1", {"weights": "varIdent(form = ~ 1 | arm)"}, 'dispersion="~ arm"'),
        ("y ~ 1", {"dispersion": "~ 1 | arm"}, 'dispersion="~ arm"'),
        ("y ~ 1", {"dispersion": "~ 0"}, "cannot remove"),
        ("p ~ 1", {"family": "binomial", "weights": "n"}, "trials="),
        ("p ~ 1", {"family": "poisson", "weights": "n"}, "offset(log(exposure))"),
        ("v ~ 1", {"family": "poisson", "nAGQ": 5}, "Write nodes="),
        ("v ~ 1", {"family": "poisson", "ziformula": "~ 1"}, "Write zero_inflation="),
        ("v ~ 1", {"family": "nbinom1"}, "negative_binomial_1"),
    ],
)
def test_a_refusal_gives_our_spelling(formula, options, spelling):
    with pytest.raises(InputError) as refusal:
        sparselmm.fit(formula, DATA, **options)
    assert spelling in str(refusal.value)


def test_r_literals_in_a_structures_options():
    typed = sparselmm.fit("y ~ 1", DATA, residual="arma(v | id, p=2, q=0, phi=c(0.3, 0.1), heterogeneous=T)")
    plain = sparselmm.fit("y ~ 1", DATA, residual="arma(v | id, p=2, q=0, phi=[0.3, 0.1], heterogeneous=True)")
    assert typed.loglik == plain.loglik


@pytest.mark.parametrize("data", [DATA, dd.from_pandas(DATA, npartitions=2)], ids=["pandas", "dask"])
def test_a_slash_is_read_as_in_nlme_and_the_summary_says_so(data):
    nested = sparselmm.fit("y ~ 1", data, residual="unstructured(v | arm / id)")
    plain = sparselmm.fit("y ~ 1", DATA, residual="unstructured(v | id)")
    assert nested.loglik == pytest.approx(plain.loglik)
    assert "by=arm" in str(nested)
    assert "by=" not in str(plain)
    assert "mmrm" not in str(sparselmm.fit("y ~ 1", DATA, residual="ar1(v | arm / id, by=arm)"))
