"""Readers for users' data files, and the data that ships with the package."""

from geoattack.data.captions import CaptionedImages, read_captions
from geoattack.data.dataset import Dataset
from geoattack.data.options import DataError
from geoattack.data.reader import load
from geoattack.data.samples import Split, digits, emg

__all__ = ["CaptionedImages", "DataError", "Dataset", "Split", "digits", "emg", "load", "read_captions"]
