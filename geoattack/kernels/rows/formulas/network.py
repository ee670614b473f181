"""The per-pixel arithmetic of a Poincaré ResNet.

Everything here has curvature −1: the network multiplies its tangent vectors by √c on the way in and divides on the way
out. Between a convolution and the next ReLU a point x of the ball is held on the hyperboloid, as its space coordinates
2x / (1 − ‖x‖²) and its *rise*, the time coordinate less 1. There the linear layer needs no projection, the midpoint is
a sum, and every later step is a linear combination of a few rows, whose weights follow from their inner products.

The clip is given twice: `longest` is the length of a tangent vector that reaches it, and `highest` its rise.
"""

from functools import reduce
from operator import add
from typing import NamedTuple

from geoattack.kernels.rows.formula import Row, Scalar, formula
from geoattack.kernels.rows.graph import Value, dot, lift, maximum, minimum, where

_FIXED = ("gain", "offset", "longest", "highest")
_STORED = ("midpoint", "midpoint_rise", "centre", "centre_rise", "stretch")

_Terms = list[tuple[Value, Value]]  # (weight, row)


class _Point(NamedTuple):
    rise: Value
    terms: _Terms  # the space coordinates are their sum


def _given(space: Value, rise: Value) -> _Point:
    return _Point(rise, [(lift(1), space)])


def _times(a: Value, b: Value) -> Value:
    return a if b is lift(1) else a * b


def _scaled(factor: Value, terms: _Terms) -> _Terms:
    return [(_times(factor, weight), row) for weight, row in terms]


def _sum(terms: _Terms) -> Value:
    return reduce(add, (weight * row for weight, row in terms))


def _inner(x: _Point, y: _Point) -> Value:
    return reduce(add, (_times(_times(dot(p, q), a), b) for a, p in x.terms for b, q in y.terms))


def _joint_rise(x: _Point, y: _Point) -> Value:
    """The product of the time coordinates, less 1."""
    return x.rise + y.rise + x.rise * y.rise


def _length(square: Value) -> Value:
    """A length that can be divided by. The shift is far below rounding in every ratio that uses it."""
    return (square + 1e-20).sqrt()


def _sinh_and_rise(distance: Value) -> tuple[Value, Value]:
    """sinh and cosh − 1 of a distance that is not negative."""
    grown = distance.expm1()
    rise = 0.5 * grown * (grown / (grown + 1))
    return grown - rise, rise


def _sinh_and_distance(rise: Value) -> tuple[Value, Value]:
    rise = maximum(rise, 1e-20)
    size = (rise * (rise + 2)).sqrt()
    return size, (rise + size).log1p()


def _clip(x: _Point, highest: Value) -> _Point:
    top = maximum(x.rise, highest)
    factor = (highest / top * ((highest + 2) / (top + 2))).sqrt()
    return _Point(minimum(x.rise, highest), _scaled(factor, x.terms))


def _exp0(tangent: Value, longest: Value) -> _Point:
    length = _length(dot(tangent, tangent))
    size, rise = _sinh_and_rise(2 * minimum(length, longest))
    return _Point(rise, [(size / length, tangent)])


def _log0(x: _Point, longest: Value | None = None) -> Value:
    size, distance = _sinh_and_distance(x.rise)
    length = 0.5 * distance if longest is None else minimum(0.5 * distance, longest)
    return _sum(_scaled(length / size, x.terms))


def _relu(tangent: Value) -> Value:
    return where(tangent <= 0, 0, tangent)


def _with_square(tangent: Value) -> tuple[Value, Value]:
    return tangent, dot(tangent, tangent)


def _mobius_add(x: _Point, y: _Point) -> _Point:
    inner = _inner(x, y)
    return _Point(_joint_rise(x, y) + inner, y.terms + _scaled(inner / (x.rise + 2) + y.rise + 1, x.terms))


def _linear(
    products: Value, square: Value, gain: Value, offset: Value, longest: Value, authors: Value | None = None
) -> _Point:
    """The unclipped output, from a patch's products with `linear_constants`' filters and its squared norm.

    Where `authors` is 1, the conformal factor is 2(1 − ‖x‖²) in place of 2 / (1 − ‖x‖²).
    """
    length = _length(square)
    size, rise = _sinh_and_rise(2 * minimum(length, longest))
    time = rise + 1
    if authors is not None:
        half = 1 / (rise + 2)  # (1 − ‖x‖²) / 2
        size, time = (1 - authors + authors * 4 * half * half) * size, (1 - authors) * time + authors * (4 * half - 1)
    side = size / length * products - time * offset
    sign = where(side < 0, -1, 1)
    grown = minimum(gain * (sign * side).asinh(), 35).expm1()  # far past the clip, and the square still fits float32
    w = sign * grown * (0.5 * grown + 1) / (grown + 1)  # sinh, as a quotient, which kernels keep between sweeps
    ww = dot(w, w)
    return _given(w, ww / (1 + (1 + ww).sqrt()))


def _separation(x: _Point, y: _Point) -> Value:
    """cosh(distance) − 1."""
    return _joint_rise(x, y) - _inner(x, y)


def _normalise(x: _Point, start: _Point, end: _Point, stretch: Value) -> _Point:
    """Log at `start`, parallel transport to `end`, scaling and exp there, unclipped."""
    away, gap = _separation(x, start), _separation(start, end)
    size, distance = _sinh_and_distance(away)
    new_size, new_away = _sinh_and_rise(minimum(stretch * distance, 30))  # far past the clip
    # x − (1 + away)·start is tangent at the start. Transport adds turn·(start + end).
    turn = (away + gap + away * gap - _separation(x, end)) / (gap + 2)
    scale = new_size / size
    at_start, at_end = scale * (turn - away - 1), scale * turn + new_away + 1
    rise = scale * (x.rise - away + 2 * turn) + new_away + at_start * start.rise + at_end * end.rise
    return _Point(rise, _scaled(scale, x.terms) + _scaled(at_start, start.terms) + _scaled(at_end, end.terms))


