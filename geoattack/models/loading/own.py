"""Our own files: safetensors, with a format version and the architecture in the metadata."""

import json
import os
from inspect import signature

import torch
from safetensors.torch import save as serialise
from torch import nn

from geoattack.files import replacing
from geoattack.models.loading.contents import Contents, build
from geoattack.models.poincare.euclidean import EuclideanResNet
from geoattack.models.poincare.resnet import PoincareResNet
from geoattack.models.spdnet import SPDNet

FORMAT_VERSION = 1
# Each keeps its constructor's arguments as attributes of the same names.
MODELS: dict[str, type[nn.Module]] = {model.__name__: model for model in (PoincareResNet, EuclideanResNet, SPDNet)}


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write one of `ga.models`' networks to a safetensors file. The path holds the old file or the whole new one."""
    kind = type(model)
    if kind not in MODELS.values():
        raise TypeError(f"save takes one of {', '.join(MODELS)}, not {kind.__module__}.{kind.__name__}")
    architecture = {name: getattr(model, name) for name in signature(kind).parameters}
    metadata = {"geoattack_format": str(FORMAT_VERSION), "model": kind.__name__}
    metadata["architecture"] = json.dumps(architecture, default=int)  # NumPy's integers
    tensors = {key: value.cpu().contiguous() for key, value in model.state_dict().items()}
    restore(Contents(tensors, metadata))  # never replace a good file by one that would be refused
    with replacing(path) as temporary:
        temporary.write_bytes(serialise(tensors, metadata))


def recognise(contents: Contents) -> bool:
    return "geoattack_format" in contents.metadata


def restore(contents: Contents) -> nn.Module:
    version, name = contents.metadata["geoattack_format"], contents.metadata.get("model")
    if not version.isdecimal() or int(version) < 1:
        raise ValueError(f"{version!r} is not a format version")
    if int(version) > FORMAT_VERSION:
        raise ValueError(f"format version {version} is newer than this release's, {FORMAT_VERSION}: upgrade geoattack")
    if name not in MODELS:
        raise ValueError(f"the model {name!r} is none of {', '.join(MODELS)}")
    architecture = _architecture(contents, MODELS[name])
    try:
        with torch.device("meta"):
            model = MODELS[name](**architecture)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"the architecture is not valid: {error}") from error
    return build(model, contents.entries)


def _architecture(contents: Contents, model: type[nn.Module]) -> dict[str, object]:
    try:
        architecture = json.loads(contents.metadata.get("architecture", ""))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the architecture is not JSON: {error}") from error
    names = list(signature(model).parameters)
    if not isinstance(architecture, dict) or set(architecture) != set(names):
        raise ValueError(f"the architecture must give exactly {', '.join(names)}")
    # Sizes cost nothing on the meta device, but layers do, and each has a tensor of its own.
    depth, orders = architecture.get("depth"), architecture.get("orders")
    layers = depth if isinstance(depth, int) else len(orders) if isinstance(orders, list) else 0
    if layers > len(contents.entries):
        raise ValueError(f"the architecture has {layers} layers, but the file only {len(contents.entries)} tensors")
    return architecture
