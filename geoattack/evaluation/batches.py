"""Splits an evaluation into batches that fit, and joins their results."""

from collections import Counter
from contextlib import suppress
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

import geoattack
from geoattack.attacks.inputs import require_count
from geoattack.attacks.objectives import Margin
from geoattack.attacks.per_sample import samples_from
from geoattack.attacks.readouts import tangent_readout
from geoattack.attacks.victim import DetachedError, borrow
from geoattack.evaluation.batch import Task, evaluate_batch
from geoattack.evaluation.jobs import Arrays, Folder, fingerprint, gather, model_identity, run_jobs
from geoattack.progress import Callback

_CPU_GRAPH_BYTES, _CPU_STATE_BYTES = 512 << 20, 96 << 20  # more would only miss the caches
_DEVICE_SHARE = 0.3
_STATE_COPIES = 60  # of a sample, that the balls, the schedule and the best iterates hold between them
_LARGEST_BATCH = 2048


def run_batches(
    task: Task,
    x: Tensor,
    y: Tensor | None,
    seed: int,
    size: int | None,
    progress: Callback,
    folder: Folder | None,
    shared: bool,
) -> tuple[Arrays, dict[str, int], list[int]]:
    """The per-sample arrays, the summed counts, and the size of each batch."""
    if size is None:
        size = min(gather(_fitting_size(task, x))) if shared else _fitting_size(task, x)
    require_count("batch_size", size, 1)
    edges = [*range(0, len(x), size), len(x)]
    if len(edges) > 2:
        edges[-2] -= edges[-1] - edges[-2] == 1 and size > 2  # a model with batch statistics fails on a batch of one
        for start, stop in pairwise(edges):  # a bad sample in the last batch must not cost the whole run
            with samples_from(start):
                task.ball(x[start:stop])
    identity = ""
    if len(edges) > 2 or folder is not None or shared:
        with borrow(task.surrogate, x[:4], seed) as victim, torch.no_grad():
            victim.readout = tangent_readout(task.output, task.threat.c)
            output = victim(victim.x)
            if y is not None:
                Margin(y).check(output)
        if folder is not None or shared:
            settings = (task.budgets, task.threat, task.targeted, task.output, list(task.attacks or ()), seed, edges)
            identity = fingerprint(
                geoattack.__version__, model_identity(victim.model, output, shared=shared), x, y, settings
            )

    def work(start: int, stop: int) -> Arrays:
        try:
            with samples_from(start):
                part = evaluate_batch(
                    task, x[start:stop], None if y is None else y[start:stop], seed * 1_000_003 + start
                )
            return {**part, "batch_sizes": np.array([stop - start])}
        except (RuntimeError, MemoryError) as error:
            if stop - start == 1 or not _out_of_memory(error):
                raise
        halves = [work(*half) for half in pairwise((start, (start + stop) // 2, stop))]
        return {name: np.concatenate([half[name] for half in halves if name in half]) for name in halves[0] | halves[1]}

    arrays: Arrays = {}
    counts, sizes = Counter[str](), []
    for number, part in run_jobs(len(edges) - 1, lambda i: work(*edges[i : i + 2]), folder, identity, shared):
        sizes += part.pop("batch_sizes").tolist()
        for name, values in part.items():
            if name.startswith("count/"):
                counts[name.removeprefix("count/")] += int(values.sum())
                continue
            if name not in arrays:
                arrays[name] = np.empty((len(x), *values.shape[1:]), object if name == "found_by" else values.dtype)
            arrays[name][edges[number] : edges[number + 1]] = values
        progress(edges[number + 1], len(x))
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
            suppress(DetachedError),
            torch.autograd.graph.saved_tensors_hooks(weigh, lambda t: t),
        ):
            victim(victim.x.clone().requires_grad_())
        kept.append(sum(storages.values()))
    # Two samples' worth for each, since the backward pass needs as much again.
    graph, state = max(1, kept[1] - kept[0]), _STATE_COPIES * x[0].nbytes
    if victim.x.is_cuda:
        size = _DEVICE_SHARE * torch.cuda.get_device_properties(victim.x.device).total_memory // (graph + state)
    else:
        size = min(_CPU_GRAPH_BYTES // graph, _CPU_STATE_BYTES // state)
    return int(min(_LARGEST_BATCH, max(4, size)))


def _out_of_memory(error: Exception) -> bool:
    words = ("out of memory", "can't allocate memory")  # the CPU allocator raises a plain RuntimeError
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(word in str(error) for word in words)
