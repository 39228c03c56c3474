"""Networks without shortcuts: the CPU baseline, the rapid recipe's two, and the four of Friendly Training."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.errors import ModelError

RAPID_WIDTH = 16
_PATCH = 4
# A model of photographs: a wave's variance falls as 1 / (frequency² + offset), and is lower in hue than in brightness.
_FREQUENCY_OFFSET, _VARIANCE_OF_HUE = 0.08, 0.04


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
    return nn.Sequential(*layers, nn.Flatten(), *_rapid_head(features, 8 * width, classes))


def _rapid_head(features: int, width: int, classes: int) -> list[nn.Module]:
    head = nn.Linear(width, classes)
    head.weight.data *= 0.1
    return [nn.Linear(features, width, bias=False), nn.BatchNorm1d(width), nn.SiLU(), head]


class _CosinePatches(nn.Module):
    """Describes each 4×4 patch by its strongest cosine waves, with the fainter ones amplified. It learns nothing.

    A strided convolution could do the same, but its gradient for the input takes a CPU many times longer.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, channels: int, waves: int) -> None:
        super().__init__()
        down, across, colour = torch.cartesian_prod(*map(torch.arange, (_PATCH, _PATCH, channels))).T
        variances = torch.where(colour == 0, 1, _VARIANCE_OF_HUE) / (down**2 + across**2 + _FREQUENCY_OFFSET)
        every_wave = torch.kron(torch.kron(_cosines(_PATCH), _cosines(_PATCH)), _cosines(channels))
        strongest = variances.argsort(descending=True, stable=True)[:waves]
        # This goes half way to equal variances. Going the whole way costs accuracy under ℓ∞.
        weight = 2 * (every_wave / variances[:, None] ** 0.25)[strongest]
        self.register_buffer("weight", weight)
        self.register_buffer("bias", -0.5 * weight.sum(1))  # Mid-grey gives zero.

    def forward(self, x: Tensor) -> Tensor:
        grid = x.permute(0, 2, 3, 1).unflatten(2, (-1, _PATCH)).unflatten(1, (-1, _PATCH))
        return F.linear(grid.transpose(2, 3).flatten(3), self.weight, self.bias).permute(0, 3, 1, 2)


def _cosines(length: int) -> Tensor:
    """Return the discrete cosine transform's waves as rows of length one, the slowest first."""
    frequencies = torch.arange(length)
    return F.normalize(torch.cos(math.pi * torch.outer(frequencies, frequencies + 0.5) / length), dim=1)


class _FlattenedByPosition(nn.Module):
    """Flattens feature maps in the order in which they lie in memory, so that nothing is copied."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


def patch_cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Build the network for a single epoch. Its widths are multiples of 16, which fill a CPU's vector registers."""
    channels, rows, columns = shape
    layers: list[nn.Module] = []
    if rows % _PATCH or columns % _PATCH:
        layers.append(nn.ConstantPad2d((0, -columns % _PATCH, 0, -rows % _PATCH), 0.5))
    waves = 16 * math.ceil(channels / 3)
    layers.append(_CosinePatches(channels, waves))
    for before, after, stride in [(waves, 32, 1), (32, 32, 1), (32, 64, 2)]:
        convolution = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        if stride == 1:
            nn.init.dirac_(convolution.weight[:before])
        layers += [convolution, nn.BatchNorm2d(after), nn.SiLU()]
    features = 64 * math.ceil(rows / (2 * _PATCH)) * math.ceil(columns / (2 * _PATCH))
    return nn.Sequential(*layers, _FlattenedByPosition(), *_rapid_head(features, 96, classes))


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
