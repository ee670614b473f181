"""Factors a covariance on its own range, whatever its unit and rank."""

from typing import NamedTuple

import torch
from torch import Tensor

from geoattack.geometry.spectral import decompose

NULL = 5e-7
"""At a unit diagonal, an eigenvalue below this share of the largest is null. In real EEG, true ones go down to 6e-6
and null ones reach 1e-7, of either sign. It holds for float64 too, since such files often hold float32 results."""


class Factor(NamedTuple):
    """x ≈ rowsᵀ·rows, and whiten·x·whitenᵀ is the identity on the range. Null directions are zero rows of both."""

    rows: Tensor  # (batch, n, n)
    whiten: Tensor  # (batch, n, n)
    live: Tensor  # (batch, n) bool
    spectrum: Tensor  # (batch, n): the ascending eigenvalues at a unit diagonal, over the largest


def channel_scales(x: Tensor) -> Tensor:
    """The root of each diagonal entry (batch, n). A flat channel borrows the largest."""
    diagonal = x.diagonal(dim1=1, dim2=2)
    largest = x.abs().amax((1, 2))[:, None]
    return torch.where(diagonal > 0, diagonal, torch.where(largest > 0, largest, 1)).sqrt()


def factorise(x: Tensor) -> Factor:
    """Factor symmetric float64 matrices (batch, n, n)."""
    scales = channel_scales(x)
    values, vectors = decompose(x / scales[:, :, None] / scales[:, None, :])
    spectrum = values / values.abs().amax(1, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
    live = spectrum > NULL
    basis = vectors.mT * (live[:, :, None] & (x.diagonal(dim1=1, dim2=2) > 0)[:, None, :])
    roots = values.where(live, 1).sqrt()[:, :, None]
    return Factor(basis * roots * scales[:, None, :], basis / roots / scales[:, None, :], live, spectrum)
