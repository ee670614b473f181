"""Device arithmetic that gives the same answers in the interpreter and on a GPU."""

import triton
import triton.language as tl

# `tl.reduce(x, axis, add)` compiles as `tl.sum` does, and spares the interpreter a slow call of a jit function.
add = tl.standard._sum_combine
larger = tl.standard._elementwise_max
smaller = tl.standard._elementwise_min

INFINITY = tl.constexpr(float("inf"))
DOT_DEPTH = tl.constexpr(16)  # the least that tl.dot takes


@triton.jit
def epsilon(dtype: tl.constexpr) -> tl.tensor:
    return tl.full((), 2.0**-23 if dtype == tl.float32 else 2.0**-52, dtype)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded, which the float32 operator is not on a GPU."""
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def square_root(x: tl.tensor) -> tl.tensor:
    """Correctly rounded, which the float32 `tl.sqrt` is not on a GPU."""
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def binade(peak: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The power of two at or below `peak` and its inverse, both kept normal numbers. Scaling by them is exact."""
    if peak.dtype == tl.float32:
        exponent = tl.minimum(tl.maximum(peak.to(tl.int32, bitcast=True) >> 23, 1), 253)
        unit, inverse = exponent << 23, (254 - exponent) << 23
    else:
        exponent = tl.minimum(tl.maximum(peak.to(tl.int64, bitcast=True) >> 52, 1), 2045)
        unit, inverse = exponent << 52, (2046 - exponent) << 52
    return unit.to(peak.dtype, bitcast=True), inverse.to(peak.dtype, bitcast=True)


@triton.jit
def largest_entry(x: tl.tensor) -> tl.tensor:
    """max|x| of each matrix in (matrices, N, N), as (matrices, 1, 1). NaN counts as infinity."""
    magnitude = tl.where(x == x, tl.abs(x), INFINITY)
    return tl.reduce(tl.reduce(magnitude, 1, larger, keep_dims=True), 2, larger, keep_dims=True)


@triton.jit
def transpose(x: tl.tensor) -> tl.tensor:
    return tl.permute(x, (0, 2, 1))


@triton.jit
def symmetric(x: tl.tensor) -> tl.tensor:
    half = x * 0.5
    return half + tl.permute(half, (0, 2, 1))


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The products of (matrices, N, N) blocks, in full precision."""
    if a.shape[2] <= 4:
        product = tl.reduce(a[:, :, :, None] * b[:, None, :, :], 2, add)
    elif a.dtype == tl.float32 and a.shape[2] >= DOT_DEPTH:
        product = _matmul_by_slabs(a, b)
    else:
        product = _matmul_by_rows(transpose(a), b)
    return product


@triton.jit
def _matmul_by_slabs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """tl.dot is unrolled along its depth, so it spills registers unless a real loop feeds it thin slabs."""
    M: tl.constexpr = a.shape[0]
    N: tl.constexpr = a.shape[2]
    SLABS: tl.constexpr = N // DOT_DEPTH
    if M == 1:  # without a batch axis, the warps share out the matrix
        left, right = tl.reshape(a, N, SLABS, DOT_DEPTH), tl.reshape(b, SLABS, DOT_DEPTH, N)
        total = tl.full((N, N), 0, a.dtype)
    else:
        left, right = tl.reshape(a, M, N, SLABS, DOT_DEPTH), tl.reshape(b, M, SLABS, DOT_DEPTH, N)
        total = tl.full((M, N, N), 0, a.dtype)
    index = tl.arange(0, SLABS)
    for slab in range(SLABS):
        columns = tl.reduce(tl.where(index[None, :, None] == slab, left, 0.0), -2, add)
        rows = tl.reduce(tl.where(index[:, None, None] == slab, right, 0.0), -3, add)
        total = tl.dot(columns, rows, total, input_precision="ieee")
    return tl.reshape(total, M, N, N)


@triton.jit
def _matmul_by_rows(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """aᵀb as a sum of outer products: for blocks too small for tl.dot, and for float64, where tl.dot spills."""
    index = tl.arange(0, a.shape[1])[None, :, None]
    total = tl.full(a.shape, 0, a.dtype)
    for k in range(a.shape[1]):
        left = tl.reduce(tl.where(index == k, a, 0.0), 1, add, keep_dims=True)
        right = tl.reduce(tl.where(index == k, b, 0.0), 1, add, keep_dims=True)
        total += tl.permute(left, (0, 2, 1)) * right
    return total
