"""The split of a shift into its parts along and across a representation."""

from torch import Tensor

from geoattack.kernels.rows.call import call
from geoattack.kernels.rows.formulas import radial


def radial_angular(h: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """Split `shift` into (v_rad, v_ang): its projection on `h`, and the rest.

    Vectors lie along the last axis and the other axes broadcast. Where h is 0, v_rad is 0. The arithmetic is float64,
    which covers every float32 input, and float64 norms from 1e-150 to 1e150.
    """
    v_rad, v_ang = call(radial.radial_angular, h, shift)
    return v_rad, v_ang
