"""Boards as one HTML page that needs no network.

Everything is worked out here. The page's scripts only draw plots, and sort, hide and copy lines.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from bench.leaderboards.boards import Board, conclusions_of
from bench.leaderboards.checkpoints import BEST_KNOWN, CLEAN, PROVED, weakest_first
from bench.leaderboards.render.answer import answer
from bench.leaderboards.render.cells import heading
from bench.leaderboards.render.commands import commands_of
from bench.leaderboards.render.contents import further_tables
from bench.leaderboards.render.latex import PREAMBLE, latex_table
from bench.leaderboards.render.pairs import baseline_table
from bench.leaderboards.render.plots import accuracy_plots, baseline_plot, history_plot, planned_plot
from bench.leaderboards.render.profile import worst_class
from bench.leaderboards.render.published import published_tables
from bench.leaderboards.render.ranking import outer_stands_apart, ranking_table
from bench.leaderboards.render.spreadsheets import table_csv
from bench.leaderboards.render.styles import Styles, row_styles
from bench.leaderboards.render.threats import threat_tables
from bench.leaderboards.render.training import abbreviations, parameter_meanings, settings_read, what_was_trained
from bench.leaderboards.render.tuning import trial_tables, tuning_plot, tuning_tables
from bench.leaderboards.rows import Row
from bench.leaderboards.text import once_each, setting
from bench.records.intervals import Score
from bench.row_words import words_true_of
from bench.wording import counted

_MOST_PAIRS = 1600  # On a board of more than 40 rows, only the top ones are offered as baselines.


@dataclass(frozen=True)
class _RowDetails:
    """What the page shows when a row of the ranking is opened."""

    scores: dict[str, Score]  # These are on all of the board's examples.
    settings: list[str]
    commands: list[str]
    files: list[str]
    notes: list[str]


def page_text(boards: Sequence[Board]) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    functions = [
        *(ranking_table, baseline_table, further_tables, tuning_tables, trial_tables, published_tables),
        *(answer, what_was_trained, abbreviations, parameter_meanings, offered_baselines, row_details),
        *(latex_table, table_csv, outer_stands_apart, worst_class, counted, heading),
    ]
    styles = row_styles(boards)
    data = json.dumps(
        [_script_data(board, styles) for board in boards], separators=(",", ":"), allow_nan=False, default=vars
    )
    return environment.from_string(_template("page.html")).render(
        {function.__name__: function for function in functions},
        boards=boards,
        conclusions=conclusions_of(boards),
        threats=list(threat_tables(boards)),
        latex_preamble=PREAMBLE,
        style=_template("page.css"),
        script="\n".join(_template(name) for name in ("charts.js", "filter.js", "page.js")),
        data=data.replace("<", "\\u003c"),  # A name must not close the script element.
    )


def offered_baselines(board: Board) -> list[Row]:
    """Return the rows that a reader may hold the others against. The page carries a table and a plot for each."""
    if not board.comparisons:
        return []
    most = max(_MOST_PAIRS // len(board.rows), 1)
    top = [row for row in board.rows if not row.doubts][:most]
    return [row for row in board.rows if row in top or row is board.baseline]


def row_details(board: Board, row: Row) -> _RowDetails:
    keys = [CLEAN, *weakest_first(row.scores), board.ranked_by or CLEAN, BEST_KNOWN, PROVED]
    seeds = [commands_of(board, seed) for seed in row.checkpoints]
    return _RowDetails(
        scores={key: score for key in keys if (score := row.score_on(key, board.examples))},
        settings=[f"{key}={setting(key, value)}" for key, value in _setting_values(row)],
        commands=[line for seed in seeds for line in seed.lines],
        files=once_each(file for seed in seeds for file in seed.files),
        notes=once_each(note for seed in seeds for note in seed.notes),
    )


def _setting_values(row: Row) -> list[tuple[str, Any]]:
    """List a row's settings. One that its seeds were spread over comes once for each value."""
    values = {key: [value] for key, value in settings_read(row).items()} | row.tuned_values
    return [(key, value) for key in values for value in values[key]]


def _script_data(board: Board, styles: Styles) -> dict[str, Any]:
    return {
        "rows": [
            {"id": row.id, "colour": styles[row].colour, "words": _words(row), "history": history_plot(row, styles)}
            for row in board.rows
        ],
        "baseline": board.baseline.id,
        "against": {row.id: baseline_plot(board, row, styles) for row in offered_baselines(board)},
        "planned": planned_plot(board, styles),
        "accuracies": accuracy_plots(board, styles),
        "tuning": tuning_plot(board, styles),
    }


def _words(row: Row) -> list[tuple[str, str]]:
    """List each word that finds a row, with the setting that the word is about.

    The words of the grammar that names rows come first. A row also answers to the parts of its name and to its runs.
    """
    about = {word: key for key, value in _setting_values(row) for word in words_true_of({key: value})}
    for word in re.findall(r"[^\s,+()]+", f"{row.name} {row.label}".lower()):
        parts = [] if "=" in word else re.split("[-:/_]", word)
        for part in [word, *parts]:
            about.setdefault(part, "name")
    for seed in row.checkpoints:
        about.setdefault(seed.name.lower(), "name")
    return [(word, key) for word, key in about.items() if word]


def _template(name: str) -> str:
    return (files("bench.leaderboards.render") / "templates" / name).read_text(encoding="utf-8")
