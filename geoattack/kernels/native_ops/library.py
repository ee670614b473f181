"""Finds the build of csrc that suits this processor."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

INSTRUCTION_SETS = ("avx512", "avx2", "baseline")


@cache
def runnable() -> list[str]:
    """The instruction sets that were built and that this processor has, fastest first."""
    built = [isa for isa in INSTRUCTION_SETS if find_spec(f"{__package__}._{isa}")]
    if "baseline" not in built:
        return []
    return list(filter(import_module(f"{__package__}._baseline").cpu_supports, built))


@cache
def instruction_set() -> str:
    isa = os.environ.get("GEOATTACK_ISA") or runnable()[0]
    if isa not in runnable():
        raise RuntimeError(f"GEOATTACK_ISA={isa} cannot run here; these can: {', '.join(runnable())}")
    return isa


@cache
def library() -> ModuleType:
    return import_module(f"{__package__}._{instruction_set()}")
