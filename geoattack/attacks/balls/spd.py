"""The affine-invariant and Frobenius balls of covariance matrices.

Input is (batch, ..., n, n). Each matrix has its own ball, and a sample's distance is the largest of its matrices'.
A rank-deficient matrix moves within its own range.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from geoattack.attacks.balls.base import Ball, State
from geoattack.attacks.per_sample import as_rows, refuse
from geoattack.geometry.factor import channel_scales, factorise
from geoattack.geometry.spd import symmetric, tolerance
from geoattack.geometry.spectral import Spectral, apply_spectral, eigenvalues, sandwich
from geoattack.kernels.dispatch import select
from geoattack.kernels.precision import cast

_FLOAT32_REACH = 8  # at a greater distance, the whitened point's condition number outgrows float32
_FLOAT64_REACH = 20  # and at this one, float64


class SPDBall(Ball):
    def __init__(self, x: Tensor) -> None:
        super().__init__(x)
        if x.ndim < 3 or x.shape[-1] != x.shape[-2]:
            raise ValueError(
                f"x must be a batch of square matrices (batch, ..., n, n), not shape {tuple(x.shape)}. "
                "For signals (batch, channels, time), pass epochs=True"
            )
        exact = _matrices(x.double())
        scales = channel_scales(exact)
        skew = (exact - exact.mT) / scales[:, :, None] / scales[:, None, :]
        refuse(skew.view(x.shape) > tolerance(x.dtype), "is not symmetric")
        self.center = symmetric(exact).view(x.shape)
        factor = factorise(_matrices(self.center))
        self.live, self.spectrum = factor.live.view(x.shape[:-1]), factor.spectrum.view(x.shape[:-1])
        refuse(self.spectrum < -tolerance(x.dtype), "is indefinite: a covariance has no negative eigenvalue")
        self.rows, self.whiten = factor.rows.reshape(x.shape), factor.whiten.reshape(x.shape)
        self.deficient = not self.live.all()
        self._converted: dict[tuple[int, float], tuple[Tensor, Tensor]] = {}

    def conditioning(self, gradient: Tensor) -> Tensor:
        # At a unit diagonal, since each channel may have its own unit.
        scales = channel_scales(_matrices(self.center)).view(self.live.shape)
        units = scales[..., :, None] * scales[..., None, :]
        slope, size = torch.linalg.matrix_norm(gradient * units), torch.linalg.matrix_norm(self.center / units)
        return as_rows(slope * size).sum(1)

    def _relative_eigenvalues(self, point: Tensor) -> Tensor:
        """Those of center⁻¹·point within the centre's range, less one: (batch, ..., n)."""
        change = _sandwich(self.whiten, point.double() - self.center)
        return eigenvalues(_matrices(change)).view(self.live.shape)

    def _per_matrix(self, lengths: Tensor, most: float = math.inf) -> Tensor:
        """Sizes or radii as the kernels take them. Those of a fixed schedule are converted only once."""
        key = id(lengths), most
        if key not in self._converted:
            if len(self._converted) > 3:
                self._converted.clear()
            spread = lengths.clamp(max=most).to(self.dtype)[:, None].expand(-1, self.x.shape[1:-2].numel()).flatten()
            self._converted[key] = lengths, spread  # holding `lengths` keeps its id from being used again
        return self._converted[key][1]

    def _round(self, point: Tensor) -> Tensor:
        return symmetric(point).to(self.x.dtype)


