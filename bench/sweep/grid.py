"""Expanding a sweep's [grid] into sides, and into the plan of which ones are compared."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.errors import UsageError
from bench.leaderboards.study import Study, study_in
from bench.records.identity import defining
from bench.row_words import row_words
from bench.sweep.cell_maker import CellMaker, refuse_too_many
from bench.sweep.planning import asked_of, having, plan_tuning, refuse_unused_words
from bench.sweep.ranges import combinations, corners
from bench.sweep.search import Search
from bench.sweep.sides import Side
from bench.sweep.spec import Point, Spec
from bench.sweep.spelling import recipe_key, spelling
from bench.tuner.tuning import Pair

_ON_ONE_BOARD = ("data", "norm", "eps", "shift", "mask", "range")


@dataclass(frozen=True)
class Grid:
    spec: Spec
    out: Path
    rows: dict[str, Side]  # Every row of the file, under a name that tells it from the others.
    search: Search  # Its sides are the rows that this command works on.

    def study(self) -> Study:
        """Return the plan. Unless the file lists its own pairs, every row is held against the baseline."""
        spec, earlier = self.spec, study_in(self.out) or Study()
        planned = _planned_words(spec)
        runs: dict[str, list[str]] = {}
        if spec.baseline and not planned:
            baseline = _words_behind(spec, spec.baseline)
            for name, side in self.rows.items():
                if _matches(baseline, side):
                    continue
                words = _words_on_its_board(side)
                folders = [side.run(seed).folder.name for seed in side.seeds]
                is_known = name in self.search.sides or not spec.search.is_wanted
                runs.setdefault(words, []).extend(folders if is_known else earlier.runs.get(words, []))
            runs = {words: list(dict.fromkeys(folders)) for words, folders in runs.items()}
            planned = [(words, baseline) for words in runs]
        looks = [max(len(side.seeds) for side in self.rows.values())]
        balanced = all(side.settings.balanced for side in self.rows.values())
        return Study(spec.baseline, spec.names, planned, runs, looks, balanced=balanced)


def expand(spec: Spec, out: Path, only: Mapping[str, list[Any]], *, download: bool = False) -> Grid:
    """Keep the rows that have, for each setting in `only`, one of its values."""
    try:
        maker = CellMaker(spec, out)
        rows = _rows(maker)
        refuse_unused_words(spec, list(rows.values()))
        kept = rows
        for name, values in only.items():
            has_it = having([side.settings for side in kept.values()], name, values)
            kept = {row: side for (row, side), has in zip(kept.items(), has_it, strict=True) if has}
        if spec.search.is_wanted:
            plan_tuning(spec, list(kept.values()), spec.search.trials, download=download)
        else:  # Making the cells together lets each keep the folder that it has.
            maker.cells(side.words | {"seed": seed} for side in rows.values() for seed in side.seeds)
        return Grid(spec, out, rows, Search(kept, _rivals(spec, kept), [list(kept)], spec.search.trials))
    except UsageError as error:
        raise UsageError(f"In the sweep {spec.name}: {error}") from None


def _rows(maker: CellMaker) -> dict[str, Side]:
    """A row is a point of a grid without its seed. Several grids may name one row, each with seeds of its own."""
    spec = maker.spec
    refuse_too_many(sum(math.prod(map(len, grid.values())) for grid in spec.grids))
    rows: dict[str, Side] = {}
    cells, points = 0, list[Point]()
    for grid in spec.grids:
        seeds = [maker.settings({"seed": seed}).seed for seed in grid.get("seed", [])]
        for point in combinations({name: values for name, values in grid.items() if name != "seed"}):
            side = Side(maker, point, [])
            asked = corners(asked_of(spec, side))
            if twice := [name for name in asked if name in point]:
                raise UsageError(f"{twice[0]} is under both [grid] and [search]. Keep one.")
            reported, candidates = len(seeds) or 1, math.prod(map(len, asked.values()))
            tries_every_seed = spec.search.lists_every_trial and spec.search.seed is None
            trials = max(candidates, spec.search.trials or 0) if spec.search.is_wanted else 0
            cells += reported * candidates if tries_every_seed else reported + trials
            refuse_too_many(cells)
            points += [point | candidate for candidate in combinations(asked)]
            row = rows.setdefault(recipe_key(side.settings), side)
            row.seeds += [seed for seed in dict.fromkeys(seeds or [side.settings.seed]) if seed not in row.seeds]
    maker.refuse_unread_parameters(points)
    return rows


def _rivals(spec: Spec, rows: Mapping[str, Side]) -> list[Pair]:
    """Return the pairs of rows that will be compared, which is only on the same data and under the same threat."""

    def board(side: Side) -> list[Any]:
        return [getattr(side.settings, name) for name in _ON_ONE_BOARD]

    def is_planned(row: Side, control: Side) -> bool:
        if planned := _planned_words(spec):
            return any(_matches(first, row) and _matches(second, control) for first, second in planned)
        baseline = _words_behind(spec, spec.baseline or "")
        return _matches(baseline, control) and not _matches(baseline, row)

    tuned = {name: side for name, side in rows.items() if side.tuned}
    return [
        (name, other)
        for name, row in tuned.items()
        for other, control in tuned.items()
        if name != other and board(row) == board(control) and is_planned(row, control)
    ]


def _planned_words(spec: Spec) -> list[Pair]:
    return [(_words_behind(spec, row), _words_behind(spec, control)) for row, control in spec.planned]


def _words_behind(spec: Spec, name: str) -> str:
    """A file may call a row by the name that [names] gives it."""
    return next((words for words, shown in spec.names.items() if shown == name), name)


def _matches(words: str, side: Side) -> bool:
    return row_words(words).matches(side.words | defining(side.settings))


def _words_on_its_board(side: Side) -> str:
    """Rows of other data or another threat are on another leaderboard, with an error rate of its own."""
    flat, names = spelling(side.settings), {"method", "outer", *side.words} - set(_ON_ONE_BOARD)
    return " ".join(f"{name}={flat[name]}" for name in sorted(names) if flat.get(name) is not None)
