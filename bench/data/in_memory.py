"""Data that a caller hands over: arrays, a torch Dataset or a DataLoader."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from bench.data.arrays import Range, as_tensor, checked_labels, require_memory, split_from_arrays, stored_layout
from bench.data.settings import DataSettings
from bench.data.split import Dataset, representative_order
from bench.errors import UsageError
from bench.files import replacing, write_file
from bench.settings import parse_settings
from bench.wording import dimensions

_INPUT_KEYS = ("x", "image", "images", "img", "pixel_values", "input", "inputs", "data", "features")
_LABEL_KEYS = ("y", "label", "labels", "target", "targets")
_USUAL_BATCH_SIZE = 64
_FEWEST_TO_SEE_SORTING = 10
_FEWEST_PER_CLASS_TO_SEE_SORTING = 4


def dataset_in_memory(x: Any, y: Any, count: int | None = None, value_range: Range = None) -> Dataset:
    """Make test data of arrays. Without `y`, `x` yields pairs, of which `count` representative ones are kept."""
    if y is None:
        x, y = gathered(x, count)
    elif isinstance(x, torch_data.Dataset | torch_data.DataLoader):
        raise UsageError("A Dataset or DataLoader brings its own labels: leave out y.")
    x = as_tensor(x, "x")
    split = split_from_arrays(x, y, value_range)
    layout = stored_layout(x.shape, split.shape)
    return Dataset("arrays", int(split.labels.max()) + 1, None, split, "none", value_range=value_range, **layout)


def saved_for_training(data: Any, folder: Path, typed_range: object = None) -> Path:
    """Write a DataFrame, a Dataset or a DataLoader, or a (train, test) pair of the last two, as a file.

    The file is named by its content.
    """
    if hasattr(data, "to_parquet") and hasattr(data, "iloc"):
        content = data.to_parquet(index=False)
        write_file(path := folder / f"data-{hashlib.sha256(content).hexdigest()[:12]}.parquet", content)
        return path
    value_range = parse_settings(DataSettings, {"range": typed_range}).value_range
    paired = isinstance(data, tuple | list) and len(data) == 2
    parts = dict(zip(("train", "test"), map(gathered, data if paired else [data]), strict=False))
    digest = "".join(split_from_arrays(x, y, value_range).digest()[:6] for x, y in parts.values())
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
    """Read the input and the label of each example once, in an order that does not change from call to call."""
    if isinstance(source, Tensor | np.ndarray) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise UsageError("Give the labels as y, or give a Dataset or DataLoader that yields inputs and labels.")
    dataset: Any = source.dataset if isinstance(source, torch_data.DataLoader) else source
    has_length = hasattr(dataset, "__len__")
    expected = len(dataset) if has_length else count or 0
    order = None
    if has_length and hasattr(dataset, "__getitem__") and not isinstance(dataset, torch_data.IterableDataset):
        order = list(range(len(dataset))) if source is dataset else _each_once(source)
        if count and count < len(order) and len(labels := _labels(source, dataset, order)) == len(order):
            order = [order[place] for place in representative_order(labels)[:count].tolist()]
        expected = len(order)
    inputs: list[Tensor] = []
    targets: list[Tensor] = []
    read = 0
    for x, y in _batches(source, order):
        if inputs and x.shape[1:] != inputs[0].shape[1:]:
            sizes = f"{dimensions(inputs[0].shape[1:])} and {dimensions(x.shape[1:])}"
            raise UsageError(f"The examples differ in shape ({sizes}). Resize them in the data set's transform.")
        if not inputs:
            require_memory(expected * x[0].nbytes, f"The {type(source).__name__}")
        inputs.append(x)
        targets.append(y)
        read += len(x)
        if not has_length and count and read >= count:  # A stream with no length may have no end.
            _refuse_sorted_stream(checked_labels(torch.cat(targets), "The data's label"), source)
            break
    if not inputs:
        raise UsageError(f"The {type(source).__name__} is empty.")
    return torch.cat(inputs), torch.cat(targets)


def _each_once(loader: Any) -> list[Any]:
    """List the indices that a loader draws from, however often and in whatever order it would draw them."""
    sampler = loader.batch_sampler or loader.sampler
    sampler = sampler.sampler if type(sampler) is torch_data.BatchSampler else sampler
    if type(sampler) is torch_data.WeightedRandomSampler:
        return list(sampler.weights.nonzero().flatten().tolist())
    if type(sampler) is torch_data.RandomSampler:
        return list(range(len(sampler.data_source)))
    if type(sampler) is torch_data.DistributedSampler:
        return list(range(len(loader.dataset)))
    most = len(loader.dataset) + 1  # A sampler may have no end.

    def one_pass() -> list[Any]:
        return [index for drawn in islice(sampler, most) for index in np.ravel(drawn).tolist()]

    first, second = one_pass(), one_pass()
    if len(set(first)) < len(first) or set(first) != set(second):
        raise UsageError(
            f"The loader's sampler, {type(sampler).__name__}, repeats examples or draws other ones each time. "
            "Pass the data set itself, or a Subset of it."
        )
    return first if first == second else sorted(first)


def _labels(source: Any, dataset: Any, order: list[Any]) -> Tensor:
    """Get the labels by which a part is chosen. torchvision's data sets list them, which saves decoding any image."""
    rows = order
    while type(dataset) is torch_data.Subset:
        dataset, rows = dataset.dataset, [int(dataset.indices[row]) for row in rows]
    listed = getattr(dataset, "targets", None)
    if isinstance(listed, list | Tensor | np.ndarray) and np.shape(listed) == (len(dataset),):
        return torch.from_numpy(np.unique(np.asarray(listed)[rows], return_inverse=True)[1])
    return checked_labels(torch.cat([y for _, y in _batches(source, order)]), "The data's label")


