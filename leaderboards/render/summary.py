"""Boards as data for other programs: JSON and CSV."""

import csv
import io
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, is_dataclass
from typing import Any

from ..boards import Board
from ..rows import Row
from ..text import plain
from .measured import HEADINGS
from .published import published_tables

FORMAT = 1
KIND = "bench-leaderboard"


def summarise(boards: Sequence[Board]) -> dict[str, Any]:
    return {"kind": KIND, "format": FORMAT, "boards": rounded([_board(board) for board in boards])}


def json_text(content: Any) -> str:
    return json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def csv_text(boards: Sequence[Board]) -> str:
    records = [_record(board, row) for board in boards for row in board.rows]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([*(list(record) for record in records[:1]), *(map(_field, r.values()) for r in records)])
    return text.getvalue()


def rounded(value: Any) -> Any:
    """Plain JSON values. Statistics keep four decimals; settings keep all of theirs."""
    if is_dataclass(value) and not isinstance(value, type):
        return {key: round(item, 4) + 0.0 if type(item) is float else item for key, item in asdict(value).items()}
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [rounded(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _board(board: Board) -> dict[str, Any]:
    return {
        "id": board.id,
        "data": board.data,
        "data_sha256": board.data_sha256,
        "examples": board.examples,
        "norm": board.norm,
        "eps": board.eps,
        "ranked_by": board.ranked_by,
        "warnings": board.warnings,
        "rows": [_row(row) for row in board.rows],
        "engm_minus_msgd": [
            {"engm": c.engm.label, "msgd": c.msgd.label, "clean": c.clean, "robust": c.robust, "verdict": c.verdict}
            for c in board.comparisons
        ],
        "fast_against_autoattack": board.fast_audit,
        "published": [
            {
                "title": table.title,
                "source": table.caption,
                "columns": [column.heading for column in table.columns],
                "rows": [[cell.text if cell.value is None else cell.value for cell in row] for row in table.rows],
            }
            for table in published_tables(board)
        ],
    }


def _row(row: Row) -> dict[str, Any]:
    return {
        "rank": row.rank,
        "label": row.label,
        "accuracy": row.scores,
        "autoattack_standard": row.autoattack_standard,
        "last_pgd20": row.last_pgd20,
        "overfit": row.overfit,
        "training_seconds": row.training_seconds,
        "flags": row.flags,
        "settings": row.settings,
        "models": [
            {
                "name": entry.name,
                "seed": entry.seed,
                "sha256": entry.model.sha256,
                "train_command": entry.training and entry.training.command,
                "eval_commands": entry.commands,
            }
            for entry in row.entries
        ],
    }


def _record(board: Board, row: Row) -> dict[str, Any]:
    record: dict[str, Any] = {
        "board": board.id,
        "data": board.data,
        "examples": board.examples,
        "norm": board.norm,
        "eps": board.eps,
        "ranked_by": board.ranked_by,
        "rank": row.rank,
        "label": row.label,
        **{key: row.settings.get(key) for key in ("method", "outer", "extra_data")},
        "runs": "; ".join(entry.name for entry in row.entries),
        "seeds": len(row.entries),
    }
    for attack in HEADINGS:
        score = rounded(row.scores.get(attack)) or {}
        record |= {attack: score.get("mean")} | {f"{attack}_{part}": score.get(part) for part in ("sd", "low", "high")}
        if attack == "autoattack":
            record |= {f"{attack}_{part}": score.get(part) for part in ("examples", "seeds")}
            record["autoattack_standard"] = row.autoattack_standard if score else None
    spreads = {"last_pgd20": row.last_pgd20, "overfit": row.overfit, "training_seconds": row.training_seconds}
    record |= {key: spread and rounded(spread)["mean"] for key, spread in spreads.items()}
    return record | {"flags": " ".join(dict.fromkeys(flag.code for flag in row.flags))}


def _field(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
