"""The one attack loop. It joins a ball, an objective, a direction and a schedule, and reads nothing back in a step."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from geoattack.attacks.balls import Ball, State
from geoattack.attacks.directions import Direction
from geoattack.attacks.objectives import Objective
from geoattack.attacks.per_sample import choose, peak
from geoattack.attacks.schedules import Schedule
from geoattack.attacks.victim import Victim


class Iterate(NamedTuple):
    """A state and the model's verdict on it. `output` and `total` carry the graph back to `point`."""

    state: State
    point: Tensor
    output: Tensor
    loss: Tensor
    fooled: Tensor
    total: Tensor


class Problem:
    """A model, a ball round each sample, and what to achieve there.

    `objective` may be a function of the first output. `readout` turns the model's output into the objective's input.
    """

    def __init__(
        self,
        victim: Victim,
        ball: Ball,
        objective: Objective | Callable[[Tensor], Objective],
        readout: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.victim, self.ball, self._objective, self.readout = victim, ball, objective, readout
        self.stalled = torch.zeros(len(ball.x), dtype=torch.bool, device=ball.x.device)  # met a zero or NaN gradient
        self._checked = False

    @property
    def objective(self) -> Objective:
        assert isinstance(self._objective, Objective), "nothing has been observed yet"
        return self._objective

    def forward(self, point: Tensor) -> Tensor:
        output = self.victim(point)
        return output if self.readout is None else self.readout(output)

    def observe(self, state: State, differentiable: bool = False) -> Iterate:
        point = self.ball.point(state).detach().requires_grad_(differentiable)
        coupled = self.victim.coupled
        with torch.set_grad_enabled(differentiable):
            output = self.forward(point)
            if not self._checked:
                if not isinstance(self._objective, Objective):
                    self._objective = self._objective(output.detach())
                self.objective.check(output)
                self._checked = True
            loss = self.objective.loss(output)
            total = self.objective.total(output, loss, coupled)
        return Iterate(state, point, output, loss.detach(), self.objective.fooled(output.detach()), total)

    def gradient(self, iterate: Iterate, retain: bool = False) -> Tensor:
        return self.watch(self.victim.gradient(iterate.total, iterate.point, retain=retain))

    def watch(self, gradient: Tensor) -> Tensor:
        size = peak(gradient)
        self.stalled |= ~((size > 0) & (size < torch.inf))
        return gradient


class Best:
    """Each sample's best iterate: a fooling one first, then the highest loss. Coupled samples share one verdict."""

    def __init__(self, coupled: bool) -> None:
        self.coupled = coupled
        self.state: State = ()

    def update(self, iterate: Iterate) -> None:
        fooled, loss = iterate.fooled, iterate.loss
        if self.coupled:
            fooled, loss = fooled.sum(), iterate.total.detach()
        loss = loss.nan_to_num(-torch.inf, torch.inf, -torch.inf)
        if not self.state:
            self.state, self.fooled, self.loss = iterate.state, fooled, loss
            return
        better = (fooled > self.fooled) | ((fooled == self.fooled) & (loss >= self.loss))
        self.state = tuple(choose(better, new, old) for new, old in zip(iterate.state, self.state, strict=True))
        self.fooled, self.loss = torch.where(better, fooled, self.fooled), torch.where(better, loss, self.loss)


def search(problem: Problem, start: State, direction: Direction, schedule: Schedule, steps: int, best: Best) -> State:
    """Take `steps` steps, showing `best` each iterate on the way. Returns the last state, which it has not seen."""
    state = start
    for _ in range(steps):
        iterate = problem.observe(state, differentiable=True)
        best.update(iterate)
        state = schedule.advance(problem, iterate, direction(problem, iterate, schedule.size), best)
        del iterate  # its graph, or two would be alive during the next forward pass
    return state


def finish_best(problem: Problem, best: Best, last: State, radius: Tensor) -> Tensor:
    """The best finished point. Finishing may move a point, and then only the moved point's score counts."""
    ball = problem.ball
    best.update(problem.observe(last))
    result = ball.finish(best.state, radius)
    if not best.fooled.any() or torch.equal(result, ball.point(best.state)):
        return result
    finished = Best(best.coupled)
    finished.update(problem.observe((result,)))
    if (finished.fooled < best.fooled).any():
        for rival in (ball.finish(last, radius), ball.x):
            finished.update(problem.observe((rival,)))
    return finished.state[0]
