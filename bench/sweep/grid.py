"""A sweep's cells, in their folders."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.errors import UsageError
from bench.evaluation.settings import EvalSettings
from bench.settings import flag, parse_settings, radius_and_step
from bench.suites import SUITES
from bench.sweep.cells import TRIALS, Cell
from bench.sweep.contents import Contents
from bench.sweep.naming import assign_folders, begun_runs, portable
from bench.sweep.plan import Plan, Planned, Point
from bench.sweep.search import Candidate, Search
from bench.sweep.spec import Spec
from bench.training.settings import TrainSettings, train_settings


@dataclass(frozen=True)
class Grid:
    cells: list[Cell]  # those that can start at once: the trials, and the rows that have nothing to search
    searches: list[Search]


def expand(spec: Spec, out: Path, only: Mapping[str, list[Any]]) -> Grid:
    """The cells that have, for each setting in `only`, one of its values."""
    try:
        plan = Plan(spec)
    except UsageError as error:
        raise UsageError(f"In the sweep {spec.name}: {error}") from None
    begun, contents = begun_runs(out), Contents()

    def cell(folder: Path, settings: TrainSettings, trial: bool = False) -> Cell:
        return Cell(folder, settings, _evaluation(spec, plan.evaluation, settings), trial, contents)

    def cells(planned: dict[str, Planned], home: Path, there: dict[Path, TrainSettings]) -> dict[str, Cell]:
        in_turn = dict(sorted(planned.items(), key=lambda item: item[1].turn))
        folders = assign_folders(home, {key: run.name for key, run in in_turn.items()}, there)
        return {key: cell(folders[key], run.settings, trial=home != out) for key, run in in_turn.items()}

    reported, trials = cells(plan.reported, out, begun), cells(plan.trials, out / TRIALS, begun_runs(out / TRIALS))
    every, kept = trials | reported, reported
    for name, values in only.items():
        kept = _having(kept, name, values)
    claimed = {cell.folder for cell in reported.values()}
    starting: set[str] = set()
    searches = []
    for row in plan.rows.values():
        options = [option for option in row.options.values() if kept.keys() & option.reported]
        starting.update(key for option in options for key in option.trials)
        if options and len(row.options) > 1:
            own = {every[key].folder for option in row.options.values() for key in option.reported}
            candidates = [
                Candidate(option.values, [every[key] for key in option.trials], [every[key] for key in option.reported])
                for option in options
            ]
            undecided = [cell(out / name, settings) for name, settings in row.undecided.items()]
            others = {folder: run for folder, run in begun.items() if folder in own or folder not in claimed}
            searches.append(Search(candidates, row.recipe, undecided, others))
    return Grid([cell for key, cell in every.items() if key in starting], searches)


def _evaluation(spec: Spec, given: Point, training: TrainSettings) -> EvalSettings:
    inherited = {"data_dir": training.data_dir, "device": training.device, "plain": training.plain}
    given = inherited | given
    autoattack_seeds = given.pop("autoattack_seeds", [training.seed])
    try:
        settings = parse_settings(EvalSettings, given)
        radius_and_step(settings.norm or training.norm, settings.eps, settings.step)
    except UsageError as error:
        raise UsageError(f"In the evaluation of the sweep {spec.name}: {error}") from None
    if training.seed in autoattack_seeds:
        return settings
    others = tuple(attack for attack in SUITES[settings.suite] if attack != "autoattack")
    return replace(settings, suite=next(name for name in SUITES if SUITES[name] == others), autoattack_n=None)


def _having(cells: dict[str, Cell], name: str, values: list[Any]) -> dict[str, Cell]:
    """A user's piece is picked by its file's name and its own, with any of the sweep's parameters."""
    spellings = {key: portable(cell.training) for key, cell in cells.items()}
    kept: set[str] = set()
    for value in values:
        wanted = {key: v for key, v in portable(train_settings({name: value})).items() if key.partition(".")[0] == name}
        if not (having := {key for key, flat in spellings.items() if all(flat.get(k) == v for k, v in wanted.items())}):
            present = ", ".join(dict.fromkeys(flat[name] for flat in spellings.values()))
            raise UsageError(f"{flag(name)} picks among the sweep's cells, which have {present}: no {value}.")
        kept |= having
    return {key: cell for key, cell in cells.items() if key in kept}
