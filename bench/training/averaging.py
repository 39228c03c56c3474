"""An exponential moving average of a network's weights and BatchNorm statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class Average(nn.Module):
    def __init__(self, network: nn.Module, decay: float) -> None:
        super().__init__()
        self.decay = decay
        self._network = (network,)  # Outside a tuple, it would become a submodule.
        for index, tensor in enumerate(self._live_tensors()):
            self.register_buffer(str(index), tensor.detach().clone())

    def _live_tensors(self) -> list[torch.Tensor]:
        """They are looked up each time, since a layer may replace its buffer."""
        (network,) = self._network
        return [tensor for tensor in [*network.parameters(), *network.buffers()] if tensor.is_floating_point()]

    @torch.no_grad()
    def follow(self, update: int) -> None:
        # The memory is short at first, or the random initial weights would linger.
        decay = min(self.decay, (1 + update) / (10 + update))
        torch._foreach_lerp_(list(self.buffers()), self._live_tensors(), 1 - decay)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Let the network hold the averaged weights for the duration."""
        saved = [tensor.detach().clone() for tensor in self._live_tensors()]
        with torch.no_grad():
            for live, average in zip(self._live_tensors(), self.buffers(), strict=True):
                # An infinite value, as in an attention mask, has no average. It stays as the network has it.
                live.copy_(average.where(average.isfinite(), live))
        try:
            yield
        finally:
            with torch.no_grad():
                torch._foreach_copy_(self._live_tensors(), saved)
