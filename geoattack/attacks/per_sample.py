"""Tensors whose first axis counts samples."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Self

import torch
from torch import Tensor

from geoattack.kernels.dispatch import select
from geoattack.kernels.precision import widened


class PerSample:
    """An object whose tensors, alone or in plain tuples, all have a row for each sample. It indexes like a batch."""

    def __getitem__(self, rows: Tensor) -> Self:
        """`rows` holds indices. index_select copies whole rows, several times faster than indexing does."""
        part = copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(part, name, value.index_select(0, rows))
            elif isinstance(value, PerSample):
                setattr(part, name, value[rows])
            elif type(value) is tuple and all(isinstance(item, Tensor) for item in value):
                setattr(part, name, tuple(item.index_select(0, rows) for item in value))
        return part


class SampleError(ValueError):
    """Something is wrong with particular samples."""

    def __init__(self, samples: list[int], problem: str) -> None:
        super().__init__(samples, problem)
        self.samples, self.problem = samples, problem

    def __str__(self) -> str:
        others = f" (and {len(self.samples) - 1} more)" if len(self.samples) > 1 else ""
        return f"sample {self.samples[0]}{others} {self.problem}"


@contextmanager
def samples_from(first: int) -> Iterator[None]:
    """Within one batch of a larger set, errors name samples by their place in the set."""
    try:
        yield
    except SampleError as error:
        raise SampleError([first + sample for sample in error.samples], error.problem) from None


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """(batch,) or a scalar, shaped to broadcast over `like` (batch, ...)."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def choose(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(per_row(mask, chosen), chosen, other)


def as_rows(x: Tensor) -> Tensor:
    """(batch, everything else)."""
    return x.flatten(1) if x.ndim > 1 else x[:, None]


def indices(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]


def peak(x: Tensor) -> Tensor:
    """Each sample's largest magnitude; NaN if it holds one."""
    return as_rows(x).abs().amax(1)


def flag_stalled(gradient: Tensor, stalled: Tensor) -> Tensor:
    """Set `stalled` (batch,), in place, for each sample whose gradient is zero or not finite."""
    select("tally", gradient).flag_stalled(widened(as_rows(gradient)), stalled)
    return stalled


def refuse(bad: Tensor, problem: str) -> None:
    """Raise a ValueError that names the first sample with a true entry in `bad` (batch, ...)."""
    if bad.any():
        raise SampleError(indices(as_rows(bad).any(1)).tolist(), problem)
