"""What a data file is read into."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from torch import Tensor

Kind = Literal["images", "matrices", "epochs", "vectors"]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Samples and what is known of them.

    Attributes:
        x: images (N, C, H, W), uint8 or floats in [0, 1]; symmetric matrices (N, ..., n, n); epochs
            (N, channels, times); or vectors (N, d). Anything but 8-bit images is float32 or float64.
        y: int64 class indices (N,), or None if the file has no labels.
        classes: the name of each class index, if any are known.
        groups: each sample's subject, session or the like (N,), as the file's own numbers or names.
        kind: which of the four `x` is.
        unit: "V" or "uV" for MNE epochs of potentials. Other files state none.
    """

    x: Tensor
    y: Tensor | None
    classes: list[str] | None
    groups: np.ndarray | None
    kind: Kind
    unit: str | None = None

    def __len__(self) -> int:
        return len(self.x)

    def floats(self, index: int | slice | Tensor = slice(None)) -> Tensor:
        """`x[index]` as a model takes it: 8-bit pixels become float32 in [0, 1], and the rest is as it was."""
        x = self.x[index]
        return x if x.is_floating_point() else x / 255


@dataclass(frozen=True, eq=False)
class Labels:
    """Labels as a file has them, before they are matched with a model's classes."""

    values: np.ndarray  # (N,) whole numbers or names
    table: list[str] | None = None  # the file's own list of classes, in order
    first: int | None = None  # the number of the table's first class, where the format fixes it
    events: dict[int, str] = field(default_factory=dict)  # the name of each MNE event id


@dataclass(frozen=True, eq=False)
class Contents:
    """One file, with `x` already laid out as in `Dataset`."""

    x: np.ndarray
    kind: Kind
    labels: Labels | None
    groups: np.ndarray | None = None
    unit: str | None = None
