import sys

import mne
import numpy as np
import pandas as pd
import pytest

from geoattack.data import DataError, emg, load

EMG = emg()
Y = np.arange(12) % 4
MICROVOLTS = np.linalg.cholesky(EMG.x_test[:12].double().numpy()) @ np.random.default_rng(0).standard_normal(
    (12, 8, 30)
)
EVENTS = {"ok": 7, "paper": 8, "rock": 9, "scissors": 10}


def save(path, events=EVENTS, keep=slice(None), kind="eeg"):
    """Eight good channels, between a trigger and a bad one."""
    info = mne.create_info(["trigger", *"abcdefgh", "loose"], 250, ["stim", *[kind] * 9])
    info["bads"] = ["loose"]
    x = np.pad(MICROVOLTS * 1e-6, ((0, 0), (1, 1), (0, 0)))
    codes = np.c_[100 * np.arange(12), 0 * Y, np.array(list(events.values()))[Y]]
    table = pd.DataFrame({"subject": ["Zoë", "Al"] * 6, "hand": Y // 2})
    epochs = mne.EpochsArray(x, info, codes, event_id=events, metadata=table, verbose="error")
    epochs[keep].save(path, fmt="double", verbose="error")
    return path


@pytest.mark.parametrize(("name", "kind"), [("é 1-epo.fif", "eeg"), ("a-epo.fif.gz", "emg")])
def test_good_data_channels_in_a_stated_unit(tmp_path, name, kind):
    path = save(tmp_path / name, kind=kind)
    volts, micro = load(path, n_classes=4, groups_key="subject"), load(path, unit="uV", y_key="hand")
    assert (volts.kind, volts.unit, micro.unit, volts.classes) == ("epochs", "V", "uV", EMG.classes)
    np.testing.assert_allclose(volts.x, MICROVOLTS * 1e-6)
    np.testing.assert_allclose(micro.x, MICROVOLTS)
    assert (volts.y.tolist(), micro.y.tolist()) == (Y.tolist(), (Y // 2).tolist())
    assert volts.groups.tolist() == ["Zoë", "Al"] * 6


def test_some_events_do_not_shift(tmp_path):
    path = save(tmp_path / "a-epo.fif", keep=["paper", "rock"])
    with pytest.raises(DataError, match="--classes"):
        load(path, n_classes=4)
    for options in ({"classes": EMG.classes}, {"classes": [7, 8, 9, 10]}, {"first_label": 7}):
        assert load(path, n_classes=4, **options).y.tolist() == [1, 2] * 3


def test_event_order(tmp_path):
    events = {"left": 1, "right": 2, "feet": 3, "tongue": 4}
    path = save(tmp_path / "a-epo.fif", events)
    with pytest.raises(DataError, match="trained both ways"):
        load(path, n_classes=4)
    assert load(path, classes=list(events)).y.tolist() == Y.tolist()
    assert load(path, classes=sorted(events)).y.tolist() == [1, 2, 0, 3] * 3
    unnamed = save(tmp_path / "b-epo.fif", {str(code): code for code in events.values()})
    assert load(unnamed, n_classes=4).y.tolist() == Y.tolist()


def test_refusals(tmp_path, monkeypatch):
    path = save(tmp_path / "a-epo.fif")
    with pytest.raises(DataError, match="'subject', 'hand'"):
        load(path, groups_key="run")
    with pytest.raises(DataError, match="--max-gb"):
        load(path, max_gb=1e-5)
    with pytest.raises(DataError, match=r"--unit .* 'mag'"):
        load(save(tmp_path / "b-epo.fif", kind="mag"), unit="uV")
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(DataError, match="truncated"):
        load(path)
    monkeypatch.setitem(sys.modules, "mne", None)
    with pytest.raises(DataError, match=r"geoattack\[mne\]"):
        load(path)
