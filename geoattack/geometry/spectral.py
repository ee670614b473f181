"""The symmetric eigendecomposition, and functions U·f(λ)·Uᵀ with one divided-difference backward."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geoattack.kernels.dispatch import backend, select
from geoattack.kernels.precision import without_autocast, working_dtype


class Spectral(NamedTuple):
    """A scalar function and its derivative, both on float64 eigenvalues (batch, n)."""

    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]


def as_batch(x: Tensor) -> Tensor:
    """(..., n, n) as the (batch, n, n), float32 or better, that the kernels take."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2] or not x.shape[-1]:
        raise ValueError(f"expected square matrices (..., n, n), not shape {tuple(x.shape)}")
    if x.dtype not in (torch.float32, torch.float64):
        if not x.is_floating_point():
            raise ValueError(f"expected real floating-point matrices, not {x.dtype}")
        x = x.to(working_dtype(x.dtype))
    return x if x.ndim == 3 else x.reshape(-1, *x.shape[-2:])


def decompose(x: Tensor, max_skew: float | None = None) -> tuple[Tensor, Tensor]:
    """Differentiable eigenvalues and eigenvectors of a batch; see the kernels' `eigh` for `max_skew`."""
    if x.requires_grad and torch.is_grad_enabled():
        return _Eigh.apply(x, max_skew)
    return select("spd", x, x.shape[-1]).eigh(x, max_skew)


def eigenvalues(x: Tensor, max_skew: float | None = None) -> Tensor:
    """The eigenvalues of `decompose`, which cost less where no gradient is needed."""
    if x.requires_grad and torch.is_grad_enabled():
        return _Eigh.apply(x, max_skew)[0]
    return select("spd", x, x.shape[-1]).eigvalsh(x, max_skew)


def apply_spectral(x: Tensor, function: Spectral, max_skew: float = torch.inf) -> Tensor:
    """A function of the symmetric part of each matrix in a batch. Nothing is checked: a bad matrix gives NaN."""
    if x.requires_grad and torch.is_grad_enabled():
        return _Apply.apply(x, function, max_skew)
    kernels = select("spd", x, x.shape[-1])
    values, vectors = kernels.eigh(x, max_skew)
    return kernels.compose(vectors, function.value(values.double()))


def congruence(x: Tensor, w: Tensor) -> Tensor:
    """wᵀ·x·w for a batch x and one w (n, k) of its dtype. Differentiable."""
    if torch.is_grad_enabled() and (x.requires_grad or w.requires_grad):
        return _Congruence.apply(x, w)
    return select("spd", x, max(w.shape)).congruence(x, w)


class _Congruence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor) -> Tensor:
        ctx.save_for_backward(x if w.requires_grad else None, w)
        return congruence(x, w).detach()

    @staticmethod
    @without_autocast
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, w = ctx.saved_tensors
        d_x = congruence(gradient, w.T) if ctx.needs_input_grad[0] else None
        return d_x, (x @ w @ gradient.mT + x.mT @ w @ gradient).sum(0) if ctx.needs_input_grad[1] else None


class _Eigh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, max_skew: float | None) -> tuple[Tensor, Tensor]:
        # Detached, because autograd forbids editing a view made in here, and callers of torch's eigh may edit theirs.
        values, vectors = (t.detach() for t in select("spd", x, x.shape[-1]).eigh(x, max_skew))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(values, vectors)
        return values, vectors

    @staticmethod
    @without_autocast
    def backward(ctx: Any, d_values: Tensor | None, d_vectors: Tensor | None) -> tuple[Tensor | None, None]:
        values, vectors = ctx.saved_tensors
        if d_vectors is None:
            return None if d_values is None else (vectors * d_values[:, None, :]) @ vectors.mT, None
        # Within an eigenspace the basis is arbitrary, so a rotation there gets no gradient.
        gaps = values[:, None, :] - values[:, :, None]
        turn = vectors.mT @ d_vectors
        inner = (turn - turn.mT) / torch.where(gaps == 0, torch.inf, 2 * gaps)
        if d_values is not None:
            inner = inner + torch.diag_embed(d_values)
        return vectors @ inner @ vectors.mT, None


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Spectral, max_skew: float) -> Tensor:
        ctx.kernels, ctx.function = select("spd", x, x.shape[-1]), function
        values, vectors = ctx.kernels.eigh(x, max_skew)
        values = values.double()
        mapped = function.value(values)
        ctx.save_for_backward(x, vectors, values, mapped)
        return ctx.kernels.compose(vectors, mapped)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, vectors, values, mapped = ctx.saved_tensors
        kernels = ctx.kernels
        if torch.is_grad_enabled():  # a second derivative is wanted, so torch must see every step
            with backend("torch"):
                kernels = select("spd", x)
            values, vectors = torch.linalg.eigh((x + x.mT) / 2)
            values = values.double()
            mapped = ctx.function.value(values)
        return kernels.compose_backward(vectors, values, mapped, ctx.function.slope(values), gradient), None, None
