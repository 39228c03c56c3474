"""Networks without shortcuts: the CPU baseline, the rapid recipe's, and the four of the Friendly Training papers."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from bench.errors import ModelError

RAPID_WIDTH = 16


def small_cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    channels, height, width = shape
    layers: list[nn.Module] = []
    for before, after, stride in [(channels, 16, 2), (16, 32, 1), (32, 64, 2), (64, 64, 2)]:
        layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    features = 64 * math.ceil(height / 8) * math.ceil(width / 8)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, classes))


class _Centred(nn.Module):
    """Brings pixels in [0, 1] to about zero mean and unit spread."""

    def forward(self, x: Tensor) -> Tensor:
        return (x - 0.5) * 4


def rapid_cnn(shape: tuple[int, ...], classes: int, width: int) -> nn.Module:
    """Build the rapid recipe's network. It shrinks the image early, since large feature maps take a CPU's time."""
    channels, rows, columns = shape
    layers: list[nn.Module] = [_Centred()]
    for widening, kernel, stride in [(1, 4, 2), (3, 3, 2), (3, 3, 1), (4, 3, 2)]:
        convolution = nn.Conv2d(channels, widening * width, kernel, stride, 1, bias=False)
        if stride == 1:
            nn.init.dirac_(convolution.weight)  # As in airbench, a layer learns sooner from the identity.
        channels = widening * width
        layers += [convolution, nn.BatchNorm2d(channels), nn.SiLU()]
    # The first layer halves each side and rounds down. Two more halve it and round up.
    features = channels * math.ceil(rows // 2 / 4) * math.ceil(columns // 2 / 4)
    head = nn.Linear(8 * width, classes)
    head.weight.data *= 0.1
    hidden = [nn.Linear(features, 8 * width, bias=False), nn.BatchNorm1d(8 * width), nn.SiLU()]
    return nn.Sequential(*layers, nn.Flatten(), *hidden, head)


def fc_a(shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 10), nn.Tanh(), nn.Linear(10, classes))


def fc_b(shape: tuple[int, ...], classes: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for before, after in pairwise([math.prod(shape), 2500, 2000, 1500, 1000, 500]):
        layers += [nn.Linear(before, after), nn.BatchNorm1d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(500, classes))


def cnn_a(shape: tuple[int, ...], classes: int) -> nn.Module:
    return _unpadded_cnn("cnn-a", shape, classes, filters=[32, 64], kernels=[3, 3])


def cnn_b(shape: tuple[int, ...], classes: int) -> nn.Module:
    return _unpadded_cnn("cnn-b", shape, classes, filters=[32, 48, 64, 64], kernels=[4, 4, 3, 2])


def _unpadded_cnn(
    name: str, shape: tuple[int, ...], classes: int, filters: Sequence[int], kernels: Sequence[int]
) -> nn.Module:
    channels, height, width = shape
    lost = sum(kernel - 1 for kernel in kernels)
    if min(height, width) < lost + 2:
        raise ModelError(f"{name} needs images of at least {lost + 2}×{lost + 2}; these are {height}×{width}.")
    layers: list[nn.Module] = []
    for count, kernel in zip(filters, kernels, strict=True):
        layers += [nn.Conv2d(channels, count, kernel), nn.ReLU()]
        channels = count
    features = channels * ((height - lost) // 2) * ((width - lost) // 2)
    layers += [nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(features, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, classes))
