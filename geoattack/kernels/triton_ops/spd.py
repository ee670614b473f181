"""The SPD primitives of `torch_ops.spd`, each as one kernel, or as torch's products round our eigensolver.

A program holds M matrices of order n, padded with zeros to (M, N, N).
"""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from geoattack.kernels.torch_ops import spd as reference
from geoattack.kernels.triton_ops.arithmetic import (
    INFINITY,
    add,
    binade,
    epsilon,
    larger,
    largest_entry,
    matmul,
    symmetric,
    transpose,
)
from geoattack.kernels.triton_ops.jacobi import WARP_COLUMN_BITS, decompose
from geoattack.kernels.triton_ops.launch import launch, samples_per_program

MAX_SIZE = 64
# These are mostly products, at which cuBLAS is hard to beat.
congruence, sandwich, sandwich_backward = reference.congruence, reference.sandwich, reference.sandwich_backward
eigh_backward, pencil_backward = reference.eigh_backward, reference.pencil_backward
CLOSE = tl.constexpr(reference.CLOSE)
TAYLOR_NORM = tl.constexpr(0.125)  # up to this norm, 5 terms of exp are exact in float32 and 10 in float64
MAX_SQUARINGS = tl.constexpr(32)


def eigh(x: Tensor, max_skew: float | None = None) -> tuple[Tensor, Tensor]:
    values, vectors = x.new_empty(x.shape[:-1]), x.new_empty(x.shape)
    _run(_eigh, x, values, vectors, max_skew)
    return values, vectors


def eigvalsh(x: Tensor, max_skew: float | None = None) -> Tensor:
    values = x.new_empty(x.shape[:-1])
    _run(_eigh, x, values, None, max_skew)
    return values


def compose(vectors: Tensor, mapped: Tensor) -> Tensor:
    out = vectors.new_empty(vectors.shape)
    _run(_compose, vectors, mapped, out)
    return out


def compose_backward(
    vectors: Tensor, values: Tensor, mapped: Tensor, slopes: Tensor, gradient: Tensor, w: Tensor | None = None
) -> Tensor:
    out = vectors.new_empty(vectors.shape)
    _run(_compose_backward, vectors, values, mapped, slopes, gradient, out)
    return out if w is None else congruence(out, w.T)


