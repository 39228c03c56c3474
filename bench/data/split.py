"""Labelled examples, served by the batch as float32. Pixels lie in [0, 1]."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.data.tabular.encoding import TableEncoding
from bench.errors import UsageError
from bench.models.libraries import imagenet_names

VALUES_PER_CHUNK = 1 << 20
_MANY_CLASSES = 25_000  # This exceeds ImageNet-21k, of which a small part may have any label.
_LEAST_MARKER = 99
_HARMLESS_SHARE = 0.05


class Split(ABC):
    """Examples of one `shape`, such as (C, H, W) or (features,), with int64 `labels` on the CPU."""

    shape: tuple[int, ...]
    labels: Tensor
    targets: Tensor | None = None  # Attacks aim at these classes, if a table's column gives them.
    streamed = False  # If so, examples are decoded from files each time.

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def classes_present(self) -> int:
        return len(self.labels.unique())

    def names(self) -> list[str] | None:
        """Return the examples' file names, if they have any."""
        return None

    def saved_arrays(self, points: Tensor, clean: Tensor) -> dict[str, NDArray[Any]]:
        """Name the arrays that show a user one attacked point for each example. Both tensors are on the CPU."""
        files = {"files": np.array(names)} if (names := self.names()) else {}
        return {"x_adv": points.numpy(), "x_clean": clean.numpy(), **files}

    def inputs(self, indices: Tensor) -> Tensor:
        """Return a new contiguous float32 batch on the split's device. `indices` may be there or on the CPU."""
        return as_pixels(self.stored(indices))

    def part(self, count: int | None) -> "Split":
        """Return that many examples that represent the whole. A smaller part is the start of a larger one."""
        return self if count is None or count >= len(self) else self.select(representative_order(self.labels)[:count])

    def spread(self, count: int) -> Self:
        """Return up to that many examples, at even steps through the split."""
        return self if count >= len(self) else cast(Self, self.select(torch.arange(count) * len(self) // count))

    def chunks(self) -> Iterator[Tensor]:
        """Yield all the examples, a few at a time, on the CPU and as they are stored: uint8 or float32."""
        for indices in torch.arange(len(self)).split(_rows_per_chunk(self.shape)):
            yield self.stored(indices).cpu()

    def digest(self) -> str:
        """Hash the examples and labels in order. The hash is the same whatever format they came in."""
        sha = hashlib.sha256(repr((len(self), *self.shape)).encode())
        sha.update(self.labels.numpy().tobytes())
        for chunk in self.chunks():
            sha.update(compact(chunk).contiguous().numpy().tobytes())
        return sha.hexdigest()

    def fingerprint(self) -> str:
        """Identify the examples as `digest` does, but without decoding files: those count by their bytes."""
        return self.digest()

    @abstractmethod
    def select(self, indices: Tensor) -> "Split":
        """Return a split of these examples, in this order."""

    @abstractmethod
    def to(self, device: torch.device | str) -> "Split":
        """Return a split that delivers the same examples on `device`."""

    @abstractmethod
    def stored(self, indices: Tensor) -> Tensor:
        """Return a copy of these examples on the split's device, as uint8 or float32."""


class ArraySplit(Split):
    """Examples resident in one tensor: pixels as uint8, or any values as float32."""

    def __init__(self, examples: Tensor, labels: Tensor) -> None:
        self.examples = examples
        self.labels = labels
        self.shape = tuple(examples.shape[1:])

    def select(self, indices: Tensor) -> "ArraySplit":
        return ArraySplit(self.stored(indices), self.labels[indices.cpu()])

    def to(self, device: torch.device | str) -> "ArraySplit":
        return ArraySplit(self.examples.to(device), self.labels)

    def stored(self, indices: Tensor) -> Tensor:
        return self.examples[indices.to(self.examples.device)]


@dataclass(frozen=True)
class Dataset:
    name: str
    classes: int
    train: Split | None
    test: Split | None
    augmentation: str  # Training uses this unless --augment is given.
    note: str = ""  # Results on this data repeat this caveat.
    stored_shape: tuple[int, ...] | None = None  # An example had this shape in its array, and a model may expect it.
    stored_channels_last: bool = False
    class_names: dict[str, int] = field(default_factory=dict)  # It gives each name's label.
    class_order: str | None = None  # It says how the names became labels, as `Labelling.order` does.
    notices: tuple[str, ...] = ()  # These tell the user of the choices that were made in reading.
    value_range: tuple[float, float] | None = None  # This is --range.
    table: TableEncoding | None = None  # It says how a table's rows became the examples.
    tests_all_rows_unasked: bool = False  # It is a table with no split, and not the one that training divided.

    def label_names(self) -> list[str] | None:
        """List the classes' names by label, if they have names."""
        if self.class_order == "imagenet":
            return imagenet_names()
        names = {label: name for name, label in self.class_names.items() if self.table or not name.isdecimal()}
        return [names.get(label, str(label)) for label in range(self.classes)] if names else None


def as_pixels(batch: Tensor) -> Tensor:
    """Convert stored examples to contiguous float32 in [0, 1]."""
    batch = batch.contiguous()
    if batch.dtype != torch.uint8:
        return batch
    return batch.float().div_(255) if batch.is_cpu else _levels(batch.device)[batch.int()]


def representative_order(labels: Tensor) -> Tensor:
    """Order the examples so that the first n represent the whole, for any n.

    That is their given order if they look shuffled, and otherwise one fixed shuffle.
    """
    _, classes, sizes = labels.unique(return_inverse=True, return_counts=True)
    if _looks_shuffled(classes, sizes / len(labels)):
        return torch.arange(len(labels))
    return stratified_order(labels)


def stratified_order(labels: Tensor) -> Tensor:
    """Shuffle the examples in one fixed way, so that the first n have each class's share, for any n."""
    _, classes, sizes = labels.unique(return_inverse=True, return_counts=True)
    random = np.random.RandomState(0)  # Its stream is frozen across NumPy versions.
    shuffled = torch.from_numpy(random.permutation(len(labels)))
    by_class = shuffled[classes[shuffled].argsort(stable=True)]
    sorted_classes = classes[by_class]
    class_starts = sizes.cumsum(0) - sizes
    rank_in_class = torch.arange(len(labels)) - class_starts[sorted_classes]
    # Each class is spread evenly over the order, from a random offset.
    offsets = torch.from_numpy(random.rand(len(sizes)))
    places = (rank_in_class + offsets[sorted_classes]) / sizes[sorted_classes]
    return by_class[places.argsort(stable=True)]


def _looks_shuffled(classes: Tensor, shares: Tensor) -> bool:
    """Say whether classes come mixed, and the first 4, 8, 16, … examples have the shares of a random sample."""
    repeats_by_chance = float(shares.square().sum())
    repeats = (classes[1:] == classes[:-1]).float().mean()
    if len(classes) > 1 and repeats > repeats_by_chance + (1 - repeats_by_chance) / 4:
        return False
    by_size = shares.argsort(stable=True)
    for power in range(2, len(classes).bit_length()):
        count = 2**power
        excess = classes[:count].bincount(minlength=len(shares)) / count - shares
        # This bounds the mean distance of a random sample's shares from those of the whole.
        usual_distance = torch.minimum(2 * shares, (shares / count).sqrt()).sum()
        unusual_distance = float(excess.abs().sum() - usual_distance) / 2
        # The first examples may also lean towards low labels, or towards large classes.
        leaning = float(torch.cat([excess.cumsum(0), excess[by_size].cumsum(0)]).abs().max())
        # A random sample exceeds this less than once in 10,000 times (the McDiarmid and DKW inequalities).
        if max(unusual_distance, leaning) > max(math.sqrt(5 / count), _HARMLESS_SHARE):
            return False
    return True


def refuse_stray_label(labels: Sequence[float], name: str, advice: str = "") -> None:
    """Refuse a label far above the others, since the largest label sets the size of a network's last layer."""
    counts = Counter(labels)
    *rest, top = sorted(counts) or [0]
    # A rare 255 or 999, far above classes that count from 0 without a gap, marks an unknown class.
    rest_has_no_gap = len(rest) > 1 and rest[-1] == len(rest) - 1
    is_far_above = top >= max(_LEAST_MARKER, 9 * len(rest))
    is_rare = counts[top] < len(labels) / 20
    if (rest_has_no_gap and is_far_above and is_rare) or top >= max(_MANY_CLASSES, 10 * len(counts)):
        raise UsageError(
            f"{name} holds the label {top:,.0f} but only {len(counts):,} different labels. Labels count the classes "
            f"from 0: correct it, or remove those examples.{advice}"
        )


def usual_augmentation(shape: tuple[int, ...]) -> str:
    return "crop-flip" if len(shape) == 3 and shape[0] == 3 else "none"


def compact(examples: Tensor) -> Tensor:
    """Return examples on the CPU as uint8 if every value is k/255, and otherwise as float32."""
    if examples.dtype == torch.uint8:
        return examples
    levels = torch.empty_like(examples, dtype=torch.uint8)
    rows = _rows_per_chunk(examples.shape[1:])
    for chunk, target in zip(examples.split(rows), levels.split(rows), strict=True):
        nearest = chunk.float().mul(255).round_().clamp_(0, 255)
        # Dividing by 255 and multiplying by 1/255 differ in the last bit.
        if (nearest.div(255).to(chunk.dtype) - chunk).abs_().max().item() > torch.finfo(torch.float32).eps:
            return examples.float()
        target.copy_(nearest)
    return levels


def _rows_per_chunk(shape: tuple[int, ...]) -> int:
    return max(1, VALUES_PER_CHUNK // math.prod(shape))


@cache
def _levels(device: torch.device) -> Tensor:
    """Tabulate k/255 as the CPU computes it. A GPU multiplies by the reciprocal, which rounds differently."""
    return (torch.arange(256, dtype=torch.float32, device="cpu") / 255).to(device)
