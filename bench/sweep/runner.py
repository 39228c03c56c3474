"""Getting jobs done in a sweep's folder, here or on a cluster, and the report of how they ended."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bench.errors import RunError, UsageError
from bench.files import locked
from bench.leaderboards.comparing import ComparisonReport
from bench.leaderboards.generating import Report, leaderboard
from bench.leaderboards.planning import record_attempts
from bench.progress import Progress
from bench.records.identity import defining
from bench.settings import by_field_name
from bench.sweep.cells import Cell, reinstate
from bench.sweep.estimate import SECONDS_TO_START, Cost, Estimator, relative_cost
from bench.sweep.forecast import Forecast
from bench.sweep.job import Failure, Job, preflight
from bench.sweep.slurm import Slurm
from bench.sweep.spec import Spec, whole_number
from bench.sweep.status import clear_status, write_status
from bench.sweep.workers import Allocation, Workers, allocate
from bench.training.settings import layered
from bench.wording import counted

FORMAT = 1


@dataclass(frozen=True)
class CellReport:
    name: str
    state: str  # It is new, started, trained, finished or failed. A trial may also have diverged.
    settings: dict[str, Any]
    error: str | None = None
    validation: float | None = None  # This is the PGD-10 accuracy at the best epoch, in percent.
    accuracy: dict[str, float] | None = None  # This is on the test data, by attack.
    passes: int | None = None  # A dry run counts those of the work that is left.
    estimated_seconds: float | None = None
    trial: bool = False
    recipe: str = ""  # These are the words that its seeds and trials share, such as "trades engm".

    def __str__(self) -> str:
        if self.accuracy:
            return f"{self.name}: {self.accuracy['clean']:.1f}% clean, {self.accuracy['best_known']:.1f}% robust"
        if self.validation is not None:
            return f"{self.name}: {self.validation:.1f}% on the validation images"
        return f"{self.name} failed: {self.error}" if self.error else f"{self.name} {self.state}"


@dataclass(frozen=True)
class SweepReport:
    out: Path
    cells: list[CellReport]
    leaderboard: Report | None = None
    passes: int | None = None
    estimated_seconds: float | None = None  # This is on the clock, with the workers side by side.
    versus: ComparisonReport | None = None  # Only a sweep that settles pairs has this.
    may_stop_early: bool = False  # A contest's dry run lists every seed, though a verdict may need fewer.

    @property
    def failed(self) -> list[CellReport]:
        return [cell for cell in self.cells if cell.state == "failed"]

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": "bench-sweep",
            "format": FORMAT,
            "out": str(self.out),
            "cells": [asdict(cell) for cell in self.cells],
            "passes": self.passes,
            "estimated_seconds": self.estimated_seconds,
            "leaderboard": self.leaderboard.to_dict() if self.leaderboard else None,
        } | ({"comparisons": self.versus.to_dict()["comparisons"]} if self.versus else {})


class Runner:
    def __init__(
        self, spec: Spec, out: Path | str | None, workers: Any, slurm: Mapping[str, Any] | None, progress: Progress
    ) -> None:
        if workers is not None and slurm is not None:
            raise UsageError("--workers is for this machine. Under --slurm every cell is a job of its own.")
        self.out, self.progress = Path(out or Path("runs") / spec.name).expanduser(), progress
        self.cluster = None if slurm is None else Slurm(self.out, spec.slurm | by_field_name(slurm))
        self.failures: dict[Cell, Failure] = {}
        self._forgiven: set[Cell] = set()
        self._checked: set[Cell] = set()
        self.forecast: Forecast | None = None
        workers = spec.workers if workers is None else workers
        self._count = None if workers is None else whole_number("--workers", workers, 1)
        self._side_by_side = len(spec.sides) or 1  # A contest has at least a run of each side in every batch.
        self._device, self._stack = layered(spec.train).get("device"), ExitStack()

    @cached_property
    def allocation(self) -> Allocation:
        """How this machine is shared among workers. With a cluster it only serves to estimate."""
        return allocate(
            None if self.cluster and self._device != "cpu" else self._device, self._count, self._side_by_side
        )

    @cached_property
    def estimator(self) -> Estimator:
        return Estimator(self.allocation, self.progress)

    @cached_property
    def _workers(self) -> Workers:
        return self._stack.enter_context(closing(Workers(self.allocation)))

    def check_folders(self, jobs: Sequence[Job]) -> None:
        """Refuse a folder that holds another run. Looking may call the user's code, so each cell is checked once."""
        for cell in dict.fromkeys(job.cell for job in jobs if job.cell not in self._checked):
            cell.check_folder()
            self._checked.add(cell)

    def forgive(self, cell: Cell) -> None:
        """Let a trial's failure count as a lost trial, and not as an error of the sweep."""
        self._forgiven.add(cell)

    def preview(self, jobs: Sequence[Job]) -> SweepReport:
        left = [job for job in jobs if not job.is_done()]
        costs = {job.cell: self.estimator.cost(job) for job in left}
        cells = [replace(self.report(job.cell), **costs.get(job.cell, Cost(0, 0))._asdict()) for job in jobs]
        if not left:
            return SweepReport(self.out, cells, None, 0, 0)
        if (seconds := self.estimator.on_the_clock(left)) is None:
            return SweepReport(self.out, cells)
        return SweepReport(self.out, cells, None, sum(cell.passes or 0 for cell in cells), seconds + SECONDS_TO_START)

    @contextmanager
    def working(self, left: Sequence[Job]) -> Iterator[None]:
        """Check the jobs that are left, and hold the folder and the workers."""
        with self._stack as stack:
            if existed := self.out.exists():  # Locking before the checks refuses a second sweep at once.
                stack.enter_context(locked(self.out))
            if left:
                if self.cluster:
                    self.cluster.check()
                else:
                    allocate(self._device, 1)  # This refuses a device that is not here.
                preflight([job.cell for job in left], self.progress)
            if not existed:  # Locking after them means that a mistake leaves no folder.
                stack.enter_context(locked(self.out))
            yield

    def perform(
        self, jobs: Sequence[Job], planned: Sequence[Job], label: str | None = None, among: Sequence[Job] = ()
    ) -> None:
        """Do the jobs that are left. `planned` is all that `bench status` should list.

        With a `label`, a cell that ends well says nothing. If the jobs are one batch `among` more, progress counts all.
        """
        self.check_folders(jobs)
        for job in jobs:
            if job.evaluates:
                reinstate(job.cell.folder)
        if not (jobs := self._left(jobs)):
            return
        later = [job for job in self._left(planned) if job not in jobs]
        for job in [*jobs, *later]:
            clear_status(job.cell.folder)
        estimate = self.forecast.seconds_for(jobs) if self.forecast else 0
        if self.forecast:  # With the longest first, no worker is left to finish alone.
            jobs.sort(key=lambda job: -(self.estimator.cost(job).estimated_seconds or 0))
        place = self.cluster or self._workers
        self.publish(planned, 1 if self.cluster else self._workers.lanes)
        if not label:
            self.progress.note(f"Running {counted(len(jobs), 'cell')} in {self.out}: {place.describe(len(jobs))}.")
        whole = among or jobs
        with (
            self.progress.task(label or "cells", len(whole), len(whole) - len(self._left(whole))) as advance,
            closing(place.run(jobs, self.progress)) as ends,
        ):
            for count, (job, failure) in enumerate(ends, 1):
                if failure or not job.is_done():
                    self.failures[job.cell] = failure or Failure("Its data or code changed as the sweep ran.")
                    with suppress(RunError):  # The disk may be what failed.
                        write_status(job.cell.folder, state="failed", error=self.failures[job.cell].message)
                if not label or job.cell in self.failures:
                    self.progress.note(f"{count:>{len(str(len(jobs)))}}/{len(jobs)} {self.report(job.cell)}")
                advance(1)
        if self.forecast:
            self.forecast.correct(estimate, later)

    def _left(self, jobs: Sequence[Job]) -> list[Job]:
        return [job for job in jobs if job.cell not in self.failures and not job.is_done()]

    def publish(self, jobs: Sequence[Job], workers: int = 1) -> None:
        """Write the list of cells that `bench status` reads. A cell with work left keeps its own state."""
        cells = []
        for job in jobs:
            report, (kind, cost) = self.report(job.cell), relative_cost(job.cell.training)
            entry = {"name": report.name, "epochs": job.cell.training.history_length, "evaluates": job.evaluates}
            if job.is_done() or report.error:
                entry |= {name: getattr(report, name) for name in ("state", "validation", "accuracy", "error")}
            cells.append(entry | {"kind": kind, "cost": cost})
        write_status(self.out, workers=workers, cells=cells)

    def conclude(self, jobs: Sequence[Job]) -> SweepReport:
        self.publish(jobs)
        record_attempts(self.out)
        cells = [self.report(job.cell) for job in jobs]
        ranked = any(cell.state == "finished" for cell in cells)
        return SweepReport(self.out, cells, leaderboard([self.out], self.out / "leaderboard") if ranked else None)

    def report(self, cell: Cell) -> CellReport:
        report = CellReport(cell.name, "failed", defining(cell.training), trial=cell.trial, recipe=cell.recipe)
        if failure := self.failures.get(cell):
            return replace(report, state="diverged" if cell in self._forgiven else "failed", error=failure.message)
        state, validation, accuracy = cell.work()
        return replace(report, state=state, validation=validation[0] if validation else None, accuracy=accuracy)
