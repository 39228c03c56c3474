"""Boards as one HTML page that needs no network."""

import json
import re
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from bench.leaderboards.boards import Board
from bench.leaderboards.checkpoints import BEST_KNOWN, CLEAN, weakest_first
from bench.leaderboards.render.commands import commands_of
from bench.leaderboards.render.documents import ESCAPES
from bench.leaderboards.render.plots import Style, board_plots, differences_plot, history_curve, row_styles
from bench.leaderboards.render.profile import by_class, threat_tables, worst_class
from bench.leaderboards.render.published import published_tables
from bench.leaderboards.render.ranking import further_tables, ranking_table
from bench.leaderboards.render.table import heading
from bench.leaderboards.render.verdicts import answer, baseline_table
from bench.leaderboards.rows import Row
from bench.leaderboards.text import setting
from bench.records.intervals import Score
from bench.wording import counted

_MOST_PAIRS = 1600  # of a board; beyond 40 rows, only the top ones are offered as baselines
_HISTORY = {"val_robust": 1, "val_clean": 1, "loss": 3}  # with the decimals kept


def page_text(boards: Sequence[Board]) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    tables = [baseline_table, further_tables, published_tables, ranking_table]
    helpers = [*tables, _baselines, _settings, _whole_scores, _commands_of, answer, by_class, counted, heading]
    styles = row_styles(boards)
    data = {"boards": [_data(board, styles) for board in boards], "latex": {chr(c): to for c, to in ESCAPES.items()}}
    return environment.from_string(_template("page.html")).render(
        boards=boards,
        threats=list(threat_tables(boards)),
        style=_template("page.css"),
        script=_template("charts.js") + _template("page.js"),
        # A name must not close the script element.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False, default=vars).replace("<", "\\u003c"),
        **{helper.__name__.lstrip("_"): helper for helper in [*helpers, worst_class]},
    )


def _template(name: str) -> str:
    assert __package__
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")


def _baselines(board: Board) -> list[Row]:
    """Those that the reader may pick. Each has its differences worked out here, so the page computes no statistics."""
    offered = [row for row in board.rows if not row.flags][: max(_MOST_PAIRS // len(board.rows), 1)]
    return [row for row in board.rows if board.comparisons and (row in offered or row is board.baseline)]


def _whole_scores(board: Board, row: Row) -> dict[str, Score]:
    keys = [CLEAN, *weakest_first(row.scores), board.ranked_by or CLEAN, BEST_KNOWN]
    return {key: score for key in keys if (score := row.score_on(key, board.examples))}


def _commands_of(board: Board, row: Row) -> dict[str, Any]:
    seeds = [commands_of(board, seed) for seed in row.checkpoints]
    return {
        "text": "\n".join(line for seed in seeds for line in seed.lines),
        "files": list(dict.fromkeys(file for own in seeds for file in own.files)),
        "notes": list(dict.fromkeys(note for seed in seeds for note in seed.notes)),
    }


def _settings(row: Row) -> list[str]:
    values = {key: [value] for key, value in row.settings.items() if key != "data_sha256"} | row.tuned_values
    return [f"{key}={setting(key, value)}" for key, own in values.items() for value in own]


def _data(board: Board, styles: dict[Row, Style]) -> dict[str, Any]:
    def about(row: Row) -> dict[str, Any]:
        history = {key: history_curve(row, key, digits) for key, digits in _HISTORY.items()}
        return {"row": row.id, "name": row.name, "style": styles[row], "history": history, "words": _words(row)}

    return {
        "rows": list(map(about, board.rows)),
        "plots": board_plots(board, styles),
        "baseline": board.baseline.id,
        "against": {row.id: differences_plot(board, board.against(row), styles) for row in _baselines(board)},
    }


def _words(row: Row) -> list[str]:
    """What the filter finds a row by."""
    words = re.findall(r"[^\s,+()]+", f"{row.name} {row.label}")
    parts = [part for word in words if "=" not in word for part in re.split("[-:/_]", word)]
    runs = [own.name for own in row.checkpoints]
    return sorted({word.lower() for word in [*words, *parts, *runs, *_settings(row)] if word})
