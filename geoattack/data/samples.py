"""Small real data sets that need no download."""

from importlib.resources import files
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Split(NamedTuple):
    x_train: Tensor
    y_train: Tensor
    x_test: Tensor
    y_test: Tensor
    classes: list[str]


def emg() -> Split:
    """EMG covariances (8, 8) of four hand signs. Each held gesture lies wholly on one side of the split."""
    with (files(__package__) / "embedded" / "emg.npz").open("rb") as stream, np.load(stream) as file:
        x, y, block, classes = (file[key] for key in ("x", "y", "block", "classes"))
    held_out = np.concatenate([np.unique(block[y == label])[2::4] for label in range(len(classes))])
    return _split(x, y, np.isin(block, held_out), classes)


def digits() -> Split:
    """scikit-learn's handwritten digits, as (1, 8, 8) pixels in [0, 1]."""
    from sklearn.datasets import load_digits

    data = load_digits()
    return _split(data.images[:, None] / 16, data.target, np.arange(len(data.target)) % 5 == 0, data.target_names)


def _split(x: np.ndarray, y: np.ndarray, test: np.ndarray, classes: np.ndarray) -> Split:
    samples, labels = torch.from_numpy(x).float(), torch.from_numpy(y).long()
    return Split(samples[~test], labels[~test], samples[test], labels[test], list(map(str, classes)))
