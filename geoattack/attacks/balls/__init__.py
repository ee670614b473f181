"""Balls: where the input may go. A new geometry is a new ball, and every attack then works with it."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor

from geoattack.attacks.balls.base import Ball, State
from geoattack.attacks.balls.flat import Bounds, L2Ball, LinfBall
from geoattack.attacks.balls.hyperbolic import LorentzBall, PoincareBall
from geoattack.attacks.balls.spd import AffineInvariantBall, FrobeniusBall
from geoattack.attacks.inputs import require_choice

__all__ = ["NORMS", "Ball", "BoundsOption", "Norm", "State", "make_ball"]

NORMS = ("linf", "l2", "airm", "frobenius", "poincare", "lorentz")
Norm = str | Callable[[Tensor], Ball]
BoundsOption = Bounds | Literal["auto"] | None


def make_ball(norm: Norm, x: Tensor, bounds: BoundsOption = "auto", c: float = 1, reach: float = 0) -> Ball:
    """Check x, and put a ball round each sample. `reach` is the largest radius plus step that it will be asked for."""
    if callable(norm):
        return norm(x)
    require_choice("norm", norm, NORMS)
    if norm in ("linf", "l2"):
        return (LinfBall if norm == "linf" else L2Ball)(x, (0, 1) if bounds == "auto" else bounds)
    if bounds not in ("auto", None):
        raise ValueError(f'bounds apply to the norms "linf" and "l2", not to {norm!r}')
    if norm in ("poincare", "lorentz"):
        return (PoincareBall if norm == "poincare" else LorentzBall)(x, c)
    return AffineInvariantBall(x, reach) if norm == "airm" else FrobeniusBall(x)
