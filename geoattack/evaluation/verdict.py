"""`evaluate`: the robustness curve of a model, from above by attacks and from below by proofs."""

import platform
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import geoattack
from geoattack.attacks.balls import BoundsOption, Norm, Threat
from geoattack.attacks.inputs import as_array, as_optional_labels, as_samples, as_tensor, require_choice
from geoattack.attacks.named import ATTACKS
from geoattack.evaluation.batch import Task, to_numpy
from geoattack.evaluation.batches import run_batches
from geoattack.evaluation.certificates import NoProofError, find_prover
from geoattack.evaluation.diagnosis import diagnose
from geoattack.evaluation.jobs import Folder
from geoattack.evaluation.report import Report
from geoattack.evaluation.subject import prepare
from geoattack.evaluation.suite import NamedAttack
from geoattack.kernels.dispatch import describe
from geoattack.progress import progress_bar


def evaluate(
    model: Any,
    x: Any,
    y: Any = None,
    eps: Any = 8 / 255,
    *,
    norm: Norm = "linf",
    bounds: BoundsOption = "auto",
    targeted: bool = False,
    seed: int = 0,
    c: float | Tensor = 1,
    epochs: bool = False,
    output: str = "tangent",
    attacks: Sequence[str] | Mapping[str, NamedAttack] | None = None,
    groups: Any = None,
    classes: Sequence[str] | None = None,
    batch_size: int | None = None,
    progress: Callable[[int, int], object] | None = None,
    resume: Folder | None = None,
    distributed: bool = False,
) -> Report:
    """The model's accuracy at each budget of `eps`: under our strongest attacks and, if there is a proof, certified.

    A sample is robust at a budget if it is right when clean and no attack fools the model within it. `norm`, `bounds`,
    `targeted`, `seed`, `c`, `epochs` and `output` are those of the attacks.

    Args:
        attacks: None for the strongest suite. Or the attacks to compare: names ("fgsm", "pgd", "agsm", "pagd", "rpgd"),
            or a mapping from your own names to callables attack(model, x, y, eps).
        groups: a subject, session or other group for each sample, for figures by group.
        classes: a name for each class.
        batch_size: by default, one that fits. It is halved if the device runs out of memory.
        progress: called after each batch with the number of samples done and their total. By default, a long run
            shows a bar on a terminal or in a notebook.
        resume: a folder that keeps finished batches, so that the same call goes on from there after an interruption
            and gives the result of an unbroken one. Batches of other inputs or settings are refused.
        distributed: share the batches among the processes of torch.distributed, which must all make this call.
    """
    started = time.perf_counter()
    threat = Threat.of(x, norm, bounds, c, epochs)
    with torch.inference_mode(False):
        x = as_samples(x)
        judge, surrogate, labels, known_classes = prepare(model, x, y)
        labels = as_optional_labels(labels, x, targeted)
    if not len(x):
        raise ValueError("x holds no samples, so there is no accuracy to report")
    if groups is not None and np.shape(groups := as_array(groups)) != (len(x),):
        raise ValueError(f"groups must hold one entry for each of the {len(x)} samples, not shape {np.shape(groups)}")

    prover, classes = None, known_classes if classes is None else classes
    with suppress(NoProofError):
        prover = find_prover(surrogate, norm, threat.epochs) if output == "tangent" else None
    options = {**vars(threat), "targeted": targeted, "seed": seed}
    task = Task(
        judge,
        surrogate,
        _budgets(eps),
        threat,
        targeted,
        output,
        hyperbolic=output != "tangent" or norm in ("poincare", "lorentz") or _is_hyperbolic(model),
        prover=prover,
        named_classes=None if classes is None else len(classes),
        attacks=_named(attacks, options),
    )
    with (
        progress_bar("Evaluating")
        if progress is None and not distributed
        else nullcontext(progress or (lambda *_: None)) as advance
    ):
        arrays, counts, batch_sizes = run_batches(task, x, labels, seed, batch_size, advance, resume, distributed)

    class_count = arrays["clean_logits"].shape[1]
    if groups is not None:
        arrays["groups"] = groups.astype(str)
    arrays["example_rows"] = _example_rows(arrays["labels"], arrays["distance"])
    arrays["example_x"] = to_numpy(x[torch.from_numpy(arrays["example_rows"])])
    notes = diagnose(arrays, counts, x)
    for note in notes:
        warnings.warn(note, RuntimeWarning, stacklevel=2)
    return Report(
        eps=list(task.budgets),
        norm=norm if isinstance(norm, str) else getattr(norm, "__name__", "custom"),
        classes=[str(name) for name in (range(class_count) if classes is None else classes)],
        attacks=None if task.attacks is None else list(task.attacks),
        settings={
            "bounds": threat.bounds and [float(bound) if np.isfinite(bound) else None for bound in threat.bounds],
            "epochs": threat.epochs,
            "labelled": y is not None,
            "kind": _kind(threat, x),
            "hyperbolic": task.hyperbolic,
            "targeted": bool(targeted),
            "seed": int(seed),
            "c": threat.c,
            "output": output,
            "batch_sizes": batch_sizes,
            "model": type(model).__name__,
        },
        passes={name: counts.get(name, 0) for name in ("forward", "backward")},
        versions={
            "geoattack": geoattack.__version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "backend": describe(_device(surrogate, x)),
        },
        notes=notes,
        seconds=time.perf_counter() - started,
        arrays=arrays,
    )


