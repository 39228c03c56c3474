"""From a sweep's description to its distinct, checked cells."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.errors import UsageError
from bench.evaluation.settings import EvalSettings
from bench.settings import flag, parse_settings, radius_and_step
from bench.sweep.cells import Cell
from bench.sweep.naming import assign_folders, fingerprint, readable_name
from bench.sweep.spec import Axes, Spec
from bench.training.settings import TrainSettings, train_settings

MOST_CELLS = 2000


@dataclass(frozen=True)
class Grid:
    cells: list[Cell]
    # With a [search]: each contest's candidates, and each candidate's cells, one per seed.
    contests: list[list[list[Cell]]]


def expand(spec: Spec, out: Path, only: Mapping[str, list[Any]]) -> Grid:
    """The cells that have, for each setting in `only`, one of its values."""
    size = sum(math.prod(map(len, (grid | spec.search).values())) for grid in spec.grids)
    if size > MOST_CELLS:
        raise UsageError(f"{spec.name} has {size:,} cells, and a sweep holds at most {MOST_CELLS:,}. Split it up.")
    runs: dict[str, tuple[TrainSettings, str]] = {}
    contests: dict[str, dict[str, list[str]]] = {}
    for grid in spec.grids:
        for point in _points(grid):
            contest = contests.setdefault(_recipe(_checked(spec, point)), {})
            for trial in _points(spec.search):
                settings = _checked(spec, point | trial)
                key = fingerprint(settings)
                runs.setdefault(key, (settings, readable_name(settings, point | trial)))
                contest.setdefault(_recipe(settings), []).append(key)

    folders = assign_folders(out, {key: name for key, (_, name) in runs.items()})
    cells = {key: Cell(folders[key], settings, _evaluation(spec, settings)) for key, (settings, _) in runs.items()}
    for name, values in only.items():
        cells = _having(cells, name, values)
    kept = [
        [[cells[key] for key in dict.fromkeys(keys)] for keys in contest.values() if keys[0] in cells]
        for contest in contests.values()
    ]
    return Grid(list(cells.values()), list(filter(None, kept)) if spec.search else [])


def _points(axes: Axes) -> Iterator[dict[str, Any]]:
    """Seeds vary slowest, so that a sweep stopped early has whole comparisons."""
    names = sorted(axes, key=lambda name: name != "seed")
    for values in itertools.product(*(axes[name] for name in names)):
        yield dict(zip(names, values, strict=True))


def _checked(spec: Spec, point: dict[str, Any]) -> TrainSettings:
    try:
        return train_settings(spec.train | point)
    except UsageError as error:
        raise UsageError(f"In the sweep {spec.name}: {error}") from None


def _recipe(settings: TrainSettings) -> str:
    return fingerprint(replace(settings, seed=0))


def _evaluation(spec: Spec, training: TrainSettings) -> EvalSettings:
    inherited = {"data_dir": training.data_dir, "device": training.device, "plain": training.plain}
    try:
        settings = parse_settings(EvalSettings, inherited | spec.evaluation)
        radius_and_step(settings.norm or training.norm, settings.eps, settings.step)
    except UsageError as error:
        raise UsageError(f"In the evaluation of the sweep {spec.name}: {error}") from None
    return settings


def _having(cells: dict[str, Cell], name: str, values: list[Any]) -> dict[str, Cell]:
    present = dict.fromkeys(getattr(cell.training, name) for cell in cells.values())
    wanted = [getattr(parse_settings(TrainSettings, {name: value}), name) for value in values]
    if absent := [value for value in wanted if value not in present]:
        raise UsageError(
            f"{flag(name)} picks among the sweep's cells, which have {', '.join(present)}: no {absent[0]}."
        )
    return {key: cell for key, cell in cells.items() if getattr(cell.training, name) in wanted}
