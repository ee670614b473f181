"""Cases and float64 references for the tests of the SPD primitives."""

import pytest
import torch

from tests.support import random_spd

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
each_size = pytest.mark.parametrize("n", [1, 2, 3, 8, 13, 22, 33, 64, 130])
SCALES = torch.tensor([1e-30, 1e-12, 1.0, 1e12], dtype=torch.float64)[:, None, None]
SKEWS = {"max_skews": (1e-4, 1e-2)}


def tolerance(x):
    """Rounding error that a backward-stable method may make on matrices like x."""
    return torch.finfo(x.dtype).eps * (16 + 2 * x.shape[-1])


def matrix_function(x, f):
    values, vectors = torch.linalg.eigh(x.double())
    return vectors * f(values)[:, None, :] @ vectors.mT


def gram(root):
    return root.double().mT @ root.double()


def step_problem(batch, n, dtype):
    root = torch.linalg.cholesky(random_spd(batch, n=n, condition=2)).mT
    factor = torch.linalg.cholesky(random_spd(batch, n=n, condition=4)).mT
    size, radius = torch.linspace(0.05, 1.5, batch), torch.linspace(2, 0.1, batch) * n**0.5
    return [t.to(dtype) for t in (root, factor, torch.randn(batch, n, n), size, radius)]
