"""What one more step costs, counted without a GPU: the code above the kernels is the same on every back end."""

from collections import Counter

import pytest
import torch

import geoattack as ga
from tests.attacks.cases import EPS, Case

READS_BACK = {"aten::item", "aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::masked_select"}


def operations(run):
    with torch.profiler.profile() as profile:
        run()
    return Counter(event.name() for event in profile.profiler.kineto_results.events())


@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize("attack", [ga.pgd, ga.pagd])
def test_a_step_reads_nothing_back_from_the_device(attack, norm):
    case = Case("pgd", norm, "cpu")
    # Tiny steps from the centre stay inside the ball, so that finishing does the same work in both runs.
    options = {"norm": norm, "step_size": 1e-4, "random_start": False}
    with ga.backend("native"):
        short, long = (operations(lambda n=n: attack(case.model, case.x, case.y, 9.0, n, **options)) for n in (2, 5))
    assert (long - short)["aten::addmm"] >= 3
    assert not READS_BACK & (long - short).keys()
