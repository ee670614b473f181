"""Reverse-mode differentiation of a graph, and the gates that keep an untaken branch out of it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_, or_

from geoattack.kernels.rows.graph import Value, apply, lift, ordered, rewrite, spread, total, where, with_args

# From the result's gradient g, the result y and the operands: each operand's gradient. Other operations pass none on.
_RULES: dict[str, Callable[..., tuple[Value | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g / b * y)),
    "neg": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: (where(x < 0, -g, where(x > 0, g, 0)),),
    "sqrt": lambda g, y, x: (0.5 * g / y,),
    "exp": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * (y + 1),),
    "log": lambda g, y, x: (g / x,),
    "log1p": lambda g, y, x: (g / (1 + x),),
    "sinh": lambda g, y, x: (g * x.cosh(),),
    "cosh": lambda g, y, x: (g * x.sinh(),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "asinh": lambda g, y, x: (g / (1 + x * x).sqrt(),),
    "atanh": lambda g, y, x: (g / ((1 - x) * (1 + x)),),
    "maximum": lambda g, y, a, b: (where(a < b, 0, g), where(a < b, g, 0)),
    "minimum": lambda g, y, a, b: (where(a > b, 0, g), where(a > b, g, 0)),
    "where": lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    "gate": lambda g, y, condition, x: (None, where(condition, g, 0)),
    "total": lambda g, y, x: (spread(g),),
    "spread": lambda g, y, x: (g,),
}

# When a value reaches an output: in any one of these cases, each a set of conditions that must all hold.
Cases = set[frozenset[Value]]
_ALWAYS: Cases = {frozenset()}


def gradients(outputs: Sequence[Value], cotangents: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
    """The vector-Jacobian product, for each input."""
    found: dict[Value, Value] = {}

    def add(value: Value, gradient: Value) -> None:
        if gradient.is_row and not value.is_row:
            gradient = total(gradient)
        found[value] = found[value] + gradient if value in found else gradient

    for output, cotangent in zip(outputs, cotangents, strict=True):
        add(output, cotangent)
    for value in reversed(ordered(outputs)):
        if value in found and value.op in _RULES:
            if value.op == "mul" and value.args[0] is value.args[1]:  # doubling first leaves one product per element
                add(value.args[0], 2 * found[value] * value.args[0])
                continue
            for x, gradient in zip(value.args, _RULES[value.op](found[value], value, *value.args), strict=True):
                if gradient is not None:
                    add(x, gradient)
    return [found.get(x, spread(0) if x.is_row else lift(0)) for x in inputs]


def gate_branches(outputs: Sequence[Value]) -> list[Value]:
    """The same values, with a gate wherever a branch of a `where` reads something from outside it.

    An untaken branch gets a zero gradient, and 0 × ∞ inside it is NaN. gate(condition, x) is x, but passes a gradient
    back only where the condition holds, so that NaN goes no further.
    """
    values = ordered(outputs)
    live = _live_cases(values, outputs)
    conditions = [test for value in values if value.op == "where" for test in (value.args[0], ~value.args[0])]

    def gated(user: Value, old: Value, new: Value) -> Value:
        if old.op == "constant" or all(any(case <= other for case in live[user]) for other in live[old]):
            return new
        # Sorted, since the generated source must be the same in every process.
        cases = sorted(sorted(map(conditions.index, case)) for case in live[user])
        return apply("gate", reduce(or_, (reduce(and_, (conditions[i] for i in case)) for case in cases)), new)

    def rule(value: Value, args: list[Value]) -> Value:
        if value.op not in _RULES or not live[value]:
            return value
        return with_args(value, [gated(value, old, new) for old, new in zip(value.args, args, strict=True)])

    return rewrite(outputs, rule)


def _live_cases(values: list[Value], outputs: Sequence[Value]) -> dict[Value, Cases]:
    live: dict[Value, Cases] = defaultdict(set, dict.fromkeys(outputs, _ALWAYS))
    for value in reversed(values):
        if value.op not in _RULES:
            continue
        branches: list[tuple[Value, set[Value]]] = [(x, set()) for x in value.args]
        if value.op == "where":
            condition, a, b = value.args
            branches = [(a, {condition}), (b, {~condition})]
        for x, tests in branches:
            # A condition on single elements says nothing about a scalar, which serves the whole row.
            cases = {frozenset(t for t in case | tests if x.is_row or not t.is_row) for case in live[value]} | live[x]
            live[x] = _ALWAYS if x.op == "input" else {case for case in cases if not any(c < case for c in cases)}
    return live
