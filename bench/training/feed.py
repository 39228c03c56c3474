"""The training examples: what is held out, and the batches of each epoch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.data.augment import augment
from bench.data.checks import example_hashes, narrow_range, seen_record
from bench.data.layouts import LaidOutSplit, named_layout
from bench.data.loading import dataset_name, load_dataset, load_extra
from bench.data.split import Split
from bench.errors import UsageError
from bench.hardware.devices import generator_for
from bench.training.settings import TrainSettings


class Feed:
    """Order and augmentation depend on the seed and the epoch alone, so runs with one seed see the same batches."""

    def __init__(self, settings: TrainSettings, device: torch.device, processes: int = 1) -> None:
        self.settings, self.device, self._processes = settings, device, processes
        self.read(settings.class_order)

    def read(self, class_order: str | None) -> None:
        """Called again, as `layout` is set again, for a network that cannot take the data as it was first read."""
        settings, device, side = self.settings, self.device, self.settings.image_size
        self.dataset = load_dataset(
            settings.data,
            data_dir=Path(settings.data_dir) if settings.data_dir else None,
            image_size=(3, side, side) if side else None,
            class_order=class_order,
        )
        assert self.dataset.train is not None
        examples = self.dataset.train.select(torch.arange(len(self.dataset.train))[: settings.train_size])
        self._hashes: list[bytes] = []
        self.digest = self._digest(examples)
        self.warning = narrow_range(examples)
        self.layout = named_layout(settings.layout or "", self.dataset, examples.shape)
        self.augmentation = settings.augment or self.dataset.augmentation
        if self.augmentation != "none" and len(examples.shape) != 3:
            raise UsageError(f"--augment {self.augmentation} needs images, and {self.dataset.name} holds none.")

        held_out = settings.held_out(len(examples))
        # BatchNorm needs two examples in every process.
        fewest = 2 * self._processes
        if min(len(examples) - held_out, settings.batch_size) < fewest:
            raise UsageError(
                f"A batch needs at least {fewest} examples, but --batch-size is {settings.batch_size} and "
                f"{max(0, len(examples) - held_out)} of the {len(examples)} training examples are not held out."
            )
        # The same for every seed, and drawn at random because files are often sorted by class.
        order = torch.randperm(len(examples), generator=generator_for("cpu", "validation"))
        self._validation = examples.select(order[:held_out]).to(device)
        self.train = examples.select(order[held_out:]).to(device)
        self.labels = shuffled_share(self.train.labels, settings.label_noise).to(device)
        self.sizes = batch_sizes(len(self.train), settings.batch_size, fewest)

        extra = load_extra(settings.extra_data, examples.shape, self.dataset) if settings.extra_data else None
        self.extra = extra.to(device) if extra else None
        if self.extra is not None:
            self.digest += "+" + self._digest(self.extra)
            self._extra_labels = self.extra.labels.to(device)
            if (top := int(self.extra.labels.max())) >= self.dataset.classes:
                raise UsageError(f"--extra-data has label {top}, but there are {self.dataset.classes} classes.")

    def _digest(self, split: Split) -> str:
        return split.digest(lambda chunk: self._hashes.extend(example_hashes(chunk)))

    @property
    def validation(self) -> Split:
        return LaidOutSplit(self._validation, self.layout) if self.layout else self._validation

    def description(self) -> dict[str, Any]:
        """For the run's config. Its paths let the run be evaluated from any working directory."""
        data, folder = self.settings.data, self.settings.data_dir
        return {
            "data_sha256": self.digest,
            "data_note": self.dataset.note,
            "data_source": dataset_name(data) or str(Path(data).expanduser().resolve()),
            "data_dir": folder and str(Path(folder).expanduser().resolve()),
            "augment": self.augmentation,
            "class_names": self.dataset.class_names,
            "data_seen": seen_record(self._hashes, self.dataset.test),
        }

    def sample(self) -> Tensor:
        return self._laid_out(self.train.inputs(torch.arange(min(8, len(self.train)))))

    def _laid_out(self, x: Tensor) -> Tensor:
        return self.layout(x) if self.layout else x

    @property
    def examples(self) -> int:
        return len(self.train) + len(self.extra or ())

    def batches(self, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        return ((x, y) for x, y, _ in self.indexed_batches(epoch))

    def indexed_batches(self, epoch: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """With each example's number: its place in `train`, and after those its place in the extra data."""
        seed, count = self.settings.seed, len(self.train)
        order = torch.randperm(count, generator=generator_for("cpu", seed, epoch, "order")).to(self.device)
        generator = generator_for(self.device, seed, epoch, "augmentation")
        for indices in order.split(self.sizes):
            x, y = self.train.inputs(indices), self.labels[indices]
            if self.extra is not None and (replaced := round(self.settings.extra_ratio * len(y))):
                drawn = torch.randint(len(self.extra), (replaced,), generator=generator, device=self.device)
                # Spread evenly, so that BatchNorm sees the same mix in every process.
                rows = torch.arange(replaced, device=self.device) * len(y) // replaced
                x[rows], y[rows] = self.extra.inputs(drawn), self._extra_labels[drawn]
                indices[rows] = count + drawn
            yield self._laid_out(augment(x, self.augmentation, generator)), y, indices


def batch_sizes(examples: int, size: int, fewest: int) -> list[int]:
    """Every example is used; a remainder below `fewest` joins the batch before it."""
    sizes = [size] * (examples // size)
    if examples % size >= fewest:
        sizes.append(0)
    sizes[-1] += examples % size
    return sizes


def shuffled_share(labels: Tensor, share: float) -> Tensor:
    """Permute the labels of that share of the examples among themselves, the same way for every seed."""
    generator = generator_for("cpu", "label noise")
    chosen = torch.randperm(len(labels), generator=generator)[: round(share * len(labels))]
    noisy = labels.clone()
    noisy[chosen] = labels[chosen[torch.randperm(len(chosen), generator=generator)]]
    return noisy
