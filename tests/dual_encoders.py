"""Tiny dual encoders and captioned pictures, for the tests and benchmarks of retrieval."""

import numpy as np
import pytest
import torch
from torch import nn

import geoattack as ga
from geoattack.geometry.embedding import EmbeddingSpace
from geoattack.models.hycoclip import Towers

GEOMETRIES = ["lorentz", "poincare", "cosine"]
TINY = Towers(width=16, depth=2, heads=2, text_width=8, text_depth=2, text_heads=2, embedding=12, image_size=32)
SIDE = 8


def tiny_hycoclip(hyperbolic=True):
    pytest.importorskip("open_clip")
    return ga.models.HyCoCLIP(TINY, hyperbolic)


def write_pictures(folder, count, side=SIDE):
    """Random pictures with one to three captions each. A caption reads "<image> <number>"."""
    image = pytest.importorskip("PIL.Image")
    rng, paths = np.random.default_rng(0), [folder / f"{i}.png" for i in range(count)]
    for path in paths:
        image.fromarray(rng.integers(64, 192, (side, side, 3), dtype=np.uint8)).save(path)
    return ga.data.CaptionedImages(paths, [[f"{i} {j}" for j in range(1 + i % 3)] for i in range(count)])


def aligned_encoder(data, geometry="lorentz", c=0.7):
    """A random image tower, and a text tower that puts each caption near its image."""
    space = EmbeddingSpace(geometry, c)
    tower = nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE**2, 32), nn.Tanh(), nn.Dropout(), nn.Linear(32, 16, False))
    with torch.no_grad():
        features = tower.eval()(4 * data.pixels(SIDE) - 2)
    near = features[:, None] + 0.07 * torch.randn(len(data), 3, 16)
    tower.train()  # the evaluation must see to eval mode

    def encode_text(texts):
        return space.from_tangent(torch.stack([near[tuple(map(int, text.split()))] for text in texts]))

    def encode_image(pixels):
        return space.from_tangent(tower(4 * pixels - 2).float())

    return ga.models.DualEncoder(encode_image, encode_text, geometry, c=c, image_size=SIDE), tower


def textbook_distances(space, x, y):
    """The table in float64 plain torch. Each entry is computed from its own pair, so equal pairs tie."""
    x, y, c = x.double()[:, None], y.double()[None], space.c
    if space.geometry == "cosine":
        return 1 - (x * y).sum(-1) / (x.norm(dim=-1) * y.norm(dim=-1))
    if space.geometry == "poincare":
        room = (1 - c * x.square().sum(-1)) * (1 - c * y.square().sum(-1))
        return (1 + 2 * c * (x - y).square().sum(-1) / room).acosh() / c**0.5
    x, y = x[..., 1:], y[..., 1:]
    times = ((1 / c + x.square().sum(-1)) * (1 / c + y.square().sum(-1))).sqrt()
    return (c * (times - (x * y).sum(-1))).clamp(min=1).acosh() / c**0.5


def counted_ranks(table, owners):
    """(text-to-image, image-to-text), one query at a time."""

    def place(distances, right):
        return 1 + int((distances[~right] <= distances[right].min()).sum())

    images = torch.arange(len(table))
    return (
        torch.tensor([place(column, images == owner) for column, owner in zip(table.T, owners, strict=True)]),
        torch.tensor([place(row, owners == image) for row, image in zip(table, images, strict=True)]),
    )


def owners_of(data):
    return torch.tensor([int(text.split()[0]) for text in data.texts])
