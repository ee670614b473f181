"""Reads the official CIFAR-10 and CIFAR-100 archives, in their Python and binary versions."""

import io
import pickle
from typing import Any

import numpy as np

from geoattack.data.dataset import Labels
from geoattack.data.options import DataError, Options, listed, option, parsing
from geoattack.data.trees import Name, Tree

MARKERS = ("batches.meta", "batches.meta.txt", "meta", "fine_label_names.txt")
_PIXELS = 3 * 32 * 32


def read_cifar(tree: Tree, root: Name, options: Options) -> tuple[np.ndarray, Labels]:
    marker = next(name for name in MARKERS if (*root, name) in tree.files)
    binary, ten = marker.endswith(".txt"), marker.startswith("batches")
    keys = ["labels"] if ten else ["coarse_labels", "fine_labels"]  # in the order of a binary record's first bytes
    key = options.y_key or keys[-1]
    if key not in keys:
        raise DataError(f"{option('y_key')} must be one of {listed(keys)}, not {key!r}")
    split = options.pick_split(["train", "test"])
    batches = [split] if not ten else ["test_batch"] if split == "test" else [f"data_batch_{i}" for i in range(1, 6)]
    names = [(*root, batch + ".bin" * binary) for batch in batches]
    table_key = key.removesuffix("s") + "_names"
    images, labels = {}, {}
    with parsing("an official CIFAR archive"):
        for name, content in tree.read(names):
            if binary:
                records = np.frombuffer(content, np.uint8).reshape(-1, len(keys) + _PIXELS)
                images[name], labels[name] = records[:, len(keys) :], records[:, keys.index(key)]
            else:
                batch = _unpickle(content)
                labels[name] = np.array(batch[key])
                images[name] = batch["data"].pixels(len(labels[name]))
        if binary:
            table = tree.lines((*root, marker if ten else f"{table_key}.txt"))
        else:
            table = list(_unpickle(tree.content((*root, marker)))[table_key])
        x = np.concatenate([images[name] for name in names]).reshape(-1, 3, 32, 32)
        return x, Labels(np.concatenate([labels[name] for name in names]).astype(np.int64), table, first=0)


class _Inert:
    """Stands in for NumPy's classes, and only keeps the state that the pickle gives it."""

    def __init__(self, *_: object) -> None:
        self.state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    def pixels(self, count: int) -> np.ndarray:
        *_, fortran_order, data = self.state
        data = data.encode("latin-1") if isinstance(data, str) else data
        return np.frombuffer(data, np.uint8).reshape((count, _PIXELS), order="F" if fortran_order else "C")


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Inert]:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Inert
        raise DataError(f"a pickle in it would run code ({module}.{name}), which no official CIFAR archive does")


def _unpickle(content: bytes) -> dict[str, Any]:
    return _DataOnly(io.BytesIO(content), encoding="latin-1").load()  # written by Python 2
