"""Prints a program as the source of a Triton kernel, for one arrangement of its operands."""

from collections.abc import Sequence

from geoattack.kernels.rows.formula import PARTS, variables
from geoattack.kernels.rows.graph import Value, ordered
from geoattack.kernels.rows.layout import Mode
from geoattack.kernels.rows.program import OPERATORS, Program

_FORMS = {
    **OPERATORS,
    "where": "tl.where({}, {}, {})",
    "spread": "{}",
    "expm1": "expm1({})",
    "log1p": "log1p({})",
    **{name: f"tl.{name}({{}})" for name in ("abs", "sqrt", "exp", "log")},
}


def kernel_source(name: str, program: Program, modes: Sequence[Mode], strided: bool, float64: bool) -> str:
    """A function of (a0, a1, ..., count, inner, WIDTH, ROWS, COLUMNS): the inputs, then the outputs, then the sizes.

    A program takes ROWS rows, COLUMNS elements at a time. If one block holds the row, the compiler drops the loops and
    merges what the sweeps have in common. A shared output gets one partial sum from each program.
    """
    return _Printer(program, modes, strided, "tl.float64" if float64 else "tl.float32").function(name)


class _Printer:
    def __init__(self, program: Program, modes: Sequence[Mode], strided: bool, dtype: str) -> None:
        self.program, self.modes, self.strided, self.dtype = program, modes, strided, dtype
        self.kinds = program.input_kinds + program.output_kinds
        self.names = {value: f"v{i}" for i, value in enumerate(ordered(program.outputs))}
        operands = [i for i, kind in enumerate(self.kinds) for _ in PARTS[kind]]
        inputs = variables(program.input_kinds)
        self.sources = dict(zip(inputs, operands, strict=False))
        self.results = list(zip(program.outputs, operands[len(inputs) :], strict=True))
        # A block's last axis is the one that is contiguous in memory.
        self.row_axis, self.column_axis = (1, 0) if strided else (0, 1)

    def function(self, name: str) -> str:
        lines = [
            "program = tl.program_id(0).to(tl.int64)",
            f"row = program * ROWS + tl.expand_dims(tl.arange(0, ROWS), {self.column_axis})",
            "row_mask = row < count",
            "origin = tl.zeros((1, 1), tl.int32)",
        ]
        if self.strided:
            lines += ["outer = row // inner", "within = row - outer * inner"]
        lines += [self._define(x) for x in self.names if not x.is_row and not x.args]
        lines += map(self._define, self.program.uniform)
        for scalars, targets in zip(self.program.scalars, self.program.sweeps, strict=True):
            lines += map(self._define, scalars)
            lines += self._sweep(targets) if targets else []
        lines += [self._store(x, operand) for x, operand in self.results if not x.is_row]
        operands = ", ".join(f"a{i}: tl.int64" if m == Mode.NUMBER else f"a{i}" for i, m in enumerate(self.modes))
        sizes = "count: tl.int64, inner: tl.int64, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr"
        return "\n    ".join([f"def {name}({operands}, {sizes}):", *lines]) + "\n"

    def _sweep(self, targets: list[Value]) -> list[str]:
        totals = {self.names[x]: self.names[x.args[0]] for x in targets if not x.is_row}
        elements = ordered((x if x.is_row else x.args[0] for x in targets), lambda x: x.is_row)
        body = [
            f"column = start + tl.expand_dims(tl.arange(0, COLUMNS), {self.row_axis}).to(tl.int64)",
            "column_mask = column < WIDTH",
            "mask = row_mask & column_mask",
            *(self._define(x) for x in elements if x.is_row),
            *(f"{total}_terms += tl.where(column_mask, {term}, 0.0)" for total, term in totals.items()),
            *(self._store(x, operand) for x, operand in self.results if x.is_row and x in targets),
        ]
        block = "(COLUMNS, ROWS)" if self.strided else "(ROWS, COLUMNS)"
        return [
            *(f"{total}_terms = tl.zeros({block}, {self.dtype})" for total in totals),
            "for start in range(0, WIDTH, COLUMNS):",
            *("    " + line for line in body),
            *(f"{total} = tl.sum({total}_terms, {self.column_axis}, keep_dims=True)" for total in totals),
        ]

    def _define(self, x: Value) -> str:
        if x.op == "constant":
            expression = f"tl.full((1, 1), float('{x.number!r}'), {self.dtype})"
        elif x.op == "input":
            expression = f"{self._load(self.sources[x], x.is_row)}.to({self.dtype})"
        else:
            expression = _FORMS[x.op].format(*map(self.names.get, x.args))
        return f"{self.names[x]} = {expression}"

    def _place(self, operand: int, is_row: bool) -> tuple[str, str]:
        """The length of an operand's last axis, and where one of its parts lies on that axis."""
        length = {"scalar": "1", "row": "WIDTH", "point": "(WIDTH + 1)"}[self.kinds[operand]]
        return length, "origin" if not is_row else "(column + 1)" if self.kinds[operand] == "point" else "column"

    def _dense(self, operand: int, is_row: bool) -> tuple[str, str]:
        length, column = self._place(operand, is_row)
        offset = f"(outer * {length} + {column}) * inner + within" if self.strided else f"row * {length} + {column}"
        return f"a{operand} + ({offset})", "mask" if is_row else "row_mask"

    def _load(self, operand: int, is_row: bool) -> str:
        if self.modes[operand] == Mode.NUMBER:  # it arrives as bits, because Triton would round a float to float32
            return f"(origin.to(tl.int64) + a{operand}).to(tl.float64, bitcast=True)"
        if self.modes[operand] == Mode.DENSE:
            return "tl.load({}, {}, 0.0)".format(*self._dense(operand, is_row))
        return f"tl.load(a{operand} + {self._place(operand, is_row)[1]}{', column_mask, 0.0' if is_row else ''})"

    def _store(self, x: Value, operand: int) -> str:
        if self.modes[operand] == Mode.DENSE:
            address, mask = self._dense(operand, x.is_row)
            return f"tl.store({address}, {self.names[x]}, {mask})"
        length, column = self._place(operand, x.is_row)
        mask, column_mask = ("mask", ", column_mask") if x.is_row else ("row_mask", "")
        partial = f"tl.sum(tl.where({mask}, {self.names[x]}, 0.0), {self.row_axis}, keep_dims=True)"
        return f"tl.store(a{operand} + program * {length} + {column}, {partial}{column_mask})"
