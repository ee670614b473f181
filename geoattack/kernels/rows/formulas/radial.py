"""The split of a shift along and across a representation."""

from geoattack.kernels.rows.formula import Row, formula
from geoattack.kernels.rows.graph import dot, where


@formula()
def radial_angular(h: Row, shift: Row) -> tuple[Row, Row]:
    square = dot(h, h)
    radial = where(square <= 0, 0, dot(h, shift) / square) * h
    return radial, shift - radial
