"""Symmetric positive definite matrices under the affine-invariant metric.

Matrices are (..., n, n) and broadcast. Everything is differentiable, also at repeated eigenvalues, and has no absolute
threshold, so the unit of the data does not matter. Half precision is computed in float32.

A matrix that holds NaN or infinity gives NaN and leaves its neighbours alone. One that is asymmetric, or indefinite
where it must not be, is a ValueError on the CPU. On a GPU, where a check would stall the stream, it gives NaN.
"""

import torch
from torch import Tensor

from geoattack.geometry.spectral import Spectral, apply_spectral, as_batch, decompose, eigenvalues
from geoattack.kernels.dispatch import select
from geoattack.kernels.precision import without_autocast, working_dtype

__all__ = [
    "dist", "egrad2rgrad", "eigh", "eigvalsh", "expm", "expmap", "invsqrtm", "logm", "logmap", "powm", "project",
    "sqrtm",
]  # fmt: skip

ROUNDING = 1e-4
"""Asymmetry, or a negative eigenvalue, beyond this share of a matrix's size is a fault and not rounding."""


def eigh(x: Tensor, UPLO: str = "L") -> tuple[Tensor, Tensor]:
    """As `torch.linalg.eigh`: ascending eigenvalues (..., n) and eigenvectors as columns, from one triangle.

    Eigenvectors have no gradient within a repeated eigenvalue's space. The matrix functions below are exact there.
    """
    values, vectors = decompose(_triangle(x, UPLO))
    if x.ndim != 3:
        values, vectors = values.view(x.shape[:-1]), vectors.view(x.shape)
    return torch.return_types.linalg_eigh((values, vectors))  # type: ignore[attr-defined]


def eigvalsh(x: Tensor, UPLO: str = "L") -> Tensor:
    """As `torch.linalg.eigvalsh`."""
    return eigenvalues(_triangle(x, UPLO)).view(x.shape[:-1])


def logm(x: Tensor) -> Tensor:
    """The logarithm of positive definite matrices."""
    return _function(x, _LOG)


def expm(x: Tensor) -> Tensor:
    """The exponential of symmetric matrices."""
    return _function(x, _EXP)


def sqrtm(x: Tensor) -> Tensor:
    """The square root of positive semidefinite matrices."""
    return powm(x, 0.5)


def invsqrtm(x: Tensor) -> Tensor:
    """The inverse square root of positive definite matrices."""
    return powm(x, -0.5)


def powm(x: Tensor, p: float | Tensor) -> Tensor:
    """xᵖ. A tensor `p` holds one power for each matrix, or one for all, and may need a gradient."""
    if isinstance(p, Tensor):
        return expm(p[..., None, None] * logm(x))
    domain = _nonnegative if p >= 0 else _positive
    return _function(x, Spectral(lambda v: domain(v).pow(p), lambda v: p * domain(v).pow(p - 1)))


def dist(a: Tensor, b: Tensor) -> Tensor:
    """‖log(a^−½·b·a^−½)‖_F, of shape (...). Its gradient at a = b is zero."""
    frame = _Frame(a, "a")
    whitened = frame.whiten(b, "b")
    logs = _positive(eigenvalues(as_batch(whitened))).log().view(whitened.shape[:-1])
    frame.require_definite(logs, b, "b")
    distance = torch.linalg.vector_norm(logs, dim=-1)
    # Equal matrices leave logarithms of pure rounding, whose norm would have a gradient of full size.
    return (distance * (a != b).flatten(-2).any(-1)).to(torch.result_type(a, b))


def expmap(x: Tensor, v: Tensor) -> Tensor:
    """The end of the geodesic from x with symmetric velocity v: x^½·exp(x^−½·v·x^−½)·x^½."""
    frame = _Frame(x, "x")
    return frame.colour(_apply(frame.whiten(v, "v"), _EXP)).to(torch.result_type(x, v))


def logmap(x: Tensor, y: Tensor) -> Tensor:
    """The velocity at x of the geodesic that ends at y: the inverse of `expmap`."""
    frame = _Frame(x, "x")
    log = _apply(frame.whiten(y, "y"), _LOG)
    frame.require_definite(log[..., 0], y, "y")
    return frame.colour(log).to(torch.result_type(x, y))


@without_autocast
def egrad2rgrad(x: Tensor, g: Tensor) -> Tensor:
    """The Riemannian gradient x·sym(g)·x, from the Euclidean gradient g."""
    _require_same_order(x, g)
    dtype = torch.result_type(x, g)
    x, g = x.to(working_dtype(dtype)), g.to(working_dtype(dtype))
    return symmetric(x @ g @ x).to(dtype)


