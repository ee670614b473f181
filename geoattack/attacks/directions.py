"""Directions: which way each sample goes from where it is."""

from collections.abc import Callable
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

    def __init__(
        self, features: Model | None, probe: bool, to_tangent: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self.features, self.probe, self.to_tangent = features, probe, to_tangent
        self._previous: Tensor | None = None

    def __call__(self, problem: "Problem", iterate: "Iterate", size: Tensor) -> Tensor:
        h = self._representation(problem, iterate.point, iterate.output)
        here = h.detach()
        if self.probe:
            gradient = problem.gradient(iterate, retain=True)
            with torch.no_grad():
                probe = problem.ball.point(problem.ball.advance(iterate.state, gradient, size, None))
                angular, usable = _angular_shift(here, self._representation(problem, probe) - here)
            direction = problem.victim.gradient(h, iterate.point, angular)
            return choose(usable & (peak(direction) > 0), direction, gradient)

        previous, self._previous = self._previous, here
        if previous is None:
            return problem.gradient(iterate)
        angular, usable = _angular_shift(here, here - previous)
        if self.features is not None:
            direction = problem.victim.gradient(h, iterate.point, angular)
            return problem.watch(choose(usable, direction, problem.gradient(iterate)))
        # One backward pass through the model serves both kinds of sample.
        (turn,) = torch.autograd.grad(h, iterate.output, angular, retain_graph=True)
        (slope,) = torch.autograd.grad(iterate.total, iterate.output, retain_graph=True)
        return problem.watch(problem.victim.gradient(iterate.output, iterate.point, choose(usable, turn, slope)))

    def _representation(self, problem: "Problem", point: Tensor, output: Tensor | None = None) -> Tensor:
        if self.features is None:
            return problem.objective.representation(problem.forward(point) if output is None else output)
        h = problem.victim.run(self.features, point)
        return h if self.to_tangent is None else self.to_tangent(h)


def _angular_shift(h: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """v_ang, and whether it stands above the rounding of h."""
    angular = radial_angular(as_rows(h), as_rows(shift))[1].reshape(h.shape)
    usable = peak(angular) > 2 * torch.finfo(h.dtype).eps * (peak(h) + peak(shift))
    return choose(usable, angular, torch.zeros_like(angular)), usable
