"""Splits an evaluation into batches that fit, and joins their results."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from geoattack.attacks.inputs import require_count
from geoattack.attacks.objectives import Margin
from geoattack.attacks.per_sample import samples_from
from geoattack.attacks.victim import borrow
from geoattack.evaluation.batch import Arrays, Task, evaluate_batch

_CPU_BYTES = 256 << 20  # more would only miss the caches
_DEVICE_SHARE = 0.3
_STATE_COPIES = 60  # of a sample, that the balls, the schedule and the best iterates hold between them
_LARGEST_BATCH = 2048


def run_batches(
    task: Task, x: Tensor, y: Tensor | None, seed: int, size: int | None, progress: Callable[[int, int], object] | None
) -> tuple[Arrays, dict[str, int], list[int]]:
    """The per-sample arrays, the summed counts, and the size of each batch."""
    if size is None:
        size = _fitting_size(task, x)
    require_count("batch_size", size, 1)
    if size < len(x):  # a bad sample in the last batch must not cost the whole run
        for start in range(0, len(x), size):
            with samples_from(start):
                task.ball(x[start : start + size])
        if y is not None:
            with borrow(task.surrogate, x[:2], seed) as victim, torch.no_grad():
                Margin(y).check(victim(victim.x))

    arrays: Arrays = {}
    counts, sizes, start = Counter[str](), [], 0
    while start < len(x):
        stop = min(start + size, len(x))
        stop -= len(x) - stop == 1 and size > 2  # a model with batch statistics fails on a last batch of one
        try:
            with samples_from(start):
                part = evaluate_batch(
                    task, x[start:stop], None if y is None else y[start:stop], seed * 1_000_003 + start
                )
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not _out_of_memory(error):
                raise
            size = max(1, (stop - start) // 2)
            continue
        for name, values in part.items():
            if name.startswith("count/"):
                counts[name.removeprefix("count/")] += int(values.sum())
            else:
                if name not in arrays:
                    arrays[name] = np.empty((len(x), *values.shape[1:]), object if name == "found_by" else values.dtype)
                arrays[name][start:stop] = values
        sizes.append(stop - start)
        start = stop
        if progress is not None:
            progress(start, len(x))
    arrays["found_by"] = arrays["found_by"].astype(str)
    return arrays, counts, sizes


def _fitting_size(task: Task, x: Tensor) -> int:
    """From what autograd keeps for each further sample. It is the same on every run, since results depend on it."""
    if len(x) <= 4:
        return len(x)
    task.ball(x[:4])  # its complaint about the data is clearer than the model's
    kept = []
    for count in (2, 4):
        storages: dict[int, int] = {}

        def weigh(tensor: Tensor, storages: dict[int, int] = storages) -> Tensor:
            if tensor.layout == torch.strided:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with (
            borrow(task.surrogate, x[:count], 0) as victim,
            torch.autograd.graph.saved_tensors_hooks(weigh, lambda t: t),
        ):
            victim(victim.x.clone().requires_grad_())
        kept.append(sum(storages.values()))
    each = (
        max(0, kept[1] - kept[0]) + _STATE_COPIES * x[0].nbytes
    )  # twice what is kept: the backward pass needs as much
    device = victim.x.device
    room = (
        _DEVICE_SHARE * torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else _CPU_BYTES
    )
    return int(min(_LARGEST_BATCH, max(4, room // each)))


def _out_of_memory(error: Exception) -> bool:
    words = ("out of memory", "can't allocate memory")  # the CPU allocator raises a plain RuntimeError
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(word in str(error) for word in words)
