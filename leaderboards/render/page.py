"""Boards as one HTML page that needs no network."""

import json
import math
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from bench.wording import counted

from ..boards import Board
from ..rows import Row
from ..text import setting
from .measured import HEADINGS, attack_name, measured_tables
from .published import published_tables

CURVES = {"val_robust": 10, "val_clean": 10, "loss": 1000}  # rounded to tenths and thousandths


def page_text(boards: Sequence[Board]) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    methods = sorted({row.method for board in boards for row in board.rows if row.runs})
    plots = json.dumps([_plot_data(board, methods) for board in boards], separators=(",", ":"), allow_nan=False)
    return environment.from_string(_template("page.html")).render(
        boards=boards,
        style=_template("page.css"),
        script=_template("charts.js") + _template("page.js"),
        plots=plots.replace("<", "\\u003c"),  # a name must not close the script element
        measured_tables=measured_tables,
        published_tables=published_tables,
        headings=HEADINGS,
        counted=counted,
        setting=setting,
    )


def _template(name: str) -> str:
    assert __package__
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")


def _plot_data(board: Board, methods: list[str]) -> dict[str, Any]:
    def point(row: Row) -> dict[str, Any]:
        robust = row.scores[board.ranked_by or "best_known"]
        return {
            "label": row.label,
            "method": row.method if row.runs else "Outside checkpoint",
            "colour": methods.index(row.method) if row.runs else None,
            "outer": row.outer,
            "flagged": bool(row.flags),
            "clean": round(row.scores["clean"].mean, 2),
            "robust": [round(value, 2) for value in (robust.mean, robust.low, robust.high)],
            "curves": _mean_curves(row),
        }

    return {
        "attack": attack_name(board) if board.ranked_by else "all attacks that ran",
        "rows": [point(row) for row in board.rows],
        "gaps": [
            [round(value, 2) for value in (c.robust.mean, c.robust.low, c.robust.high)] for c in board.comparisons
        ],
    }


def _mean_curves(row: Row) -> dict[str, list[float | None]]:
    """Each epoch's mean over the seeds that have a finite value for it."""
    history = [entry for run in row.runs for entry in run.history if math.isfinite(entry.get("epoch", math.nan))]
    epochs, slots = np.unique(np.array([entry["epoch"] for entry in history]), return_inverse=True)
    curves = {"epoch": epochs.astype(int).tolist()}
    for key, scale in CURVES.items():
        values = np.array([entry.get(key, math.nan) for entry in history], dtype=float)
        finite = np.isfinite(values)
        counts = np.bincount(slots, finite)
        means = np.rint(scale * np.bincount(slots, np.where(finite, values, 0)) / np.maximum(counts, 1)) / scale
        curves[key] = [mean if count else None for mean, count in zip(means.tolist(), counts.tolist(), strict=True)]
    return curves
