"""The Poincaré ResNet, and the plan that it shares with its Euclidean twin."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import index
from typing import Literal

import torch
from torch import Tensor, nn

from geoattack.kernels.precision import without_autocast, working_dtype
from geoattack.models.poincare.layers import BatchNorm, Block, Classifier, Convolution, Pixels, Space

Variant = Literal["textbook", "authors"]


class ResNet(nn.Module):
    """A stem, three groups of blocks, the last two of which halve the image, a mean over pixels and a classifier."""

    def __init__(self, depth: int, widths: Sequence[int], classes: int, channels: int) -> None:
        super().__init__()
        depth, classes, channels, widths = index(depth), index(classes), index(channels), tuple(map(index, widths))
        if depth < 8 or depth % 6 != 2:
            raise ValueError(f"depth must be 6n + 2, such as 8, 14, 20 or 32, not {depth}")
        if len(widths) != 3 or min(widths) < 1:
            raise ValueError(f"widths must be three positive numbers, not {widths}")
        if classes < 1 or channels < 1:
            raise ValueError(f"classes and channels must be positive, not {classes} and {channels}")
        self.depth, self.widths, self.classes, self.channels = depth, widths, classes, channels

    def _groups(self, block: Callable[[int, int, int], nn.Module]) -> list[nn.ModuleList]:
        return [
            nn.ModuleList([block(inputs, width, stride), *(block(width, width, 1) for _ in range(self.depth // 6 - 1))])
            for inputs, width, stride in zip((self.widths[0], *self.widths[:2]), self.widths, (1, 2, 2), strict=True)
        ]

    def _check(self, x: Tensor) -> None:
        if x.ndim != 4 or x.shape[1] != self.channels or 0 in x.shape[2:]:
            expected = f"images (batch, {self.channels}, height, width)"
            raise ValueError(f"this {type(self).__name__} takes {expected}, not shape {tuple(x.shape)}")
        if not x.is_floating_point():
            raise ValueError(f"this {type(self).__name__} takes pixels in [0, 1], not {x.dtype}: divide by 255")


def require_curvature(curvature: float) -> float:
    if not 0 < curvature < math.inf:
        raise ValueError(f"curvature must be positive and finite (the space has curvature −c), not {curvature}")
    return float(curvature)


class PoincareResNet(ResNet):
    """A residual network on the Poincaré ball, for images (batch, channels, height, width) with pixels in [0, 1].

    Args:
        depth: 6n + 2, for n blocks in each of the three groups.
        widths: the channels of each group.
        classes: the number of logits, which are a tangent vector at the origin.
        channels: of the images, which may have any size.
        curvature: c, for a ball of curvature −c.
        variant: "textbook", or "authors" for the function of the published code. Its batch norm always uses the
            batch's statistics, so a prediction depends on the rest of the batch.

    The computation runs in the wider of the input's and the weights' dtypes, and never in half precision.
    """

    hyperbolic = True

    def __init__(
        self,
        depth: int = 20,
        widths: Sequence[int] = (8, 16, 32),
        classes: int = 10,
        channels: int = 3,
        curvature: float = 0.1,
        variant: Variant = "textbook",
    ) -> None:
        super().__init__(depth, widths, classes, channels)
        if variant not in ("textbook", "authors"):
            raise ValueError(f"variant must be 'textbook' or 'authors', not {variant!r}")
        self.curvature, self.variant = require_curvature(curvature), variant
        self.samples_interact = variant == "authors"
        stored = variant == "textbook"
        self.conv, self.bn = Convolution(channels, widths[0], 3), BatchNorm(widths[0], stored)
        self.group1, self.group2, self.group3 = self._groups(partial(Block, stored=stored))
        self.fc = Classifier(widths[2], classes)

    @without_autocast
    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.features(x), self._space())

    @without_autocast
    def features(self, x: Tensor) -> Tensor:
        """What the classifier reads: the mean of the last tangent vectors, (batch, widths[2])."""
        self._check(x)
        space = self._space()
        x = x.to(working_dtype(x.dtype, self.fc.weight.dtype)).contiguous(memory_format=torch.channels_last)
        pixels = Pixels.of((x.permute(0, 2, 3, 1) - 0.5) * (2 * space.root))
        pixels = self.bn(self.conv.operands(pixels, space), space)
        for block in (*self.group1, *self.group2, *self.group3):
            pixels = block(pixels, space)
        return pixels.tangent.mean((1, 2)) / space.root

    def _space(self) -> Space:
        return Space.of(self.curvature, self.variant == "authors", self.fc.weight.dtype)
