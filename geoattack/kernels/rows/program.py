"""What one kernel computes, in the few operations that C++ and Triton provide, split into sweeps along the row."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

from geoattack.kernels.rows.derivatives import gradients
from geoattack.kernels.rows.formula import Formula, group, variables
from geoattack.kernels.rows.graph import Value, lift, ordered, rewrite, spread, where, with_args


@dataclass(frozen=True)
class Program:
    input_kinds: tuple[str, ...]
    output_kinds: tuple[str, ...]
    outputs: list[Value]  # one for each part
    uniform: list[Value]  # scalars that follow from the formula's scalar parameters alone, and come first
    # Stage k works out scalars[k], then sweeps along the row for sweeps[k]: totals, and at last the output rows.
    scalars: list[list[Value]]
    sweeps: list[list[Value]]
    mapped: list[list[Value]]  # then applies these functions, each in a pass of its own


def program(formula: Formula, wanted: tuple[int, ...] | None, mapped_ops: Collection[str] = ()) -> Program:
    """The forward kernel if `wanted` is None, otherwise the backward one for the inputs at those positions.

    The backward kernel reads the inputs and then the outputs' gradients, and recomputes all else.
    """
    input_kinds, output_kinds, outputs = formula.input_kinds, formula.output_kinds, formula.outputs
    operands = group(input_kinds, formula.inputs)
    if wanted is not None:
        input_kinds, output_kinds = input_kinds + output_kinds, tuple(input_kinds[i] for i in wanted)
        cotangents = variables(input_kinds)[len(formula.inputs) :]
        outputs = gradients(outputs, cotangents, [part for i in wanted for part in operands[i]])
    outputs = rewrite(outputs, _lower)
    if wanted is not None:
        outputs = _share_divisions(outputs)
    fixed = {operands[i][0] for i in scalar_parameters(formula)}
    uniform = []
    for value in ordered(outputs):
        if value.op == "constant":
            fixed.add(value)
        elif value.args and not value.is_row and value.op not in mapped_ops and fixed.issuperset(value.args):
            fixed.add(value)
            uniform.append(value)

    stage: dict[Value, int] = {}  # the first that can use each value
    for value in ordered(outputs):
        stage[value] = max((stage[x] for x in value.args), default=0) + (value.op in ("total", *mapped_ops))
    scalars, sweeps, mapped = ([list[Value]() for _ in range(max(stage.values()) + 1)] for _ in range(3))
    for value, k in stage.items():
        if value.op == "total":
            sweeps[k - 1].append(value)
        elif value.op in mapped_ops:
            mapped[k - 1].append(value)
        elif value.args and not value.is_row and value not in fixed:
            scalars[k].append(value)
    rows = [x for x in outputs if x.is_row]
    sweeps[max((stage[x] for x in rows), default=0)] += rows
    return Program(input_kinds, output_kinds, outputs, uniform, scalars, sweeps, mapped)


def scalar_parameters(formula: Formula) -> list[int]:
    return [i for i in formula.parameters if formula.input_kinds[i] == "scalar"]


def _share_divisions(outputs: list[Value]) -> list[Value]:
    """One reciprocal for each scalar that divides several others, as most do in a backward pass."""
    uses = Counter(x.args[1] for x in ordered(outputs) if x.op == "div" and not x.is_row)

    def rule(value: Value, args: list[Value]) -> Value:
        if value.op == "div" and uses[value.args[1]] > 1 and args[0] is not lift(1):
            return args[0] * (1 / args[1])
        return with_args(value, args)

    return rewrite(outputs, rule)


def _odd(x: Value, magnitude: Value) -> Value:
    return where(x < 0, -magnitude, magnitude)


def _sinh(x: Value) -> Value:
    grown = x.abs().expm1()
    return _odd(x, grown * (0.5 + 0.5 / (grown + 1)))


def _cosh(x: Value) -> Value:
    power = x.abs().expm1() + 1  # shared with sinh
    return 0.5 * power + 0.5 / power


def _tanh(x: Value) -> Value:
    decayed = (-2 * x.abs()).expm1()
    return _odd(x, -decayed / (decayed + 2))


def _asinh(x: Value) -> Value:
    size = x.abs()
    ratio = where(size > 1e18, 1, size / (1 + (1 + x * x).sqrt()))  # x² overflows float32 just past this
    return _odd(x, (size + size * ratio).log1p())


_EXPANSIONS: dict[str, Callable[..., Value]] = {
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "asinh": _asinh,
    "atanh": lambda x: _odd(x, 0.5 * (2 * x.abs() / (1 - x.abs())).log1p()),
    "acosh1p": lambda x: (x + (x * (x + 2)).sqrt()).log1p(),
    "maximum": lambda a, b: where(a < b, b, a),
    "minimum": lambda a, b: where(a > b, b, a),
    "detach": lambda x: x,
    "gate": lambda condition, x: spread(x) if condition.is_row else x,
}


def _lower(value: Value, args: list[Value]) -> Value:
    if value.op in _EXPANSIONS:
        return _EXPANSIONS[value.op](*args)
    new = with_args(value, args)
    if new.op == "div" and new.is_row and not new.args[1].is_row:
        return new.args[0] * (1 / new.args[1])  # one division for the row
    return new


# Spelled alike in C++ and Triton.
OPERATORS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "~{}",
}
