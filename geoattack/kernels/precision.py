"""The dtypes that kernels compute in."""

from collections.abc import Callable
from functools import reduce, wraps
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x.to(dtype)`, at a tenth of its cost when there is nothing to do."""
    return x if x.dtype is dtype else x.to(dtype)


def working_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """Float32 or better."""
    if dtypes == (torch.float32,):
        return torch.float32
    return reduce(torch.promote_types, dtypes, torch.float32)


def widened(x: torch.Tensor) -> torch.Tensor:
    """x in float32 or better."""
    return cast(x, working_dtype(x.dtype))


def without_autocast(function: Callable[P, R]) -> Callable[P, R]:
    """Shield a function from the caller's autocast: a half-precision product ruins the small eigenvalues."""

    @wraps(function)
    def shielded(*args: P.args, **kwargs: P.kwargs) -> R:
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                with torch.autocast(device, enabled=False):
                    return shielded(*args, **kwargs)
        return function(*args, **kwargs)

    return shielded
