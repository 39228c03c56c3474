"""Checking a user's arrays and bringing them into one layout."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.data.split import ArraySplit, Dataset, Split, compact, refuse_stray_label, usual_augmentation
from bench.errors import UsageError

Array = Tensor | NDArray[Any]
ROUNDING = 1e-6  # how far outside [0, 1] resizing or mixing can leave a pixel
SMALLEST_SIDE = 8  # tables often have 4, 9, 12 or 16 columns
SAMPLE_VALUES = 1 << 20
LEAST_SMOOTHNESS = 0.02  # a small digit on a background of noise reaches 0.03


def split_from_arrays(x: Array, y: Array) -> Split:
    """Examples already in memory, on the CPU. Floats keep their values and vectors stay vectors."""
    split = checked_split(x, y, "x", "y")
    return ArraySplit(split.examples.float(), split.labels) if split.examples.is_floating_point() else split


def dataset_from_splits(
    name: str, splits: Mapping[str, ArraySplit], source: Path, array_shape: Sequence[int], note: str = ""
) -> Dataset:
    """The checked "train" and "test" arrays of a file, as bytes where that is exact and as images if they are."""
    shapes = {split.shape for split in splits.values()}
    if len(shapes) > 1:
        raise UsageError(
            f"In {source}, training examples are {describe_shape(splits['train'].shape)} "
            f"but test examples are {describe_shape(splits['test'].shape)}. They must match."
        )
    examples = [compact(split.examples) for split in splits.values()]
    flat = examples[0].ndim == 2
    if flat:
        examples = restore_images(examples)
    ready = {part: ArraySplit(x, splits[part].labels) for part, x in zip(splits, examples, strict=True)}
    classes = max(2, *(int(split.labels.max()) + 1 for split in ready.values()))
    shape = tuple(examples[0].shape[1:])
    stored = stored_layout(array_shape, shape)
    dataset = Dataset(name, classes, ready.get("train"), ready.get("test"), usual_augmentation(shape), note, **stored)
    if not flat or len(shape) == 1:
        return dataset
    pictures, channels_last = are_pictures(examples[0]), not examples[0].is_contiguous()
    notice = f"The {array_shape[1]:,} columns of {source} are read as {describe_shape(shape)} images"
    notice += ", channels last" if channels_last else ""
    notice += "" if pictures else ", though they may be none, so they are not augmented"
    return replace(
        dataset,
        augmentation=dataset.augmentation if pictures else "none",
        stored_channels_last=channels_last,
        notices=(f"{notice}. With --layout stored, the network gets them as columns.",),
    )


def stored_layout(array_shape: Sequence[int], shape: tuple[int, ...]) -> dict[str, Any]:
    """The fields of a Dataset whose examples, of `shape`, came from an array of `array_shape`."""
    stored = tuple(array_shape[1:])
    return {"stored_shape": stored, "stored_channels_last": len(stored) == 3 and stored != shape}


def checked_split(x: Array, y: Array, x_name: str, y_name: str) -> ArraySplit:
    """Check examples and their labels together. The names say in messages where the arrays came from."""
    examples, labels = checked_examples(x, x_name), checked_labels(y, y_name)
    if len(examples) != len(labels):
        raise UsageError(f"{x_name} holds {len(examples):,} examples but {y_name} holds {len(labels):,} labels.")
    return ArraySplit(examples, labels)


def checked_examples(x: Array, name: str) -> Tensor:
    """Return the examples with channels first, as uint8 or as floats in [0, 1] that keep their precision."""
    return _channels_first(_pixels(as_tensor(x, name), name), name)


def require_memory(stored_bytes: int, source: Path | str) -> None:
    needed, free = 2 * stored_bytes, psutil.virtual_memory().available  # converting or selecting makes one copy
    if needed > free:
        raise UsageError(
            f"{source} needs {needed / 1e9:,.1f} GB of memory and {free / 1e9:,.1f} GB is free. "
            "Save the images as a folder of class folders, which is streamed."
        )


def describe_shape(shape: tuple[int, ...]) -> str:
    return f"vectors of {shape[0]}" if len(shape) == 1 else "×".join(map(str, shape))


def as_tensor(values: Array, name: str) -> Tensor:
    if isinstance(values, Tensor):
        tensor = values.detach().cpu()
    else:
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise UsageError(f"{name} must hold numbers, but holds values of type {array.dtype}.")
        # torch takes neither a foreign byte order, nor negative strides, nor read-only memory.
        tensor = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"])).reshape(array.shape)
    if tensor.numel() == 0:
        raise UsageError(f"{name} is empty.")
    return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor


def _pixels(x: Tensor, name: str) -> Tensor:
    if x.dtype == torch.uint8:
        return x
    if x.dtype == torch.bool:
        return x.to(torch.uint8) * 255
    low, high = x.min().item(), x.max().item()
    advice = "Give raw pixels, as uint8 or as floats in [0, 1]; normalisation goes in --normalize."
    if not np.isfinite([low, high]).all():
        raise UsageError(f"{name} holds NaN or infinite values. {advice}")
    if x.is_floating_point():
        if low >= -ROUNDING and high <= 1 + ROUNDING:
            return x if low >= 0 and high <= 1 else x.clamp(0, 1)
        cause = "it looks as if it still needs dividing by 255" if low >= 0 and 32 < high <= 255 else "outside [0, 1]"
        raise UsageError(f"{name} holds floats from {low:.4g} to {high:.4g}: {cause}. {advice}")
    if low < 0 or high > 255 or high == 1:
        raise UsageError(f"{name} holds integers from {low} to {high}, so its scale is unclear. {advice}")
    return x.to(torch.uint8)


def _channels_first(x: Tensor, name: str) -> Tensor:
    if x.ndim in (2, 5):
        return x
    if x.ndim == 3:
        return x[:, None]
    if x.ndim != 4:
        raise UsageError(f"{name} has shape {tuple(x.shape)}. Expected NCHW, NHWC, NHW, NCDHW or (N, features).")
    first, last = x.shape[1], x.shape[3]
    channels_last = first not in (1, 3) and (last in (1, 3) or last < min(first, x.shape[2]))
    return x.permute(0, 3, 1, 2) if channels_last else x


def checked_labels(labels: Array, name: str) -> Tensor:
    """Return one class number for each example. The labels may be one-hot."""
    y = as_tensor(labels, name)
    if y.ndim == 2 and y.shape[1] > 1:
        if not (((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all()):
            raise UsageError(f"{name} has shape {tuple(y.shape)} but is not one-hot. Give one class per example.")
        return y.to(torch.uint8).argmax(1)
    if y.ndim > 2:
        raise UsageError(f"{name} has shape {tuple(y.shape)}. Labels are (N,), (N, 1) or one-hot.")
    y = y.reshape(-1)
    refuse_stray_label(y[y.isfinite()].tolist(), name)
    numbers = y.long()
    wrong = (numbers != y) | (numbers < 0)
    if wrong.any():
        raise UsageError(f"{name} holds the label {y[wrong][0].item():g}. Labels are whole numbers from 0.")
    return numbers


def restore_images(arrays: list[Tensor]) -> list[Tensor]:
    """Arrays of equally long vectors, all as NCHW if they hold square images, else as they came."""
    length = arrays[0].shape[1]
    channels = 1 if math.isqrt(length) ** 2 == length else 3
    side = math.isqrt(length // channels)
    if channels * side**2 != length or side < SMALLEST_SIDE:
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
    """Whether a pixel is more like the one below it than like one half a row on. In a smooth series it is not."""
    x = _centred(_sample(images))
    down, aside = (x[..., 1:, :] * x[..., :-1, :]).mean(), (x * x.flatten(2).roll(x.shape[3] // 2, 2).view_as(x)).mean()
    return _smoothness(x) > _least_smoothness(x) and bool(down > aside + LEAST_SMOOTHNESS * x.square().mean())


def _least_smoothness(sample: Tensor) -> float:
    return LEAST_SMOOTHNESS + 3 / math.sqrt(sample.numel())  # three standard errors


def _centred(images: Tensor) -> Tensor:
    x = images - (images.mean(0) if len(images) > 1 else 0)
    return x - x.mean((2, 3), keepdim=True)


def _sample(x: Tensor) -> Tensor:
    rows = x[:: math.ceil(x.numel() / SAMPLE_VALUES)]
    return rows / 255 if rows.dtype == torch.uint8 else rows


def _smoothness(images: Tensor) -> float:
    """How much more a pixel correlates with its neighbour than with any pixel, in the weaker direction.

    Both directions count because neighbouring words in a sorted vocabulary correlate too, but only along the rows.
    """
    x = _centred(images)
    across, down = (x[..., 1:] * x[..., :-1]).mean(), (x[..., 1:, :] * x[..., :-1, :]).mean()
    return float(torch.minimum(across, down) / x.square().mean().clamp_min(1e-12))
