"""Proofs that no adversarial example exists within a radius."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from geoattack.attacks.balls.spd import AffineInvariantBall
from geoattack.attacks.inputs import as_samples
from geoattack.attacks.objectives import Margin
from geoattack.attacks.per_sample import samples_from
from geoattack.evaluation import bounds
from geoattack.evaluation.bounds import NoProofError, Stage
from geoattack.evaluation.pipeline_proofs import PROVEN_LAYERS, PipelineProof
from geoattack.evaluation.subject import prepare
from geoattack.geometry import spd
from geoattack.kernels.precision import without_autocast
from geoattack.models.pipeline.model import ConvertedPipeline
from geoattack.models.spdnet import BiMap, SPDNet

Prover = Callable[[Tensor, Tensor | None], Tensor]
"""From samples and labels (None: the model's predictions) to float64 radii."""

_CHUNK = 2048


def certify(model: Any, x: Any, y: Any = None, *, norm: str = "airm", epochs: bool = False) -> Tensor:
    """For each sample, an affine-invariant radius (float64) within which the model's prediction cannot leave `y`.

    The radius covers the model's own rounding, and is 0 if the model is already wrong. A model or ball without a proof
    is a ValueError. With `epochs`, x is (batch, channels, time), and the ball lies round each epoch's covariance.
    """
    x = as_samples(x)
    _, surrogate, labels, _ = prepare(model, x, y)
    prove = find_prover(surrogate, norm, epochs)
    radii = [x.new_zeros(0, dtype=torch.float64)]
    for start in range(0, len(x), _CHUNK):
        with samples_from(start):
            if not epochs:
                AffineInvariantBall(x[start : start + _CHUNK], reach=0)  # refuses what is no covariance
            radii.append(prove(x[start : start + _CHUNK], None if labels is None else labels[start : start + _CHUNK]))
    return torch.cat(radii)


def find_prover(model: Any, norm: object, epochs: bool = False) -> Prover:
    if norm != "airm":
        raise NoProofError(f'certificates hold in the affine-invariant ball (norm="airm"), not in {norm!r}')
    prover: Prover
    if type(model) is ConvertedPipeline:
        prover = PipelineProof(model)
        _require_unaltered(model, (ConvertedPipeline, nn.ModuleList, *PROVEN_LAYERS))
        takes_epochs = prover.covariance is not None
    elif type(model) is SPDNet:
        _require_unaltered(model, (SPDNet, nn.ModuleList, BiMap, nn.Linear))
        if model.estimator == "second_moment":
            raise NoProofError("there is no proof for an SPDNet on uncentred moments, which the ball does not bound")
        prover, takes_epochs = partial(_spdnet_radius, model), model.estimator is not None
    else:
        raise NoProofError(
            f"there is no proof for a {type(model).__name__}: certificates cover SPDNet and pyRiemann pipelines"
        )
    if takes_epochs != bool(epochs):
        kind = "epochs" if takes_epochs else "covariance matrices"
        raise NoProofError(f"this model takes {kind}, so its certificate needs epochs={takes_epochs}")
    return prover


def _require_unaltered(model: nn.Module, parts: tuple[type, ...]) -> None:
    for module in model.modules():
        replaced = any(callable(getattr(type(module), name, None)) for name in vars(module))
        if module._forward_hooks or module._forward_pre_hooks or replaced or type(module) not in parts:
            raise NoProofError(f"there is no proof for a model with a hooked or foreign {type(module).__name__}")


@torch.no_grad()
@without_autocast
def _spdnet_radius(model: SPDNet, x: Tensor, labels: Tensor | None) -> Tensor:
    """BiMap and ReEig never stretch a distance, so the last matrix stays in a ball of the input's radius."""
    weight, bias, home = model.classifier.weight, model.classifier.bias.double(), x.device
    epsilon = bounds.machine_epsilon(weight.device, weight.dtype, x.dtype)
    x = x.to(weight.device).double()
    matrices = spd.symmetric(model.matrices(x))
    estimation = 0 if model.estimator is None else bounds.covariance_size(x.flatten(1, -2), matrices, epsilon)
    stages: list[Stage] = []
    bimaps: list[Any] = list(model.bimaps)
    for bimap in bimaps or [None]:
        size = matrices.norm(dim=(1, 2)) + (0 if stages else estimation)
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
    head = bounds.LogLinear(values, vectors, slopes, bias, bias.abs(), epsilon)
    labels = head.outputs.argmax(1) if labels is None else labels.to(x.device)
    Margin(labels).check(head.outputs)
    radius = head.lead_radius(labels) - len(stages) * bounds.relative_error(max(model.orders), epsilon)
    return bounds.less_rounding(radius, stages, epsilon).to(home)
