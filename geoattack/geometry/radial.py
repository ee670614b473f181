"""The split of a shift into its parts along and across a representation."""

import torch


def radial_angular(h: torch.Tensor, shift: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Split `shift` into its part along `h` and the rest, over the last axis."""
    wide = h.double()
    square = (wide * wide).sum(-1, keepdim=True)
    radial = (wide * shift).sum(-1, keepdim=True) / torch.where(square > 0, square, 1) * wide
    return radial.to(shift.dtype), (shift - radial).to(shift.dtype)
