"""What jobs cost: in passes, each one example through the network forward or backward, and in seconds here."""

from __future__ import annotations

import time
from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

from bench.data.headers import SHAPES, dataset_name
from bench.errors import UsageError
from bench.progress import Progress
from bench.records.run import Run
from bench.suites import SUITES, attack_of
from bench.sweep.cells import Cell
from bench.sweep.job import DATA_SETTINGS, Job, open_feed, open_test_data
from bench.sweep.spelling import spelling
from bench.sweep.workers import Allocation
from bench.training.settings import TrainSettings

if TYPE_CHECKING:
    from bench.data.split import Dataset

_ROBUST_SHARE = 0.6  # What an attack spends depends on what survives it, which nobody knows beforehand.
_VALIDATION_PASSES = 22
SECONDS_TO_START = 5  # A worker has to import torch.
_SECONDS_PER_CELL = 2  # Loading and saving take this long.
_VALUES_PER_CPU_BATCH = 2**17  # On a CPU, a larger batch costs the same per example.
# With these counts of classes, training images and test images, a dry run needs no download.
_DOWNLOADS = {
    "cifar10": (10, 50_000, 10_000),
    "cifar100": (100, 50_000, 10_000),
    "mnist": (10, 60_000, 10_000),
    "fashion-mnist": (10, 60_000, 10_000),
    "svhn": (10, 73_257, 26_032),
}


class Cost(NamedTuple):
    passes: int | None
    estimated_seconds: float | None


class Examples(NamedTuple):
    dataset: Dataset
    train: int
    test: int


def examples_of(cell: Cell, *, download: bool) -> Examples:
    from bench.opening.model import made_up_data

    if not download and (name := dataset_name(cell.training.data)) in _DOWNLOADS:
        classes, train, test = _DOWNLOADS[name]
        return Examples(made_up_data(SHAPES[name], classes), train, test)
    feed = open_feed(cell)
    return Examples(feed.dataset, len(feed.dataset.train or ()), len(open_test_data(cell, feed)))


class Estimator:
    """It opens each data set and times each network once, however often it is asked."""

    def __init__(self, allocation: Allocation, progress: Progress) -> None:
        self._allocation, self._progress = allocation, progress
        self._examples: dict[tuple[Any, ...], Examples | None] = {}
        self._paces: dict[tuple[Any, ...], float] = {}

    def cost(self, job: Job) -> Cost:
        """Return the cost of what is left of the job. It is unknown without the data, and for a user's own loop."""
        cell, training = job.cell, job.cell.training
        if training.trainer:
            return Cost(None, None)
        data = tuple(getattr(training, name) for name in DATA_SETTINGS)
        if data not in self._examples:
            self._examples[data] = self._examples_if_there(cell)
        if not (examples := self._examples[data]):
            return Cost(None, None)
        if (network := (*data, training.arch, training.batch_size)) not in self._paces:
            self._paces[network] = _seconds_per_pass(training, examples.dataset, self._allocation)
        done = len(Run(cell.folder).history()) if any(cell.folder.glob("*.safetensors")) else 0
        passes = (training.epochs - done) * epoch_passes(training, examples.train)
        passes += _evaluation_passes(cell, examples) if job.evaluates else 0
        return Cost(round(passes), round(passes * self._paces[network] + _SECONDS_PER_CELL, 1))

    def on_the_clock(self, jobs: Sequence[Job]) -> float | None:
        """Return the seconds that the jobs take side by side. Workers that share a GPU take turns on it."""
        costs = [self.cost(job).estimated_seconds for job in jobs]
        seconds = [cost for cost in costs if cost is not None]
        gpus = self._allocation.gpus
        lanes = len(gpus if self._allocation.device == "cpu" else set(gpus))
        return round(max([*seconds, sum(seconds) / lanes]), 1) if len(seconds) == len(costs) else None

    def _examples_if_there(self, cell: Cell) -> Examples | None:
        try:
            return examples_of(cell, download=False)
        except UsageError as error:
            self._progress.note(f"No estimate without the data. {error}")
            return None


def epoch_passes(settings: TrainSettings, examples: int) -> float:
    """Return the passes of an average epoch, given the size of the whole training set."""
    examples = min(examples, settings.train_size or examples)
    held_out = min(examples, settings.held_out(examples))
    validation = (_VALIDATION_PASSES if settings.eps else 1) * (2 if settings.ema else 1)
    return (examples - held_out) * settings.update_passes() + held_out * validation


def relative_cost(settings: TrainSettings) -> tuple[str, float]:
    """Return a name for the cells whose passes take equally long, and an epoch's passes if the data were CIFAR."""
    names = spelling(settings)
    if settings.trainer:
        return f"{names['data']} {names['trainer']}", 1
    return f"{names['data']} {names['arch'] or names['init']}", round(epoch_passes(settings, 50_000))


def _evaluation_passes(cell: Cell, examples: Examples) -> float:
    """An added attack is taken to cost as PGD-20 does."""
    settings, pgd20, available = (
        cell.evaluation,
        attack_of("pgd20").passes,
        examples.train if cell.trial else examples.test,
    )
    count = min(available, settings.n or available)
    if (cell.training.eps if settings.eps is None else settings.eps) == 0:
        return count
    given = {"autoattack": min(count, settings.autoattack_n or count)}
    suite = sum(attack_of(name).passes * given.get(name, count) for name in SUITES[settings.suite])
    added = pgd20 * len(settings.attack) + (2 * settings.steps + 2 if settings.steps else 0)
    last_checkpoint = pgd20 * count if "pgd20" in SUITES[settings.suite] and not cell.trial else 0
    return count + _ROBUST_SHARE * (suite + added * count) + last_checkpoint


def _seconds_per_pass(settings: TrainSettings, dataset: Dataset, allocation: Allocation) -> float:
    """Time an attack's step on made-up examples, which is what training and evaluation mostly consist of."""
    import torch

    from bench.hardware.devices import own_random_state
    from bench.opening.model import open_on_data
    from bench.training.network import initial_source

    assert dataset.train is not None
    device, shape = torch.device(allocation.device), dataset.train.shape
    rows = _VALUES_PER_CPU_BATCH // torch.Size(shape).numel() if device.type == "cpu" else settings.batch_size
    with own_random_state(device):
        source = initial_source(settings)
        model = open_on_data(source, dataset, device, training=True, layout=settings.layout, normalize="none").model()
        x = torch.rand(max(2, min(rows, settings.batch_size)), *shape, device=device, requires_grad=True)
        threads, times = torch.get_num_threads(), list[float]()
        torch.set_num_threads(allocation.threads)
        try:
            while len(times) < 2 or (len(times) < 10 and sum(times[1:]) < 0.3):  # The first only warms up.
                began = time.perf_counter()
                torch.autograd.grad(model(x).sum(), x)[0].sum().item()
                times.append(time.perf_counter() - began)
        finally:
            torch.set_num_threads(threads)
    return median(times[1:]) / (2 * len(x))
