"""Working through examples batch by batch: shared among processes, within memory, and each saved in a journal."""

import gc
import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor

from bench import __version__
from bench.attacks.counting import counting_passes
from bench.attacks.modes import seeded
from bench.attacks.verifier import Verifier
from bench.errors import BenchError, RunError, out_of_memory
from bench.evaluation.settings import EvalSettings
from bench.evaluation.subject import Subject, evaluation_identity
from bench.files import write_file
from bench.hardware.cluster import ALONE, Cluster
from bench.hardware.devices import derived_seed, generator_for
from bench.progress import Progress
from bench.records.identity import short_hash

_FORMAT = 2
_T = TypeVar("_T")
_MOST_HALVINGS = 16


@dataclass(frozen=True)
class SavedBatch:
    indices: Tensor
    values: Tensor  # One row for each example, such as the chances that an attack left it.
    # `points` holds the breaks of the examples in `pictured`.
    pictured: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))
    points: Tensor = field(default_factory=lambda: torch.zeros(0))
    details: dict[str, Any] = field(default_factory=dict)


class Journal:
    """The finished batches of an evaluation, one file each. Without a folder, nothing is kept."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder

    def read(self, stage: str) -> list[SavedBatch]:
        if not self.folder:
            return []
        saved = []
        for path in sorted(self.folder.glob(f"{short_hash(stage)}-*")):
            try:
                with safetensors.safe_open(path, "pt") as file:
                    tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
                    saved.append(SavedBatch(**tensors, details=json.loads(file.metadata()["details"])))
            except safetensors.SafetensorError:
                path.unlink()  # Its batch is simply done again.
        return saved

    def write(self, stage: str, batch: SavedBatch) -> None:
        if self.folder:
            tensors = {name: value.clone().contiguous() for name, value in vars(batch).items() if name != "details"}
            content = safetensors.torch.save(tensors, {"format": str(_FORMAT), "details": json.dumps(batch.details)})
            write_file(self.folder / f"{short_hash(stage)}-{int(batch.indices[0]):09}.safetensors", content)

    def discard(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)


@dataclass(frozen=True)
class Workspace:
    """Whom an evaluation tells of its progress, where it keeps finished batches, and which processes share them."""

    progress: Progress
    folder: Path | None = None
    cluster: Cluster = field(default_factory=lambda: ALONE)

    def open_journal(self, subject: Subject, settings: EvalSettings) -> Journal:
        if self.folder is None:
            return Journal()
        return self.cluster.by_leader(partial(_open_journal, subject, settings, self.folder))


def _open_journal(subject: Subject, settings: EvalSettings, out: Path) -> Journal:
    """Open the journal of this very model, data and settings. One that no longer fits the model is emptied."""
    work = evaluation_identity(subject, settings, with_scope=False)
    kept_breaks = bool(settings.save_adversarial), settings.examples
    journal = Journal(out / ".progress" / short_hash(_FORMAT, __version__, work, _code(subject.model), *kept_breaks))
    # The same weights and files can still compute something else, say through an environment variable.
    x = subject.first(2)
    noise = torch.rand(x.shape, generator=generator_for("cpu", "fingerprint")).to(x.device)
    with seeded(0):
        logits = Verifier(subject.model, 1).logits(x.lerp(noise, 0.05)).cpu()
    stored = journal.read("fingerprint")
    if not stored or not torch.allclose(stored[0].values, logits, rtol=0, atol=1e-4 * float(logits.abs().max())):
        journal.discard()
        journal.write("fingerprint", SavedBatch(torch.arange(len(x)), logits))
    return journal


def _code(model: torch.nn.Module) -> list[str]:
    """Hash the files that define the model's layers."""
    codes = [getattr(layer.forward, "__code__", None) for layer in model.modules()]
    files = {Path(code.co_filename) for code in codes if code}
    return sorted(short_hash(file.read_bytes()) for file in files if file.is_file())


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Explain a lack of memory that smaller batches cannot cure: the model, the data or one example is too big."""
    try:
        yield
    except RuntimeError as error:
        if not out_of_memory(error):
            raise
        model = f"{error} " if isinstance(error, BenchError) else ""
        raise RunError(
            f"{model}The device runs out of memory, and a smaller batch does not help. Free some, or pass "
            "--device cpu; finished batches are kept."
        ) from error


class PassMeter:
    """Advances a task by one unit for every `passes_each` passes. That is an estimate, so it never ends the task."""

    def __init__(self, advance: Callable[[int], None], units: int, passes_each: int) -> None:
        self._advance, self._units, self._passes_each = advance, units, passes_each
        self._passes, self.shown = 0, 0

    def add(self, passes: int) -> None:
        self._passes += passes
        if self._passes_each and (done := min(self._passes // self._passes_each, self._units - 1)) > self.shown:
            self._advance(done - self.shown)
            self.shown = done


class Batches:
    """Runs the stages of one evaluation. `shrink` makes the model's passes smaller when memory runs out."""

    def __init__(
        self, journal: Journal, seed: int, cluster: Cluster, progress: Progress, shrink: Callable[[], None]
    ) -> None:
        self.journal, self._seed, self._cluster, self._progress = journal, seed, cluster, progress
        self._shrink = shrink
        self._halvings = 0
        self._has_resumed = False

    def run(
        self,
        stage: str,
        indices: Tensor,
        size: int,
        work: Callable[[Tensor, int], SavedBatch],
        prepare: Callable[[], object] = lambda: None,
        label: str | None = None,
        passes_each: int = 0,
    ) -> list[SavedBatch]:
        """Return batches that cover each of `indices` once, running those that the journal lacks.

        `work(indices, seed)` does one batch of up to `size`, and is timed. `prepare` comes before it, and is not.
        Given the passes that an example usually takes, progress is also shown within a batch.
        """
        saved = _reusable(self._cluster.by_leader(partial(self.journal.read, stage)), indices)
        if saved and not self._has_resumed:
            self._progress.note("Reusing the batches that an earlier evaluation finished.")
            self._has_resumed = True
        done = torch.cat([indices[:0], *(batch.indices for batch in saved)])
        share = self._cluster.shard(indices)
        pending, finished_here = share[~torch.isin(share, done)], []
        with self._progress.task(label or stage, len(share), len(share) - len(pending)) as advance:
            while len(pending):
                self._within_memory(prepare)
                meter = PassMeter(advance, min(len(pending), self._halved(size)), passes_each)
                with counting_passes(meter.add):
                    batch = self._within_memory(partial(self._timed, stage, pending, size, work))
                self.journal.write(stage, batch)
                finished_here.append(batch)
                pending = pending[len(batch.indices) :]
                advance(len(batch.indices) - meter.shown)
        for finished in self._cluster.gather(finished_here):
            saved += finished
        return sorted(saved, key=lambda batch: int(batch.indices[0]))

    def _halved(self, size: int) -> int:
        return max(1, size >> self._halvings)

    def _timed(self, stage: str, pending: Tensor, size: int, work: Callable[[Tensor, int], SavedBatch]) -> SavedBatch:
        seed, began = derived_seed(self._seed, stage, int(pending[0])), time.perf_counter()
        with seeded(seed):  # A model or an attack may draw random numbers.
            batch = work(pending[: self._halved(size)], seed)
        batch.details["seconds"] = time.perf_counter() - began
        return batch

    def _within_memory(self, work: Callable[[], _T]) -> _T:
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not out_of_memory(error) or self._halvings == _MOST_HALVINGS:
                    raise
            self._halvings += 1
            self._shrink()
            gc.collect()
            torch.cuda.empty_cache()
            self._progress.note("Out of memory: going on with half the batch.")


def _reusable(stored: list[SavedBatch], indices: Tensor) -> list[SavedBatch]:
    """Choose stored batches that lie within `indices` and do not overlap. Another --autoattack-n leaves others."""
    wanted, saved = set(indices.tolist()), []
    for batch in stored:
        covered = set(batch.indices.tolist())
        if covered <= wanted:
            wanted -= covered
            saved.append(batch)
    return saved
