"""Readouts: from what a model returns to what an objective scores."""

import torch
from torch import Tensor

from geoattack.attacks.balls.hyperbolic import require_in_ball, require_on_hyperboloid
from geoattack.attacks.inputs import as_curvature, require_choice
from geoattack.geometry import lorentz, poincare


def are_probabilities(output: Tensor) -> bool:
    """Within the rounding of the dtype that the values came in: a lone row of logits may well sum to about one."""
    if output.ndim != 2 or not (output.numel() and output.detach().min().item() >= 0):
        return False
    half = any(torch.equal(output, output.to(dtype).to(output.dtype)) for dtype in (torch.bfloat16, torch.float16))
    return bool(((output.sum(1) - 1).abs() < (1e-2 if half else 1e-5)).all())


def log_probabilities(output: Tensor) -> Tensor:
    return output.clamp(min=torch.finfo(output.dtype).tiny).log()


class LogProbabilities:
    """Takes the logarithm if the first output holds probabilities, whose gradient fades with confidence."""

    needed: bool | None = None

    def __call__(self, output: Tensor) -> Tensor:
        if self.needed is None:
            self.needed = are_probabilities(output)
        return log_probabilities(output) if self.needed else output


class ToTangent:
    """log₀ of points on the ball or the hyperboloid. The time coordinate, which is zero there, is dropped."""

    def __init__(self, space: str, c: float) -> None:
        self.space, self.c, self._checked = space, c, False

    def __call__(self, points: Tensor) -> Tensor:
        on_ball = self.space == "poincare"
        if not self._checked:
            (require_in_ball if on_ball else require_on_hyperboloid)(points.detach(), self.c, "has an output that ")
            self._checked = True
        return poincare.logmap0(points, self.c) if on_ball else lorentz.logmap0(points, self.c)[..., 1:]


def tangent_readout(output: str, c: object) -> ToTangent | None:
    require_choice("output", output, ("tangent", "poincare", "lorentz"))
    return None if output == "tangent" else ToTangent(output, as_curvature(c))
