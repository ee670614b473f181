"""The L∞ and L2 balls, within bounds."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from geoattack.attacks.balls.base import Ball, State
from geoattack.attacks.per_sample import as_rows, choose, peak, per_row, refuse
from geoattack.kernels.dispatch import select
from geoattack.kernels.precision import cast

Bounds = tuple[float, float]


class FlatBall(Ball):
    primitive: str  # the kernel that steps

    def __init__(self, x: Tensor, bounds: Bounds | None) -> None:
        super().__init__(x)
        self.low, self.high = (-math.inf, math.inf) if bounds is None else _checked_bounds(x, bounds)
        self.rows = as_rows(x).contiguous()

    def admits(self, point: Tensor) -> Tensor:
        return as_rows((point == self.x) | ((point >= self.low) & (point <= self.high))).all(1)

    def free_part(self, state: State, gradient: Tensor) -> Tensor:
        return gradient.masked_fill(torch.where(gradient > 0, state[0] >= self.high, state[0] <= self.low), 0)

    def with_momentum(self, previous: State, state: State, stepped: State, radius: Tensor) -> State:
        return self._held(previous[0].lerp(state[0], 2).lerp_(stepped[0], 0.75), radius)

    def _held(self, point: Tensor, radius: Tensor) -> State:
        """A point, projected on the ball and clipped."""
        return FlatBall.advance(self, (point,), point, torch.zeros_like(radius), radius)

    def advance(self, state: State, gradient: Tensor, size: Tensor, radius: Tensor | None) -> State:
        step = getattr(select("flat", gradient), self.primitive)
        x, gradient = as_rows(state[0]), cast(as_rows(gradient), self.dtype)
        return (step(x, gradient, size, self.rows, self._or_unbounded(radius), self.low, self.high).view_as(self.x),)

    def _round(self, point: Tensor) -> Tensor:
        return point.to(self.x.dtype).clamp(self.low, self.high)


class LinfBall(FlatBall):
    """Its box is rounded inwards, so every iterate is a finished point."""

    primitive = "linf_step"

    def __init__(self, x: Tensor, bounds: Bounds | None) -> None:
        super().__init__(x, bounds)
        self.longest_step = self.high - self.low

    def slope(self, state: State, gradient: Tensor) -> Tensor:
        return as_rows(gradient).abs().sum(1, dtype=torch.float64)

    def reach(self, state: State) -> Tensor:
        return peak(state[0] - self.x).double()

    def distance(self, point: Tensor) -> Tensor:
        return peak(point.double() - self.x.double())

    def random_start(self, radius: Tensor, generator: torch.Generator) -> State:
        x = self.origin()[0]
        noise = x.new_empty(x.shape).uniform_(-1, 1, generator=generator)
        return self._held(torch.addcmul(x, noise, per_row(radius.to(x.dtype), x), out=noise), radius)

    def finish(self, state: State, radius: Tensor) -> Tensor:
        point = self.point(self._held(state[0], radius))
        return point if radius.all() else choose(radius > 0, point, self.x)


class L2Ball(FlatBall):
    primitive = "l2_step"

    def __init__(self, x: Tensor, bounds: Bounds | None) -> None:
        super().__init__(x, bounds)
        self.longest_step = (self.high - self.low) * math.sqrt(self.rows.shape[1])
        self.rows = cast(self.rows, self.dtype)

    def slope(self, state: State, gradient: Tensor) -> Tensor:
        return torch.linalg.vector_norm(as_rows(gradient), dim=1, dtype=torch.float64)

    def distance(self, point: Tensor) -> Tensor:
        return as_rows(point.to(torch.float64, copy=True).sub_(self.x)).norm(dim=1)


def _checked_bounds(x: Tensor, bounds: Bounds) -> Bounds:
    """The bounds, rounded inwards to numbers that x's dtype holds, once x is known to keep to them."""
    if not isinstance(bounds, tuple | list) or len(bounds) != 2 or not bounds[0] < bounds[1]:
        raise ValueError(f"bounds must be None or two numbers (low, high) with low < high, not {bounds!r}")
    (low, high), inner = _rounded_bounds(float(bounds[0]), float(bounds[1]), x.dtype)
    least, most = (extreme.item() for extreme in torch.aminmax(x))
    if least < low or most > high:
        refuse(
            (x.double() < low) | (x.double() > high),
            f"lies outside bounds={tuple(bounds)}: x runs from {least:.4g} to {most:.4g}. The likely cause is "
            "normalisation: attack the pixels, and normalise inside the model. For data that are not images pass "
            'bounds=None, or norm="airm" for covariance matrices',
        )
    return inner


@lru_cache
def _rounded_bounds(low: float, high: float, dtype: torch.dtype) -> tuple[Bounds, Bounds]:
    """What input may reach, rounding noise included; and what results keep to."""
    exact = torch.tensor([low, high], dtype=torch.float64)
    noise = 1e-6 * max((abs(bound) for bound in (low, high) if math.isfinite(bound)), default=0)
    rounded = exact.to(dtype)
    outer = min(low - noise, rounded[0].item()), max(high + noise, rounded[1].item())
    outside = torch.stack([rounded[0] < exact[0], rounded[1] > exact[1]])
    low, high = torch.where(outside, rounded.nextafter(rounded.flip(0)), rounded).tolist()
    return outer, (low, high)
