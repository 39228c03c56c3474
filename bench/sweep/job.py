"""The work on one cell, in whichever process it is given to, and the checks that come before any cell starts."""

from __future__ import annotations

import gc
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from bench.data.settings import DataSettings
from bench.errors import BenchError, Diverged, RunError, out_of_memory
from bench.leaderboards.checkpoints import grouped
from bench.progress import SILENT, Progress
from bench.records.identity import defining
from bench.records.run import Run
from bench.sweep.cells import Cell, stored_results
from bench.sweep.status import Logged
from bench.training.settings import PLUGINS
from bench.wording import cause

if TYPE_CHECKING:
    from bench.data.split import Dataset, Split
    from bench.training.feed import Feed

DATA_SETTINGS = ("data", "data_dir", "init", *defining(DataSettings()))  # A pretrained network sets the image size.


@dataclass(frozen=True)
class Job:
    cell: Cell
    evaluates: bool  # A trial is evaluated on training images that it never saw, and any other cell on the test data.

    def is_done(self) -> bool:
        work = self.cell.work()
        if not self.evaluates or work.state == "diverged":
            return work.training_is_over
        if self.cell.trial:
            return work.training_is_over and self.cell.is_scored()
        return work.state == "finished"


class Failure(NamedTuple):
    message: str
    spoils_process: bool = False  # After a CUDA error, say, every later call fails too.
    in_users_code: bool = False  # Then the same settings would fail again, which is not so when the disk is full.


def perform(job: Job, threads: int | None, progress: Logged) -> Failure | None:
    """Do what is left of the job. A failure is returned, so that it ends only this cell."""
    try:
        progress.enter("training")
        _train_and_evaluate(job, threads, progress)
    except BenchError as error:
        if error.__cause__:
            progress.note(traceback.format_exc())
        reason = error.__cause__
        is_the_machines = isinstance(reason, OSError) or out_of_memory(reason) or "CUDA" in str(reason)
        failure = Failure(str(error), isinstance(reason, RuntimeError), bool(reason) and not is_the_machines)
    except Exception as error:
        progress.note(traceback.format_exc())
        failure = Failure(f"{cause(error)} (see {job.cell.log_path})", spoils_process=True)
    else:
        return None
    with suppress(RunError):  # The disk may be what failed.
        progress.enter("failed", error=failure.message)
    return failure


def _train_and_evaluate(job: Job, threads: int | None, progress: Logged) -> None:
    import torch

    from bench.evaluation.flow import evaluate_and_store, evaluate_held_out
    from bench.training.flow import train_run

    # Drop whatever the cell before this one compiled or held on the GPU.
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()

    cell = job.cell
    cell.check_folder()
    state, inputs = _state_without_lost_work(job), cell.inputs()
    threads = threads or torch.get_num_threads()
    if state != "new":  # Sums round by the thread count, so a cell keeps the one that it began with.
        threads = cell.note().get("threads", threads)
    cell.remember(threads=threads)
    torch.set_num_threads(threads)

    if state in ("new", "started"):
        try:
            trained = train_run(cell.folder, asdict(cell.training), progress, draws_charts=not cell.trial)
        except Diverged as error:
            if not cell.trial:
                raise
            cell.mark_trained(inputs, None)
            progress.enter("diverged", error=str(error))
            return
        best = trained.best
        cell.mark_trained(inputs, [best.get("val_robust", best["val_clean"]), best["val_clean"]])
    if not job.evaluates:
        progress.enter("trained")
        return
    progress.enter("evaluating")
    began = time.monotonic()
    if cell.trial:
        result = evaluate_held_out(Run(cell.folder), partial(_never_seen, cell), cell.evaluation, progress)
        cell.mark_scored(inputs, result)
        progress.enter("trained", evaluation_seconds=round(time.monotonic() - began, 1))
    else:
        result, path = evaluate_and_store(cell.folder, None, cell.evaluation, progress)
        cell.mark_evaluated(inputs, path)
        progress.enter("finished", accuracy=result.accuracy, evaluation_seconds=round(time.monotonic() - began, 1))


def _never_seen(trial: Cell, dataset: Dataset) -> Split:
    """Return the training images that the trial leaves out. They did not choose its best epoch either."""
    from bench.data.split import representative_order

    assert dataset.train is not None and trial.training.train_size
    return dataset.train.select(representative_order(dataset.train.labels)[trial.training.train_size :])


def _state_without_lost_work(job: Job) -> str:
    """Return the cell's state. If it needs weights that it has lost, as in a move between machines, it begins again."""
    cell, run = job.cell, Run(job.cell.folder)
    if any(cell.folder.glob("*.safetensors")):
        return cell.work().state if run.checkpoint("best").exists() else "started"
    if any(stored_results(cell.folder)):
        raise RunError(
            "Its result is for other data or another evaluation, and its weights are gone. "
            f"Bring them back, or remove {cell.folder} to train it again."
        )
    if not job.evaluates and len(run.history()) == cell.training.history_length:
        return "started"
    run.history_path.unlink(missing_ok=True)
    return "new"


def preflight(cells: list[Cell], progress: Progress) -> None:
    """Find what would fail a cell in its first seconds. It downloads each thing once, where workers would race."""
    import torch

    from bench.evaluation.plan import check_files
    from bench.hardware.devices import own_random_state
    from bench.training.network import initial_model
    from bench.training.plugins import load_plugins

    for warning in filter(None, {cell.training.threats()[0].warning() for cell in cells if not cell.training.mask}):
        progress.note(warning)
    check_files(cells[0].evaluation)
    with own_random_state(torch.device("cpu")):
        for cell, *_ in alike(cells, PLUGINS):
            load_plugins(cell.training)
        for fed_alike in alike(
            cells, [*DATA_SETTINGS, "extra_data", "train_size", "val_size", "augment", "batch_size"]
        ):
            feed = open_feed(fed_alike[0])
            for cell, *_ in alike(fed_alike, ["arch", "normalize"]):
                if not cell.training.trainer:  # A user's own loop builds its network itself.
                    initial_model(cell.training, feed, SILENT)
            open_test_data(fed_alike[0], feed)


def open_feed(cell: Cell) -> Feed:
    import torch

    from bench.training.feed import Feed
    from bench.training.network import initial_source

    return Feed(cell.training, torch.device("cpu"), image_format=initial_source(cell.training).image_format)


def open_test_data(cell: Cell, feed: Feed) -> Split:
    from bench.data.loading import load_dataset

    settings = cell.evaluation
    if feed.dataset.test is not None and not settings.data:
        return feed.dataset.test
    side = settings.image_size or cell.training.image_size
    test = load_dataset(
        settings.data or cell.training.data,
        data_dir=Path(settings.data_dir) if settings.data_dir else None,
        image_format=feed.image_format,
        image_size=(3, side, side) if side else None,
        labels=settings.labels if settings.data else cell.training.labels,
        first_label=settings.first_label,
        test_split=settings.test_split or (None if settings.data else cell.training.test_split),
        class_order=settings.class_order,
        class_names=feed.dataset.class_names,
        value_range=settings.value_range or feed.dataset.value_range,
        label_column=settings.label_column,
        trained_table=feed.dataset.table.to_dict() if feed.dataset.table else None,
        need_train=False,
    ).test
    assert test is not None
    return test


def alike(cells: Iterable[Cell], names: Iterable[str]) -> Iterable[list[Cell]]:
    """Group the cells that agree in these training settings."""
    return grouped(cells, lambda cell: tuple(getattr(cell.training, name) for name in names)).values()
