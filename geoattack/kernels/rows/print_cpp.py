"""Prints programs for csrc/rows.h. The build runs `python -m geoattack.kernels.rows.print_cpp MODULE FILE`."""

import sys
from hashlib import sha256
from pathlib import Path

from geoattack.kernels.rows.formula import Formula, formulas_in, variables
from geoattack.kernels.rows.graph import Value, ordered
from geoattack.kernels.rows.program import OPERATORS, Program, program, scalar_parameters

_FORMS = {
    **OPERATORS,
    "where": "where({}, {}, {})",
    "spread": "{}",
    "abs": "abs({})",
    "sqrt": "sqrt({})",
}
_COSTLY = ("div", "sqrt")
# Each runs over the whole tile in a loop of its own. Inlined, they make chains too long for the processor to overlap.
_MAPPED = ("exp", "expm1", "log", "log1p")


def backward_variants(formula: Formula) -> list[tuple[int, ...]]:
    """The sets of inputs for which a backward kernel is built, smallest first."""
    if not formula.differentiable:
        return []
    every = tuple(range(len(formula.input_kinds)))
    return list(dict.fromkeys([tuple(i for i in every if i not in formula.parameters), every]))


def kernel_source(formula: Formula, wanted: tuple[int, ...] | None) -> tuple[str, str]:
    """A kernel's exported symbol and its source. The symbol ends in a hash of the code, so a stale build lacks it."""
    printer = _Printer(program(formula, wanted, _MAPPED))
    body = printer.struct(formula.float64, scalar_parameters(formula))
    symbol = f"rows_{formula.name}_{sha256(body.encode()).hexdigest()[:16]}"
    return symbol, f"namespace {{\nstruct {symbol}_code {{\n{body}\n}};\n}}\nEXPORT_KERNEL({symbol}, {symbol}_code);\n"


def module_source(formulas: list[Formula]) -> str:
    kernels = [kernel_source(each, wanted)[1] for each in formulas for wanted in [None, *backward_variants(each)]]
    return "\n".join(['#include "rows.h"', "namespace geoattack::rows {", *kernels, "}", ""])


