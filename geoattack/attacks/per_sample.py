"""Tensors whose first axis counts samples."""

from copy import copy
from typing import Self

import torch
from torch import Tensor


class PerSample:
    """An object whose tensor attributes all have one entry for each sample, so that it can be indexed like a batch."""

    def __getitem__(self, rows: Tensor) -> Self:
        part = copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor | PerSample):
                setattr(part, name, value[rows])
        return part


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """(batch,) or a scalar, shaped to broadcast over `like` (batch, ...)."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def choose(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(per_row(mask, chosen), chosen, other)


def as_rows(x: Tensor) -> Tensor:
    """(batch, everything else)."""
    return x.flatten(1) if x.ndim > 1 else x[:, None]


def peak(x: Tensor) -> Tensor:
    """Each sample's largest magnitude; NaN if it holds one."""
    return as_rows(x).abs().amax(1)


def refuse(bad: Tensor, problem: str) -> None:
    """Raise a ValueError that names the first sample with a true entry in `bad` (batch, ...)."""
    if bad.any():
        samples = as_rows(bad).any(1).nonzero()[:, 0].tolist()
        others = f" (and {len(samples) - 1} more)" if len(samples) > 1 else ""
        raise ValueError(f"sample {samples[0]}{others} {problem}")
