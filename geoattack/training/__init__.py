"""One trainer, plain or adversarial."""

from geoattack.training.trainer import Epoch, train

__all__ = ["Epoch", "train"]
