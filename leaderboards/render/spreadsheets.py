"""CSV: one line for each row, one line for each seed, and any table as it is shown."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from bench.leaderboards.averaging import other_average
from bench.leaderboards.boards import Board
from bench.leaderboards.checkpoints import (
    AUTOATTACK,
    BEST_KNOWN,
    CLEAN,
    COMBINED,
    FAST,
    PGD,
    PROVED,
    Checkpoint,
    threat_fields,
    weakest_first,
)
from bench.leaderboards.render.profile import mean_under_corruptions, worst_class
from bench.leaderboards.render.summary import four_decimals
from bench.leaderboards.render.table import Column, Table, WrittenTable
from bench.leaderboards.rows import Row
from bench.leaderboards.text import plain
from bench.records.intervals import Spread

Record = dict[str, Any]
_ALWAYS = (CLEAN, PGD, FAST, AUTOATTACK, BEST_KNOWN)  # These have columns whether or not they ran.


def rows_csv(boards: Sequence[Board]) -> str:
    return _records_csv([_row_record(board, row) for board in boards for row in board.rows])


def seeds_csv(boards: Sequence[Board]) -> str:
    return _records_csv(
        [_seed_record(board, row, seed) for board in boards for row in board.rows for seed in row.checkpoints]
    )


def trials_csv(boards: Sequence[Board]) -> str:
    """Write one line for each trial of each row's tuning. The text is empty if no result has the trials' scores."""
    records = [
        _place(board, row)
        | {"name": row.name, "trial": number, "settings": json.dumps(trial.settings), "score": trial.score}
        | {"diverged": trial.score is None, "source": trial.origin}
        for board in boards
        for row in board.rows
        if row.search and not row.repeat
        for number, trial in enumerate(row.search.history, start=1)
    ]
    return _records_csv(records) if records else ""


def table_csv(table: Table) -> WrittenTable:
    """Write a table's numbers to four decimals, with columns of their own for deviations, intervals and remarks."""
    columns = [four_decimals(values) for column in table.columns for values in _split_column(column)]
    header, *body = map(_line, zip(*columns, strict=True))
    return WrittenTable([header], body, [])


def _split_column(column: Column) -> Iterator[list[Any]]:
    """Yield one or more columns, each as its heading followed by its values."""
    cells = column.cells
    if not column.numeric:
        yield [column.heading, *(f"{cell.text} {cell.aside}".strip() for cell in cells)]
        return
    yield [column.value_heading or column.heading, *(cell.value for cell in cells)]
    for name in dict.fromkeys(name for cell in cells for name in cell.error_values):
        yield [f"{column.heading} {name}", *(cell.error_values.get(name) for cell in cells)]
    if any(cell.remark for cell in cells):
        yield [f"{column.heading} remark", *(cell.remark for cell in cells)]


def _records_csv(records: list[Record]) -> str:
    keys = list(dict.fromkeys(key for record in records for key in record))
    records = [four_decimals(record) | {"eps": record["eps"]} for record in records]  # A radius keeps all its digits.
    body = [_line(record.get(key) for key in keys) for record in records]
    return WrittenTable([_line(keys)], body, []).text


