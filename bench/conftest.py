"""Times each piece of work beside its peers, in one run, and prints the ratios."""

import time
from collections import defaultdict

import pytest
import torch

from bench.harness import DEVICE, OURS
from bench.record import record

RESULTS = defaultdict(dict)  # work -> contender -> median seconds
SECTIONS = {}  # work -> the file that it comes from


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def race(benchmark, contender, request):
    """race(work, run) times `run` for this test's contender, and returns its result for the test to check."""

    def timed(work, run):
        def finished():
            result = run()
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            return result

        rounds = 1  # a slow peer runs for many seconds, beside which warming up is nothing
        if contender == OURS or not request.node.get_closest_marker("slow"):
            finished()  # compiles, and warms the caches
            start = time.perf_counter()
            finished()
            once = time.perf_counter() - start
            rounds = max(3 if once > 2 else 5, min(2000, int(0.5 / once)))
        benchmark.group = work
        result = benchmark.pedantic(finished, rounds=rounds)
        RESULTS[work][contender] = benchmark.stats["median"]
        SECTIONS[work] = request.path.stem.removeprefix("test_")
        return result

    return timed


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="update this machine's file in bench/results")


def pytest_configure(config):
    config.option.benchmark_quiet = True  # the table of ratios stands in for a table for each group


def pytest_terminal_summary(terminalreporter):
    write = terminalreporter.write_line
    terminalreporter.section(f"{DEVICE}, {torch.get_num_threads()} threads: median times, and peer ÷ ours")
    for work, times in RESULTS.items():
        if OURS in times:
            peers = (f"{name} {seconds / times[OURS]:.1f}×" for name, seconds in times.items() if name != OURS)
            write(f"{work:<62} {1e3 * times[OURS]:>10.3f} ms   {', '.join(peers)}")
    if terminalreporter.config.option.record and not terminalreporter.stats.get("failed"):
        write(f"recorded in {record(RESULTS, SECTIONS)}")
