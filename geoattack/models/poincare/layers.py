"""The layers. Activations are tangent vectors times √c, (batch, height, width, channels)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from geoattack.kernels.precision import working_dtype
from geoattack.kernels.rows.call import call
from geoattack.kernels.rows.formulas import network


class Space(NamedTuple):
    """What every layer of one network shares."""

    root: float  # √c
    longest: float  # the clip, as the length of a tangent vector
    highest: float  # and as a time coordinate less 1
    authors: bool

    @classmethod
    def of(cls, curvature: float, authors: bool, dtype: torch.dtype) -> "Space":
        radius = 1 - (1e-5 if authors and dtype == torch.float64 else 4e-3)
        return cls(math.sqrt(curvature), math.atanh(radius), 2 * radius**2 / (1 - radius**2), authors)


class Pixels(NamedTuple):
    tangent: Tensor
    square: Tensor  # each pixel's squared norm, (batch, height, width, 1)

    @classmethod
    def of(cls, tangent: Tensor) -> "Pixels":
        return cls(tangent, *call(network.squared_norm, tangent))


Operands = tuple[Tensor | float, ...]


class Convolution(nn.Module):
    """The linear layer of HNN++ on each β-concatenated patch. Row k of `weight` is a hyperplane's normal."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.size, self.stride = size, stride
        self.beta = math.exp(_log_beta(inputs * size**2 / 2) - _log_beta(inputs / 2))
        self.weight = nn.Parameter(torch.randn(outputs, inputs, size, size) * (0.5 / math.sqrt(inputs * size**2)))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Pixels, space: Space) -> Tensor:
        return call(network.linear_tangent, *self.operands(x, space), float(space.authors))[0]

    def operands(self, x: Pixels, space: Space) -> Operands:
        """What the formulas of this layer start with."""
        normals, bias = self.weight.flatten(1).to(x.tangent.dtype), self.bias.unsqueeze(1)
        filters, gain, offset = call(network.linear_constants, normals, bias, space.root, self.beta)
        products = convolve(x.tangent.permute(0, 3, 1, 2), filters.view_as(self.weight), None, self.stride)
        square = _box_sum(x.square, self.size, self.stride, self.beta**2)
        return products.permute(0, 2, 3, 1), square, gain.view(-1), offset.view(-1), space.longest


def convolve(images: Tensor, filters: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """An ordinary convolution of (batch, channels, height, width), padded by half the filters' size."""
    if filters.shape[3] == 1:
        # For a strided 1 × 1 filter on a few channels stored last, oneDNN's weight gradient corrupts the heap.
        images, stride = images[..., ::stride, ::stride], 1
    return functional.conv2d(images, filters, bias, stride, filters.shape[3] // 2)


def _log_beta(a: float) -> float:
    """log B(a, ½), less a constant."""
    return math.lgamma(a) - math.lgamma(a + 0.5)


def _box_sum(square: Tensor, size: int, stride: int, factor: float) -> Tensor:
    """`factor` times the sum over each patch of (batch, height, width, 1).

    Two products with band matrices are several times faster than pooling or convolving a single channel.
    """
    down, across = (_band(n, size, stride, square.dtype, square.device) for n in square.shape[1:3])
    return (down @ (square.squeeze(3) @ (factor * across.T))).unsqueeze(3)


def _band(length: int, size: int, stride: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=dtype, device=device).triu_(-(size // 2)).tril_(size // 2)[::stride]


class BatchNorm(nn.Module):
    """Moves the pixels' midpoint to exp₀(`centre`) and makes their root-mean-square distance from it |`spread`|."""

    running_midpoint: Tensor  # a tangent vector
    running_variance: Tensor

    def __init__(self, channels: int, stored: bool, spread: float = 1.0) -> None:
        super().__init__()
        self.stored = stored
        self.centre = nn.Parameter(torch.zeros(channels))
        self.spread = nn.Parameter(torch.tensor(spread))
        if stored:
            self.register_buffer("running_midpoint", torch.zeros(channels))
            self.register_buffer("running_variance", torch.ones(()))

    def forward(self, linear: Operands, space: Space, shortcut: Tensor | None = None) -> Pixels:
        """Finish a convolution, normalise, add the shortcut if there is one, and apply ReLU."""
        centre = call(network.norm_point, _widened(self.centre), space.root, space.longest)
        if self.stored and not self.training:
            midpoint = call(network.norm_point, _widened(self.running_midpoint), space.root, space.longest)
            stored = *linear, space.highest, *midpoint, *centre, self._stretch(self.running_variance)
            if shortcut is None:
                return Pixels(*call(network.linear_norm_relu, *stored))
            return Pixels(*call(network.linear_norm_residual, *stored, shortcut))

        w, rise = call(network.linear_point, *linear, float(space.authors), space.highest)
        found = call(network.norm_midpoint, w.sum((0, 1, 2)), rise.sum(), rise.numel(), space.root)
        midpoint, tangent = found[:2], found[2]
        variance = call(network.norm_squared_distance, w, rise, *midpoint)[0].mean() / space.root**2
        if self.stored:
            self.running_midpoint.lerp_(tangent.detach().to(self.running_midpoint.dtype), 0.1)
            self.running_variance.lerp_(variance.detach().to(self.running_variance.dtype), 0.1)
        operands = w, rise, space.longest, *midpoint, *centre, self._stretch(variance)
        if shortcut is None:
            return Pixels(*call(network.norm_relu, *operands))
        if not space.authors:
            return Pixels(*call(network.norm_residual, *operands, space.highest, shortcut))
        (branch,) = call(network.norm_tangent, *operands)
        (rows,) = call(network.tangent_residual, branch.mT, shortcut.mT, space.longest)  # each image row is a vector
        return Pixels.of(rows.mT)

    def _stretch(self, variance: Tensor) -> Tensor:
        return self.spread.abs() * (_widened(variance) + 1e-6).rsqrt()


def _widened(x: Tensor) -> Tensor:
    return x.to(working_dtype(x.dtype))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, stored: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = Convolution(inputs, outputs, 3, stride), BatchNorm(outputs, stored)
        # A new block is close to the identity, which trains faster.
        self.conv2, self.bn2 = Convolution(outputs, outputs, 3), BatchNorm(outputs, stored, spread=0.3)
        self.downsample = Convolution(inputs, outputs, 1, stride) if stride > 1 else None

    def forward(self, x: Pixels, space: Space) -> Pixels:
        shortcut = x.tangent if self.downsample is None else self.downsample(x, space)
        inner = self.bn1(self.conv1.operands(x, space), space)
        return self.bn2(self.conv2.operands(inner, space), space, shortcut)


class Classifier(nn.Module):
    """The linear layer of HNN++, from tangent vectors (batch, inputs) at curvature −c to tangent vectors."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) * (0.5 / math.sqrt(inputs)))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, features: Tensor, space: Space) -> Tensor:
        x = Pixels.of(features * space.root)
        normals = self.weight.to(features.dtype)
        filters, gain, offset = call(network.linear_constants, normals, self.bias.unsqueeze(1), space.root, 1.0)
        operands = x.tangent @ filters.T, x.square, gain.view(-1), offset.view(-1), space.longest
        return call(network.linear_tangent, *operands, float(space.authors))[0] / space.root
