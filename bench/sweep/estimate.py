"""What jobs cost: in passes, each one example through the network forward or backward, and in seconds here."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from bench.data.headers import SHAPES, dataset_name
from bench.errors import UsageError
from bench.progress import Progress
from bench.records.run import Run
from bench.suites import SUITES, attack_of
from bench.sweep.cells import Cell
from bench.sweep.job import DATA_SETTINGS, Job, alike, open_feed, open_test_data
from bench.sweep.spelling import spelling
from bench.sweep.workers import Allocation
from bench.training.settings import TrainSettings

if TYPE_CHECKING:
    from bench.data.split import Dataset

_ROBUST_SHARE = 0.6  # what an attack spends depends on what survives it, which nobody knows beforehand
_VALIDATION_PASSES = 22
_SECONDS_PER_CELL = 2  # loading, saving and drawing
_VALUES_PER_CPU_BATCH = 2**17  # on a CPU, a larger batch costs the same per example
# Classes, training and test images, so that a dry run downloads nothing.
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


def estimate(jobs: Sequence[Job], allocation: Allocation, progress: Progress) -> dict[Cell, Cost]:
    """Of the work that is left. A cost is None where the data is missing."""
    evaluates = {job.cell: job.evaluates for job in jobs}
    costs = dict.fromkeys(evaluates, Cost(None, None))
    for sharing_data in alike(evaluates, DATA_SETTINGS):
        try:
            examples = examples_of(sharing_data[0], download=False)
        except UsageError as error:
            progress.note(f"No estimate without the data. {error}")
            continue
        for cells in alike(sharing_data, ["arch", "batch_size"]):
            pace = _seconds_per_pass(cells[0].training, examples.dataset, allocation)
            for cell in cells:
                done = len(Run(cell.folder).history()) if any(cell.folder.glob("*.safetensors")) else 0
                passes = (cell.training.epochs - done) * epoch_passes(cell.training, examples.train)
                passes += _evaluation_passes(cell, examples) if evaluates[cell] else 0
                costs[cell] = Cost(round(passes), round(passes * pace + _SECONDS_PER_CELL, 1))
    return costs


def total(costs: Sequence[Cost], allocation: Allocation) -> Cost:
    """On the clock. Workers that share a GPU take turns on it."""
    if any(cost.passes is None for cost in costs):
        return Cost(None, None)
    lanes = len(allocation.gpus if allocation.device == "cpu" else set(allocation.gpus))
    seconds = [cost.estimated_seconds or 0 for cost in costs]
    return Cost(sum(cost.passes or 0 for cost in costs), round(max([*seconds, sum(seconds) / lanes]), 1))


def epoch_passes(settings: TrainSettings, examples: int) -> float:
    """On average over the run, given the size of the whole training set."""
    examples = min(examples, settings.train_size or examples)
    held_out = min(examples, settings.held_out(examples))
    validation = (_VALIDATION_PASSES if settings.eps else 1) * (2 if settings.ema else 1)
    return (examples - held_out) * settings.update_passes() + held_out * validation


def relative_cost(settings: TrainSettings) -> tuple[str, float]:
    """A name for the cells that take equally long for a pass, and the passes of an epoch if the data were CIFAR."""
    names = spelling(settings)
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
    last_checkpoint = 0 if cell.trial else pgd20 * count
    return count + _ROBUST_SHARE * (suite + added * count) + last_checkpoint


def _seconds_per_pass(settings: TrainSettings, dataset: Dataset, allocation: Allocation) -> float:
    """Of an attack's step on made-up examples, which is what training and evaluation mostly consist of."""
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
            while len(times) < 2 or (len(times) < 10 and sum(times[1:]) < 0.3):  # the first only warms up
                began = time.perf_counter()
                torch.autograd.grad(model(x).sum(), x)[0].sum().item()
                times.append(time.perf_counter() - began)
        finally:
            torch.set_num_threads(threads)
    return min(times[1:]) / (2 * len(x))
