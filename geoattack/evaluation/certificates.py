"""Proofs that no adversarial example exists within a radius."""

import math
from collections.abc import Callable
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

from geoattack.attacks.balls.spd import AffineInvariantBall
from geoattack.attacks.inputs import as_optional_labels, as_samples
from geoattack.attacks.objectives import Margin
from geoattack.attacks.per_sample import samples_from
from geoattack.evaluation.bounds import LARGEST_RADIUS, Stage, less_rounding, log_linear_radius, relative_error
from geoattack.geometry import spd
from geoattack.kernels.precision import without_autocast, working_dtype
from geoattack.models.converters import convert, is_convertible
from geoattack.models.spdnet import BiMap, SPDNet

Prover = Callable[[Tensor, Tensor | None], Tensor]
"""From samples and labels (None: the model's predictions) to float64 radii."""

_CHUNK = 2048


class NoProofError(ValueError):
    """No certificate is known to be sound for this model and ball."""


def certify(model: Any, x: Any, y: Any = None, *, norm: str = "airm") -> Tensor:
    """For each sample, an affine-invariant radius (float64) within which the model's prediction cannot leave `y`.

    The radius covers the model's own rounding, and is 0 if the model is already wrong. A model or ball without a proof
    is a ValueError.
    """
    prove = find_prover(convert(model) if is_convertible(model) else model, norm)
    x = as_samples(x)
    labels = as_optional_labels(y, x, targeted=False)
    radii = [x.new_zeros(0, dtype=torch.float64)]
    for start in range(0, len(x), _CHUNK):
        with samples_from(start):
            AffineInvariantBall(x[start : start + _CHUNK], reach=0)  # refuses what is no covariance
            radii.append(prove(x[start : start + _CHUNK], None if labels is None else labels[start : start + _CHUNK]))
    return torch.cat(radii)


def find_prover(model: Any, norm: object, epochs: bool = False) -> Prover:
    if epochs:
        raise NoProofError("certificates are for covariance matrices")
    if norm != "airm":
        raise NoProofError(f'certificates hold in the affine-invariant ball (norm="airm"), not in {norm!r}')
    if type(model) is not SPDNet:
        raise NoProofError(f"there is no proof for a {type(model).__name__}: certificates cover SPDNet")
    for module in model.modules():
        altered = module._forward_hooks or module._forward_pre_hooks or {"forward", "features"} & vars(module).keys()
        if altered or type(module) not in (SPDNet, nn.ModuleList, BiMap, nn.Linear):
            raise NoProofError(f"there is no proof for an SPDNet with a hooked or foreign {type(module).__name__}")
    if model.estimator is not None:
        raise NoProofError("this SPDNet takes epochs, and certificates are for covariance matrices")
    return lambda x, labels: _spdnet_radius(model, x, labels)


@torch.no_grad()
@without_autocast
def _spdnet_radius(model: SPDNet, x: Tensor, labels: Tensor | None) -> Tensor:
    """BiMap and ReEig never stretch a distance, so the last matrix stays in a ball of the input's radius."""
    weight, home = model.classifier.weight, x.device
    epsilon = _epsilon(weight, x)
    matrices = spd.symmetric(model.matrices(x.to(weight.device)).double())
    stages: list[Stage] = []
    for bimap in list(model.bimaps) or [None]:
        size = matrices.norm(dim=(1, 2))
        if bimap is not None:
            size = size * torch.linalg.matrix_norm(bimap.matrix().double(), 2) ** 2
            matrices = bimap(matrices)
        values, vectors = spd.eigh(matrices)
        values = values.clamp(min=model.threshold)
        # The first stage's largest and smallest eigenvalues share one budget, so their exponents add up to √2·r.
        stages.append(Stage(size.maximum(values.norm(dim=1)), values[:, 0], 2 if stages else math.sqrt(2)))
        matrices = (vectors * values[:, None, :]) @ vectors.mT
    order = model.orders[-1]
    slopes = spd.symmetric(weight.double().view(-1, order, order))
    radius = linear_head_radius(values, vectors, slopes, model.classifier.bias.double(), labels, epsilon)
    return less_rounding(radius - len(stages) * relative_error(max(model.orders), epsilon), stages, epsilon).to(home)


def linear_head_radius(
    values: Tensor, vectors: Tensor, slopes: Tensor, bias: Tensor, labels: Tensor | None, epsilon: float
) -> Tensor:
    """The radius for logits ⟨slopes[k], log Y⟩ + bias[k], less the rounding of the logarithm and of those sums."""
    log = (vectors * values.log()[:, None, :]) @ vectors.mT
    logits = log.flatten(1) @ slopes.flatten(1).T + bias
    labels = logits.argmax(1) if labels is None else labels.to(logits.device)
    Margin(labels).check(logits)
    # The logarithm moves no farther than the point does.
    scale = (log.norm(dim=(1, 2))[:, None] + LARGEST_RADIUS) * slopes.norm(dim=(1, 2)) + bias.abs()
    noise = relative_error(values.shape[1], epsilon) / 4 * scale
    radius = torch.full_like(logits[:, 0], torch.inf)
    for a, b in combinations(range(len(slopes)), 2):
        rows = (labels == a) | (labels == b)
        lead = (logits[rows, a] - logits[rows, b]) * torch.where(labels[rows] == a, 1, -1)
        margin = lead - noise[rows, a] - noise[rows, b]
        radius[rows] = radius[rows].minimum(
            log_linear_radius(values[rows], vectors[rows], slopes[a] - slopes[b], margin)
        )
    return radius.nan_to_num(0, torch.inf)


def _epsilon(weight: Tensor, x: Tensor) -> float:
    """Of the coarsest arithmetic that the model may use. Our own float64 sets a floor."""
    if weight.is_cuda and torch.backends.cuda.matmul.allow_tf32:
        return 2**-10
    return max(1e-14, *(torch.finfo(working_dtype(t.dtype)).eps for t in (weight, x)))
