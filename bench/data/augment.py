"""Random crops and flips, drawn per example and applied to the whole batch in one gather."""

import torch
from torch import Tensor
from torch.nn import functional as F

from bench.errors import UsageError

AUGMENTATIONS = ("none", "crop", "crop-flip")
PADDING = 4


def augment(x: Tensor, kind: str, generator: torch.Generator) -> Tensor:
    """`x` shifted by up to four pixels with black borders and, for "crop-flip", mirrored half of the time."""
    if kind not in AUGMENTATIONS:
        raise UsageError(f"Unknown augmentation {kind!r}. Choose from {', '.join(AUGMENTATIONS)}.")
    if kind == "none":
        return x
    if x.ndim != 4:
        raise UsageError(f"The augmentation {kind!r} needs images, but these examples are vectors. Use 'none'.")
    count, channels, height, width = x.shape
    top, left = torch.randint(2 * PADDING + 1, (2, count, 1), generator=generator, device=x.device)
    rows = top + torch.arange(height, device=x.device)
    columns = left + torch.arange(width, device=x.device)
    if kind == "crop-flip":
        mirrored = torch.randint(2, (count, 1), generator=generator, device=x.device, dtype=torch.bool)
        columns = torch.where(mirrored, columns.flip(1), columns)
    positions = torch.add(columns[:, None, :], rows[:, :, None], alpha=width + 2 * PADDING)
    padded = F.pad(x, (PADDING,) * 4).flatten(2)
    return padded.gather(2, positions.flatten(1)[:, None].expand(-1, channels, -1)).view(x.shape)