class _Printer:
    """Sections hand scalars on in slots, and rows in streams. Inputs come first in each, then outputs."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.names = {value: f"v{i}" for i, value in enumerate(ordered(program.outputs))}
        inputs = variables(program.input_kinds)
        self.streams = [x for x in inputs if x.is_row]
        self.output_streams = list(enumerate((x for x in program.outputs if x.is_row), len(self.streams)))
        scalar_inputs = [x for x in inputs if not x.is_row]
        self.output_slots = list(enumerate((x for x in program.outputs if not x.is_row), len(scalar_inputs)))
        self.slots = {x: i for i, x in enumerate(scalar_inputs)}

        # A sweep recomputes cheap row values, and reads back the costly ones that an earlier stage kept.
        self.elements: list[list[Value]] = []
        self.first_sweep: dict[Value, int] = {}
        self.kept: dict[Value, int] = {}
        for k, (targets, mapped) in enumerate(zip(program.sweeps, program.mapped, strict=True)):
            roots = [x if x.is_row else x.args[0] for x in targets] + [x.args[0] for x in mapped if x.is_row]
            values = ordered(roots, lambda x: x.is_row and x not in self.first_sweep)
            self.elements.append(values)
            for x in values:
                if x in self.first_sweep:
                    self.kept.setdefault(x, len(self.kept))
                elif x.is_row and x.op in _COSTLY:
                    self.first_sweep[x] = k
            self.first_sweep |= {x: k for x in mapped if x.is_row}

        handed_on = [x for values in [*program.sweeps, *program.mapped, *self.elements] for x in values]
        handed_on += [x.args[0] for values in program.mapped for x in values if x.args[0] in program.uniform]
        handed_on += [x for values in program.scalars for user in values for x in user.args if x not in values]
        for x in handed_on:
            if not x.is_row and x.op != "constant":
                self.slots.setdefault(x, len(self.slots) + len(self.output_slots))

    def struct(self, float64: bool, parameters: list[int]) -> str:
        unread = sum(1 << slot for x, slot in self.slots.items() if x not in self.names)
        inputs, outputs = ("".join(k[0] for k in ks) for ks in (self.program.input_kinds, self.program.output_kinds))
        lines = [
            f'static constexpr Signature kSignature{{"{inputs}", "{outputs}", {str(float64).lower()}, '
            f"{len(self.slots) + len(self.output_slots)}, {len(self.kept)}, {len(self.names)}, "
            f"{unread}, {sum(1 << i for i in parameters)}}};"
        ]
        calls = []
        if uniform := self.program.uniform:
            lines += self._scalar_section("uniform", uniform, [(i, x) for i, x in self.output_slots if x in uniform])
            calls.append("if (!tile.has_uniform) uniform<typename Sweep::Number>(tile);")
        for k, (scalars, targets) in enumerate(zip(self.program.scalars, self.program.sweeps, strict=True)):
            last = k == len(self.program.sweeps) - 1
            results = [(slot, x) for slot, x in self.output_slots if x in scalars or (last and self._is_given(x))]
            results += [(self.slots[x], x.args[0]) for x in self.program.mapped[k] if not x.is_row]
            if scalars or results:
                lines += self._scalar_section(f"scalars{k}", scalars, results)
                calls.append(f"scalars{k}<typename Sweep::Number>(tile);")
            if self.elements[k]:
                lines += self._sweep_section(k, targets)
                calls.append(f"sweep{k}<Sweep>(tile);")
            for x in self.program.mapped[k]:
                place = f"kept, {self.kept[x]}, tile.width" if x.is_row else f"slots, {self.slots[x]}, 1"
                calls.append(f"map<typename Sweep::Number, {x.op}>(tile, tile.{place});")
        return "\n".join([*lines, "template <class Sweep> static void run(const Tile& tile) {", *calls, "}"])

    @staticmethod
    def _is_given(x: Value) -> bool:
        return x.op in ("input", "constant", "total", *_MAPPED)

    def _define(self, x: Value, expression: str = "") -> str:
        return f"  const P {self.names[x]} = {expression or _FORMS[x.op].format(*map(self.names.get, x.args))};"

    def _fetch(self, x: Value) -> str:
        if x.op == "constant":
            return self._define(x, f"P({repr(x.number).replace('inf', 'INFINITY').replace('nan', 'NAN')})")
        return self._define(x, f"rows.get({self.slots[x]})")

    def _scalar_section(self, name: str, scalars: list[Value], results: list[tuple[int, Value]]) -> list[str]:
        values = ordered([*scalars, *(x for _, x in results)], lambda x: x in scalars)
        stores = [(self.slots[x], x) for x in scalars if x in self.slots] + results
        return [
            f"template <class T> [[gnu::noinline]] static void {name}(const Tile& tile) {{",
            " using P = Pack<T>;",
            " for (Across<T> rows(tile); rows.more(); rows.next()) {",
            *(self._define(x) if x in scalars else self._fetch(x) for x in values),
            *(f"  rows.set({slot}, {self.names[x]});" for slot, x in stores),
            " }\n}",
        ]

    def _sweep_section(self, k: int, targets: list[Value]) -> list[str]:
        before, body, after = [], [], []
        for x in self.elements[k]:
            name = self.names[x]
            if not x.is_row:
                before.append(self._fetch(x))
            elif x.op == "input":
                before.append(f"  const auto {name}_at = rows.stream({self.streams.index(x)});")
                body.append(self._define(x, f"rows.read({name}_at, j)"))
            elif x in self.kept:
                before.append(f"  const auto {name}_at = rows.kept({self.kept[x]});")
                if self.first_sweep[x] == k:
                    body += [self._define(x), f"  rows.write({name}_at, j, {name});"]
                else:
                    body.append(self._define(x, f"rows.read({name}_at, j)"))
            else:
                body.append(self._define(x))
        totals = [x for x in targets if not x.is_row]
        for x in totals:
            before.append(f"  P {self.names[x]}(0);")
            body.append(f"  rows.template add<{len(totals)}>({self.names[x]}, j, {self.names[x.args[0]]});")
            after.append(f"  rows.template set_total<{len(totals)}>({self.slots[x]}, {self.names[x]});")
        for x in self.program.mapped[k]:
            if x.is_row:
                before.append(f"  const auto {self.names[x]}_at = rows.kept({self.kept[x]});")
                body.append(f"  rows.write({self.names[x]}_at, j, {self.names[x.args[0]]});")
        for stream, x in self.output_streams:
            if x in targets:
                before.append(f"  const auto out{stream} = rows.stream({stream});")
                body.append(f"  rows.write(out{stream}, j, {self.names[x]});")
        return [
            f"template <class Sweep> static void sweep{k}(const Tile& tile) {{",
            " using P = Pack<typename Sweep::Number>;",
            f" Stream streams[{len(self.streams) + len(self.output_streams)}];",
            " for (Sweep rows(tile, streams); rows.more(); rows.next()) {",
            *before,
            "  rows.each([&](auto j) __attribute__((always_inline)) {",
            *(" " + line for line in body),
            "  });",
            *after,
            " }\n}",
        ]


if __name__ == "__main__":
    source, file = module_source(formulas_in(sys.argv[1])), Path(sys.argv[2])
    if not file.exists() or file.read_text() != source:  # an untouched file is not compiled again
        file.write_text(source)
