"""What every ball offers to the attack loop."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from geoattack.attacks.per_sample import PerSample, choose, per_row
from geoattack.kernels.precision import working_dtype

State = tuple[Tensor, ...]
"""Where each sample is. The first tensor is the point, in float32 or better; the rest is the ball's own business."""

SLACK = 1 + 5e-7  # half of what we promise: a user's own float64 measurement rounds too
_SHRINK_ROUNDS = 30


class Ball(PerSample, ABC):
    """The places that each sample may go. Sizes and radii are float64 (batch,)."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.dtype = working_dtype(x.dtype)

    def origin(self) -> State:
        return (self.x.to(self.dtype),)

    def point(self, state: State) -> Tensor:
        """The model's input."""
        return state[0].to(self.x.dtype)

    @abstractmethod
    def advance(self, state: State, gradient: Tensor, size: Tensor, radius: Tensor | None) -> State:
        """A steepest-ascent step of length `size`, projected on the ball (None: on the domain alone).

        The scale of the gradient does not matter, and one that is zero or NaN moves nothing.
        """

    @abstractmethod
    def distance(self, point: Tensor) -> Tensor:
        """From each sample to its point, measured in float64. Infinity or NaN for a point outside the domain."""

    def random_gradient(self, generator: torch.Generator) -> Tensor:
        """A gradient whose step is isotropic in this geometry."""
        return torch.randn(self.x.shape, dtype=self.dtype, device=self.x.device, generator=generator)

    def random_start(self, radius: Tensor, generator: torch.Generator) -> State:
        size = radius * torch.rand(len(radius), dtype=radius.dtype, device=radius.device, generator=generator)
        return self.advance(self.origin(), self.random_gradient(generator), size, radius)

    def finish(self, state: State, radius: Tensor) -> Tensor:
        """The point in the input's dtype, inside the ball as measured after that rounding.

        Rounding pushes half of all boundary points out. Those move along the straight line to their sample, by a
        margin that doubles until they fit; balls are convex, so the line stays inside.
        """
        target = self._exact(state)
        result = choose(radius > 0, self._round(target), self.x)
        rows, ball, limit = torch.arange(len(radius), device=radius.device), self, self._limit(radius)
        point, share = result, torch.ones_like(radius)
        for attempt in range(_SHRINK_ROUNDS):
            distance = ball.distance(point)
            outside = (~(distance <= limit * SLACK) & (radius[rows] > 0)).nonzero()[:, 0]
            if not len(outside):
                return result
            rows, ball, limit, target = rows[outside], ball[outside], limit[outside], target[outside]
            excess = (1 - limit / distance[outside]).nan_to_num(1)
            share = share[outside] * (1 - (excess * 2 ** (attempt + 1)).clamp(max=0.5))
            point = result[rows] = ball._round(torch.lerp(ball.x.double(), target, per_row(share, target)))
        result[rows] = ball.x
        return result

    def _exact(self, state: State) -> Tensor:
        return state[0].double()

    def _round(self, point: Tensor) -> Tensor:
        return point.to(self.x.dtype)

    def _limit(self, radius: Tensor) -> Tensor:
        """The distance that a finished point must keep to."""
        return radius
