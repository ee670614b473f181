"""The nearest adversarial example of each sample."""

from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from geoattack.attacks.balls import Ball, Threat
from geoattack.attacks.balls.flat import FlatBall
from geoattack.attacks.directions import steepest
from geoattack.attacks.inputs import as_optional_labels, require_count
from geoattack.attacks.loop import Best, Iterate, Problem, search_until, warn_of_stalled
from geoattack.attacks.named import Options
from geoattack.attacks.objectives import Classification, Margin, contests, pick
from geoattack.attacks.per_sample import choose, indices, peak
from geoattack.attacks.readouts import LogProbabilities
from geoattack.attacks.schedules import Shrinking
from geoattack.attacks.victim import borrow

_CANDIDATES = 20  # the rival classes whose boundaries are linearised
_PURSUED = 3  # and how many of the nearest are then followed
CLEAR = 2  # the rank of an iterate that is past the boundary by more than rounding; 1 is merely past it


class Nearest(NamedTuple):
    x_adv: Tensor
    distance: Tensor


def min_distance(model: Any, x: Any, y: Any = None, *, steps: int | None = None, **options: Unpack[Options]) -> Nearest:
    """The nearest adversarial example that can be found for each sample, and its distance (float64).

    The distance is 0 if the model is already wrong, and infinity if nothing was found; the sample then comes back as
    it is. `(distance > eps).double().mean()` is the robust accuracy at any budget. An example lies past the boundary
    by more than the model's own rounding error, so it also fools the model in another batch or implementation.
    `steps` is the length of each run: by default 40 in flat balls and 16 in curved ones.
    """
    return _min_distance(model, x, y, steps, **options)


def _min_distance(
    model: Any,
    x: Any,
    y: Any,
    steps: int | None,
    *,
    norm: Any = "linf",
    bounds: Any = "auto",
    targeted: bool = False,
    seed: int = 0,
    c: Any = 1,
    epochs: bool = False,
) -> Nearest:
    if steps is not None:
        require_count("steps", steps, 1)
    threat = Threat.of(x, norm, bounds, c, epochs)
    with borrow(model, x, seed) as victim:
        labels = as_optional_labels(y, victim.x, targeted, model)
        x_adv, distance = victim.x.clone(), victim.x.new_zeros(len(victim.x), dtype=torch.float64)
        if len(x_adv):
            ball = threat.ball(victim.x)
            aim = (lambda output: Margin(output.argmax(-1))) if labels is None else Margin(labels, targeted)
            victim.readout = LogProbabilities()
            problem = Problem(victim, ball, aim)
            x_adv, distance = find_nearest(problem, steps)
            warn_of_stalled(problem.stalled & (distance > 0), stacklevel=3)
        return Nearest(victim.hand_back(x_adv), victim.hand_back(distance))


