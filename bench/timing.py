"""Times contenders in turns, so that a machine that speeds up or slows down treats them all alike."""

import time
from statistics import median

import torch

from bench.harness import COMPILED, DEVICE, OURS
from tests.support import peak_bytes

BUDGET = 0.2  # seconds that one contender may take, beyond its fewest rounds
LONG = 10  # a peer that takes so many seconds runs once: warming up would change nothing


def finished(run):
    result = run()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return result


def clock(run):
    start = time.perf_counter()
    result = finished(run)
    return time.perf_counter() - start, result


def peak_memory(run):
    """The most bytes that torch holds for a call. It does not see NumPy's arrays or a C++ kernel's scratch space."""
    if DEVICE == "cpu":
        return peak_bytes(run)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    finished(run)
    return torch.cuda.max_memory_allocated() - before


def measure(benchmark, contenders, check):
    """Each contender's median seconds and peak bytes. pytest-benchmark times ours, and the others run in between."""
    cost, samples = {}, {}
    for name, run in contenders.items():
        cost[name], result = clock(run)
        check(name, result)
        del result
        if cost[name] < LONG or name in (OURS, COMPILED):
            cost[name] = clock(run)[0]
        samples[name] = [cost[name]] if cost[name] >= LONG else []

    warm_ups = {name: min(3, int(0.02 / cost[name])) for name in contenders}  # the one before has taken the caches
    rounds = {
        name: max(5 if cost[name] < 1 else 3, min(100, int(BUDGET / cost[name] / (1 + warm_ups[name]))))
        for name in contenders
    }

    def warm(name):
        for _ in range(warm_ups[name]):
            finished(contenders[name])

    def the_others():
        for name in contenders:
            if name != OURS and cost[name] < LONG and len(samples[name]) < rounds[name]:
                warm(name)
                samples[name].append(clock(contenders[name])[0])
        warm(OURS)

    benchmark.pedantic(lambda: finished(contenders[OURS]), setup=the_others, rounds=rounds[OURS])
    samples[OURS] = benchmark.stats["data"]
    # Following every allocation of a peer that runs for minutes would itself take minutes.
    memory = {name: peak_memory(run) if name == OURS or cost[name] < LONG else 0 for name, run in contenders.items()}
    return {name: (median(samples[name]), memory[name]) for name in contenders}
