"""Directions: which way each sample goes from where it is."""

from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from geoattack.attacks.per_sample import as_rows, choose, peak
from geoattack.attacks.victim import Model
from geoattack.geometry.radial import radial_angular

if TYPE_CHECKING:
    from geoattack.attacks.loop import Iterate, Problem


class Direction(Protocol):
    def __call__(self, problem: "Problem", iterate: "Iterate", size: Tensor) -> Tensor:
        """A Euclidean gradient for the ball to follow, for a step of length `size`."""


def steepest(problem: "Problem", iterate: "Iterate", size: Tensor) -> Tensor:
    """The objective's gradient."""
    return problem.gradient(iterate)


class Angular:
    """AGSM's direction: J(x)ᵀ·v_ang, for the angular part of a shift of the representation h.

    With `probe`, the shift is that of a step along the loss gradient; otherwise it is that of the last step. Where
    there is no angular shift, or none yet, the loss gradient stands in.
    """

    def __init__(self, features: Model | None, probe: bool) -> None:
        self.features, self.probe = features, probe
        self._previous: Tensor | None = None

    def __call__(self, problem: "Problem", iterate: "Iterate", size: Tensor) -> Tensor:
        h = iterate.output if self.features is None else problem.victim.run(self.features, iterate.point)
        here = h.detach()
        if self.probe:
            gradient = problem.gradient(iterate, retain=True)
            with torch.no_grad():
                probe = problem.ball.point(problem.ball.advance(iterate.state, gradient, size, None))
                there = problem.forward(probe) if self.features is None else problem.victim.run(self.features, probe)
            angular, usable = _angular_shift(here, there - here)
            direction = problem.victim.gradient(h, iterate.point, angular)
            return choose(usable & (peak(direction) > 0), direction, gradient)

        previous, self._previous = self._previous, here
        if previous is None:
            return problem.gradient(iterate)
        angular, usable = _angular_shift(here, here - previous)
        if self.features is not None:
            direction = problem.victim.gradient(h, iterate.point, angular)
            return problem.watch(choose(usable, direction, problem.gradient(iterate)))
        # One backward pass serves both kinds of sample.
        (slope,) = torch.autograd.grad(iterate.total, h, retain_graph=True)
        return problem.watch(problem.victim.gradient(h, iterate.point, choose(usable, angular, slope)))


def _angular_shift(h: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """v_ang, and whether it stands above the rounding of h."""
    angular = radial_angular(as_rows(h), as_rows(shift))[1].reshape(h.shape)
    usable = peak(angular) > 2 * torch.finfo(h.dtype).eps * (peak(h) + peak(shift))
    return choose(usable, angular, torch.zeros_like(angular)), usable
