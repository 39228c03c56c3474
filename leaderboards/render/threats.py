"""The table of models that met several threats on the same examples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from bench.leaderboards.boards import Board
from bench.leaderboards.checkpoints import CLEAN, Checkpoint, grouped
from bench.leaderboards.render.cells import heading, mean_cells, name_column
from bench.leaderboards.render.table import Column, Table
from bench.leaderboards.rows import Row, make_rows
from bench.records.intervals import survivors
from bench.wording import counted

WORST = "worst"


@dataclass(frozen=True)
class AcrossThreats:
    """Rows whose outcomes are keyed by a board's id, by `CLEAN` and, if they met every threat, by `WORST`."""

    boards: list[Board]
    rows: list[Row]  # The best comes first.


class _Appearance(NamedTuple):
    board: Board
    row: Row
    checkpoint: Checkpoint


def across_threats(boards: Sequence[Board], least: int = 2) -> Iterator[AcrossThreats]:
    """For each test sample, collect the models that met at least `least` threats."""
    attacked = [board for board in boards if board.eps and board.ranked_by]
    for same_sample in grouped(attacked, lambda board: (board.data_sha256, board.examples, board.balanced)).values():
        seen = [
            _Appearance(board, row, seed) for board in same_sample for row in board.rows for seed in row.checkpoints
        ]
        by_model = grouped(seen, lambda appearance: appearance.checkpoint.identity)
        by_model = {identity: found for identity, found in by_model.items() if len(found) >= least}
        met = {appearance.board for found in by_model.values() for appearance in found}
        rows = []
        for row in make_rows([_merged(found, len(met)) for found in by_model.values()]):
            name = max(appearance.row.display_name for appearance in by_model[row.checkpoints[0].identity])
            rows.append(replace(row, display_name=name, classes=same_sample[0].rows[0].classes))
        if rows:
            yield AcrossThreats([board for board in same_sample if board in met], sorted(rows, key=_place))


def threat_tables(boards: Sequence[Board], least: int = 2) -> Iterator[Table]:
    for found in across_threats(boards, least):
        rows, first = found.rows, found.boards[0]
        attacks = {board.threat: board.criterion.name for board in found.boards if board.criterion}
        if len(set(attacks.values())) == 1:
            under = attacks[first.threat]
        else:
            under = "; ".join(f"{attack} at {threat}" for threat, attack in attacks.items())
        title, caption = first.title, f"Accuracy (%) on {counted(first.examples, 'test example')}, under {under}."
        headings = {CLEAN: heading(CLEAN)} | {board.id: board.threat for board in found.boards}
        if len(found.boards) > 1:
            title = f"{first.data} across threats"
            caption += " Worst case counts the examples that survive under every threat."
            headings[WORST] = "Worst case"
        columns = [
            Column(text, mean_cells(rows, [row.scores.get(key) for row in rows])) for key, text in headings.items()
        ]
        alerts = (
            ["† Flagged under at least one threat, or some of its seeds diverged."]
            if any(row.flags for row in rows)
            else []
        )
        yield Table(title, caption, [name_column(rows), *columns], alerts=alerts)


def _merged(appearances: Sequence[_Appearance], threats: int) -> Checkpoint:
    """Make one checkpoint of a model's appearances on several boards."""
    outcomes = {board.id: checkpoint.outcomes[board.ranked_by or CLEAN] for board, _, checkpoint in appearances}
    if len(appearances) == threats:
        outcomes[WORST] = survivors(list(outcomes.values()))
    first = appearances[0].checkpoint
    flags = dict.fromkeys(flag for appearance in appearances for flag in appearance.row.doubts)
    return replace(first, outcomes=outcomes | {CLEAN: first.outcomes[CLEAN]}, flags=list(flags))


def _place(row: Row) -> tuple[bool, bool, float, str]:
    worst = row.scores.get(WORST)
    return bool(row.flags), worst is None, -worst.mean if worst else 0, row.label
