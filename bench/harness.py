"""What the benchmark files share."""

import os
from functools import cache

import pytest
import torch

import geoattack as ga
from tests.support import random_spd, real_set

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OURS, FALLBACK = "geoattack", "our torch back end"
REAL_SETS = {8: "emg_hand_signs", 16: "cho2017_3subjects", 22: "bnci2014_001_s09", 64: "physionet_mi_s001"}


def beside(*peers):
    """Runs a benchmark once for us and once for each peer, named by its `contender` argument."""
    return pytest.mark.parametrize("contender", [OURS, *peers])


def on_backend(contender, run):
    def forced():
        with ga.backend("torch" if contender == FALLBACK else "auto"):
            return run()

    return forced


@cache
def covariances(n, count):
    """Real matrices where there is a set of this order, else random ones, and a word that says which."""
    if n in REAL_SETS and os.environ.get("GEOATTACK_DATA"):
        x = real_set(REAL_SETS[n])["x"]
        return x[torch.arange(count) % len(x)].to(DEVICE), "real"
    return random_spd(count, n=n, condition=1e3).float().to(DEVICE), "random"
