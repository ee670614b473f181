"""The inequalities behind the certificates, in float64. docs/evaluation.md derives them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geoattack.geometry import spd

BACKWARD_ERROR = 2
"""A product and a decomposition in floating point are taken to be exact for a matrix within this many epsilons of the
true one, relative to its Frobenius norm. LAPACK's practical bound is one."""
_RELATIVE_ERROR = 8  # epsilons for each row, that change every eigenvalue alike: loss of orthogonality, and sums
LARGEST_RADIUS = 20
_GRID = 32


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


def less_rounding(radius: Tensor, stages: Sequence[Stage], epsilon: float) -> Tensor:
    """The part of an exact-arithmetic radius that is left once each stage's rounding has taken its share.

    An error E in a matrix moves it by at most ‖E‖/(λmin − ‖E‖). That grows with the ball, so smaller balls are tried.
    """
    radius = radius.clamp(max=LARGEST_RADIUS)
    reach = radius[:, None] * torch.linspace(1 / _GRID, 1, _GRID, dtype=radius.dtype, device=radius.device)
    left = reach.clone()
    for size, smallest, growth in stages:
        share = (BACKWARD_ERROR * epsilon * size / smallest)[:, None] * (growth * reach).exp()
        left -= torch.where((share >= 0) & (share < 1), share / (1 - share), torch.inf)
    return left.amax(1).nan_to_num(0).clamp(min=0)


def relative_error(order: int, epsilon: float) -> float:
    return _RELATIVE_ERROR * order * epsilon
