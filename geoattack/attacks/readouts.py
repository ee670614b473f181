"""Readouts: from what a model returns to what an objective scores."""

import torch
from torch import Tensor


def are_probabilities(output: Tensor) -> bool:
    return output.ndim == 2 and bool((output >= 0).all() and ((output.sum(1) - 1).abs() < 1e-3).all())


class LogProbabilities:
    """Takes the logarithm if the first output holds probabilities, as skorch expects of a plain module."""

    needed: bool | None = None

    def __call__(self, output: Tensor) -> Tensor:
        if self.needed is None:
            self.needed = are_probabilities(output)
        return output.clamp(min=torch.finfo(output.dtype).tiny).log() if self.needed else output
