"""A sweep from its file to its leaderboard."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bench.errors import UsageError
from bench.files import locked
from bench.progress import SILENT, Progress
from bench.ranking import leaderboard
from bench.settings import by_field_name, whole
from bench.sweep.cells import Cell
from bench.sweep.grid import Grid, expand
from bench.sweep.job import Job
from bench.sweep.machine import lay_out
from bench.sweep.naming import refuse_other_run
from bench.sweep.pool import run_locally
from bench.sweep.report import CellReport, SweepReport
from bench.sweep.search import mean_validation, winner
from bench.sweep.slurm import Slurm
from bench.sweep.spec import FILTERS, listed, overridden, read_spec
from bench.wording import counted


def run_sweep(
    source: Path | str,
    out: Path | str | None = None,
    *,
    dry_run: bool = False,
    workers: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    progress: Progress = SILENT,
    **overrides: Any,
) -> SweepReport:
    """Train, evaluate and rank the cells of a preset or a TOML file. The keywords are the flags of `bench sweep`.

    `slurm` holds sbatch options; even an empty one sends the cells to Slurm. A cell that fails raises nothing: it is
    in the report's `failed`.
    """
    given = {name: value for name, value in by_field_name(overrides).items() if value is not None}
    only = {name: listed(name, given.pop(name)) for name in FILTERS if name in given}
    spec = overridden(read_spec(source), given)
    folder = Path(out or Path("runs") / spec.name).expanduser()
    grid = expand(spec, folder, only)
    for cell in grid.cells:
        refuse_other_run(cell.folder, cell.training)
    if workers is not None and slurm is not None:
        raise UsageError("--workers is for this machine. Under --slurm every cell is a job of its own.")
    cluster = None if slurm is None else Slurm(folder, spec.slurm | by_field_name(slurm))
    sweep = _Sweep(grid, folder, _worker_count(spec.workers if workers is None else workers), cluster, progress)
    return sweep.preview() if dry_run else sweep.run()


def _worker_count(value: Any) -> int:
    try:
        return int(whole(1)(value))
    except ValueError as error:
        raise UsageError(f"--workers cannot be {value!r}. {error}") from None


@dataclass
class _Sweep:
    grid: Grid
    out: Path
    workers: int
    cluster: Slurm | None
    progress: Progress
    errors: dict[Cell, str] = field(default_factory=dict)

    def preview(self) -> SweepReport:
        from bench.sweep.estimate import Cost, estimate

        # Until a search is trained, its first candidate stands in for the winner.
        tested = {cell for contest in self.grid.contests for cell in winner(contest) or contest[0]}
        jobs = _unfinished([Job(cell, not self.grid.contests or cell in tested) for cell in self.grid.cells])
        costs, total = estimate(jobs, self.workers, self.progress)
        cells = [replace(self._report(cell), **costs.get(cell, Cost(0, 0))._asdict()) for cell in self.grid.cells]
        return SweepReport(self.out, cells, None, *total)

    def run(self) -> SweepReport:
        jobs = _unfinished([Job(cell, not self.grid.contests) for cell in self.grid.cells])
        with ExitStack() as stack:
            if self.out.exists():  # before the checks, to refuse a second sweep at once
                stack.enter_context(locked(self.out))
                self._check(jobs)
            else:  # after them, so that a mistake leaves no folder
                self._check(jobs)
                stack.enter_context(locked(self.out))
            if done := len(self.grid.cells) - len(jobs):
                self.progress.note(f"Already done: {done} of {counted(len(self.grid.cells), 'cell')}.")
            self._perform(jobs)
            self._perform(_unfinished([Job(cell, True) for cell in self._winners()]))
            cells = [self._report(cell) for cell in self.grid.cells]
            ranked = any(cell.state == "finished" for cell in cells)
            return SweepReport(self.out, cells, leaderboard([self.out], self.out / "leaderboard") if ranked else None)

    def _check(self, jobs: list[Job]) -> None:
        if jobs:
            if self.cluster:
                self.cluster.check()
            else:
                lay_out(jobs[0].cell.training.device, self.workers)  # refuses a device that is not here
            self.progress.note(f"Checking the data and networks of {counted(len(jobs), 'cell')}.")
            from bench.sweep.preflight import preflight

            preflight([job.cell for job in jobs], self.progress)

    def _perform(self, jobs: list[Job]) -> None:
        if not jobs:
            return
        if self.cluster:
            place, endings = self.cluster.describe(), self.cluster.run(jobs)
        else:
            layout = lay_out(jobs[0].cell.training.device, self.workers)
            place, endings = layout.describe(len(jobs)), run_locally(jobs, layout, self.progress)
        self.progress.note(f"Running {counted(len(jobs), 'cell')} in {self.out}: {place}.")
        with self.progress.task("cells", len(jobs)) as advance, closing(endings):
            for count, (job, failure) in enumerate(endings, 1):
                if failure:
                    self.errors[job.cell] = failure.message
                self.progress.note(f"{count:>{len(str(len(jobs)))}}/{len(jobs)} {_ending(self._report(job.cell))}")
                advance(1)

    def _winners(self) -> list[Cell]:
        chosen = []
        for contest in self.grid.contests:
            if cells := winner(contest):
                self.progress.note(
                    f"Best of {counted(len(contest), 'candidate')}, with {mean_validation(cells)[0]:.2f}% on the "
                    f"validation images: {', '.join(cell.name for cell in cells)}"
                )
                chosen += cells
        return list(dict.fromkeys(chosen))

    def _report(self, cell: Cell) -> CellReport:
        state, note = "failed" if cell in self.errors else cell.state(), cell.note()
        validation = note["validation"][0] if state in ("trained", "finished") else None
        accuracy = note["accuracy"] if state == "finished" else None
        return CellReport(cell.name, state, cell.training.identity(), self.errors.get(cell), validation, accuracy)


def _unfinished(jobs: list[Job]) -> list[Job]:
    return [job for job in jobs if job.cell.state() not in ("finished", "finished" if job.evaluates else "trained")]


def _ending(cell: CellReport) -> str:
    if cell.accuracy:
        return f"{cell.name}: {cell.accuracy['clean']:.1f}% clean, {cell.accuracy['best_known']:.1f}% robust"
    if cell.validation is not None:
        return f"{cell.name}: {cell.validation:.1f}% on the validation images"
    return f"{cell.name} failed: {cell.error}"
