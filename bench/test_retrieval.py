from functools import cache

import pytest
import torch

import geoattack as ga
from bench.harness import DEVICE, OURS, beside
from geoattack.evaluation.ranking import rank
from geoattack.geometry.embedding import EmbeddingSpace
from tests.support import peak_bytes

IMAGES, CAPTIONS, WIDTH = 5000, 25_000, 512
SPACE = EmbeddingSpace("lorentz")


@cache
def coco_sized():
    """Embeddings with about the recall of a trained model on COCO."""
    generator, owners = torch.Generator().manual_seed(0), torch.arange(CAPTIONS) // (CAPTIONS // IMAGES)
    images, noise = (torch.randn(count, WIDTH, generator=generator) for count in (IMAGES, CAPTIONS))
    tangents = (torch.nn.functional.normalize(v) for v in (images, 0.15 * images[owners] + noise))
    return *(SPACE.from_tangent(v).to(DEVICE) for v in tangents), owners.to(DEVICE)


@beside("matrix product and top-k")
def test_ranking(race, contender):
    images, captions, owners = coco_sized()

    def ours():
        return [ranks <= 10 for ranks in rank(SPACE, images, captions, owners)]

    def plain():
        products = torch.cat([-images[:, :1], images[:, 1:]], 1) @ captions.T
        own = torch.arange(IMAGES, device=DEVICE)[:, None]
        return (products.T.topk(10).indices == owners[:, None]).any(1), (owners[products.topk(10).indices] == own).any(
            1
        )

    hits = race("ranking both ways, 5,000 × 25,000 × 512", ours if contender == OURS else plain)
    assert all(0.5 < found.float().mean() < 1 for found in hits)


def test_ranking_memory():
    scene = coco_sized()
    peak = peak_bytes(lambda: rank(SPACE, *scene))
    print(f"ranking 5,000 × 25,000 × 512 takes {peak / 1e6:.0f} MB")
    assert peak < 300e6


@beside("the encoder's passes alone")
@pytest.mark.parametrize("batch", [4, 32])
def test_attack_overhead(race, contender, batch):
    """A small batch is the hard case: the cost of a step's pass over the gallery is shared by fewer images."""
    pytest.importorskip("open_clip")
    steps = 20 if DEVICE == "cuda" else 3 if batch == 4 else 1
    model = ga.models.HyCoCLIP("S").to(DEVICE).eval().requires_grad_(False)
    x = torch.rand(batch, 3, 224, 224, device=DEVICE)
    objective = ga.retrieval_objective(model, coco_sized()[1], torch.arange(5 * batch).view(batch, 5))

    def ours():
        return ga.pgd(model, x, objective, steps=steps, keep="last") - x

    def passes():
        pixels = x.clone().requires_grad_()
        return [torch.autograd.grad(model.visual(pixels)[:, 0].sum(), pixels)[0] for _ in range(steps)][-1]

    work = f"PGD, HyCoCLIP-S, {batch} images, {steps} steps, 25,000 captions"
    assert race(work, ours if contender == OURS else passes).flatten(1).any(1).all()
