"""Boards as data for other programs: JSON, CSV, RobustBench's entries, and the commands that repeat a row."""

import csv
import io
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, is_dataclass
from typing import Any

from bench.leaderboards.boards import Board
from bench.leaderboards.checkpoints import (
    AUTOATTACK,
    BEST_KNOWN,
    CLEAN,
    COMBINED,
    FAST,
    PGD,
    Checkpoint,
    weakest_first,
)
from bench.leaderboards.render.commands import commands_of
from bench.leaderboards.render.profile import WORST, across_threats, by_class, by_corruptions, worst_class
from bench.leaderboards.render.published import published_tables
from bench.leaderboards.rows import Row
from bench.leaderboards.text import digest, plain, radius, slug
from bench.norms import NORMS
from bench.records.intervals import Spread, count_ones, spread
from bench.wording import counted

FORMAT = 1
KIND = "bench-leaderboard"
ENTRY_SIGNATURE = "Measured with robustness-bench"
_ALWAYS = (CLEAN, PGD, FAST, AUTOATTACK, BEST_KNOWN)  # columns of the CSV, whether or not they ran


def summarise(boards: Sequence[Board]) -> dict[str, Any]:
    return {
        "kind": KIND,
        "format": FORMAT,
        "boards": rounded(list(map(_board, boards))),
        "threats": threat_summaries(boards),
    }


def threat_summaries(boards: Sequence[Board], least: int = 2) -> list[dict[str, Any]]:
    def line(row: Row, shown: Sequence[Board]) -> dict[str, Any]:
        scores = {"accuracy": [row.scores.get(board.id) for board in shown], "worst_case": row.scores.get(WORST)}
        return {"label": row.label, "name": row.name, **rounded(scores)}

    return [
        {
            "boards": [{"id": board.id, "norm": board.norm, "eps": board.eps} for board in found.boards],
            "rows": [line(row, found.boards) for row in found.rows],
        }
        for found in across_threats(boards, least)
    ]


def json_text(content: Any) -> str:
    return json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def csv_text(boards: Sequence[Board]) -> str:
    """One line per row."""
    return _csv([_record(board, row) for board in boards for row in board.rows])


def seeds_csv_text(boards: Sequence[Board]) -> str:
    """One line per seed."""
    return _csv([_seed(board, row, seed) for board in boards for row in board.rows for seed in row.checkpoints])


def _csv(records: list[dict[str, Any]]) -> str:
    text, keys = io.StringIO(), list(dict.fromkeys(key for record in records for key in record))
    lines: list[list[Any]] = [keys, *([record.get(key) for key in keys] for record in records)]
    csv.writer(text, lineterminator="\n").writerows(map(_field, line) for line in lines)
    return text.getvalue()


