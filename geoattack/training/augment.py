"""Image augmentation."""

import torch
from torch import Tensor
from torch.nn import functional


def crop_and_flip(images: Tensor, padding: int = 4, size: int | None = None) -> Tensor:
    """Cut a random window from each of (batch, channels, height, width), and mirror half of them.

    The window has the image's shape, or is a square of this `size`. It reaches up to `padding` pixels into grey.
    """
    padded = functional.pad(images, (padding,) * 4, value=0.5).permute(0, 2, 3, 1)
    batch = len(images)
    rows, columns = (
        torch.randint(n + 2 * padding - (size or n) + 1, (batch, 1)) + torch.arange(size or n) for n in images.shape[2:]
    )
    columns = torch.where(torch.rand(batch, 1) < 0.5, columns.flip(1), columns)
    return padded[torch.arange(batch)[:, None, None], rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
