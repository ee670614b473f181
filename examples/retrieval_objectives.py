"""Compares the two untargeted retrieval objectives on a small Lorentz dual encoder. It downloads nothing.

The images are handwritten digits. A "caption" is a noisy view of an image's pixels, with 40% of them hidden.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

import geoattack as ga
from geoattack.evaluation.ranking import rank

WIDTH, CAPTIONS, BATCH = 32, 5, 32


def describe(images: Tensor) -> Tensor:
    pixels = 2 * images.flatten(1) - 1
    return (pixels + 0.3 * torch.randn_like(pixels)) * (torch.rand_like(pixels) < 0.6)


class Tower(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Flatten(), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, WIDTH), nn.LayerNorm(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return ga.lorentz.expmap0(functional.pad(super().forward(x) / WIDTH**0.5, (1, 0)))


def train(images: Tensor) -> tuple[Tower, Tower]:
    visual, textual, pairs = Tower(), Tower(), torch.arange(128)
    optimiser = torch.optim.Adam([*visual.parameters(), *textual.parameters()], 3e-3)
    for _ in range(1000):
        x = images[torch.randperm(len(images))[: len(pairs)]]
        logits = -20 * ga.lorentz.cdist(visual(x), textual(describe(x)))
        optimiser.zero_grad()
        (functional.cross_entropy(logits, pairs) + functional.cross_entropy(logits.T, pairs)).backward()
        optimiser.step()
    return visual.requires_grad_(False), textual.requires_grad_(False)


def main() -> None:
    torch.manual_seed(0)
    data = ga.data.digits()
    visual, textual = train(data.x_train)
    x = data.x_test[:320]
    own = torch.arange(CAPTIONS * len(x)).view(len(x), CAPTIONS)
    owners = own.flatten() // CAPTIONS
    captions = textual(describe(x[owners]))
    model = ga.models.DualEncoder(visual, textual, "lorentz")

    def show(name: str, images: Tensor) -> None:
        ranks = rank(model.space, visual(images), captions, owners)
        print(f"{name:<16}", *(f"{100 * (places <= k).float().mean():5.1f}" for places in ranks for k in (1, 5, 10)))

    print("PGD, 20 steps of eps/10. Text-to-image R@1, R@5 and R@10, then image-to-text.")
    show("clean", x)
    for eps in (16, 32):
        for kind in ("batch", "gallery"):
            objectives = (ga.retrieval_objective(model, captions, some, kind) for some in own.split(BATCH))
            batches = zip(x.split(BATCH), objectives, strict=True)
            show(
                f"{eps}/255 {kind}", torch.cat([ga.pgd(model, *batch, eps / 255, 20, eps / 2550) for batch in batches])
            )


if __name__ == "__main__":
    main()
