"""The affine-invariant ball for models that take signals."""

import torch
from torch import Tensor

from geoattack.attacks.balls.base import Ball, State
from geoattack.attacks.balls.spd import AffineInvariantBall
from geoattack.geometry.spd import symmetric


def require_epochs(x: Tensor) -> None:
    if x.ndim < 3 or x.shape[-1] < 2:
        raise ValueError(f"with epochs=True, x must be (batch, ..., channels, time), not shape {tuple(x.shape)}")


def covariance(epochs: Tensor) -> Tensor:
    """The centred sample covariance, in float64."""
    centred = epochs.double() - epochs.double().mean(-1, keepdim=True)
    return centred @ centred.mT / (epochs.shape[-1] - 1)


class EpochBall(Ball):
    """Epochs (batch, ..., channels, time) whose covariance lies in the ball round the input's.

    With that covariance as LLᵀ, the spatial filter L·S^½·L⁺ turns it into L·S·Lᵀ. So the search is for S, in the ball
    round the identity, and the state is the filtered epoch followed by that ball's own state.
    """

    longest_step, widest = AffineInvariantBall.longest_step, AffineInvariantBall.widest

    def __init__(self, x: Tensor, reach: float) -> None:
        super().__init__(x)
        require_epochs(x)
        self.covariances = AffineInvariantBall(covariance(x), reach)
        self.covariances.rounding = torch.finfo(x.dtype).eps
        identity = torch.eye(x.shape[-2], dtype=self.dtype, device=x.device)
        self.relative = AffineInvariantBall(identity.expand(self.covariances.x.shape), reach)
        self.dtype = self.relative.dtype
        self.rows = self.covariances.rows.to(self.dtype)
        self.sources = (self.covariances.whiten @ x.double()).to(self.dtype)  # L⁺·x

    def origin(self) -> State:
        return self.x.to(self.dtype), *self.relative.origin()

    def advance(self, state: State, gradient: Tensor, size: Tensor, radius: Tensor | None) -> State:
        relative = self.relative.advance(state[1:], self._pull_back(state, gradient), size, radius)
        return self._filtered(relative, self.dtype), *relative

    def distance(self, point: Tensor) -> Tensor:
        return self.covariances.distance(covariance(point))

    def slope(self, state: State, gradient: Tensor) -> Tensor:
        return self.relative.slope(state[1:], self._pull_back(state, gradient))

    def reach(self, state: State) -> Tensor:
        return self.relative.reach(state[1:])

    def conditioning(self, gradient: Tensor) -> Tensor:
        whiten = self.covariances.whiten
        return self.covariances.conditioning(whiten.mT @ self._pull_back(self.origin(), gradient).double() @ whiten)

    def isotropic(self, noise: Tensor) -> Tensor:
        return self.covariances.upright_whiten.to(self.dtype).mT @ noise

    def _limit(self, radius: Tensor) -> Tensor:
        return self.covariances._limit(radius)

    def _exact(self, state: State) -> Tensor:
        return self._filtered(state[1:], torch.float64)

    def _eigen(self, relative: State) -> tuple[Tensor, Tensor]:
        """The eigenvalues of S^½, and its eigenvectors as rows: the steps leave both behind."""
        frame = relative[1] @ self.relative.factor
        gains = frame.norm(dim=-1)
        return gains, frame / gains[..., None]

    def _filtered(self, relative: State, dtype: torch.dtype) -> Tensor:
        gains, basis = (part.to(dtype) for part in self._eigen(relative))
        change = self.rows.to(dtype).mT @ (basis.mT * (gains - 1)[..., None, :]) @ basis
        return self.x.to(dtype) + change @ self.sources.to(dtype)

    def _pull_back(self, state: State, gradient: Tensor) -> Tensor:
        """From the gradient at the epoch to that at S, through the square root's divided differences."""
        gains, basis = self._eigen(state[1:])
        at_root = symmetric(self.rows @ (gradient.to(self.dtype) @ self.sources.mT))
        return basis.mT @ (basis @ at_root @ basis.mT / (gains[..., :, None] + gains[..., None, :])) @ basis
