"""The published attacks.

Each takes a model (any callable that returns logits or probabilities, or a fitted skorch classifier), a batch `x`, and
labels `y`, and returns the adversarial batch as a tensor with x's shape, dtype and device. `y` may also be None, for
the model's own predictions, or an `Objective`, such as that of retrieval. `eps` and `step_size` are one number, or one
for each sample. All share the keyword options of `Options`.
"""

from collections.abc import Callable
from typing import Any, Literal, TypedDict, Unpack

import numpy as np
from torch import Tensor, nn

from geoattack.attacks.balls import BoundsOption, Norm, Threat
from geoattack.attacks.directions import Angular, Direction, steepest
from geoattack.attacks.inputs import as_lengths, as_optional_labels, as_tensor, require_choice, require_count
from geoattack.attacks.loop import Best, Problem, finish_best, search, warn_of_stalled
from geoattack.attacks.objectives import Criterion, CrossEntropy, Objective, require_logits
from geoattack.attacks.readouts import LogProbabilities, ToTangent, tangent_readout
from geoattack.attacks.schedules import Fixed
from geoattack.attacks.victim import Model, borrow

Keep = Literal["best", "last"]
Output = Literal["tangent", "poincare", "lorentz"]


class Options(TypedDict, total=False):
    norm: Norm
    """The ball: "linf" (the default, but for `rpgd`), "l2", "airm", "frobenius", "poincare" or "lorentz"."""
    bounds: BoundsOption
    """The range of valid input: (0, 1) by default for "linf" and "l2". None for data that are not images."""
    targeted: bool
    """If true, `y` holds the classes that the model should be made to predict."""
    seed: int
    """Seeds the random start, and a model that draws random numbers. The default is 0."""
    c: float | Tensor
    """Minus the curvature, of hyperbolic input or output. The default is 1."""
    epochs: bool
    """x holds signals (batch, ..., channels, time). The "airm" ball then applies to each one's covariance."""


def fgsm(model: Any, x: Any, y: Any = None, eps: Any = 8 / 255, **options: Unpack[Options]) -> Tensor:
    """One step of length `eps` up the cross-entropy (Goodfellow et al., 2015)."""
    return _attack(model, x, y, eps, steepest, steps=1, step_size=eps, keep="last", **options)


def pgd(
    model: Any,
    x: Any,
    y: Any = None,
    eps: Any = 8 / 255,
    steps: int = 20,
    step_size: Any = None,
    *,
    random_start: bool = True,
    keep: Keep = "best",
    **options: Unpack[Options],
) -> Tensor:
    """Projected gradient descent (Madry et al., 2018), by default with steps of eps/4.

    keep="best" returns each sample's best iterate, a fooling one first; keep="last" gives the paper's result.
    """
    return _attack(model, x, y, eps, steepest, steps, step_size, keep, random_start, **options)


def agsm(
    model: Any,
    x: Any,
    y: Any = None,
    eps: Any = 8 / 255,
    *,
    features: Model | None = None,
    output: Output = "tangent",
    **options: Unpack[Options],
) -> Tensor:
    """The angular gradient sign method (arXiv:2511.12985): one step that turns the representation about the origin.

    `features` maps x to that representation; by default it is the model's output. `output` says where it lies:
    a point on the ball or the hyperboloid of curvature −`c` is first passed through log₀.
    """
    direction, readout = _angular(y, features, True, output, options.get("c", 1))
    return _attack(model, x, y, eps, direction, steps=1, step_size=eps, keep="last", readout=readout, **options)


def pagd(
    model: Any,
    x: Any,
    y: Any = None,
    eps: Any = 8 / 255,
    steps: int = 20,
    step_size: Any = None,
    *,
    shift: Literal["probe", "previous"] = "probe",
    features: Model | None = None,
    output: Output = "tangent",
    random_start: bool | None = None,
    keep: Keep = "best",
    **options: Unpack[Options],
) -> Tensor:
    """Projected angular gradient descent (arXiv:2511.12985), by default with steps of eps/4.

    shift="probe" is the authors' code: a random start, then a whole AGSM step each time. shift="previous" is the
    paper's Algorithm 2, which reuses the last step's shift at half the cost, and starts from x.
    """
    require_choice("shift", shift, ("probe", "previous"))
    probe = shift == "probe"
    random_start = probe if random_start is None else random_start
    direction, readout = _angular(y, features, probe, output, options.get("c", 1))
    return _attack(model, x, y, eps, direction, steps, step_size, keep, random_start, readout=readout, **options)


def rpgd(
    model: Any,
    x: Any,
    y: Any = None,
    eps: Any = 0.5,
    steps: int = 50,
    step_size: Any = None,
    *,
    random_start: bool = False,
    keep: Keep = "best",
    **options: Unpack[Options],
) -> Tensor:
    """Riemannian PGD on SPD matrices (Timoz, de Surrel and Yger, 2026); norm="frobenius" is their Euclidean baseline.

    Steps are eps/5 by default: the paper's 0.1 at its budget of 0.5, and enough to cross a ball of any other size.
    """
    options.setdefault("norm", "airm")
    return _attack(model, x, y, eps, steepest, steps, step_size, keep, random_start, steps_per_eps=5, **options)


