"""The columns that `--columns` chooses from. Each is made once for every group of the main table."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from bench.errors import UsageError
from bench.leaderboards.boards import Board
from bench.leaderboards.checkpoints import BEST_KNOWN, CLEAN, PROVED, weakest_first
from bench.leaderboards.comparisons import BETTER, EQUIVALENT, WORSE, Comparison
from bench.leaderboards.paper.groups import Group
from bench.leaderboards.render.cells import count_column, heading
from bench.leaderboards.render.pairs import difference_cell
from bench.leaderboards.render.ranking import (
    accuracy_column,
    other_average_column,
    training_columns,
    worst_class_column,
)
from bench.leaderboards.render.table import MISSING, Cell, Column
from bench.leaderboards.rows import Row
from bench.leaderboards.text import once_each, slug
from bench.suites import ATTACKS
from bench.wording import guess_or_choices

ROBUST = "robust"
MARKS = {BETTER: "↑", WORSE: "↓", EQUIVALENT: "≈"}
_USUAL = ("natural", ROBUST, "balanced", "plain", PROVED)  # Of these, a table has those that some result has.

Maker = Callable[[Group, list[Row]], Column | None]


def chosen_columns(asked: Sequence[str] | str | None, groups: Sequence[Group]) -> dict[str, Maker]:
    """Return the makers of the columns that were asked for, or else of the usual ones, by their names."""
    makers = _makers([group.board for group in groups])
    offered = [name for name in makers if any(column_of(makers[name], group) for group in groups)]
    if asked is None:
        # Where no attack covers every row, there is no robust figure, and each attack is shown for itself.
        unranked = [row for group in groups if not group.board.ranked_by for row in group.rows.values()]
        attacks = map(_typed, weakest_first(key for row in unranked for key in row.scores))
        return {name: makers[name] for name in [*_USUAL, *attacks] if name in offered}

    words = [
        word for item in ([asked] if isinstance(asked, str) else asked) for word in item.split(",") if word.strip()
    ]
    spellings = {_typed(heading(key)): _typed(key) for key in ATTACKS} | {CLEAN: "natural"}
    names = once_each(spellings.get(_typed(word), _typed(word)) for word in words)
    if not names:
        raise UsageError(f"--columns needs at least one of {', '.join(offered)}.")
    for name in names:
        if name not in makers:
            raise UsageError(f"There is no column {name!r}. {guess_or_choices(name, offered)}")
        if name not in offered:
            raise UsageError(f"No result has a figure for the column {name}. These have {', '.join(offered)}.")
    return {name: makers[name] for name in names}


def column_of(make: Maker, group: Group) -> Column | None:
    """Make a group's column, unless it would be empty."""
    column = make(group, list(group.rows.values()))
    return None if column is None or column.is_empty else column


def marked(cell: Cell, pair: Comparison | None) -> Cell:
    """Put the sign of a pair's verdict before a figure."""
    return replace(cell, text=f"{MARKS[pair.verdict]} {cell.text}") if pair and pair.verdict in MARKS else cell


def _makers(boards: Sequence[Board]) -> dict[str, Maker]:
    met = [key for board in boards for row in board.rows for key in row.scores]
    keys = [*weakest_first([*ATTACKS, *met]), BEST_KNOWN, PROVED]
    return {
        "natural": _accuracy(CLEAN),
        ROBUST: _robust,
        "difference": _difference,
        **{_typed(key): _accuracy(key) for key in keys},
        "balanced": lambda group, rows: None if group.board.balanced else _other_average(group, rows),
        "plain": lambda group, rows: _other_average(group, rows) if group.board.balanced else None,
        "worst-class": lambda group, rows: worst_class_column(group.board, rows),
        "overfit": lambda _, rows: training_columns(rows)["overfit"],
        "passes": lambda _, rows: training_columns(rows)["passes"],
        "time": lambda _, rows: training_columns(rows)["time"],
        "seeds": lambda _, rows: count_column("Seeds", [len(row.checkpoints) for row in rows]),
    }


def _typed(key: str) -> str:
    return slug(key).lower()


def _accuracy(key: str) -> Maker:
    def make(group: Group, rows: list[Row]) -> Column | None:
        """An attack that saw only the first examples is scored on those, and its heading says so."""
        if not (reached := [row.scores[key].examples for row in rows if key in row.scores]):
            return None
        return _judged(accuracy_column(group.board, rows, key, min(reached)), key, group, rows)

    return make


def _robust(group: Group, rows: list[Row]) -> Column | None:
    board = group.board
    if not board.criterion or board.criterion.key == CLEAN:
        return None
    column = _judged(
        accuracy_column(board, rows, board.criterion.key, board.examples), board.criterion.key, group, rows
    )
    # The heading keeps what it says in brackets of an unusual protocol.
    return replace(column, heading=column.heading.replace(heading(board.criterion.key), "Robust", 1), meaning="")


def _judged(column: Column, key: str, group: Group, rows: list[Row]) -> Column:
    """Mark the verdicts in the column that they are about, and in every column the rows that are in doubt."""
    pairs = _pair_of_each_row(group) if key == group.board.ranked_by else {}
    cells = [
        cell
        if cell is MISSING
        else replace(cell, text=f"† {cell.text}")
        if row.doubts
        else marked(cell, pairs.get(row))
        for row, cell in zip(rows, column.cells, strict=True)
    ]
    return replace(column, cells=cells)


def _difference(group: Group, rows: list[Row]) -> Column:
    pairs = _pair_of_each_row(group)
    cells = [marked(difference_cell(pairs[row].robust), pairs[row]) if row in pairs else MISSING for row in rows]
    return Column("Δ", cells, meaning="the row minus its baseline, in points, with the 95% interval")


def _other_average(group: Group, rows: list[Row]) -> Column | None:
    return other_average_column(group.board, rows) if group.board.ranked_by else None


def _pair_of_each_row(group: Group) -> dict[Row, Comparison]:
    """A row that has several baselines gets no mark, since one sign could not say which it is about."""
    pairs = group.pairs
    return {pair.row: pair for pair in pairs if sum(other.row is pair.row for other in pairs) == 1}
