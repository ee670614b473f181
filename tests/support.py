"""Data and references that tests and benchmarks share."""

import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

BACKENDS = ["torch", "native", *(["triton"] if find_spec("triton") else [])]
SPD_SETS = ["emg_hand_signs", "cho2017_3subjects", "bnci2014_001_s09", "physionet_mi_s001"]


def device_of(backend):
    return "cuda" if backend != "native" and torch.cuda.is_available() else "cpu"


def shared_path(relative):
    """A file under GEOATTACK_DATA; the test is skipped without that folder."""
    if not os.environ.get("GEOATTACK_DATA"):
        pytest.skip("GEOATTACK_DATA does not name the folder of large real data")
    return Path(os.environ["GEOATTACK_DATA"]) / relative


def real_set(name):
    """The numeric arrays of a real data set, as tensors."""
    with np.load(shared_path(f"data/{name}.npz")) as file:
        arrays = dict(file)
    return {key: torch.from_numpy(array) for key, array in arrays.items() if array.dtype.kind in "fiub"}


def with_spectrum(values):
    """Float64 matrices with the given eigenvalues (..., n) and random eigenvectors."""
    values = torch.as_tensor(values, dtype=torch.float64)
    basis = torch.linalg.qr(torch.randn(*values.shape, values.shape[-1], dtype=torch.float64)).Q
    x = (basis * values[..., None, :]) @ basis.mT
    return (x + x.mT) / 2


def random_spd(*batch, n, condition=100.0):
    return with_spectrum(condition ** torch.rand(*batch, n, dtype=torch.float64))


def airm_distance(a, b):
    """The affine-invariant distance in float64 plain torch."""
    whiten = torch.linalg.inv(torch.linalg.cholesky(a.double()))
    return torch.linalg.eigvalsh(whiten @ b.double() @ whiten.mT).log().norm(dim=-1)


def relative_error(actual, expected):
    """The largest error over the largest entry, for the worst sample."""
    actual, expected = (t.detach().cpu().double().reshape(len(t), -1) for t in (actual, expected))
    return ((actual - expected).abs().amax(1) / expected.abs().amax(1).clamp(min=1e-300)).max().item()