def _example_rows(labels: np.ndarray, distance: np.ndarray, count: int = 8) -> np.ndarray:
    """The first fooled sample of each class, then the second of each, and so on."""
    rows = np.flatnonzero(np.isfinite(distance) & (distance > 0))[: 100 * count]
    turn = np.tril(labels[rows, None] == labels[rows]).sum(1)
    return rows[np.argsort(turn, kind="stable")[:count]]


def _kind(threat: Threat, x: Tensor) -> str:
    if threat.epochs:
        return "epochs"
    if threat.norm in ("airm", "frobenius"):
        return "matrices"
    return "images" if threat.norm in ("linf", "l2") and x.ndim == 4 and x.shape[1] in (1, 3) else "vectors"


def _device(model: Any, x: Tensor) -> torch.device:
    module = getattr(model, "module_", model)
    return next(module.parameters(), x).device if isinstance(module, nn.Module) else x.device


def _budgets(eps: Any) -> tuple[float, ...]:
    budgets = torch.atleast_1d(as_tensor(eps).double())
    if budgets.ndim != 1 or not len(budgets) or not (budgets.isfinite() & (budgets >= 0)).all():
        raise ValueError(f"eps must be one budget or a list of them, each finite and zero or more, not {eps}")
    return tuple(budgets.tolist())


def _named(attacks: Any, options: dict[str, Any]) -> dict[str, NamedAttack] | None:
    if attacks is None:
        return None
    if not len(attacks):
        raise ValueError("attacks is empty: pass None for the strongest suite")
    if isinstance(attacks, Mapping):
        return {str(name): attack for name, attack in attacks.items()}
    names = [attacks] if isinstance(attacks, str) else list(attacks)
    for name in names:
        require_choice("each attack", name, ATTACKS)
    return {name: partial(ATTACKS[name], **options) for name in names}


def _is_hyperbolic(model: Any) -> bool:
    """Our own models say so. Another is if any of its layers comes from HypLL or geoopt."""
    model = getattr(model, "module_", model)
    modules = list(model.modules()) if isinstance(model, nn.Module) else [model]
    libraries = {type(module).__module__.partition(".")[0] for module in modules}
    return bool(libraries & {"hypll", "geoopt"}) or any(getattr(m, "hyperbolic", False) is True for m in modules)
