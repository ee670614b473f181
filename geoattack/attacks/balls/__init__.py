"""Balls: where the input may go. A new geometry is a new ball, and every attack then works with it."""

from typing import Literal

from torch import Tensor

from geoattack.attacks.balls.base import Ball, State
from geoattack.attacks.balls.flat import Bounds, L2Ball, LinfBall
from geoattack.attacks.balls.spd import AffineInvariantBall, FrobeniusBall
from geoattack.attacks.inputs import require_choice

__all__ = ["NORMS", "Ball", "BoundsOption", "State", "make_ball"]

NORMS = ("linf", "l2", "airm", "frobenius")
BoundsOption = Bounds | Literal["auto"] | None


def make_ball(norm: str, x: Tensor, bounds: BoundsOption = "auto", reach: float = 0) -> Ball:
    """Check x, and put a ball round each sample. `reach` is the largest radius plus step that it will be asked for."""
    require_choice("norm", norm, NORMS)
    if norm in ("linf", "l2"):
        return (LinfBall if norm == "linf" else L2Ball)(x, (0, 1) if bounds == "auto" else bounds)
    if bounds not in ("auto", None):
        raise ValueError(f'bounds apply to the norms "linf" and "l2", not to {norm!r}')
    return AffineInvariantBall(x, reach) if norm == "airm" else FrobeniusBall(x)