def _residual_relu(branch: _Point, shortcut: Value, longest: Value) -> Value:
    return _relu(_log0(_mobius_add(branch, _exp0(shortcut, longest))))


# Arithmetic on parameters and statistics, done once for a layer. `root` is √c.


@formula()
def linear_constants(normal: Row, bias: Scalar, root: Scalar, beta: Scalar) -> tuple[Row, Scalar, Scalar]:
    """One output channel's filter, gain and offset."""
    size = maximum(dot(normal, normal), 1e-30).sqrt()
    shift = 2 * root * bias
    return beta * shift.cosh() / size * normal, 2 * size, shift.sinh()


@formula()
def norm_point(tangent: Row, root: Scalar, longest: Scalar) -> tuple[Row, Scalar]:
    x = _exp0(root * tangent, longest)
    return _sum(x.terms), x.rise


@formula()
def norm_midpoint(space_sum: Row, rise_sum: Scalar, count: Scalar, root: Scalar) -> tuple[Row, Scalar, Row]:
    """The midpoint, and for the running average its tangent vector at curvature −c."""
    klein = space_sum / (rise_sum + count)
    square = dot(klein, klein)
    room = maximum(1 - square, 1e-12).sqrt()
    x = _Point(square / (room * (1 + room)), [(1 / room, klein)])
    return _sum(x.terms), x.rise, _log0(x) / root


# A convolution's output, alone.


@formula(float64=False, parameters=("gain", "offset", "longest", "authors"))
def linear_tangent(products: Row, square: Scalar, gain: Row, offset: Row, longest: Scalar, authors: Scalar) -> Row:
    return _log0(_linear(products, square, gain, offset, longest, authors), longest)


@formula(float64=False, parameters=(*_FIXED, "authors"))
def linear_point(
    products: Row, square: Scalar, gain: Row, offset: Row, longest: Scalar, authors: Scalar, highest: Scalar
) -> tuple[Row, Scalar]:
    x = _clip(_linear(products, square, gain, offset, longest, authors), highest)
    return _sum(x.terms), x.rise


# Batch norm with the batch's statistics, and what follows it. A second output is the first's squared norm.


@formula(float64=False)
def norm_squared_distance(space: Row, rise: Scalar, midpoint: Row, midpoint_rise: Scalar) -> Scalar:
    _, distance = _sinh_and_distance(_separation(_given(space, rise), _given(midpoint, midpoint_rise)))
    return distance * distance


@formula(float64=False)
def norm_relu(
    space: Row, rise: Scalar, longest: Scalar,
    midpoint: Row, midpoint_rise: Scalar, centre: Row, centre_rise: Scalar, stretch: Scalar,
) -> tuple[Row, Scalar]:  # fmt: skip
    x = _normalise(_given(space, rise), _given(midpoint, midpoint_rise), _given(centre, centre_rise), stretch)
    return _with_square(_relu(_log0(x, longest)))


@formula(float64=False)
def norm_residual(
    space: Row, rise: Scalar, longest: Scalar,
    midpoint: Row, midpoint_rise: Scalar, centre: Row, centre_rise: Scalar, stretch: Scalar,
    highest: Scalar, shortcut: Row,
) -> tuple[Row, Scalar]:  # fmt: skip
    x = _normalise(_given(space, rise), _given(midpoint, midpoint_rise), _given(centre, centre_rise), stretch)
    return _with_square(_residual_relu(_clip(x, highest), shortcut, longest))


@formula(float64=False)
def norm_tangent(
    space: Row, rise: Scalar, longest: Scalar,
    midpoint: Row, midpoint_rise: Scalar, centre: Row, centre_rise: Scalar, stretch: Scalar,
) -> Row:  # fmt: skip
    x = _normalise(_given(space, rise), _given(midpoint, midpoint_rise), _given(centre, centre_rise), stretch)
    return _log0(x, longest)


@formula(float64=False)
def tangent_residual(branch: Row, shortcut: Row, longest: Scalar) -> Row:
    return _residual_relu(_exp0(branch, longest), shortcut, longest)


@formula(float64=False)
def squared_norm(tangent: Row) -> Scalar:
    return dot(tangent, tangent)


# With stored statistics, everything from one convolution to the next.


@formula(float64=False, parameters=_FIXED + _STORED)
def linear_norm_relu(
    products: Row, square: Scalar, gain: Row, offset: Row, longest: Scalar, highest: Scalar,
    midpoint: Row, midpoint_rise: Scalar, centre: Row, centre_rise: Scalar, stretch: Scalar,
) -> tuple[Row, Scalar]:  # fmt: skip
    x = _clip(_linear(products, square, gain, offset, longest), highest)
    x = _normalise(x, _given(midpoint, midpoint_rise), _given(centre, centre_rise), stretch)
    return _with_square(_relu(_log0(x, longest)))


@formula(float64=False, parameters=_FIXED + _STORED)
def linear_norm_residual(
    products: Row, square: Scalar, gain: Row, offset: Row, longest: Scalar, highest: Scalar,
    midpoint: Row, midpoint_rise: Scalar, centre: Row, centre_rise: Scalar, stretch: Scalar, shortcut: Row,
) -> tuple[Row, Scalar]:  # fmt: skip
    x = _clip(_linear(products, square, gain, offset, longest), highest)
    x = _normalise(x, _given(midpoint, midpoint_rise), _given(centre, centre_rise), stretch)
    return _with_square(_residual_relu(_clip(x, highest), shortcut, longest))
