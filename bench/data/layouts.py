"""Serving networks that take their inputs in another order of axes than ours, which is channels first."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bench.data.split import Dataset, Split
from bench.errors import UsageError
from bench.wording import dimensions


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    channels_last: bool = False  # If so, the values go pixel by pixel.

    def __call__(self, x: Tensor) -> Tensor:
        return (x.permute(0, 2, 3, 1) if self.channels_last else x).reshape(-1, *self.shape).contiguous()

    def __str__(self) -> str:
        return dimensions(self.shape)


def named_layout(name: str, dataset: Dataset, shape: tuple[int, ...]) -> Layout | None:
    """Return what `--layout` means for examples that we hold in `shape`, or None if it changes nothing."""
    if name == "channels-last":
        if len(shape) != 3:
            raise UsageError(f"--layout channels-last is for images, and these examples are {dimensions(shape)}.")
        return Layout((*shape[1:], shape[0]), True)
    if name == "stored" and dataset.stored_shape not in (None, shape):
        assert dataset.stored_shape is not None
        return Layout(dataset.stored_shape, dataset.stored_channels_last)
    return None


class LaidOutNetwork(nn.Module):
    """A network that takes examples as we hold them, and lays them out as the network inside wants."""

    def __init__(self, network: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.network, self.layout, self.training = network, layout, network.training

    def forward(self, x: Tensor) -> Any:
        return self.network(self.layout(x))


class LaidOutSplit(Split):
    def __init__(self, split: Split, layout: Layout) -> None:
        self._split, self._layout = split, layout
        self.shape, self.labels = layout.shape, split.labels
        self.targets, self.streamed = split.targets, split.streamed

    def select(self, indices: Tensor) -> "LaidOutSplit":
        return LaidOutSplit(self._split.select(indices), self._layout)

    def to(self, device: torch.device | str) -> "LaidOutSplit":
        return LaidOutSplit(self._split.to(device), self._layout)

    def stored(self, indices: Tensor) -> Tensor:
        return self._layout(self._split.stored(indices))
