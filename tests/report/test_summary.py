"""The summary, as text and as HTML."""

import re
from html import escape

import numpy as np
from models import MODELS, fitted
from numpy.testing import assert_allclose

import sparselmm

DATA = MODELS["power, slope"].data


def test_the_summary_shows_the_model_and_its_numbers(solver):
    fit, oracle = fitted("power, slope", "reml", solver)
    text = str(fit)
    for fact in ("REML", "y ~ t + x + (1 + t | id)", "spatial_power(t | id)", f"{len(DATA)} rows", "32 levels of id"):
        assert fact in text
    assert solver in text.lower()
    assert f"log-likelihood {oracle.loglik:.3f}" in text

    def numbers(label):
        return [float(cell) for cell in re.search(rf"^ +{label} +(.*)", text, re.MULTILINE)[1].split()[:3]]

    assert_allclose(numbers("x"), [oracle.coef[2], oracle.coef_covariance[2, 2] ** 0.5, oracle.satterthwaite[2]], 1e-3)
    assert_allclose(numbers("id +Intercept"), np.sqrt(oracle.theta[0]), rtol=1e-3)
    assert_allclose(numbers("residual: rho")[0], oracle.theta[-1], rtol=1e-3)


def test_the_summary_says_what_was_left_out():
    data = DATA.assign(twice=2 * DATA.t, x=DATA.x.mask(DATA.index < 3))
    text = str(sparselmm.fit("y ~ t + twice + x + (1 | id)", data))
    assert re.search(r"Left out +3 with.* x", text)
    assert re.search(r"aliased.*twice", text)


def test_labels_are_escaped_in_html():
    label = "<b onclick=f()>&"
    data = DATA.assign(group=np.where(DATA.arm, label, "0 mg"), **{"<i>": DATA.id})
    html = sparselmm.fit("y ~ group + (1 | `<i>`)", data, residual="independent(by=group)")._repr_html_()
    assert html.count(escape(label)) >= 2
    assert "<b onclick" not in html
    assert "<i>" not in html
