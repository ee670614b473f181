import pytest
import torch

import geoattack as ga
from bench.harness import DEVICE, FALLBACK, beside, on_backend
from tests.support import saved_bytes

TWIN = "Euclidean twin"


def model_and_batch(contender, variant):
    model = ga.models.EuclideanResNet() if contender == TWIN else ga.models.PoincareResNet(variant=variant)
    return model.to(DEVICE), torch.rand(32, 3, 32, 32, device=DEVICE), torch.randint(10, (32,), device=DEVICE)


@beside(TWIN, FALLBACK)
@pytest.mark.parametrize("variant", ["textbook", "authors"])
def test_input_gradient(race, contender, variant, capsys):
    model, x, y = model_and_batch(contender, variant)
    model.eval().requires_grad_(False)
    x.requires_grad_()
    run = on_backend(contender, lambda: torch.autograd.grad(torch.nn.functional.cross_entropy(model(x), y), x)[0])
    gradient = race(f"ResNet-20, {variant}, batch 32, forward and input gradient", run)
    assert gradient.isfinite().all() and gradient.any()
    kept = on_backend(contender, lambda: saved_bytes(model, x))()
    with capsys.disabled():
        print(f"\nResNet-20, {variant}, {contender}: {kept / 2**20:.1f} MiB kept for the backward pass")


@beside(TWIN, FALLBACK)
def test_weight_gradients(race, contender):
    model, x, y = model_and_batch(contender, "textbook")
    weights = list(model.parameters())
    run = on_backend(contender, lambda: torch.autograd.grad(torch.nn.functional.cross_entropy(model(x), y), weights))
    assert all(g.isfinite().all() for g in race("ResNet-20, textbook, batch 32, a training step's gradients", run))