def find_nearest(problem: Problem, steps: int | None = None, enough: float = 0, probes: int = 8) -> Nearest:
    """Search each sample of a problem whose objective is a `Margin`, until it has an example within `enough`."""
    ball, coupled = problem.ball, problem.victim.coupled
    flat = isinstance(ball, FlatBall)
    steps = steps or (40 if flat else 16)
    clean = problem.observe(ball.origin(), differentiable=True)
    margin, logits = problem.objective, clean.output.detach()
    assert isinstance(margin, Margin)

    options: list[Classification] = (
        [margin] if coupled else contests(margin.labels, logits, margin.targeted, _CANDIDATES)
    )
    estimates, conditioning = [], torch.zeros_like(clean.loss, dtype=torch.float64)
    for option in options:
        loss = option.loss(clean.output)
        gradient = problem.victim.gradient(loss.sum(), clean.point, retain=True)
        estimates.append(-loss.detach() / ball.slope(clean.state, ball.free_part(clean.state, gradient)))
        conditioning = conditioning.fmax(ball.conditioning(gradient))
    estimate, order = torch.stack(estimates, 1).nan_to_num(torch.inf, torch.inf).sort(stable=True)
    wrong = clean.fooled
    del clean, loss  # their graph
    clearance = _rounding_error(problem, logits, conditioning, probes)

    x_adv, distance = ball.x.clone(), torch.where(wrong, 0, torch.inf).double()
    rank = torch.where(wrong, CLEAR, 0)
    for turn in range(min(_PURSUED, len(options))):
        # A farther boundary is followed only if bending could bring it nearer than what is known.
        worthwhile = (rank < CLEAR) | ((distance > enough) & (estimate[:, turn] < 1.15 * distance))
        rows = indices(worthwhile | coupled)
        if not len(rows):
            break
        part = problem.aiming(pick(options, order[:, turn]))[rows]
        target = torch.where(wrong, -torch.inf, 1.5 * clearance)[rows]
        schedule = Shrinking(target, steps, *((1, 0.01) if flat else (3, 0.3)))
        best: Best = _NearestSoFar(part.ball, margin[rows], clearance[rows], coupled)
        best = search_until(
            part,
            part.ball.origin(),
            steepest,
            schedule,
            steps,
            best,
            lambda b: (b.fooled == CLEAR) & (-b.loss <= enough),
        )
        problem.stalled[rows] |= part.stalled
        point = choose(wrong[rows], part.ball.x, part.ball.rounded(best.state))
        new_rank = _rank(margin[rows], part.observe((point,)), clearance[rows] / 2)
        new_distance = part.ball.distance(point)
        better = (new_rank > rank[rows]) | ((new_rank == rank[rows]) & (new_distance < distance[rows]))
        found = better & (new_rank > 0) & new_distance.isfinite() & ~wrong[rows]
        distance[rows[found]], rank[rows[found]] = new_distance[found], new_rank[found]
        x_adv[rows[found | coupled]] = point[found | coupled]  # coupled examples hold only beside the same neighbours
    return Nearest(x_adv, distance)


class ClearWin(Best):
    """Prefers an iterate that is past the boundary by `clearance` to one that is barely past it."""

    def __init__(self, margin: Margin, clearance: Tensor, coupled: bool = False) -> None:
        super().__init__(coupled)
        self.margin, self.clearance = margin, clearance

    def score(self, iterate: Iterate) -> tuple[Tensor, Tensor]:
        return _rank(self.margin, iterate, self.clearance), iterate.loss


class _NearestSoFar(ClearWin):
    def __init__(self, ball: Ball, margin: Margin, clearance: Tensor, coupled: bool) -> None:
        super().__init__(margin, clearance, coupled)
        self.ball = ball

    def score(self, iterate: Iterate) -> tuple[Tensor, Tensor]:
        rank, distance = super().score(iterate)[0], self.ball.reach(iterate.state)
        return (rank.sum(), -distance.sum()) if self.coupled else (rank, -distance)


def _rank(margin: Margin, iterate: Iterate, clearance: Tensor) -> Tensor:
    return iterate.fooled * (1 + (margin.loss(iterate.output.detach()) > clearance))


@torch.no_grad()
def _rounding_error(problem: Problem, logits: Tensor, conditioning: Tensor, probes: int) -> Tensor:
    """A margin (batch,) that rounding will not undo. Scaling the input by a few ulps makes the model round afresh."""
    x, epsilon = problem.ball.x, problem.victim.rounding
    outputs = torch.stack([logits, *(problem.victim(x * (1 - (k + 1) * epsilon)) for k in range(probes))]).double()
    leads = (outputs - outputs.amax(2, keepdim=True)).nan_to_num(0, 0, 0)
    spread = (leads.amax(0) - leads.amin(0)).amax(1)
    size = peak(logits.topk(2).values.nan_to_num(0, 0, 0))  # a class that is masked far below the rest has no say
    sampled = 5 * spread + (16 * epsilon + torch.finfo(problem.victim.output_dtype).eps) * size
    # Another eigensolver may round worse than this one, so its error is bounded too. A bound far above what was
    # sampled belongs to a decomposition that this model does not make.
    return (4 * epsilon * conditioning).clamp(sampled, 10 * sampled)
