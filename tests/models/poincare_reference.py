"""The Poincaré ResNet as published: on the ball, with unfolded patches, in plain torch. And models worth testing."""

import math

import torch
from scipy.special import beta
from torch.nn import functional

import geoattack as ga


def dot(x, y):
    return (x * y).sum(-1, keepdim=True)


def norm(x):
    return x.norm(dim=-1, keepdim=True).clamp(min=1e-15)


class Reference:
    """Reads a float64 model's weights. Vectors lie along the last axis."""

    def __init__(self, model):
        self.model, self.c, self.s = model, model.curvature, math.sqrt(model.curvature)
        self.authors = getattr(model, "variant", "authors") == "authors"
        self.radius = (1 - (1e-5 if self.authors else 4e-3)) / self.s
        self.clipped = 0

    def clip(self, x):
        self.clipped += int((norm(x) > self.radius * (1 + 1e-9)).sum())
        return x * (self.radius / norm(x)).clamp(max=1)

    def exp0(self, v):
        return (self.s * norm(v)).tanh() * v / (self.s * norm(v))

    def enter(self, v):
        return self.clip(self.exp0(v))

    def log0(self, y):
        return (self.s * norm(y)).atanh() * y / (self.s * norm(y))

    def add(self, x, y):
        xy, xx, yy = self.c * dot(x, y), self.c * dot(x, x), self.c * dot(y, y)
        return ((1 + 2 * xy + yy) * x + (1 - xx) * y) / (1 + 2 * xy + xx * yy)

    def gyrate(self, u, v, w):
        return self.add(-self.add(u, v), self.add(u, self.add(v, w)))

    def linear(self, layer, t):
        z, shift, x, s = layer.weight.flatten(1), 2 * self.s * layer.bias, self.enter(t), self.s
        room, size = 1 - self.c * dot(x, x), norm(z).squeeze(1)
        factor = 2 * room if self.authors else 2 / room
        v = 2 * size / s * (s * factor * (x @ z.T) / size * shift.cosh() - (factor - 1) * shift.sinh()).asinh()
        w = (s * v).sinh() / s
        return self.log0(self.clip(w / (1 + (1 + self.c * dot(w, w)).sqrt())))

    def conv(self, layer, t, stride):
        channels, k = layer.weight.shape[1:3]
        patches = functional.pad(t, (0, 0, *[k // 2] * 4)).unfold(1, k, stride).unfold(2, k, stride).flatten(3)
        return self.linear(layer, patches * beta(channels * k * k / 2, 0.5) / beta(channels / 2, 0.5))

    def batch_norm(self, layer, t):
        x, centre, use_batch = self.enter(t), self.enter(layer.centre), self.authors or layer.training
        if use_batch:
            weight = 1 / (1 - self.c * dot(x, x))
            klein = (weight * x).mean((0, 1, 2)) / (weight.mean() - 0.5)
            midpoint = klein / (1 + (1 - self.c * dot(klein, klein)).sqrt())
        else:
            midpoint = self.enter(layer.running_midpoint)
        q = self.log0(self.add(-midpoint, x))
        variance = 4 * dot(q, q).mean() if use_batch else layer.running_variance
        moved = self.gyrate(centre, -midpoint, 0.01 * q) * 100  # a gyration is linear, but ⊕ needs points of the ball
        return self.log0(self.clip(self.add(centre, self.exp0((layer.spread**2 / (variance + 1e-6)).sqrt() * moved))))

    def residual(self, f, u):
        f, u = (f.mT, u.mT) if self.authors else (f, u)
        result = self.log0(self.add(self.enter(f), self.enter(u))).relu()
        return result.mT if self.authors else result

    def __call__(self, pixels):
        model = self.model
        t = self.batch_norm(model.bn, self.conv(model.conv, (pixels.permute(0, 2, 3, 1) - 0.5) / 0.5, 1)).relu()
        for number, group in enumerate((model.group1, model.group2, model.group3)):
            for index, block in enumerate(group):
                stride = 2 if number and not index else 1
                f = self.batch_norm(block.bn1, self.conv(block.conv1, t, stride)).relu()
                f = self.batch_norm(block.bn2, self.conv(block.conv2, f, 1))
                t = self.residual(f, self.conv(block.downsample, t, 2) if stride == 2 else t)
        return self.linear(model.fc, t.mean((1, 2)))


def noisy_resnet(variant="textbook", depth=8, widths=(3, 4, 5), **options):
    """A new model's biases, centres and stored statistics are 0 and 1, which would hide most faults."""
    model = ga.models.PoincareResNet(depth, widths, variant=variant, **options).double()
    for value in model.state_dict().values():
        value += 0.2 * torch.randn_like(value) if value.ndim else torch.rand(())
    return model.eval()
