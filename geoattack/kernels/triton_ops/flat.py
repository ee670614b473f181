"""The primitives of `torch_ops.flat`, each as one kernel. A program works on tiles of (ROWS, COLUMNS)."""

import triton
import triton.language as tl
from torch import Tensor

from geoattack.kernels.triton_ops.arithmetic import add, binade, divide, larger, square_root
from geoattack.kernels.triton_ops.launch import launch, samples_per_program

TILE = 2048
OPTIONS = {"num_warps": 8, "maxnreg": 255}  # without maxnreg the assembler spills to raise occupancy


def linf_step(x: Tensor, gradient: Tensor, size: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    rows, columns = _tile(x)
    programs = triton.cdiv(len(x), rows) * triton.cdiv(x.shape[1], columns)
    inputs = [tensor.contiguous() for tensor in (x, gradient, size, lower, upper)]
    launch(_linf_step, programs, out, *inputs, *x.shape, ROWS=rows, COLUMNS=columns, **OPTIONS)
    return out


def l2_step(
    x: Tensor, gradient: Tensor, size: Tensor, center: Tensor, radius: Tensor, low: float, high: float
) -> Tensor:
    out = x.new_empty(x.shape)
    rows, columns = _tile(x)
    inputs = [*(tensor.contiguous() for tensor in (x, gradient, size, center, radius)), float(low), float(high)]
    launch(_l2_step, triton.cdiv(len(x), rows), out, *inputs, *x.shape, ROWS=rows, COLUMNS=columns, **OPTIONS)
    return out


def _tile(x: Tensor) -> tuple[int, int]:
    columns = min(TILE, triton.next_power_of_2(max(1, x.shape[1])))
    return samples_per_program(len(x), columns, on_gpu=TILE // columns), columns


@triton.jit
def _clip(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["batch"])
def _linf_step(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    size_ptr: tl.tensor,
    lower_ptr: tl.tensor,
    upper_ptr: tl.tensor,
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
    tl.store(
        out_ptr + offsets, _clip(moved, tl.load(lower_ptr + offsets, mask), tl.load(upper_ptr + offsets, mask)), mask
    )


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
