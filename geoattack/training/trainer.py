"""Trains a classifier with AdamW or Muon on a one-cycle schedule."""

import hashlib
import io
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from geoattack.attacks.inputs import as_labels, as_samples, as_tensor, require_choice, require_count
from geoattack.attacks.named import ATTACKS
from geoattack.attacks.objectives import CrossEntropy
from geoattack.files import replacing
from geoattack.training.augment import crop_and_flip
from geoattack.training.muon import Muon


class Epoch(NamedTuple):
    """The mean loss and the accuracy over one epoch's batches, as they were trained on."""

    number: int
    loss: float
    accuracy: float


def train(
    model: nn.Module,
    x: Any,
    y: Any,
    *,
    epochs: int = 30,
    batch_size: int = 128,
    learning_rate: float = 1e-2,
    weight_decay: float = 1e-2,
    optimiser: str = "adamw",
    augment: bool = False,
    shift: int = 4,
    crops: Sequence[int] = (),
    attack: str | None = None,
    attack_options: Mapping[str, Any] | None = None,
    attacked_share: float = 1.0,
    checkpoint: str | os.PathLike[str] | None = None,
    seed: int = 0,
    on_epoch: Callable[[Epoch], object] | None = None,
) -> list[Epoch]:
    """Train `model` in place, leave it in eval mode, and return the history. The global random state is untouched.

    Args:
        x, y: samples and class indices. 8-bit images are divided by 255 a batch at a time.
        learning_rate: the peak. The rate climbs for the first 15% of the run, then falls to zero on a cosine.
        weight_decay: applied to matrices and filters only.
        optimiser: "adamw", or "muon" for Muon on convolution filters and AdamW, at 0.3 times the rate, on the rest.
        augment: random flips, and shifts by up to `shift` pixels, for images (batch, channels, height, width).
        crops: with `augment`, the first epochs train on random squares of these sizes, one for each, which is cheaper.
        attack: "fgsm", "pgd", "agsm", "pagd" or "rpgd", for adversarial training, called with `attack_options`.
        attacked_share: the share of each batch that is replaced by adversarial examples.
        checkpoint: a file written after each epoch. If it exists, training resumes from it, and ends with the weights
            of an unbroken run. One made with other data or settings is refused.
    """
    x = as_tensor(x)
    x = x if x.dtype == torch.uint8 else as_samples(x)
    y = as_labels(y, x)
    require_count("epochs", epochs, 1)
    require_count("batch_size", batch_size, 1)
    require_count("the number of samples", len(x), 1)
    require_choice("attack", attack, (None, *ATTACKS))
    require_choice("optimiser", optimiser, ("adamw", "muon"))
    require_count("shift", shift, 0)
    if not 0 <= attacked_share <= 1:
        raise ValueError(f"attacked_share must lie between 0 and 1, not {attacked_share}")
    if attack_options and attack is None:
        raise ValueError("attack_options were given without an attack")
    if augment and x.ndim != 4:
        raise ValueError(f"augment needs images (batch, channels, height, width), not shape {tuple(x.shape)}")
    if crops and not (augment and len(crops) <= epochs and 1 <= min(crops) <= max(crops) <= min(x.shape[2:])):
        raise ValueError(f"crops need augment, and at most one size for each epoch, within the image: not {crops}")

    weights = [p for p in model.parameters() if p.requires_grad]
    optimisers = _optimisers(weights, optimiser, learning_rate, weight_decay)
    history: list[Epoch] = []
    if checkpoint is not None:
        settings = {
            "epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate, "weight_decay": weight_decay,
            "optimiser": optimiser, "augment": augment, "shift": shift, "crops": list(crops),
            "attack": attack, "attack_options": sorted((attack_options or {}).items()),
            "attacked_share": attacked_share, "seed": seed, "data": _digest(x, y),
            "model": [(name, tuple(value.shape)) for name, value in model.state_dict().items()],
        }  # fmt: skip
        described = {name: repr(value) for name, value in settings.items()}
        if Path(checkpoint).exists():
            history = _resume(checkpoint, described, model, optimisers)

    device, batches = weights[0].device, math.ceil(len(x) / batch_size)
    model.train()
    for number in range(len(history), epochs):
        totals = torch.zeros(2, device=device)
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
            torch.manual_seed(seed * 1_000_003 + number)  # an epoch depends on its number alone, so it can be resumed
            for index, rows in enumerate(torch.randperm(len(x)).tensor_split(batches)):
                inputs, labels = x[rows].to(device), y[rows].to(device)
                inputs = inputs.to(weights[0].dtype) / 255 if x.dtype == torch.uint8 else inputs.to(weights[0].dtype)
                if augment:
                    inputs = crop_and_flip(inputs, *((0, crops[number]) if number < len(crops) else (shift,)))
                if attack is not None and (count := round(attacked_share * len(rows))):
                    options = {"seed": int(torch.randint(2**31, ())), **(attack_options or {})}
                    inputs[:count] = ATTACKS[attack](model, inputs[:count], labels[:count], **options)
                logits = model(inputs)
                if index == 0:
                    CrossEntropy(y).check(logits)
                loss = nn.functional.cross_entropy(logits, labels)
                model.zero_grad()
                loss.backward()
                _step(optimisers, _one_cycle((number * batches + index + 0.5) / (epochs * batches)))
                totals += torch.stack([loss.detach() * len(rows), (logits.argmax(1) == labels).sum()])
        history.append(Epoch(number + 1, *(totals / len(x)).tolist()))
        if not math.isfinite(history[-1].loss):
            raise FloatingPointError(f"the loss was not finite in epoch {number + 1}: try a lower learning_rate")
        if checkpoint is not None:
            state = {"model": model.state_dict(), "optimisers": [each.state_dict() for each in optimisers]}
            buffer = io.BytesIO()  # writing the file itself, torch.save hides a full disk behind another error
            torch.save({**state, "settings": described, "history": list(map(tuple, history))}, buffer)
            with replacing(checkpoint) as path:
                path.write_bytes(buffer.getbuffer())
        if on_epoch is not None:
            on_epoch(history[-1])
    model.zero_grad()
    model.eval()
    return history


