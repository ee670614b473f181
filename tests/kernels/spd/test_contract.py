"""What every SPD primitive promises: any strides, NaN kept apart, empty batches, and independent results."""

import pytest
import torch

from geoattack.kernels.spectra import Elementary
from tests.kernels.spd.shared import (
    SKEWS,
    gram,
    step_problem,
)


def every_call(batch, n=5):
    root, factor, gradient, size, radius = step_problem(batch, n, torch.float64)
    values, vectors = torch.linalg.eigh(gram(factor))
    return {
        "eigh": [gram(factor)],
        "eigvalsh": [gram(factor)],
        "compose": [vectors, values],
        "compose_backward": [vectors, values, values.log(), 1 / values, gradient],
        "eigh_backward": [vectors, values, gradient],
        "matrix_function": [gram(factor)],
        "pencil": [gram(factor), gram(root)],
        "pencil_backward": [factor, root, values, values.log(), 1 / values, gradient],
        "sandwich": [factor, gradient],
        "sandwich_backward": [factor, root, gradient],
        "rpgd_step": [root, factor, gradient, size, radius],
    }


each_primitive = pytest.mark.parametrize("name", list(every_call(1)))
OPTIONS = {"matrix_function": {"function": Elementary("log"), "max_skew": 1e-4}, "pencil": SKEWS}


@pytest.fixture
def call(run, name):
    """The results of the primitive under test, always as a tuple."""

    def results(*args):
        out = run(name, *args, **OPTIONS.get(name, {}))
        return out if isinstance(out, tuple) else (out,)

    return results


@each_primitive
def test_strides_do_not_matter(call, name):
    args = every_call(5)[name]
    spread = [torch.stack([t, t + torch.nan], -1)[..., 0] for t in args]
    by_columns = [t.mT.contiguous().mT if t.ndim > 1 else t for t in args]
    expected = call(*(t.contiguous() for t in args))
    for strided in (spread, by_columns):
        torch.testing.assert_close(call(*strided), expected, rtol=0, atol=1e-12)


@each_primitive
def test_a_nan_stays_in_its_matrix(call, name):
    args = every_call(5)[name]
    clean = call(*args)
    args[0][0, 3, 1] = torch.nan
    out = call(*args)
    for result, expected in zip(out, clean, strict=True):
        assert result[0].isnan().any()
        assert torch.equal(result[1:], expected[1:])


@each_primitive
def test_empty_batch(call, name):
    shapes = [(0, *t.shape[1:]) for t in call(*every_call(1)[name])]
    assert [t.shape for t in call(*every_call(0)[name])] == shapes


@each_primitive
@pytest.mark.parametrize("backend", ["native"], indirect=True)
@pytest.mark.parametrize("n", [3, 22, 64, 101])
def test_a_result_depends_on_neither_the_batch_nor_the_threads(call, name, n):
    args, before = every_call(9, n)[name], torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = call(*args)
        torch.set_num_threads(3)
        for part in (slice(9), slice(7, 8)):
            for result, whole in zip(call(*(t[part] for t in args)), expected, strict=True):
                assert torch.equal(result, whole[part])
    finally:
        torch.set_num_threads(before)
