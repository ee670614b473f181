from functools import cache

import pytest
import torch

import geoattack as ga
from bench.harness import DEVICE, FALLBACK, OURS, beside, covariances, on_backend
from tests.support import airm_distance, relative_error, trained_spd_learn


@beside("torch.linalg", FALLBACK)
@pytest.mark.parametrize(
    ("n", "count"),
    [(8, 1536), (16, 600), (22, 576), (64, 180), (128, 32), (256, 8), (3, 1), (22, 1), (64, 1), (256, 1)],
)
def test_eigh(race, contender, n, count):
    x, kind = covariances(n, count)
    eigh = torch.linalg.eigh if contender == "torch.linalg" else ga.spd.eigh
    values, _ = race(f"eigh, {count} × {n} × {n}, {kind}", on_backend(contender, lambda: eigh(x)))
    assert relative_error(values, torch.linalg.eigvalsh(x.double())) < 1e-4


@beside("SPD Learn", FALLBACK)
@pytest.mark.parametrize(("n", "count"), [(22, 288), (64, 180), (22, 1), (256, 1)])
def test_logm(race, contender, n, count):
    x, kind = covariances(n, count)
    x = x.clone().requires_grad_()
    logm = pytest.importorskip("spd_learn.functional").matrix_log.apply if contender == "SPD Learn" else ga.spd.logm
    run = on_backend(contender, lambda: torch.autograd.grad(logm(x).diagonal(dim1=1, dim2=2).sum(), x)[0])
    assert relative_error(race(f"logm and its gradient, {count} × {n} × {n}, {kind}", run), x.double().inverse()) < 0.1


@cache
def bnci():
    model, x, y = trained_spd_learn("bnci2014_001_s09")
    return model.to(DEVICE), x.to(DEVICE), y.to(DEVICE)


@beside("SPD Learn")
@pytest.mark.parametrize("converted", [True, False])
def test_rpgd_on_bnci(race, contender, converted):
    model, x, y = bnci()
    attack = ga.spd_rpgd_attack if contender == OURS else pytest.importorskip("spd_learn.functional").spd_rpgd_attack
    target = ga.models.convert(model) if converted and contender == OURS else model
    work = f"R-PGD, BNCI, 50 steps, {'converted SPDNet' if converted else 'their SPDNet as it is'}"
    x_adv = race(work, lambda: attack(target, x, y, 0.5, torch.nn.CrossEntropyLoss(), 50, 0.1))
    assert (model(x_adv).argmax(1) == y).sum() < 0.85 * (model(x).argmax(1) == y).sum()


@beside(FALLBACK)
@pytest.mark.parametrize(("n", "count"), [(22, 288), (8, 1), (22, 1), (256, 1)])
def test_rpgd(race, contender, n, count):
    (x, kind), model = covariances(n, count), ga.models.SPDNet((n, n), 4).to(DEVICE)
    run = on_backend(contender, lambda: ga.rpgd(model, x, None, 0.5, 10))
    assert airm_distance(x, race(f"R-PGD, 10 steps, {count} × {n} × {n}, {kind}", run)).min() > 0.49
