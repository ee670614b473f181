"""Real processes: one that is killed, and two under torchrun."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import geoattack as ga
from geoattack.cli.app import app

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses SIGKILL and Linux's loopback interface")

LINE = "evaluate --model mine:build --data trials.npz --eps 0.5 --attacks pgd --samples 15 --batch-size 5 --no-figures"
ENVIRONMENT = {"PYTHONPATH": str(Path(ga.__file__).parents[1]), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
# The model notes which process gave it a whole batch, and on request signals itself once two batches are on disk.
MODEL = """
import glob, os, geoattack as ga

def watch(module, inputs):
    if len(inputs[0]) == 5:
        open("worked-" + os.environ.get("RANK", "alone"), "w").close()
    if "SIGNAL" in os.environ and len(glob.glob("results/batches/batch-*")) == 2:
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))

def build():
    model = ga.models.load("net.safetensors")
    model.register_forward_pre_hook(watch)
    return model
"""


@pytest.fixture
def unbroken(run, emg):
    Path("mine.py").write_text(MODEL)
    run(f"{LINE} --out unbroken")
    return ga.Report.load("unbroken")


def python(line, **environment):
    command = [sys.executable, "-m", *line.split()]
    return subprocess.run(
        command, env=os.environ | ENVIRONMENT | environment, capture_output=True, text=True, timeout=300
    )


def assert_same(report, expected):
    np.testing.assert_equal(report.arrays, expected.arrays)
    np.testing.assert_equal(report.to_dict() | {"seconds": 0}, expected.to_dict() | {"seconds": 0})


def test_the_same_command_resumes_after_kill_9(run, refuse, unbroken):
    killed = python(f"geoattack {LINE}", SIGNAL=str(int(signal.SIGKILL)))
    assert killed.returncode == -signal.SIGKILL and not Path("results/report.json").exists(), killed.stderr
    kept = {path: path.stat().st_mtime_ns for path in Path("results/batches").glob("batch-*")}
    assert "differs from this one in seed" in refuse(f"{LINE} --seed 1")
    run(LINE)
    assert len(kept) == 2 and all(path.stat().st_mtime_ns == time for path, time in kept.items())
    assert_same(ga.Report.load("results"), unbroken)


def test_it_resumes_after_ctrl_c_even_with_a_damaged_batch(run, unbroken):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    try:
        result = CliRunner().invoke(app, LINE.split(), env={"SIGNAL": str(int(signal.SIGINT))})
    finally:
        signal.signal(signal.SIGINT, previous)
    assert result.exit_code == 130 and "The same command goes on" in result.stderr
    batch = next(Path("results/batches").glob("batch-*"))
    batch.write_bytes(batch.read_bytes()[:300])
    run(LINE)
    assert_same(ga.Report.load("results"), unbroken)


def test_two_processes_give_the_report_of_one(unbroken):
    launcher = "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    result = python(f"{launcher} --local-addr 127.0.0.1 -m geoattack {LINE}")
    assert result.returncode == 0, result.stderr
    assert Path("worked-0").exists() and Path("worked-1").exists() and result.stdout.count("Clean accuracy") == 1
    assert_same(ga.Report.load("results"), unbroken)