def rounded(value: Any) -> Any:
    """Plain JSON values. Statistics keep four decimals; settings keep all of theirs."""
    if is_dataclass(value) and not isinstance(value, type):
        return _four_decimals(asdict(value))
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [rounded(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _four_decimals(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _four_decimals(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_four_decimals, value))
    return round(value, 4) + 0.0 if type(value) is float else value


def _board(board: Board) -> dict[str, Any]:
    return {
        "id": board.id,
        "data": board.data,
        "data_sha256": board.data_sha256,
        "examples": board.examples,
        "norm": board.norm,
        "eps": board.eps,
        "ranked_by": board.ranked_by,
        "ranking_attacks": board.criterion.attacks if board.criterion else [],
        "warnings": board.warnings,
        "rows": [_row(board, row) for row in board.rows],
        "baseline": board.baseline.name,
        "comparisons": [_four_decimals(comparison.to_dict()) for comparison in board.comparisons],
        "planned": [_four_decimals(comparison.to_dict()) for comparison in board.planned],
        "engm_minus_msgd": [
            {"engm": c.row.label, "msgd": c.control.label, "clean": c.clean, "robust": c.robust, "verdict": c.verdict}
            | {"exploratory": c.exploratory, "overfit": c.overfit, "overfit_verdict": c.overfit_verdict}
            for c in board.optimisers
        ],
        "fast_against_autoattack": board.fast_audit,
        "published": [
            {
                "title": table.title,
                "source": table.caption,
                "columns": [column.heading for column in table.columns],
                "rows": [[own.text if own.value is None else own.value for own in row] for row in table.rows],
            }
            for table in published_tables(board, everything=True)
        ],
    }


def _row(board: Board, row: Row) -> dict[str, Any]:
    classes = by_class(board).get(row)
    worst = worst_class(classes or {})
    return {
        "rank": row.rank,
        "label": row.label,
        "name": row.name,
        "accuracy": row.scores,
        "autoattack_standard": row.autoattack_standard,
        "last_pgd20": row.last_pgd20,
        "overfit": row.overfit,
        "training_seconds": row.training_seconds,
        "flags": row.flags,
        "settings": row.settings,
        "search": row.search and asdict(row.search),
        "per_class": classes,
        "worst_class": worst and _four_decimals(worst[1].mean),
        "worst_class_name": worst and worst[0],
        "corruptions": _corruptions(board, row),
        "models": [
            {
                "name": own.name,
                "seed": own.seed,
                "sha256": own.model.sha256,
                "protocols": {key: str(way) for key, way in own.protocols.items() if way},
                "train_command": commands.train,
                "eval_commands": commands.evaluations,
                "needs": commands.files,
            }
            for own, commands in ((seed, commands_of(board, seed)) for seed in row.checkpoints)
        ],
    }


def _corruptions(board: Board, row: Row) -> Spread | None:
    return spread([seed.mean for seed in next((rows[row] for rows in by_corruptions(board) if row in rows), [])])


def _place(board: Board, row: Row) -> dict[str, Any]:
    about = {"board": board.id, "data": board.data, "examples": board.examples, "norm": board.norm, "eps": board.eps}
    about |= {"ranked_by": board.ranked_by, "rank": row.rank, "label": row.label}
    return about | {key: row.settings.get(key) for key in ("method", "outer", "extra_data")}


def _record(board: Board, row: Row) -> dict[str, Any]:
    def accuracy(key: str) -> dict[str, Any]:
        score = rounded(row.score_on(key, board.examples)) or {}
        parts = ("sd", "low", "high", *(("examples", "seeds") if key == AUTOATTACK else ()))
        found = {key: score.get("mean")} | {f"{key}_{part}": score.get(part) for part in parts}
        return found | (
            {"autoattack_standard": row.autoattack_standard if score else None} if key == AUTOATTACK else {}
        )

    record = _place(board, row) | {
        "runs": "; ".join(own.name for own in row.checkpoints),
        "seeds": len(row.checkpoints),
    }
    for key in _ALWAYS:
        record |= accuracy(key)
    spreads = {"last_pgd20": row.last_pgd20, "overfit": row.overfit, "training_seconds": row.training_seconds}
    record |= {key: found and _four_decimals(found.mean) for key, found in spreads.items()}
    record |= {"flags": " ".join(dict.fromkeys(flag.code for flag in row.flags)), "name": row.name}
    pair = next((pair for pair in board.comparisons if pair.row is row), None)
    against = {"baseline": "baseline", "difference": "difference", "difference_low": "low", "difference_high": "high"}
    against |= {"verdict": "verdict", "exploratory": "exploratory"}
    record |= {key: pair and _four_decimals(getattr(pair, own)) for key, own in against.items()}
    record |= {"tuned": json.dumps(_tuned(row)) if row.search else None, "trials": row.search and row.search.trials}
    record["protocols"] = _protocols(row.checkpoints)
    if worst := worst_class(by_class(board).get(row, {})):
        record |= {"worst_class": _four_decimals(worst[1].mean), "worst_class_name": worst[0]}
    if corrupted := _corruptions(board, row):
        record["corruptions"] = _four_decimals(corrupted.mean)
    for key in [*weakest_first(row.scores), *({COMBINED} & row.scores.keys())]:
        record |= accuracy(key)
    return record | _on_subset(row, board)


def _tuned(row: Row) -> dict[str, Any]:
    return {key: values if values[1:] else values[0] for key, values in row.tuned_values.items()}


def _on_subset(row: Row, board: Board) -> dict[str, Any]:
    """Where AutoAttack saw only the first examples, its figure stands beside the others on those."""
    if not (part := row.subset(board.examples)):
        return {}
    figures = {f"subset_{key}": _four_decimals(score.mean) for key, score in part.items()}
    return {"subset_examples": part[AUTOATTACK].examples, **figures}


def _seed(board: Board, row: Row, seed: Checkpoint) -> dict[str, Any]:
    record = _place(board, row) | {"name": row.name, "run": seed.name, "seed": seed.seed, "sha256": seed.model.sha256}
    figures: dict[str, Any] = {}
    for key in [*_ALWAYS, *weakest_first(seed.outcomes), *({COMBINED} & seed.outcomes.keys())]:
        kept = seed.outcomes.get(key, "")
        figures[key] = 100 * count_ones(kept) / len(kept) if len(kept) == board.examples else None
    figures["autoattack_examples"] = None if figures[AUTOATTACK] is None else board.examples
    run = seed.training
    figures |= {key: run and getattr(run, key) for key in ("epoch", "last_pgd20", "overfit")}
    figures["training_seconds"] = run and run.seconds
    for result in seed.results:
        figures |= {"corruptions": result.corruptions.mean} if result.corruptions else {}
    flags = " ".join(dict.fromkeys(flag.code for flag in seed.flags))
    subset = _on_subset(Row([seed], []), board)
    return {**record, **_four_decimals(figures), "protocols": _protocols([seed]), "flags": flags, **subset}


def _protocols(seeds: Sequence[Checkpoint]) -> str:
    return "; ".join(sorted({f"{key}: {way}" for seed in seeds for key, way in seed.protocols.items() if way}))


def _field(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def robustbench_files(boards: Sequence[Board]) -> dict[str, str]:
    """One entry for each model on which standard AutoAttack ran."""
    files = {}
    for board in (board for board in boards if board.eps and NORMS[board.norm].peer_name):
        for checkpoint in board.checkpoints:
            if AUTOATTACK in checkpoint.outcomes and checkpoint.autoattack_standard:
                model, code = checkpoint.model, filter(None, [checkpoint.code.get("network"), checkpoint.model.layout])
                name = (
                    f"{slug(checkpoint.name)}-{digest(board.id, model.sha256, model.arch, model.normalization, *code)}"
                )
                path = f"robustbench/{slug(board.data_key)}/{NORMS[board.norm].peer_name}/{name}.json"
                files[path] = json_text(_entry(board, checkpoint))
    return files


def _entry(board: Board, checkpoint: Checkpoint) -> dict[str, Any]:
    examples = len(checkpoint.outcomes[AUTOATTACK])
    clean, autoattack, best_known = (
        f"{100 * checkpoint.outcomes[key][:examples].count('1') / examples:.2f}"
        for key in (CLEAN, AUTOATTACK, BEST_KNOWN)
    )
    sample = counted(examples, "test example")
    if examples < board.examples:
        sample = f"a subset, the first {sample} of {board.examples:,}"
    footnote = [f"{ENTRY_SIGNATURE} on {sample}.", *board.data_notes, *(flag.message for flag in checkpoint.flags)]
    footnote += [f"{text.capitalize()}." for text in checkpoint.protocols[AUTOATTACK].autoattack_departures.values()]
    fields = {
        "link": "",
        "name": checkpoint.name,
        "authors": "",
        "additional_data": bool(checkpoint.training and checkpoint.training.settings.get("extra_data")),
        "number_forward_passes": 1,
        "dataset": board.data_key,
        "venue": "Unpublished",
        "architecture": checkpoint.model.arch,
        "eps": radius(board.eps),
        "clean_acc": clean,
        "reported": autoattack,
        "autoattack_acc": autoattack,
        "footnote": " ".join(footnote),
        "unreliable": bool(checkpoint.flags),
    }
    return fields | ({"external": best_known} if float(best_known) < float(autoattack) else {})