def _line(values: Iterable[Any]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(map(_inert, values))
    return text.getvalue()


def _inert(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _place(board: Board, row: Row) -> Record:
    record = {"board": board.id, "data": board.data, "examples": board.examples, "norm": board.norm, "eps": board.eps}
    record |= {"ranked_by": board.ranked_by, "rank": row.rank, "label": row.label}
    return record | {key: row.settings.get(key) for key in ("method", "outer", "extra_data")}


def _row_record(board: Board, row: Row) -> Record:
    record = _place(board, row)
    record |= {"runs": "; ".join(seed.name for seed in row.checkpoints), "seeds": len(row.checkpoints)}
    for key in _ALWAYS:
        record |= _accuracy(board, row, key)
    record |= {
        "last_pgd20": _mean(row.last_pgd20),
        "overfit": _mean(row.overfit),
        "training_seconds": _mean(row.training_seconds),
        "flags": _flags(row),
        "name": row.name,
    }
    pair = next((pair for pair in board.comparisons if pair.row is row), None)
    record |= {
        "baseline": pair and pair.baseline,
        "difference": pair and pair.difference,
        "difference_low": pair and pair.low,
        "difference_high": pair and pair.high,
        "verdict": pair and pair.verdict,
        "exploratory": pair and pair.exploratory,
    }
    tuned = {key: values if len(values) > 1 else values[0] for key, values in row.tuned_values.items()}
    record |= {"tuned": row.search and json.dumps(tuned), "trials": row.search and row.search.trials}
    record |= {"protocols": _protocols(row), "passes": row.passes, "diverged": len(row.lost)}
    if worst := worst_class(board, row):
        record |= {"worst_class": worst.score.mean, "worst_class_name": worst.name}
    if corrupted := mean_under_corruptions(board, row):
        record["corruptions"] = corrupted.mean
    for key in _attacks(row):
        record |= _accuracy(board, row, key)
    return record | _on_subset(board, row) | _averaging(board, row) | _limits(board)


def _seed_record(board: Board, row: Row, seed: Checkpoint) -> Record:
    alone, run = replace(row, checkpoints=[seed], lost=[]), seed.training
    record = _place(board, row) | {"name": row.name, "run": seed.name, "seed": seed.seed, "sha256": seed.model.sha256}
    for key in [*_ALWAYS, *_attacks(alone)]:
        record[key] = _mean(alone.score_on(key, board.examples))
    record |= {
        "autoattack_examples": None if record[AUTOATTACK] is None else board.examples,
        "epoch": run and run.epoch,
        "last_pgd20": run and run.last_pgd20,
        "overfit": run and run.overfit,
        "training_seconds": run and run.seconds,
    }
    for result in seed.results:
        if result.corruptions:
            record["corruptions"] = result.corruptions.mean
    return (
        record
        | {"protocols": _protocols(alone), "flags": _flags(alone), "passes": alone.passes}
        | _on_subset(board, alone)
        | _averaging(board, alone)
        | _limits(board)
    )


def _limits(board: Board) -> Record:
    """Give whatever the threat has beside its norm and size. A list is written as in JSON, so that it stays text."""
    fields = threat_fields(board.threat_info)
    return {key: json.dumps(value) if isinstance(value, list) else value for key, value in fields.items()}


def _averaging(board: Board, row: Row) -> Record:
    """Say if accuracies are means over classes, and give the ranking's figure averaged the other way too."""
    record: Record = {"mean_over_classes": True} if board.balanced else {}
    if board.ranked_by and (other := other_average(row, board.ranked_by)):
        record["plain" if board.balanced else "balanced"] = other.mean
    return record


def _attacks(row: Row) -> list[str]:
    return [*weakest_first(row.scores), *(key for key in (COMBINED, PROVED) if key in row.scores)]


def _accuracy(board: Board, row: Row, key: str) -> Record:
    score = row.score_on(key, board.examples)
    record: Record = {key: _mean(score)}
    record |= {f"{key}_{part}": getattr(score, part, None) for part in ("sd", "low", "high")}
    if key == AUTOATTACK:
        record |= {f"{key}_{part}": getattr(score, part, None) for part in ("examples", "seeds")}
        record["autoattack_standard"] = row.autoattack_standard if score else None
    return record


def _on_subset(board: Board, row: Row) -> Record:
    """Where AutoAttack saw only the first examples, its figure stands beside the others on those examples."""
    if not (scores := row.subset(board.examples)):
        return {}
    return {"subset_examples": scores[AUTOATTACK].examples} | {f"subset_{key}": scores[key].mean for key in scores}


def _mean(spread: Spread | None) -> float | None:
    return spread.mean if spread else None


def _flags(row: Row) -> str:
    return " ".join(dict.fromkeys(flag.code for flag in row.flags))


def _protocols(row: Row) -> str:
    unusual = {f"{key}: {protocol}" for seed in row.checkpoints for key, protocol in seed.protocols.items() if protocol}
    return "; ".join(sorted(unusual))
