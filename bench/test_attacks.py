"""Image attacks beside torchattacks. Both spend nearly all their time in the same model's passes."""

import pytest
import torch

import geoattack as ga
from bench.harness import DEVICE, OURS, beside


@beside("torchattacks")
@pytest.mark.parametrize(("name", "batch"), [("fgsm", 1), ("fgsm", 64), ("pgd", 1), ("pgd", 16)])
def test_attack(race, contender, name, batch):
    model = ga.models.EuclideanResNet().to(DEVICE).eval()
    x, y = torch.rand(batch, 3, 32, 32, device=DEVICE), torch.randint(10, (batch,), device=DEVICE)
    peer = getattr(pytest.importorskip("torchattacks"), name.upper())(model, 8 / 255)
    options = {"steps": 10} if name == "pgd" else {}
    run = (lambda: getattr(ga, name)(model, x, y, **options)) if contender == OURS else lambda: peer(x, y)
    x_adv = race(f"{name.upper()}{', 10 steps' * (name == 'pgd')}, Euclidean ResNet-20, batch {batch}", run)
    assert (x_adv - x).abs().max().item() == pytest.approx(8 / 255, rel=1e-4)
