"""Directions: which way each sample goes from where it is."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from geoattack.attacks.balls.flat import FlatBall, LinfBall
from geoattack.attacks.per_sample import PerSample, as_rows, choose, flag_stalled, per_row
from geoattack.attacks.victim import Model
from geoattack.kernels.rows.call import call
from geoattack.kernels.rows.formulas.radial import angular_shift

if TYPE_CHECKING:
    from geoattack.attacks.loop import Iterate, Problem


class Direction(Protocol):
    def __call__(self, problem: "Problem", iterate: "Iterate", size: Tensor) -> Tensor:
        """A Euclidean gradient for the ball to follow, for a step of length `size`."""


def steepest(problem: "Problem", iterate: "Iterate", size: Tensor) -> Tensor:
    """The objective's gradient."""
    return problem.gradient(iterate)


class Angular(PerSample):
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
                angular, _ = _angular_shift(here, here, self._representation(problem, probe))
            direction = problem.victim.gradient(h, iterate.point, angular)
            return choose(flag_stalled(direction, torch.zeros_like(problem.stalled)), gradient, direction)

        if self._previous is None:
            self._previous = here.clone()
            return problem.gradient(iterate)
        angular, clear = _angular_shift(here, self._previous, here)
        usable = clear > 0
        self._previous.copy_(here)
        if self.features is not None:
            direction = problem.victim.gradient(h, iterate.point, angular)
            return problem.watch(choose(usable, direction, problem.gradient(iterate)))
        # One backward pass through the model serves both kinds of sample.
        (turn,) = torch.autograd.grad(h, iterate.output, angular, retain_graph=True)
        (slope,) = torch.autograd.grad(iterate.total, iterate.output, iterate.weights, retain_graph=True)
        return problem.watch(problem.victim.gradient(iterate.output, iterate.point, choose(usable, turn, slope)))

    def _representation(self, problem: "Problem", point: Tensor, output: Tensor | None = None) -> Tensor:
        if self.features is None:
            return problem.objective.representation(problem.victim(point) if output is None else output)
        h = problem.victim.run(self.features, point)
        return h if self.to_tangent is None else self.to_tangent(h)


class Proposal(PerSample):
    """A direction without gradients, for steps from the centre: the best one so far, changed at random in one patch.

    Patches shrink over the `steps` of the run. On images they are squares of one colour, as in the Square attack
    (Andriushchenko et al., 2020); otherwise, random subsets of the coordinates.
    """

    def __init__(self, steps: int, generator: torch.Generator) -> None:
        self.steps, self.generator, self.taken = steps, generator, 0

    def __call__(self, problem: "Problem", iterate: "Iterate", size: Tensor) -> Tensor:
        ball, noise = problem.ball, problem.ball.noise(self.generator)
        loss = (iterate.total if problem.victim.coupled else iterate.loss).nan_to_num(-torch.inf)
        image = isinstance(ball, FlatBall) and noise.ndim == 4
        if not self.taken:
            self._kept, self._loss = noise, torch.full_like(loss, -torch.inf)  # the centre is no direction
            self._tried = noise[:, :, :1].expand_as(noise) if image else noise
        else:
            better = loss >= self._loss  # a tie moves on, across a plateau
            self._kept, self._loss = choose(better, self._tried, self._kept), loss.maximum(self._loss)
            share = 0.6 / (1 + 100 * self.taken / self.steps)
            if image:
                patch, noise = self._square(noise, share), noise[:, :, :1, :1]
            else:
                draws = torch.rand(noise.shape, device=noise.device, generator=self.generator)
                patch = draws < max(share, 1.5 / noise[0].numel())
            if isinstance(ball, LinfBall):  # only signs matter, so make sure that some change
                changed = torch.where(patch, noise if image else -self._kept, self._kept)
            else:
                changed = self._kept + patch * noise * per_row(as_rows(self._kept).square().mean(1).sqrt(), noise)
            self._tried = changed
        self.taken += 1
        return ball.isotropic(self._tried)

    def _square(self, images: Tensor, share: float) -> Tensor:
        """A mask (batch, 1, height, width) that covers about this share of each image."""
        bands = []
        for length in images.shape[2:]:
            side = max(1, round(length * share**0.5))
            start = torch.randint(length - side + 1, (len(images), 1), device=images.device, generator=self.generator)
            offset = torch.arange(length, device=images.device) - start
            bands.append((offset >= 0) & (offset < side))
        return bands[0][:, None, :, None] & bands[1][:, None, None, :]


def _angular_shift(h: Tensor, start: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
    """v_ang of the shift from `start` to `end`, and 1; or zeros where the rounding of h drowns it."""
    angular, usable = call(angular_shift, as_rows(h), as_rows(start), as_rows(end), 2 * torch.finfo(h.dtype).eps)
    return angular.reshape(h.shape), usable
