"""A network that takes its inputs in another layout than channels first."""

from typing import Any

from torch import Tensor, nn


class Reshaping(nn.Module):
    def __init__(self, network: nn.Module, shape: tuple[int, ...], channels_last: bool) -> None:
        super().__init__()
        self.network, self.shape, self.channels_last = network, shape, channels_last
        self.training = network.training

    def forward(self, x: Tensor) -> Any:
        return self.network((x.permute(0, 2, 3, 1) if self.channels_last else x).reshape(-1, *self.shape).contiguous())
