"""Runs the kernel and contract tests on CUDA and then the benchmarks, with what this Python already has.

It needs torch, Triton, NumPy and pytest. Peers that are not installed are skipped, and csrc need not be built.
"""

import os
import subprocess
import sys
from importlib.util import find_spec

import torch

if not torch.cuda.is_available():
    sys.exit("make gpu needs a CUDA device, and torch sees none")
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)

pytest = [sys.executable, "-m", "pytest", "-q"]
workers = ["-n", str(min(8, os.cpu_count() or 1))] if find_spec("xdist") else []  # compiling kernels takes the time
folders = [f"tests/{name}" for name in ("kernels", "attacks", "geometry", "models")]
tests = subprocess.run(
    [
        *pytest,
        *workers,
        *folders,
        "-k",
        "(triton or cuda or test_step_cost) and not offline and not test_triton_compile",
    ]
)
benchmarks = subprocess.run(
    [*pytest, "bench", "--quick", "--record"]
)  # also after a failure: the machine may not come again soon
sys.exit(tests.returncode or benchmarks.returncode)
