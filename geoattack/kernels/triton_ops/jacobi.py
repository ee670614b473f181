"""The eigensolver, as device code: one-sided Jacobi on a pivoted Cholesky factor.

Blocks are (matrices, N, N), with N a power of two and zeros beyond the order n. A loop runs until its slowest matrix
is done and leaves a finished matrix exactly as it is, so no result depends on its neighbours.
"""

import triton
import triton.language as tl

from geoattack.kernels.triton_ops.arithmetic import (
    INFINITY,
    add,
    binade,
    divide,
    epsilon,
    larger,
    largest_entry,
    matmul,
    smaller,
    square_root,
)

MAX_SWEEPS = tl.constexpr(30)
MAX_SHIFTS = tl.constexpr(12)  # enough doublings to pass the norm of any matrix with entries below 4
# Squared column norms are multiplied in pairs. Raised by HEADROOM and kept above the least pivot, they stay in range.
HEADROOM = tl.constexpr(2.0**24)
WARP_COLUMN_BITS = tl.constexpr(1024)  # the longest column that one lane holds; longer ones are split among warps


@triton.jit
def decompose(x: tl.tensor, n: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Unsorted eigenvalues (matrices, 1, N) and eigenvectors as columns, of symmetric x.

    Both are zero beyond n. The eigenvalues of a matrix that is not finite are NaN.
    """
    peak = largest_entry(x)
    unit, inverse = binade(peak)
    x = tl.where(peak < INFINITY, x * inverse, 0.0)
    columns = _orthogonalise(_shifted_factor(x, n))
    inside = tl.arange(0, x.shape[2])[None, None, :] < n
    lengths = square_root(tl.reduce(columns * columns, 1, add, keep_dims=True))
    vectors = divide(columns, tl.where(inside, lengths, 1.0))
    # Rayleigh quotients carry neither the shift's rounding error nor that of hundreds of rotations.
    stretch = tl.reduce(vectors * matmul(x, vectors), 1, add, keep_dims=True)
    values = divide(stretch, tl.where(inside, tl.reduce(vectors * vectors, 1, add, keep_dims=True), 1.0))
    return tl.where(peak < INFINITY, values * unit, float("nan")), vectors


@triton.jit
def _shifted_factor(x: tl.tensor, n: tl.constexpr) -> tl.tensor:
    """L with LLᵀ a multiple of x + shift·I, for the first shift that makes this positive definite.

    No shift comes first, which keeps small eigenvalues accurate; then one of the size of rounding, for singular
    matrices; then 1, 2, 4, … for indefinite ones.
    """
    index = tl.arange(0, x.shape[2])
    on_diagonal = index[None, :, None] == index[None, None, :]
    shift = tl.full((x.shape[0], 1, 1), 0, x.dtype)
    factor = x
    attempt = 0
    while attempt < MAX_SHIFTS:
        factor, failed = _cholesky(tl.where(on_diagonal, x + shift, x) * HEADROOM, n)
        raised = tl.where(shift == 0, epsilon(x.dtype) * (8 * n), tl.maximum(shift * 2, 1.0))
        shift = tl.where(failed, raised, shift)
        attempt = tl.where(tl.reduce(failed.to(tl.int32), None, larger) > 0, attempt + 1, MAX_SHIFTS)
    return factor


@triton.jit
def _cholesky(x: tl.tensor, n: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """L with LLᵀ = x, and whether that failed. The largest pivot goes first, which saves Jacobi sweeps."""
    N: tl.constexpr = x.shape[2]
    i = tl.arange(0, N)[None, :, None]
    j = tl.arange(0, N)[None, None, :]
    least_pivot = tl.full((), 2.0**-36 if x.dtype == tl.float32 else 2.0**-400, x.dtype)
    diagonal = tl.reduce(tl.where((i == j) & (j < n), x, 0.0), 1, add, keep_dims=True)
    factor = tl.full(x.shape, 0, x.dtype)
    pivot = tl.full((x.shape[0], 1, 1), 0, x.dtype)
    for step in range(n):
        unused = diagonal > least_pivot
        diagonal = tl.where(unused, diagonal, 0.0)
        pivot = tl.reduce(diagonal, 2, larger, keep_dims=True)
        chosen = tl.reduce(tl.where(diagonal == pivot, j, N), 2, smaller, keep_dims=True)
        row = tl.reduce(tl.where(i == chosen, x, 0.0), 1, add, keep_dims=True)
        row = tl.where(unused, tl.where(j == chosen, pivot, row) / tl.sqrt(pivot), 0.0)
        column = tl.permute(row, (0, 2, 1))
        factor = tl.where(j == step, column, factor)
        x -= column * row
        diagonal = tl.where(j == chosen, 0.0, diagonal - row * row)
    return factor, pivot == 0


@triton.jit
def _orthogonalise(factor: tl.tensor) -> tl.tensor:
    """Rotate pairs of columns until all are orthogonal. In round k, column j pairs with column j XOR k."""
    N: tl.constexpr = factor.shape[2]
    WIDTH: tl.constexpr = factor.shape[0] * N
    # Side by side, the matrices give each lane of a warp one column, so sums down a column need no communication.
    x = tl.reshape(tl.permute(factor, (1, 0, 2)), N, WIDTH)
    j = tl.arange(0, WIDTH)[None, :]
    tolerance = epsilon(x.dtype) * epsilon(x.dtype)
    zero = tl.full((1, WIDTH), 0, x.dtype)
    one = tl.full((1, WIDTH), 1, x.dtype)
    sweep = 0
    while sweep < MAX_SWEEPS:
        own = tl.reduce(x * x, 0, add, keep_dims=True)
        rotated = zero != zero
        for k in range(1, N):
            partner = j ^ k
            y = tl.gather(x, tl.broadcast_to(partner, N, WIDTH), 1)
            if N * x.dtype.primitive_bitwidth <= WARP_COLUMN_BITS:
                other = tl.gather(own, partner, 1)
            else:  # gathering a single row would make the compiler copy all of x into every warp
                own = tl.reduce(x * x, 0, add, keep_dims=True)
                other = tl.reduce(y * y, 0, add, keep_dims=True)
            inner = tl.reduce(x * y, 0, add, keep_dims=True)
            inner_squared = inner * inner
            rotate = inner_squared > tl.abs(own * other) * tolerance
            gap = (own - other) * 0.5
            reach = tl.sqrt(gap * gap + inner_squared)
            leads = tl.where(gap == zero, j < partner, gap > zero)  # true for exactly one of a pair
            tangent = tl.where(rotate, inner / tl.where(leads, gap + reach, gap - reach), zero)
            secant = tl.sqrt(one + tangent * tangent)
            sine = tangent / secant
            # Written as a correction to x, a GPU's approximate roots and quotients barely disturb the rotation.
            x += sine * (y - tangent / (one + secant) * x)
            own += tangent * inner
            rotated |= rotate
        sweep = tl.where(tl.reduce(rotated.to(tl.int32), None, larger) > 0, sweep + 1, MAX_SWEEPS)
    return tl.permute(tl.reshape(x, N, factor.shape[0], N), (1, 0, 2))
