"""What has been shown about one batch. Nothing enters it unchecked."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from geoattack.attacks.balls import Ball
from geoattack.attacks.objectives import Margin
from geoattack.attacks.per_sample import as_rows, choose, indices
from geoattack.kernels.dispatch import backend

TOLERANCE = 1 + 1e-6


class Ledger:
    """An example counts only after a second look without our kernels.

    `ball` was built on the torch back end and measures in float64; `judge` is the model as the user gave it, and
    `clean` its output on the samples. `certified` holds proven radii, or zeros.
    """

    def __init__(
        self,
        ball: Ball,
        judge: Callable[[Tensor], Tensor],
        margin: Margin,
        clean: Tensor,
        budgets: Tensor,
        certified: Tensor,
    ) -> None:
        self.ball, self.judge, self.margin, self.budgets, self.certified = ball, judge, margin, budgets, certified
        self.correct = ~margin.fooled(clean)
        self.distance = torch.where(self.correct, torch.inf, 0).double()
        self.x_adv, self.adv_logits = ball.x.clone(), clean.clone()
        self.found_by = [""] * len(clean)
        self.predictions = clean.argmax(1)[:, None].repeat(1, len(budgets))  # (batch, budgets)
        self.robust = self.correct[:, None].repeat(1, len(budgets))

    def robust_at(self, budget: float) -> Tensor:
        return self.robust[:, indices(self.budgets == budget)[0]]

    def open_budget(self) -> Tensor:
        """For each sample, the largest budget at which it is neither fooled nor certified; 0 if there is none."""
        return (self.budgets * (self.robust & (self.budgets >= self.certified[:, None]))).amax(1)

    def enter(self, attack: str, rows: Tensor, points: Tensor, budget: float | None = None) -> Tensor:
        """Record those points of samples `rows` that fool the model nearer than before. Returns which fool it."""
        if not len(rows):
            return torch.zeros_like(rows, dtype=torch.bool)
        output, distance = self._examine(attack, rows, points, budget)
        fooled = self.margin[rows].fooled(output)
        if (fooled & (distance * TOLERANCE < self.certified[rows])).any():
            raise RuntimeError(f"{attack} found an example inside a certified radius: please report this as a bug")
        nearer = indices(fooled & (distance < self.distance[rows]))
        rows, distance = rows[nearer], distance[nearer]
        self.distance[rows], self.x_adv[rows], self.adv_logits[rows] = distance, points[nearer], output[nearer]
        falls = self.robust[rows] & (distance[:, None] <= self.budgets)
        self.predictions[rows] = torch.where(falls, output[nearer].argmax(1, keepdim=True), self.predictions[rows])
        self.robust[rows] &= ~falls
        for row in rows.tolist():
            self.found_by[row] = attack
        return fooled

    def enter_batch(self, attack: str, points: Tensor, budget: float) -> Tensor:
        """For coupled samples: the whole batch takes the place of a weaker one, at this budget and above."""
        output, _ = self._examine(attack, torch.arange(len(points), device=points.device), points, budget)
        fooled = self.margin.fooled(output)
        robust = self.correct & ~fooled
        weaker = (self.budgets >= budget) & (self.robust.sum(0) > robust.sum())
        self.robust[:, weaker], self.predictions[:, weaker] = robust[:, None], output.argmax(1, keepdim=True)
        self.distance = torch.where(self.robust, torch.inf, self.budgets).amin(1).where(self.correct, 0)
        if weaker[self.budgets.argmax()]:
            self.x_adv, self.adv_logits = points, output
            self.found_by = [attack if fell else "" for fell in (self.correct & fooled).tolist()]
        return fooled

    def absorb(self, others: Iterable["Ledger"], coupled: bool) -> None:
        """Take the worst case of other ledgers of this batch: for each sample or, if `coupled`, for each budget."""
        for other in others:
            falls, nearer = self.robust & ~other.robust, other.distance < self.distance
            if coupled:
                falls = (other.robust.sum(0) < self.robust.sum(0)).expand_as(falls)
                nearer = falls[:, self.budgets.argmax()]
            self.robust = torch.where(falls, other.robust, self.robust)
            self.predictions = torch.where(falls, other.predictions, self.predictions)
            self.distance, self.x_adv = self.distance.minimum(other.distance), choose(nearer, other.x_adv, self.x_adv)
            self.adv_logits = choose(nearer, other.adv_logits, self.adv_logits)
            for row in indices(nearer).tolist():
                self.found_by[row] = other.found_by[row]

    @torch.no_grad()
    def _examine(self, attack: str, rows: Tensor, points: Tensor, budget: float | None) -> tuple[Tensor, Tensor]:
        ball = self.ball[rows]
        with backend("torch"):
            output, distance = self.judge(points), ball.distance(points)
            distance = distance.where(~as_rows(points == ball.x).all(1), 0)
            if budget is not None and not ((distance <= budget * TOLERANCE) & ball.admits(points)).all():
                raise ValueError(f"the attack {attack!r} left the ball of radius {budget:g}, or the bounds")
        # A point that rounding left a hair outside a budget belongs to it.
        near = (distance[:, None] > self.budgets) & (distance[:, None] <= self.budgets * TOLERANCE)
        return output, torch.where(near, self.budgets, distance[:, None]).amin(1)
