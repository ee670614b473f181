"""The Euclidean twin of the Poincaré ResNet."""

from collections.abc import Sequence

from torch import Tensor, nn

from geoattack.kernels.precision import widened, without_autocast
from geoattack.models.poincare.layers import Classifier, Space, convolve
from geoattack.models.poincare.resnet import ResNet, require_curvature


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs)
        self.downsample = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x if self.downsample is None else convolve(x, self.downsample.weight, self.downsample.bias, 2)
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + shortcut).relu_()


class EuclideanResNet(ResNet):
    """`PoincareResNet`'s topology and input, with ordinary layers.

    With a `curvature`, the classifier alone is hyperbolic, in the authors' variant.
    """

    samples_interact = False

    def __init__(
        self,
        depth: int = 20,
        widths: Sequence[int] = (8, 16, 32),
        classes: int = 10,
        channels: int = 3,
        curvature: float | None = None,
    ) -> None:
        super().__init__(depth, widths, classes, channels)
        self.curvature = None if curvature is None else require_curvature(curvature)
        self.hyperbolic = curvature is not None
        self.conv, self.bn = nn.Conv2d(channels, widths[0], 3, 1, 1), nn.BatchNorm2d(widths[0])
        self.group1, self.group2, self.group3 = self._groups(_Block)
        self.fc = Classifier(widths[2], classes) if self.hyperbolic else nn.Linear(widths[2], classes)

    def forward(self, x: Tensor) -> Tensor:
        features = self.features(x)
        if self.curvature is None:
            return self.fc(features)
        space = Space.of(self.curvature, True, self.fc.weight.dtype)
        return without_autocast(self.fc)(widened(features), space)

    def features(self, x: Tensor) -> Tensor:
        """What the classifier reads: the mean of the last activations, (batch, widths[2])."""
        self._check(x)
        x = self.bn(self.conv(2 * x.to(self.fc.weight.dtype) - 1)).relu_()
        for block in (*self.group1, *self.group2, *self.group3):
            x = block(x)
        return x.mean((2, 3))
