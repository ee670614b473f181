"""The SPD primitives. These docstrings are the contract of all three back ends.

Matrices are (batch, n, n), float32 or float64, with any strides. The batch may be empty. No matrix's result depends
on another's, and no argument is modified.
"""

import torch
from torch import Tensor

from geoattack.kernels.precision import without_autocast

# Closer than this, relatively, a difference quotient in float64 is worse than the mean of the two slopes.
CLOSE = 1e-5


def eigh(x: Tensor, max_skew: float | None = None) -> tuple[Tensor, Tensor]:
    """Ascending eigenvalues (batch, n) and eigenvectors as columns.

    Reads the lower triangle or, given `max_skew`, the symmetric part. All results of a matrix are NaN if an entry
    that is read is not finite, or if max|x − xᵀ| > max_skew·max|x|.
    """
    x, bad = _screen(x, max_skew)
    values, vectors = torch.linalg.eigh(x)
    return values.masked_fill_(bad[:, 0], torch.nan), vectors.masked_fill_(bad, torch.nan)


def eigvalsh(x: Tensor, max_skew: float | None = None) -> Tensor:
    """The eigenvalues of `eigh` alone."""
    x, bad = _screen(x, max_skew)
    return torch.linalg.eigvalsh(x).masked_fill_(bad[:, 0], torch.nan)


@without_autocast
def compose(vectors: Tensor, mapped: Tensor) -> Tensor:
    """U·diag(mapped)·Uᵀ, exactly symmetric. `mapped` is float64 (batch, n); the result has U's dtype."""
    return _symmetric((vectors * mapped.to(vectors.dtype)[:, None, :]) @ vectors.mT)


@without_autocast
def compose_backward(vectors: Tensor, values: Tensor, mapped: Tensor, slopes: Tensor, gradient: Tensor) -> Tensor:
    """The gradient of X ↦ U·f(λ)·Uᵀ: U·(K ∘ Uᵀ·sym(gradient)·U)·Uᵀ, with K the divided differences of f.

    `values`, `mapped` and `slopes` are λ, f(λ) and f′(λ), all float64 (batch, n). K takes the mean slope where both
    f and f′ are CLOSE. That test is relative and per pair, so it holds in any unit and beside any outlier.
    """

    def close(v: Tensor) -> Tensor:
        return (v[:, :, None] - v[:, None, :]).abs() <= CLOSE * (v.abs()[:, :, None] + v.abs()[:, None, :])

    gaps = values[:, :, None] - values[:, None, :]
    quotients = (mapped[:, :, None] - mapped[:, None, :]) / torch.where(gaps == 0, 1, gaps)
    mean_slopes = (slopes[:, :, None] + slopes[:, None, :]) / 2
    divided = torch.where((gaps == 0) | (close(mapped) & close(slopes)), mean_slopes, quotients)
    return vectors @ (divided.to(vectors.dtype) * (vectors.mT @ _symmetric(gradient) @ vectors)) @ vectors.mT


@without_autocast
def congruence(x: Tensor, w: Tensor) -> Tensor:
    """wᵀ·x·w, for one w (n, k)."""
    return ((x @ w).mT.contiguous() @ w).mT  # two large products in place of many small ones


def project(s: Tensor, radius: Tensor) -> Tensor:
    """A root Q such that QᵀQ is the point nearest to s in the geodesic ball of `radius` (batch,) round the identity.

    Reads the lower triangle. Eigenvalues that rounding has lost are raised to λmax times the dtype's epsilon.
    """
    values, vectors = eigh(s)
    logs = values.maximum(values[:, -1:] * torch.finfo(s.dtype).eps).log()
    distance = logs.norm(dim=1)
    shrink = torch.where(distance > radius, radius / distance, 1)
    return (logs * shrink[:, None] / 2).exp()[:, :, None] * vectors.mT


@without_autocast
def rpgd_step(root: Tensor, factor: Tensor, gradient: Tensor, size: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    """One step of Riemannian PGD with one decomposition. Returns the new root and the new point.

    The ball's centre is factorᵀ·factor and the point is HᵀH, with H = root·factor. The step goes a geodesic length
    `size` (batch,) along the Riemannian gradient, whatever the gradient's scale, and is projected on the ball.
    A gradient that is zero or not finite gives a step of length zero. Rows of `factor` may be zero.
    """
    frame = root @ factor
    direction = _symmetric(frame @ gradient @ frame.mT)
    direction = direction / direction.abs().amax((1, 2), keepdim=True)  # so that its squares cannot overflow
    direction = (direction * (size[:, None, None] / direction.norm(dim=(1, 2), keepdim=True))).nan_to_num(0)
    root = project(root.mT @ torch.linalg.matrix_exp(direction) @ root, radius)
    frame = root @ factor
    return root, _symmetric(frame.mT @ frame)


def _symmetric(x: Tensor) -> Tensor:
    half = x / 2
    return half + half.mT


def _screen(x: Tensor, max_skew: float | None) -> tuple[Tensor, Tensor]:
    """LAPACK refuses a whole batch for one NaN, so bad matrices are zeroed and marked in a (batch, 1, 1) mask."""
    peak = (x.tril() if max_skew is None else x).abs().amax((1, 2), keepdim=True)
    bad = ~peak.isfinite()
    if max_skew is not None:
        bad |= (x - x.mT).amax((1, 2), keepdim=True) > max_skew * peak
        x = _symmetric(x)
    return x.masked_fill(bad, 0), bad
