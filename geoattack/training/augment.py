"""Image augmentation."""

import torch
from torch import Tensor
from torch.nn import functional


def crop_and_flip(images: Tensor, padding: int = 4) -> Tensor:
    """Shift each of (batch, channels, height, width) by up to `padding` pixels, over grey, and mirror half of them."""
    batch, _, height, width = images.shape
    padded = functional.pad(images, (padding,) * 4, value=0.5).permute(0, 2, 3, 1)
    top, left = torch.randint(2 * padding + 1, (2, batch, 1))
    rows, columns = top + torch.arange(height), left + torch.arange(width)
    columns = torch.where(torch.rand(batch, 1) < 0.5, columns.flip(1), columns)
    return padded[torch.arange(batch)[:, None, None], rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
