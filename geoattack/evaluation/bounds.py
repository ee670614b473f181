"""The inequalities behind the certificates, in float64. docs/evaluation.md and docs/pipelines.md derive them."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from geoattack.geometry import spd
from geoattack.kernels.precision import working_dtype

BACKWARD_ERROR = 2
"""A product and a decomposition in floating point are taken to be exact for a matrix within this many epsilons of the
true one, relative to its Frobenius norm. LAPACK's practical bound is one."""
_RELATIVE_ERROR = 8  # epsilons for each row, that change every eigenvalue alike: loss of orthogonality, and sums
LARGEST_RADIUS = 20
_GRID = 32
_HALVINGS = 36


class NoProofError(ValueError):
    """No certificate is known to be sound for this model and ball."""


class Stage(NamedTuple):
    """One decomposition inside a model, at the clean input."""

    size: Tensor  # (batch,): the Frobenius norm that its rounding is relative to
    smallest: Tensor  # (batch,): its smallest eigenvalue, after any clamp
    growth: float  # within distance r, size / smallest grows by at most exp(growth·r)


def log_linear_radius(values: Tensor, vectors: Tensor, slope: Tensor, margin: Tensor) -> Tensor:
    """How far Y = U·diag(values)·Uᵀ (batch, n, n) can move before ⟨slope, log Y⟩ falls by `margin` (batch,).

    `slope` is one symmetric matrix C. The Riemannian gradient has norm g = ‖s ∘ UᵀCU‖, with s = (δ/2)/sinh(δ/2) for
    each gap δ of log-eigenvalues. After a distance t it is at most min(‖C‖, g + t·spread(C)·ln 2/π).
    """
    half_gaps = (values.log()[:, :, None] - values.log()[:, None, :]) / 2
    shrink = torch.where(half_gaps == 0, 1, half_gaps / half_gaps.sinh())
    ceiling, spectrum = slope.norm(), spd.eigvalsh(slope)
    here = (shrink * (vectors.mT @ slope @ vectors)).norm(dim=(1, 2)).minimum(ceiling)
    rate = (spectrum[-1] - spectrum[0]) * math.log(2) / math.pi
    bend = ((ceiling - here) / rate).nan_to_num(0, 0, 0)  # where the rising bound meets the ceiling
    before_bend = bend * (here + ceiling) / 2
    rising = 2 * margin / (here + (here**2 + 2 * rate * margin).sqrt())
    radius = torch.where(margin <= before_bend, rising, bend + (margin - before_bend) / ceiling)
    return torch.where(margin > 0, radius, 0)


class LogLinear:
    """Outputs ⟨slopes[k], log Y⟩ + bias[k] of Y = U·diag(values)·Uᵀ. The bias sums terms as large as `bias_size`."""

    def __init__(
        self, values: Tensor, vectors: Tensor, slopes: Tensor, bias: Tensor, bias_size: Tensor, epsilon: float
    ) -> None:
        self.values, self.vectors, self.slopes = values, vectors, slopes
        log = (vectors * values.log()[:, None, :]) @ vectors.mT
        self.outputs = log.flatten(1) @ slopes.flatten(1).T + bias
        # The rounding of the logarithm and of those sums. The logarithm moves no farther than the point does.
        scale = (log.norm(dim=(1, 2))[:, None] + LARGEST_RADIUS) * slopes.norm(dim=(1, 2)) + bias_size
        self.noise = relative_error(values.shape[1], epsilon) / 4 * scale

    def lead_radius(self, labels: Tensor) -> Tensor:
        """Within it (batch,), the label's output stays the largest."""
        radius = torch.full_like(self.outputs[:, 0], torch.inf)
        for a, b in combinations(range(len(self.slopes)), 2):
            rows = (labels == a) | (labels == b)
            lead = (self.outputs[rows, a] - self.outputs[rows, b]) * torch.where(labels[rows] == a, 1, -1)
            margin, slope = lead - self.noise[rows, a] - self.noise[rows, b], self.slopes[a] - self.slopes[b]
            radius[rows] = radius[rows].minimum(log_linear_radius(self.values[rows], self.vectors[rows], slope, margin))
        return radius.nan_to_num(0, torch.inf)

    def sign_radii(self) -> Tensor:
        """Within them (batch, outputs), each output keeps its sign."""
        margins = zip(self.slopes, (self.outputs.abs() - self.noise).T, strict=True)
        radii = [log_linear_radius(self.values, self.vectors, slope, margin) for slope, margin in margins]
        return torch.stack(radii, 1).nan_to_num(0, torch.inf)


