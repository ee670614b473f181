"""Formulas that between them use every feature of the row kernels, each beside the same thing in plain torch."""

import torch

from geoattack.kernels.rows.formula import Point, Row, Scalar, formula
from geoattack.kernels.rows.graph import dot, maximum, minimum, total, where

FUNCTIONS = ("sqrt", "exp", "expm1", "log", "log1p", "sinh", "cosh", "tanh", "asinh", "atanh")


@formula(float64=False)
def functions(x: Row) -> tuple[(Row,) * len(FUNCTIONS)]:
    return tuple(getattr(x, name)() for name in FUNCTIONS)


@formula(float64=False, parameters=("gain", "c"))
def chained(x: Row, gain: Row, size: Scalar, c: Scalar) -> tuple[Row, Scalar]:
    """Totals that depend on totals, with costly elements in between."""
    w = (gain * (x * size.tanh()).asinh()).sinh()
    norm = (c + dot(w, w)).sqrt()
    y = maximum((w / norm).exp(), 1.01)
    return y * total(y).log(), minimum(norm, 1.2)


def chained_in_torch(x, gain, size, c):
    w = (gain * (x * size.tanh()).asinh()).sinh()
    norm = (c + (w * w).sum(-1, keepdim=True)).sqrt()
    y = (w / norm).exp().clamp(min=1.01)
    return y * y.sum(-1, keepdim=True).log(), norm.clamp(max=1.2)


@formula()
def headed(x: Point, y: Point, c: Scalar) -> tuple[Point, Scalar]:
    (time, space), (_, other) = x, y
    inner = dot(space, other) - time * c
    return (inner.cosh(), inner * space + other / c), c


def headed_in_torch(x, y, c):
    inner = (x[..., 1:] * y[..., 1:]).sum(-1, keepdim=True) - x[..., :1] * c
    return torch.cat([inner.cosh(), inner * x[..., 1:] + y[..., 1:] / c], -1), c + 0 * inner


@formula()
def branched(x: Row) -> tuple[Row, Row, Scalar]:
    """Every untaken branch is singular at x = 0."""
    norm = dot(x, x).sqrt()
    nested = where(norm > 0, where(norm < 1, norm.atanh(), norm.log()), 0)
    return where(norm > 1e-8, norm.tanh() / norm, 1) * x, where((x > 0) & ~(x >= 1), x.log() * norm, x), nested
