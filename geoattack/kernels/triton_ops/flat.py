"""The primitives of `torch_ops.flat`, each as one kernel. A program works on tiles of (ROWS, COLUMNS)."""

import triton
import triton.language as tl
from torch import Tensor

from geoattack.kernels.torch_ops.flat import with_narrow_centres
from geoattack.kernels.triton_ops.arithmetic import add, binade, divide, larger, square_root
from geoattack.kernels.triton_ops.launch import launch_rows


@with_narrow_centres
def linf_step(
    x: Tensor, gradient: Tensor, size: Tensor, center: Tensor, radius: Tensor, low: float, high: float
) -> Tensor:
    out, inputs = x.new_empty(x.shape), [tensor.contiguous() for tensor in (x, gradient, size, center, radius)]
    launch_rows(_linf_step, out, *inputs, float(low), float(high), split=True)
    return out


def l2_step(
    x: Tensor, gradient: Tensor, size: Tensor, center: Tensor, radius: Tensor, low: float, high: float
) -> Tensor:
    out, inputs = x.new_empty(x.shape), [tensor.contiguous() for tensor in (x, gradient, size, center, radius)]
    launch_rows(_l2_step, out, *inputs, float(low), float(high))
    return out


@triton.jit
def _clip(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)


@triton.jit
def _upper_corner(center: tl.tensor, radius: tl.tensor) -> tl.tensor:
    """center + radius, or the next number down if rounding has put it too far out."""
    rounded = center + radius
    bits = rounded.to(tl.int32 if center.dtype == tl.float32 else tl.int64, bitcast=True)
    down = (bits + tl.where(bits < 0, 1, -1)).to(center.dtype, bitcast=True)
    return tl.where(rounded - center > radius, down, rounded)


@triton.jit(do_not_specialize=["batch"])
def _linf_step(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    size_ptr: tl.tensor,
    center_ptr: tl.tensor,
    radius_ptr: tl.tensor,
    low: tl.float64,
    high: tl.float64,
    batch: tl.tensor,
    width: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (width + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // TILES).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % TILES).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    offsets, mask = row * width + column, (row < batch) & (column < width)
    x = tl.load(x_ptr + offsets, mask)
    gradient = tl.load(gradient_ptr + offsets, mask)
    size = tl.load(size_ptr + row, row < batch).to(x.dtype)
    moved = tl.where(gradient > 0, x + size, tl.where(gradient < 0, x - size, x))
    center, radius = tl.load(center_ptr + offsets, mask), tl.load(radius_ptr + row, row < batch).to(x.dtype)
    held = _clip(moved, -_upper_corner(-center, radius), _upper_corner(center, radius))
    tl.store(out_ptr + offsets, _clip(held, tl.full((), low, x.dtype), tl.full((), high, x.dtype)), mask)


@triton.jit
def _load_gradient(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    gradient = tl.load(pointers, mask, 0.0)
    LARGEST: tl.constexpr = 3.4028234663852886e38 if gradient.dtype == tl.float32 else 1.7976931348623157e308
    largest = tl.full((), LARGEST, gradient.dtype)
    return tl.where(gradient == gradient, tl.minimum(tl.maximum(gradient, -largest), largest), 0.0)


@triton.jit
def _accumulate(v: tl.tensor, inverse: tl.tensor, squares: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Add a tile to a running sum of (v·inverse)², lowering `inverse` so that no square overflows or vanishes."""
    peak = tl.reduce(tl.where(v == v, tl.abs(v), 0.0), 1, larger, keep_dims=True)
    lowered = tl.minimum(inverse, binade(peak)[1])
    ratio, scaled = divide(lowered, inverse), v * lowered
    return lowered, squares * ratio * ratio + tl.reduce(scaled * scaled, 1, add, keep_dims=True)


@triton.jit(do_not_specialize=["batch"])
def _l2_step(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    size_ptr: tl.tensor,
    center_ptr: tl.tensor,
    radius_ptr: tl.tensor,
    low: tl.float64,
    high: tl.float64,
    batch: tl.tensor,
    width: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Three passes over each row: the gradient's norm, the norm of the shift from the centre, the result."""
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :].to(tl.int64)
    zero = tl.full((ROWS, 1), 0, dtype)

    gradient_scale, squares = binade(zero)[1], zero
    for start in range(0, width, COLUMNS):
        offsets, mask = row * width + column + start, (row < batch) & (column + start < width)
        gradient_scale, squares = _accumulate(_load_gradient(gradient_ptr + offsets, mask), gradient_scale, squares)
    size = tl.load(size_ptr + row, row < batch, 0.0).to(dtype)
    stride = tl.where(squares > 0, divide(size, square_root(squares)), 0.0)

    shift_scale, squares = binade(zero)[1], zero
    for start in range(0, width, COLUMNS):
        offsets, mask = row * width + column + start, (row < batch) & (column + start < width)
        step = _load_gradient(gradient_ptr + offsets, mask) * gradient_scale * stride
        shift = tl.load(x_ptr + offsets, mask, 0.0) - tl.load(center_ptr + offsets, mask, 0.0) + step
        shift_scale, squares = _accumulate(shift, shift_scale, squares)
    distance = divide(square_root(squares), shift_scale)
    radius = tl.load(radius_ptr + row, row < batch, 0.0).to(dtype)
    shrink = tl.where(distance > radius, divide(radius, distance), 1.0)

    for start in range(0, width, COLUMNS):
        offsets, mask = row * width + column + start, (row < batch) & (column + start < width)
        step = _load_gradient(gradient_ptr + offsets, mask) * gradient_scale * stride
        center = tl.load(center_ptr + offsets, mask, 0.0)
        point = center + (tl.load(x_ptr + offsets, mask, 0.0) - center + step) * shrink
        tl.store(out_ptr + offsets, _clip(point, tl.full((), low, dtype), tl.full((), high, dtype)), mask)
