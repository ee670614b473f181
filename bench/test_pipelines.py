from functools import cache

import numpy as np
import pytest
import torch

import geoattack as ga
from bench.harness import DEVICE, OURS, beside
from tests.pipelines import REFERENCE, fit, halves
from tests.support import SPD_SETS

BNCI = "bnci2014_001_s09"
PROVEN = ["MDM", "TangentSpace, logistic", "TangentSpace, linear SVC"]


@cache
def fitted(kind, name):
    x, y, x_test, y_test = halves(name)
    return fit(REFERENCE[kind](), x, y), x_test, y_test


@beside("pyRiemann")
@pytest.mark.parametrize("kind", REFERENCE)
def test_predict(race, contender, kind):
    original, x, _ = fitted(kind, BNCI)
    model = ga.models.convert(original).to(DEVICE) if contender == OURS else original
    assert (race(f"predict, {kind}, 288 BNCI trials", lambda: model.predict(x)) == original.predict(x)).all()


@beside()
@pytest.mark.parametrize("kind", PROVEN)
def test_curve(race, contender, kind):
    original, x, y = fitted(kind, BNCI)
    budgets = np.linspace(0, 2.5, 15)
    report = race(f"15 budgets, {kind}, 288 BNCI trials", lambda: ga.evaluate(original, x, y, budgets, norm="airm"))
    assert report.robust_accuracy[-1] < 0.1 < report.clean_accuracy


@pytest.mark.parametrize("name", SPD_SETS)
@pytest.mark.parametrize("kind", PROVEN)
def test_tightness(kind, name):
    original, x, y = fitted(kind, name)
    x_adv, distance = ga.min_distance(ga.models.convert(original), x, y, norm="airm")
    ratio = (ga.certify(original, x, y) / distance)[distance > 0]
    print(f"\n{kind}, {name}: certified radius ÷ distance found, median {torch.median(ratio):.2f} of {len(ratio)}")
    assert ratio.max() <= 1 and (original.predict(x_adv.numpy()) != y).all()