def _refuse_sorted_stream(labels: Tensor, source: Any) -> None:
    changes = int((labels[1:] != labels[:-1]).sum())
    classes = len(labels.unique())
    is_enough_to_tell = len(labels) >= max(_FEWEST_TO_SEE_SORTING, _FEWEST_PER_CLASS_TO_SEE_SORTING * classes)
    if is_enough_to_tell and changes < classes:
        raise UsageError(
            f"The {type(source).__name__} seems sorted by class, so its first {len(labels):,} examples do not stand "
            "for the rest. Shuffle it, or leave out n."
        )


def _batches(source: Any, order: list[Any] | None) -> Iterator[tuple[Tensor, Tensor]]:
    is_loader = isinstance(source, torch_data.DataLoader)
    if is_loader:
        items: Iterable[Any] = _loader_in_order(source, order)
    else:
        items = source if order is None else (source[index] for index in order)
    for x, y in map(_pair, items):
        if is_loader or isinstance(source, torch_data.Dataset):
            is_batch = is_loader and y.ndim > 0
        else:  # Only the labels tell a list of batches from a list of examples.
            is_batch = y.ndim > 0 and x.ndim > 1 and len(y) == len(x)
        yield (x, y) if is_batch else (x[None], y[None])


def _loader_in_order(loader: Any, order: list[Any] | None) -> Iterable[Any]:
    """Build a loader like the user's that reads the examples in `order`, and drops none."""
    size = loader.batch_size
    if not size and loader.batch_sampler:
        size = getattr(loader.batch_sampler, "batch_size", _USUAL_BATCH_SIZE)
    sampler: Any = order
    if order and not size and isinstance(loader.sampler, torch_data.BatchSampler):  # Its data set takes lists.
        sampler = torch_data.BatchSampler(order, loader.sampler.batch_size, drop_last=False)
    return torch_data.DataLoader(
        loader.dataset,
        size,
        sampler=sampler,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
    )


def _pair(item: Any) -> tuple[Tensor, Tensor]:
    parts = item
    if isinstance(item, Mapping):
        keys = [next((key for key in usual if key in item), None) for usual in (_INPUT_KEYS, _LABEL_KEYS)]
        parts = [item[key] for key in keys if key]
    if not isinstance(parts, tuple | list) or len(parts) < 2:
        found = f"the keys {', '.join(map(str, item))}" if isinstance(item, Mapping) else f"a {type(item).__name__}"
        raise UsageError(f"Each item of the data must be (input, label), or have the keys x and y; it has {found}.")
    x = parts[0].convert("RGB") if getattr(parts[0], "mode", None) in ("P", "RGBA", "CMYK") else parts[0]
    return as_tensor(x, "The data's input"), as_tensor(parts[1], "The data's label")
