"""SPD Learn's SPDNet as ours."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from geoattack.models.spdnet import Estimator, SPDNet

_ESTIMATORS: dict[str, Estimator] = {
    "covariance": "covariance",
    "sample_covariance": "sample_covariance",
    "real_covariance": "second_moment",
}
_LAYERS = {"bimap": "BiMap", "reeig": "ReEig", "logeig": "LogEig", "classifier": "Linear"}


def is_spdnet(module: Any) -> bool:
    """True also of a subclass, unless it has a forward of its own."""
    forward = getattr(type(module), "forward", None)
    return getattr(forward, "__module__", None) == "spd_learn.models.spdnet"


@torch.no_grad()
def convert_spdnet(other: Any) -> SPDNet:
    from spd_learn.functional.numerical import get_epsilon

    for name, kind in _LAYERS.items():
        if (found := type(getattr(other, name)).__name__.removeprefix("Parametrized")) != kind:
            raise ValueError(f"cannot convert this SPDNet: its {name} is a {found}, not a {kind}")
    if any(module._forward_hooks or module._forward_pre_hooks for module in other.modules()):
        raise ValueError("cannot convert this SPDNet: it has forward hooks, which may change its function")
    estimator = None
    if not isinstance(other.cov, nn.Identity):
        method = getattr(getattr(other.cov, "_method", None), "__name__", type(other.cov).__name__)
        if method not in _ESTIMATORS:
            raise ValueError(f"cannot convert this SPDNet: its covariance layer is {method}")
        estimator = _ESTIMATORS[method]

    (weight,) = other.bimap.weight
    # Both of its clamps are absolute, and depend on the dtype.
    threshold = max(other.reeig._get_threshold(weight).item(), get_epsilon(weight.dtype, "eigval_log"))
    return assemble(weight, input_channels(other), threshold, other.classifier.weight, other.classifier.bias, estimator)


def input_channels(other: Any) -> int:
    padding = other.bimap.increase_dim
    return other.bimap.weight.shape[1] if padding is None else padding.projection_matrix.shape[1]


def assemble(
    bimap: Tensor, channels: int, threshold: float, weight: Tensor, bias: Tensor | None, estimator: Estimator | None
) -> SPDNet:
    order = bimap.shape[1]
    if weight.shape[1] != order**2:  # it reads the upper triangle, with √2 on each entry off the diagonal
        row, column = torch.triu_indices(order, order, device=weight.device)
        full = weight.new_zeros(len(weight), order, order)
        full[:, row, column] = full[:, column, row] = torch.where(row == column, weight, weight / math.sqrt(2))
        weight = full.flatten(1)
    with torch.random.fork_rng([]):  # the initial weights are replaced, so they must not cost the user random numbers
        model = SPDNet((channels, order), len(weight), threshold, estimator, orthonormal=False).to(weight)
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    model.load_state_dict({"bimaps.0.weight": bimap, "classifier.weight": weight, "classifier.bias": bias})
    return model.eval()
