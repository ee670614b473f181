"""Balls: where the input may go. A new geometry is a new ball, and every attack then works with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from geoattack.attacks.balls.base import Ball, State
from geoattack.attacks.balls.epochs import EpochBall
from geoattack.attacks.balls.flat import Bounds, L2Ball, LinfBall
from geoattack.attacks.balls.hyperbolic import LorentzBall, PoincareBall
from geoattack.attacks.balls.spd import AffineInvariantBall, FrobeniusBall
from geoattack.attacks.inputs import as_curvature, is_mne_epochs, require_choice

__all__ = ["NORMS", "Ball", "BoundsOption", "Norm", "State", "Threat"]

NORMS = ("linf", "l2", "airm", "frobenius", "poincare", "lorentz")
Norm = str | Callable[[Tensor], Ball]
BoundsOption = Bounds | Literal["auto"] | None


@dataclass(frozen=True)
class Threat:
    """What an attacker may do to the input, short of how much."""

    norm: Norm
    bounds: Bounds | None
    c: float
    epochs: bool

    @classmethod
    def of(cls, x: Any, norm: Norm, bounds: BoundsOption, c: Any, epochs: bool) -> "Threat":
        """From a user's options. MNE's Epochs are epochs by their type; a shape never decides it."""
        epochs = bool(epochs) or is_mne_epochs(x)
        if not callable(norm):
            require_choice("with epochs=True, norm" if epochs else "norm", norm, NORMS[:3] if epochs else NORMS)
            if norm in ("linf", "l2"):
                bounds = (None if epochs else (0, 1)) if bounds == "auto" else bounds
            elif bounds not in ("auto", None):
                raise ValueError(f'bounds apply to the norms "linf" and "l2", not to {norm!r}')
        return cls(norm, None if bounds == "auto" else bounds, as_curvature(c), epochs)

    def ball(self, x: Tensor, reach: float = 0) -> Ball:
        """Check x, and put a ball round each sample. `reach` is the largest radius plus step that will be asked."""
        match self.norm:
            case "linf" | "l2":
                return (LinfBall if self.norm == "linf" else L2Ball)(x, self.bounds)
            case "airm":
                return (EpochBall if self.epochs else AffineInvariantBall)(x, reach)
            case "frobenius":
                return FrobeniusBall(x)
            case str():
                return (PoincareBall if self.norm == "poincare" else LorentzBall)(x, self.c)
        return self.norm(x)
