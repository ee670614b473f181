"""Other libraries' models as the same function on our kernels. None of those libraries is imported until needed."""

from typing import Any

from torch import nn

from geoattack.models.converters.spd_learn import convert_spdnet, is_spdnet
from geoattack.models.spdnet import SPDNet


def is_convertible(other: Any) -> bool:
    """Whether `convert` knows this kind of foreign model. It may still refuse one of its parts."""
    return is_spdnet(getattr(other, "module_", other))


def convert(other: Any) -> nn.Module:
    """SPD Learn's SPDNet, bare or in a fitted skorch or braindecode classifier, as a new model in eval mode.

    The original is left as it is and shares no memory with the result.
    """
    module = getattr(other, "module_", other)
    if isinstance(module, SPDNet):
        return module
    if is_spdnet(module):
        return convert_spdnet(module)
    raise ValueError(
        f"cannot convert {type(module).__name__}: convert takes SPD Learn's SPDNet, bare or in a fitted classifier. "
        "Any other torch model can be attacked as it is"
    )