def vote_radius(secure: Tensor, labels: Tensor, first_takes_tie: bool) -> Tensor:
    """Within it (batch,), the label wins a one-against-one vote however the open duels go.

    secure[:, i, j] is the radius within which class i is sure of its vote against j, or 0.
    """
    order, radius = torch.arange(secure.shape[1], device=secure.device), torch.full_like(secure[:, 0, 0], torch.inf)
    is_label, tie_won = order == labels[:, None], (order > labels[:, None]) & first_takes_tie
    for reach in secure.flatten(1).T:  # the count changes only at these radii, and the diagonal supplies 0
        sure = secure > reach[:, None, None]
        fewest, most = sure.sum(2)[is_label][:, None], len(order) - 1 - sure.sum(1)
        radius = radius.where(((fewest + tie_won > most) | is_label).all(1), radius.minimum(reach))
    return radius


def nearest_mean_radius(spectra: Tensor, logs: Tensor, labels: Tensor, stage: Stage, epsilon: float) -> Tensor:
    """Within it (batch,), X stays nearest to its label's mean, in spite of the rounding of each distance.

    `logs` (batch, classes, n, n) are log(X^−½·M·X^−½) for each mean M, and `spectra` their ascending eigenvalues. The
    stage has a column for each mean. The Hessian of half a squared distance lies between 1 and (δ/2)·coth(δ/2), where δ
    is the spread of that spectrum. A distance t adds at most √2·t to δ.
    """
    rows = torch.arange(len(labels), device=labels.device)
    far = spectra.norm(dim=2)
    near, spread = far[rows, labels, None], (spectra[..., -1] - spectra[..., 0])[rows, labels, None]
    slope = 2 * (logs - logs[rows, labels, None]).norm(dim=(2, 3))
    is_label = torch.arange(far.shape[1], device=far.device) == labels[:, None]

    def hessian(gap: Tensor) -> Tensor:
        return torch.where(gap == 0, 1, gap / 2 / (gap / 2).tanh())

    def holds(reach: Tensor) -> Tensor:
        error = _displacement(stage, reach, epsilon) + relative_error(spectra.shape[2], epsilon) * (1 + far + reach)
        error = error + error[rows, labels, None]
        bend = (2 * hessian(spread) + hessian(spread + math.sqrt(2) * reach)) / 3 - 1  # convex, so below its chord
        by_curvature = far**2 - near**2 - slope * reach - bend * reach**2 > error * (far + near + 2 * reach)
        return (by_curvature | (far - near - 2 * reach > error) | is_label).all(1, keepdim=True)

    radius = torch.zeros_like(near)
    for halving in range(1, _HALVINGS):
        longer = radius + LARGEST_RADIUS / 2**halving
        radius = longer.where(holds(longer), radius)
    return radius[:, 0]


def covariance_size(epochs: Tensor, covariances: Tensor, epsilon: float) -> Tensor:
    """What the rounding of centred covariances (batch, n, n) of epochs is relative to, as in `Stage.size`.

    The error of a sum over time grows as the root of its length. An error in the mean enters squared.
    """
    time = epochs.shape[2]
    values, vectors = spd.eigh(covariances)
    floor = values.maximum(epsilon * values[:, -1:])
    offset = ((epochs.double().mean(2)[:, None] @ vectors)[:, 0].square() / floor).sum(1)
    return covariances.norm(dim=(1, 2)) * (max(1, math.sqrt(time) / 4) + epsilon * time / 16 * offset)


def less_rounding(radius: Tensor, stages: Sequence[Stage], epsilon: float) -> Tensor:
    """The part of an exact-arithmetic radius that is left once each stage's rounding has taken its share.

    That share grows with the ball, so smaller balls are tried.
    """
    radius = radius.clamp(max=LARGEST_RADIUS)
    reach = radius * torch.linspace(1 / _GRID, 1, _GRID, dtype=radius.dtype, device=radius.device)[:, None]
    left = reach - sum(_displacement(stage, reach, epsilon) for stage in stages)
    return left.amax(0).nan_to_num(0).clamp(min=0)


def _displacement(stage: Stage, reach: Tensor, epsilon: float) -> Tensor:
    """How far rounding moves a stage's matrix, anywhere within `reach`: an error E, by at most ‖E‖/(λmin − ‖E‖)."""
    share = BACKWARD_ERROR * epsilon * stage.size / stage.smallest * (stage.growth * reach).exp()
    return torch.where((share >= 0) & (share < 1), share / (1 - share), torch.inf)


def relative_error(order: int, epsilon: float) -> float:
    return _RELATIVE_ERROR * order * epsilon


def machine_epsilon(device: torch.device, *dtypes: torch.dtype) -> float:
    """Of the coarsest arithmetic that a model may use. Our own float64 sets a floor."""
    if device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32:
        return 2**-10
    return max(1e-14, *(torch.finfo(working_dtype(dtype)).eps for dtype in dtypes))
