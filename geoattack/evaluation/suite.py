"""Brackets the robustness of one batch: certificates from below, and attacks from above."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from geoattack.attacks.balls import Ball, State
from geoattack.attacks.balls.flat import FlatBall
from geoattack.attacks.directions import Angular, Direction, Proposal, steepest
from geoattack.attacks.loop import Best, Problem, search_until
from geoattack.attacks.nearest import CLEAR, ClearWin, find_nearest
from geoattack.attacks.objectives import CrossEntropy, Objective, WholeBatch, contests, pick
from geoattack.attacks.per_sample import indices
from geoattack.attacks.schedules import Adaptive, Fixed, FromCentre, Schedule
from geoattack.attacks.victim import DetachedError, Victim
from geoattack.evaluation.ledger import TOLERANCE, Ledger

NamedAttack = Callable[..., Tensor]
_RIVALS = 9
_PROBE_QUERIES, _FULL_QUERIES = 40, 2000


@dataclass(frozen=True)
class Effort:
    """Steps of each run. `progress` below is the share of a clean margin that a run has closed."""

    nearest: int
    short: int  # for every rival class
    long: int  # for cross-entropy, the most promising rival, and any with progress above `promising`
    restarts: int  # further long runs, for progress above `near_miss`
    promising: float
    near_miss: float


THOROUGH = Effort(nearest=30, short=12, long=100, restarts=2, promising=0.7, near_miss=0.9)
SMOOTH = Effort(nearest=8, short=3, long=12, restarts=1, promising=0.9, near_miss=0.97)  # for models with a proof


class Suite:
    """The default attacks on a batch. `problem` has a `Margin` objective, and `logits` are its clean output."""

    def __init__(self, problem: Problem, logits: Tensor, ledger: Ledger, effort: Effort, hyperbolic: bool) -> None:
        self.problem, self.logits, self.ledger = problem, logits, ledger
        self.effort, self.hyperbolic, self.margin = effort, hyperbolic, ledger.margin
        self.generator = problem.victim.generator
        self.detached = False
        self.misleading = False  # the gradient-free search has beaten gradients that looked sound

    def run(self) -> None:
        ledger = self.ledger
        if self.problem.victim.coupled:
            for budget in ledger.budgets.unique().tolist():
                self._whole_batch(budget)
            return
        if len(rows := indices(ledger.open_budget() > 0)):
            self._guarded(self._nearest, rows)
        # Each sample is tried at the largest budget still open, and goes lower on success. So it does after a
        # failure in a huge ball, which says nothing of smaller ones: its points may be more than the dtype can hold.
        ceiling, huge = torch.full_like(ledger.distance, torch.inf), self.problem.ball.longest_step
        while len(rows := indices((radius := ledger.open_budget().minimum(ceiling)) > 0)):
            self._at_budgets(rows, radius)
            failed = self._standing(rows, radius)
            ceiling[failed] = torch.where(radius > huge, (radius / 2).clamp(max=4 * huge), 0)[failed]

    def _nearest(self, rows: Tensor) -> None:
        part, budgets = self.problem[rows], self.ledger.budgets
        probes = 2 if isinstance(part.ball, FlatBall) else 4  # every example is verified, so fewer will do
        found = find_nearest(part, self.effort.nearest, budgets[budgets > 0].min().item(), probes)
        self.problem.stalled[rows] |= part.stalled
        reached = indices(found.distance.isfinite() & (found.distance > 0))
        self.ledger.enter("minimum distance", rows[reached], found.x_adv[reached])

    def _at_budgets(self, rows: Tensor, radius: Tensor) -> None:
        closed = torch.zeros_like(radius)
        self._guarded(self._with_gradients, rows, radius, closed)
        suspect = self.problem.stalled | self.detached | self.misleading
        if self.effort is SMOOTH and not suspect.any():
            return
        # A few blind queries should do far worse than a gradient. Where they do not, the gradient is masked.
        rows = self._standing(rows, radius)
        blind = self._blind(rows[~suspect[rows]], radius, _PROBE_QUERIES)
        suspect = suspect | ((blind > 0) & (blind >= 0.9 * closed))
        self._blind(self._standing(rows[suspect[rows]], radius), radius, _FULL_QUERIES)
        fell = rows[~torch.isin(rows, self._standing(rows, radius))]
        if not (self.detached or self.misleading) and not self.problem.stalled[fell].all():
            self.misleading = True
            self._blind(self._standing(rows[~suspect[rows]], radius), radius, _FULL_QUERIES)

    def _with_gradients(self, rows: Tensor, radius: Tensor, closed: Tensor) -> None:
        effort, labels, targeted = self.effort, self.margin.labels, self.margin.targeted
        options = contests(labels, self.logits, targeted, _RIVALS)

        def apgd(name: str, objective: Objective, chosen: Tensor, steps: int, random_start: bool = True) -> Tensor:
            chosen = self._standing(chosen, radius)
            return self._run(
                name, objective, chosen, radius, steepest, partial(Adaptive, steps=steps), steps, random_start
            )

        progress = torch.stack([apgd("APGD, margin", option, rows, effort.short, False) for option in options], 1)
        if len(options) > 1 or targeted:  # with two classes, cross-entropy and the margin have one gradient
            apgd("APGD, cross-entropy", CrossEntropy(labels, targeted), rows, effort.long)
        progress, order = progress.sort(descending=True, stable=True)
        for rank in range(len(options)):
            objective, reached = pick(options, order[:, rank]), progress[:, rank]
            chosen = rows[(reached[rows] > effort.promising) | (rank == 0 and effort is THOROUGH)]
            for _ in range(1 + effort.restarts):
                reached = reached.maximum(apgd("APGD, margin", objective, chosen, effort.long))
                chosen = chosen[reached[chosen] > effort.near_miss]
            closed.copy_(closed.maximum(reached))
        if self.hyperbolic:
            objective, chosen = CrossEntropy(labels, targeted), self._standing(rows, radius)
            self._run("PAGD", objective, chosen, radius, Angular(None, probe=True), lambda r: Fixed(r / 4, r), 20, True)

    def _blind(self, rows: Tensor, radius: Tensor, queries: int) -> Tensor:
        proposal = Proposal(queries, self.generator)
        return self._run("gradient-free search", self.margin, rows, radius, proposal, FromCentre, queries, False)

    def _standing(self, rows: Tensor, radius: Tensor) -> Tensor:
        return rows[self.ledger.distance[rows] > TOLERANCE * radius[rows]]

    def _run(
        self,
        name: str,
        objective: Objective,
        rows: Tensor,
        radius: Tensor,
        direction: Direction,
        schedule: Callable[[Tensor], Schedule],
        steps: int,
        random_start: bool,
    ) -> Tensor:
        """One run on some samples. Enters its examples, and returns the progress of every sample of the batch."""
        progress = torch.zeros_like(radius)
        if not len(rows):
            return progress
        part, reach = self.problem.aiming(objective)[rows], radius[rows]
        start = part.ball.random_start(reach, self.generator) if random_start else part.ball.origin()
        gap = objective.loss(self.logits)[rows].abs()
        # A sample leaves at its first success that should outlast finishing and the second look. One that comes back
        # for a longer run may have failed just there, so it goes further.
        share = 0.02 if steps <= self.effort.short else 0.3
        best: Best = ClearWin(self.margin[rows], share * self.margin.loss(self.logits)[rows].abs())
        best = search_until(part, start, direction, schedule(reach), steps, best, lambda best: best.fooled == CLEAR)
        self.problem.stalled[rows] |= part.stalled
        if len(won := indices(best.fooled > 0)):
            state: State = tuple(tensor[won] for tensor in best.state)
            self.ledger.enter(name, rows[won], part.ball[won].finish(state, reach[won]))
        progress[rows] = (1 + best.loss / gap).nan_to_num(0).double()
        return progress

    def _whole_batch(self, budget: float) -> None:
        ledger, steps = self.ledger, self.effort.long
        radius = torch.full_like(ledger.distance, budget)
        scale = self.margin.loss(self.logits).abs().median().clamp(min=1e-30).item()
        many = WholeBatch(self.margin, ~ledger.correct, 0.1 * scale)
        entropy = CrossEntropy(self.margin.labels, self.margin.targeted)

        def run(name: str, objective: Objective, direction: Direction, schedule: Schedule, steps: int) -> None:
            if budget and ledger.robust_at(budget).any():
                problem = self.problem.aiming(objective)
                start = problem.ball.random_start(radius, self.generator)
                best = search_until(problem, start, direction, schedule, steps, Best(coupled=True))
                ledger.enter_batch(name, problem.ball.finish(best.state, radius), budget)

        self._guarded(run, "APGD, cross-entropy", entropy, steepest, Adaptive(radius, steps), steps)
        self._guarded(run, "APGD, margin", many, steepest, Adaptive(radius, steps), steps)
        if self.hyperbolic:
            self._guarded(run, "PAGD", entropy, Angular(None, probe=True), Fixed(radius / 4, radius), 20)
        if self.detached or (self.problem.stalled & ledger.robust_at(budget)).any():
            run(
                "gradient-free search", many, Proposal(_FULL_QUERIES, self.generator), FromCentre(radius), _FULL_QUERIES
            )

    def _guarded(self, attack: Callable[..., None], *arguments: Any) -> None:
        try:
            if not self.detached:
                attack(*arguments)
        except DetachedError:
            self.detached = True


def compare(attacks: Mapping[str, NamedAttack], ledgers: Mapping[str, Ledger], victim: Victim, ball: Ball) -> None:
    """Run each named attack, as attack(model, x, y, eps), at every budget that it has not already won."""
    for name, attack in attacks.items():
        ledger = ledgers[name]
        for budget in ledger.budgets[ledger.budgets > 0].unique().tolist():
            rows = indices(ledger.robust_at(budget) & (ledger.certified <= budget))
            if len(rows) and victim.coupled:
                ledger.enter_batch(name, attack(victim, ball.x, ledger.margin.labels, budget), budget)
            elif len(rows):
                ledger.enter(name, rows, attack(victim, ball.x[rows], ledger.margin.labels[rows], budget), budget)
