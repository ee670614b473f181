"""Certificates for converted pipelines: only for the chains of layers that are listed here."""

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor

from geoattack.attacks.objectives import Margin
from geoattack.evaluation import bounds
from geoattack.evaluation.bounds import NoProofError, Stage
from geoattack.geometry import spd
from geoattack.kernels.precision import without_autocast
from geoattack.models.pipeline.features import (
    Congruence,
    Covariance,
    FromTriangle,
    Linear,
    Logarithm,
    Rescale,
    Triangle,
)
from geoattack.models.pipeline.heads import NearestRiemannMean, Votes
from geoattack.models.pipeline.model import ConvertedPipeline, require_shape

PROVEN_LAYERS = (Covariance, Congruence, NearestRiemannMean, Logarithm, Triangle, Rescale, Linear, Votes)
_GROWTH = math.sqrt(2)  # the largest and smallest eigenvalues share one budget


class PipelineProof:
    """A centred covariance or none; congruences; then the nearest mean, or a logarithm and an affine head."""

    def __init__(self, model: ConvertedPipeline) -> None:
        self.model = model
        left: deque[Any] = deque(model.layers)

        def take(kind: type) -> Any:
            return left.popleft() if left and type(left[0]) is kind else None

        def refusal(layer: Any) -> NoProofError:
            return NoProofError(
                f"there is no proof for a pipeline with {layer.origin}: certificates cover MDM, and TangentSpace with "
                'a linear classifier, in the "riemann" metric, on matrices or on centred sample covariances'
            )

        def need(kind: type) -> Any:
            if (layer := take(kind)) is None:
                raise refusal(left[0] if left else model.layers[-1])
            return layer

        self.covariance = take(Covariance)
        if self.covariance is not None and not self.covariance.centred:
            raise NoProofError("there is no proof for a pipeline on uncentred moments, which the ball does not bound")
        self.congruences = list(iter(lambda: take(Congruence), None))
        self.nearest = take(NearestRiemannMean)
        if self.nearest is None:
            need(Logarithm)
            need(Triangle)
            self.scalers = list(iter(lambda: take(Rescale), None))
            self.linear, self.votes = need(Linear), take(Votes)
        if left:
            raise refusal(left[0])

    @torch.no_grad()
    @without_autocast
    def __call__(self, x: Tensor, labels: Tensor | None) -> Tensor:
        precision, home = self.model.precision, x.device
        # Fitted in float64, a pipeline promotes float32 matrices before it does anything to them.
        epsilon = bounds.machine_epsilon(precision.device, precision.dtype)
        matrices, size = self._last_matrices(x.to(precision.device), epsilon)
        labels = self.model(x.to(precision.device)).argmax(1) if labels is None else labels.to(precision.device)
        Margin(labels).check(matrices.new_empty(len(x), len(self.model.classes_)))
        prove = self._tangent_radius if self.nearest is None else self._nearest_radius
        return prove(matrices, size, labels, epsilon).to(home)

    def _last_matrices(self, x: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        """What the congruences give, which moves no farther than the input, and the size of its rounding."""
        require_shape(self.model.layers[0], x)
        if self.covariance is None:
            matrices = spd.symmetric(x.double())
            size = (x.double() - matrices).norm(dim=(1, 2)) / epsilon  # the original reads one triangle
        else:
            matrices, coarse = self.covariance(x.double()), max(epsilon, bounds.machine_epsilon(x.device, x.dtype))
            size = bounds.covariance_size(x, matrices, coarse) * coarse / epsilon
        for layer in self.congruences:
            require_shape(layer, matrices)
            size = (size + matrices.norm(dim=(1, 2))) * torch.linalg.matrix_norm(layer.weight.double(), 2) ** 2
            matrices = spd.symmetric(layer(matrices))
        return matrices, size

    def _tangent_radius(self, matrices: Tensor, size: Tensor, labels: Tensor, epsilon: float) -> Tensor:
        weight, bias = self.linear.weight.double(), self.linear.bias.double()
        bias_size = bias.abs()
        for scaler in reversed(self.scalers):
            weight, centre = weight * scaler.scale, scaler.centre.double()
            bias, bias_size = bias - weight @ centre, bias_size + weight.abs() @ centre.abs()
        values, vectors = spd.eigh(matrices)
        head = bounds.LogLinear(values, vectors, FromTriangle()(weight), bias, bias_size, epsilon)
        if self.votes is None:
            radius = head.lead_radius(labels)
        else:
            secure = self.votes.table(head.sign_radii() * head.outputs.sign().nan_to_num(0))[0].clamp(min=0)
            radius = bounds.vote_radius(secure, labels, first_takes_tie=not self.votes.by_confidence)
        stage = Stage(size.maximum(values.norm(dim=1)), values[:, 0], _GROWTH)
        return bounds.less_rounding(radius - bounds.relative_error(values.shape[1], epsilon), [stage], epsilon)

    def _nearest_radius(self, matrices: Tensor, size: Tensor, labels: Tensor, epsilon: float) -> Tensor:
        require_shape(self.nearest, matrices)
        means = spd.symmetric(self.nearest.means.double())
        values, vectors = spd.eigh(matrices)
        whitener = (vectors * values.rsqrt()[:, None, :])[:, None]
        ratios, turns = spd.eigh(whitener.mT @ means @ whitener)  # (batch, classes, ...)
        logs = (turns * ratios.log()[..., None, :]) @ turns.mT
        # Whitening by a mean magnifies the error of the matrix, and factorising the mean adds an error of its own.
        smallest, floors = 1 / ratios[..., -1], spd.eigvalsh(means)[:, 0]
        size = ((size + values.norm(dim=1))[:, None] + means.norm(dim=(1, 2)) * smallest) / floors
        return bounds.nearest_mean_radius(ratios.log(), logs, labels, Stage(size, smallest, _GROWTH), epsilon)
