"""What we may assume of a borrowed module, and how it is handed back as it was."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

# In eval mode, these packages' modules make no choice in Python that could differ from one call to the next.
_STEADY = ("geoattack.", "torch.nn.", "torchvision.models.", "torchvision.ops.", "timm.", "open_clip.")


def is_capturable(root: object) -> bool:
    """Whether replaying a call's launches is the same as calling again. A model may say so, with `capturable`.

    A random defence that draws on the host would be frozen at one draw, and the attack would be weaker for it.
    """
    declared = getattr(root, "capturable", None)
    if declared is not None or not isinstance(root, nn.Module):
        return bool(declared)
    origin = parametrize.type_before_parametrizations(root).__module__
    if not origin.startswith(_STEADY) or origin.startswith("torch.nn.parallel."):  # a graph holds one device's work
        return False
    hooks = root._forward_hooks, root._forward_pre_hooks, root._backward_hooks, root._backward_pre_hooks
    if any(hooks) or nn.modules.module._has_any_global_hook():
        return False
    # A user's function may be an activation, or stand in for a method.
    origins = [getattr(value, "__module__", None) or "" for value in vars(root).values() if callable(value)]
    return all(name.startswith(("torch.", *_STEADY)) for name in origins) and all(map(is_capturable, root.children()))


@contextmanager
def frozen(modules: list[nn.Module]) -> Iterator[None]:
    """Eval mode and no weight gradients; afterwards every mode, flag and buffer is as it was. The root comes first."""
    root, modes = modules[0], [module.training for module in modules]
    trainable = [p for module in modules for p in module._parameters.values() if p is not None and p.requires_grad]
    places = [(m._buffers, name, buffer) for m in modules for name, buffer in m._buffers.items() if buffer is not None]
    alike = defaultdict(list)
    for _, _, buffer in places:
        if buffer.layout == torch.strided and not buffer.is_quantized and not nn.parameter.is_lazy(buffer):
            alike[buffer.device, buffer.dtype].append(buffer)
    snapshots = [_Snapshot(buffers) for buffers in alike.values()]
    try:
        if any(modes):
            root.eval()
        for parameter in trainable:
            parameter.requires_grad = False  # HypLL's parameters refuse requires_grad_()
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad = True
        if any(modes):
            root.train(modes[0])  # an override of train() may do more than set the flag
        for module, training in zip(modules, modes, strict=True):
            if module.training != training:
                module.training = training
        for buffers, name, buffer in places:
            buffers[name] = buffer
        for snapshot in snapshots:
            snapshot.restore()


class _Snapshot:
    """Buffers of one dtype and device as one tensor: a network has hundreds, and each comparison would stall a GPU."""

    def __init__(self, buffers: list[Tensor]) -> None:
        self.buffers, self.shapes = buffers, [buffer.shape for buffer in buffers]
        self.values = self._joined().clone() if len(buffers) == 1 else self._joined()  # one alone is not copied

    @torch.no_grad()
    def _joined(self) -> Tensor:
        return torch._utils._flatten_dense_tensors(self.buffers)

    def restore(self) -> None:
        if [buffer.shape for buffer in self.buffers] == self.shapes and torch.equal(self._joined(), self.values):
            return
        pieces = self.values.split([shape.numel() for shape in self.shapes])
        for buffer, shape, piece in zip(self.buffers, self.shapes, pieces, strict=True):
            if buffer.shape != shape:
                buffer.data = piece.view(shape).clone()
            elif not torch.equal(buffer, piece.view(shape)):
                buffer.data.copy_(piece.view(shape))
