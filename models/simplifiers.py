"""The auxiliary networks of Neural Friendly Training, which rewrite an input to make it easier."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_HIDDEN_UNITS = 256


def _two_convolutions(before: int, after: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.Conv2d(after, after, 3, padding=1), nn.ReLU()
    )


class _UNet(nn.Module):
    def __init__(self, channels: int, filters: int, blocks: int) -> None:
        super().__init__()
        widths = [filters * 2**level for level in range(blocks // 2 + 1)]
        self.stem = _two_convolutions(channels, filters)
        self.down = nn.ModuleList(_two_convolutions(a, b) for a, b in pairwise(widths))
        self.up = nn.ModuleList(_two_convolutions(a + b, b) for a, b in pairwise(widths[::-1]))

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = [self.stem(x)]
        for block in self.down:
            skips.append(block(F.max_pool2d(skips[-1], 2, ceil_mode=True)))
        x = skips.pop()
        for block in self.up:
            skip = skips.pop()
            x = block(torch.cat([F.interpolate(x, skip.shape[2:]), skip], dim=1))
        return x


class Simplifier(nn.Module):
    """Learns a change to its input, starting from none. It is a U-Net for images, and an MLP for vectors.

    With `classes` above zero it also sees the label, as a row of probabilities.
    """

    def __init__(self, shape: tuple[int, ...], classes: int, filters: int, blocks: int) -> None:
        super().__init__()
        self.classes = classes
        self.body: nn.Module
        self.head: nn.Module
        if len(shape) == 3:
            self.body, self.head = _UNet(shape[0] + classes, filters, blocks), nn.Conv2d(filters, shape[0], 1)
        else:
            self.body = nn.Sequential(nn.Linear(shape[0] + classes, _HIDDEN_UNITS), nn.ReLU())
            self.head = nn.Linear(_HIDDEN_UNITS, shape[0])
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        rows = torch.arange(self.classes, device=x.device) == y[:, None] if y.ndim == 1 else y[:, : self.classes]
        labels = rows.to(x.dtype)
        # Each class becomes a channel that is the same at every pixel.
        labels = labels.reshape(*labels.shape, *[1] * (x.ndim - 2)).expand(-1, -1, *x.shape[2:])
        change: Tensor = self.head(self.body(torch.cat([x, labels], dim=1)))
        return x + change
