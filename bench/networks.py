"""Networks as users and peers write them."""

from functools import cache

import torch
from torch import nn

import geoattack as ga
from bench.harness import DEVICE, peer

TWIN = "Euclidean twin"


class Residual(nn.Module):
    def __init__(self, branch, shortcut, activation, add=torch.add):
        super().__init__()
        self.branch, self.shortcut, self.activation, self.add = branch, shortcut, activation, add

    def forward(self, x):
        return self.activation(self.add(self.branch(x), self.shortcut(x)))


def resnet20(widths, convolution, norm, activation, add=torch.add):
    layers, inputs = [convolution(3, widths[0], 3, 1), norm(widths[0]), activation()], widths[0]
    for width in widths:
        for _ in range(3):
            stride = 1 if width == inputs else 2
            first, second = convolution(inputs, width, 3, stride), convolution(width, width, 3, 1)
            branch = nn.Sequential(first, norm(width), activation(), second, norm(width))
            shortcut = convolution(inputs, width, 1, 2) if stride == 2 else nn.Identity()
            layers.append(Residual(branch, shortcut, activation(), add))
            inputs = width
    return nn.Sequential(*layers)


class CommonResNet(nn.Module):
    """The usual CIFAR ResNet-20. It tells the attacks nothing about itself."""

    def __init__(self):
        super().__init__()
        self.body = resnet20((16, 32, 64), lambda i, o, k, s: nn.Conv2d(i, o, k, s, k // 2), nn.BatchNorm2d, nn.ReLU)
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.body(x).mean((2, 3)))


class HypllResNet(nn.Module):
    """`PoincareResNet`'s plan in HypLL's layers, with the batch norm at the midpoint, which is its faster one."""

    def __init__(self):
        super().__init__()
        layers, manifolds = peer("hypll.nn"), peer("hypll.manifolds.poincare_ball")
        self.ball = ball = manifolds.PoincareBall(manifolds.Curvature(0.1))
        self.body = resnet20(
            (8, 16, 32),
            lambda i, o, k, s: layers.HConvolution2d(i, o, k, ball, stride=s, padding=k // 2),
            lambda width: layers.HBatchNorm2d(width, ball, use_midpoint=True),
            lambda: layers.HReLU(ball),
            ball.mobius_add,
        )
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        point = self.ball.expmap(peer("hypll.tensors").TangentTensor(x - 0.5, man_dim=1, manifold=self.ball))
        return self.head(self.ball.logmap(None, self.body(point)).tensor.mean((2, 3)))


@cache
def digit_model(defended):
    torch.manual_seed(0)
    data = ga.data.digits()
    convolutions = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2), nn.ReLU()]
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(32 * 9, 64), nn.ReLU(), nn.Linear(64, 10)).to(DEVICE)
    defence = {"attack": "pgd", "attack_options": {"eps": 0.15, "steps": 3, "step_size": 0.08}} if defended else {}
    ga.train(model, data.x_train, data.y_train, epochs=15, **defence)
    return model, data.x_test.to(DEVICE), data.y_test.to(DEVICE)
