"""One compact file of current timings for each kind of machine."""

import json
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from bench.harness import DEVICE, OURS
from geoattack.kernels.dispatch import describe

FOLDER = Path(__file__).parent / "results"
PACKAGES = ("torch", "triton", "spd_learn", "pyriemann", "geoopt", "torchattacks", "foolbox", "pyautoattack")


def machine():
    if DEVICE == "cuda":
        return torch.cuda.get_device_name()
    return f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}, {torch.get_num_threads()} threads"


def record(results, sections):
    """Replace the entries of the work that was run. An entry is replaced whole, so its ratios come from one run."""
    path = FOLDER / f"{re.sub('[^a-z0-9]+', '-', machine().lower())}.json"
    entries = json.loads(path.read_text())["seconds"] if path.exists() else {}
    for work, times in results.items():
        if OURS in times:
            entries.setdefault(sections[work], {})[work] = {name: float(f"{t:.4g}") for name, t in times.items()}
    versions = {}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    document = {"machine": machine(), "backend": describe(DEVICE), "versions": versions, "seconds": entries}
    text = json.dumps(document, indent=1, ensure_ascii=False)
    path.write_text(re.sub(r"\n {4}|\n {3}(?=})", " ", text) + "\n")  # one line for each piece of work
    return path
