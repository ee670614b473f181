"""Launches the C++ kernels that the build generated from the row-wise formulas."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from geoattack.kernels.native_ops.library import library
from geoattack.kernels.rows.formula import Formula
from geoattack.kernels.rows.layout import Layout, Mode
from geoattack.kernels.rows.print_cpp import backward_variants, kernel_source


def launch(
    formula: Formula, wanted: tuple[int, ...] | None, layout: Layout, operands: Sequence[Any], modes: tuple[Mode, ...]
) -> None:
    """Fill the outputs, which follow the inputs in `operands`. `wanted` chooses the kernel, as in `program`."""
    kernel, codes, by_value, unused = _prepare(formula, wanted, modes)
    arguments = [
        (x.item() if isinstance(x, torch.Tensor) else x) if number else x.data_ptr()
        for x, number in zip(operands, by_value, strict=True)
    ]
    for position in unused:
        arguments.insert(position, 0)
    is_double = operands[-1].dtype is torch.float64
    library().rows(
        kernel, arguments, codes, layout.count, layout.width, layout.inner, is_double, torch.get_num_threads()
    )


@cache
def _prepare(
    formula: Formula, wanted: tuple[int, ...] | None, modes: tuple[Mode, ...]
) -> tuple[int, bytes, list[bool], list[int]]:
    """The kernel's address, its operands' modes, which are passed as numbers, and where its unwanted outputs are."""
    shared_scalars = [i for i, kind in enumerate(formula.input_kinds) if kind == "scalar" and modes[i] == Mode.SHARED]
    codes = [Mode.NUMBER if i in shared_scalars else mode for i, mode in enumerate(modes)]
    by_value = [mode == Mode.NUMBER for mode in codes]
    built, unused = None, []
    if wanted is not None:
        built = next(variant for variant in backward_variants(formula) if set(wanted) <= set(variant))
        unused = [position for position, i in enumerate(built, len(modes) - len(wanted)) if i not in wanted]
    for position in unused:
        codes.insert(position, Mode.UNUSED)
    return _address(formula, built), bytes(codes), by_value, unused


@cache
def _address(formula: Formula, wanted: tuple[int, ...] | None) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.in_dll(_symbols(), kernel_source(formula, wanted)[0]))
    except ValueError:
        raise RuntimeError(
            f"the C++ kernels were built from another version of the formula {formula.name}: install geoattack again"
        ) from None


def _symbols() -> ctypes.CDLL:
    return ctypes.CDLL(library().__file__)
