"""Trains the shipped Poincaré ResNet-20. The default settings made its weights, on one thread:

    OMP_NUM_THREADS=1 python scripts/train_cifar10.py DATA resnet20.safetensors

DATA holds cifar10_train*.npz and cifar10_test.npz, each with 8-bit images `x` (count, 32, 32, 3) and labels `y`.
Run the same command again to resume. The test images are only reported on: the last epoch's weights are kept.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import geoattack as ga
from geoattack.training import Epoch


def images_and_labels(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    files = [np.load(path) for path in sorted(folder.glob(f"cifar10_{part}*.npz"))]
    if not files:
        raise FileNotFoundError(f"{folder} has no cifar10_{part}*.npz")
    x, y = (torch.from_numpy(np.concatenate([file[key] for file in files])) for key in "xy")
    return x.permute(0, 3, 1, 2), y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--depth", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=17)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    x_test, y_test = images_and_labels(options.data, "test")
    torch.manual_seed(0)
    model = ga.models.PoincareResNet(options.depth).to(options.device)

    def report(epoch: Epoch) -> None:
        last = epoch.number == options.epochs
        x, y = (x_test, y_test) if last else (x_test[:2000], y_test[:2000])
        model.eval()
        with torch.no_grad():
            predicted = torch.cat([model(batch.to(options.device) / 255).argmax(1).cpu() for batch in x.split(100)])
        model.train()
        print(
            f"epoch {epoch.number}: loss {epoch.loss:.3f}, training accuracy {epoch.accuracy:.2%}, "
            f"{(predicted == y).float().mean():.2%} on {len(y)} test images, {time.process_time():.0f} CPU seconds",
            flush=True,
        )

    ga.train(
        model,
        *images_and_labels(options.data, "train"),
        epochs=options.epochs,
        batch_size=64,
        learning_rate=0.01,
        weight_decay=0.03,
        optimiser="muon",
        augment=True,
        shift=2,
        crops=[24] * round(0.7 * options.epochs),
        checkpoint=options.output.with_suffix(".checkpoint"),
        on_epoch=report,
    )
    ga.models.save(model, options.output)


if __name__ == "__main__":
    main()
