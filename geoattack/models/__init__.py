"""Models on our kernels, their files, and converters for other libraries' models."""

from geoattack.models.converters import convert
from geoattack.models.loading import load, save
from geoattack.models.poincare.euclidean import EuclideanResNet
from geoattack.models.poincare.resnet import PoincareResNet
from geoattack.models.spdnet import SPDNet

__all__ = ["EuclideanResNet", "PoincareResNet", "SPDNet", "convert", "load", "save"]
