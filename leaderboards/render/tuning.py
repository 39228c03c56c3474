"""How each row was tuned, in tables and a plot that let a reviewer check it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from bench.leaderboards.boards import Board
from bench.leaderboards.checkpoints import BEST_KNOWN, grouped
from bench.leaderboards.render.cells import count_column, name_column
from bench.leaderboards.render.chart import Axis, Panel, Plot, Series, Shape, linear_axis, listed_axis, log_axis, xs
from bench.leaderboards.render.styles import Styles
from bench.leaderboards.render.table import MISSING, Cell, Column, Table, text_column, without_empty
from bench.leaderboards.rows import Row
from bench.leaderboards.terms import fixed_settings
from bench.leaderboards.text import assignments, joined, setting
from bench.records.tuning import SearchInfo, Trial
from bench.suites import attack_of
from bench.wording import counted, listing

Searches = dict[Row, SearchInfo]
_ORIGINS = {"default": "its defaults", "listed": "listed", "proposed": "the fit", "rival": "a rival's best"}
_LOG_AXIS_RATIO = 10  # A setting whose values differ by this factor or more is drawn on a log axis.


def chosen_values(row: Row, key: str) -> str:
    """Spell the value that a setting ended with, or its values where the seeds were spread over several."""
    return " or ".join(setting(key, value) for value in row.tuned_values[key])


def tuning_tables(board: Board) -> Iterator[Table]:
    """Yield what was searched, fixed and chosen for each row, if any row was tuned."""
    if not (searches := _searches(board)):
        return
    rows = list(searches)
    headroom = [search.headroom for search in searches.values()]
    columns = [
        name_column(rows, board.rows),
        count_column("Trials", [search.trials for search in searches.values()]),
        text_column("Searched", [_searched(search) for search in searches.values()]),
        text_column("Fixed", [_assignments(fixed_settings(row)) for row in rows]),
        text_column(
            "Chosen", ["; ".join(f"{key}={chosen_values(row, key)}" for key in row.tuned_values) for row in rows]
        ),
        Column("Score", [_number_cell(search.validation) for search in searches.values()], on_phone=False),
        Column("Headroom", [_number_cell(points) for points in headroom], on_phone=False),
    ]
    caption = "What was searched for each row, what the user fixed, and what was chosen."
    notes = list(_notes(board, searches))
    yield Table("Tuning", caption, without_empty(columns), notes, [row.id for row in rows], in_terminal=False)


def trial_tables(board: Board) -> Iterator[Table]:
    """Yield a table with one line for each trial, if the results hold the trials' scores."""
    lines = [
        (row, number, trial)
        for row, search in _searches(board).items()
        for number, trial in enumerate(search.history, 1)
    ]
    if not lines:
        return
    rows, numbers, trials = zip(*lines, strict=True)
    columns = [name_column(rows, board.rows), count_column("Trial", numbers)]
    for key in dict.fromkeys(key for trial in trials for key in trial.settings):
        numeric = all(_is_number(trial.settings.get(key, 0)) for trial in trials)
        columns.append(Column(key, [_setting_cell(trial, key) for trial in trials], numeric=numeric))
    scores = [
        Cell("diverged")
        if trial.score is None
        else Cell(f"{trial.score:.2f}", trial.score, best=_is_chosen(row, trial))
        for row, trial in zip(rows, trials, strict=True)
    ]
    columns.append(Column("Score", scores))
    columns.append(text_column("Source", [_ORIGINS[trial.origin] for trial in trials], on_phone=False))
    caption = "Every trial, in the order in which it was proposed. The score of the chosen setting is bold."
    yield Table("Trials", caption, columns, row_ids=[row.id for row in rows], in_terminal=False)


def tuning_plot(board: Board, styles: Styles) -> Plot | None:
    """Draw every trial's score against each setting, and the best score against the number of trials."""
    searches = {row: search for row, search in _searches(board).items() if search.history}
    scores = [trial.score for search in searches.values() for trial in search.history if trial.score is not None]
    if not scores:
        return None
    y = linear_axis("Score (%)", scores, least_span=5)
    keys = dict.fromkeys(key for search in searches.values() for trial in search.history for key in trial.settings)
    panels = [_setting_panel(key, searches, y, styles) for key in keys]
    progress = [Series(row.id, row.name, styles[row], _best_so_far(search)) for row, search in searches.items()]
    x = linear_axis("Trials", [1, *xs(progress)], whole=True)
    panels.append(Panel(x, y, progress, title="The best score so far"))
    caption = (
        "A dot is a trial, and the large mark is the chosen setting. A cross at the bottom is a trial that diverged. "
        "The other settings vary from trial to trial too. A line that still rises at its end asks for more trials."
    )
    return Plot("Every trial's score", caption, panels, f"plots/{board.id}-tuning.pdf")


def _searches(board: Board) -> Searches:
    return {row: row.search for row in board.rows if row.search and not row.repeat}


