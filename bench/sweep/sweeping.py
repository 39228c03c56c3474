"""A sweep from its file to its leaderboard."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Unpack

from bench.keywords import SweepKeywords
from bench.leaderboards.planning import adopt_plan
from bench.progress import Progress
from bench.progress_display import as_progress
from bench.settings import by_field_name
from bench.sweep.cells import Cell
from bench.sweep.grid import Grid, expand
from bench.sweep.job import Failure, Job
from bench.sweep.runner import Runner, SweepReport
from bench.sweep.spec import FILTERS, listed, overridden, read_spec
from bench.sweep.versus import settle
from bench.wording import counted


def run_sweep(
    source: Path | str,
    out: Path | str | None = None,
    *,
    dry_run: bool = False,
    workers: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    progress: Progress | bool = False,
    **overrides: Unpack[SweepKeywords],
) -> SweepReport:
    """Train, evaluate and rank the cells of a preset or a TOML file. The keywords are the flags of `bench sweep`.

    `slurm` holds sbatch options; even an empty one sends the cells to Slurm. A cell that fails raises nothing: it is
    in the report's `failed`.
    """
    given = {name: value for name, value in by_field_name(overrides).items() if value is not None}
    only = {name: listed(name, given.pop(name)) for name in FILTERS if name in given}
    spec = overridden(read_spec(source), given)
    progress = as_progress(progress)
    runner = Runner(spec, out, workers, slurm, progress)
    for warning in spec.warnings:
        progress.note(warning)
    if spec.versus:
        return settle(spec, runner, only, dry_run=dry_run)

    grid = expand(spec, runner.out, only, download=not dry_run)
    search = grid.search
    if len(budgets := sorted(set(search.budgets.values()))) > 1:
        progress.note(
            f"Warning: some rows get {budgets[0]} trials and some {budgets[-1]}. For an equal budget, list more values "
            f"for the former, or put trials = {budgets[0]} under [search]."
        )
    runs = _runs(grid, undecided=[] if search.replay() else search.sides)
    expected = _each_cell_once([*search.jobs(), *runs])
    runner.check_folders(expected)
    if dry_run:
        return runner.preview(expected)
    if left := [job for job in expected if not job.is_done()]:
        progress.note(f"Checking the data and networks of {counted(len(left), 'cell')}.")
    with runner.working(left):
        if done := len(expected) - len(left):
            progress.note(f"Already done: {done} of {counted(len(expected), 'cell')}.")
        search.run(runner, later=runs)
        _report_choices(grid, runner)
        jobs = _each_cell_once([*search.jobs(), *_runs(grid, undecided=search.failures)])
        runner.perform([job for job in jobs if job.evaluates and not job.cell.trial], jobs)
        return runner.conclude(jobs)


def _runs(grid: Grid, undecided: Iterable[str]) -> list[Job]:
    """List the reported runs, with seed 0 of every row first, so that a sweep stopped early has whole comparisons."""
    by_row: list[list[Cell]] = []
    for name, side in grid.search.sides.items():
        by_row.append(list(map(side.run_stand_in if name in undecided else side.run, side.seeds)))
    return [Job(cell, evaluates=True) for cells in itertools.zip_longest(*by_row) for cell in cells if cell]


def _each_cell_once(jobs: Iterable[Job]) -> list[Job]:
    """A candidate that is trained on the reported seeds and wins is listed twice. The later job does all its work."""
    return list({job.cell: job for job in jobs}.values())


def _report_choices(grid: Grid, runner: Runner) -> None:
    """Put each row's chosen runs on the leaderboard in place of any earlier choice, and store the plan."""
    search, note = grid.search, runner.progress.note
    for name, why in search.failures.items():
        runner.failures |= dict.fromkeys(map(search.sides[name].run_stand_in, search.sides[name].seeds), Failure(why))
    decided = {name: side for name, side in search.sides.items() if side.chosen and name not in search.failures}
    claimed = {side.run(seed).folder for side in search.sides.values() for seed in side.seeds}
    study = grid.study()
    is_tuners_choice = bool(decided) and all(side.follows_stored_search for side in decided.values())
    adopt_plan(runner.out, study, [words for pair in study.planned for words in pair] if is_tuners_choice else [])
    for name, side in decided.items():
        note(f"{side.label}: {search.choice_in_words(name)}.")
        side.record_choice(side.seeds)
        for folder in side.withdraw_earlier_choices(claimed):
            note(f"{folder.name} leaves the leaderboard. Its results are now *.result.superseded.")
