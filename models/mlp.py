"""The default network for tables."""

import math

from torch import Tensor, nn

_WIDTH = 128


class _Centred(nn.Module):
    """Brings columns that are scaled to [0, 1] to about zero mean and unit spread."""

    def forward(self, x: Tensor) -> Tensor:
        return (x - 0.5) * 4


def mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Build two hidden layers. There is no BatchNorm, whose statistics a rare category would upset."""
    hidden = [nn.Linear(math.prod(shape), _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), _Centred(), *hidden, nn.Linear(_WIDTH, classes))
