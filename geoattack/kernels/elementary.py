"""The functions of eigenvalues that every back end knows by name."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

ROUNDING = 1e-4
"""Asymmetry, or a negative eigenvalue, beyond this share of a matrix's size is a fault and not rounding."""


class Elementary(NamedTuple):
    """log λ, exp λ or λᵖ, on ascending float64 eigenvalues (batch, n). Outside its domain it is NaN."""

    kind: Literal["log", "exp", "power"]
    p: float = 0.0

    def value(self, values: Tensor) -> Tensor:
        if self.kind == "power":
            return self._domain(values).pow(self.p) if self.p else self._domain(values) * 0 + 1  # NaN⁰ would be 1
        return values.exp() if self.kind == "exp" else _positive(values).log()

    def slope(self, values: Tensor) -> Tensor:
        if self.kind == "power":
            return self.p * self._domain(values).pow(self.p - 1)
        return values.exp() if self.kind == "exp" else values.reciprocal()

    def _domain(self, values: Tensor) -> Tensor:
        if self.p < 0:
            return _positive(values)
        return values.relu().masked_fill(values < -ROUNDING * values[:, -1:], torch.nan)


def _positive(values: Tensor) -> Tensor:
    return torch.threshold(values, 0, torch.nan)