def _optimisers(weights: list[nn.Parameter], name: str, rate: float, decay: float) -> list[Optimizer]:
    filters = [p for p in weights if p.ndim > 2 and name == "muon"]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in weights if p.ndim == 2 or (p.ndim > 2 and not filters)]},
        {"params": [p for p in weights if p.ndim <= 1], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, rate * (0.3 if filters else 1), weight_decay=decay, fused=True)
    return [adamw, Muon(filters, rate, decay)] if filters else [adamw]


def _step(optimisers: list[Optimizer], share: float) -> None:
    for optimiser in optimisers:
        for group in optimiser.param_groups:
            group["lr"] = optimiser.defaults["lr"] * share
        optimiser.step()


def _one_cycle(progress: float, warm_up: float = 0.15) -> float:
    if progress < warm_up:
        return progress / warm_up
    return (1 + math.cos(math.pi * (progress - warm_up) / (1 - warm_up))) / 2


def _digest(*tensors: Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _resume(
    checkpoint: str | os.PathLike[str], settings: dict[str, str], model: nn.Module, optimisers: list[Optimizer]
) -> list[Epoch]:
    saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
    if not isinstance(saved, dict) or "settings" not in saved:
        raise ValueError(f"{checkpoint} exists and is not a training checkpoint")
    if changed := [name for name, value in settings.items() if saved["settings"].get(name) != value]:
        raise ValueError(f"{checkpoint} belongs to a run with other {', '.join(changed)}: name another file")
    model.load_state_dict(saved["model"])
    for optimiser, state in zip(optimisers, saved["optimisers"], strict=True):
        optimiser.load_state_dict(state)
    return [Epoch(*epoch) for epoch in saved["history"]]
