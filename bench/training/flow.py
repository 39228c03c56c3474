"""A training run from its settings to its finished folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import torch

from bench.attacks.modes import no_reentrant_checkpoints
from bench.data.in_memory import saved_for_training
from bench.errors import BenchError, RunError, UsageError, out_of_memory
from bench.hardware.cluster import joined
from bench.hardware.devices import (
    choose_device,
    describe_device,
    own_random_state,
)
from bench.hardware.tuning import autotuned_convolutions
from bench.keywords import TrainKeywords
from bench.plugins.hashing import keeping_identity
from bench.progress import SILENT, Progress
from bench.progress_display import as_progress
from bench.records.run import History, Run
from bench.settings import flag
from bench.threats.mask_files import saved_mask
from bench.training.charts import tensorboard_log
from bench.training.feed import loader_died
from bench.training.folder import best_epoch
from bench.training.loop import Loop
from bench.training.own_loop import OwnLoop
from bench.training.same_run import resumed_settings
from bench.training.settings import (
    PLUGINS,
    TrainSettings,
    layered,
    refuse_unknown_parameters,
    train_settings,
    unread_settings,
)


@dataclass(frozen=True)
class Trained:
    folder: Path
    history: History
    best_epoch: int  # It is 0 if no epoch beat the linear probe that the run started from.
    attacked: bool = True  # If not, the history has no `val_robust`
    validation_attack: str = "PGD-10"
    chose_an_epoch: bool = True  # A user's own loop returns one model, so there is none to choose.

    @property
    def best(self) -> dict[str, float]:
        """The history's entry for the best weights."""
        if self.best_epoch == 0:
            return {"epoch": 0, "val_clean": self.history[0]["val_start"]}
        return self.history[self.best_epoch - 1]


def train(
    out: Path | str | None = None, *, progress: Progress | bool = False, **keywords: Unpack[TrainKeywords]
) -> Trained:
    """Train, or resume, the run in the folder `out`. The keywords are the flags of `bench train`."""
    return train_run(out, dict(keywords), progress, draws_charts=True)


def train_run(
    out: Path | str | None, given: dict[str, Any], progress: Progress | bool, *, draws_charts: bool
) -> Trained:
    """Do the work of `train`. A sweep draws no charts for a trial, since only its score is read."""
    if given.get("mask") is not None:
        given["mask"] = saved_mask(given["mask"], Path(out or "runs").expanduser())
    if not isinstance(given.get("data"), str | Path | None):
        given["data"] = str(saved_for_training(given["data"], Path(out or "runs").expanduser(), given.get("range")))
    given = layered(given | {"out": out})
    out, settings = given.pop("out", None), train_settings(given)
    run = Run(Path(str(out or Path("runs") / settings.name())).expanduser())
    if run.config_path.exists():
        settings = resumed_settings(given, [run.config()])
    device = choose_device(settings.device)
    with ExitStack() as stack:
        cluster = stack.enter_context(joined(device))
        stack.enter_context(own_random_state(device))
        stack.enter_context(autotuned_convolutions(not settings.plain))
        stack.enter_context(no_reentrant_checkpoints())
        stack.enter_context(keeping_identity([plugin for name in PLUGINS for plugin in settings.plugins(name)]))
        stack.enter_context(_explaining_failures(settings, device))
        progress = as_progress(progress) if cluster.leads else SILENT
        for threat in settings.threats():
            if not settings.mask and (warning := threat.warning()):
                progress.note(warning)
        if unread := ", ".join(map(flag, unread_settings(given))):
            recipe = settings.trainer or f"{settings.method}, {settings.outer}"
            progress.note(f"Warning: this run ({recipe}) has no use for {unread}.")
        refuse_unknown_parameters(given)
        if not settings.trainer:
            log = tensorboard_log(run.folder) if settings.tensorboard else None
            finish = partial(Loop(settings, run, device, cluster, progress, draws_charts).finish, log)
        elif cluster.size == 1:
            finish = partial(OwnLoop(settings, run, device, progress).finish)
        else:
            raise UsageError("A --trainer runs in one process. Start it without torchrun.")
        stack.enter_context(cluster.owning(run.folder))
        history = finish()
    if (best := best_epoch(history)) is None:
        best = len(history)
    return Trained(run.folder, history, best, bool(settings.eps), settings.validation_attack(), not settings.trainer)


@contextmanager
def _explaining_failures(settings: TrainSettings, device: torch.device) -> Iterator[None]:
    """Turn the machine's failures into one line that says how to go on."""
    try:
        yield
    except RuntimeError as error:
        if loader_died(error):
            raise RunError(
                "A process that loads the images died, most likely for lack of memory or of room in /dev/shm. "
                "Free some, and run the same command again to continue."
            ) from None
        if not out_of_memory(error):
            raise
        # Unlike evaluation, training cannot halve the batch, because that would change what is learnt.
        where = f"{error} " if isinstance(error, BenchError) else ""
        smaller = "smaller batches" if settings.trainer else f"a --batch-size below {settings.batch_size}"
        raise RunError(
            f"{where}{describe_device(device)} ran out of memory. Free some and run the same command again, "
            f"or use {smaller} in a new --out."
        ) from None
