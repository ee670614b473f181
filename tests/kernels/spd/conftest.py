"""Runs the SPD primitives on each back end."""

import pytest
import torch

from geoattack.kernels.dispatch import select


@pytest.fixture
def run(device):
    """Calls a primitive on the forced back end, and checks that it leaves its arguments alone."""

    def call(name, *args, **options):
        moved = [a.to(device) for a in args]
        before = [a.clone() for a in moved]
        out = getattr(select("spd", moved[0], args[0].shape[-1]), name)(*moved, **options)
        torch.testing.assert_close(moved, before, rtol=0, atol=0, equal_nan=True)
        results = out if isinstance(out, tuple) else (out,)
        dtype = torch.float64 if name == "pencil" else moved[0].dtype
        assert all(t is None or (t.dtype, t.device) == (dtype, moved[0].device) for t in results)
        return tuple(t if t is None else t.cpu() for t in out) if isinstance(out, tuple) else out.cpu()

    return call


@pytest.fixture
def interpreted(backend, device):
    return backend == "triton" and device == "cpu"


@pytest.fixture
def batch(backend, interpreted, n, dtype):
    """A batch size that fills no whole number of SIMD vectors or programs."""
    if backend == "triton" and n > 64:
        pytest.skip("the Triton kernels stop at n = 64")
    if interpreted and n > 22 and (n, dtype) != (64, torch.float32):
        pytest.skip("too slow in Triton's interpreter")
    return 3 if interpreted or n > 64 else 37
