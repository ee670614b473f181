"""Turns what users pass as data, labels and budgets into tensors, or says what is wrong with it."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from geoattack.attacks.per_sample import peak, refuse


def as_tensor(data: Any) -> Tensor:
    """A detached tensor that autograd may use. It may share the caller's memory, so nothing may write to it."""
    if isinstance(data, Tensor):
        return data.detach().clone() if data.is_inference() else data.detach()
    array = np.asarray(data)
    if array.dtype.kind not in "fiub":
        raise ValueError(f"expected real numbers, not data of type {array.dtype}")
    # torch takes neither negative strides, foreign byte order nor read-only memory.
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def is_mne_epochs(x: Any) -> bool:
    return any(kind.__name__ == "BaseEpochs" and kind.__module__.startswith("mne.") for kind in type(x).__mro__)


def as_samples(x: Any) -> Tensor:
    samples = as_tensor(x.get_data() if is_mne_epochs(x) else x)
    if not samples.is_floating_point():
        raise ValueError(f"x must be floating point, not {samples.dtype}; divide 8-bit images by 255")
    if samples.ndim < 1 or 0 in samples.shape[1:]:
        raise ValueError(f"x must be a batch of samples (batch, ...), not shape {tuple(samples.shape)}")
    if len(samples) and not all(map(math.isfinite, samples.aminmax())):  # no copy of a whole data set
        refuse(~peak(samples).isfinite(), "is not finite: it holds NaN or infinity")
    return samples


def as_labels(y: Any, x: Tensor) -> Tensor:
    labels = as_tensor(y).to(x.device)
    if labels.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(f"y must hold one label for each of the {len(x)} samples, not shape {tuple(labels.shape)}")
    if labels.is_floating_point():
        refuse(labels.frac() != 0, "has a label that is not an integer")
    return labels.flatten().long().contiguous()


def as_optional_labels(y: Any, x: Tensor, targeted: bool, model: Any = None) -> Tensor | None:
    """Class indices. For a torch model with fitted classes, y holds those or, where it cannot be those, indices."""
    if y is None and targeted:
        raise ValueError("a targeted attack needs y, the classes to aim at")
    if y is not None and (classes := fitted_classes(model)) is not None:
        given = as_array(y)
        indices = given.dtype.kind in "fiub" and np.isin(given, range(len(classes))).all()
        if not indices or set(given.ravel().tolist()) <= set(classes):
            y = class_positions(given, classes)
    return None if y is None else as_labels(y, x)


def fitted_classes(model: Any) -> list[Any] | None:
    """The labels that a scikit-learn style model's outputs stand for."""
    # Unless it was given `classes`, skorch lists the labels that it saw in training, which are indices already.
    if hasattr(model, "module_") and getattr(model, "classes", None) is None:
        return None
    classes = getattr(model, "classes_", None)
    return None if classes is None else np.asarray(classes).tolist()


def class_positions(y: Any, classes: list[Any]) -> np.ndarray:
    names = as_array(y)
    place, flat = {name: index for index, name in enumerate(classes)}, names.ravel().tolist()
    found = np.array([place.get(name, -1) for name in flat], dtype=np.int64)
    if (found < 0).any():
        problem = f"has the label {flat[found.argmin()]!r}, which is not among the model's classes {classes}"
        refuse(torch.from_numpy(found < 0), problem)
    return found.reshape(names.shape)


def as_array(values: Any) -> np.ndarray:
    return np.asarray(values.cpu() if isinstance(values, Tensor) else values)


def as_lengths(name: str, lengths: Any, x: Tensor) -> Tensor:
    """A budget or step size, given once or for each sample, as float64 (batch,)."""
    if type(lengths) is float and 0 <= lengths < math.inf:
        return torch.full(x.shape[:1], lengths, dtype=torch.float64, device=x.device)
    values = as_tensor(lengths).double()
    if values.shape not in ((), (1,), (len(x),)):
        raise ValueError(f"{name} must be one number, or one for each of the {len(x)} samples, not {lengths}")
    if not (values.isfinite() & (values >= 0)).all():
        raise ValueError(f"{name} must be finite and zero or more, not {lengths}")
    return values.to(x.device).expand(len(x)).contiguous()


def as_curvature(c: Any) -> float:
    value = c if isinstance(c, Tensor) else np.asarray(c)
    if math.prod(value.shape) != 1 or not 0 < value.item() < math.inf:
        raise ValueError(f"c is minus the curvature, and must be one positive number, not {c}")
    return float(value.item())


def require_choice(name: str, value: object, choices: Any) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def require_count(name: str, value: object, least: int = 0) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
