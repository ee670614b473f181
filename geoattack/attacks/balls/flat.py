"""The L∞ and L2 balls, within bounds."""

import math

import torch
from torch import Tensor

from geoattack.attacks.balls.base import Ball, State
from geoattack.attacks.per_sample import as_rows, choose, peak, refuse
from geoattack.kernels.dispatch import select

Bounds = tuple[float, float]


class FlatBall(Ball):
    def __init__(self, x: Tensor, bounds: Bounds | None) -> None:
        super().__init__(x)
        self.low, self.high = (-math.inf, math.inf) if bounds is None else _checked_bounds(x, bounds)

    def admits(self, point: Tensor) -> Tensor:
        return as_rows((point == self.x) | ((point >= self.low) & (point <= self.high))).all(1)

    def free_part(self, state: State, gradient: Tensor) -> Tensor:
        return gradient.masked_fill(torch.where(gradient > 0, state[0] >= self.high, state[0] <= self.low), 0)

    def with_momentum(self, previous: State, state: State, stepped: State, radius: Tensor) -> State:
        point = torch.lerp(2 * state[0] - previous[0], stepped[0], 0.75)
        return self.advance((point,), point, torch.zeros_like(radius), radius)

    def _round(self, point: Tensor) -> Tensor:
        return point.to(self.x.dtype).clamp(self.low, self.high)


class LinfBall(FlatBall):
    """Its box is rounded inwards, so every iterate is a finished point."""

    _box: tuple[Tensor, Tensor, Tensor] | None = None  # the last radius, and its lower and upper corners

    def __init__(self, x: Tensor, bounds: Bounds | None) -> None:
        super().__init__(x, bounds)
        self.longest_step = self.high - self.low

    def slope(self, state: State, gradient: Tensor) -> Tensor:
        return as_rows(gradient).abs().sum(1, dtype=torch.float64)

    def reach(self, state: State) -> Tensor:
        return peak(state[0] - self.x).double()

    def advance(self, state: State, gradient: Tensor, size: Tensor, radius: Tensor | None) -> State:
        x = as_rows(state[0])
        step = select("flat", x).linf_step
        return (step(x, as_rows(gradient).to(x.dtype), size.to(x.dtype), *self._corners(radius)).view(self.x.shape),)

    def distance(self, point: Tensor) -> Tensor:
        return peak(point.double() - self.x.double())

    def random_start(self, radius: Tensor, generator: torch.Generator) -> State:
        x = as_rows(self.origin()[0])
        noise = torch.empty(x.shape, dtype=x.dtype, device=x.device).uniform_(-1, 1, generator=generator)
        return (torch.addcmul(x, noise, radius.to(x.dtype)[:, None]).clamp_(*self._corners(radius)).view(self.x.shape),)

    def finish(self, state: State, radius: Tensor) -> Tensor:
        point = as_rows(state[0]).clamp(*self._corners(radius)).view(self.x.shape).to(self.x.dtype)
        return point if (radius > 0).all() else choose(radius > 0, point, self.x)

    def _corners(self, radius: Tensor | None) -> tuple[Tensor, Tensor]:
        x = as_rows(self.x)
        if radius is None:
            low, high = (x.new_full((), bound, dtype=self.dtype).expand_as(x) for bound in (self.low, self.high))
            return low, high
        if self._box is None or self._box[0] is not radius:
            center, reach = x.to(self.dtype), radius.to(self.dtype)[:, None]
            corners = []
            for corner in ((center - reach).to(x.dtype), (center + reach).to(x.dtype)):
                corner = torch.where((corner - center).abs_() > reach, corner.nextafter(x), corner)
                corners.append(corner.clamp_(self.low, self.high).to(self.dtype))
            self._box = (radius, corners[0], corners[1])
        return self._box[1:]


class L2Ball(FlatBall):
    def __init__(self, x: Tensor, bounds: Bounds | None) -> None:
        super().__init__(x, bounds)
        self.longest_step = (self.high - self.low) * math.sqrt(x[0].numel())

    def slope(self, state: State, gradient: Tensor) -> Tensor:
        return torch.linalg.vector_norm(as_rows(gradient), dim=1, dtype=torch.float64)

    def advance(self, state: State, gradient: Tensor, size: Tensor, radius: Tensor | None) -> State:
        x, center = as_rows(state[0]), as_rows(self.origin()[0])
        reach = torch.full_like(size, math.inf) if radius is None else radius
        gradient, size, reach = as_rows(gradient).to(x.dtype), size.to(x.dtype), reach.to(x.dtype)
        return (select("flat", x).l2_step(x, gradient, size, center, reach, self.low, self.high).view(self.x.shape),)

    def distance(self, point: Tensor) -> Tensor:
        return as_rows(point.double() - self.x.double()).norm(dim=1)


def _checked_bounds(x: Tensor, bounds: Bounds) -> Bounds:
    """The bounds, rounded inwards to numbers that x's dtype holds, once x is known to keep to them."""
    if not isinstance(bounds, tuple | list) or len(bounds) != 2 or not bounds[0] < bounds[1]:
        raise ValueError(f"bounds must be None or two numbers (low, high) with low < high, not {bounds!r}")
    exact = torch.tensor(bounds, dtype=torch.float64)
    noise = 1e-6 * max((abs(bound) for bound in exact.tolist() if math.isfinite(bound)), default=0)
    rounded = exact.to(x.dtype)
    low, high = min(bounds[0] - noise, rounded[0].item()), max(bounds[1] + noise, rounded[1].item())
    least, most = (extreme.item() for extreme in torch.aminmax(x))
    if least < low or most > high:
        refuse(
            (x.double() < low) | (x.double() > high),
            f"lies outside bounds={tuple(bounds)}: x runs from {least:.4g} to {most:.4g}. The likely cause is "
            "normalisation: attack the pixels, and normalise inside the model. For data that are not images pass "
            'bounds=None, or norm="airm" for covariance matrices',
        )
    outside = torch.stack([rounded[0] < exact[0], rounded[1] > exact[1]])
    low, high = torch.where(outside, rounded.nextafter(rounded.flip(0)), rounded).tolist()
    return low, high
