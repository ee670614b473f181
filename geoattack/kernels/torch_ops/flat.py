"""Step, project and clip in flat balls. These docstrings are the contract of every back end.

Points are (batch, width), float32 or float64, with any strides; `size` and `radius` are (batch,). In a gradient, NaN
counts as zero and infinity as the largest number. No argument is modified.
"""

import torch
from torch import Tensor


def linf_step(x: Tensor, gradient: Tensor, size: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """x + size·sign(gradient), held in the box that the ball and the bounds share."""
    moved = gradient.nan_to_num().sign_()
    return torch.addcmul(x, moved, size[:, None], out=moved).clamp_(lower, upper)


def l2_step(
    x: Tensor, gradient: Tensor, size: Tensor, center: Tensor, radius: Tensor, low: float, high: float
) -> Tensor:
    """A step of length `size` along the gradient, whatever its scale, projected on the ball and clipped.

    A zero gradient gives a step of length zero. `low` and `high` may be infinite.
    """
    direction, length = _scaled(gradient.nan_to_num())[:2]
    shift = (x - center).addcmul_(direction, size[:, None] / length.clamp(min=1))
    _, length, peak = _scaled(shift)
    distance = length * peak
    shrink = torch.where(distance > radius[:, None], radius[:, None] / distance, 1)
    return torch.addcmul(center, shift, shrink, out=shift).clamp_(low, high)


def _scaled(v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """v over its largest entry, so that no square overflows or vanishes; the norm of that; and the largest entry."""
    peak = v.abs().amax(1, keepdim=True)
    scaled = v / torch.where(peak > 0, peak, 1)
    return scaled, scaled.norm(dim=1, keepdim=True), peak
