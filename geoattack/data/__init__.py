"""Data that ships with the package."""

from geoattack.data.samples import Split, digits, emg

__all__ = ["Split", "digits", "emg"]
