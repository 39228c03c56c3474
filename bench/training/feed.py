"""The training examples: what is held out, and the batches of each epoch."""

import math
import shutil
import sys
from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import joblib
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from bench.data import augment
from bench.data.faults import narrow_range, training_record
from bench.data.images import ImageSplit
from bench.data.layouts import LaidOutSplit, named_layout
from bench.data.loading import load_dataset, load_extra
from bench.data.split import Split, as_pixels, stratified_order
from bench.errors import UsageError
from bench.hardware.cluster import ALONE, Cluster
from bench.hardware.devices import derived_seed, generator_for
from bench.models.image_format import ImageFormat
from bench.threats.settings import limits_of
from bench.training.lists import augmentations, built_in_augmentations
from bench.training.settings import TrainSettings

_MOST_WORKERS = 8
_FEWEST_BATCHES_PER_WORKER = 4
_BATCHES_IN_FLIGHT = 4  # Each worker prepares this many ahead.
_SAMPLE_SIZE = 8


class Feed:
    """Order and augmentation depend on the seed and the epoch alone, so runs with one seed see the same batches."""

    def __init__(
        self,
        settings: TrainSettings,
        device: torch.device,
        cluster: Cluster = ALONE,
        image_format: ImageFormat | None = None,
        *,
        first_examples: bool = False,
    ) -> None:
        """`image_format` is how a pretrained network wants image files resized.

        With `first_examples`, `--train-size` takes the first examples, and their hash covers all their pixels.
        """
        self._first_examples = first_examples
        self.settings, self.device, self._cluster, self.image_format = settings, device, cluster, image_format
        self.read(settings.class_order)

    def read(self, class_order: str | None) -> None:
        """Load the data and hold out the validation examples. It is called again if a network needs other labels."""
        settings, device = self.settings, self.device
        self.dataset = load_dataset(
            settings.data,
            data_dir=Path(settings.data_dir) if settings.data_dir else None,
            image_format=self.image_format,
            class_order=class_order,
            **settings.reading(),
        )
        assert self.dataset.train is not None
        whole, count = self.dataset.train, settings.train_size
        examples = whole.select(torch.arange(len(whole))[:count]) if self._first_examples else whole.part(count)
        self.__dict__.pop("digest", None)
        self.classes = self.dataset.classes  # A soft label has this length. A network may have more outputs.
        self.warning = None if settings.range else narrow_range(examples)
        self.layout = named_layout(settings.layout or "", self.dataset, examples.shape)
        limits = limits_of(settings, self.dataset, device)
        self.threats = settings.threats(limits.laid_out(self.layout) if self.layout else limits)
        for threat in self.threats:
            threat.check_inputs(examples.shape, laid_out=bool(self.layout))
        self.augmentation = None if settings.trainer else settings.augment or self.dataset.augmentation
        self._augmentations = self._chosen_augmentations() if self.augmentation else set()
        augment.check_fits(self._augmentations, examples.shape, settings.value_range)
        extra = load_extra(settings.extra_data, examples.shape, self.dataset) if settings.extra_data else None
        if extra and (top := int(extra.labels.max())) >= self.dataset.classes:
            raise UsageError(f"--extra-data has label {top}, but there are {self.dataset.classes} classes.")
        self.sources = [examples, extra] if extra else [examples]
        self._streams = any(split.streamed for split in self.sources) or bool(self._augmentations & augment.PER_IMAGE)
        home = "cpu" if self._streams else device

        held_out = settings.held_out(len(examples))
        # BatchNorm needs two examples in every process.
        fewest = 2 * self._cluster.size
        batch_size = settings.batch_size or max(fewest, len(examples) - held_out)  # A --trainer gets them all at once.
        if min(len(examples) - held_out, batch_size) < fewest:
            raise UsageError(
                f"A batch needs at least {fewest} examples, but --batch-size is {batch_size} and "
                f"--val-size leaves {max(0, len(examples) - held_out)} of the {len(examples)} training examples."
            )
        # Every seed holds out the same examples. They are drawn at random, because files are often sorted by class.
        order = torch.randperm(len(examples), generator=generator_for("cpu", "validation"))
        if settings.balanced or self.dataset.table:  # A rare class should have its share of them.
            order = order[stratified_order(examples.labels[order])]
        self.held_out = examples.select(order[:held_out]).to(device)
        self.train = examples.select(order[held_out:]).to(home)
        self.extra = extra.to(home) if extra else None
        labels = shuffled_share(self.train.labels, settings.label_noise)
        self.labels = (torch.cat([labels, extra.labels]) if extra else labels).to(device)
        self.sizes = batch_sizes(len(self.train), batch_size, fewest)

    def _chosen_augmentations(self) -> set[str]:
        usual = built_in_augmentations(augmentations(self.dataset.augmentation))
        names = built_in_augmentations(self.settings.augment) if self.settings.augment else usual
        if "light" in names:
            return (names - {"light"}) | (usual & {"flip"})
        return names

    @cached_property
    def digest(self) -> str:
        return "+".join(split.digest() if self._first_examples else split.fingerprint() for split in self.sources)

    @property
    def validation(self) -> Split:
        return LaidOutSplit(self.held_out, self.layout) if self.layout else self.held_out

    def description(self) -> dict[str, Any]:
        """Return what the run's config records about the data."""
        resized = self.image_format if self.train.streamed else None
        return {
            "data_sha256": self.digest,
            "image_format": asdict(resized) if resized else None,
            "table": self.dataset.table and self.dataset.table.to_dict(),
            "lacks_test_data": self.dataset.test is None,
            "data_note": self.dataset.note,
            "augment": self.augmentation,
            "class_names": self.dataset.class_names,
            "data_seen": training_record(self.sources, self.dataset.test),
        }

    def sample(self) -> Tensor:
        return self._laid_out(self.train.inputs(torch.arange(min(_SAMPLE_SIZE, len(self.train)))).to(self.device))

    def _laid_out(self, x: Tensor) -> Tensor:
        return self.layout(x) if self.layout else x

    @property
    def examples(self) -> int:
        return len(self.train) + len(self.extra or ())

    def batches(self, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        return ((x, y) for x, y, _ in self.indexed_batches(epoch))

    def indexed_batches(self, epoch: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield each batch's inputs, labels and example numbers. The extra data's numbers follow those of `train`.

        The rows of other processes may be blank.
        """
        settings, names = self.settings, self._augmentations
        numbers = self._numbers(epoch)
        on_device = torch.cat(numbers).to(self.device).split(self.sizes)
        generator = generator_for(self.device, settings.seed, epoch, "augmentation")
        inputs = self._streamed(numbers, epoch) if self._streams else map(self._resident, on_device)
        for batch, (x, indices) in enumerate(zip(inputs, on_device, strict=True)):
            x, y = augment.cropped_and_flipped(x, names, generator), self.labels[indices]
            if names & augment.MIXING:
                x, y = self._mixed(x, y, derived_seed(settings.seed, epoch, batch, "mixing"))
            yield self._laid_out(x), y, indices

    def _numbers(self, epoch: int) -> list[Tensor]:
        """Draw the example numbers of each batch."""
        seed, count = self.settings.seed, len(self.train)
        batches = torch.randperm(count, generator=generator_for("cpu", seed, epoch, "order")).split(self.sizes)
        if self.extra:
            generator = generator_for("cpu", seed, epoch, "extra data")
            for indices in batches:
                rows = self._extra_rows(indices)
                indices[rows] = count + torch.randint(len(self.extra), (len(rows),), generator=generator)
        return list(batches)

    def _extra_rows(self, indices: Tensor) -> Tensor:
        """Choose the rows that hold extra data. They are spread evenly, so that all processes see one mix."""
        replaced = round(self.settings.extra_ratio * len(indices))
        return torch.arange(replaced, device=indices.device) * len(indices) // max(1, replaced)

    def _resident(self, indices: Tensor) -> Tensor:
        if not self.extra:
            return self.train.inputs(indices)
        x, rows = self.train.inputs(indices.clamp_max(len(self.train) - 1)), self._extra_rows(indices)
        x[rows] = self.extra.inputs(indices[rows] - len(self.train))
        return x

    def _streamed(self, numbers: list[Tensor], epoch: int) -> Iterator[Tensor]:
        places = [self._cluster.shard(batch) for batch in torch.arange(sum(self.sizes)).split(self.sizes)]
        seed = derived_seed(self.settings.seed, epoch, "images")
        shares = _Shares(self.train, self.extra, self._augmentations, torch.cat(numbers), places, seed)
        pinned = self.device.type == "cuda" and _can_pin_memory()
        workers = self._workers()
        loader = DataLoader(
            shares,
            batch_size=None,
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
            pin_memory=pinned,  # From pinned memory, the copy to the GPU makes nobody wait.
            generator=torch.Generator(),  # Without one, it would draw from the generator that dropout uses.
        )
        for size, share in zip(self.sizes, _received(loader), strict=True):
            if isinstance(share, UsageError):
                raise share
            x = torch.zeros(size, *self.train.shape, device=self.device)
            self._cluster.shard(x).copy_(as_pixels(share.to(self.device, non_blocking=pinned)))
            yield x

    def _workers(self) -> int:
        """Choose how many processes load images.

        They are forked, which only Linux does safely. A spawned process would run the user's script again.
        """
        if sys.platform != "linux":
            return 0
        processes = self._cluster.size
        value_bytes = 1 if self.train.streamed else self.train.stored(torch.arange(1)).element_size()
        share_bytes = self.settings.batch_size / processes * math.prod(self.train.shape) * value_bytes
        # Batches travel through shared memory, of which a container has little.
        room_for = int(shutil.disk_usage("/dev/shm").free / (_BATCHES_IN_FLIGHT * share_bytes))
        for_each_process = min(max(joblib.cpu_count(), processes), room_for) // processes
        return min(for_each_process, _MOST_WORKERS, len(self.sizes) // _FEWEST_BATCHES_PER_WORKER)

    def _mixed(self, x: Tensor, y: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        """Apply mixup or cutmix within this process's shard."""
        shard, soft = self._cluster.shard, x.new_zeros(len(y), self.classes)
        blend, labels = augment.mixed(
            shard(x), shard(y), self._augmentations, self.settings.mix_alpha, self.classes, seed
        )
        shard(x).copy_(blend)
        shard(soft).copy_(labels)
        return x, soft


class _Shares(Dataset[Tensor | UsageError]):
    """This process's share of each batch. An example's random draws follow from its place in the epoch."""

    def __init__(
        self, train: Split, extra: Split | None, names: set[str], numbers: Tensor, places: list[Tensor], seed: int
    ) -> None:
        self._train, self._extra = train, extra
        self._numbers, self._places, self._seed = numbers, places, seed
        names = names & augment.PER_IMAGE
        self._crops = "resized-crop" in names
        self._transform = augment.image_transform(names, train.shape) if names else lambda image, seed: image

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, batch: int) -> Tensor | UsageError:
        try:
            examples = [self._example(place) for place in self._places[batch].tolist()]
        except UsageError as error:
            return error  # If a worker raised it, its text would gain a traceback.
        alike = len({example.dtype for example in examples}) == 1
        return torch.stack(examples if alike else list(map(as_pixels, examples)))

    def _example(self, place: int) -> Tensor:
        split, index = self._train, int(self._numbers[place])
        if self._extra and index >= len(split):
            split, index = self._extra, index - len(split)
        if not isinstance(split, ImageSplit):
            image = split.stored(torch.tensor([index]))[0]
        elif self._crops:
            image = split.full_size(index)
        else:
            image = split.example(index)
        return self._transform(image, derived_seed(self._seed, place))


def _can_pin_memory() -> bool:
    """Pinning is only a speed-up, so training does without it where the driver refuses."""
    try:
        torch.zeros(1).pin_memory()
    except RuntimeError:
        return False
    return True


class _LoaderDied(RuntimeError):
    """A loading process ended in the middle of handing over a batch."""


def _received(loader: DataLoader[Tensor | UsageError]) -> Iterator[Tensor | UsageError]:
    shares = iter(loader)
    try:
        yield from shares
    except (ConnectionError, EOFError) as error:
        raise _LoaderDied from error
    finally:
        # A traceback keeps the iterator alive, and torch would report a dead process again at some later moment.
        if isinstance(shares, _MultiProcessingDataLoaderIter):
            shares._shutdown_workers()


def loader_died(error: BaseException | None) -> bool:
    """torch reports the death from a signal handler, so it may surface anywhere, even inside a user's plug-in."""
    if error is None:
        return False
    reported_by_torch = str(error).startswith("DataLoader worker (pid")
    return reported_by_torch or isinstance(error, _LoaderDied) or loader_died(error.__cause__)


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
