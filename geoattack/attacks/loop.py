"""The one attack loop. It joins a ball, an objective, a direction and a schedule, and reads nothing back in a step."""

import warnings
from collections.abc import Callable
from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor

from geoattack.attacks.balls import Ball, State
from geoattack.attacks.directions import Direction, Proposal
from geoattack.attacks.objectives import Objective
from geoattack.attacks.per_sample import PerSample, flag_stalled, indices
from geoattack.attacks.replay import repeat
from geoattack.attacks.schedules import Schedule
from geoattack.attacks.victim import Victim
from geoattack.kernels.dispatch import select
from geoattack.kernels.precision import cast


class Iterate(NamedTuple):
    """A state, the model's output and its `Assessment`. `output` and `total` carry the graph back to `point`."""

    state: State
    point: Tensor
    output: Tensor
    loss: Tensor
    fooled: Tensor
    total: Tensor
    weights: Tensor | None


class Problem(PerSample):
    """A model, a ball round each sample, and what to achieve there.

    `objective` may be a function of the first output.
    """

    def __init__(self, victim: Victim, ball: Ball, objective: Objective | Callable[[Tensor], Objective]) -> None:
        self.victim, self.ball, self._objective = victim, ball, objective
        self.stalled = torch.zeros(len(ball.x), dtype=torch.bool, device=ball.x.device)  # met a zero or NaN gradient
        self._checked = False

    @property
    def objective(self) -> Objective:
        assert isinstance(self._objective, Objective), "nothing has been observed yet"
        return self._objective

    def aiming(self, objective: Objective) -> "Problem":
        """The same problem with another objective. Stalled gradients are recorded for both."""
        other = copy(self)
        other._objective = objective
        return other

    def observe(self, state: State, differentiable: bool = False) -> Iterate:
        point = self.ball.point(state).detach().requires_grad_(differentiable)
        coupled = self.victim.coupled
        with torch.set_grad_enabled(differentiable):
            output = self.victim(point)
            if not self._checked:
                if not isinstance(self._objective, Objective):
                    self._objective = self._objective(output.detach())
                self.objective.check(output)
                self._checked = True
            return Iterate(state, point, output, *self.objective.assess(output, coupled))

    def gradient(self, iterate: Iterate, retain: bool = False) -> Tensor:
        return self.watch(self.victim.gradient(iterate.total, iterate.point, iterate.weights, retain))

    def watch(self, gradient: Tensor) -> Tensor:
        flag_stalled(gradient, self.stalled)
        return gradient


class Best(PerSample):
    """Each sample's best iterate: a fooling one first, then the highest loss. Coupled samples share one verdict.

    Its tensors are its own, and are updated in place.
    """

    fooled: Tensor
    loss: Tensor

    def __init__(self, coupled: bool) -> None:
        self.coupled = coupled
        self.state: State = ()

    def score(self, iterate: Iterate) -> tuple[Tensor, Tensor]:
        """What to compare first, and what breaks a tie: for each sample, or one of each for the batch."""
        return (iterate.fooled.sum(), iterate.total.detach()) if self.coupled else (iterate.fooled, iterate.loss)

    def update(self, iterate: Iterate) -> None:
        fooled, loss = self.score(iterate)
        if self.coupled:
            fooled, loss = fooled.expand_as(iterate.loss), loss.expand_as(iterate.loss)
        if self.state:
            state, self.state = _in_common_dtypes(iterate.state, self.state)
            select("tally", loss).keep_better(fooled, loss, state, self.fooled, self.loss, self.state)
        else:
            self.state = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in iterate.state)
            self.fooled, self.loss = fooled.clone(), loss.nan_to_num(-torch.inf, torch.inf, -torch.inf)


def _in_common_dtypes(new: State, old: State) -> tuple[State, State]:
    """A user's ball may widen its state after the first step, since sizes are float64."""
    if all(a.dtype == b.dtype for a, b in zip(new, old, strict=True)):
        return new, old
    dtypes = list(map(torch.result_type, new, old))
    return tuple(map(cast, new, dtypes)), tuple(map(cast, old, dtypes))


def search(
    problem: Problem,
    start: State,
    direction: Direction,
    schedule: Schedule,
    steps: int,
    best: Best | None,
    steady: bool = False,
) -> State:
    """Take `steps` steps, showing `best` each iterate on the way. Returns the last state, which it has not seen.

    A caller whose parts make a `steady` step, as `replay.repeat` defines it, allows a CUDA graph.
    """
    differentiable = not isinstance(direction, Proposal)

    def step(state: State) -> State:
        iterate = problem.observe(state, differentiable)
        if best is not None:
            best.update(iterate)
        return schedule.advance(problem, iterate, direction(problem, iterate, schedule.size))

    return repeat(step, start, steps, problem.victim, steady)


def search_until(
    problem: Problem,
    start: State,
    direction: Direction,
    schedule: Schedule,
    steps: int,
    best: Best,
    done: Callable[[Best], Tensor] = lambda best: best.fooled,
) -> Best:
    """`search` that looks every few steps for samples that are `done`, and drops them. Returns every sample's best."""
    if best.coupled:
        best.update(problem.observe(search(problem, start, direction, schedule, steps, best)))
        return best
    state, stalled, taken = start, problem.stalled, 0
    rows = torch.arange(len(stalled), device=stalled.device)
    parts: list[tuple[Tensor, Best]] = []
    while len(rows):
        stretch = min(steps - taken, 2 + taken // 4)  # often at first, when most samples fall
        state, taken = search(problem, state, direction, schedule, stretch, best), taken + stretch
        if taken == steps:
            best.update(problem.observe(state))
        leaving = done(best) | (taken == steps)
        stalled[rows] |= problem.stalled
        if leaving.any():
            parts.append((rows[leaving], best[indices(leaving)]))
            stay = indices(~leaving)
            rows, problem, best, schedule = rows[stay], problem[stay], best[stay], schedule[stay]
            state = tuple(tensor.index_select(0, stay) for tensor in state)
            direction = direction[stay] if isinstance(direction, PerSample) else direction
    order, result = torch.cat([rows for rows, _ in parts]).argsort(), Best(coupled=False)
    result.state = tuple(torch.cat(pieces)[order] for pieces in zip(*(part.state for _, part in parts), strict=True))
    result.fooled = torch.cat([part.fooled for _, part in parts])[order]
    result.loss = torch.cat([part.loss for _, part in parts])[order]
    return result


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


def warn_of_stalled(stalled: Tensor, stacklevel: int) -> None:
    if count := int(stalled.sum()):
        warnings.warn(
            f"{count} of {len(stalled)} samples had a zero or NaN gradient, so the attack could not follow it. If they "
            "stay correct, that does not show that the model is robust: ga.evaluate also searches without gradients",
            RuntimeWarning,
            stacklevel=stacklevel + 1,
        )
