"""Generates and launches the Triton kernels of the row-wise formulas."""

import linecache
import struct
from functools import cache, partial
from typing import Any

import torch
import triton
import triton.language as tl

from geoattack.kernels.rows.formula import Formula
from geoattack.kernels.rows.layout import Launch, Layout, Mode
from geoattack.kernels.rows.print_triton import kernel_source
from geoattack.kernels.rows.program import program

_BLOCK = 512  # elements that a program holds at a time, unless one row is longer
_LONGEST_BLOCK = 1024


# libdevice has these two, but the interpreter cannot call it. In each, the rounding error of u cancels in the ratio.
@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    u = tl.exp(x)
    return tl.where(u == 1, x, tl.where(tl.abs(x) < 1, (u - 1) * (x / tl.log(u)), u - 1))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    u = 1 + x
    return tl.where(u == 1, x, tl.log(u) * tl.where(x < 1, x / (u - 1), 1.0))


def launcher(formula: Formula, wanted: tuple[int, ...] | None, layout: Layout, modes: tuple[Mode, ...]) -> Launch:
    """A function that fills the outputs, which follow the inputs. `wanted` chooses the kernel, as in `program`."""
    strided = layout.inner > 1
    rows, columns = block_shape(layout.width, strided)
    programs = -(-layout.count // rows)
    first_output = len(modes) - len(formula.output_kinds if wanted is None else wanted)
    numbers = [i for i, mode in enumerate(modes) if mode == Mode.NUMBER]
    summed = [i for i in range(first_output, len(modes)) if modes[i] == Mode.SHARED]
    in_precision = cache(partial(kernel, formula, wanted, modes, strided))
    # Four elements for each thread: more would spill registers. So would the assembler's own guess at a limit.
    options = {
        "WIDTH": layout.width,
        "ROWS": rows,
        "COLUMNS": columns,
        "num_warps": rows * columns // 128,
        "maxnreg": 255,
    }

    def launch(*operands: Any) -> None:
        last, arguments = operands[-1], list(operands)
        compute = torch.float64 if formula.float64 else last.dtype
        for i in numbers:
            arguments[i] = _bits(operands[i])
        for i in summed:
            arguments[i] = last.new_empty((programs, *operands[i].shape), dtype=compute)
        with torch.cuda.device_of(last):
            in_precision(compute == torch.float64)[(programs,)](*arguments, layout.count, layout.inner, **options)
        for i in summed:
            operands[i].copy_(arguments[i].sum(0))

    return launch


def block_shape(width: int, strided: bool) -> tuple[int, int]:
    """A program's rows and columns. Strided rows are taken 16 or more at a time, to fill memory transactions."""
    columns = min(1 << (width - 1).bit_length(), _LONGEST_BLOCK // 16 if strided else _LONGEST_BLOCK)
    return max(_BLOCK // columns, 16 if strided else 1), columns


@cache
def kernel(
    formula: Formula, wanted: tuple[int, ...] | None, modes: tuple[Mode, ...], strided: bool, float64: bool
) -> triton.JITFunction:
    name = f"{formula.name}_{'forward' if wanted is None else 'backward'}"
    source = kernel_source(name, program(formula, wanted), modes, strided, float64)
    file = f"<{name} {hash(source):x}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # Triton reads the source back
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "expm1": expm1, "log1p": log1p}
    exec(compile(source, file, "exec"), scope)
    numbers = [f"a{i}" for i, mode in enumerate(modes) if mode == Mode.NUMBER]
    return triton.jit(scope[name], do_not_specialize=["count", "inner", *numbers])


def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]
