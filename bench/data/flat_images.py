"""Telling images that were flattened into rows from other vectors, by whether neighbouring values correlate."""

import math

import torch
from torch import Tensor

_SMALLEST_SIDE = 8  # Tables often have 4, 9, 12 or 16 columns.
_SAMPLE_VALUES = 1 << 20
_LEAST_SMOOTHNESS = 0.02  # A small digit on a background of noise reaches 0.03.
_STANDARD_ERRORS = 3


def restore_images(arrays: list[Tensor]) -> list[Tensor]:
    """Reshape arrays of equally long vectors to NCHW if they hold square images. Otherwise leave them as they are."""
    length = arrays[0].shape[1]
    channels = 1 if math.isqrt(length) ** 2 == length else 3
    side = math.isqrt(length // channels)
    if channels * side**2 != length or side < _SMALLEST_SIDE:
        return arrays

    def channels_first(x: Tensor) -> Tensor:
        return x.reshape(-1, channels, side, side)

    def channels_last(x: Tensor) -> Tensor:
        return x.reshape(-1, side, side, channels).permute(0, 3, 1, 2)

    sample = torch.cat([_sample(x) for x in arrays])
    smoothness = {order: _smoothness(order(sample)) for order in (channels_first, channels_last)}
    order = max(smoothness, key=smoothness.__getitem__)
    if smoothness[order] > _least_smoothness(sample):
        return [order(x) for x in arrays]
    # Dense 8-bit values are pixels even if they are noise; word counts are sparse.
    if all(x.dtype == torch.uint8 for x in arrays) and sample.count_nonzero() > sample.numel() / 2:
        return [channels_first(x) for x in arrays]
    return arrays


def are_pictures(images: Tensor) -> bool:
    """Say whether a pixel is more like the one below it than like one half a row on. In a smooth series it is not."""
    x = _centred(_sample(images))
    half_a_row_on = x.flatten(2).roll(x.shape[3] // 2, 2).view_as(x)
    down = (x[..., 1:, :] * x[..., :-1, :]).mean()
    aside = (x * half_a_row_on).mean()
    return _smoothness(x) > _least_smoothness(x) and bool(down > aside + _LEAST_SMOOTHNESS * x.square().mean())


def _least_smoothness(sample: Tensor) -> float:
    return _LEAST_SMOOTHNESS + _STANDARD_ERRORS / math.sqrt(sample.numel())


def _centred(images: Tensor) -> Tensor:
    x = images - (images.mean(0) if len(images) > 1 else 0)
    return x - x.mean((2, 3), keepdim=True)


def _sample(x: Tensor) -> Tensor:
    rows = x[:: math.ceil(x.numel() / _SAMPLE_VALUES)]
    return rows / 255 if rows.dtype == torch.uint8 else rows


def _smoothness(images: Tensor) -> float:
    """Measure how much more a pixel correlates with its neighbour than with any pixel, in the weaker direction.

    Both directions count because neighbouring words in a sorted vocabulary correlate too, but only along the rows.
    """
    x = _centred(images)
    across, down = (x[..., 1:] * x[..., :-1]).mean(), (x[..., 1:, :] * x[..., :-1, :]).mean()
    return float(torch.minimum(across, down) / x.square().mean().clamp_min(1e-12))
