"""Checking a user's arrays and bringing them into one layout."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.data.flat_images import are_pictures, restore_images
from bench.data.split import ArraySplit, Dataset, Split, compact, refuse_stray_label, usual_augmentation
from bench.errors import UsageError

Array = Tensor | NDArray[Any]
Range = tuple[float, float] | None  # The user's --range. Without one, the values are pixels.
_ROUNDING = 1e-6  # Resizing or mixing can leave a pixel this far outside [0, 1].
_STREAM_THEM = "Save the images as a folder of class folders, which is streamed."
_LEAST_UNDIVIDED_PEAK = 32  # Normalised pixels stay far below this, and pixels from 0 to 255 exceed it.


def split_from_arrays(x: Array, y: Array, value_range: Range = None) -> Split:
    """Make a split on the CPU of examples in memory. Floats keep their values, and vectors stay vectors."""
    split = checked_split(x, y, "x", "y", value_range)
    return ArraySplit(split.examples.float(), split.labels) if split.examples.is_floating_point() else split


def dataset_from_splits(
    name: str,
    splits: Mapping[str, ArraySplit],
    source: Path,
    array_shape: Sequence[int],
    note: str = "",
    value_range: Range = None,
) -> Dataset:
    """Make a data set of a file's "train" and "test" arrays. Flat arrays of pixels that show images become images."""
    shapes = {split.shape for split in splits.values()}
    if len(shapes) > 1:
        raise UsageError(
            f"In {source}, training examples are {describe_shape(splits['train'].shape)} "
            f"but test examples are {describe_shape(splits['test'].shape)}. They must match."
        )
    examples = [compact(split.examples) for split in splits.values()]
    flat = examples[0].ndim == 2 and not value_range
    if flat:
        examples = restore_images(examples)
    ready = {part: ArraySplit(x, splits[part].labels) for part, x in zip(splits, examples, strict=True)}
    classes = max(2, *(int(split.labels.max()) + 1 for split in ready.values()))
    shape = tuple(examples[0].shape[1:])
    stored = stored_layout(array_shape, shape)
    dataset = Dataset(name, classes, ready.get("train"), ready.get("test"), usual_augmentation(shape), note, **stored)
    if value_range:
        return replace(dataset, augmentation="none", value_range=value_range)
    if not flat or len(shape) == 1:
        return dataset
    pictures, channels_last = are_pictures(examples[0]), not examples[0].is_contiguous()
    notice = f"The {array_shape[1]:,} columns of {source} are read as {describe_shape(shape)} images"
    if channels_last:
        notice += ", channels last"
    if not pictures:
        notice += ", though they may not be images, so they are not augmented"
    return replace(
        dataset,
        augmentation=dataset.augmentation if pictures else "none",
        stored_channels_last=channels_last,
        notices=(f"{notice}. With --layout stored, the network gets them as columns.",),
    )


def stored_layout(array_shape: Sequence[int], shape: tuple[int, ...]) -> dict[str, Any]:
    """Return the fields of `Dataset` that say how examples of `shape` lay in their array of `array_shape`."""
    stored = tuple(array_shape[1:])
    return {"stored_shape": stored, "stored_channels_last": len(stored) == 3 and stored != shape}


def checked_split(x: Array, y: Array, x_name: str, y_name: str, value_range: Range = None) -> ArraySplit:
    """Check examples and their labels together. The names say in messages where the arrays came from."""
    examples, labels = checked_examples(x, x_name, value_range), checked_labels(y, y_name)
    if len(examples) != len(labels):
        raise UsageError(f"{x_name} holds {len(examples):,} examples but {y_name} holds {len(labels):,} labels.")
    return ArraySplit(examples, labels)


def checked_examples(x: Array, name: str, value_range: Range = None) -> Tensor:
    """Return the examples with channels first. Pixels are uint8, or floats in [0, 1] that keep their precision."""
    x = as_tensor(x, name)
    return _channels_first(_within(value_range, x, name) if value_range else _pixels(x, name), name)


def require_memory(stored_bytes: int, source: Path | str, advice: str = _STREAM_THEM) -> None:
    needed, free = 2 * stored_bytes, psutil.virtual_memory().available  # Converting or selecting makes one copy.
    if needed > free:
        raise UsageError(f"{source} needs {needed / 1e9:,.1f} GB of memory and {free / 1e9:,.1f} GB is free. {advice}")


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


def _within(value_range: tuple[float, float], x: Tensor, name: str) -> Tensor:
    """Take the values as they are, integers too."""
    (least, most), x = value_range, x.float()
    if not x.isfinite().all():
        raise UsageError(f"{name} holds NaN or infinite values.")
    low, high, rounding = x.min().item(), x.max().item(), _ROUNDING * max(abs(least), abs(most))
    if low < least - rounding or high > most + rounding:
        raise UsageError(f"{name} holds values from {low:.6g} to {high:.6g}, outside --range {least:g},{most:g}.")
    return x.clamp(least, most)


def _pixels(x: Tensor, name: str) -> Tensor:
    if x.dtype == torch.uint8:
        return x
    if x.dtype == torch.bool:
        return x.to(torch.uint8) * 255
    low, high = x.min().item(), x.max().item()
    advice = "Give raw pixels, as uint8 or as floats in [0, 1]; normalisation goes in --normalize."
    if not np.isfinite([low, high]).all():
        raise UsageError(f"{name} holds NaN or infinite values. {advice}")
    advice += " If these are no pixels, give their range with --range LOW,HIGH."
    if x.is_floating_point():
        if low >= -_ROUNDING and high <= 1 + _ROUNDING:
            return x if low >= 0 and high <= 1 else x.clamp(0, 1)
        is_undivided = low >= 0 and _LEAST_UNDIVIDED_PEAK < high <= 255
        cause = "it looks as if it still needs dividing by 255" if is_undivided else "outside [0, 1]"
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
