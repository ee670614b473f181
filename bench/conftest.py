"""Runs each piece of work beside its peers, and prints the ratios, worst last."""

import pytest
import torch

from bench.harness import COMPILED, DEVICE, OURS
from bench.record import record
from bench.results import Entry, duration
from bench.timing import measure

ENTRIES = []


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="a few sizes, and neither slow peers nor torch.compile")
    parser.addoption("--record", action="store_true", help="update this machine's file in bench/results")


def pytest_configure(config):
    config.option.benchmark_quiet = True  # the table of ratios stands in for a table for each group


@pytest.fixture(autouse=True)
def _prepared(request):
    if request.config.option.quick and request.node.get_closest_marker("slow"):
        pytest.skip("not in the quick set")
    torch.manual_seed(0)


@pytest.fixture
def race(benchmark, request):
    """race(subject, setting, {contender: run}, check) calls check(contender, result) for each, and then times them."""

    def run(subject, setting, contenders, check):
        left_out = COMPILED if request.config.option.quick else None
        present = {name: run for name, run in contenders.items() if run and name != left_out}
        section = request.path.stem.removeprefix("test_")
        ENTRIES.append(Entry(section, subject, setting, measure(benchmark, present, check)))

    return run


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section(f"{DEVICE}, {torch.get_num_threads()} threads: our median time, and each other's ÷ ours")
    for entry in sorted(ENTRIES, key=lambda entry: -(entry.lead or torch.inf)):
        others = ", ".join(f"{name} {entry.ratio(name):.2f}×" for name in entry.figures if name != OURS)
        work = f"{entry.subject}: {entry.setting}"
        terminalreporter.write_line(f"{work:<72} {duration(entry.figures[OURS][0]):>8}  {others}")
    if terminalreporter.config.option.record:
        terminalreporter.write_line(f"recorded in {record(ENTRIES)}")