def spd_rpgd_attack(
    model: Any,
    x: Any,
    y: Any,
    eps: float,
    criterion: Callable[[Tensor, Tensor], Tensor],
    n_iterations: int = 100,
    step_size: float = 0.01,
) -> Tensor:
    """`rpgd` with the signature of SPD Learn's function of this name.

    Unlike that one, it attacks in eval mode and returns each sample's best iterate.
    """
    plain = (
        type(criterion) is nn.CrossEntropyLoss
        and criterion.weight is None
        and not criterion.label_smoothing
        and (y is None or np.shape(y)[1:] in ((), (1,)))
    )
    custom = None if plain or criterion is nn.functional.cross_entropy else criterion
    return _attack(model, x, y, eps, steepest, n_iterations, step_size, "best", norm="airm", criterion=custom)


ATTACKS: dict[str, Callable[..., Tensor]] = {"fgsm": fgsm, "pgd": pgd, "agsm": agsm, "pagd": pagd, "rpgd": rpgd}


def _angular(y: Any, features: Model | None, probe: bool, output: Output, c: Any) -> tuple[Angular, ToTangent | None]:
    """The direction, and the readout of a model whose own output is the hyperbolic representation."""
    to_tangent = tangent_readout(output, c)
    own_output = features is None and not isinstance(y, Objective)  # an objective reads the output in its own way
    return Angular(features, probe, to_tangent), to_tangent if own_output else None


def _attack(
    model: Any,
    x: Any,
    y: Any,
    eps: Any,
    direction: Direction,
    steps: int,
    step_size: Any,
    keep: Keep,
    random_start: bool = False,
    *,
    steps_per_eps: int = 4,
    criterion: Callable[[Tensor, Tensor], Tensor] | None = None,
    readout: Callable[[Tensor], Tensor] | None = None,
    norm: Norm = "linf",
    bounds: BoundsOption = "auto",
    targeted: bool = False,
    seed: int = 0,
    c: float | Tensor = 1,
    epochs: bool = False,
) -> Tensor:
    require_choice("keep", keep, ("best", "last"))
    threat = Threat.of(x, norm, bounds, c, epochs)
    require_count("the number of steps", steps)
    with borrow(model, x, seed) as victim:
        x = victim.x
        radius = as_lengths("eps", eps, x)
        size = radius / steps_per_eps if step_size is None else as_lengths("step_size", step_size, x)
        objective = _objective(model, y, x, targeted, criterion)
        if not len(x):
            return victim.hand_back(x.clone())

        ball, widest = threat.ball(x, reach=(radius + size).max().item()), radius.max().item()
        # Far enough out, points are more than a model's dtype can hold, and a larger budget would do less harm.
        if widest > ball.widest:
            radius, size = radius.clamp(max=ball.widest), size * (ball.widest / radius).clamp(max=1)
        if not (criterion or readout or isinstance(y, Objective)):
            readout = LogProbabilities()
        victim.readout = victim.readout or readout
        problem = Problem(victim, ball, objective)
        steps = steps if widest else 0
        if not steps or (y is None and random_start):
            problem.observe(ball.origin())  # checks the labels, or takes them from the clean input
        start = ball.random_start(radius, victim.generator) if random_start else ball.origin()
        best = Best(victim.coupled) if keep == "best" else None
        # Code of the user's own, beside the model, might do anything in Python.
        steady = isinstance(norm, str) and criterion is None and getattr(direction, "features", None) is None
        steady = steady and (not isinstance(y, Objective) or y.steady)
        last = search(problem, start, direction, Fixed(size, radius), steps, best, steady)
        result = ball.finish(last, radius) if best is None else finish_best(problem, best, last, radius)
        warn_of_stalled(problem.stalled & (radius > 0), stacklevel=3)
        return victim.hand_back(result)


def _objective(
    model: Any, y: Any, x: Tensor, targeted: bool, criterion: Callable[[Tensor, Tensor], Tensor] | None
) -> Objective | Callable[[Tensor], Objective]:
    def aim(labels: Tensor) -> Objective:
        return CrossEntropy(labels, targeted) if criterion is None else Criterion(criterion, labels)

    def aim_at_predictions(output: Tensor) -> Objective:
        require_logits(output)
        return aim(output.argmax(1))

    if isinstance(y, Objective):
        if targeted:
            raise ValueError("an objective says for itself whether it is targeted, so leave out `targeted`")
        return y
    if criterion is not None and y is not None:
        targets = as_tensor(y)
        if targets.is_floating_point() and targets.shape[:1] == x.shape[:1]:
            return aim(targets.to(x.device))
    labels = as_optional_labels(y, x, targeted, model)
    return aim_at_predictions if labels is None else aim(labels)
