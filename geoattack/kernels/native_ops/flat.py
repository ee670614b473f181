"""Launchers for the steps of csrc/flat.h. `torch_ops.flat` says what each computes."""

from typing import Any

import torch
from torch import Tensor

from geoattack.kernels.native_ops.buffers import kernels, readable, run
from geoattack.kernels.torch_ops.flat import with_narrow_centres


@with_narrow_centres
def linf_step(
    x: Tensor, gradient: Tensor, size: Tensor, center: Tensor, radius: Tensor, low: float, high: float
) -> Tensor:
    return _step(kernels("loop", x.dtype).linf_step, x, gradient, size, center, radius, low, high)


def l2_step(
    x: Tensor, gradient: Tensor, size: Tensor, center: Tensor, radius: Tensor, low: float, high: float
) -> Tensor:
    return _step(kernels("loop", x.dtype).l2_step, x, gradient, size, center, radius, low, high)


def _step(
    kernel: Any, x: Tensor, gradient: Tensor, size: Tensor, center: Tensor, radius: Tensor, *bounds: float
) -> Tensor:
    dtype, shape, out = x.dtype, x.shape, x.new_empty(x.shape)
    gradient, center = readable(gradient, dtype, shape), readable(center, dtype, shape)
    size, radius = readable(size, torch.float64, shape[:1]), readable(radius, torch.float64, shape[:1])
    run(kernel, shape[0], shape[1], x.contiguous(), gradient, size, center, radius, *bounds, out)
    return out
