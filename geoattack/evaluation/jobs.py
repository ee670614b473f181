"""Long runs as numbered jobs: finished ones are kept on disk, and the rest may be shared among processes."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor, distributed, nn

from geoattack.files import replacing

Arrays = dict[str, np.ndarray]
Folder = str | os.PathLike[str]


def fingerprint(*parts: Any) -> str:
    """A digest of tensors, modules' weights and layers, and anything with a stable repr."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, nn.Module):
            plain = bool | int | float | str  # settings that the weights leave out, such as a threshold
            layers = [
                (
                    type(layer).__name__,
                    [(k, v) for k, v in vars(layer).items() if isinstance(v, plain) and k != "training"],
                )
                for layer in part.modules()
            ]
            part = fingerprint(layers, *(entry for item in part.state_dict().items() for entry in item))
        if isinstance(part, Tensor):
            for chunk in torch.atleast_1d(getattr(part, "tensor", part).detach()).split(1024):
                digest.update(chunk.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
            part = (part.dtype, part.shape)
        digest.update(repr(part).encode())
    return digest.hexdigest()[:16]


def model_identity(model: Any, *outputs: Tensor, shared: bool) -> str:
    """A digest of a model's weights, and of some outputs, which stand for its code and for a plain function.

    Among processes the first one's outputs count, since other machines may round otherwise.
    """
    behaviour = gather(fingerprint(*outputs))[0] if shared else fingerprint(*outputs)
    return fingerprint(model, behaviour) if isinstance(model, nn.Module) else fingerprint(*outputs)


def run_jobs(
    count: int, work: Callable[[int], Arrays], folder: Folder | None, identity: str, shared: bool = False
) -> Iterator[tuple[int, Arrays]]:
    """Yield every job's number and result. A result must depend only on that number and on what `identity` digests.

    With `shared`, each process of torch.distributed's default group does its part, and all receive everything.
    """
    if folder is not None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        if any(identity not in path.name for path in folder.glob("batch-*.npz")):
            raise ValueError(
                f"{folder} holds batches of another model, other data or other settings: name a new folder"
            )
        with replacing(folder / "batches.txt") as path:  # a folder that cannot be written fails now, not after a batch
            path.write_text(f"Finished batches of the geoattack run {identity}, kept so that it can resume.\n")

    def result(number: int) -> Arrays:
        if folder is None:
            return work(number)
        kept = Path(folder) / f"batch-{identity}-{number}.npz"
        # A batch that a copy has cut short is done again.
        with suppress(FileNotFoundError, BadZipFile, EOFError, ValueError), kept.open("rb") as file:
            return dict(np.load(file, allow_pickle=False))
        arrays = work(number)
        with replacing(kept) as path:
            np.savez(path, allow_pickle=False, **arrays)
        return arrays

    if not shared:
        yield from ((number, result(number)) for number in range(count))
        return
    rank, world = distributed.get_rank(), distributed.get_world_size()
    if len(set(gather(identity))) > 1:
        raise ValueError("the processes were given different models, data or settings")
    for first in range(0, count, world):
        results = gather(result(first + rank) if first + rank < count else None)
        yield from ((first + offset, arrays) for offset, arrays in enumerate(results) if arrays is not None)


def gather(value: Any) -> list[Any]:
    """Every process's value, in the order of their ranks."""
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values
