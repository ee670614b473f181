"""Schedules: each sample's step size and radius."""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from geoattack.attacks.balls import State
from geoattack.attacks.per_sample import PerSample, choose

if TYPE_CHECKING:
    from geoattack.attacks.loop import Iterate, Problem


class Schedule(PerSample, ABC):
    size: Tensor  # float64 (batch,): the length of the coming step

    @abstractmethod
    def advance(self, problem: "Problem", iterate: "Iterate", direction: Tensor) -> State:
        """The next state."""


class Fixed(Schedule):
    """Steps of one size in a ball of one radius."""

    def __init__(self, size: Tensor, radius: Tensor) -> None:
        self.size, self.radius = size, radius

    def advance(self, problem: "Problem", iterate: "Iterate", direction: Tensor) -> State:
        return problem.ball.advance(iterate.state, direction, self.size, self.radius)


class FromCentre(Schedule):
    """Every step goes from the centre to the boundary."""

    def __init__(self, radius: Tensor) -> None:
        self.size = radius

    def advance(self, problem: "Problem", iterate: "Iterate", direction: Tensor) -> State:
        return problem.ball.advance(problem.ball.origin(), direction, self.size, self.size)


class Adaptive(Schedule):
    """APGD (Croce and Hein, 2020): start at twice the radius, and halve a sample's step whenever it stops paying.

    A sample whose step is halved goes back to its best point. Coupled samples share each decision.
    """

    def __init__(self, radius: Tensor, steps: int) -> None:
        self.size, self.radius, self.steps, self.taken = 2 * radius, radius, steps, 0
        self._gap = self._checkpoint = max(1, int(0.22 * steps))

    def advance(self, problem: "Problem", iterate: "Iterate", direction: Tensor) -> State:
        state = iterate.state
        loss = iterate.total.detach().expand_as(iterate.loss) if problem.victim.coupled else iterate.loss
        loss = loss.nan_to_num(-torch.inf)
        if not self.taken:
            self._top, self._top_loss, self._checked_loss = (*state, direction), loss, loss
            self._rises, self._halved = torch.zeros_like(loss), torch.ones_like(loss, dtype=torch.bool)
        else:
            higher = loss > self._top_loss
            self._top = tuple(choose(higher, *pair) for pair in zip((*state, direction), self._top, strict=True))
            self._top_loss, self._rises = loss.maximum(self._top_loss), self._rises + (loss > self._last_loss)
        self._last_loss: Tensor = loss

        if self.taken == self._checkpoint:
            stuck = ~self._halved & (self._top_loss <= self._checked_loss)
            self._halved = (self._rises <= 0.75 * self._gap) | stuck
            self.size = torch.where(self._halved, self.size / 2, self.size)
            *rest, direction = (
                choose(self._halved, *pair) for pair in zip(self._top, (*state, direction), strict=True)
            )
            state, self._checked_loss, self._rises = tuple(rest), self._top_loss, torch.zeros_like(loss)
            self._gap = max(self._gap - max(1, int(0.03 * self.steps)), int(0.06 * self.steps), 1)
            self._checkpoint += self._gap

        stepped = problem.ball.advance(state, direction, self.size, self.radius)
        if self.taken:
            stepped = problem.ball.with_momentum(self._previous, state, stepped, self.radius)
        self._previous: State = state
        self.taken += 1
        return stepped


class Shrinking(Schedule):
    """Minimum distance: Newton's method moves the radius to where the loss is `target`, as the steps turn the point.

    The first step is the jump to the linearised boundary. Steps then shorten on a cosine, as in FMN (Pintor et al.,
    2021), and the radius overshoots by ever less, so that iterates come to rest just on the fooling side.
    """

    def __init__(self, target: Tensor, steps: int, first_step: float, last_step: float) -> None:
        self.target, self.steps, self.taken = target, steps, 0
        self.first_step, self.last_step = first_step, last_step  # as shares of the radius
        self.size, self._nearest = torch.zeros_like(target), torch.full_like(target, torch.inf)

    def advance(self, problem: "Problem", iterate: "Iterate", direction: Tensor) -> State:
        ball, progress = problem.ball, self.taken / max(1, self.steps - 1)
        direction = ball.free_part(iterate.state, direction)
        distance, shortfall = ball.reach(iterate.state), self.target - iterate.loss
        jump = (shortfall / ball.slope(iterate.state, direction)).nan_to_num(0, 0, 0).clamp(max=ball.longest_step)
        self._nearest = torch.where(shortfall <= 0, distance.minimum(self._nearest), self._nearest)
        # A sample that keeps falling short has met kinks or the domain's edge, which its slope does not know of.
        radius = (distance + jump) * (1 + 0.02 * 1e-3**progress + 0.5 * progress**2 * self._nearest.isinf())
        if not problem.victim.coupled:  # there, the neighbours have changed since a nearer point was seen
            # Where the model is far from linear, fall back on bisection.
            radius = radius.minimum(((distance + self._nearest) / 2).minimum(self._nearest))
        lost = iterate.loss.isnan() | ((shortfall < 0) & (jump == 0))
        radius = torch.where(lost, distance / 2, radius.maximum(distance / 2))
        share = self.last_step + (self.first_step - self.last_step) * (1 + math.cos(math.pi * progress)) / 2
        self.size = (share * radius).maximum(radius - distance)
        self.taken += 1
        return ball.advance(iterate.state, direction, self.size, radius)
