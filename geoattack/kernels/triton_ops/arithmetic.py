"""Device arithmetic that gives the same answers in the interpreter and on a GPU."""

import triton
import triton.language as tl

# `tl.reduce(x, axis, add)` compiles as `tl.sum` does, and spares the interpreter a slow call of a jit function.
add = tl.standard._sum_combine
larger = tl.standard._elementwise_max
smaller = tl.standard._elementwise_min

INFINITY = tl.constexpr(float("inf"))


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
    N: tl.constexpr = a.shape[2]
    if N < 16:  # too small for tl.dot
        product = tl.reduce(a[:, :, :, None] * b[:, None, :, :], 2, add)
    elif a.shape[0] == 1:  # a batched tl.dot would give every warp the whole matrix
        product = tl.dot(tl.reshape(a, N, N), tl.reshape(b, N, N), input_precision="ieee", out_dtype=a.dtype)[None]
    else:
        product = tl.dot(a, b, input_precision="ieee", out_dtype=a.dtype)
    return product