class AffineInvariantBall(SPDBall):
    """The state is (point, root), with point = center + rowsᵀ·(rootᵀ·root − I)·rows.

    rootᵀ·root is well conditioned whatever the data's unit or condition number, so float32 is enough for the steps.
    """

    longest_step, widest = 4, 25

    def __init__(self, x: Tensor, reach: float) -> None:
        super().__init__(x)
        if reach > _FLOAT32_REACH:
            self.dtype = torch.float64
        self.rounding = torch.finfo(x.dtype).eps
        self.factor = self.rows.to(self.dtype).contiguous()
        self.residue = symmetric(self.center - self.rows.mT @ self.rows).to(self.dtype) if self.deficient else None

    def origin(self) -> State:
        identity = torch.eye(self.x.shape[-1], dtype=self.dtype, device=self.x.device)
        return self.x.to(self.dtype), identity.expand(self.x.shape)

    def advance(self, state: State, gradient: Tensor, size: Tensor, radius: Tensor | None) -> State:
        root, point = select("spd", self.x, self.x.shape[-1]).rpgd_step(
            _matrices(state[1]),
            _matrices(self.factor),
            _matrices(cast(gradient, self.dtype)),
            self._per_matrix(size, _FLOAT64_REACH),
            self._per_matrix(self._or_unbounded(radius)),
        )
        point = point.view(self.x.shape)
        return point if self.residue is None else point + self.residue, root.reshape(self.x.shape)

    def distance(self, point: Tensor) -> Tensor:
        return as_rows(self._relative_eigenvalues(point).log1p().norm(dim=-1)).amax(1)

    def slope(self, state: State, gradient: Tensor) -> Tensor:
        whitened = _sandwich(state[1], _sandwich(self.factor, gradient.to(self.dtype)))
        return as_rows(torch.linalg.matrix_norm(whitened.double())).sum(1)

    def reach(self, state: State) -> Tensor:
        # The root's rows are eigenvectors, scaled by the roots of their eigenvalues.
        return as_rows(state[1].square().sum(-1).log().norm(dim=-1)).amax(1).double()

    def isotropic(self, noise: Tensor) -> Tensor:
        return _sandwich(self.upright_whiten.mT, noise)

    @cached_property
    def upright_whiten(self) -> Tensor:
        """Turned back out of the eigenbasis, whose signs and order are an accident of rounding."""
        basis = self.rows / channel_scales(_matrices(self.center)).view(self.live.shape)[..., None, :]
        return (torch.nn.functional.normalize(basis, dim=-1).mT @ self.whiten).to(self.dtype)

    def _exact(self, state: State) -> Tensor:
        root = state[1].double()
        change = root.mT @ root
        change.diagonal(dim1=-2, dim2=-1).sub_(1)
        return self.center + _sandwich(self.rows.mT, change)

    def _limit(self, radius: Tensor) -> Tensor:
        if not self.deficient:
            return radius
        # Rounding leaks out of the range, so the distance depends a little on the basis that measures it.
        leak = self.rounding * as_rows(self.spectrum.where(self.live, 1)).amin(1).rsqrt()
        margin = (2 * leak + 1e-6 * radius).minimum(radius / 2)
        return radius - margin * ~as_rows(self.live).all(1)


class FrobeniusBall(SPDBall):
    """The Euclidean baseline: a straight step, the Frobenius ball, and eigenvalues clamped to stay positive.

    The clamp projects on a convex set that holds the centre, so it cannot leave the ball. The state is float64, since
    the floor lies near the rounding of float32.
    """

    def __init__(self, x: Tensor) -> None:
        super().__init__(x)
        self.dtype = torch.float64
        basis = torch.linalg.qr(self.rows.flip(-2).mT).Q * self.live.flip(-1)[..., None, :]  # live columns first
        self.range = basis @ basis.mT
        self.scale = self.center.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
        # Null directions are lifted clear of the clamp while it acts.
        identity = torch.eye(x.shape[-1], dtype=self.dtype, device=x.device)
        self.lift = self.scale * (identity - self.range)
        smallest = eigenvalues(_matrices(self.center + self.lift))[:, :1].view(self.scale.shape)
        self.floor = smallest.minimum(1e-6 * self.scale).clamp(min=0)

    def advance(self, state: State, gradient: Tensor, size: Tensor, radius: Tensor | None) -> State:
        x, gradient, center = (as_rows(_matrices(m)) for m in (state[0], self._within_range(gradient), self.center))
        size, reach = self._per_matrix(size), self._per_matrix(self._or_unbounded(radius))
        moved = select("flat", x).l2_step(x, gradient, size, center, reach, -math.inf, math.inf).view(self.x.shape)
        floor = self.floor.reshape(-1, 1)
        shortfall = Spectral(lambda values: (floor - values).clamp(min=0), lambda values: -(values < floor).double())
        return (moved + apply_spectral(_matrices(moved + self.lift), shortfall).view(self.x.shape),)

    def slope(self, state: State, gradient: Tensor) -> Tensor:
        return as_rows(torch.linalg.matrix_norm(self._within_range(gradient))).sum(1)

    def reach(self, state: State) -> Tensor:
        return as_rows(torch.linalg.matrix_norm(state[0] - self.center)).amax(1)

    def _within_range(self, gradient: Tensor) -> Tensor:
        return _sandwich(self.range, gradient.double()) if self.deficient else symmetric(gradient.double())

    def distance(self, point: Tensor) -> Tensor:
        length = torch.linalg.matrix_norm(point.double() - self.x.double())
        return as_rows(length.where(self._relative_eigenvalues(point)[..., 0] > -1, torch.inf)).amax(1)


def _sandwich(f: Tensor, x: Tensor) -> Tensor:
    return sandwich(_matrices(f), _matrices(x)).view(x.shape)


def _matrices(x: Tensor) -> Tensor:
    return x if x.ndim == 3 else x.flatten(0, -3)