def rpgd_step(root: Tensor, factor: Tensor, gradient: Tensor, size: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    new_root, point = root.new_empty(root.shape), root.new_empty(root.shape)
    _run(_rpgd_step, root, factor, gradient, size, radius, new_root, point)
    return new_root, point


matrix_function = partial(reference.matrix_function, eigh=eigh, compose=compose)
pencil = partial(reference.pencil, eigh=eigh, eigvalsh=eigvalsh)


def _run(kernel: triton.KernelInterface, matrices: Tensor, *others: Tensor | float | None) -> None:
    batch, n = matrices.shape[:-2].numel(), matrices.shape[-1]
    padded = max(4, triton.next_power_of_2(n))
    # As many matrices as one warp has registers for. Only Jacobi gains from keeping a large matrix in a single warp.
    per_warp = WARP_COLUMN_BITS.value // (padded * matrices.element_size() * 8)
    most_for_one_warp = 16 if kernel in (_compose, _compose_backward) else 32
    warps = 1 if per_warp and padded <= most_for_one_warp else padded // 8
    count = samples_per_program(batch, padded * padded, on_gpu=max(1, per_warp))
    inputs = [t.contiguous() if isinstance(t, Tensor) else t for t in others]
    # Both columns of a pair must get the same sums, bit for bit. In one warp they run the same instructions; across
    # warps they do not, and the compiler might fuse those differently. Without maxnreg it spills to raise occupancy.
    options = {"num_warps": warps, "enable_fp_fusion": warps == 1, "maxnreg": 255}
    launch(kernel, triton.cdiv(batch, count), matrices.contiguous(), *inputs, batch, n=n, N=padded, M=count, **options)


@triton.jit
def _layout(batch: tl.tensor, n: tl.constexpr, N: tl.constexpr, M: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's sample, row and column indices, and the offsets and mask of its entries."""
    sample = tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)[:, None, None]
    i = tl.arange(0, N)[None, :, None]
    j = tl.arange(0, N)[None, None, :]
    return sample, i, j, sample * (n * n) + (i * n + j), (sample < batch) & (i < n) & (j < n)


@triton.jit
def _mirror_lower(x: tl.tensor) -> tl.tensor:
    """Exactly symmetric, whatever the compiler fuses."""
    index = tl.arange(0, x.shape[2])
    return tl.where(index[None, :, None] >= index[None, None, :], x, transpose(x))


@triton.jit(do_not_specialize=["batch"])
def _eigh(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    vectors_ptr: tl.tensor,
    max_skew: tl.constexpr,
    batch: tl.tensor,
    n: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    sample, i, j, offsets, mask = _layout(batch, n, N, M)
    x = tl.load(x_ptr + offsets, mask, 0.0)
    if max_skew is None:
        x = _mirror_lower(x)
    else:
        skewed = largest_entry(x - transpose(x)) > largest_entry(x) * tl.full((), max_skew, x.dtype)
        x = tl.where(skewed, INFINITY, symmetric(x))
    values, vectors = decompose(x, n)
    good = values == values
    key = tl.where(good & (j < n), values, INFINITY)
    before = (transpose(key) < key) | ((transpose(key) == key) & (i < j))
    rank = tl.reduce(before.to(tl.int32), 1, add, keep_dims=True)
    tl.store(values_ptr + sample * n + rank, values, (sample < batch) & (j < n))
    if vectors_ptr is not None:
        tl.store(vectors_ptr + sample * (n * n) + (i * n + rank), tl.where(good, vectors, values), mask)


@triton.jit(do_not_specialize=["batch"])
def _compose(
    vectors_ptr: tl.tensor,
    mapped_ptr: tl.tensor,
    out_ptr: tl.tensor,
    batch: tl.tensor,
    n: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    sample, _i, j, offsets, mask = _layout(batch, n, N, M)
    vectors = tl.load(vectors_ptr + offsets, mask, 0.0)
    mapped = tl.load(mapped_ptr + sample * n + j, (sample < batch) & (j < n), 0.0).to(vectors.dtype)
    tl.store(out_ptr + offsets, _mirror_lower(matmul(vectors * mapped, transpose(vectors))), mask)


@triton.jit
def _close(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.abs(a - b) <= (tl.abs(a) + tl.abs(b)) * tl.full((), CLOSE, a.dtype)


@triton.jit(do_not_specialize=["batch"])
def _compose_backward(
    vectors_ptr: tl.tensor,
    values_ptr: tl.tensor,
    mapped_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    out_ptr: tl.tensor,
    batch: tl.tensor,
    n: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    sample, _i, j, offsets, mask = _layout(batch, n, N, M)
    spectrum, present = sample * n + j, (sample < batch) & (j < n)
    values = tl.load(values_ptr + spectrum, present, 0.0)
    mapped = tl.load(mapped_ptr + spectrum, present, 0.0)
    slopes = tl.load(slopes_ptr + spectrum, present, 0.0)
    gaps = transpose(values) - values
    merged = (gaps == 0) | (_close(transpose(mapped), mapped) & _close(transpose(slopes), slopes))
    divided = tl.where(merged, (transpose(slopes) + slopes) * 0.5, (transpose(mapped) - mapped) / gaps)
    divided = tl.where(mask, divided.to(out_ptr.dtype.element_ty), 0.0)
    vectors = tl.load(vectors_ptr + offsets, mask, 0.0)
    gradient = symmetric(tl.load(gradient_ptr + offsets, mask, 0.0))
    inner = divided * matmul(transpose(vectors), matmul(gradient, vectors))
    tl.store(out_ptr + offsets, matmul(matmul(vectors, inner), transpose(vectors)), mask)


@triton.jit
def _projected_root(s: tl.tensor, radius: tl.tensor, n: tl.constexpr) -> tl.tensor:
    values, vectors = decompose(_mirror_lower(s), n)
    inside = tl.arange(0, s.shape[2])[None, None, :] < n
    floor = tl.reduce(tl.where(values > 0, values, 0.0), 2, larger, keep_dims=True) * epsilon(s.dtype)
    logs = tl.where(inside, tl.log(tl.where(values < floor, floor, values)), 0.0)
    distance = tl.sqrt(tl.reduce(logs * logs, 2, add, keep_dims=True))
    shrink = tl.where(distance > radius, radius / distance, 1.0)
    return transpose(vectors * tl.exp(logs * shrink * 0.5))


@triton.jit
def _rescaled(x: tl.tensor) -> tl.tensor:
    """x with its largest entry brought near 1, or zero if x is not finite."""
    peak = largest_entry(x)
    return tl.where(peak < INFINITY, x * binade(peak)[1], 0.0)


@triton.jit
def _step_increment(direction: tl.tensor, size: tl.tensor) -> tl.tensor:
    """exp(W) − I, for W of norm `size` along `direction`, by scaling and squaring."""
    TERMS: tl.constexpr = 5 if direction.dtype == tl.float32 else 10
    squares = tl.reduce(tl.reduce(direction * direction, 1, add, keep_dims=True), 2, add, keep_dims=True)
    squarings = tl.where(tl.abs(size) > TAYLOR_NORM, tl.ceil(tl.log2(tl.abs(size) / TAYLOR_NORM)), 0.0)
    squarings = tl.minimum(squarings, MAX_SQUARINGS).to(tl.int32)
    halvings = (tl.full(size.shape, 1, tl.int64) << squarings).to(size.dtype)
    w = direction * tl.where(squares > 0, size / (tl.sqrt(squares) * halvings), 0.0)
    increment = w * (1.0 / tl.full((), TERMS, w.dtype))
    for term in range(TERMS - 1, 0, -1):
        increment = (w + matmul(w, increment)) * (1.0 / tl.full((), term, w.dtype))
    while tl.reduce(squarings, None, larger) > 0:
        increment = tl.where(squarings > 0, increment * 2 + matmul(increment, increment), increment)
        squarings -= 1
    return increment


@triton.jit(do_not_specialize=["batch"])
def _rpgd_step(
    root_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    size_ptr: tl.tensor,
    radius_ptr: tl.tensor,
    new_root_ptr: tl.tensor,
    point_ptr: tl.tensor,
    batch: tl.tensor,
    n: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    # Root and factor are read twice: holding them in between would cost registers. The eviction policy keeps
    # the compiler from merging the reads.
    sample, _i, _j, offsets, mask = _layout(batch, n, N, M)
    frame = _rescaled(matmul(tl.load(root_ptr + offsets, mask, 0.0), tl.load(factor_ptr + offsets, mask, 0.0)))
    gradient = _rescaled(tl.load(gradient_ptr + offsets, mask, 0.0))
    direction = _rescaled(symmetric(matmul(matmul(frame, gradient), transpose(frame))))
    increment = _step_increment(direction, tl.load(size_ptr + sample, sample < batch, 0.0).to(frame.dtype))
    root = tl.load(root_ptr + offsets, mask, 0.0, eviction_policy="evict_first")
    moved = matmul(transpose(root), root + matmul(increment, root))
    root = _projected_root(moved, tl.load(radius_ptr + sample, sample < batch, 0.0).to(frame.dtype), n)
    tl.store(new_root_ptr + offsets, root, mask)
    frame = matmul(root, tl.load(factor_ptr + offsets, mask, 0.0, eviction_policy="evict_first"))
    tl.store(point_ptr + offsets, _mirror_lower(matmul(transpose(frame), frame)), mask)
