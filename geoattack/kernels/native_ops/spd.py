"""Launchers for the SPD primitives of csrc/spd.h. `torch_ops.spd` says what each computes."""

import torch
from torch import Tensor

from geoattack.kernels.native_ops.library import library
from geoattack.kernels.torch_ops.spd import CLOSE

AUTO_SIZE = 192  # beyond it, LAPACK's blocked and threaded solver catches up


def eigh(x: Tensor, max_skew: float | None = None) -> tuple[Tensor, Tensor]:
    values, rows = x.new_empty(x.shape[:2]), x.new_empty(x.shape)
    _launch("eigh", x.contiguous(), values, rows, -1.0 if max_skew is None else max_skew)
    return values, rows.mT


def eigvalsh(x: Tensor, max_skew: float | None = None) -> Tensor:
    values = x.new_empty(x.shape[:2])
    _launch("eigh", x.contiguous(), values, 0, -1.0 if max_skew is None else max_skew)
    return values


def compose(vectors: Tensor, mapped: Tensor) -> Tensor:
    out = vectors.new_empty(vectors.shape)
    _launch("compose", vectors.mT.contiguous(), _buffer(mapped, torch.float64, vectors.shape[:2]), out)
    return out


def compose_backward(vectors: Tensor, values: Tensor, mapped: Tensor, slopes: Tensor, gradient: Tensor) -> Tensor:
    out = vectors.new_empty(vectors.shape)
    spectra = [_buffer(v, torch.float64, vectors.shape[:2]) for v in (values, mapped, slopes)]
    _launch("compose_backward", vectors.mT.contiguous(), *spectra, _buffer(gradient, out.dtype, out.shape), out, CLOSE)
    return out


def congruence(x: Tensor, w: Tensor) -> Tensor:
    k = w.shape[1]
    out = x.new_empty((len(x), k, k))
    _launch("congruence", x.contiguous(), _buffer(w, x.dtype, torch.Size((x.shape[1], k))), k, out)
    return out


def project(s: Tensor, radius: Tensor) -> Tensor:
    root = s.new_empty(s.shape)
    _launch("project", s.contiguous(), _buffer(radius, s.dtype, s.shape[:1]), root)
    return root


def rpgd_step(root: Tensor, factor: Tensor, gradient: Tensor, size: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    new_root, point = root.new_empty(root.shape), root.new_empty(root.shape)
    matrices = [_buffer(m, root.dtype, root.shape) for m in (root, factor, gradient)]
    lengths = [_buffer(v, root.dtype, root.shape[:1]) for v in (size, radius)]
    _launch("rpgd_step", *matrices, *lengths, new_root, point)
    return new_root, point


def _buffer(x: Tensor, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    """The kernels see only an address, so anything but the expected memory must stop here."""
    if x.dtype != dtype or x.shape != shape or not x.is_cpu:
        raise ValueError(f"expected {dtype} of shape {tuple(shape)} on the CPU, not {x.dtype} of {tuple(x.shape)}")
    return x.contiguous()


def _launch(name: str, matrices: Tensor, *arguments: Tensor | float) -> None:
    batch, n, columns = matrices.shape
    if n != columns or matrices.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"expected square float32 or float64 matrices, not {matrices.dtype} of {n} × {columns}")
    if batch and n:
        kernels = library().spd_float32 if matrices.dtype == torch.float32 else library().spd_float64
        addresses = [a.data_ptr() if isinstance(a, Tensor) else a for a in arguments]
        getattr(kernels, name)(batch, n, torch.get_num_threads(), matrices.data_ptr(), *addresses)
