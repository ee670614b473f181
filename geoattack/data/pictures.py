"""Opens pictures as people see them, whatever their mode and orientation."""

import os
from typing import IO

import numpy as np
from PIL import Image, ImageOps

# Named, because Pillow hands some other formats (EPS) to an outside interpreter.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


def open_rgb(source: str | os.PathLike[str] | IO[bytes], name: str | None = None) -> Image.Image:
    """The picture in a file or stream as upright 8-bit RGB, with anything transparent laid on white.

    `name` is what errors call a stream.
    """
    try:
        with Image.open(source, formats=_FORMATS) as stored:
            return _as_rgb(ImageOps.exif_transpose(stored))
    except (FileNotFoundError, PermissionError):
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the picture {name or source}: {error}") from error


def fit(picture: Image.Image, size: int) -> Image.Image:
    """The central square at `size` pixels a side, by the antialiased bilinear filter of torchvision's `Resize`."""
    return ImageOps.fit(picture, (size, size), Image.Resampling.BILINEAR)


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        levels = np.asarray(picture) / (1 if picture.mode == "F" else 65535)
        if not 0 <= levels.min() <= levels.max() <= 1:
            raise ValueError("its values are neither 16-bit levels nor floats in [0, 1]")
        picture = Image.fromarray(np.rint(levels * 255).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
