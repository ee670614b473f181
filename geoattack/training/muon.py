"""Muon (Jordan et al., 2024) for convolution filters, which `torch.optim.Muon` refuses."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonal factor of the Nesterov momentum, with one row for each output channel."""

    def __init__(self, filters: Iterable[Tensor], lr: float, weight_decay: float, momentum: float = 0.9) -> None:
        super().__init__(filters, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)  # filters of one shape are orthogonalised together
            for weight in group["params"]:
                if weight.grad is not None:
                    average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                    average.lerp_(weight.grad, 1 - group["momentum"])
                    alike[weight.shape].append((weight, weight.grad.lerp(average, group["momentum"]).flatten(1)))
            for pairs in alike.values():
                weights, directions = zip(*pairs, strict=True)
                for weight, step in zip(weights, orthogonalise(torch.stack(directions)), strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(step.view(weight.shape), alpha=group["lr"])


def orthogonalise(matrices: Tensor) -> Tensor:
    """Take the singular values of each of (count, rows, columns) to about 1, by five Newton-Schulz steps."""
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
