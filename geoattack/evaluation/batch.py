"""Evaluates one batch: a pure function of its samples, the settings and a seed."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from geoattack.attacks.balls import Ball, Threat
from geoattack.attacks.loop import Problem
from geoattack.attacks.objectives import Margin, require_logits
from geoattack.attacks.per_sample import indices, refuse
from geoattack.attacks.readouts import are_probabilities, log_probabilities, tangent_readout
from geoattack.attacks.victim import borrow
from geoattack.evaluation.certificates import Prover
from geoattack.evaluation.jobs import Arrays
from geoattack.evaluation.ledger import Ledger
from geoattack.evaluation.suite import SMOOTH, THOROUGH, NamedAttack, Suite, compare
from geoattack.kernels.dispatch import backend

DRAWS = 8  # of a random model, averaged for each gradient


@dataclass(frozen=True)
class Task:
    """All that an evaluation holds fixed from batch to batch."""

    model: Any  # as the user gave it: it has the last word
    surrogate: Any  # what is attacked: the same model, or its conversion
    budgets: tuple[float, ...]
    threat: Threat
    targeted: bool
    output: str
    hyperbolic: bool
    prover: Prover | None
    named_classes: int | None  # how many class names the user gave
    attacks: Mapping[str, NamedAttack] | None

    def ball(self, x: Tensor) -> Ball:
        return self.threat.ball(x, reach=max(self.budgets))


def evaluate_batch(task: Task, x: Tensor, y: Tensor | None, seed: int) -> Arrays:
    """Arrays with one row for each sample, and counts (under "count/") that add up over batches."""
    with ExitStack() as stack:
        judge = stack.enter_context(borrow(task.model, x, seed, redirect=False))
        victim = stack.enter_context(borrow(task.surrogate, x, seed))
        x, to_tangent = victim.x, tangent_readout(task.output, task.threat.c)
        judge.readout, victim.autocast = to_tangent, judge.autocast  # the first borrower has switched autocast off

        def verdict(points: Tensor) -> Tensor:
            return judge(points).to(x.device)

        with torch.no_grad():
            clean = verdict(x)
            require_logits(clean)
            if task.named_classes not in (None, clean.shape[1]):
                raise ValueError(f"the model has {clean.shape[1]} classes, but {task.named_classes} names were given")
            refuse(clean.isnan(), "gives NaN as the model's output before any attack")
            margin = Margin(clean.argmax(1) if y is None else y.to(x.device), task.targeted)
            margin.check(clean)
            ball = task.ball(x)
            victim.readout = to_tangent
            logits = victim(x)
            findings = {"probabilities": are_probabilities(logits), "random": victim.random, "coupled": victim.coupled}
            if findings["probabilities"]:
                victim.readout, logits = log_probabilities, log_probabilities(logits)
            problem = Problem(victim, ball, margin)
            victim.draws = DRAWS if victim.random else 1

        budgets = torch.tensor(task.budgets, dtype=torch.float64, device=x.device)
        certified = _certified(task, x, margin, clean)
        with backend("torch"):
            new_ledger = partial(Ledger, task.ball(x), verdict, margin, clean, budgets, certified)
        ledger, arrays = new_ledger(), {}
        if task.attacks is None:
            suite = Suite(problem, logits, ledger, THOROUGH if task.prover is None else SMOOTH, task.hyperbolic)
            suite.run()
            findings |= {"detached": suite.detached, "misleading": suite.misleading}
            arrays["stalled"] = problem.stalled
            arrays["random_correct"] = _under_noise(problem, ledger, ledger)
        else:
            ledgers = {name: new_ledger() for name in task.attacks}
            compare(task.attacks, ledgers, victim, ball)
            ledger.absorb(ledgers.values(), victim.coupled)
            arrays["by_attack"] = torch.stack([each.robust for each in ledgers.values()], 1)
            arrays["random_correct"] = _under_noise(problem, ledger, new_ledger())  # noise is no named attack
        if task.prover is not None:
            arrays["certified_radius"] = certified
        arrays |= {"labels": margin.labels, "clean_logits": clean, "disagrees": logits.argmax(1) != clean.argmax(1)}
        arrays |= {
            name: getattr(ledger, name)
            for name in ("correct", "robust", "predictions", "distance", "x_adv", "adv_logits")
        }
        arrays["class_distance"] = _class_distance(
            ledger.ball, margin.labels if y is not None and not task.targeted else clean.argmax(1)
        )
        counts = {**(victim.passes + judge.passes), **findings}
    return {
        **{name: to_numpy(tensor) for name, tensor in arrays.items()},
        **{f"count/{name}": np.array([count], dtype=np.int64) for name, count in counts.items()},
        "found_by": np.array(ledger.found_by),
    }


def _certified(task: Task, x: Tensor, margin: Margin, clean: Tensor) -> Tensor:
    if task.prover is None:
        return x.new_zeros(len(x), dtype=torch.float64)
    # A prediction that cannot change cannot become the target either.
    return task.prover(x, clean.argmax(1)) * ~margin.fooled(clean)


def _under_noise(problem: Problem, known: Ledger, ledger: Ledger) -> Tensor:
    """Which samples (batch, budgets) stay right under a perturbation of each size, in one random direction."""
    right, victim = known.correct[:, None].repeat(1, len(known.budgets)), problem.victim
    direction = problem.ball.isotropic(problem.ball.noise(victim.generator))
    for column, budget in enumerate(known.budgets.tolist()):
        rows = indices((known.correct & (known.certified <= budget)) | victim.coupled)
        if not budget or not len(rows):
            continue
        part, radius = problem[rows], torch.full_like(known.distance[rows], budget)
        state = part.ball.advance(part.ball.origin(), direction[rows], radius, radius)
        if victim.coupled:
            right[:, column] &= ~ledger.enter_batch("random noise", part.ball.finish(state, radius), budget)
        elif len(fell := indices(part.observe(state).fooled)):
            points = part.ball[fell].finish(tuple(tensor[fell] for tensor in state), radius[fell])
            right[rows[fell], column] = ~ledger.enter("random noise", rows[fell], points)
    return right


def _class_distance(ball: Ball, labels: Tensor) -> Tensor:
    """From each sample to one other of its class, half the class away in the batch's order; NaN if it is alone."""
    partner = torch.arange(len(labels), device=labels.device)
    for label in labels.unique():
        members = indices(labels == label)
        partner[members] = members.roll(len(members) // 2)
    alone = partner == torch.arange(len(labels), device=labels.device)
    return ball.distance(ball.x[partner]).nan_to_num(torch.nan, torch.nan).masked_fill(alone, torch.nan)


def to_numpy(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()