def project(center: Tensor, x: Tensor, eps: float | Tensor) -> Tensor:
    """The point nearest to x within distance `eps` (a number, or one for each matrix) of `center`.

    A matrix inside the ball comes back as it is; any other lands on the boundary, to the rounding of its dtype.
    """
    radius = torch.as_tensor(eps, dtype=torch.float64)
    if radius.is_cpu and not (radius >= 0).all():
        raise ValueError(f"eps must be zero or more, not {eps}")
    frame = _Frame(center, "center")
    whitened, radius = frame.whiten(x, "x"), radius.to(x.device)[..., None, None]
    whitened = whitened.expand(torch.broadcast_shapes(whitened.shape, radius.shape))
    if torch.is_grad_enabled() and (whitened.requires_grad or radius.requires_grad):
        log = _apply(whitened, _LOG)
        distance = torch.linalg.matrix_norm(log, keepdim=True)
        inside = distance <= radius
        pulled = _apply(log * (torch.where(inside, 1, radius) / torch.where(inside, 1, distance)), _EXP)
    else:
        batch = as_batch(whitened)
        distance = _positive(eigenvalues(batch)).log().norm(dim=-1).view(*whitened.shape[:-2], 1, 1)
        inside = distance <= radius
        root = select("spd", batch, batch.shape[-1]).project(batch, radius.expand_as(distance).flatten())
        pulled = (root.mT @ root).view(whitened.shape).masked_fill(distance.isnan(), torch.nan)
    frame.require_definite(distance[..., 0], x, "x")
    return torch.where(inside, x, frame.colour(pulled).to(torch.result_type(center, x)))


def symmetric(x: Tensor) -> Tensor:
    half = x / 2
    return half + half.mT


def tolerance(dtype: torch.dtype) -> float:
    """ROUNDING, or more for half precision."""
    return max(ROUNDING, 4 * torch.finfo(dtype).eps)


def _positive(values: Tensor) -> Tensor:
    return values.where(values > 0, torch.nan)


def _nonnegative(values: Tensor) -> Tensor:
    return values.clamp(min=0).where(values >= -ROUNDING * values[:, -1:], torch.nan)


_LOG = Spectral(lambda values: _positive(values).log(), torch.reciprocal)
_EXP = Spectral(torch.exp, torch.exp)


def _triangle(x: Tensor, uplo: str) -> Tensor:
    if uplo not in ("L", "U", "l", "u"):
        raise ValueError(f"UPLO must be 'L' or 'U', not {uplo!r}")
    return as_batch(x) if uplo in "Ll" else as_batch(x).mT


def _apply(x: Tensor, function: Spectral, max_skew: float = torch.inf) -> Tensor:
    return apply_spectral(as_batch(x), function, max_skew).view(x.shape)


def _function(x: Tensor, function: Spectral) -> Tensor:
    result = apply_spectral(as_batch(x), function, tolerance(x.dtype)).view(x.shape)
    if x.is_cpu and result[..., 0, 0].isnan().any():
        _require_symmetric(x, "x")
        if function is not _EXP:
            _require_definite(result[..., 0], x, "x")
    return result.to(x.dtype)


class _Frame:
    """The Cholesky factor L of a base point, in float64: in float32, whitening loses the condition number's digits."""

    def __init__(self, base: Tensor, name: str) -> None:
        self.base = base
        _require_same_order(base, base)
        factor, failed = torch.linalg.cholesky_ex(_require_symmetric(base, name))
        self.factor = factor.masked_fill(failed[..., None, None] != 0, torch.nan)
        _require_definite(self.factor[..., 0], base, name)
        identity = torch.eye(base.shape[-1], dtype=torch.float64, device=base.device)
        self.inverse = torch.linalg.solve_triangular(self.factor, identity, upper=False)

    def whiten(self, x: Tensor, name: str) -> Tensor:
        _require_same_order(self.base, x)
        return self.inverse @ _require_symmetric(x, name) @ self.inverse.mT

    def require_definite(self, result: Tensor, x: Tensor, name: str) -> None:
        _require_definite(result.detach().where(self.factor[..., 0, :1].isfinite(), 0), x, name)

    def colour(self, x: Tensor) -> Tensor:
        return symmetric(self.factor @ x @ self.factor.mT)


def _require_same_order(x: Tensor, y: Tensor) -> None:
    if as_batch(x).shape[-1] != as_batch(y).shape[-1]:
        raise ValueError(f"the matrices differ in order: shapes {tuple(x.shape)} and {tuple(y.shape)}")
    if any(i != j and 1 not in (i, j) for i, j in zip(x.shape[::-1], y.shape[::-1], strict=False)):
        raise ValueError(f"shapes {tuple(x.shape)} and {tuple(y.shape)} do not broadcast")


def _require_symmetric(x: Tensor, name: str) -> Tensor:
    """The symmetric part in float64; NaN, or an error on the CPU, where x is clearly not symmetric."""
    plain = x.detach()
    skewed = (plain - plain.mT).amax((-2, -1)) > tolerance(x.dtype) * plain.abs().amax((-2, -1))
    if not x.is_cpu:
        x = x.masked_fill(skewed[..., None, None], torch.nan)
    elif skewed.any():
        raise ValueError(f"{_locate(name, skewed)} is not symmetric")
    return symmetric(x.double())


def _require_definite(result: Tensor, x: Tensor, name: str) -> None:
    """Explain NaN in a result's rows (..., k), on the CPU, if a finite matrix of x caused it."""
    if x.is_cpu and result.isnan().any():
        values = eigvalsh(x.detach())
        failed = result.isnan().any(-1).sum_to_size(x.shape[:-2]).bool() & x.isfinite().flatten(-2).all(-1)
        if failed.any():
            low, high = values[failed][0, [0, -1]].tolist()
            raise ValueError(f"{_locate(name, failed)} is not positive definite: eigenvalues {low:.3g} to {high:.3g}")


def _locate(name: str, mask: Tensor) -> str:
    return f"{name}{mask.nonzero()[0].tolist()}" if mask.ndim else name
