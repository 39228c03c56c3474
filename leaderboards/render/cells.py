"""The cells and columns that several of a board's tables have in common."""

from collections.abc import Sequence

from bench.leaderboards.checkpoints import BEST_KNOWN, CLEAN, COMBINED, PROVED
from bench.leaderboards.render.table import MISSING, Cell, Column, text_column
from bench.leaderboards.rows import Row
from bench.leaderboards.text import fixed
from bench.records.intervals import Score, Spread
from bench.suites import attack_of
from bench.wording import counted

_HEADINGS = {CLEAN: "Natural", COMBINED: "Combined", BEST_KNOWN: "Best known", PROVED: "Proved"}
_MEANINGS = {
    CLEAN: "accuracy on the clean examples",
    COMBINED: "examples that survived each of the attacks that all rows met",
    BEST_KNOWN: "examples that survived every attack that reached them",
    PROVED: "examples that provably survive every allowed change: a lower bound, which does not rank",
}


def heading(key: str) -> str:
    """Return the column heading for a key of a result's outcomes."""
    return _HEADINGS.get(key) or attack_of(key).column


def meaning(key: str) -> str:
    return _MEANINGS.get(key) or f"accuracy under {attack_of(key).meaning}"


def with_dagger(name: str, row: Row) -> str:
    return f"{name} †" if row.doubts else name


def shared_outer(rows: Sequence[Row]) -> str:
    """Return the outer optimiser that all trained rows use, or nothing if they differ."""
    outers = {row.outer for row in rows if row.runs}
    return outers.pop() if len(outers) == 1 else ""


def short_names(rows: Sequence[Row]) -> dict[Row, str]:
    """Name the rows of a board for its tables, without an outer optimiser that they all share."""
    if not shared_outer(rows):
        return {row: row.name for row in rows}
    return {row: row.display_name or row.method + row.suffix for row in rows}


def name_column(rows: Sequence[Row], board_rows: Sequence[Row] = ()) -> Column:
    """Name some rows. If they are only a part of their board, `board_rows` has all of its rows."""
    names = short_names([*rows, *board_rows])
    return text_column("Row", [with_dagger(names[row], row) for row in rows], names=True)


def count_column(title: str, counts: Sequence[int]) -> Column:
    return Column(title, [Cell(str(count), count) for count in counts], on_phone=False)


def interval_column(scores: Sequence[Score], explanation: str = "") -> Column:
    cells = [
        Cell(f"{score.low:.1f}–{score.high:.1f}", score.low, error_values={"high": score.high}) for score in scores
    ]
    return Column("95% CI", cells, meaning=explanation, value_heading="95% CI low")


def mean_cells(
    rows: Sequence[Row], spreads: Sequence[Spread | None], *, bold: bool = True, digits: int = 2
) -> list[Cell]:
    """Return each row's mean with its deviation. The highest unflagged mean is bold, unless all are equal."""
    means = {spread.mean for row, spread in zip(rows, spreads, strict=True) if spread and not row.doubts}
    highest = max(means) if bold and len(means) > 1 else None

    def cell(row: Row, spread: Spread) -> Cell:
        seeds = spread.seeds if isinstance(spread, Score) else len(row.checkpoints)
        return Cell(
            fixed(spread.mean, digits),
            spread.mean,
            error="" if spread.sd is None else f"±{spread.sd:.{digits}f}",
            error_values={} if spread.sd is None else {"sd": spread.sd},
            remark=f"({counted(seeds, 'seed')})" if seeds < len(row.checkpoints) else "",
            best=spread.mean == highest and not row.doubts,
        )

    return [cell(row, spread) if spread else MISSING for row, spread in zip(rows, spreads, strict=True)]
