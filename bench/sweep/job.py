"""The work on one cell, in whichever process it is given to."""

import gc
import traceback
from dataclasses import asdict, dataclass
from typing import NamedTuple

from bench.errors import BenchError
from bench.progress import Progress
from bench.sweep.cells import Cell


@dataclass(frozen=True)
class Job:
    cell: Cell
    evaluates: bool


class Failure(NamedTuple):
    message: str
    spoils_process: bool = False  # after a CUDA error, say, every later call fails too


class Logged(Progress):
    def __init__(self, cell: Cell) -> None:
        self.path = cell.log_path

    def note(self, message: str) -> None:
        with self.path.open("a", encoding="utf-8") as log:
            log.write(message + "\n")


def perform(job: Job, threads: int | None, progress: Progress) -> Failure | None:
    try:
        _train_and_evaluate(job, threads, progress)
    except BenchError as error:
        return Failure(str(error))
    except Exception as error:
        progress.note(traceback.format_exc())
        first_line = str(error).strip().partition("\n")[0]
        return Failure(f"{type(error).__name__}: {first_line} (see {job.cell.log_path})", spoils_process=True)
    return None


def _train_and_evaluate(job: Job, threads: int | None, progress: Progress) -> None:
    import torch

    from bench.evaluation.checkpoints import evaluate_checkpoint
    from bench.training.loop import train

    # Whatever the cell before this one compiled or held on the GPU.
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()

    cell, state = job.cell, job.cell.state()
    threads = threads or torch.get_num_threads()
    if state != "new":  # sums round by the thread count, so a cell keeps the one it began with
        threads = cell.note().get("threads", threads)
    cell.remember(threads=threads)
    torch.set_num_threads(threads)

    if state in ("new", "started"):
        trained = train(cell.folder, progress=progress, **asdict(cell.training))
        best = trained.history[trained.best_epoch - 1]
        cell.mark_trained([best["val_robust"], best["val_clean"]])
    if job.evaluates:
        result = evaluate_checkpoint(cell.folder, progress=progress, **asdict(cell.evaluation))
        cell.mark_evaluated(result.accuracy)
