"""Data that a caller hands over: arrays, a torch Dataset or a DataLoader."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from bench.data.arrays import as_tensor, require_memory, split_from_arrays, stored_layout
from bench.data.split import Dataset
from bench.errors import UsageError
from bench.files import replacing
from bench.wording import dimensions

_KEYS = {
    "inputs": ("x", "image", "images", "img", "pixel_values", "input", "inputs", "data", "features"),
    "labels": ("y", "label", "labels", "target", "targets"),
}


def dataset_in_memory(x: Any, y: Any, count: int | None = None) -> Dataset:
    """Test data. With no `y`, `x` yields both; then only its first `count` examples are read."""
    if y is None:
        x, y = gathered(x, count)
    elif isinstance(x, torch_data.Dataset | torch_data.DataLoader):
        raise UsageError("A Dataset or DataLoader brings its own labels: leave out y.")
    x = as_tensor(x, "x")
    split = split_from_arrays(x, y)
    return Dataset("arrays", int(split.labels.max()) + 1, None, split, "none", **stored_layout(x.shape, split.shape))


def saved_for_training(data: Any, folder: Path) -> Path:
    """Write a Dataset or DataLoader, or a (train, test) pair of them, as an .npz file named by its content."""
    paired = isinstance(data, tuple | list) and len(data) == 2
    parts = dict(zip(("train", "test"), map(gathered, data if paired else [data]), strict=False))
    digest = "".join(split_from_arrays(x, y).digest()[:6] for x, y in parts.values())
    arrays: dict[str, Any] = {
        f"{role}_{part}": values.numpy()
        for part, pair in parts.items()
        for role, values in zip("xy", pair, strict=True)
    }
    if not (path := folder / f"data-{digest}.npz").exists():
        with replacing(path) as file:
            np.savez(file, **arrays)
    return path


def gathered(source: Any, count: int | None = None) -> tuple[Tensor, Tensor]:
    """The inputs and the labels of every example, in an order that does not change from call to call."""
    if isinstance(source, Tensor | np.ndarray) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise UsageError("Give the labels as y, or give a Dataset or DataLoader that yields inputs and labels.")
    inputs: list[Tensor] = []
    labels: list[Tensor] = []
    read = 0
    for x, y in _batches(source, shuffle=count is not None):
        if inputs and x.shape[1:] != inputs[0].shape[1:]:
            sizes = f"{dimensions(inputs[0].shape[1:])} and {dimensions(x.shape[1:])}"
            raise UsageError(f"The examples differ in shape ({sizes}). Resize them in the data set's transform.")
        if not inputs:
            examples = count or (len(source) * len(x) if _has_length(source) else 0)
            require_memory(examples * x[0].nbytes, f"The {type(source).__name__}")
        inputs.append(x)
        labels.append(y)
        if (read := read + len(x)) >= (count or read + 1):
            break
    if not inputs:
        raise UsageError(f"The {type(source).__name__} is empty.")
    return torch.cat(inputs), torch.cat(labels)


def _has_length(source: Any) -> bool:
    return hasattr(source.dataset if isinstance(source, torch_data.DataLoader) else source, "__len__")


def _batches(source: Any, shuffle: bool) -> Iterator[tuple[Tensor, Tensor]]:
    pairs: Iterable[tuple[Tensor, Tensor]]
    if isinstance(source, torch_data.DataLoader):
        pairs, batched = map(_pair, _in_order(source, shuffle)), True
    elif hasattr(source, "__getitem__") and hasattr(source, "__len__"):
        pairs, batched = (_pair(source[index]) for index in range(len(source))), False
    else:
        pairs, batched = map(_pair, source), False
    for x, y in pairs:
        # Only the labels tell a list of batches from a list of examples.
        whole = batched or (
            y.ndim > 0 and x.ndim > 1 and len(y) == len(x) and not isinstance(source, torch_data.Dataset)
        )
        yield (x, y) if whole and y.ndim else (x[None], y[None])


def _in_order(loader: Any, shuffle: bool) -> Any:
    """Without `drop_last`. A shuffling loader is read in its data set's order, or for a part in one fixed shuffle."""
    if loader.batch_size is None:
        return loader
    order = None
    if not isinstance(loader.dataset, torch_data.IterableDataset):
        order = list(loader.sampler)
        if isinstance(loader.sampler, torch_data.RandomSampler | torch_data.SubsetRandomSampler):
            order.sort()
            if shuffle:
                np.random.RandomState(0).shuffle(order)
    return torch_data.DataLoader(
        loader.dataset, loader.batch_size, sampler=order, num_workers=loader.num_workers, collate_fn=loader.collate_fn
    )


def _pair(item: Any) -> tuple[Tensor, Tensor]:
    parts = item
    if isinstance(item, Mapping):
        parts = [item[key] for keys in _KEYS.values() for key in [key for key in keys if key in item][:1]]
    if not isinstance(parts, tuple | list) or len(parts) < 2:
        found = f"the keys {', '.join(map(str, item))}" if isinstance(item, Mapping) else f"a {type(item).__name__}"
        raise UsageError(f"Each item of the data must be (input, label), or have the keys x and y; it has {found}.")
    x = parts[0].convert("RGB") if getattr(parts[0], "mode", None) in ("P", "RGBA", "CMYK") else parts[0]
    return as_tensor(x, "The data's input"), as_tensor(parts[1], "The data's label")
