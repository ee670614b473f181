from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import geoattack as ga
from bench.harness import DEVICE, OURS, beside
from tests.support import SPD_SETS, trained_spd_learn

BUDGETS = np.linspace(0, 2.5, 15).tolist()
ACCURACY = {}  # (work, contender) -> robust accuracy, so that the peer's turn can check ours against it


def record(work, contender, accuracy):
    ACCURACY[work, contender] = accuracy
    print(f"\n{work}, {contender}: robust accuracy {np.round(accuracy, 4).tolist()}")
    assert (np.array(ACCURACY.get((work, OURS), accuracy)) <= np.array(accuracy)).all()


@pytest.mark.slow
@beside("SPD Learn")
@pytest.mark.parametrize("name", SPD_SETS)
def test_curve(race, contender, name):
    model, x, y = (each.to(DEVICE) for each in trained_spd_learn(name))
    attack, converted = pytest.importorskip("spd_learn.functional").spd_rpgd_attack, ga.models.convert(model)

    def sweep():
        examples = (attack(model, x, y, eps, nn.CrossEntropyLoss(), 50, 0.1) if eps else x for eps in BUDGETS)
        return [(model(x_adv).argmax(1) == y).double().mean().item() for x_adv in examples]

    def ours():
        return ga.evaluate(converted, x, y, BUDGETS, norm="airm").robust_accuracy

    work = f"15 budgets, SPDNet, {name}"
    record(work, contender, race(work, ours if contender == OURS else sweep))


@cache
def digit_model(defended):
    torch.manual_seed(0)
    data = ga.data.digits()
    convolutions = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()]
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(32 * 9, 64), nn.ReLU(), nn.Linear(64, 10)).to(DEVICE)
    defence = {"attack": "pgd", "attack_options": {"eps": 0.15, "steps": 3, "step_size": 0.08}} if defended else {}
    ga.train(model, data.x_train, data.y_train, epochs=15, **defence)
    return model, data.x_test.to(DEVICE), data.y_test.to(DEVICE)


@pytest.mark.slow
@beside("AutoAttack")
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.15), ("l2", 0.6)])
@pytest.mark.parametrize("defended", [False, True])
def test_verdict(race, contender, defended, norm, eps):
    model, x, y = digit_model(defended)

    def standard():
        suite = pytest.importorskip("pyautoattack").AutoAttack
        attack = suite(model, norm=norm.capitalize(), eps=eps, version="standard", seed=0, device=DEVICE)
        x_adv, _ = attack.run_standard_evaluation(x, y, batch_size=len(x))
        return [(model(x_adv).argmax(1) == y).double().mean().item()]

    def ours():
        return ga.evaluate(model, x, y, [eps], norm=norm).robust_accuracy

    work = f"evaluate, {norm} {eps}, {'adversarially trained' if defended else 'plain'} CNN, 360 digits"
    record(work, contender, race(work, ours if contender == OURS else standard))


@beside()
@pytest.mark.parametrize("copies", [1, 10])
def test_scaling(race, contender, copies):
    model, x, y = (each.to(DEVICE) for each in trained_spd_learn("bnci2014_001_s09"))
    converted, x, y = ga.models.convert(model), x.repeat(copies, 1, 1), y.repeat(copies)
    report = race(
        f"15 budgets, SPDNet, BNCI repeated to {len(x):,} trials, in batches of 288",
        lambda: ga.evaluate(converted, x, y, BUDGETS, norm="airm", batch_size=288),
    )
    assert report.robust_accuracy[-1] == 0
