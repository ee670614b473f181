"""Geodesic balls for inputs that are themselves hyperbolic points.

Input is (batch, ..., n). Each point has its own ball, and a sample's distance is the largest of its points'. The state
is float64, because far from the origin a step is smaller than the spacing of float32.
"""

from abc import abstractmethod
from types import ModuleType

import torch
from torch import Tensor

from geoattack.attacks.balls.base import Ball, State
from geoattack.attacks.per_sample import as_rows, per_row, refuse
from geoattack.geometry import lorentz, poincare
from geoattack.geometry.spd import tolerance


def require_in_ball(x: Tensor, c: float, subject: str = "") -> None:
    _require_points(x, 1)
    outside = c * x.double().square().sum(-1) >= 1
    refuse(outside, f"{subject}lies outside the Poincaré ball, whose radius is 1/√c = {c**-0.5:.6g}")


def require_on_hyperboloid(x: Tensor, c: float, subject: str = "") -> None:
    _require_points(x, 2)
    time = lorentz.lift(x[..., 1:].double(), c)[..., 0]
    refuse(
        (x[..., 0] - time).abs() > tolerance(x.dtype) * time,
        f"{subject}is not on the hyperboloid with c = {c:.6g}: its first coordinate must be √(1/c + ‖rest‖²)",
    )


class HyperbolicBall(Ball):
    geometry: ModuleType

    def __init__(self, x: Tensor, c: float) -> None:
        super().__init__(x)
        self.c, self.dtype, self.center = c, torch.float64, x.double()
        self.longest_step, self.widest = 4 / c**0.5, 12 / c**0.5

    def point(self, state: State) -> Tensor:
        return self._round(state[0])

    def advance(self, state: State, gradient: Tensor, size: Tensor, radius: Tensor | None) -> State:
        (x,), geometry, c = state, self.geometry, self.c
        gradient = gradient.double().nan_to_num()
        step = self._unit_ascent(x, gradient / gradient.abs().amax(-1, keepdim=True)) * per_row(size, x)
        x = geometry.expmap(x, step.nan_to_num(0, 0, 0), c)
        if radius is None:
            return (x,)
        share = per_row(radius, x) / geometry.dist(self.center, x, c)[..., None]
        pulled = geometry.expmap(self.center, geometry.logmap(self.center, x, c) * share, c)
        return (torch.where(share < 1, pulled, x),)

    def distance(self, point: Tensor) -> Tensor:
        return as_rows(self.geometry.dist(self.center, point.double(), self.c)).amax(1)

    def slope(self, state: State, gradient: Tensor) -> Tensor:
        return as_rows((self._unit_ascent(state[0], gradient.double()) * gradient).nan_to_num(0)).sum(1)

    @abstractmethod
    def _unit_ascent(self, x: Tensor, gradient: Tensor) -> Tensor:
        """The Riemannian gradient, scaled to unit length."""


class PoincareBall(HyperbolicBall):
    geometry = poincare

    def __init__(self, x: Tensor, c: float) -> None:
        require_in_ball(x, c)
        super().__init__(x, c)

    def _unit_ascent(self, x: Tensor, gradient: Tensor) -> Tensor:
        return gradient * ((1 - self.c * x.square().sum(-1, keepdim=True)) / 2 / gradient.norm(dim=-1, keepdim=True))

    def _round(self, point: Tensor) -> Tensor:
        # Next to the boundary, rounding may cross it; the model must never see such a point.
        rounded = point.to(self.x.dtype)
        crossed = self.c * rounded.double().square().sum(-1, keepdim=True) >= 1
        return torch.where(crossed, rounded.nextafter(torch.zeros_like(rounded)), rounded)


class LorentzBall(HyperbolicBall):
    geometry = lorentz

    def __init__(self, x: Tensor, c: float) -> None:
        require_on_hyperboloid(x, c)
        super().__init__(x, c)
        self.center = lorentz.lift(self.center[..., 1:], c)

    def origin(self) -> State:
        return (self.center,)

    def isotropic(self, noise: Tensor) -> Tensor:
        noise = torch.nn.functional.pad(noise[..., 1:], (1, 0))
        tangent = lorentz.transp(lorentz.lift(torch.zeros_like(noise[..., 1:]), self.c), self.center, noise, self.c)
        return torch.cat([-tangent[..., :1], tangent[..., 1:]], -1)

    def _unit_ascent(self, x: Tensor, gradient: Tensor) -> Tensor:
        # In the space coordinates p the inverse metric is I + c·ppᵀ, which has no cancellation in it.
        space = x[..., 1:]
        slope = gradient[..., 1:] + gradient[..., :1] * space / x[..., :1]
        along = (slope * space).sum(-1, keepdim=True)
        length = (slope.square().sum(-1, keepdim=True) + self.c * along.square()).sqrt()
        return torch.cat([self.c * along * x[..., :1], slope + self.c * along * space], -1) / length

    def _round(self, point: Tensor) -> Tensor:
        return lorentz.lift(point[..., 1:].to(self.x.dtype), self.c)


def _require_points(x: Tensor, least: int) -> None:
    if x.ndim < 2 or x.shape[-1] < least:
        raise ValueError(f"expected a batch of hyperbolic points (batch, ..., n), not shape {tuple(x.shape)}")
