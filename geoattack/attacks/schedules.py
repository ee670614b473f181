"""Schedules: each sample's step size and radius."""

from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from geoattack.attacks.balls import State

if TYPE_CHECKING:
    from geoattack.attacks.loop import Best, Iterate, Problem


class Schedule(Protocol):
    size: Tensor  # float64 (batch,): the length of the coming step

    def advance(self, problem: "Problem", iterate: "Iterate", direction: Tensor, best: "Best") -> State:
        """The next state."""


class Fixed:
    """Steps of one size in a ball of one radius."""

    def __init__(self, size: Tensor, radius: Tensor) -> None:
        self.size, self.radius = size, radius

    def advance(self, problem: "Problem", iterate: "Iterate", direction: Tensor, best: "Best") -> State:
        return problem.ball.advance(iterate.state, direction, self.size, self.radius)
