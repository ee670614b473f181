import pytest
import torch

import geoattack as ga
from geoattack.kernels.dispatch import select


def test_the_default_is_the_fastest_that_applies(monkeypatch):
    monkeypatch.delenv("GEOATTACK_BACKEND", raising=False)
    x = torch.eye(3)
    assert "native" in select("spd", x, 22).__name__
    assert "torch" in select("spd", x, 1000).__name__
    monkeypatch.setenv("GEOATTACK_BACKEND", "torch")
    assert "torch" in select("spd", x, 22).__name__
    with ga.backend("native"):
        assert "native" in select("spd", x, 1000).__name__


def test_a_forced_back_end_that_cannot_run_is_an_error():
    with pytest.raises(ValueError, match="unknown back end"), ga.backend("cuda"):
        pass
    with pytest.raises(RuntimeError, match="runs on the CPU"), ga.backend("native"):
        ga.spd.eigh(torch.eye(3, device="meta"))
    with pytest.raises(RuntimeError, match="triton back end"), ga.backend("triton"):
        ga.spd.eigh(torch.eye(300))
