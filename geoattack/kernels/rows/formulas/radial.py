"""The split of a shift along and across a representation."""

from geoattack.kernels.rows.formula import Row, Scalar, formula
from geoattack.kernels.rows.graph import Value, dot, where


def _radial(h: Value, shift: Value) -> Value:
    square = dot(h, h)
    return where(square <= 0, 0, dot(h, shift) / square) * h


@formula()
def radial_angular(h: Row, shift: Row) -> tuple[Row, Row]:
    radial = _radial(h, shift)
    return radial, shift - radial


@formula(differentiable=False)
def angular_shift(h: Row, start: Row, end: Row, limit: Scalar) -> tuple[Row, Scalar]:
    """The angular part of end − start, and 1; or zeros where that is within `limit` times ‖h‖ + ‖end − start‖."""
    shift = end - start
    angular = shift - _radial(h, shift)
    clear = dot(angular, angular).sqrt() > limit * (dot(h, h).sqrt() + dot(shift, shift).sqrt())
    return where(clear, angular, 0), where(clear, 1, 0)