def searched_values(search: SearchInfo, key: str) -> str:
    """Spell the range or the list of values that a search had for a setting."""
    if key in search.ranges:
        low, high = search.ranges[key]
        return f"{low:.3g} to {high:.3g}"
    return ", ".join(setting(key, value) for value in search.tried.get(key, []))


def _searched(search: SearchInfo) -> str:
    keys = sorted(search.tried.keys() | search.ranges.keys())
    return "; ".join(f"{key} {'from' if key in search.ranges else 'in'} {searched_values(search, key)}" for key in keys)


def _assignments(settings: dict[str, Any]) -> str:
    return "; ".join(assignments(settings))


def _number_cell(value: float | None) -> Cell:
    return MISSING if value is None else Cell(f"{value:.2f}", value)


def _setting_cell(trial: Trial, key: str) -> Cell:
    if key not in trial.settings:
        return MISSING
    value = trial.settings[key]
    return Cell(setting(key, value), value if _is_number(value) else None)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_chosen(row: Row, trial: Trial) -> bool:
    return all(row.tuned.get(key) == value for key, value in trial.settings.items())


def _notes(board: Board, searches: Searches) -> Iterator[str]:
    by_scoring = grouped(searches, lambda row: scoring(searches[row]))
    for how, rows in sorted(by_scoring.items()):
        whose = f"For {listing([row.name for row in rows], 4)}, a score" if len(by_scoring) > 1 else "A score"
        yield f"{whose} is {how}. No trial saw the test set."
    if any(search.headroom is not None for search in searches.values()):
        yield "Headroom is the points that more tuning might still give. The intervals of differences allow for it."
        yield "A contest may add trials after it has seen test figures. Only the trials' scores choose a setting."
    if without_scores := [row.name for row, search in searches.items() if not search.history]:
        whose = (
            "These results" if len(without_scores) == len(searches) else f"The results of {listing(without_scores, 4)}"
        )
        yield f"{whose} were stored without each trial's score."
    if untuned := [row.name for row in board.rows if row.runs and not row.search]:
        yield f"Not tuned: {listing(untuned)}."


def scoring(search: SearchInfo) -> str:
    """Say how a search scored its trials."""
    if search.attack == BEST_KNOWN:
        attack = "the evaluation's attacks"
    else:
        attack = attack_of(search.attack).name if search.attack else "training's own PGD-10"
    held_out = counted(search.images, "held-out training example") if search.images else "held-out training examples"
    text = f"the accuracy (%) under {attack} on {held_out}, with {counted(len(search.seeds), 'seed')} a trial"
    changes = assignments(search.recipe)
    return f"{text} and {joined(changes)}" if changes else text


def _setting_panel(key: str, searches: Searches, y: Axis, styles: Styles) -> Panel:
    trials = {row: [trial for trial in search.history if key in trial.settings] for row, search in searches.items()}
    values = [trial.settings[key] for tried in trials.values() for trial in tried]
    ends = [end for search in searches.values() for end in search.ranges.get(key, ())]
    x, place = setting_axis(key, values + ends)
    series = []
    for row, tried in trials.items():
        shapes = []
        for trial in tried:
            tried_what = _assignments(trial.settings)
            position = place(trial.settings[key])
            if trial.score is None:
                shapes.append(Shape("cross", [(position, y.low)], [f"diverged with {tried_what}"]))
            else:
                point, reading = (position, round(trial.score, 2)), f"{trial.score:.2f} with {tried_what}"
                shapes.append(Shape("mark" if _is_chosen(row, trial) else "dot", [point], [reading]))
        if shapes:
            series.append(Series(row.id, row.name, styles[row], shapes))
    return Panel(x, y, series, title=f"By {key}")


def setting_axis(key: str, values: list[Any]) -> tuple[Axis, Callable[[Any], float]]:
    """Return an axis for a setting's values, and the function that gives a value's place on it."""
    if not all(map(_is_number, values)):
        names = sorted({setting(key, value) for value in values})
        return listed_axis(key, names), lambda value: names.index(setting(key, value))
    positive = [value for value in values if value > 0]
    if min(values) < 0 or not positive or max(positive) / min(positive) < _LOG_AXIS_RATIO:
        return linear_axis(key, values, whole=all(isinstance(value, int) for value in values)), float
    zero = math.floor(math.log10(min(positive))) - 1  # Zero has no logarithm, so it stands a decade below the rest.

    def place(value: float) -> float:
        return round(math.log10(value), 4) if value else zero

    axis = log_axis(key, map(place, values))
    if 0 in values:
        axis = replace(axis, ticks=[(zero, "0"), *(tick for tick in axis.ticks if tick[0] >= zero + 1)])
    return axis, place


def _best_so_far(search: SearchInfo) -> list[Shape]:
    points, readings, best = [], [], -math.inf
    for number, trial in enumerate(search.history, 1):
        if trial.score is not None:
            best = max(best, trial.score)
        if math.isfinite(best):
            points.append((float(number), round(best, 2)))
            readings.append(f"{best:.2f} after {counted(number, 'trial')}")
    return [Shape("line" if len(points) > 1 else "dot", points, readings)] if points else []
