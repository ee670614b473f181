"""Tensors that follow from a model's weights alone. During an attack they are worked out once, not in every pass."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

T = TypeVar("T")
_known: ContextVar[dict[Hashable, Any] | None] = ContextVar("geoattack_constants", default=None)


class WithFixedWeights:
    """Calls a model that keeps its constants from call to call. No weight may change, or need a gradient, meanwhile."""

    def __init__(self, model: Callable[[torch.Tensor], Any]) -> None:
        self.model, self.known = model, dict[Hashable, Any]()

    def __call__(self, x: torch.Tensor) -> Any:
        token = _known.set(self.known)
        try:
            return self.model(x)
        finally:
            _known.reset(token)


def constant(function: Callable[..., T], *arguments: Hashable) -> T:
    """function(*arguments), which a model under `WithFixedWeights` calls only once."""
    known = None if torch.compiler.is_compiling() else _known.get()
    if known is None:
        return function(*arguments)
    key = function, *arguments
    if key not in known:
        known[key] = function(*arguments)
    return known[key]
