"""The Poincaré ball of curvature −c and radius 1/√c.

Points and vectors lie along the last axis, and the other axes broadcast. `c` is a number, or a tensor () or (..., 1)
that may need a gradient. A point on or outside the edge gives NaN. Points that are returned lie strictly inside.
"""

import torch
from torch import Tensor

from geoattack.geometry import pairwise
from geoattack.geometry.hyperbolic import Curvature, checked, margin, product
from geoattack.kernels.precision import working_dtype
from geoattack.kernels.rows.call import call
from geoattack.kernels.rows.formulas import poincare as formulas


def mobius_add(x: Tensor, y: Tensor, c: Curvature = 1.0) -> Tensor:
    """x ⊕ y."""
    return call(formulas.mobius_add, x, y, checked(c), margin(x, y))[0]


def mobius_scalar_mul(r: float | Tensor, x: Tensor, c: Curvature = 1.0) -> Tensor:
    """r ⊗ x = exp₀(r log₀ x), for a number r or a tensor () or (..., 1)."""
    return call(formulas.mobius_scalar_mul, x, r, checked(c), margin(x))[0]


def mobius_matvec(m: Tensor, x: Tensor, c: Curvature = 1.0) -> Tensor:
    """m ⊗ x = exp₀(m log₀ x), for matrices m (..., k, n) and points x (..., n)."""
    if not all(isinstance(p, Tensor) and p.is_floating_point() for p in (m, x)):
        raise TypeError("mobius_matvec: m and x must be tensors of real floating-point numbers")
    if m.ndim < 2 or m.shape[-1:] != x.shape[-1:]:
        raise ValueError(f"mobius_matvec: m must be (..., k, n) and x (..., n), not {[*m.shape]} and {[*x.shape]}")
    c, dtype = checked(c), torch.promote_types(m.dtype, x.dtype)
    (tangent,) = call(formulas.ball_logmap0, x.to(working_dtype(dtype)), c)
    transposed = m.to(tangent.dtype).mT
    image = product(tangent, transposed) if m.ndim == 2 else product(tangent.unsqueeze(-2), transposed).squeeze(-2)
    return call(formulas.ball_expmap0, image, c, margin(m, x))[0].to(dtype)


def gyration(u: Tensor, v: Tensor, w: Tensor, c: Curvature = 1.0) -> Tensor:
    """gyr[u, v] w = −(u ⊕ v) ⊕ (u ⊕ (v ⊕ w)). It is a rotation, so w may be any vector."""
    return call(formulas.gyration, u, v, w, checked(c))[0]


def expmap(x: Tensor, v: Tensor, c: Curvature = 1.0) -> Tensor:
    """The end of the geodesic that leaves x with velocity v. Its length is 2‖v‖ / (1 − c‖x‖²)."""
    return call(formulas.ball_expmap, x, v, checked(c), margin(x, v))[0]


def logmap(x: Tensor, y: Tensor, c: Curvature = 1.0) -> Tensor:
    """The velocity at x of the geodesic that ends at y."""
    return call(formulas.ball_logmap, x, y, checked(c))[0]


def expmap0(v: Tensor, c: Curvature = 1.0) -> Tensor:
    """`expmap` at the origin."""
    return call(formulas.ball_expmap0, v, checked(c), margin(v))[0]


def logmap0(y: Tensor, c: Curvature = 1.0) -> Tensor:
    """`logmap` at the origin."""
    return call(formulas.ball_logmap0, y, checked(c))[0]


def dist(x: Tensor, y: Tensor, c: Curvature = 1.0) -> Tensor:
    """The geodesic distance, without the last axis. Its gradient at x = y is zero."""
    return call(formulas.ball_dist, x, y, checked(c), keepdim=False)[0]


def cdist(x: Tensor, y: Tensor, c: Curvature = 1.0) -> Tensor:
    """The distances (..., N, M) between x (..., N, n) and y (..., M, n), for one c."""
    return pairwise.cdist(_BALL, x, y, c)


def transp(x: Tensor, y: Tensor, v: Tensor, c: Curvature = 1.0) -> Tensor:
    """The tangent vector v, carried from x to y along their geodesic."""
    return call(formulas.ball_transp, x, y, v, checked(c))[0]


def project(x: Tensor, c: Curvature = 1.0) -> Tensor:
    """x, shortened if need be to lie inside the ball with room for its dtype's rounding."""
    return call(formulas.ball_project, x, checked(c), margin(x))[0]


_BALL = pairwise.Space(dist, lambda x, c: (*call(formulas.ball_chart, x, c), x))
