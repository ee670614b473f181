"""Models on our kernels, and converters for other libraries' models."""

from geoattack.models.converters import convert
from geoattack.models.spdnet import SPDNet

__all__ = ["SPDNet", "convert"]
