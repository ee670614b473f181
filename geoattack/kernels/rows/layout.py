"""How the operands of one call lie in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from math import prod

Shape = tuple[int, ...]
Launch = Callable[..., None]  # takes a kernel's inputs and then its outputs


class Mode(IntEnum):
    """As in csrc/rows.cpp."""

    DENSE = 0  # an entry for each row, in the call's layout
    SHARED = 1  # one contiguous entry for all rows; as an output, their sum
    NUMBER = 2  # a Python number
    UNUSED = 3  # an output that nobody wants


@dataclass(frozen=True)
class Layout:
    """Every dense operand is a contiguous block (count / inner, length, inner), whatever its axes are called."""

    count: int  # of rows
    width: int  # of a row, without a point's head
    inner: int
    order: Shape  # the axes, outermost in memory first
    tensors: dict[str, tuple[Shape, Shape]]  # shape and strides by kind; "bare" is a scalar without a last axis


def length(kind: str, width: int) -> int:
    """The size of an operand's last axis."""
    return 1 if kind == "scalar" else width + int(kind == "point")


def dense_strides(shape: Shape, order: Shape) -> Shape:
    return tuple(prod(shape[later] for later in order[order.index(axis) + 1 :]) for axis in range(len(shape)))


def is_dense(shape: Shape, strides: Shape, order: Shape) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, dense_strides(shape, order), strict=True))


def choose_layout(batch: Shape, width: int, candidates: Sequence[tuple[Shape, Shape]]) -> Layout:
    """The layout of the first (shape, strides) that has all the rows with no gaps, or else the contiguous one."""
    order = tuple(range(len(batch) + 1))
    for shape, strides in candidates:
        if shape[:-1] == batch:
            by_stride = tuple(sorted(order, key=lambda axis: -strides[axis]))
            if is_dense(shape, strides, by_stride):
                order = order if is_dense(shape, strides, order) else by_stride
                break
    shapes = {kind: (*batch, length(kind, width)) for kind in ("scalar", "row", "point")}
    inner = prod(batch[axis] for axis in order[order.index(len(batch)) + 1 :])
    tensors = {kind: (shape, dense_strides(shape, order)) for kind, shape in shapes.items()}
    return Layout(prod(batch), width, inner, order, {**tensors, "bare": (batch, tensors["scalar"][1][:-1])})
