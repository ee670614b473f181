"""Geodesic balls for inputs that are themselves hyperbolic points.

Input is (batch, ..., n). Each point has its own ball, and a sample's distance is the largest of its points'. The state
is float64, because far from the origin a step is smaller than the spacing of float32.
"""

from types import ModuleType

import torch
from torch import Tensor

from geoattack.attacks.balls.base import Ball, State
from geoattack.attacks.per_sample import as_rows, per_row, refuse
from geoattack.geometry import lorentz, poincare
from geoattack.geometry.hyperbolic import margin
from geoattack.geometry.spd import tolerance
from geoattack.kernels.rows.call import call
from geoattack.kernels.rows.formula import Formula
from geoattack.kernels.rows.formulas.lorentz import lorentz_ascend, lorentz_pull_back
from geoattack.kernels.rows.formulas.poincare import ball_ascend, ball_pull_back, ball_uncross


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
    ascend: Formula
    pull_back: Formula
    constants: tuple[float, ...]  # the last operands of both

    def __init__(self, x: Tensor, c: float) -> None:
        super().__init__(x)
        self.c, self.dtype, self.center = c, torch.float64, x.double()
        self.longest_step, self.widest = 4 / c**0.5, 12 / c**0.5

    def point(self, state: State) -> Tensor:
        return self._round(state[0])

    def advance(self, state: State, gradient: Tensor, size: Tensor, radius: Tensor | None) -> State:
        x = call(self.ascend, state[0], gradient, per_row(size, self.x), *self.constants)[0]
        return (x,) if radius is None else call(self.pull_back, self.center, x, per_row(radius, x), *self.constants)

    def distance(self, point: Tensor) -> Tensor:
        return as_rows(self.geometry.dist(self.center, point.double(), self.c)).amax(1)

    def slope(self, state: State, gradient: Tensor) -> Tensor:
        return as_rows(call(self.ascend, state[0], gradient, 0.0, *self.constants)[1].nan_to_num(0)).sum(1)


class PoincareBall(HyperbolicBall):
    geometry, ascend, pull_back = poincare, ball_ascend, ball_pull_back

    def __init__(self, x: Tensor, c: float) -> None:
        require_in_ball(x, c)
        super().__init__(x, c)
        self.constants = c, margin(self.center)

    def _round(self, point: Tensor) -> Tensor:
        # Next to the boundary, rounding may cross it; the model must never see such a point.
        return call(ball_uncross, point.to(self.x.dtype), self.c, torch.finfo(self.x.dtype).eps)[0]


class LorentzBall(HyperbolicBall):
    geometry, ascend, pull_back = lorentz, lorentz_ascend, lorentz_pull_back

    def __init__(self, x: Tensor, c: float) -> None:
        require_on_hyperboloid(x, c)
        super().__init__(x, c)
        self.center, self.constants = lorentz.lift(self.center[..., 1:], c), (c,)

    def origin(self) -> State:
        return (self.center,)

    def isotropic(self, noise: Tensor) -> Tensor:
        noise = torch.nn.functional.pad(noise[..., 1:], (1, 0))
        tangent = lorentz.transp(lorentz.lift(torch.zeros_like(noise[..., 1:]), self.c), self.center, noise, self.c)
        return torch.cat([-tangent[..., :1], tangent[..., 1:]], -1)

    def _round(self, point: Tensor) -> Tensor:
        return lorentz.lift(point[..., 1:].to(self.x.dtype), self.c)


def _require_points(x: Tensor, least: int) -> None:
    if x.ndim < 2 or x.shape[-1] < least:
        raise ValueError(f"expected a batch of hyperbolic points (batch, ..., n), not shape {tuple(x.shape)}")
