"""What every ball offers to the attack loop."""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from geoattack.attacks.per_sample import PerSample, choose, indices, per_row
from geoattack.kernels.precision import cast, working_dtype

State = tuple[Tensor, ...]
"""Where each sample is. The first tensor is the point, in float32 or better; the rest is the ball's own business."""

SLACK = 1 + 5e-7  # half of what we promise: a user's own float64 measurement rounds too
_SHRINK_ROUNDS = 30


class Ball(PerSample, ABC):
    """The places that each sample may go. Sizes and radii are float64 (batch,)."""

    longest_step = math.inf  # beyond it a step gains nothing, or leaves what the dtype can hold
    widest = math.inf  # the largest radius that is worth searching

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.dtype = working_dtype(x.dtype)

    def origin(self) -> State:
        return (cast(self.x, self.dtype),)

    def point(self, state: State) -> Tensor:
        """The model's input."""
        return cast(state[0], self.x.dtype)

    @abstractmethod
    def advance(self, state: State, gradient: Tensor, size: Tensor, radius: Tensor | None) -> State:
        """A steepest-ascent step of length `size`, projected on the ball (None: on the domain alone).

        The scale of the gradient does not matter, and one that is zero or NaN moves nothing.
        """

    @abstractmethod
    def distance(self, point: Tensor) -> Tensor:
        """From each sample to its point, measured in float64. Infinity or NaN for a point outside the domain."""

    @abstractmethod
    def slope(self, state: State, gradient: Tensor) -> Tensor:
        """What a step along the gradient gains for each unit of length, to first order: the gradient's dual norm."""

    def admits(self, point: Tensor) -> Tensor:
        """Whether each point keeps to any bounds."""
        return torch.ones(len(point), dtype=torch.bool, device=point.device)

    def conditioning(self, gradient: Tensor) -> Tensor:
        """What a decomposition's backward error of one epsilon can cost a function with this gradient, in epsilons."""
        return gradient.new_zeros(len(gradient), dtype=torch.float64)

    def reach(self, state: State) -> Tensor:
        """The distance of a state, to the precision of the steps."""
        return self.distance(state[0])

    def free_part(self, state: State, gradient: Tensor) -> Tensor:
        """The gradient without what pushes against the edge of the domain."""
        return gradient

    def with_momentum(self, previous: State, state: State, stepped: State, radius: Tensor) -> State:
        """A step with some of the last one's velocity. Only flat balls have any."""
        return stepped

    def noise(self, generator: torch.Generator) -> Tensor:
        return torch.randn(self.x.shape, dtype=self.dtype, device=self.x.device, generator=generator)

    def isotropic(self, noise: Tensor) -> Tensor:
        """White noise as a gradient whose step from the centre favours no direction of this geometry."""
        return noise

    def random_start(self, radius: Tensor, generator: torch.Generator) -> State:
        size = radius * torch.rand(len(radius), dtype=radius.dtype, device=radius.device, generator=generator)
        return self.advance(self.origin(), self.isotropic(self.noise(generator)), size, size)

    def rounded(self, state: State) -> Tensor:
        """The point as a valid input, with no radius to keep to."""
        return self._round(state[0])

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
            outside = indices(~(distance <= limit * SLACK) & (radius[rows] > 0))
            if not len(outside):
                return result
            rows, ball, limit, target = rows[outside], ball[outside], limit[outside], target[outside]
            excess = (1 - limit / distance[outside]).nan_to_num(1)
            share = share[outside] * (1 - (excess * 2 ** (attempt + 1)).clamp(max=0.5))
            point = result[rows] = ball._round(torch.lerp(ball.x.double(), target, per_row(share, target)))
        result[rows] = ball.x
        return result

    def _or_unbounded(self, radius: Tensor | None) -> Tensor:
        return self._unbounded if radius is None else radius

    @cached_property
    def _unbounded(self) -> Tensor:
        return torch.full(self.x.shape[:1], math.inf, dtype=torch.float64, device=self.x.device)

    def _exact(self, state: State) -> Tensor:
        return state[0].double()

    def _round(self, point: Tensor) -> Tensor:
        return point.to(self.x.dtype)

    def _limit(self, radius: Tensor) -> Tensor:
        """The distance that a finished point must keep to."""
        return radius
