"""Boards as JSON, for other programs."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, is_dataclass
from typing import Any

from bench.leaderboards.averaging import other_average
from bench.leaderboards.boards import Board, conclusions_of
from bench.leaderboards.checkpoints import Checkpoint, threat_fields
from bench.leaderboards.comparisons import Comparison
from bench.leaderboards.render.commands import commands_of
from bench.leaderboards.render.profile import by_class, mean_under_corruptions, worst_class
from bench.leaderboards.render.published import published_tables
from bench.leaderboards.render.table import Table
from bench.leaderboards.render.threats import WORST, across_threats
from bench.leaderboards.rows import Row

FORMAT = 1
KIND = "bench-leaderboard"


def summarise(boards: Sequence[Board]) -> dict[str, Any]:
    summaries = [_board(board) for board in boards]
    found = {"boards": _plain(summaries), "threats": threat_summaries(boards), "conclusions": conclusions_of(boards)}
    return {"kind": KIND, "format": FORMAT} | found


def threat_summaries(boards: Sequence[Board], least: int = 2) -> list[dict[str, Any]]:
    """Summarise the models that met at least `least` threats on the same examples."""
    summaries = []
    for found in across_threats(boards, least):
        threats = [{"id": board.id, **threat_fields(board.threat_info)} for board in found.boards]
        rows = [
            {
                "label": row.label,
                "name": row.name,
                "accuracy": [row.scores.get(board.id) for board in found.boards],
                "worst_case": row.scores.get(WORST),
            }
            for row in found.rows
        ]
        summaries.append({"boards": threats, "rows": _plain(rows)})
    return summaries


def json_text(content: Any) -> str:
    return json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def four_decimals(value: Any) -> Any:
    """Round every float inside a value. Adding zero turns −0.0 into 0.0."""
    if isinstance(value, dict):
        return {key: four_decimals(item) for key, item in value.items()}
    if isinstance(value, list):
        return [four_decimals(item) for item in value]
    return round(value, 4) + 0.0 if type(value) is float else value


def _plain(value: Any) -> Any:
    """Return values that JSON can hold. Statistics, which are dataclasses, are rounded; settings are not."""
    if is_dataclass(value) and not isinstance(value, type):
        return four_decimals(asdict(value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _board(board: Board) -> dict[str, Any]:
    return {
        "id": board.id,
        "data": board.data,
        "data_sha256": board.data_sha256,
        "examples": board.examples,
        **threat_fields(board.threat_info),
        "ranked_by": board.ranked_by,
        "balanced": board.balanced,
        "ranking_attacks": board.criterion.attacks if board.criterion else [],
        "warnings": board.warnings,
        "rows": [_row(board, row) for row in board.rows],
        "baseline": board.baseline.name,
        "comparisons": [_comparison(pair) for pair in board.comparisons],
        "planned": [_comparison(pair) for pair in board.planned],
        "engm_minus_msgd": [_optimiser_pair(pair) for pair in board.optimisers],
        "fast_against_autoattack": board.fast_audit,
        "published": [_published(table) for table in published_tables(board, everything=True)],
    }


def _comparison(pair: Comparison) -> dict[str, Any]:
    """Round the statistics, but not the tuned settings, of which a small one would become zero."""
    return {key: value if key == "tuning" else four_decimals(value) for key, value in pair.to_dict().items()}


def _optimiser_pair(pair: Comparison) -> dict[str, Any]:
    return {
        "engm": pair.row.label,
        "msgd": pair.control.label,
        "clean": pair.clean,
        "robust": pair.robust,
        "verdict": pair.verdict,
        "exploratory": pair.exploratory,
        "overfit": pair.overfit,
        "overfit_verdict": pair.overfit_verdict,
    }


def _published(table: Table) -> dict[str, Any]:
    return {
        "title": table.title,
        "source": table.caption,
        "columns": [column.heading for column in table.columns],
        "rows": [[cell.text if cell.value is None else cell.value for cell in cells] for cells in table.lines],
    }


def _row(board: Board, row: Row) -> dict[str, Any]:
    worst = worst_class(board, row)
    return {
        "rank": row.rank,
        "label": row.label,
        "name": row.name,
        "accuracy": row.scores,
        "plain" if board.balanced else "balanced": board.ranked_by and other_average(row, board.ranked_by),
        "autoattack_standard": row.autoattack_standard,
        "last_pgd20": row.last_pgd20,
        "overfit": row.overfit,
        "training_seconds": row.training_seconds,
        "passes": row.passes,
        "diverged": [run.seed for run in row.lost],
        "flags": [{"code": flag.code, "message": flag.message} for flag in row.flags],
        "settings": row.settings,
        "search": asdict(row.search) if row.search else None,
        "per_class": by_class(board).get(row),
        "worst_class": four_decimals(worst.score.mean) if worst else None,
        "worst_class_name": worst.name if worst else None,
        "corruptions": mean_under_corruptions(board, row),
        "models": [_model(board, seed) for seed in row.checkpoints],
    }


def _model(board: Board, seed: Checkpoint) -> dict[str, Any]:
    commands = commands_of(board, seed)
    return {
        "name": seed.name,
        "seed": seed.seed,
        "sha256": seed.model.sha256,
        "protocols": {key: str(protocol) for key, protocol in seed.protocols.items() if protocol},
        "train_command": commands.train,
        "eval_commands": commands.evaluations,
        "needs": commands.files,
    }
