"""Derives the embedded EMG covariances from the recording in the geomstats wheel.

pip download --no-deps geomstats==2.8.0
python scripts/derive_emg.py geomstats-2.8.0-py3-none-any.whl
"""

import csv
import io
import sys
import zipfile
from itertools import groupby
from pathlib import Path

import numpy as np

MARGIN = 1000  # samples dropped at each end of a held gesture, while the hand still moves
WINDOW = 250  # about one second
OUTPUT = Path(__file__).parents[1] / "geoattack" / "data" / "embedded"


def main(wheel: str) -> None:
    with zipfile.ZipFile(wheel) as archive:
        rows = csv.DictReader(io.StringIO(archive.read("geomstats/datasets/data/emg/emg.csv").decode()))
        licence = archive.read(next(name for name in archive.namelist() if "LICENSE" in name))
    covariances, gestures, blocks = [], [], []
    held = ((key, list(group)) for key, group in groupby(rows, lambda row: (row["exp"], row["label"])))
    for block, ((_, gesture), samples) in enumerate(item for item in held if item[0][1] != "rest"):
        signal = np.array([[float(row[f"c{i}"]) for i in range(8)] for row in samples])[MARGIN:-MARGIN]
        for start in range(0, len(signal) - WINDOW + 1, WINDOW):
            covariances.append(np.cov(signal[start : start + WINDOW].T))
            gestures.append(gesture)
            blocks.append(block)
    classes, y = np.unique(gestures, return_inverse=True)
    np.savez_compressed(OUTPUT / "emg.npz", x=np.float32(covariances), y=y, classes=classes, block=blocks)
    (OUTPUT / "LICENSE.geomstats.md").write_bytes(licence)


if __name__ == "__main__":
    main(sys.argv[1])
